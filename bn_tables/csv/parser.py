"""A block of even rows as typed columns, by PyArrow."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.csv

from bn_tables.csv.layout import Layout
from bn_tables.csv.numbers import missing_words
from bn_tables.options import CsvOptions

Group = tuple[Sequence[int], pa.DataType]  # the places of columns, and the type to read them as

_WIDE = 4096  # PyArrow spends kilobytes and microseconds on each column of each block


class BlockParser:
    def __init__(self, layout: Layout, options: CsvOptions) -> None:
        self._separator, self._width = layout.dialect.separator, layout.width + layout.trailing
        self._trailing: Group = (range(layout.width, self._width), pa.null())
        self._keep_empty_lines = self._width == 1 and options.empty_rows == "keep"
        self._missing = missing_words(options)
        self.wide = self._width > _WIDE

    def parse(self, text: bytes, groups: list[Group], mark: str = ".") -> list[pa.Array] | None:
        """Each group's columns, end to end. None if a row has another length, or a cell another type."""
        try:
            read = self._as_one_column if self.wide and b'"' not in text else self._by_column
            return read(text, [*groups, self._trailing], mark)[:-1]
        except pa.ArrowInvalid:
            return None

    def _by_column(self, text: bytes, groups: list[Group], mark: str) -> list[pa.Array]:
        types = {place: kind for places, kind in groups for place in places}
        chunks = self._read(text, self._width, types, mark, self._keep_empty_lines)
        return [_end_to_end([part for place in places for part in chunks[place]], kind) for places, kind in groups]

    def _as_one_column(self, text: bytes, groups: list[Group], mark: str) -> list[pa.Array]:
        rows = [line.split(self._separator.encode()) for line in text.splitlines() if line]
        if any(len(row) != self._width for row in rows):
            raise pa.ArrowInvalid("a row has another length")

        def read(places: Sequence[int], kind: pa.DataType) -> pa.Array:
            lines = b"\n".join([*(row[place] for place in places for row in rows), b""])
            return _end_to_end(self._read(lines, 1, {0: kind}, mark, keep_empty_lines=True)[0], kind)

        return [read(*group) for group in groups]

    def _read(
        self, text: bytes, width: int, types: dict[int, pa.DataType], mark: str, keep_empty_lines: bool
    ) -> dict[int, list[pa.Array]]:
        if not text:
            return {place: [] for place in types}
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                column_names=[*map(str, range(width))], use_threads=False, block_size=len(text) + 1
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._separator, newlines_in_values=b'"' in text, ignore_empty_lines=not keep_empty_lines
            ),
            pyarrow.csv.ConvertOptions(
                column_types={str(place): kind for place, kind in types.items()},
                include_columns=[*map(str, types)],
                # These are indexed anew for each column. Those left out are found when the block is read as text.
                null_values=self._missing if width <= _WIDE else [""],
                decimal_point=mark,
                check_utf8=False,  # done on the way in
            ),
        )
        return {place: column.chunks for place, column in zip(types, table.columns, strict=True)}


def _end_to_end(parts: list[pa.Array], kind: pa.DataType) -> pa.Array:
    return pa.concat_arrays(parts) if parts else pa.nulls(0, kind)
