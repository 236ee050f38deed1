"""`bnserve fit`: measure a whole file here, then send its moments as one update."""

import argparse
import math
from typing import Any, NamedTuple

import numpy as np

from bn_cli import table_columns
from bn_cli.connection import connect
from bn_cli.display import counted, print_json, print_line, print_table
from bn_cli.failure import Failure
from bn_cli.table_input import Input, in_threads, open_input
from bn_client import Client, NotFound, Shard
from bn_engine.backends.fused import FusedOperand
from bn_engine.config import LayerConfig, check_name
from bn_engine.errors import InvalidInput
from bn_engine.moments import Moments
from bn_engine.shards import require_enough
from bn_engine.state import require_finite_result
from bn_tables.npy_file import NpyFile, Piece
from bn_tables.source import Chunk, Table, Wanted

_NEW_LAYER = {"averaging": "exact", "missing": "skip"}


class _Survey(NamedTuple):
    config: LayerConfig
    moments: Moments
    rows: int
    values: int  # a channel, missing ones included
    left_out: list[tuple[str, str]]


def fit(arguments: argparse.Namespace) -> None:
    check_name(arguments.name)
    settings = {flag: value for flag in ("variance", "axis") if (value := getattr(arguments, flag)) is not None}
    chosen, excluded = table_columns.names_in(arguments.columns), table_columns.names_in(arguments.exclude)
    with connect(arguments) as client:
        config = _existing_config(client, arguments.name, settings)
        with open_input(arguments, table_columns.known_names(config, chosen)) as source:
            if isinstance(source.data, NpyFile):
                survey = _survey_array(source, source.data, config, settings, chosen + excluded)
            else:
                survey = _survey_table(source, source.data, config, settings, chosen, excluded)
            _require_usable(survey)
        if config is None:  # only now, so that a bad file leaves no layer behind
            client.create(arguments.name, **survey.config.model_dump(mode="json", exclude_unset=True))
        moments = survey.moments
        shard = Shard(moments.count.astype(np.int64), moments.mean, moments.var, survey.rows)
        version = client.moments(arguments.name, [shard])
    _report(arguments, survey, version, created=config is None)


def _existing_config(client: Client, name: str, settings: dict[str, Any]) -> LayerConfig | None:
    try:
        config = LayerConfig(**client.get(name).config)
    except NotFound:
        return None
    if config.frozen:  # known before the file is read
        raise Failure(f"the layer {name} is frozen")
    for flag, value in settings.items():
        if getattr(config, flag) != value:
            raise Failure(f"--{flag} is for a new layer, and {name} exists with {flag} {getattr(config, flag)}")
    return config


def _survey_table(
    source: Input,
    table: Table,
    config: LayerConfig | None,
    settings: dict[str, Any],
    chosen: list[str],
    excluded: list[str],
) -> _Survey:
    table_columns.require_header(table, config, source.options.header_row)
    columns, left_out = table_columns.choose_columns(table, config, chosen, excluded)
    if config is None:
        names = [table_columns.feature_name(table.names[place]) for place in columns] if table.has_header else None
        config = LayerConfig.of(num_features=len(columns), feature_names=names, **_NEW_LAYER, **settings)
    present, rows = Moments.empty(len(columns)), 0
    for part, count in source.tracked(table.scan(Wanted([*columns], config.missing == "skip"), _measure, in_threads)):
        present.absorb(part)
        rows += count
    moments = Moments.empty(config.num_features)
    moments.table[:, [*columns.values()]] = present.table
    return _Survey(config, moments, rows, rows, [(table.names[place], left_out[place]) for place in sorted(left_out)])


def _measure(chunk: Chunk) -> tuple[Moments, int]:
    channels, rows = chunk.values.shape
    if not rows:
        return Moments.empty(channels), 0
    return FusedOperand(chunk.values[np.newaxis]).moments(bool(np.isnan(chunk.values).any())), rows


def _survey_array(
    source: Input, array: NpyFile, config: LayerConfig | None, settings: dict[str, Any], chosen: list[str]
) -> _Survey:
    layer = config or LayerConfig.of(num_features=array.channels(settings.get("axis", 1)), **_NEW_LAYER, **settings)
    table_columns.match_array(array, layer, chosen)

    def measure(piece: Piece) -> tuple[slice, Moments]:
        table_columns.require_valid(array, piece, layer)
        return piece.channels, FusedOperand(piece.grid).moments(layer.missing == "skip")

    moments = Moments.empty(layer.num_features)
    for channels, part in source.tracked(in_threads(measure, array.pieces(layer.axis))):
        so_far = Moments(moments.table[:, channels].copy())
        so_far.absorb(part)
        moments.table[:, channels] = so_far.table
    return _Survey(layer, moments, array.samples(layer.axis), math.prod(array.shape) // layer.num_features, [])


def _require_usable(survey: _Survey) -> None:
    if not survey.moments.count.any():
        raise InvalidInput("empty_batch", "there are no values to learn from")
    require_enough(survey.config, survey.moments)
    require_finite_result(survey.config, "the mean", survey.moments.mean)
    require_finite_result(survey.config, "the variance", survey.moments.var)


def _report(arguments: argparse.Namespace, survey: _Survey, version: int, *, created: bool) -> None:
    """The file's own statistics, with σ as the layer defines it."""
    config, moments = survey.config, survey.moments
    lost = config.variance == "unbiased"
    columns = [
        {
            "column": config.feature_name(channel) or channel,
            "count": int(count),
            "missing": 1 - count / survey.values,
            "mean": mean if count else None,
            "std": math.sqrt(var * (count / max(count - lost, 1))) if count else None,
        }
        for channel, (count, mean, var) in enumerate(np.array([moments.count, moments.mean, moments.var]).T.tolist())
    ]
    if arguments.json:
        left_out = [{"column": name, "reason": reason} for name, reason in survey.left_out]
        summary = {"name": arguments.name, "version": version, "created": created, "rows": survey.rows}
        print_json(summary | {"columns": columns, "left_out": left_out})
        return
    print_table(
        ["column", "count", "missing", "mean", "σ"],
        ((c["column"], c["count"], f"{c['missing']:.1%}", c["mean"], c["std"]) for c in columns),
        text_columns=["column"],
    )
    for name, reason in survey.left_out:
        print_line(f"Left out {name!r}: {reason}")
    rows = counted(survey.rows, "row")
    done = f"Created {arguments.name} from {rows}" if created else f"Added {rows} to {arguments.name}"
    print_line(f"{done}; it is at version {version}.")
