"""A failed call as an error."""

import httpx

from bn_core.errors import AccessDenied, BatchNormError, Conflict, InvalidInput, NotFound, Unavailable


class Unreachable(Unavailable):
    """No answer came: the connection failed, broke or timed out. The code is "unreachable" or "timeout".

    >>> try: output = client.infer("sensors", rows)
    ... except Unreachable: print("the service is away")
    """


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
