"""Who may do what: API keys with their scopes, and the origins that may write."""

import hashlib
import hmac
from collections.abc import Callable
from typing import Any

from bn_core.errors import excerpt
from bn_engine.errors import SetupError
from bn_engine.store import marks
from bn_engine.store.database import Database
from service.errors import RequestError
from service.http.keys import EVERYTHING, NOTHING, Grant, read_api_keys
from service.http.keys import Access as Access
from service.settings import Settings

# A route's scope, or a function of its parsed query that gives the scope. Its docstring goes into the OpenAPI document.
Requirement = Access | Callable[[Any], Access]


def tagging(query: Any) -> Access:
    """`write`, or `admin` with `replace`."""
    return Access.ADMIN if query.replace else Access.WRITE


class Guard:
    def __init__(self, settings: Settings) -> None:
        self._api_keys = read_api_keys(settings)
        self._allows_no_keys = settings.allow_no_keys
        self._origins = {origin.encode() for origin in settings.origins}

    @property
    def has_api_keys(self) -> bool:
        return bool(self._api_keys)

    def protect(self, store: Database) -> None:
        """Mark a store that is served with keys, and refuse to serve a marked one without any."""
        with store.reading() as session:
            has_had_keys = marks.has(session, marks.SERVED_WITH_KEYS)
        if self._api_keys and not has_had_keys:
            with store.writing() as session:
                marks.add(session, marks.SERVED_WITH_KEYS)
        elif has_had_keys and not (self._api_keys or self._allows_no_keys):
            raise SetupError(
                "invalid_setting",
                f"the store {store.label} has been served with API keys, and none is set now. Set BN_API_KEYS, "
                "or open the store to anyone with --allow-no-keys (BN_ALLOW_NO_KEYS=true)",
            )

    def identify(self, headers: dict[bytes, bytes], requirement: Requirement | None) -> Grant:
        if not self._api_keys or requirement is Access.OPEN:
            return EVERYTHING
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        # Digests have one length, and all are compared, so the time taken says nothing about any key.
        offered, granted = hashlib.sha256(key.strip()).digest(), NOTHING
        for digest, grant in self._api_keys.items():
            if hmac.compare_digest(digest, offered):
                granted = grant
        if scheme.lower() != b"bearer" or granted is NOTHING:
            raise RequestError("unauthenticated", "send a valid API key, as `Authorization: Bearer KEY`")
        return granted

    def authorize(self, headers: dict[bytes, bytes], granted: Access, needed: Access) -> None:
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
