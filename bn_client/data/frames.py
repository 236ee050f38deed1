"""Reading a pandas, Polars or Arrow table in this process, column by column, and answering in its own kind."""

import math
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from bn_client.data import tables
from bn_client.data.arrays import is_instance
from bn_core.arrays import FLOAT64, Array, result_dtype
from bn_core.columns import BOOLEANS, READABLE
from bn_core.errors import InvalidInput, excerpt
from bn_core.profile.categories import Cells

NUMBERS = float | int | Real | Decimal | np.bool_  # the built-in types come first, since asking Real is slow

_CELLS_LOOKED_AT = 100
_NUMBER = re.compile(r"\s*[-+]?[0-9.,]*[0-9]([eE][-+]?[0-9]+)?\s*")
_NUMPY_KINDS = {"f": None, "i": None, "u": None, "b": BOOLEANS}


class Frame(ABC):
    """A table whose columns are known by their places."""

    names: list[str]
    rows: int
    indices: Collection[str] = ()  # the columns that hold pandas' named index

    @staticmethod
    def of(table: Any) -> "Frame":
        return _PandasFrame(table) if is_instance(table, "pandas", "DataFrame") else _ArrowFrame(table)

    @abstractmethod
    def arrow(self, place: int) -> Any:
        """Return a column as an Arrow array."""

    def distinct(self, place: int) -> tuple[list[Any], Array]:
        """Return a column's distinct cells, with None for a missing one, and each row's place among them."""
        try:
            return self._distinct(place)
        except (TypeError, NotImplementedError):  # lists and the like
            raise InvalidInput("invalid_value", f"the key {self.names[place]!r} must be text or integers") from None

    @abstractmethod
    def _distinct(self, place: int) -> tuple[list[Any], Array]: ...

    @abstractmethod
    def cells(self, place: int) -> Cells:
        """Return a column as a category."""

    def is_text(self, place: int) -> bool:
        return self.why_not_numbers(place) not in READABLE and bool(tables.arrow().is_text(self.arrow(place).type))

    @abstractmethod
    def answer(self, columns: Mapping[int | str, Array | None]) -> Any:
        """Return a table of this kind. Each column has its place here, or a new name; None keeps it as it is."""

    @abstractmethod
    def why_not_numbers(self, place: int) -> str | None:
        """Return why a column is no feature unless it is asked for by name, or None if it holds plain numbers."""

    def looks_numeric(self, place: int) -> bool:
        """Say whether most of a column's first cells are numbers, or text that spells one."""
        cells = [cell for cell in self._head(place, _CELLS_LOOKED_AT) if cell is not None]
        return 2 * sum(bool(_NUMBER.fullmatch(str(cell))) for cell in cells) > len(cells)

    @abstractmethod
    def _head(self, place: int, rows: int) -> list[Any]: ...

    def float_type(self, place: int) -> np.dtype[Any]:
        """Return the type in which a column comes back once it is scaled."""
        is_readable = self.why_not_numbers(place) in READABLE
        return tables.arrow().float_type(self._field(place)) if is_readable else FLOAT64

    def _field(self, place: int) -> Any:
        return tables.pyarrow().field(self.names[place], self.arrow(place).type)

    def values(self, channels: Mapping[int, int], width: int) -> Array:
        """Return [rows, width] in float64, given each column's channel. What is absent or no number is NaN."""
        by_channel = np.empty((width, self.rows))
        by_channel[sorted(set(range(width)) - set(channels.values()))] = np.nan
        for place, channel in channels.items():
            by_channel[channel] = self._numbers(place)
        return by_channel.T

    def _numbers(self, place: int) -> Array:
        values = np.full(self.rows, np.nan)
        if self.why_not_numbers(place) in READABLE:
            tables.arrow().copy_column(self.arrow(place), values)
        return values


