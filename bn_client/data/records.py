"""Records, which are one mapping a row, as JSON and back."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from numbers import Integral
from typing import Any

import orjson

from bn_client.data.frames import NUMBERS, as_number, is_number
from bn_client.data.tables import is_key
from bn_core.columns import loosely
from bn_core.errors import InvalidInput
from bn_core.profile.categories import NOT_SENT, Pseudonyms, Watchlist, value_of

Record = Mapping[Any, Any]


def are_records(value: object) -> bool:
    """Say whether this is one record, or a list of them."""
    if isinstance(value, list | tuple):
        return len(value) > 0 and isinstance(value[0], Mapping)
    return isinstance(value, Mapping)


def listed_records(value: Record | Sequence[Record]) -> Sequence[Record]:
    if isinstance(value, Mapping):
        return [value]
    for row, record in enumerate(value):
        if type(record) is not dict and not isinstance(record, Mapping):
            raise InvalidInput("invalid_value", f"row {row} must be a record like the first, got {record!r:.60}")
    return value


def have_text(records: Sequence[Record], key: str | None) -> bool:
    """Say whether a field besides the key holds something that is no number."""
    forms = {(tuple(record), tuple(map(type, record.values()))) for record in records}
    return any(
        not (issubclass(kind, NUMBERS | None) or is_key(str(name), key))
        for form in forms
        for name, kind in zip(*form, strict=True)
    )


def write(records: Sequence[Record], key: str | None, watchlist: Watchlist) -> bytes:
    """Return a request's JSON. Of a field that is no number, key or category, only the type travels."""
    categories, pseudonyms = {loosely(name): known for name, known in watchlist.items()}, Pseudonyms()

    @cache
    def sender(name: str) -> Callable[[Any], Any]:
        if is_key(name, key):
            return partial(_key, name)
        if loosely(name) not in categories:
            return partial(_cell, name)
        return value_of if categories[loosely(name)] is not None else lambda cell: pseudonyms.of(value_of(cell))

    rows = [{str(name): sender(str(name))(cell) for name, cell in record.items()} for record in records]
    try:
        return orjson.dumps({"data": rows})
    except orjson.JSONEncodeError as error:
        raise InvalidInput("invalid_value", f"a key or a field's name cannot be sent as JSON: {error}") from None


def read(content: bytes, sent: Record | Sequence[Record]) -> Any:
    rows = orjson.loads(content)["data"]
    return rows[0] if isinstance(sent, Mapping) else rows


def _key(name: str, cell: Any) -> Any:
    if isinstance(cell, str | bool):
        return cell
    return int(cell) if isinstance(cell, Integral) else _cell(name, cell)


def _cell(name: str, cell: Any) -> Any:
    if type(cell) is not float:
        if cell is None or type(cell) is bool:
            return cell
        if not is_number(cell):
            return f"<{type(cell).__name__}{NOT_SENT}"  # the server quotes this if it refuses the field
        cell = as_number(cell)
    if math.isinf(cell):
        raise InvalidInput("non_finite_input", f"the field {name!r} must be finite, got {cell}")
    return cell  # NaN is written as null
