"""What a call can raise. The class gives the kind; `code` is the server's stable name for the cause."""

import httpx


class BatchNormError(Exception):
    def __init__(self, code: str, detail: str, status: int | None = None) -> None:
        super().__init__(code, detail, status)
        self.code = code
        self.detail = detail
        self.status = status  # None where no server answered
        self.maybe_applied = False  # an attempt at this write was lost on the way, and may have committed
        self.position: int | None = None  # with `offset_conflict`: where the stream stands
        self.request_id: str | None = None  # by which the server's log has the request

    def __str__(self) -> str:
        return self.detail


class InvalidInput(BatchNormError):
    """A wrong shape, value, size or format."""


class AccessDenied(BatchNormError):
    """No valid key, or one without the scope."""


class NotFound(BatchNormError):
    """No such layer, snapshot or version, or no longer."""


class Conflict(BatchNormError):
    """The layer's present state forbids the change."""


class Unavailable(BatchNormError):
    """The server cannot do the work now, and the retries are used up."""


class Unreachable(Unavailable):
    """No answer came: the connection failed, broke or timed out."""


_KINDS = {401: AccessDenied, 403: AccessDenied, 404: NotFound, 409: Conflict, 410: NotFound, 412: Conflict}
TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
# The server's remedies are query parameters, which are keywords here.
_KEYWORDS = {
    "has_snapshots": ("force=true", "force=True"),
    "snapshot_conflict": ("replace=true", "replace=True"),
    "column_mismatch": ("?extra=ignore", 'extra="ignore"'),
    "invalid_value": ("record=true", "record=True"),
}


def error_of(response: httpx.Response, url: str) -> BatchNormError:
    status = response.status_code
    try:
        problem = response.json()
        code, detail, otherwise = str(problem["code"]), str(problem["detail"]), InvalidInput
    except (ValueError, KeyError, TypeError):  # a proxy's own page
        code, otherwise, problem = "unexpected_answer", None, {}
        detail = f"{url} answered {status} {response.reason_phrase}, but not as the service does"
    kind = Unavailable if status in TRANSIENT_STATUSES else _KINDS.get(status, otherwise)
    error = (kind or BatchNormError)(code, detail.replace(*_KEYWORDS[code]) if code in _KEYWORDS else detail, status)
    error.position, error.request_id = problem.get("position"), response.headers.get("x-request-id")
    return error
