"""Measuring a whole file here, in bounded memory, so that only its summary has to travel."""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bn_cli import table_columns
from bn_cli.clock_changes import QUARTER, Occupancy
from bn_cli.display import print_line
from bn_cli.failure import Failure
from bn_cli.table_input import Input, in_threads, note_empty_rows, open_input
from bn_client import Shard
from bn_client.names import key_layer, key_text
from bn_client.plans.fitting import NEW_LAYER
from bn_client.summaries import measuring
from bn_client.summaries.measuring import Keys, Measured, Measuring
from bn_engine.alarm_settings import check_step
from bn_engine.config import LayerConfig
from bn_engine.errors import InvalidInput
from bn_tables.keys import distinct_keys, find_key
from bn_tables.names import Features
from bn_tables.npy_file import NpyFile
from bn_tables.source import Chunk, Table, Wanted

if TYPE_CHECKING:
    from bn_client.summaries.times import TimeColumn

_SEED = 0  # so the same file always gives the same samples


class _Clock(NamedTuple):
    column: str
    step: int
    time_format: str | None
    zone: str | None


@dataclass(frozen=True)
class Survey:
    config: LayerConfig
    rows: int
    whole: Shard
    table: Measured = field(default_factory=dict)  # an array has only its shard
    left_out: Sequence[tuple[str, str]] = ()
    absent: Sequence[str] = ()  # the layer's features that the file has no column for
    labels: Mapping[int, str] = field(default_factory=dict)  # each channel's column number, if there is no header
    unchosen: Sequence[int] = ()  # the channels that `--columns` leaves out, whose values are unknown and not missing
    empty_rows: int = 0  # that were left out, without a word from the caller
    occupancy: Occupancy | None = None  # if it has a time column

    def title(self, channel: int) -> str:
        """Return what to call a channel's column."""
        return self.config.feature_name(channel) or self.labels.get(channel, str(channel))

    def left_out_lines(self) -> list[str]:
        return [f"Left out {name!r}: {reason}" for name, reason in self.left_out]

    def print_left_out(self) -> None:
        for line in self.left_out_lines():
            print_line(line)

    @cached_property
    def shards_by_key(self) -> dict[str, Shard]:
        groups = self.table["keys"]
        shards = zip(groups.keys.tolist(), groups.shards(self.unchosen), strict=True)
        return {groups.labels[key]: shard for key, shard in shards}

    def require_finite(self) -> None:
        wrong = ~np.isfinite(np.array([self.whole.mean, self.whole.var])).all(axis=0)
        if wrong.any():
            channel = self.config.describe_channel(int(wrong.argmax()))
            raise InvalidInput("non_finite_result", f"the variance of {channel} would overflow float64")


@contextmanager
def surveyed(arguments: argparse.Namespace, config: LayerConfig | None, settings: dict[str, Any]) -> Iterator[Survey]:
    """Measure the file for a layer. Without `config`, that is a new one with `settings`. Errors name the file."""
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
        if vars(arguments).get("time_format") or vars(arguments).get("zone"):
            raise Failure("--time-format and --zone are about the time column, which --time names")
        return None
    check_step(step)
    return _Clock(column, step, arguments.time_format, arguments.zone)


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
        config = LayerConfig.of(num_features=len(columns), feature_names=names, **NEW_LAYER, **settings)
    wanted = Wanted([*columns], config.missing == "skip", [*roles], key, guessed)
    times = None if time is None or clock is None else _settled_times(table, wanted, time, clock)
    gathered, empty_rows, quarters = Measuring(seed=_SEED), 0, set()
    for chunk in source.tracked(table.scan(wanted, lambda chunk: chunk, in_threads)):
        starts = None
        if times and clock and time is not None:
            seconds = times.seconds(chunk.others[time], chunk.row_number)
            starts = seconds // clock.step * clock.step
            quarters.update(np.unique(seconds // QUARTER * QUARTER).tolist())
        gathered.add(chunk.values.T, starts, None if key is None else _keys(table, chunk, key, model))
        empty_rows += chunk.empty_rows
    note_empty_rows(empty_rows)
    places = {channel: place for place, channel in enumerate(columns.values())}
    channels = range(config.num_features)
    measured = measuring.with_columns(measuring.checked(gathered.finished()), [*map(places.get, channels)])
    unchosen = [channel for channel in channels if chosen and channel not in places]
    [whole] = measured["whole"].shards(unchosen)
    return Survey(
        config,
        whole.samples or 0,
        whole,
        measured,
        [(table.names[place], left_out[place]) for place in sorted(left_out) if place not in roles],
        Features(config.feature_names or ()).absent(columns),
        {} if table.has_header else {channel: table.names[place] for place, channel in columns.items()},
        unchosen,
        empty_rows,
        Occupancy(np.array(sorted(quarters)), times.is_wall_clock, clock.zone) if times and clock else None,
    )


def _settled_times(table: Table, wanted: Wanted, place: int, clock: _Clock) -> "TimeColumn":
    from bn_client.summaries.times import TimeColumn  # it loads pandas

    times = TimeColumn(table.names[place], clock.time_format, clock.zone, as_flags=True)
    times.settle(table.scan(wanted, lambda chunk: (chunk.others[place], chunk.row_number)))
    return times


def _keys(table: Table, chunk: Chunk, place: int, model: str) -> Keys:
    name = table.names[place]
    distinct, codes = distinct_keys(table.key_cells(chunk.others[place], name), name, chunk.row_number)
    keys = Keys.of([key_text(key, name) for key in distinct], codes)
    for key in keys.labels:
        key_layer(model, key)  # refuses a key that no layer can have, before the rest is read
    return keys


def _survey_array(
    source: Input, array: NpyFile, config: LayerConfig | None, settings: dict[str, Any], chosen: list[str]
) -> Survey:
    layer = config or LayerConfig.of(num_features=array.channels(settings.get("axis", 1)), **NEW_LAYER, **settings)
    table_columns.match_array(array, layer, chosen)
    every_channel, rooms = range(layer.num_features), measuring.Rooms.for_width(layer.num_features)
    by_channels: defaultdict[range, Measuring] = defaultdict(
        lambda: Measuring(rooms, _SEED)
    )  # a huge row comes in parts
    for piece in source.tracked(array.pieces(layer.axis)):
        table_columns.require_valid(array, piece, layer)
        cells = np.moveaxis(piece.grid, 1, 0).reshape(piece.grid.shape[1], -1).T
        by_channels[every_channel[piece.channels]].add(cells)
    count, missing, mean, var = np.zeros((4, layer.num_features))
    points: list[Any] = [None] * layer.num_features
    for channels, gathered in by_channels.items():
        [part], own = gathered.finished()["whole"].shards(), slice(channels.start, channels.stop)
        count[own], missing[own], mean[own], var[own] = part.count, part.missing, part.mean, part.var
        points[own] = part.points or points[own]
    rows = array.samples(layer.axis)
    return Survey(layer, rows, Shard(count, mean, var, rows, missing, points if rooms.whole else None))
