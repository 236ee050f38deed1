"""The errors that only the engine raises, and pydantic's findings as sentences."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from bn_core.errors import AccessDenied, BatchNormError, InvalidInput, Unavailable, excerpt


class Contended(Unavailable):
    """Someone else holds a lock for longer than the transaction would wait. It is rolled back."""


class InDoubt(Unavailable):
    """The connection broke during the commit, so the transaction may or may not have landed."""


class SetupError(BatchNormError):
    """The engine cannot start as configured.

    >>> Engine("layers.db", device="abacus")
    Traceback (most recent call last):
    bn_engine.errors.SetupError: the device is auto, cpu, cuda or cuda:N; got 'abacus'
    """


@contextmanager
def naming(layer: str) -> Iterator[None]:
    """Say which layer a wrong value belongs to, where a call can span several."""
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(error.code, f"layer {layer!r}: {error.detail}") from None


def needs_admin(what: str) -> AccessDenied:
    return AccessDenied("insufficient_scope", f"{what} needs a key with the scope admin")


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
