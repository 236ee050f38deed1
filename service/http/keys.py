"""The API keys, as the settings give them: `KEY:SCOPE`, and after spaces any of `prefix=` and `label=`."""

import hashlib
import os
import re
import secrets
import tempfile
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from bn_core.errors import excerpt
from bn_core.names import NAME_PATTERN, covers
from bn_engine.errors import SetupError
from service.errors import RequestError
from service.settings import Settings

_PAIR = re.compile(r"([!-~]+):(read|write|admin)")
_OPTION = re.compile(rf"prefix={NAME_PATTERN}|label=\S{{1,100}}")


class Access(IntEnum):
    """Each scope includes the ones before it."""

    OPEN = 0
    READ = 1
    WRITE = 2
    ADMIN = 3


class Grant(NamedTuple):
    """What a key allows."""

    scope: Access
    prefix: str = ""
    label: str | None = None

    def covers(self, name: str) -> bool:
        return covers(self.prefix, name)

    def require(self, name: str) -> None:
        if not covers(self.prefix, name):
            raise RequestError(
                "insufficient_scope", f"this key is for names that start with {self.prefix!r}, not {excerpt(name)}"
            )


NOTHING, EVERYTHING = Grant(Access.OPEN), Grant(Access.ADMIN)


def read_api_keys(settings: Settings) -> dict[bytes, Grant]:
    """By each key's digest. No message quotes an entry, since any part of a wrong one may be the secret."""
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
    if settings.metrics_key_file and (key := _metrics_key(settings.metrics_key_file)) and entries:
        entries.append(f"{key}:read")
    keys: dict[bytes, Grant] = {}
    for number, entry in enumerate(entries, 1):
        key, grant = _parse(entry, f"API key number {number}")
        if keys.setdefault(hashlib.sha256(key.encode()).digest(), grant) != grant:
            raise SetupError("invalid_setting", f"API key number {number} repeats a key with another scope or option")
    return keys


def _metrics_key(path: Path) -> str:
    """Return the key in a file, which the first of several replicas makes."""
    try:
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
                print(secrets.token_hex(24), file=draft, flush=True)
                os.fchmod(draft.fileno(), 0o644)  # Prometheus runs as another user
                os.link(draft.name, path)
        return path.read_text(encoding="ascii").strip()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", "it is not ASCII")
        raise SetupError("invalid_setting", f"cannot read or make the metrics key file {path}: {reason}") from None


def _parse(entry: str, which: str) -> tuple[str, Grant]:
    first, *rest = entry.split()
    if not (pair := _PAIR.fullmatch(first)):
        raise SetupError("invalid_setting", f"{which} is not KEY:read, KEY:write or KEY:admin")
    options = dict(each.split("=", 1) for each in rest if _OPTION.fullmatch(each) and each.isprintable())
    if len(options) < len(rest):
        raise SetupError(
            "invalid_setting",
            f"after its scope, {which} may have prefix=START-OF-A-NAME and label=WORD, once each; "
            "keys are separated by commas or line ends",
        )
    return pair[1], Grant(Access[pair[2].upper()], options.get("prefix", ""), options.get("label"))


def _entries(text: str) -> list[str]:
    lines = [line for line in text.splitlines() if not line.lstrip().startswith("#")]
    return [entry.strip() for line in lines for entry in line.split(",") if entry.strip()]
