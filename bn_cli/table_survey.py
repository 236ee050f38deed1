"""Measuring a whole file here, in bounded memory, so that only one shard has to travel."""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from bn_cli import table_columns
from bn_cli.display import print_line
from bn_cli.failure import Failure
from bn_cli.table_input import Input, in_threads, note_empty_rows, open_input
from bn_client import Shard
from bn_engine.alarm_settings import check_step
from bn_engine.arrays import Floats
from bn_engine.backends.fused import FusedOperand
from bn_engine.config import LayerConfig
from bn_engine.errors import InvalidInput
from bn_engine.moments import Moments
from bn_engine.monitor.alarm.replay import History, HistoryBuilder, check_span
from bn_engine.operations.keyed import Grouping
from bn_engine.sampling import Sample
from bn_engine.summary import MOST_CHANNELS
from bn_tables.keys import find_key
from bn_tables.names import Columns, Features
from bn_tables.npy_file import NpyFile, Piece
from bn_tables.source import Chunk, Table, Wanted
from bn_tables.times import TimeColumn

_NEW_LAYER = {"averaging": "exact", "missing": "skip"}
_MOST_KEYS = 9_999


class _Clock(NamedTuple):
    column: str
    step: int


class Survey(NamedTuple):
    config: LayerConfig
    moments: Moments
    rows: int
    values: int  # a channel, missing ones included
    points: dict[int, Floats]  # by channel
    left_out: list[tuple[str, str]]
    absent: list[str]  # the layer's features that the file has no column for
    labels: dict[int, str]  # by channel, what a file without a header calls its column
    by_key: dict[str, tuple[int, Moments]]  # by the name of each key's layer: its rows, and their moments
    history: History | None = None  # with `--time`
    unchosen: Sequence[int] = ()  # the channels that `--columns` leaves out, whose values are unknown and not missing
    empty_rows: int = 0  # that were left out, without a word from the caller

    def print_left_out(self) -> None:
        for name, reason in self.left_out:
            print_line(f"Left out {name!r}: {reason}")

    def shard(self) -> Shard:
        count = self.moments.count.astype(np.int64)
        points = [self.points.get(channel) for channel in range(len(count))] if self.points else None
        missing = self.values - count
        missing[[*self.unchosen]] = 0
        return Shard(count, self.moments.mean, self.moments.var, self.rows, missing, points)


@contextmanager
def surveyed(arguments: argparse.Namespace, config: LayerConfig | None, settings: dict[str, Any]) -> Iterator[Survey]:
    """For a layer, or with no `config` for a new one with these settings. Errors in the block name the file."""
    chosen, excluded = table_columns.names_in(arguments.columns), table_columns.names_in(",".join(arguments.exclude))
    by, clock = vars(arguments).get("by"), _clock_of(arguments)
    with open_input(arguments, table_columns.known_names(config, chosen)) as source:
        if isinstance(source.data, NpyFile):
            yield _survey_array(
                source, source.data, config, settings, [*chosen, *excluded, *filter(None, [by, clock and clock.column])]
            )
        else:
            yield _survey_table(source, source.data, config, settings, chosen, excluded, by, clock, arguments.name)


def _clock_of(arguments: argparse.Namespace) -> _Clock | None:
    column, step = vars(arguments).get("time"), vars(arguments).get("step")
    if (column is None) != (step is None):
        raise Failure("--time and --step go together, as in --time departed --step 1h")
    if column is None or step is None:
        return None
    check_step(step)
    return _Clock(column, step)


