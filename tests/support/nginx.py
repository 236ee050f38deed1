import contextlib
import os
import re
import socket
import subprocess
from pathlib import Path

from tests.support.programs import eventually, free_port, require_program

SHIPPED = Path(__file__).parents[2] / "deploy/compose/nginx.conf"


@contextlib.contextmanager
def nginx(home, servers, prefix="/"):
    """The shipped configuration, with these servers in the place of Docker's DNS, under a path. Gives its port."""
    program, port = require_program("nginx", f"{os.environ['PATH']}:/usr/sbin"), free_port()
    site = re.sub(r" +resolver .*\n", "", SHIPPED.read_text()).replace("listen 8000", f"listen 127.0.0.1:{port}")
    for name, server in (("batchnorm", servers[0]), ("batchnorm-2", servers[-1])):
        site = site.replace(f"server {name}:8000 resolve", f"server 127.0.0.1:{server.port}")
    if prefix != "/":
        site = re.sub(r"(proxy_pass \S+);", r"\1/;", site.replace("location / ", f"location {prefix} "), count=1)
    folders = " ".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = "daemon off; master_process off; pid nginx.pid; events {}"
    (home / "nginx.conf").write_text(f"{main} http {{ access_log off; {folders}\n{site} }}")
    with subprocess.Popen([program, "-p", home, "-c", "nginx.conf", "-e", home / "nginx.log"]) as process:

        def listens():
            assert process.poll() is None, (home / "nginx.log").read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            eventually(listens)
            yield port
        finally:
            process.kill()
