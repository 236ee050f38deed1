"""What a local layer is given, as rows [n, C] in the layer's order, and the way back to the caller's own form."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from bn_client.data.arrays import is_instance, like, to_array
from bn_client.data.frames import Frame, as_number, is_null, is_number
from bn_client.data.records import Record, are_records, listed_records
from bn_client.data.tables import is_table
from bn_client.local.scaling import Scaling
from bn_core.arrays import FLOAT64, MAX_RANK, Array, result_dtype
from bn_core.columns import READABLE, Columns, Features, find_categories, find_roles, mismatch
from bn_core.errors import InvalidInput
from bn_core.names import key_text
from bn_core.options import Caller
from bn_core.profile.accumulator import Keys
from bn_core.profile.categories import Carried, counts_of

_PLAIN_CELLS = frozenset({int, float, bool, type(None)})
_MOST_LAYOUTS = 64  # records nearly always repeat their fields


class GivenRows(NamedTuple):
    values: Array  # [n, C]
    samples: int  # fewer than n where a sample has many values of each channel, as an image has
    dtype: np.dtype[Any]  # of the output
    keys: Keys | None
    answer: Callable[[Array], Any]  # turns the output [n, C] into what the caller gave
    categories: Carried | None = None


class _Layout(NamedTuple):
    channels: dict[int, int]  # by the place of each column that is a feature
    key: int | None  # the place of the key's column
    is_in_order: bool  # every channel is there, in the layer's order, and nothing else
    categories: dict[int, str]  # by place


class Reader:
    """Reads rows for one layer.

    A `lenient` one is for rows that are only recorded: what is no number is missing, other columns are left out, and a
    row without a usable key has none.
    """

    def __init__(
        self, scaling: Scaling, categories: Sequence[str], *, lenient: bool = False, ignore_extra: bool = False
    ) -> None:
        self._scaling, self._categories = scaling, categories
        self._features = Features(
            scaling.config["feature_names"],
            scaling.config["num_features"],
            lenient or scaling.config["missing"] == "skip",
        )
        self.width: int = scaling.config["num_features"]
        self._lenient = lenient
        self._ignore_extra = ignore_extra or lenient
        self._layout_of = lru_cache(_MOST_LAYOUTS)(self._layout)

    def read(self, rows: Any) -> GivenRows:
        if isinstance(rows, list | tuple) and not rows:
            return GivenRows(np.empty((0, self.width)), 0, FLOAT64, None, lambda _: [])
        if type(rows) is dict or are_records(rows):
            return self._records(rows)
        if self.width == 1 and self._lenient and is_instance(rows, "pandas", "Series"):
            rows = rows.to_numpy()
        if is_table(rows):
            return self._frame(Frame.of(rows))
        if self._scaling.by is not None:
            raise InvalidInput("invalid_value", f"with by=, give records or a data frame; got {type(rows).__name__}")
        return self._array(rows)

    def channels_of(self, header: Sequence[str] | None, width: int) -> Columns:
        """Return each feature's channel, by the place of its column. Without a header, columns go by position."""
        features = Features(None, self.width) if header is None else self._features
        return features.require([""] * width if header is None else header, self._ignore_extra, Caller.PYTHON)

    def _array(self, given: Any) -> GivenRows:
        array = self._numbers(given)
        if self.width == 1 and self._lenient and array.ndim < 2:  # one prediction for each row
            return GivenRows(array.reshape(-1, 1), array.size, FLOAT64, None, np.ravel)
        axis = self._channel_axis(array.shape)
        channels_last = np.moveaxis(array, axis, -1)

        def answer(output: Array) -> Any:
            return like(given, np.ascontiguousarray(np.moveaxis(output.reshape(channels_last.shape), -1, axis)))

        samples = 1 if array.ndim == 1 else array.shape[0 if axis else 1]
        return GivenRows(channels_last.reshape(-1, self.width), samples, result_dtype(array.dtype), None, answer)

    def _numbers(self, given: Any) -> Array:
        try:
            return to_array(given, "the batch")
        except InvalidInput:
            cells = np.array(given, object)
            if not (self._lenient or all(is_null(cell) or is_number(cell) for cell in cells.flat)):
                raise
            return np.array([as_number(cell) for cell in cells.flat], FLOAT64).reshape(cells.shape)

    def _channel_axis(self, shape: tuple[int, ...]) -> int:
        rank = len(shape)
        axis: int = -1 if rank == 1 else self._scaling.config["axis"]
        if not (1 <= rank <= MAX_RANK and -rank <= axis < rank and shape[axis] == self.width):
            where = "in a single sample" if rank < 2 else f"on axis {axis}"
            raise InvalidInput("shape_mismatch", f"expected {self.width} channels {where}, got shape {list(shape)}")
        return axis % rank

    def _records(self, given: Record | Sequence[Record]) -> GivenRows:
        if not self._features.names:
            raise mismatch("these are records, but the layer has no feature_names to match; give an array")
        records = listed_records(given)
        rows, keys, orders, carried = [], [], {}, dict[str, list[Any]]()
        for row, record in enumerate(records):
            fields, cells = tuple(record), list(record.values())
            layout = orders[fields] = self._layout_of(fields)
            if layout.key is not None:
                keys.append(self._key(cells[layout.key]))
            elif self._scaling.by is not None:
                keys.append(None)
            if not layout.is_in_order:
                for place, name in layout.categories.items():
                    carried.setdefault(name, []).append(cells[place])
                cells = _by_channel(cells, layout.channels, self.width)
            rows.append(cells if _PLAIN_CELLS.issuperset(map(type, cells)) else self._converted(cells, row))
        try:
            values = np.array(rows, FLOAT64)
        except OverflowError:
            values = np.array([[as_number(cell) for cell in cells] for cells in rows])
        answer = partial(self._as_records, given, orders)
        return GivenRows(values, len(rows), FLOAT64, Keys.of(keys) if keys else None, answer, carried)

    def _converted(self, cells: Sequence[Any], row: int) -> list[float]:
        for channel, cell in enumerate(cells):
            if not (self._lenient or is_null(cell) or is_number(cell)):
                place = f"row {row}, {self._scaling.describe(channel)}"
                raise InvalidInput("invalid_value", f"{place} must be a number, a boolean or None, got {cell!r:.60}")
        return [as_number(cell) for cell in cells]

    def _as_records(self, given: Any, orders: Mapping[tuple[Any, ...], _Layout], output: Array) -> Any:
        """Every record has the fields in the order and spelling in which they first came, and then the absent ones."""
        rows = output.tolist()
        for row, channel in zip(*(places.tolist() for places in np.isnan(output).nonzero()), strict=True):
            rows[row][channel] = None
        first_fields, first = next(iter(orders.items()))
        if first.is_in_order:
            answers = [*map(dict, map(zip, repeat(first_fields), rows))]
        else:
            spelt: dict[int, Any] = {}
            for fields, layout in orders.items():
                for place, channel in layout.channels.items():
                    spelt.setdefault(channel, fields[place])
            for channel, feature in enumerate(self._features.names):
                spelt.setdefault(channel, feature)
            answers = [{field: cells[channel] for channel, field in spelt.items()} for cells in rows]
        if first.key is not None:
            for place, record in enumerate(listed_records(given)):
                fields = tuple(record)
                key = record[fields[orders[fields].key or 0]]
                answers[place] = {first_fields[first.key]: key, **answers[place]}
        return answers if isinstance(given, list | tuple) else answers[0]

    def _frame(self, frame: Frame) -> GivenRows:
        layout = self._layout_of(tuple(frame.names), self._spare_indices(frame) if frame.indices else ())
        for place in () if self._lenient else layout.channels:
            if frame.why_not_numbers(place) not in READABLE:
                raise InvalidInput("unsupported_dtype", f"column {frame.names[place]!r} must hold numbers or booleans")
        keys = None
        if layout.key is not None:
            keys = self._keys(frame, layout.key)
        values = frame.values(layout.channels, self.width)
        carried = {name: counts_of(frame.cells(place)) for place, name in layout.categories.items()}
        return GivenRows(values, frame.rows, FLOAT64, keys, partial(self._as_frame, frame, layout), carried)

    def _spare_indices(self, frame: Frame) -> tuple[str, ...]:
        """pandas' index is ignored, unless it is a feature, or a layer without names needs it to fill its channels."""
        if not self._features.names and len(frame.names) - (self._scaling.by is not None) <= self.width:
            return ()
        return tuple(name for name in frame.indices if name not in (self._features.names))

    @np.errstate(over="ignore")
    def _as_frame(self, frame: Frame, layout: _Layout, output: Array) -> Any:
        columns: dict[int | str, Array | None] = {}
        types = {place: frame.float_type(place) for place in layout.channels}
        for place in range(len(frame.names)):
            if place in layout.channels:
                column = columns[place] = output[:, layout.channels[place]].astype(types[place], copy=False)
                if types[place] != FLOAT64 and np.isinf(column).any():
                    detail = f"the output in column {frame.names[place]!r} would overflow {types[place].name}"
                    raise InvalidInput("non_finite_result", detail)
            elif place == layout.key:
                columns[place] = None
        present = set(layout.channels.values())
        for channel, feature in enumerate(self._features.names):
            if channel not in present:
                columns[feature] = output[:, channel].astype(np.result_type(*set(types.values())))
        return frame.answer(columns)

    def _keys(self, frame: Frame, place: int) -> Keys | None:
        try:
            cells, codes = frame.distinct(place)
        except InvalidInput:
            if self._lenient:
                return None
            raise
        return Keys.of([self._key(cell) for cell in cells], codes)

    def _key(self, cell: object) -> str | None:
        if self._lenient and isinstance(cell, float) and cell.is_integer():
            cell = int(cell)  # one missing key makes floats of all that pandas holds beside it
        try:
            key = key_text(cell, self._scaling.by or "")
            self._scaling.place_of(key)
        except InvalidInput:
            if self._lenient:
                return None
            raise
        return key

    def _layout(self, fields: tuple[Any, ...], ignored: tuple[str, ...] = ()) -> _Layout:
        header, by = [str(field) for field in fields], self._scaling.by
        key = None
        if by is not None and (not self._lenient or Features([by]).match(header)):
            key = find_roles(header, None, key=by)["key"]
        categories = find_categories(header, self._categories, key)
        places = [x for x in range(len(header)) if x != key and x not in categories and header[x] not in ignored]
        is_empty = not places and self._features.names and self._features.skips_missing  # every value is missing
        matched = {} if is_empty else self.channels_of([header[place] for place in places], len(places))
        channels = {places[index]: channel for index, channel in matched.items()}
        in_order = len(header) == len(channels) == self.width and all(a == b for a, b in channels.items())
        return _Layout(channels, key, in_order, categories)


def _by_channel(cells: Sequence[Any], channels: Mapping[int, int], width: int) -> list[Any]:
    ordered = [None] * width
    for place, channel in channels.items():
        ordered[channel] = cells[place]
    return ordered
