"""Measuring a whole file here, in bounded memory, so that only one shard has to travel."""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from bn_cli import table_columns
from bn_cli.display import print_line
from bn_cli.table_input import Input, in_threads, open_input
from bn_client import Shard
from bn_engine.arrays import Floats
from bn_engine.backends.fused import FusedOperand
from bn_engine.config import LayerConfig
from bn_engine.moments import Moments
from bn_engine.sampling import Sample
from bn_engine.summary import MOST_CHANNELS
from bn_tables.names import Features
from bn_tables.npy_file import NpyFile, Piece
from bn_tables.source import Chunk, Table, Wanted

_NEW_LAYER = {"averaging": "exact", "missing": "skip"}


class Survey(NamedTuple):
    config: LayerConfig
    moments: Moments
    rows: int
    values: int  # a channel, missing ones included
    points: dict[int, Floats]  # by channel
    left_out: list[tuple[str, str]]
    absent: list[str]  # the layer's features that the file has no column for

    def print_left_out(self) -> None:
        for name, reason in self.left_out:
            print_line(f"Left out {name!r}: {reason}")

    def shard(self) -> Shard:
        count = self.moments.count.astype(np.int64)
        points = [self.points.get(channel) for channel in range(len(count))] if self.points else None
        return Shard(count, self.moments.mean, self.moments.var, self.rows, self.values - count, points)


@contextmanager
def surveyed(arguments: argparse.Namespace, config: LayerConfig | None, settings: dict[str, Any]) -> Iterator[Survey]:
    """For a layer, or with no `config` for a new one with these settings. Errors in the block name the file."""
    chosen, excluded = table_columns.names_in(arguments.columns), table_columns.names_in(arguments.exclude)
    with open_input(arguments, table_columns.known_names(config, chosen)) as source:
        if isinstance(source.data, NpyFile):
            yield _survey_array(source, source.data, config, settings, chosen + excluded)
        else:
            yield _survey_table(source, source.data, config, settings, chosen, excluded)


def _survey_table(
    source: Input,
    table: Table,
    config: LayerConfig | None,
    settings: dict[str, Any],
    chosen: list[str],
    excluded: list[str],
) -> Survey:
    table_columns.require_header(table, config, source.options.header_row)
    columns, left_out = table_columns.choose_columns(table, config, chosen, excluded)
    if config is None:
        names = [table_columns.feature_name(table.names[place]) for place in columns] if table.has_header else None
        config = LayerConfig.of(num_features=len(columns), feature_names=names, **_NEW_LAYER, **settings)
    present, sample, rows = Moments.empty(len(columns)), Sample(len(columns)), 0
    for part, values in source.tracked(table.scan(Wanted([*columns], config.missing == "skip"), _measure, in_threads)):
        present.absorb(part)
        sample.offer(values[np.newaxis])
        rows += values.shape[1]
    moments = Moments.empty(config.num_features)
    moments.table[:, [*columns.values()]] = present.table
    reasons = [(table.names[place], left_out[place]) for place in sorted(left_out)]
    absent = Features(config.feature_names or ()).absent(columns)
    return Survey(config, moments, rows, rows, _points(sample, [*columns.values()]), reasons, absent)


def _measure(chunk: Chunk) -> tuple[Moments, Floats]:
    values = chunk.values
    if not values.size:
        return Moments.empty(len(values)), values
    return FusedOperand(values[np.newaxis]).moments(bool(np.isnan(values).any())), values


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
        layer, moments, array.samples(layer.axis), math.prod(array.shape) // layer.num_features, points, [], []
    )


def _points(sample: Sample, channels: list[int]) -> dict[int, Floats]:
    summary = sample.summary(np.ones(len(channels)), math.inf)
    return {c: summary.points[place] for place, c in enumerate(channels) if summary.weight[place]} if summary else {}
