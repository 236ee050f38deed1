"""A request's head that need not be parsed again, since a connection's requests nearly always repeat it."""

from typing import Self

from service.http.exchange import Headers, RequestLine

_LONGEST = 2 << 10  # bytes; each connection keeps one
_LENGTH = b"content-length"
_BLANKS = (_LENGTH, b"x-request-id", b"traceparent")  # the headers whose values change from request to request


class KnownHead:
    """The text of a head, with blanks for the values that change, and what the parser made of it."""

    __slots__ = ("_blanks", "_body_size", "_fixed", "_headers", "_text", "line", "size")

    def __init__(self, text: bytes, line: RequestLine, headers: Headers, body_size: int) -> None:
        self.line = line
        self.size = len(text)
        self._text = text
        self._headers = headers
        self._body_size = body_size
        self._blanks = _find_blanks(text.lower(), headers)
        starts = [0, *(place.stop for place, _ in self._blanks)]
        ends = [*(place.start for place, _ in self._blanks), len(text)]
        self._fixed = [(text[start:end], start) for start, end in zip(starts, ends, strict=True)]

    @classmethod
    def of(cls, data: bytes, line: RequestLine, headers: Headers) -> Self | None:
        """Return the head of the request that `data` starts with, if the rest of `data` is just its body."""
        head, blank_line, body = data.partition(b"\r\n\r\n")
        if blank_line and len(head) < _LONGEST and _declares(headers, len(body)):
            return cls(head + blank_line, line, headers, len(body))
        return None

    def headers_in(self, data: bytes) -> Headers | None:
        """Return the headers, which nobody may alter, if `data` is exactly one request with this head."""
        body_size = len(data) - self.size
        if body_size == self._body_size and data.startswith(self._text):
            return self._headers
        for piece, start in self._fixed:
            if not data.startswith(piece, start):
                return None
        headers = self._headers.copy()
        for place, name in self._blanks:
            headers[name] = value = data[place]
            if not value.replace(b"-", b"").isalnum():  # anything else is for the parser to judge
                return None
        return headers if _declares(headers, body_size) else None


def _declares(headers: Headers, body_size: int) -> bool:
    return headers.get(_LENGTH, b"0") == b"%d" % body_size


def _find_blanks(lower_case: bytes, headers: Headers) -> list[tuple[slice, bytes]]:
    """Return each blank's place and its header's name, in the order of the text."""
    blanks = []
    for name in _BLANKS:
        value = headers.get(name, b"")
        line_start = lower_case.find(b"\r\n%b: %b\r\n" % (name, value.lower()))
        if line_start >= 0 and lower_case.count(name) == 1:
            start = line_start + len(name) + len(b"\r\n: ")
            blanks.append((slice(start, start + len(value)), name))
    return sorted(blanks)
