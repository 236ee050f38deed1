"""Who may do what: API keys with their scopes, and the origins that may write."""

import hashlib
import hmac
import re
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from bn_engine.errors import SetupError, excerpt
from service.errors import RequestError
from service.settings import Settings


class Access(IntEnum):
    """Each scope includes the ones before it."""

    OPEN = 0
    READ = 1
    WRITE = 2
    ADMIN = 3


# A route's scope, or a function of its parsed query that gives the scope.
Requirement = Access | Callable[[Any], Access]

_PAIR = re.compile(r"([!-~]+):(read|write|admin)")


class Guard:
    def __init__(self, settings: Settings) -> None:
        self._api_keys = _read_api_keys(settings)
        self._origins = {origin.encode() for origin in settings.origins}

    @property
    def has_api_keys(self) -> bool:
        return bool(self._api_keys)

    def identify(self, headers: dict[bytes, bytes], requirement: Requirement | None) -> Access:
        if not self._api_keys or requirement is Access.OPEN:
            return Access.ADMIN
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        # Digests have one length, and all are compared, so the time taken says nothing about any key.
        offered, granted = hashlib.sha256(key.strip()).digest(), Access.OPEN
        for digest, scope in self._api_keys.items():
            if hmac.compare_digest(digest, offered):
                granted = scope
        if scheme.lower() != b"bearer" or granted is Access.OPEN:
            raise RequestError("unauthenticated", "send a valid API key, as `Authorization: Bearer KEY`")
        return granted

    def authorize(
        self, headers: dict[bytes, bytes], granted: Access, requirement: Requirement | None, query: Any
    ) -> None:
        if requirement is None:
            raise RequestError("insufficient_scope", "this route declares no scope, so nobody may call it")
        needed = requirement if isinstance(requirement, Access) else requirement(query)
        if granted < needed:
            raise RequestError(
                "insufficient_scope",
                f"this call needs a key with the scope {needed.name.lower()}; this one has {granted.name.lower()}",
            )
        if needed >= Access.WRITE and (origin := headers.get(b"origin")) is not None:
            origin = origin.lower()
            if origin not in self._origins and origin.partition(b"://")[2] != headers.get(b"host", b"-").lower():
                raise RequestError(
                    "origin_not_allowed",
                    f"a page from {excerpt(origin.decode('latin-1'))} may not write here; see BN_ALLOWED_ORIGINS",
                )


def _read_api_keys(settings: Settings) -> dict[bytes, Access]:
    entries = _entries(settings.api_keys.get_secret_value())
    if path := settings.api_keys_file:
        try:
            from_file = _entries(path.read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", "it is not UTF-8")
            raise SetupError("invalid_setting", f"cannot read the keys file {path}: {reason}") from None
        if not from_file:  # an empty secret must not open the server
            raise SetupError("invalid_setting", f"the keys file {path} holds no key")
        entries += from_file
    elif settings.api_keys.get_secret_value() and not entries:
        raise SetupError("invalid_setting", "BN_API_KEYS is set, but holds no key")
    keys: dict[bytes, Access] = {}
    for number, entry in enumerate(entries, 1):
        if not (pair := _PAIR.fullmatch(entry)):
            raise SetupError("invalid_setting", f"API key number {number} is not KEY:read, KEY:write or KEY:admin")
        scope = Access[pair[2].upper()]
        if keys.setdefault(hashlib.sha256(pair[1].encode()).digest(), scope) is not scope:
            raise SetupError("invalid_setting", f"API key number {number} repeats a key with another scope")
    return keys


def _entries(text: str) -> list[str]:
    lines = [line for line in text.splitlines() if not line.lstrip().startswith("#")]
    return [entry.strip() for line in lines for entry in line.split(",") if entry.strip()]
