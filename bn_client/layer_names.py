"""The names of a model's layers, and of sources."""

import re

from bn_client.errors import InvalidInput

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}")


def dotted(*parts: str) -> str:
    """A path of which any part may be empty, as that of a model's root is."""
    return ".".join(filter(None, parts))


def relative(prefix: str, name: str) -> str:
    return name[len(prefix) + 1 :]


def layer_name(prefix: str, path: str) -> str:
    name = dotted(prefix, path)
    if not prefix or not _NAME.fullmatch(name):
        raise InvalidInput(
            "invalid_name",
            f"the prefix {prefix[:200]!r} and the module {path[:200]!r} make no layer name, which is 1 to 200 "
            "letters, digits, '.', '_' or '-', and starts with a letter or digit",
        )
    return name


def check_source(source: str | None) -> None:
    if source is not None and not (isinstance(source, str) and _NAME.fullmatch(source)):
        raise InvalidInput("invalid_name", f"a source is named as a layer is; got {str(source)[:200]!r}")
