"""One call's way to the server and back, with its retries, written without I/O.

A call is a *plan*: a generator that yields the requests to send and the seconds to sleep, and is given each
answer. The blocking and the asynchronous client differ only in how they carry a plan out.
"""

import os
import random
import re
import threading
import time
import uuid
import warnings
from collections import OrderedDict
from collections.abc import Callable, Generator, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeAlias, TypeVar
from urllib.parse import quote

import httpx

from bn_client.data.wire import Body, Pieces
from bn_client.errors import Unreachable, error_of
from bn_core.errors import BatchNormError, InvalidInput, NotFound, Unavailable
from bn_core.profile.categories import Watchlist

T = TypeVar("T")
Plan: TypeAlias = Generator[httpx.Request | float, Any, T]

DEFAULT_URL = "http://127.0.0.1:8000"

_FIRST_PAUSE = 0.2
_LONGEST_PAUSE = 5.0
_LONGEST_RETRY_AFTER = 60.0  # asked to wait longer, a call fails at once rather than seem to hang
_MOST_REMEMBERED = 20_000  # layers; twice what a server holds by default
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_OWN_HEADERS = ("accept", "content-encoding", "content-length", "content-type", "idempotency-key", "transfer-encoding")
_JITTER = random.SystemRandom()  # training scripts seed the shared generator, all with the same seed


class Session:
    def __init__(
        self,
        url: str | None,
        api_key: str | None,
        timeout: float | httpx.Timeout | None,
        retries: int,
        options: Mapping[str, Any],
        another_client: Callable[..., Any],
    ):
        if retries < 0:
            raise InvalidInput("invalid_setting", f"retries must be 0 or more, got {retries}")
        self._base = _checked_url(url or os.environ.get("BN_URL") or DEFAULT_URL)
        self.url = str(httpx.URL(self._base).copy_with(userinfo=b""))  # fit to show
        # httpx applies these options only to requests that its pool builds, and ours are built here.
        self._headers, self._cookies = httpx.Headers(options.get("headers")), options.get("cookies")
        unused = [name for name in _OWN_HEADERS if self._headers.pop(name, None) is not None]
        if unused := unused + [name for name in ("base_url", "params") if name in options]:
            warnings.warn(f"{unused} cannot be set: `url` and each call decide them", stacklevel=3)
        self._headers.setdefault("User-Agent", "bn_client")
        self._headers.update(_authorization(api_key))
        self._timeout = httpx.Timeout(timeout).as_dict()
        self._retries = retries
        self.another_client = another_client  # makes a blocking one with these settings, and those it is given
        self._newest: OrderedDict[str, int] = OrderedDict()  # the least recently seen first
        self.watchlists: dict[str, tuple[float, Watchlist]] = {}  # each layer's, with when it was fetched
        self._unfitted: set[str] = set()
        self._lock = threading.Lock()

    def saw(self, name: str, version: int) -> None:
        with self._lock:
            self._newest[name] = max(version, self._newest.pop(name, 0))
            if len(self._newest) > _MOST_REMEMBERED:
                oldest, _ = self._newest.popitem(last=False)
                self._unfitted.discard(oldest)

    def read(self, name: str, route: str = "", body: Body | None = None, /, **query: object) -> Plan[httpx.Response]:
        """Ask about a layer, no older than this client has seen it. With a body it is a POST."""
        return self.at_newest("POST" if body else "GET", name, route, body, query, None)

    def update(
        self, method: str, name: str, route: str, body: Body | None, key: str | None, /, **query: object
    ) -> Plan[httpx.Response]:
        """Make a version, once however often the request has to be sent."""
        return self.at_newest(method, name, route, body, query, new_key() if key is None else key)

    def write(
        self, method: str, name: str, route: str, body: Body | None, query: Mapping[str, object], key: str | None = None
    ) -> Plan[httpx.Response]:
        response = yield from self.send(method, _path(name, route), body, query, key, writes=True)
        self.saw(name, version_of(response))
        return response

    def send(
        self,
        method: str,
        path: str,
        body: Body | None,
        query: Mapping[str, object],
        key: str | None = None,
        *,
        writes: bool = False,
        headers: Mapping[str, str] | None = None,
    ) -> Plan[httpx.Response]:
        """A successful answer, after as many attempts as that takes and the settings allow."""
        request = self._request(method, path, body, query, key)
        request.headers.update(headers)
        attempt, maybe_applied = 0, False
        while True:
            error: BatchNormError
            try:
                response: httpx.Response = yield request
            except httpx.RequestError as cause:
                error, asked_wait = self._unreachable(cause), 0.0
                maybe_applied |= not isinstance(cause, _NEVER_SENT)
            else:
                if (response.is_success or response.status_code == 304) and _is_from_the_service(response, path):
                    return response
                error, asked_wait = error_of(response, self.url), _retry_after(response)
                maybe_applied |= response.is_server_error and error.code != "overloaded"
            if not isinstance(error, Unavailable) or attempt == self._retries or asked_wait > _LONGEST_RETRY_AFTER:
                error.maybe_applied = writes and maybe_applied
                raise error
            yield asked_wait + min(_FIRST_PAUSE * 2 ** min(attempt, 16), _LONGEST_PAUSE) * _JITTER.uniform(0.5, 1)
            attempt += 1

    def at_newest(
        self,
        method: str,
        name: str,
        route: str,
        body: Body | None,
        query: Mapping[str, object],
        key: str | None,
        root: str = "layers",
    ) -> Plan[httpx.Response]:
        path, newest, writes = _path(name, route, root), self._newest.get(name) or None, key is not None
        try:
            response = yield from self.send(method, path, body, {**query, "min_version": newest}, key, writes=writes)
        except NotFound as error:
            if newest is None or error.code != "version_not_found" or error.maybe_applied:
                raise
            # The store itself may be behind our memory, because it was restored from a backup.
            response = yield from self.send(method, path, body, query, key, writes=writes)
            self._newest.pop(name, None)
        if (channels := response.headers.get("bn-unfitted")) and name not in self._unfitted:
            self._unfitted.add(name)
            warnings.warn(
                f"layer {name!r} has seen no data for {channels} of its channels, so those are not scaled", stacklevel=5
            )
        self.saw(name, version_of(response))
        return response

    def _request(
        self, method: str, path: str, body: Body | None, query: Mapping[str, object], key: str | None
    ) -> httpx.Request:
        headers = self._headers.copy()
        if body:
            headers["Content-Type"] = body.media_type
        if key is not None:
            if not re.fullmatch(r"[ -~]{1,255}", key):
                raise InvalidInput("invalid_value", "an idempotency key is 1 to 255 printable ASCII characters")
            headers["Idempotency-Key"] = f'"{key}"'
        fields = [f"{field}={_quoted(str(value))}" for field, value in query.items() if value is not None]
        request = httpx.Request(
            method,
            f"{self._base}{path}?{'&'.join(fields)}".removesuffix("?"),
            cookies=self._cookies,
            headers=headers,
            content=body.content if body else None,
            extensions={"timeout": self._timeout},
        )
        request.stream = Pieces(request.content)
        return request

    def _unreachable(self, cause: httpx.RequestError) -> Unreachable:
        if isinstance(cause, httpx.TimeoutException):
            error = Unreachable("timeout", f"no answer from {self.url} in time ({type(cause).__name__})")
        else:
            error = Unreachable("unreachable", f"cannot reach {self.url}: {str(cause) or type(cause).__name__}")
        error.__cause__ = cause
        return error


