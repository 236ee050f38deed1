"""JSON records: one object a row, one field a feature."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import orjson

from bn_engine.arrays import Array, Floats
from bn_engine.errors import InvalidInput, excerpt
from bn_tables.keys import Keys, distinct_keys, find_key
from bn_tables.names import Features, answer_columns, listed, mismatch
from service.codecs.base import BYTES_PER_KEY_CELL, Decoding
from service.codecs.json_arrays import LISTS, OBJECTS, describe
from service.reply import Buffer

_VALUE_TYPES = {int, float, bool, type(None)}
_BYTES_PER_KEY = 400  # one record at a time becomes Python objects
_VALUES_AT_ONCE = 1 << 14


class Records(NamedTuple):
    names: dict[int, str]  # by channel, in the order and spelling that the request first used
    keys: Keys | None = None

    def answer_bytes(self, rows: int) -> int:
        """What repeating the names in every record takes."""
        return rows * (len(orjson.dumps([*self.names.values()])) + 2)


def are_records(node: Any) -> bool:
    return isinstance(node, LISTS) and len(node) > 0 and isinstance(node[0], OBJECTS)


def read_records(node: Any, field: str, decoding: Decoding) -> tuple[Floats, Records]:
    config = decoding.config
    if config.feature_names is None:
        raise mismatch(f"{field} holds records, but the layer has no feature_names to match; send lists of numbers")
    features, rows = Features(config.feature_names), sum(1 for _ in node)
    decoding.reserve(rows * config.num_features * 8)
    values = np.full((rows, config.num_features), np.nan)
    names: dict[int, str] = {}
    widest, key_cells, key_column = 0, list[Any](), (decoding.key or "", 0)
    decoding.reserve(rows * BYTES_PER_KEY_CELL * (decoding.key is not None))
    orders: dict[tuple[str, ...], tuple[list[str], Array, str | None]] = {}  # records nearly always repeat their keys
    for row, record in enumerate(node):
        if not isinstance(record, OBJECTS):
            raise InvalidInput(
                "invalid_value", f"{field}[{row}] must be a record like the first, got {describe(record)}"
            )
        if len(record) > widest:
            decoding.reserve((len(record) - widest) * _BYTES_PER_KEY)
            widest = len(record)
        keys = tuple(record)
        if keys not in orders:
            columns, key_name = features.match(keys), None
            if decoding.key is not None and (row == 0 or Features([decoding.key]).match(keys)):
                key_name = keys[at := find_key(config, keys, decoding.key)]
                key_column = key_column if row else (key_name, sum(place < at for place in columns))
            others = [name for name in keys if name != key_name]
            if decoding.options.extra != "ignore":
                features.refuse_extra(others, features.match(others), f"{field}[{row}]")
            if others and not columns:
                raise mismatch(f"expected the fields {listed(features.names)} in {field}[{row}]; got {listed(keys)}")
            for place, channel in columns.items():
                names.setdefault(channel, keys[place])
            if len(orders) * widest > _VALUES_AT_ONCE:
                orders.clear()
            orders[keys] = [keys[place] for place in columns], np.array([*columns.values()], np.intp), key_name
        wanted, channels, key_name = orders[keys]
        if not isinstance(record, dict):  # simdjson would find each key by a scan
            record = record.as_dict()
        cells = [record[key] for key in wanted]
        if not _VALUE_TYPES.issuperset(map(type, cells)):
            key = next(key for key in wanted if type(record[key]) not in _VALUE_TYPES)
            raise InvalidInput(
                "invalid_value",
                f"{field}[{row}][{excerpt(key)}] must be a number, a boolean or null, got {describe(record[key])}",
            )
        values[row, channels] = cells
        if decoding.key is not None:
            key_cells.append(record.get(key_name))
    grouped = None if decoding.key is None else Keys(*key_column, *distinct_keys(key_cells, key_column[0]))
    return values, Records(answer_columns(config, names), grouped)


def dump_records(rows: Array, records: Records) -> Iterator[Buffer]:
    """In pieces. NaN becomes null."""
    channels, names = [*records.names], [*records.names.values()]
    step = max(_VALUES_AT_ONCE // len(names), 1)
    if keys := records.keys:
        names.insert(keys.place, keys.name)
    for start in range(0, len(rows) or 1, step):
        cells = rows[start : start + step, channels].tolist()
        if keys:
            for row, code in zip(cells, keys.codes[start : start + step].tolist(), strict=True):
                row.insert(keys.place, keys.distinct[code])
        piece = [dict(zip(names, row, strict=True)) for row in cells]
        yield b"," if start else b"["
        yield memoryview(orjson.dumps(piece))[1:-1]
    yield b"]"