class _PandasFrame(Frame):
    """Columns of NumPy's own numbers need no PyArrow."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self._types = frame.dtypes.tolist()
        self._converted: dict[int, Any] = {}
        self.names = [str(label) for label in frame.columns]
        self.rows = len(frame)

    def arrow(self, place: int) -> Any:
        if place not in self._converted:
            self._converted[place] = tables.from_pandas(self._frame.iloc[:, place])
        return self._converted[place]

    def _head(self, place: int, rows: int) -> list[Any]:
        return list(self._frame.iloc[:rows, place].dropna())

    def _distinct(self, place: int) -> tuple[list[Any], Array]:
        codes, cells = self._frame.iloc[:, place].factorize()
        distinct = cells.tolist()
        if (codes < 0).any():
            return [None, *distinct], codes + 1
        return distinct, codes

    def cells(self, place: int) -> Cells:
        try:
            codes, cells = self._frame.iloc[:, place].factorize()
        except TypeError:  # lists and the like
            raise InvalidInput("invalid_value", f"the category {self.names[place]!r} must be text or numbers") from None
        return Cells(codes + 1, lambda places: [cells[at - 1] if at else None for at in places.tolist()])

    def is_text(self, place: int) -> bool:
        """Text that is mixed with numbers counts too."""
        if self._types[place] == np.dtype(object):
            return any(isinstance(cell, str) for cell in self._head(place, _CELLS_LOOKED_AT)) or super().is_text(place)
        return bool(self._types[place] == "string") or (not self._is_plain(place) and super().is_text(place))

    def answer(self, columns: Mapping[int | str, Array | None]) -> Any:
        frame = self._frame
        arrays = [frame.iloc[:, place].array.copy() if values is None else values for place, values in columns.items()]
        answer = sys.modules["pandas"].DataFrame(dict(enumerate(arrays)), index=frame.index, copy=False)
        if list(columns) == list(range(len(self.names))):
            answer.columns = frame.columns
        else:
            answer.columns = [place if isinstance(place, str) else frame.columns[place] for place in columns]
        return answer

    def why_not_numbers(self, place: int) -> str | None:
        dtype = self._types[place]
        if self._is_plain(place):
            return _NUMPY_KINDS[dtype.kind]
        if dtype.kind in "mM" or dtype == "string":
            return f"of type {excerpt(str(dtype))}"
        reason: str | None = tables.arrow().non_numeric_fields(tables.pyarrow().schema([self._field(place)])).get(0)
        return reason

    def float_type(self, place: int) -> np.dtype[Any]:
        if not self._is_plain(place):
            return super().float_type(place)
        return FLOAT64 if self._types[place].kind == "b" else result_dtype(self._types[place])

    def values(self, channels: Mapping[int, int], width: int) -> Array:
        if list(channels.values()) == list(range(width)) and all(self._is_plain(place) for place in channels):
            chosen = self._frame if list(channels) == list(range(len(self.names))) else self._frame.iloc[:, [*channels]]
            return np.asarray(chosen.to_numpy(FLOAT64))  # often without a copy
        return super().values(channels, width)

    def _numbers(self, place: int) -> Array:
        column = self._frame.iloc[:, place]
        if self._is_plain(place):
            return np.asarray(column)
        if self._types[place] == np.dtype(object):
            return np.array([as_number(cell) for cell in column], FLOAT64)
        return super()._numbers(place)

    def _is_plain(self, place: int) -> bool:
        return isinstance(self._types[place], np.dtype) and self._types[place].kind in _NUMPY_KINDS


class _ArrowFrame(Frame):
    def __init__(self, table: Any) -> None:
        self._pyarrow = tables.pyarrow()
        self._is_polars = is_instance(table, "polars", "DataFrame")
        table, arrow = table.to_arrow() if self._is_polars else table, tables.arrow()
        kept = [place for place, name in enumerate(table.column_names) if not arrow.is_pandas_index(name)]
        self._table = table if len(kept) == table.num_columns else table.select(kept)
        self._reasons: dict[int, str] = arrow.non_numeric_fields(self._table.schema)
        self.indices = arrow.pandas_indices(self._table.schema)
        self.names = self._table.column_names
        self.rows = self._table.num_rows

    def arrow(self, place: int) -> Any:
        return self._table.column(place)

    def why_not_numbers(self, place: int) -> str | None:
        return self._reasons.get(place)

    def _head(self, place: int, rows: int) -> list[Any]:
        column = self.arrow(place)
        return list(column[:rows].to_pylist()) if "string" in str(column.type) else []

    def _distinct(self, place: int) -> tuple[list[Any], Array]:
        column = self.arrow(place)
        column = column.cast(tables.arrow().plain_type(column.type))
        whole = column.combine_chunks() if isinstance(column, self._pyarrow.ChunkedArray) else column
        encoded = whole.dictionary_encode(null_encoding="encode")
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy().astype(np.intp)

    def cells(self, place: int) -> Cells:
        cells: Cells = tables.arrow().cells_of(self.arrow(place), self.names[place])
        return cells

    def answer(self, columns: Mapping[int | str, Array | None]) -> Any:
        arrays = [
            self.arrow(int(place)) if values is None else self._pyarrow.array(values, mask=np.isnan(values))
            for place, values in columns.items()
        ]
        names = [place if isinstance(place, str) else self.names[place] for place in columns]
        table = type(self._table).from_arrays(arrays, names)
        return sys.modules["polars"].from_arrow(table) if self._is_polars else table


def is_number(cell: object) -> bool:
    return isinstance(cell, NUMBERS) and not isinstance(cell, np.timedelta64)


def is_null(cell: object) -> bool:
    """Say whether a cell is None, or pandas' NA or NaT."""
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def as_number(cell: Any) -> float:
    """Return a cell as a float, or NaN if it is no number."""
    try:
        return float(cell) if is_number(cell) else math.nan
    except OverflowError:
        return math.inf
