"""Measuring a whole file here, in bounded memory, so that only its summary has to travel."""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from bn_cli.survey import Survey
from bn_cli.tables.columns import (
    choose_columns_and_categories,
    keys_in,
    known_names,
    match_array,
    names_in,
    require_header,
    require_valid,
)
from bn_cli.tables.inputs import Input, in_threads, note_empty_rows, open_input
from bn_client.fit.summary import NEW_LAYER, Options, Summary
from bn_core.arrow import cells_of
from bn_core.columns import Features, feature_name, find_roles
from bn_core.errors import InvalidInput
from bn_core.options import Caller
from bn_core.profile.accumulator import GROUP_ROOM, WHOLE_ROOM, Accumulator, Splits
from bn_core.profile.categories import CategoryHistory, Cells, counts_by_step, watchlist_of
from bn_core.profile.groups import Room
from bn_core.times.clock_changes import QUARTER, Occupancy
from bn_engine.layers.config import LayerConfig
from bn_tables.files.npy import NpyFile
from bn_tables.source import Chunk, Table, Wanted

if TYPE_CHECKING:
    from bn_core.times.column import TimeColumn

_SEED = 0  # so the same file always gives the same samples


@contextmanager
def surveyed(
    arguments: argparse.Namespace,
    config: LayerConfig | None,
    settings: dict[str, Any],
    known: Mapping[str, list[str] | None] = MappingProxyType({}),
    is_delivery: bool = False,
) -> Iterator[Survey]:
    """Measure the file for a layer. Without `config`, that is a new one with `settings`. Errors name the file.

    `known` has the categories that the layer's alarm watches already, each with its common values.
    """
    chosen, excluded = names_in(arguments.columns), names_in(",".join(arguments.exclude))
    time, step, by, time_format, zone = map(vars(arguments).get, ("time", "step", "by", "time_format", "zone"))
    categories = names_in(vars(arguments).get("categories"))
    options = Options.of(time, step, by, chosen or None, time_format, zone, Caller.COMMAND, categories)
    options = options._replace(known=tuple(watchlist_of(known).items()))
    room = GROUP_ROOM if is_delivery else WHOLE_ROOM
    with open_input(arguments, known_names(config, chosen)) as source:
        if isinstance(source.data, NpyFile):
            named = [*chosen, *excluded, *categories, *filter(None, [options.by, options.time])]
            yield _survey_array(source, source.data, config, settings, named)
        else:
            yield _survey_table(source, source.data, config, settings, options, excluded, arguments.name, room)


def _survey_table(
    source: Input,
    table: Table,
    config: LayerConfig | None,
    settings: dict[str, Any],
    options: Options,
    excluded: list[str],
    layer: str,
    room: Room,
) -> Survey:
    require_header(table, config, source.options.header_row)
    roles = find_roles(table.names, Features.of(vars(config)) if config else None, key=options.by, time=options.time)
    (columns, left_out), categories = choose_columns_and_categories(table, config, options, excluded, roles)
    key, time, step = roles.get("key"), roles.get("time"), options.step
    skips_missing, is_guessed = config is None or config.missing == "skip", config is None and not options.columns
    wanted = Wanted([*columns], skips_missing, [*roles.values(), *categories], key, is_guessed)
    times = None if time is None else _settled_times(table, wanted._replace(others=[*roles.values()]), time, options)
    accumulator, counted, empty_rows, quarters = Accumulator(room, seed=_SEED), CategoryHistory(), 0, set()

    def with_cells(chunk: Chunk) -> tuple[Chunk, dict[str, Cells]]:
        return chunk, {name: cells_of(chunk.others[place], name) for place, name in categories.items()}

    for chunk, cells in source.tracked(table.scan(wanted, with_cells, in_threads)):
        starts = None
        if times and step and time is not None:
            seconds = times.seconds(chunk.others[time], chunk.row_number)
            starts = seconds // step * step
            quarters.update(np.unique(seconds // QUARTER * QUARTER).tolist())
        accumulator.add(chunk.values.T, starts, None if key is None else keys_in(table, chunk, key, layer))
        for name, own in cells.items():
            counted.add(name, counts_by_step(own, starts))
        empty_rows += chunk.empty_rows
    note_empty_rows(empty_rows)
    has_names = table.has_header and (config is None or config.feature_names is not None)
    if not has_names:
        names = [str(channel) for channel in columns.values()]
    else:
        names = [(config and config.feature_name(c)) or feature_name(table.names[at]) for at, c in columns.items()]
    return Survey.of(
        Summary(
            options,
            dict.fromkeys(names),
            accumulator.checked(),
            has_names,
            caller=Caller.COMMAND,
            categories=options.told(counted),
        ),
        config,
        settings,
        left_out=[
            (table.names[place], left_out[place])
            for place in sorted(left_out)
            if place not in {*roles.values(), *categories}
        ],
        labels={} if table.has_header else {channel: table.names[place] for place, channel in columns.items()},
        empty_rows=empty_rows,
        occupancy=times and Occupancy(np.array(sorted(quarters)), times.is_wall_clock, options.zone),
    )


def _settled_times(table: Table, wanted: Wanted, place: int, options: Options) -> "TimeColumn":
    times = options._replace(time=table.names[place]).time_column(Caller.COMMAND)
    times.settle(table.scan(wanted, lambda chunk: (chunk.others[place], chunk.row_number)))
    return times


def _survey_array(
    source: Input, array: NpyFile, config: LayerConfig | None, settings: dict[str, Any], named: list[str]
) -> Survey:
    layer = config or LayerConfig.of(num_features=array.channels(settings.get("axis", 1)), **NEW_LAYER, **settings)
    match_array(array, layer, named)
    every_channel, room = range(layer.num_features), WHOLE_ROOM.shared(np.array([WHOLE_ROOM.rows]), layer.num_features)
    by_channels = defaultdict[range, Accumulator](lambda: Accumulator(room, seed=_SEED))  # a huge row comes in pieces
    for piece in source.tracked(array.pieces(layer.axis)):
        require_valid(array, piece, layer)
        by_channels[every_channel[piece.channels]].add(np.moveaxis(piece.grid, 1, 0).reshape(piece.grid.shape[1], -1).T)
    if not by_channels:
        raise InvalidInput("empty_batch", "there are no rows")
    parts = [by_channels[own].finished()["whole"] for own in sorted(by_channels, key=lambda own: own.start)]
    moments, sample = np.concatenate([x.moments for x in parts], axis=2), np.hstack([x.sample for x in parts])
    splits: Splits = {"whole": replace(parts[0], moments=moments, sample=sample)}
    names = dict.fromkeys(map(str, every_channel))
    return Survey.of(
        Summary(Options(), names, splits, False, samples=array.samples(layer.axis), caller=Caller.COMMAND),
        config,
        settings,
    )
