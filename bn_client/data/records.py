"""Records, which are one mapping a row, as JSON and back."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from numbers import Integral
from typing import Any

import orjson

from bn_client.data.frames import NUMBERS, as_number, is_null, is_number
from bn_client.data.tables import is_key
from bn_core.columns import loosely
from bn_core.errors import InvalidInput
from bn_core.profile.categories import NOT_SENT, Pseudonyms, Watchlist, value_of

Record = Mapping[Any, Any]

# orjson would write null for these. They are refused only in a feature, which the server alone knows.
_INFINITIES = {math.inf: orjson.Fragment(b"1e999"), -math.inf: orjson.Fragment(b"-1e999")}


def are_records(value: object) -> bool:
    """Say whether this is one record, or a list of them."""
    if isinstance(value, list | tuple):
        return len(value) == 0 or isinstance(value[0], Mapping)
    return isinstance(value, Mapping)


def listed_records(value: Record | Sequence[Record]) -> Sequence[Record]:
    if isinstance(value, Mapping):
        return [value]
    for row, record in enumerate(value):
        if type(record) is not dict and not isinstance(record, Mapping):
            raise InvalidInput("invalid_value", f"row {row} must be a record like the first, got {record!r:.60}")
    return value


def hold_text(records: Sequence[Record], key: str | None) -> bool:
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
            return _cell
        return value_of if categories[loosely(name)] is not None else lambda cell: pseudonyms.of(value_of(cell))

    rows = [{str(name): sender(str(name))(cell) for name, cell in record.items()} for record in records]
    try:
        return orjson.dumps({"data": rows})
    except orjson.JSONEncodeError as error:
        raise InvalidInput("invalid_value", f"a key or a field's name cannot be sent as JSON: {error}") from None


def read(content: bytes, sent: Record | Sequence[Record]) -> Any:
    """Return an answer's records, or its one record if only one was sent."""
    rows = orjson.loads(content)["data"]
    return rows[0] if isinstance(sent, Mapping) else rows


def _key(name: str, cell: Any) -> Any:
    """The server refuses a float or a missing key, and names its row."""
    if isinstance(cell, str | bool):
        return cell
    if is_number(cell) or is_null(cell):
        return int(cell) if isinstance(cell, Integral) else _cell(cell)
    raise InvalidInput("invalid_value", f"the key {name!r} must be text or an integer, got {cell!r:.60}")


def _cell(cell: Any) -> Any:
    if type(cell) is not float:
        if type(cell) is bool:
            return cell
        if not is_number(cell):
            return None if is_null(cell) else f"<{type(cell).__name__}{NOT_SENT}"  # a refusal quotes this
        cell = as_number(cell)
    return _INFINITIES[cell] if math.isinf(cell) else cell  # NaN is written as null
