"""What a caller can ask of a write: that it meets a given version, and that it happens once."""

import re
from collections.abc import Callable
from typing import NamedTuple

from bn_engine.errors import InvalidInput, excerpt

_IDEMPOTENCY_KEY = re.compile(r"[ -~]{1,255}")


class Conditions(NamedTuple):
    if_version: int | None = None
    key: str | None = None  # the idempotency key: a repeat under it is not applied again
    fingerprint: bytes = b""  # tells a repeat from another write; by default, a digest of the change
    format_1_fingerprint: Callable[[], bytes] | None = None  # what the first release stored for the same call

    def recognizes(self, stored: bytes) -> bool:
        return stored == self.fingerprint or bool(self.format_1_fingerprint and stored == self.format_1_fingerprint())


UNCONDITIONAL = Conditions()


def check_idempotency_key(key: object) -> None:
    if not (isinstance(key, str) and _IDEMPOTENCY_KEY.fullmatch(key)):
        raise InvalidInput("malformed_header", f"an Idempotency-Key is 1 to 255 ASCII characters; got {excerpt(key)}")
