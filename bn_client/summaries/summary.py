"""`summarize`, and the summary that it makes of a data frame."""

import copy
import functools
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bn_client import names
from bn_client.arrays import is_instance, to_array
from bn_client.errors import InvalidInput
from bn_client.frames import Frame, Kind
from bn_client.summaries import measuring
from bn_client.summaries.measuring import Keys, Measured, Measuring, Rooms
from bn_client.tables import is_table

if TYPE_CHECKING:
    from bn_client.summaries.times import TimeColumn

SHORTEST_STEP, LONGEST_STEP = 2, 7 * 86_400

_ROOMS_OF_A_PART = Rooms(whole=1 << 14)  # it has to travel. The quantiles are still within 0.01 in rank
_VALUES_AT_ONCE = 1 << 21  # grouping needs about ten copies of these
_SUMMARIES_A_TASK = 8


class Options(NamedTuple):
    time: str | None = None
    step: int | None = None
    by: str | None = None
    columns: tuple[str, ...] | None = None
    time_format: str | None = None
    zone: str | None = None

    @classmethod
    def of(
        cls, time: object, step: object, by: object, columns: Iterable[object] | None, time_format: object, zone: object
    ) -> "Options":
        if time is None and (time_format or zone):
            raise InvalidInput("invalid_value", "time_format and zone are about the time column, which time= names")
        if (time is None) != (step is None):
            raise InvalidInput("invalid_value", 'time and step go together, as in time="departed", step=3600')
        if step is not None and not _is_step(step):
            raise InvalidInput(
                "invalid_value", f"step must be whole seconds from {SHORTEST_STEP} to {LONGEST_STEP}, got {step!r}"
            )
        if isinstance(columns, str):
            raise InvalidInput("invalid_value", f"columns is a list of names, as in columns=[{columns!r}]")
        return cls(
            None if time is None else names.column_name(time, "time"),
            int(float(step)) if isinstance(step, Real) else None,
            None if by is None else names.column_name(by, "by"),
            None if columns is None else tuple(names.column_name(each, "each of columns") for each in columns),
            None if time_format is None else str(time_format),
            None if zone is None else str(zone),
        )

    def time_column(self) -> "TimeColumn":
        try:
            from bn_client.summaries.times import TimeColumn
        except ImportError:
            raise ImportError("time= needs `pip install pandas pyarrow`") from None
        return TimeColumn(self.time or "", self.time_format, self.zone)


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """What `client.fit` needs of some rows. It pickles, and adds to others with `+` in any order."""

    _options: Options
    _kinds: Mapping[str, Kind]  # of every column but the time and the key
    _measured: Measured  # of those that may be features
    _has_names: bool = True  # an array's columns have none
    _spoilt: frozenset[str] = frozenset()  # the columns of other kinds that mostly hold numbers
    _unchosen: tuple[str, ...] = ()  # the columns that `columns` leaves out

    @property
    def rows(self) -> int:
        return int(self._measured["whole"].rows[0])

    def __repr__(self) -> str:
        return f"Summary({self.rows:,} rows of {names.listed(_measured_columns(self._kinds))})"

    def __add__(self, other: "Summary") -> "Summary":
        if not isinstance(other, Summary):
            return NotImplemented
        if self._options != other._options:
            raise InvalidInput("invalid_value", f"summaries need the same options: {self._options}, {other._options}")
        if not (self.rows and other.rows):  # an empty part may have lost its columns' types
            return self if self.rows else other
        if self._kinds.keys() != other._kinds.keys() or self._has_names != other._has_names:
            odd = sorted(self._kinds.keys() ^ other._kinds.keys()) or ["names"]
            raise names.mismatch(f"only one of the two summaries has {names.listed(odd)}")
        kinds = {name: _common_kind(name, kind, other._kinds[name]) for name, kind in self._kinds.items()}
        columns = _measured_columns(kinds)
        measured = measuring.merged([self._of(columns), other._of(columns)])
        return replace(self, _kinds=kinds, _measured=measured, _spoilt=self._spoilt | other._spoilt)

    def __radd__(self, start: object) -> "Summary":
        """`sum` starts from 0."""
        return self if start == 0 else NotImplemented

    def _of(self, columns: Sequence[str | None]) -> Measured:
        """Return what is known of these columns. None stands for one whose values are all missing."""
        places = {name: place for place, name in enumerate(_measured_columns(self._kinds))}
        return measuring.with_columns(self._measured, [None if name is None else places[name] for name in columns])


def summarize(
    frame: Any,
    *,
    time: str | None = None,
    step: int | None = None,
    by: str | None = None,
    columns: Iterable[str] | None = None,
    time_format: str | None = None,
    zone: str | None = None,
) -> Summary:
    """Measure a pandas, Polars, Arrow or Dask frame, or an array of rows, for `client.fit`.

    `time` and `step` also measure each step of so many seconds, and `by` each key. `columns` picks the features.
    `time_format` is strptime's, for times with two readings, and `zone` is that of times which have none.
    """
    return summary_of(frame, Options.of(time, step, by, columns, time_format, zone), _ROOMS_OF_A_PART)


