"""What the engine and the client refuse, and why. An error's class gives its kind, and its `code` the cause."""

import reprlib
from collections.abc import Sequence
from numbers import Integral


class BatchNormError(Exception):
    """The base of every error that the engine and the client raise.

    Attributes:
        code, detail: The cause as a fixed word, and as a sentence.
        status: The HTTP status, or None if no server answered.
        maybe_applied: Whether an attempt at this write was lost on the way, and may have committed.
        position: With the code "offset_conflict", where the stream stands.
        request_id: The request's id in the server's log.
    >>> try: client.get("sensors", snapshot="absent")
    ... except BatchNormError as error: print(error.status, error.code)
    404 snapshot_not_found
    """

    def __init__(self, code: str, detail: str, status: int | None = None) -> None:
        super().__init__(code, detail, status)
        self.code = code
        self.detail = detail
        self.status = status
        self.maybe_applied = False
        self.position: int | None = None
        self.request_id: str | None = None

    def __str__(self) -> str:
        return self.detail


class InvalidInput(BatchNormError):
    """A shape, value, size or format is wrong. Nothing changed.

    >>> client.infer("sensors", [[1.0, 2.0, 3.0]])
    Traceback (most recent call last):
    bn_core.errors.InvalidInput: ...
    """


class AccessDenied(BatchNormError):
    """There is no valid API key, or the key lacks the scope. Nothing changed.

    >>> try: client.delete_snapshot("sensors", "prod")
    ... except AccessDenied: print("this needs an admin key")
    """


class NotFound(BatchNormError):
    """The layer, snapshot or version does not exist, or no longer does.

    >>> client.get("sensors", snapshot="absent")
    Traceback (most recent call last):
    bn_core.errors.NotFound: ...
    """


class Conflict(BatchNormError):
    """The layer's present state forbids the change. Nothing changed.

    >>> client.reset("sensors", if_version=7)
    Traceback (most recent call last):
    bn_core.errors.Conflict: layer 'sensors' is at version 1, not 7
    """


class Unavailable(BatchNormError):
    """The server, its store or its device cannot do the work now. Retry with the same idempotency key.

    >>> try: version = client.observe("sensors", rows, idempotency_key="batch-7")
    ... except Unavailable: print("send batch-7 again later")
    """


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
