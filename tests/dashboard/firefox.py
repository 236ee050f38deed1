"""Firefox as Debian ships it, driven over Marionette, its own protocol. Playwright drives only its own build."""

import contextlib
import json
import socket
import subprocess

from tests.support.programs import eventually, free_port, require_program

QUIET = {  # or it would call its makers' services. Loopback does not go through a proxy
    "network.proxy.type": 1,
    "network.proxy.http": "127.0.0.1",
    "network.proxy.ssl": "127.0.0.1",
    "network.proxy.failover_direct": False,
    "network.proxy.allow_bypass": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disablePrefetch": True,
}
NOTE_ERRORS = 'addEventListener("error", ({ message }) => (document.documentElement.dataset.error = message));'


class Firefox:
    def __init__(self, connection):
        self._stream, self._sent = connection.makefile("rwb"), 0
        self.errors = []
        self._receive()
        self._call("WebDriver:NewSession")

    def open(self, url):
        self._call("WebDriver:Navigate", url=url)
        self._run(NOTE_ERRORS)

    def shows(self, text, selector):
        """Whether the page has this text and such an element."""
        self.errors += filter(None, [self._run("return document.documentElement.dataset.error")])
        script = "return document.body.innerText.includes(arguments[0]) && !!document.querySelector(arguments[1])"
        return self._run(script, text, selector)

    def _run(self, script, *arguments):
        return self._call("WebDriver:ExecuteScript", script=script, args=arguments)["value"]

    def _call(self, command, **parameters):
        self._sent += 1
        message = json.dumps([0, self._sent, command, parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert error is None, error
        return result

    def _receive(self):
        length = b""
        while not length.endswith(b":"):
            digit = self._stream.read(1)
            assert digit, "Firefox has closed the connection"
            length += digit
        return json.loads(self._stream.read(int(length[:-1])))


@contextlib.contextmanager
def firefox(home):
    program, port, profile = require_program("firefox-esr"), free_port(), home / "firefox"
    profile.mkdir()

    def connected():
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port), timeout=120)

    with socket.socket() as nowhere:  # bound but not listening, so whatever goes to this proxy is refused
        nowhere.bind(("127.0.0.1", 0))
        proxy = dict.fromkeys(["network.proxy.http_port", "network.proxy.ssl_port"], nowhere.getsockname()[1])
        settings = QUIET | proxy | {"marionette.port": port}
        lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});" for name, value in settings.items()]
        (profile / "user.js").write_text("\n".join(lines))
        command = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                with eventually(connected, timeout=120) as connection:
                    yield Firefox(connection)
            finally:
                process.kill()
