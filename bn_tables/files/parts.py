"""Several files of one format as one table. Their columns are matched by name, and they are read one at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from bn_core.arrays import FLOAT64
from bn_core.arrow import copy_column, is_pandas_index, key_cells, non_numeric_fields, retyped_metadata
from bn_core.columns import EMPTY, mismatch
from bn_core.errors import InvalidInput, excerpt, listed
from bn_tables.arrow.json_lines import JsonLinesTable
from bn_tables.csv import numbers
from bn_tables.options import CsvOptions, Dialect, malformed, mark_missing
from bn_tables.source import Chunk, Mapper, T, Table, Wanted, require_finite


class OpenPart(NamedTuple):
    table: Table
    kind: str  # its format, as people call it
    share_read: Callable[[], float]


class PartFile(NamedTuple):
    name: str
    open: Callable[[], AbstractContextManager[OpenPart]]
    partition: dict[str, pa.Scalar]  # the values that its folders' names give all its rows


class PartedTable:
    def __init__(self, parts: Sequence[PartFile], options: CsvOptions) -> None:
        """Open each part once, so that one that does not belong is refused before any row is read."""
        self._parts, self._options, self._parts_read = parts, options, 0
        with parts[0].open() as first:
            self._latest = first
            self._fields = _fields_of(first.table, parts[0])
        self.kind, self.has_header = first.kind, first.table.has_header
        self.annotations = first.table.annotations
        self.names: list[str] = [field.name for field in self._fields]
        self._from_folders = self.names[len(first.table.names) :]
        self._has_records = isinstance(first.table, JsonLinesTable)
        for part in parts[1:]:
            with part.open() as opened:
                self._take_in(part, opened)
        own = first.table.schema
        self.schema = None if own is None else pa.schema(self._fields, retyped_metadata(own, self._fields))

    @property
    def dialect(self) -> Dialect:
        return self._latest.table.dialect

    def share_read(self) -> float:
        return (self._parts_read + self._latest.share_read()) / len(self._parts)

    def non_numeric(self) -> dict[int, str]:
        if self.schema is not None:
            return non_numeric_fields(self.schema)
        reasons = non_numeric_fields(pa.schema(self._fields))  # which is right for the folders' columns
        unseen = set(range(len(self.names) - len(self._from_folders)))
        for part in self._parts:
            with part.open() as opened:
                found, places = opened.table.non_numeric(), self._places_in(part, opened.table)
            reasons |= {place: found.get(places[place], "") for place in unseen}
            unseen = {place for place in unseen if reasons[place] == EMPTY}
            if not unseen:
                break
        return {place: reason for place, reason in reasons.items() if reason}

    def key_cells(self, column: pa.Array, name: str) -> list[Any]:
        return key_cells(column, name) if name in self._from_folders else self._latest.table.key_cells(column, name)

    def scan(self, wanted: Wanted, process: Callable[[Chunk], T], mapper: Mapper = map) -> Iterator[T]:
        for count, part in enumerate(self._parts):
            with part.open() as opened:
                self._latest, self._parts_read = opened, count
                yield from self._scan_part(part, opened.table, wanted, process, mapper)

    def _take_in(self, part: PartFile, opened: OpenPart) -> None:
        """Widen the columns' types to hold this part's too."""
        first = self._parts[0].name
        if opened.kind != self.kind:
            raise malformed(
                f"this is {opened.kind}, and {first} is {self.kind}; a glob such as '*.parquet' picks parts"
            )
        fields = _fields_of(opened.table, part)
        for name in opened.table.names:
            if self._may_be_absent(name) and name not in self.names:
                place = len(self.names) - len(self._from_folders)
                self.names.insert(place, name)
                self._fields.insert(place, pa.field(name, pa.null()))
        for place, own in enumerate(self._places_in(part, opened.table)):
            known = self._fields[place]
            field = fields[own] if own < len(fields) else known.with_nullable(True)
            try:
                self._fields[place] = known if field.equals(known) else _common_field(known, field)
            except (pa.ArrowInvalid, pa.ArrowTypeError):
                kinds = f"{excerpt(str(field.type))} here, and {excerpt(str(known.type))} in the parts before it"
                raise malformed(f"column {excerpt(field.name)} is {kinds}") from None

    def _may_be_absent(self, name: str) -> bool:
        """Any record may lack a field, and pandas saves an index only if it is not 0, 1, 2 and so on."""
        return name not in self._from_folders and (self._has_records or is_pandas_index(name))

    def _places_in(self, part: PartFile, table: Table) -> Sequence[int]:
        """Where each column is in a part. Those of its folders follow its own, and then those that it may lack."""
        names = [*table.names, *_added(table, part)]
        names += [name for name in self.names if self._may_be_absent(name) and name not in names]
        if names == self.names:
            return range(len(names))
        places = {name: place for place, name in enumerate(names)}
        if sorted(names) != sorted(self.names) or len(places) < len(names):
            extra, absent = sorted(places.keys() - set(self.names)), sorted(set(self.names) - places.keys())
            faults = [f"has {listed(extra)}"] * bool(extra) + [f"lacks {listed(absent)}"] * bool(absent)
            fault = " and ".join(faults) or "repeats a name"
            raise mismatch(f"it has other columns than {self._parts[0].name}: it {fault}")
        return [places[name] for name in self.names]

    def _scan_part(
        self, part: PartFile, table: Table, wanted: Wanted, process: Callable[[Chunk], T], mapper: Mapper
    ) -> Iterator[T]:
        in_file = {place: own for place, own in enumerate(self._places_in(part, table)) if own < len(table.names)}
        elsewhere = {name: part.partition.get(name, pa.NA) for name in self.names}
        constants = {
            index: self._number(self.names[place], elsewhere[self.names[place]])
            for index, place in enumerate(wanted.places)
            if place not in in_file
        }
        read = [index for index in range(len(wanted.places)) if index not in constants]
        if all(self.names[wanted.places[index]] in self._from_folders for index in constants) and not read:
            raise mismatch("only the folders' names hold features, and at least one has to be in the files")

        def as_whole(chunk: Chunk) -> T:
            values, rows = chunk.values, chunk.values.shape[1]
            if constants:
                values = np.empty((len(wanted.places), rows))
                values[read] = chunk.values
                values[[*constants]] = [[number] for number in constants.values()]
                require_finite(chunk._replace(values=values), self.names, wanted, self._options)
            others = {
                place: _as_type(chunk.others[in_file[place]], self._fields[place].type)
                if place in in_file
                else _as_type(pa.repeat(elsewhere[self.names[place]], rows), self._fields[place].type)
                for place in wanted.others
            }
            return process(chunk._replace(values=values, others=others))

        own_wanted = wanted._replace(
            places=[in_file[wanted.places[index]] for index in read],
            others=[in_file[place] for place in wanted.others if place in in_file],
            key=None if wanted.key is None else in_file.get(wanted.key),
        )
        return table.scan(own_wanted, as_whole, mapper)

    def _number(self, name: str, value: pa.Scalar) -> float:
        """A folder's value as a feature, read as a CSV's cell is."""
        cell = numbers.booleans_as_digits(numbers.trimmed(pa.repeat(value.cast(pa.string()), 1), self._options))
        if numbers.first_unreadable(cell, ".") is not None or "," in str(value):
            raise InvalidInput("invalid_value", f"column {excerpt(name)}: expected a number, got {excerpt(str(value))}")
        number = np.empty(1)
        copy_column(numbers.parse(cell, "."), number)
        mark_missing(number, self._options.na_numbers, FLOAT64)
        return float(number[0])


def _added(table: Table, part: PartFile) -> list[str]:
    """The columns that only the folders' names hold. Polars also writes them into the files."""
    return [name for name in part.partition if name not in table.names]


def _fields_of(table: Table, part: PartFile) -> list[pa.Field]:
    own = [pa.field(name, pa.string()) for name in table.names] if table.schema is None else table.schema
    return [*own, *(pa.field(name, part.partition[name].type) for name in _added(table, part))]


def _common_field(first: pa.Field, second: pa.Field) -> pa.Field:
    """Return a field that holds the values of both. Times in two zones go to UTC, and categories to their values."""
    fields = [first, second]
    if pa.types.is_dictionary(first.type) != pa.types.is_dictionary(second.type):
        fields = [x.with_type(x.type.value_type) if pa.types.is_dictionary(x.type) else x for x in fields]
    zones = {getattr(field.type, "tz", None) for field in fields}
    if len(zones) > 1 and None not in zones:
        fields = [field.with_type(pa.timestamp(field.type.unit, "UTC")) for field in fields]
    return pa.unify_schemas([pa.schema([field]) for field in fields], promote_options="permissive")[0]


def _as_type(column: pa.Array, kind: pa.DataType) -> pa.Array:
    return column if column.type == kind else column.cast(kind)