def _survey_table(
    source: Input,
    table: Table,
    config: LayerConfig | None,
    settings: dict[str, Any],
    chosen: list[str],
    excluded: list[str],
    by: str | None,
    clock: _Clock | None,
    model: str,
) -> Survey:
    table_columns.require_header(table, config, source.options.header_row)
    key = None if by is None else find_key(config, table.names, by)
    time = None if clock is None else table_columns.find_time(config, table.names, clock.column, key)
    roles = {place: role for place, role in ((key, "the key"), (time, "the time")) if place is not None}
    columns, left_out = table_columns.choose_columns(table, config, chosen, excluded, roles)
    guessed = config is None and not chosen
    if config is None:
        names = [table_columns.feature_name(table.names[place]) for place in columns] if table.has_header else None
        config = LayerConfig.of(num_features=len(columns), feature_names=names, **_NEW_LAYER, **settings)
    present, sample, rows = Moments.empty(len(columns)), Sample(len(columns)), 0
    wanted, by_key = Wanted([*columns], config.missing == "skip", [*roles], key, guessed), dict[str, Any]()
    empty_rows = 0
    dated = _Dated(table, time, clock.step, columns, config) if clock and time is not None else None
    for part, chunk in source.tracked(table.scan(wanted, _measure, in_threads)):
        present.absorb(part)
        sample.offer(chunk.values[np.newaxis])
        rows += chunk.values.shape[1]
        empty_rows += chunk.empty_rows
        grouping = None if key is None else table_columns.grouping_of(table, chunk, key, model)
        if grouping:
            _add_by_key(by_key, grouping, chunk.values)
        if dated:
            dated.add(chunk, grouping)
    note_empty_rows(empty_rows)

    def by_channel(measured: Moments) -> Moments:
        moments = Moments.empty(config.num_features)
        moments.table[:, [*columns.values()]] = measured.table
        return moments

    return Survey(
        config,
        by_channel(present),
        rows,
        rows,
        _points(sample, [*columns.values()]),
        [(table.names[place], left_out[place]) for place in sorted(left_out) if place not in roles],
        Features(config.feature_names or ()).absent(columns),
        {} if table.has_header else {channel: table.names[place] for place, channel in columns.items()},
        {name: (count, by_channel(moments)) for name, (count, moments) in by_key.items()},
        dated.finished() if dated else None,
        sorted(set(range(config.num_features)) - set(columns.values())) if chosen else (),
        empty_rows,
    )


class _Dated:
    """Gathers a table's rows into the steps that its time column puts them in."""

    def __init__(self, table: Table, place: int, step: int, columns: Columns, config: LayerConfig) -> None:
        self._place, self._step = place, step
        self._channels, self._width = [*columns.values()], config.num_features
        self._times = TimeColumn(table.names[place])
        self._builder = HistoryBuilder(config.num_features, step)

    def add(self, chunk: Chunk, grouping: Grouping | None) -> None:
        rows = np.full((chunk.values.shape[1], self._width), np.nan)
        rows[:, self._channels] = chunk.values.T
        times = self._times.seconds(chunk.others[self._place], chunk.row_number)
        if grouping:
            self._builder.add(times, rows, [name.rpartition(".")[2] for name in grouping.names], grouping.codes)
        else:
            self._builder.add(times, rows)

    def finished(self) -> History:
        self._times.finish()
        history = self._builder.finished()
        if not len(history.starts):
            raise InvalidInput("empty_batch", "there are no rows")
        check_span(history, self._step)
        return history


def _add_by_key(totals: dict[str, tuple[int, Moments]], grouping: Grouping, values: Floats) -> None:
    for name, rows, moments in grouping.moments(values.T):
        earlier_rows, earlier = totals.get(name) or (0, Moments.empty(moments.channels))
        earlier.absorb(moments)
        totals[name] = earlier_rows + rows, earlier
    if len(totals) > _MOST_KEYS:
        raise InvalidInput("invalid_value", f"there are over {_MOST_KEYS:,} keys, which is the limit of one update")


def _measure(chunk: Chunk) -> tuple[Moments, Chunk]:
    values = chunk.values
    if not values.size:
        return Moments.empty(len(values)), chunk
    return FusedOperand(values[np.newaxis]).moments(bool(np.isnan(values).any())), chunk


def _survey_array(
    source: Input, array: NpyFile, config: LayerConfig | None, settings: dict[str, Any], chosen: list[str]
) -> Survey:
    layer = config or LayerConfig.of(num_features=array.channels(settings.get("axis", 1)), **_NEW_LAYER, **settings)
    table_columns.match_array(array, layer, chosen)

    def measure(piece: Piece) -> tuple[Piece, Moments]:
        table_columns.require_valid(array, piece, layer)
        return piece, FusedOperand(piece.grid).moments(layer.missing == "skip")

    moments, every_channel = Moments.empty(layer.num_features), range(layer.num_features)
    # A huge row comes one channel at a time.
    samples: defaultdict[range, Sample] = defaultdict(lambda: Sample(layer.num_features))
    for piece, part in source.tracked(in_threads(measure, array.pieces(layer.axis))):
        so_far = Moments(moments.table[:, piece.channels].copy())
        so_far.absorb(part)
        moments.table[:, piece.channels] = so_far.table
        if layer.num_features <= MOST_CHANNELS:
            samples[every_channel[piece.channels]].offer(piece.grid)
    points = {channel: x for channels, sample in samples.items() for channel, x in _points(sample, [*channels]).items()}
    return Survey(
        layer, moments, array.samples(layer.axis), math.prod(array.shape) // layer.num_features, points, [], [], {}, {}
    )


def _points(sample: Sample, channels: list[int]) -> dict[int, Floats]:
    summary = sample.summary(np.ones(len(channels)), math.inf)
    return {c: summary.points[place] for place, c in enumerate(channels) if summary.weight[place]} if summary else {}
