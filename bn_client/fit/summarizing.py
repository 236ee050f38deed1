"""Measuring a data frame or an array."""

import copy
import functools
import operator
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from bn_client.data.arrays import is_instance, to_array
from bn_client.data.frames import Frame
from bn_client.data.tables import is_table
from bn_client.fit.summary import Options, Summary
from bn_core.columns import READABLE, Features, feature_name, find_roles, places_of
from bn_core.errors import InvalidInput
from bn_core.names import key_text
from bn_core.options import Caller
from bn_core.profile.accumulator import Accumulator, Keys
from bn_core.profile.categories import CategoryHistory, counts_by_step
from bn_core.profile.groups import Room

if TYPE_CHECKING:
    from bn_core.times.column import TimeColumn

_ROOM_OF_A_PART = Room(1 << 14)  # it has to travel. The quantiles are still within 0.01 in rank
_SUMMARIES_A_TASK = 8


def summarize(
    frame: Any,
    *,
    time: str | None = None,
    step: int | None = None,
    by: str | None = None,
    columns: Iterable[str] | None = None,
    time_format: str | None = None,
    zone: str | None = None,
    categories: Iterable[str] | None = None,
) -> Summary:
    """Measure a table, or a part of one, for `client.fit`. This needs no service.

    Args:
        frame: A pandas, Polars, Arrow or Dask frame, or an array of rows.
        time, step: A time column, and a step in seconds. Each step is also measured apart.
        by: A key column. Each key is also measured apart.
        columns: The features. The default is the numeric columns.
        time_format: The format for `strptime`, where the times could be read in two ways.
        zone: The time zone of times that have none.
        categories: Columns to watch and not to scale, such as numeric codes. With `time`, text columns are too.
    >>> summarize(frame, columns=["heat"])
    Summary(100 rows of 'heat')
    """
    return summary_of(
        frame, Options.of(time, step, by, columns, time_format, zone, categories=categories), _ROOM_OF_A_PART
    )


def summary_of(
    data: Any, options: Options, room: Room, times: "TimeColumn | None" = None, seed: int | None = None
) -> Summary:
    """Measure a table or an array. `times` knows how to read the time column, from the rest of a larger table.

    With a `seed`, the same table gives the same bits. Parts that will be added up must not share one.
    """
    if is_instance(data, "dask.dataframe", "DataFrame"):
        return _of_dask_frame(data, options, seed)
    accumulator = Accumulator(room, seed=seed)
    if is_table(data):
        return _of_frame(_frame_of(data, options), options, accumulator, times)
    if not isinstance(data, np.ndarray):
        expected = "a pandas, Polars, Arrow or Dask frame, an array or a summary"
        raise InvalidInput("invalid_value", f"expected {expected}; got {type(data).__name__}")
    values = to_array(data, "the table")
    if values.ndim != 2 or options._replace(known=()) != Options():
        raise InvalidInput("invalid_value", "an array must be [rows, columns], and takes no time, by or columns")
    accumulator.add(values)
    return Summary(options, dict.fromkeys(map(str, range(values.shape[1]))), accumulator.finished(), has_names=False)


def _frame_of(table: Any, options: Options) -> Frame:
    """Return a table with its time and its key among the columns, though pandas may hold them in its index."""
    for name in (options.time, options.by) if is_instance(table, "pandas", "DataFrame") else ():
        levels = [str("index" if level is None else level) for level in table.index.names]
        if name is not None and not Features([name]).match([str(label) for label in table.columns]):
            for level in Features([name]).match(levels):
                table = table.assign(**{levels[level]: table.index.get_level_values(level)})
    return Frame.of(table)


def _of_frame(frame: Frame, options: Options, accumulator: Accumulator, times: "TimeColumn | None") -> Summary:
    header, roles = frame.names, find_roles(frame.names, None, key=options.by, time=options.time)
    chosen = range(len(header)) if options.columns is None else places_of(header, options.columns, Caller.PYTHON)
    free = [place for place in chosen if place not in roles.values()]
    categories = options.find_categories(header, free, frame.is_text, Caller.PYTHON)
    reasons = {place: frame.why_not_numbers(place) for place in free if place not in categories}
    measured = [place for place, reason in reasons.items() if reason in READABLE]
    names = [feature_name(header[place]) for place in measured]
    Features(names).match(names)  # refuses a name that comes twice
    places = {
        feature_name(header[x]): x for x in reasons if reasons[x] in READABLE or feature_name(header[x]) not in names
    }
    starts = keys = None
    if "time" in roles and options.step and frame.rows:
        seconds = (copy.deepcopy(times) or options.time_column()).seconds(frame.arrow(roles["time"]), int)
        starts = seconds // options.step * options.step
    if "key" in roles:
        cells, codes = frame.distinct(roles["key"])
        keys = Keys.of((key_text(cell, header[roles["key"]]) for cell in cells), codes)
    accumulator.add(
        frame.values({place: channel for channel, place in enumerate(measured)}, len(measured)), starts, keys
    )
    counted = CategoryHistory()
    for place, name in categories.items():
        counted.add(name, counts_by_step(frame.cells(place), starts))
    unchosen = [name for x, name in enumerate(header) if x not in {*reasons, *roles.values(), *categories}]
    texts = [x for x in places.values() if reasons[x] not in READABLE]
    texts += [x for x, name in categories.items() if name not in Features(options.categories) and frame.is_text(x)]
    spoilt = frozenset(feature_name(header[x]) for x in texts if frame.looks_numeric(x))
    columns = {name: reasons[place] for name, place in places.items()}
    return Summary(
        options, columns, accumulator.checked(), unchosen=unchosen, spoilt=spoilt, categories=options.told(counted)
    )


def _of_dask_frame(frame: Any, options: Options, seed: int | None) -> Summary:
    """The workers summarize the partitions, and add the summaries up in a tree."""
    delayed = sys.modules["dask"].delayed
    times = None
    if options.time is not None:  # one partition's dates may have two readings, where the whole column has one
        times = options.time_column()
        parts = (_frame_of(partition.compute(), options) for partition in frame.to_delayed())
        times.settle((part.arrow(find_roles(part.names, None, time=options.time)["time"]), int) for part in parts)
    of_partition = functools.partial(summary_of, options=options, room=_ROOM_OF_A_PART, times=times)
    seeds = np.random.SeedSequence(seed).generate_state(len(partitions := frame.to_delayed()), np.uint64).tolist()
    level = [delayed(of_partition)(part, seed=own) for part, own in zip(partitions, seeds, strict=True)]
    while len(level) > 1:
        groups = [level[first : first + _SUMMARIES_A_TASK] for first in range(0, len(level), _SUMMARIES_A_TASK)]
        level = [delayed(functools.reduce)(operator.add, group) for group in groups]
    summary: Summary = level[0].compute()
    return summary
