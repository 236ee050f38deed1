"""Matching columns to features, and keys to layers, by the server's rules."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import TypeVar
from urllib.parse import unquote

from bn_client.errors import InvalidInput

T = TypeVar("T")

_LONGEST_NAME = 200
_ESCAPED = re.compile(rb"[^A-Za-z0-9-]")
PADDING = " \t\xa0\u2009\u202f"  # what exports and fixed-width columns put around a key. It is no part of the key
_MARKED_FORMULA = re.compile(r"'(\s*[=+\-@]|[\t\r])")  # as a CSV keeps a spreadsheet from running a name


def loosely(name: str) -> str:
    """Return what is left of a name without its case, its surrounding spaces and its Unicode form."""
    unmarked = name[1:] if _MARKED_FORMULA.match(name) else name
    folded = unicodedata.normalize("NFKC", unmarked).casefold()
    return " ".join(unicodedata.normalize("NFKC", folded).split())


def listed(names: Sequence[object], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"{name!r:.60}" for name in names[:most]) + more


def mismatch(detail: str) -> InvalidInput:
    return InvalidInput("column_mismatch", detail)


def match(features: Sequence[str], header: Sequence[str]) -> dict[int, int]:
    """Return each matching column's channel, by the column's place. An exact name goes before a loose one."""
    exact = {name: channel for channel, name in enumerate(features)}
    loose: dict[str, list[int]] = {}
    if not exact.keys() >= set(header):
        for channel, name in enumerate(features):
            loose.setdefault(loosely(name), []).append(channel)
    places: dict[int, int] = {}
    for place, column in enumerate(header):
        candidates = [exact[column]] if column in exact else loose.get(loosely(column), [])
        if len(candidates) > 1:
            names = listed([features[channel] for channel in candidates])
            raise mismatch(f"column {column!r} could be any of {names}; spell it exactly")
        for channel in candidates:
            if channel in places:
                raise mismatch(
                    f"columns {header[places[channel]]!r} and {column!r} are both "
                    f"the feature {features[channel]!r}; rename or remove one"
                )
            places[channel] = place
    return {place: channel for channel, place in places.items()}


def find(header: Sequence[str], name: str, role: str) -> int:
    """Return the place of the column that has a role, such as "key"."""
    for place in match([name], header):
        return place
    raise mismatch(f"the table has no {role} column {name!r}; it has {listed(header, 20) or 'none'}")


def column_name(label: object, option: str) -> str:
    """Return the name of the column that an option gives. pandas' labels may be numbers, and count as text."""
    if isinstance(label, bool) or not isinstance(label, str | Integral):
        raise InvalidInput(
            "invalid_value",
            f"{option} is the name of one column, got a {type(label).__name__}; to take several, join them into one",
        )
    return str(label)


def key_text(cell: object, column: str) -> str:
    """Return a key as text, so that 7, "7" and "7 " are one key."""
    if cell is None or (isinstance(cell, str) and not cell.strip(PADDING)):
        raise InvalidInput("invalid_value", f"the key {column!r} is missing in a row")
    if isinstance(cell, bool) or not isinstance(cell, str | Integral):
        raise InvalidInput("invalid_value", f"the key {column!r} must be text or an integer, got {cell!r:.60}")
    return str(cell).strip(PADDING)


def key_layer(table: str, key: str) -> str:
    """Return the name of a key's layer. Each byte but a letter, a digit or a hyphen is written as `_XX`."""
    try:
        text = key[: _LONGEST_NAME + 1].encode()
    except UnicodeEncodeError:
        raise InvalidInput("invalid_value", f"the key {key!r:.60} has half of a surrogate pair") from None
    name = f"{table}.{_ESCAPED.sub(lambda byte: b'_%02X' % byte[0][0], text).decode()}"
    if len(name) > _LONGEST_NAME:
        raise InvalidInput("invalid_name", f"the key {key!r:.60} makes a layer name of over {_LONGEST_NAME} characters")
    return name


def key_of(layer: str) -> str:
    """Undo `key_layer`."""
    return unquote(layer.rpartition(".")[2].replace("_", "%"), errors="replace")


def without_padding(by_key: Mapping[str, T]) -> dict[str, T]:
    """Return a table's stored keys as `key_text` spells them. A padded key serves unless the plain key is there too."""
    padded = {key.strip(PADDING): by_key[key] for key in sorted(by_key, reverse=True)}
    return {key: by_key.get(key, value) for key, value in padded.items()}


def layers_by_key(table: str, layers: Iterable[str]) -> dict[str, str]:
    """Return the names directly under a table, by their keys."""
    return without_padding({key_of(layer): layer for layer in layers if layer.rpartition(".")[0] == table})
