"""The names of layers: which are valid, which make up a model, and what a key's layer is called."""

import re
from collections.abc import Iterable, Mapping
from enum import Enum
from numbers import Integral
from typing import TypeVar
from urllib.parse import unquote

from bn_core.errors import InvalidInput, excerpt

T = TypeVar("T")

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}"
MISSING_WORDS = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "#N/A", "#NA", "<NA>", "\\N")
PADDING = " \t\xa0\u2009\u202f"  # what exports and fixed-width columns put around a key. It is no part of the key

_NAME = re.compile(NAME_PATTERN)
_LONGEST_NAME = 200
_ESCAPED = re.compile(rb"[^A-Za-z0-9-]")
_ESCAPED_PADDING = "|".join("_" + space.encode().hex("_").upper() for space in PADDING)
_PADDED = re.compile(rf"(?<=\.)(?:{_ESCAPED_PADDING})+(?=[^.]+$)|(?:{_ESCAPED_PADDING})+$")


def check_name(name: str, kind: str = "layer name") -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InvalidInput(
            "invalid_name",
            f"a {kind} is 1 to 200 letters, digits, '.', '_' or '-', and starts with a letter or digit; "
            f"got {excerpt(name)}",
        )


def check_tag(tag: str) -> None:
    check_name(tag, "tag")
    if tag.isdigit():
        raise InvalidInput("invalid_name", f"a tag of digits alone would read as a version; got {tag!r}")


def check_source(source: str | None, record: bool = True) -> None:
    if source is not None:
        check_name(source, "source")
        if not record:
            raise InvalidInput("invalid_value", "a source names recorded traffic, so it needs record=true")


def dotted(*parts: str) -> str:
    """Join a path of which any part may be empty, as that of a model's root is."""
    return ".".join(filter(None, parts))


def relative(model: str, name: str) -> str:
    """Return a layer's path within its model."""
    return name[len(model) + 1 :]


def layer_name(model: str, path: str) -> str:
    """Return the name of the layer for a module's path."""
    check_name(model)
    check_name(name := dotted(model, path), f"layer name (here for the module {excerpt(path, 200)})")
    return name


def within(name: str, model: str) -> bool:
    """Say whether a layer belongs to a model: it has the model's name, perhaps followed by a dot and more."""
    return name == model or name.startswith(f"{model}.")


def covers(prefix: str, name: str) -> bool:
    """Say whether a prefix covers a name. `m.` also covers `m`, so that it covers a whole model."""
    return name.startswith(prefix) or prefix == f"{name}."


def matches(text: str, *names: str) -> bool:
    """Say whether a search finds any of these names: in any part of it, and in any letter case."""
    wanted = text.strip().casefold()
    return any(wanted in name.casefold() for name in names)


def above(name: str) -> list[str]:
    """Return the name that this one lies directly under, if it has one."""
    return [name.rpartition(".")[0]] if "." in name else []


def family_of(name: str) -> str:
    """Return the widest model that a layer belongs to."""
    return name.partition(".")[0]


def key_text(cell: object, column: str, row: int | None = None) -> str:
    """Return a cell of the key column as text, so that 7, "7" and "7 " are one key."""
    if isinstance(cell, str | Integral) and not isinstance(cell, bool) and (text := _spelt(cell)):
        return text
    key = f"the key {excerpt(column)}" + ("" if row is None else f" in row {row}")
    if cell is None or isinstance(cell, str):
        raise InvalidInput("invalid_value", f"{key} is missing{' in a row' if row is None else ''}")
    raise InvalidInput("invalid_value", f"{key} must be text or an integer, got {excerpt(cell)}")


def _spelt(key: object) -> str:
    """`str` would spell a member of an enum by its name."""
    return str(key.value if isinstance(key, Enum) else key).strip(PADDING)


def key_layer(table: str, key: str | int) -> str:
    """Return the name of a key's layer. Each byte but a letter, a digit or a hyphen is written as `_XX`."""
    try:
        text = _spelt(key)[: _LONGEST_NAME + 1].encode()
    except UnicodeEncodeError:
        raise InvalidInput("invalid_value", f"the key {excerpt(key)} has half of a surrogate pair") from None
    name = f"{table}.{_ESCAPED.sub(lambda byte: b'_%02X' % byte[0][0], text).decode()}"
    if not text:
        raise InvalidInput("invalid_value", f"the key {excerpt(key)} is blank")
    if len(name) > _LONGEST_NAME:
        raise InvalidInput(
            "invalid_name", f"the key {excerpt(key)} makes a layer name of over {_LONGEST_NAME} characters"
        )
    return name


def label_of(layer: str) -> str:
    """Return the last part of a layer's name. For a key's layer, that is the escaped key."""
    return layer.rpartition(".")[2]


def key_of(layer: str) -> str:
    """Undo `key_layer`, given the layer's name or its label."""
    return unquote(label_of(layer).replace("_", "%"), errors="replace")


def without_padding(layer: str) -> str:
    """Return the name that `key_layer` gives for a stored layer's key. A store may have layers of padded keys."""
    return _PADDED.sub("", layer)


def by_plain_key(by_key: Mapping[str, T]) -> dict[str, T]:
    """Return stored keys without their padding. A padded key serves unless the plain key is stored too."""
    padded = {key.strip(PADDING): by_key[key] for key in sorted(by_key, reverse=True)}
    return {key: by_key.get(key, value) for key, value in padded.items()}


def layers_by_key(table: str, layers: Iterable[str]) -> dict[str, str]:
    """Return the names directly under a table, by their keys."""
    return by_plain_key({key_of(layer): layer for layer in layers if above(layer) == [table]})


def deliveries_of(name: str) -> str:
    """Return the name under which the feeds of a layer's deliveries are stored. No layer can have it."""
    return f"{name}/deliveries"
