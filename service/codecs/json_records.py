"""JSON records: one object a row, one field a feature."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import orjson

from bn_core.arrays import Array, Floats
from bn_core.columns import Features, find_categories, mismatch
from bn_core.errors import InvalidInput, excerpt, listed
from bn_core.profile.categories import NOT_SENT, Carried
from bn_engine.layers.config import LayerConfig
from bn_tables.keys import KeyColumn, distinct_keys
from service.codecs.base import BYTES_PER_KEY_CELL, Decoding, answer_columns, key_place
from service.codecs.frames import Frame, Reading
from service.codecs.json_arrays import LISTS, OBJECTS, describe
from service.reply import Buffer

_VALUE_TYPES = {int, float, bool, type(None)}
_CELL_TYPES = {*_VALUE_TYPES, str}
_BYTES_PER_KEY = 400  # one record at a time becomes Python objects
_VALUES_AT_ONCE = 1 << 14
# Callers repeat their fields, and matching those takes as long as all the rest of a request for one record.
_MOST_REMEMBERED = 256
_LONGEST_REMEMBERED = 1 << 12  # characters, in a record's fields and the layer's features together


class Records(NamedTuple):
    """The fields of an answer's records: in the order and spelling that the request first used."""

    names: list[str]
    channels: Array
    name_bytes: int  # what repeating the names in one record takes
    keys: KeyColumn | None = None

    @classmethod
    def of(cls, config: LayerConfig, asked: dict[int, str], keys: KeyColumn | None = None) -> "Records":
        columns = answer_columns(config, asked)
        names = [*columns.values()]
        return cls(names, np.array([*columns], np.intp), len(orjson.dumps(names)) + 2, keys)


class _Match(NamedTuple):
    """What a record's fields are to a layer."""

    features: dict[int, str]  # by channel, in the record's order
    channels: Array
    key: tuple[str, int] | None  # the key's field, and how many features come before it
    categories: dict[str, str]  # each one's field


@dataclass(frozen=True, slots=True)
class RecordFrame:
    """The fields of a body's one record, in whatever order they come."""

    fields: frozenset[str]
    by_channel: tuple[str, ...]  # the features as the answer names them. The record may lack some
    others: frozenset[str]  # the fields that the answer leaves out
    categories: dict[str, str]
    before: bytes = b""  # in an answer
    after: bytes = b""

    @classmethod
    def of(cls, fields: tuple[str, ...], match: _Match, records: Records) -> "RecordFrame":
        by_channel = tuple(name for _, name in sorted(zip(records.channels.tolist(), records.names, strict=True)))
        return cls(frozenset(fields), by_channel, frozenset(fields) - {*by_channel}, match.categories)

    def read(self, body: Buffer) -> Reading | None:
        try:
            [(name, [record])] = orjson.loads(body).items()
            numbers = [*map(record.get, self.by_channel)]
        except (ValueError, TypeError, AttributeError):
            return None
        if name != "data" or record.keys() != self.fields or not _VALUE_TYPES.issuperset(map(type, numbers)):
            return None
        kinds = [type(record[field]) for field in self.others]
        # The parser drops a field that comes twice. Its quotes give it away.
        if bytes(body).count(b'"') != 2 * (1 + len(record) + kinds.count(str)) or not _CELL_TYPES.issuperset(kinds):
            return None
        carried = {name: [record[own]] for name, own in self.categories.items() if _was_sent(record[own])}
        for field in self.others:
            del record[field]
        return np.array(numbers, np.float64).tobytes(), record, carried

    def around(self, values: Array, echo: dict[str, Any]) -> bytes:
        echo.update(zip(self.by_channel, values[0].tolist(), strict=True))
        return self.before + orjson.dumps([echo]) + self.after

    def of_answer(self, before: bytes, after: bytes) -> Frame:
        return replace(self, before=before, after=after)


_remembered: dict[tuple[Any, ...], tuple[_Match, Records, RecordFrame | None]] = {}  # of first records


def are_records(node: Any) -> bool:
    return isinstance(node, LISTS) and len(node) > 0 and isinstance(node[0], OBJECTS)


