"""A loopback proxy that loses or replaces the answers to chosen requests."""

import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


def drop_answer(then=lambda: None):
    """The server commits, `then` happens, and the connection closes without an answer."""

    def fault(forward):
        forward()
        then()

    return fault


def drop_request(forward):
    return None


def answer(status, **options):
    """Without asking the server."""
    return lambda forward: httpx.Response(status, **options)


class Proxy:
    """Each of `faults` takes one request, in order. GETs are spared unless `spare_gets` is false."""

    def __init__(self, upstream):
        self.upstream = upstream
        self.faults = deque()
        self.spare_gets = True
        self.requests = []
        self.connections = 0
        self._http = httpx.Client(trust_env=False, timeout=60)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self._http.close()

    def serve(self, method, path, headers, body):
        request = httpx.Request(method, self.upstream + path, headers=headers, content=body)
        self.requests.append(request)
        if self.faults and not (method == "GET" and self.spare_gets):
            return self.faults.popleft()(lambda: self._http.send(request))
        return self._http.send(request)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.proxy.connections += 1

    def relay(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        response = self.server.proxy.serve(self.command, self.path, self.headers.items(), body)
        if response is None:
            self.close_connection = True
            return
        self.send_response_only(response.status_code)
        for name, value in ({"content-length": len(response.content)} | dict(response.headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.content)
        self.close_connection = int(response.headers.get("content-length", 0)) > len(response.content)

    do_GET = do_PUT = do_POST = do_PATCH = do_DELETE = relay