def new_key() -> str:
    return uuid.uuid4().hex


def version_of(response: httpx.Response) -> int:
    return int(response.headers["bn-version"])


def segment(text: str, kind: str) -> str:
    """A name as one step of a path. Servers decode before they route, so quoting cannot save these few."""
    if text in ("", ".", "..") or "/" in text:
        raise InvalidInput("invalid_name", f"a {kind} starts with a letter or digit and has no '/'; got {text!r}")
    return _quoted(text)


def _path(name: str, route: str, root: str = "layers") -> str:
    return f"/v1/{root}/{segment(name, 'layer name')}/{route}".removesuffix("/")


def _quoted(text: str) -> str:
    return quote(text, safe="", errors="backslashreplace")


def _checked_url(url: str) -> str:
    try:
        parts = httpx.URL(url)
    except httpx.InvalidURL:
        parts = httpx.URL()
    if parts.scheme not in ("http", "https") or not parts.host or parts.query or parts.fragment:
        shown = re.sub(r"[^/]*@", "", url)  # without a password
        raise InvalidInput("invalid_setting", f"expected a server's URL such as {DEFAULT_URL}, got {shown!r}")
    return url.rstrip("/")


def _authorization(api_key: str | None) -> dict[str, str]:
    key = (os.environ.get("BN_API_KEY", "") if api_key is None else api_key).strip()
    if not re.fullmatch(r"[!-~]*", key):  # the HTTP library's own complaint would quote the key
        raise InvalidInput("invalid_setting", "an API key is printable ASCII without spaces")
    return {"authorization": f"Bearer {key}"} if key else {}


def _is_from_the_service(response: httpx.Response, path: str) -> bool:
    """A wrong URL, or a proxy's login page, can answer 200 too."""
    if path.startswith("/v1/layers/"):
        return "bn-version" in response.headers
    return (
        response.status_code in (204, 304)
        or "bn-version" in response.headers
        or response.headers.get("content-type") == "application/json"
    )


def _retry_after(response: httpx.Response) -> float:
    header = response.headers.get("retry-after", "")
    if header.isdecimal():
        return float(header)
    date = parsedate_tz(header)
    return max(0.0, mktime_tz(date) - time.time()) if date else 0.0