def read_records(node: Any, field: str, decoding: Decoding) -> tuple[Floats, Records, Carried, Frame | None]:
    config = decoding.config
    if config.feature_names is None:
        raise mismatch(f"{field} holds records, but the layer has no feature_names to match; send lists of numbers")
    rows = sum(1 for _ in node)
    decoding.reserve(rows * (config.num_features * 8 + BYTES_PER_KEY_CELL * (decoding.key is not None)))
    values = np.empty((rows, config.num_features))
    matching, widest, key_cells = _Matching(field, decoding), 0, list[Any]()
    carried: dict[str, list[Any]] = {}
    decoding.reserve(rows * len(decoding.categories) * BYTES_PER_KEY_CELL)
    for row, record in enumerate(node):
        if not isinstance(record, OBJECTS):
            raise InvalidInput(
                "invalid_value", f"{field}[{row}] must be a record like the first, got {describe(record)}"
            )
        if len(record) > widest:
            decoding.reserve((len(record) - widest) * _BYTES_PER_KEY)
            widest = len(record)
        cells = record if isinstance(record, dict) else record.as_dict()  # simdjson would find each field by a scan
        has_duplicates = len(cells) < len(record)  # the dict has dropped them, and the match must refuse them
        match = matching.of(tuple(record if has_duplicates else cells), row)
        is_exact = len(cells) == len(match.features)
        numbers = [*cells.values()] if is_exact else [cells[name] for name in match.features.values()]
        if not _VALUE_TYPES.issuperset(map(type, numbers)):
            name = next(name for name in match.features.values() if type(cells[name]) not in _VALUE_TYPES)
            raise InvalidInput(
                "invalid_value",
                f"{field}[{row}][{excerpt(name)}] must be a number, a boolean or null, got {describe(cells[name])}",
            )
        if len(numbers) < config.num_features:
            values[row] = np.nan
        values[row][match.channels] = numbers
        if decoding.key is not None:
            key_cells.append(cells.get(match.key[0]) if match.key else None)
        for name, own in match.categories.items():
            cell = cells[own]
            if type(cell) not in _CELL_TYPES:
                where = f"{field}[{row}][{excerpt(own)}]"
                raise InvalidInput("invalid_value", f"{where} is a category, so it must be text, a number or null")
            if _was_sent(cell):
                carried.setdefault(name, []).append(cell)
    return values, matching.answer(key_cells), carried, matching.frame if rows == 1 else None


def _was_sent(cell: object) -> bool:
    return type(cell) is not str or not cell.endswith(NOT_SENT)


class _Matching:
    """Matches the records of one list to the layer. They nearly always repeat their fields."""

    def __init__(self, field: str, decoding: Decoding) -> None:
        self._field, self._decoding = field, decoding
        self._known: dict[tuple[str, ...], _Match] = {}
        self._fields_known = 0
        self.frame: RecordFrame | None = None  # of the first record
        self._later_names: dict[int, str] = {}  # of the features that the first record lacks

    def of(self, fields: tuple[str, ...], row: int) -> _Match:
        if row == 0:
            self._first_fields = fields
            self._first, self._records, self.frame = self._match_first(fields)
        if row == 0 or fields == self._first_fields:
            return self._first
        if fields not in self._known:
            if self._fields_known > _VALUES_AT_ONCE:
                self._known, self._fields_known = {}, 0
            self._known[fields] = match = self._match(fields, row)
            self._fields_known += len(fields)
            for channel, name in match.features.items():
                if channel not in self._first.features:
                    self._later_names.setdefault(channel, name)
        return self._known[fields]

    def answer(self, key_cells: list[Any]) -> Records:
        records, key = self._records, self._first.key
        if self._later_names:
            records = Records.of(self._decoding.config, self._first.features | self._later_names)
        return records._replace(keys=KeyColumn(*key, *distinct_keys(key_cells, key[0]))) if key else records

    @cached_property
    def _features(self) -> Features:
        return Features(self._decoding.config.feature_names or ())

    def _match_first(self, fields: tuple[str, ...]) -> tuple[_Match, Records, RecordFrame | None]:
        config = self._decoding.config
        question = (
            fields,
            config.feature_names,
            self._decoding.key,
            self._decoding.options.extra,
            self._decoding.categories,
        )
        found = _remembered.get(question)
        if found is None:
            match = self._match(fields, 0)
            records = Records.of(config, match.features)
            if len(fields) + sum(map(len, fields)) + records.name_bytes >= _LONGEST_REMEMBERED:
                return match, records, None
            if len(_remembered) >= _MOST_REMEMBERED:
                _remembered.clear()
            found = _remembered[question] = match, records, RecordFrame.of(fields, match, records)
        return found

    def _match(self, fields: tuple[str, ...], row: int) -> _Match:
        decoding, features, where = self._decoding, self._features, f"{self._field}[{row}]"
        columns, key = features.match(fields), None
        if decoding.key is not None and (row == 0 or Features([decoding.key]).match(fields)):
            at = key_place(decoding.config, fields, decoding.key)
            key = fields[at], sum(place < at for place in columns)
        categories = {name: fields[at] for at, name in find_categories(fields, decoding.categories).items()}
        others = [name for name in fields if not (key and name == key[0]) and name not in categories.values()]
        if decoding.options.extra != "ignore":
            features.refuse_extra(others, features.match(others), where)
        if others and not columns:
            raise mismatch(f"expected the fields {listed(features.names)} in {where}; got {listed(fields)}")
        names = {channel: fields[place] for place, channel in columns.items()}
        return _Match(names, np.array([*names], np.intp), key, categories)


def dump_records(rows: Array, records: Records) -> Iterator[Buffer]:
    """In pieces. NaN becomes null."""
    names = [*records.names]
    step = max(_VALUES_AT_ONCE // len(names), 1)
    if keys := records.keys:
        names.insert(keys.place, keys.name)
    for start in range(0, len(rows) or 1, step):
        cells = rows[start : start + step].take(records.channels, axis=1).tolist()
        if keys:
            for row, code in zip(cells, keys.codes[start : start + step].tolist(), strict=True):
                row.insert(keys.place, keys.distinct[code])
        piece = [dict(zip(names, row, strict=True)) for row in cells]
        yield b"," if start else b"["
        yield memoryview(orjson.dumps(piece))[1:-1]
    yield b"]"
