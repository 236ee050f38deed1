"""What the engine and the client refuse, and why. An error's class gives its kind, and its `code` the cause."""

import reprlib
from collections.abc import Sequence
from numbers import Integral


class BatchNormError(Exception):
    """The base of every error that the engine and the client raise."""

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
    """A wrong shape, value, size or format. Nothing changed."""


class AccessDenied(BatchNormError):
    """There is no valid API key, or the key lacks the scope. Nothing changed."""


class NotFound(BatchNormError):
    """The layer, snapshot or version does not exist, or no longer does."""


class Conflict(BatchNormError):
    """The layer's present state forbids the change. Nothing changed."""


class Unavailable(BatchNormError):
    """The server, its store or its device cannot do the work now. Retry with the same idempotency key."""


def whole_number(name: str, value: object, least: int = 0) -> int:
    """Return an argument that must be an integer. Python alone would take True for 1, and 2.0 for 2."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 2**63:
        raise InvalidInput("invalid_value", f"{name} must be a whole number from {least}, got {excerpt(value)}")
    return int(value)


def excerpt(value: object, limit: int = 60) -> str:
    """Return a caller's value, quoted and short enough for a message."""
    text = repr(value[: limit + 1]) if isinstance(value, str | bytes) else reprlib.repr(value)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def listed(names: Sequence[object], most: int = 5) -> str:
    """Return the first few names for a message, and the number of the rest."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(excerpt, names[:most])) + more
