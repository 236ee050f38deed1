"""Header lines that repeat a name, by the rules of RFC 9110 and 9112."""

import re

from service.errors import RequestError
from service.http.exchange import Headers

# These hold one value, so taking either of two would be a guess.
_SINGLE = {
    b"host",
    b"authorization",
    b"origin",
    b"content-type",
    b"idempotency-key",
    b"inference-header-content-length",
}
_CLASH = b"\n"  # joins their values. No value can hold it
_HOST = re.compile(rb"(\[[^][/@ ]+\]|[-\w.~%!$&'()*+,;=]*)(:\d*)?")


def add_header(headers: Headers, name: bytes, value: bytes) -> None:
    """Add one line. The lines of a list join with commas, and a clash is kept for `check_single_headers`."""
    earlier = headers.get(name)
    if earlier is None:
        headers[name] = value
    elif name not in _SINGLE:
        headers[name] = b"%b, %b" % (earlier, value)
    elif value != earlier or name == b"host":
        headers[name] = earlier + _CLASH + value


def check_single_headers(headers: Headers) -> None:
    for name, value in headers.items():
        if _CLASH in value:
            raise RequestError("malformed_header", f"a request may have one {name.decode().title()} header, got more")
    if not _HOST.fullmatch(headers.get(b"host", b"")):
        raise RequestError("malformed_header", "the Host header must be a name or an address, and perhaps a port")
