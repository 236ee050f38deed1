"""Which layers make up a model, and what a key's layer is called."""

import re
from urllib.parse import unquote

from bn_engine.errors import InvalidInput, excerpt

_LONGEST_NAME = 200
_ESCAPED = re.compile(rb"[^A-Za-z0-9-]")
PADDING = " \t\xa0\u2009\u202f"  # what exports and fixed-width columns put around a key. It is no part of the key
_ESCAPED_PADDING = "|".join("_" + space.encode().hex("_").upper() for space in PADDING)
_PADDED = re.compile(rf"(?<=\.)(?:{_ESCAPED_PADDING})+(?=[^.]+$)|(?:{_ESCAPED_PADDING})+$")


def within(name: str, model: str) -> bool:
    """A model is the layer of its own name, and those whose names go on from there with a dot."""
    return name == model or name.startswith(f"{model}.")


def covers(prefix: str, name: str) -> bool:
    """The prefix `m.` also covers the name `m`. Whatever covers a model's name covers all its layers."""
    return name.startswith(prefix) or prefix == f"{name}."


def above(name: str) -> list[str]:
    """Return the name that this one lies directly under, if it has one."""
    return [name.rpartition(".")[0]] if "." in name else []


def family_of(name: str) -> str:
    """The widest model that a layer belongs to."""
    return name.partition(".")[0]


def key_of(label: str) -> str:
    """Undo `key_layer`, given the part of the layer's name that follows the model's."""
    return unquote(label.replace("_", "%"), errors="replace")


def key_layer(model: str, key: str | int) -> str:
    """Each byte but a letter, a digit or a hyphen is written as `_XX`, so that no two keys share a name."""
    try:
        text = str(key).strip(PADDING)[: _LONGEST_NAME + 1].encode()
    except UnicodeEncodeError:
        raise InvalidInput("invalid_value", f"the key {excerpt(key)} has half of a surrogate pair") from None
    name = f"{model}.{_ESCAPED.sub(lambda byte: b'_%02X' % byte[0][0], text).decode()}"
    if not text:
        raise InvalidInput("invalid_value", f"the key {excerpt(key)} is blank")
    if len(name) > _LONGEST_NAME:
        raise InvalidInput(
            "invalid_name", f"the key {excerpt(key)} makes a layer name of over {_LONGEST_NAME} characters"
        )
    return name


def without_padding(name: str) -> str:
    """Return the name that `key_layer` gives for a stored layer's key. A store may have layers of padded keys."""
    return _PADDED.sub("", name)