def summary_of(
    data: Any, options: Options, rooms: Rooms, times: "TimeColumn | None" = None, seed: int | None = None
) -> Summary:
    """Measure a table or an array. `times` knows how to read the time column, from the rest of a larger table.

    With a `seed`, the same table gives the same bits. Parts that will be added up must not share one.
    """
    if is_instance(data, "dask.dataframe", "DataFrame"):
        return _of_dask_frame(data, options, seed)
    if is_table(data):
        return _of_frame(_frame_of(data, options), options, rooms, times, seed)
    if not isinstance(data, np.ndarray):
        expected = "a pandas, Polars, Arrow or Dask frame, an array or a summary"
        raise InvalidInput("invalid_value", f"expected {expected}; got {type(data).__name__}")
    values = to_array(data, "the table")
    if values.ndim != 2 or options != Options():
        raise InvalidInput("invalid_value", "an array must be [rows, columns], and takes no time, by or columns")
    table = Measuring(rooms, seed)
    table.add(values)
    return Summary(options, {str(place): "number" for place in range(values.shape[1])}, table.finished(), False)


def _frame_of(table: Any, options: Options) -> Frame:
    """Return a table with its time and its key among the columns, though pandas may hold them in its index."""
    for name in (options.time, options.by) if is_instance(table, "pandas", "DataFrame") else ():
        levels = [str("index" if level is None else level) for level in table.index.names]
        if name is not None and not names.match([name], [str(label) for label in table.columns]):
            for level in names.match([name], levels):
                table = table.assign(**{levels[level]: table.index.get_level_values(level)})
    return Frame.of(table)


def _of_frame(frame: Frame, options: Options, rooms: Rooms, times: "TimeColumn | None", seed: int | None) -> Summary:
    key = None if options.by is None else names.find(frame.names, options.by, "key")
    time = None if options.time is None else names.find(frame.names, options.time, "time")
    if key is not None and key == time:
        raise names.mismatch(f"{options.by!r} cannot be both the key and the time")
    places = _candidates(frame.names, options.columns, {key, time})
    kinds = {name: frame.kind(place) for name, place in places.items()}
    channels = {places[name]: channel for channel, name in enumerate(_measured_columns(kinds))}
    values = frame.values(channels, len(channels))
    starts = keys = None
    if time is not None and options.step and frame.rows:
        seconds = (copy.deepcopy(times) or options.time_column()).seconds(frame.arrow(time), int)
        starts = seconds // options.step * options.step
    if key is not None:
        cells, codes = frame.distinct(key)
        keys = Keys.of([names.key_text(cell, frame.names[key]) for cell in cells], codes)
    table = Measuring(rooms, seed)
    for rows in _chunks(*values.shape):
        table.add(values[rows], None if starts is None else starts[rows], keys and keys.of_rows(rows))
    spoilt = frozenset(name for name, kind in kinds.items() if kind == "other" and frame.looks_numeric(places[name]))
    used = {key, time, *places.values()}
    unchosen = tuple(name for place, name in enumerate(frame.names) if place not in used)
    return Summary(options, kinds, measuring.checked(table.finished()), _spoilt=spoilt, _unchosen=unchosen)


def _candidates(header: Sequence[str], chosen: Sequence[str] | None, taken: set[int | None]) -> dict[str, int]:
    """Return the place of each column that could be a feature, by its name."""
    places = list(range(len(header)))
    if chosen is not None:
        found = names.match(chosen, header)
        absent = [name for index, name in enumerate(chosen) if index not in found.values()]
        if absent:
            raise names.mismatch(f"columns has {names.listed(absent)}, but the table has {names.listed(header, 20)}")
        places = sorted(found, key=found.__getitem__)
    places = [place for place in places if place not in taken]
    own = [header[place].strip() for place in places]
    names.match(own, own)  # refuses a name that comes twice
    return dict(zip(own, places, strict=True))


def _chunks(rows: int, width: int) -> Iterator[slice]:
    step = max(_VALUES_AT_ONCE // max(width, 1), 1)
    return (slice(start, start + step) for start in range(0, max(rows, 1), step))


def _of_dask_frame(frame: Any, options: Options, seed: int | None) -> Summary:
    """The workers summarize the partitions, and add the summaries up in a tree."""
    delayed = sys.modules["dask"].delayed
    times = None
    if options.time is not None:  # one partition's dates may have two readings, where the whole column has one
        times = options.time_column()
        parts = (_frame_of(partition.compute(), options) for partition in frame.to_delayed())
        times.settle((part.arrow(names.find(part.names, options.time, "time")), int) for part in parts)
    of_partition = functools.partial(summary_of, options=options, rooms=_ROOMS_OF_A_PART, times=times)
    seeds = np.random.SeedSequence(seed).generate_state(len(partitions := frame.to_delayed()), np.uint64).tolist()
    level = [delayed(of_partition)(part, seed=own) for part, own in zip(partitions, seeds, strict=True)]
    while len(level) > 1:
        groups = [level[first : first + _SUMMARIES_A_TASK] for first in range(0, len(level), _SUMMARIES_A_TASK)]
        level = [delayed(functools.reduce)(operator.add, group) for group in groups]
    summary: Summary = level[0].compute()
    return summary


def _measured_columns(kinds: Mapping[str, Kind]) -> list[str]:
    return [name for name, kind in kinds.items() if kind != "other"]


def _common_kind(name: str, first: Kind, second: Kind) -> Kind:
    kinds = {first, second} - {"empty"} or {first}
    if len(kinds) > 1 and "other" in kinds:
        raise names.mismatch(f"{name!r} holds numbers in only one of the two summaries; convert it, or leave it out")
    return kinds.pop() if len(kinds) == 1 else "number"


def _is_step(step: object) -> bool:
    return isinstance(step, Real) and SHORTEST_STEP <= float(step) <= LONGEST_STEP and float(step).is_integer()
