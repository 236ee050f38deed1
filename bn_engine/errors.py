"""What the engine refuses, and why. Each error has a stable `code` for programs and a sentence for people."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from pydantic import ValidationError


class BatchNormError(Exception):
    def __init__(self, code: str, detail: str) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


class InvalidInput(BatchNormError):
    """A wrong shape or value. Nothing changed."""


class NotFound(BatchNormError):
    """No such layer, snapshot or version, or no longer."""


class Conflict(BatchNormError):
    """The layer's present state forbids the change. Nothing changed."""


class OffsetConflict(Conflict):
    """A stream stands elsewhere than the batch starts. Resume from `position`."""

    position = 0


class Forbidden(BatchNormError):
    """The change turns out to need more than the caller may do. Nothing changed."""


class Unavailable(BatchNormError):
    """The store or the device cannot do the work now. Retry, with the same idempotency key."""


class Contended(Unavailable):
    """Someone else holds a lock for longer than the transaction would wait. It is rolled back."""


class InDoubt(Unavailable):
    """The connection broke during the commit, so the transaction may or may not have landed."""


class SetupError(BatchNormError):
    """The engine cannot start as configured."""


@contextmanager
def naming(layer: str) -> Iterator[None]:
    """Say which layer a wrong value belongs to, where a call can span several."""
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(error.code, f"layer {layer!r}: {error.detail}") from None


def needs_admin(what: str) -> Forbidden:
    return Forbidden("insufficient_scope", f"{what} needs a key with the scope admin")


def whole_number(name: str, value: object, least: int = 0) -> int:
    """Python would take True for 1, and 2.0 for 2."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 2**63:
        raise InvalidInput("invalid_value", f"{name} must be a whole number from {least}, got {excerpt(value)}")
    return int(value)


def excerpt(value: object, limit: int = 60) -> str:
    """A caller's value, quoted and short enough for a message."""
    text = repr(value[: limit + 1]) if isinstance(value, str | bytes) else reprlib.repr(value)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def explain(error: ValidationError) -> str:
    """pydantic's findings in one line: where, what was expected, what came."""
    return explain_findings(error.errors(include_url=False)[:5])


def explain_findings(findings: Iterable[Mapping[str, Any]]) -> str:
    sentences = []
    for finding in findings:
        place = ".".join(str(part)[:60] for part in finding["loc"])
        message = finding["msg"].removeprefix("Value error, ")
        if finding["type"] == "extra_forbidden":
            message = "unknown field"
        elif finding["type"] == "value_error":
            place = "" if place == "body" else place
        elif finding["type"] not in ("missing", "json_invalid"):
            message += f", got {excerpt(finding['input'])}"
        sentences.append(f"{place}: {message}" if place else message)
    return "; ".join(sentences)
