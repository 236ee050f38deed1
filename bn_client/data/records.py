"""Records, which are one mapping a row, as JSON and back."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from bn_client.data.frames import as_number, is_number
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


def document(value: Record | Sequence[Record], key: str | None, watchlist: Watchlist) -> dict[str, Any]:
    """Return a request's JSON. Of a field that is no number, key or category, only the type travels."""
    categories, pseudonyms = {loosely(name): known for name, known in watchlist.items()}, Pseudonyms()

    def sent(name: str, cell: Any) -> Any:
        if not categories or loosely(name) not in categories or is_key(name, key):
            return _cell(name, cell, key)
        return value_of(cell) if categories[loosely(name)] is not None else pseudonyms.of(value_of(cell))

    return {"data": [{str(name): sent(str(name), cell) for name, cell in row.items()} for row in listed_records(value)]}


def _cell(name: str, cell: Any, key: str | None) -> Any:
    if cell is None or isinstance(cell, bool) or (isinstance(cell, str) and is_key(name, key)):
        return cell
    if not is_number(cell):
        return f"<{type(cell).__name__}{NOT_SENT}"  # the server quotes this if it refuses the field
    if isinstance(cell, Integral) and is_key(name, key):
        return int(cell)
    number = as_number(cell)
    if math.isinf(number):
        raise InvalidInput("non_finite_input", f"the field {name!r} must be finite, got {number}")
    return None if math.isnan(number) else number
