"""What a caller can ask of a write: that it meets a given version or stream position, and that it happens once."""

from collections.abc import Callable
from typing import NamedTuple

from bn_core.errors import InvalidInput, excerpt, whole_number
from bn_core.names import check_name
from bn_engine.layers.state import MAX_COUNT


class Offsets(NamedTuple):
    """The write applies only if the stream is new or stands at `start`, and then it stands at `end`."""

    stream: str
    start: int
    end: int

    def check(self) -> None:
        check_name(self.stream, "stream")
        if not whole_number("from", self.start) <= whole_number("to", self.end) < MAX_COUNT:
            raise InvalidInput(
                "invalid_value", f"from must not be past to, nor to reach 2**53; got {self.start} and {self.end}"
            )


class Conditions(NamedTuple):
    if_version: int | None = None
    key: str | None = None  # the idempotency key: a repeat under it is not applied again
    fingerprint: bytes = b""  # tells a repeat from another write; by default, a digest of the change
    former_fingerprint: Callable[[], bytes] | None = None  # what the first release stored for the same call
    offsets: Offsets | None = None

    def recognizes(self, stored: bytes) -> bool:
        return stored == self.fingerprint or bool(self.former_fingerprint and stored == self.former_fingerprint())


UNCONDITIONAL = Conditions()


def check_idempotency_key(key: object) -> None:
    """The code is the one that HTTP gives. A header is narrower still: 255 ASCII characters at most."""
    if not (key and isinstance(key, str)) or "\0" in key:
        raise InvalidInput("malformed_header", f"an idempotency key is text, and not empty; got {excerpt(key)}")


def key_reused(key: str | None, effect: str) -> InvalidInput:
    return InvalidInput("idempotency_key_reused", f"the idempotency key {excerpt(key)} {effect} with another request")
