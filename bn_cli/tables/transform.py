"""`bnserve transform`: fetch one version of a layer, and scale a file with it here."""

import argparse
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from bn_cli.connection import connect
from bn_cli.display import counted, print_note
from bn_cli.failure import Failure
from bn_cli.output_file import whole_output, writing
from bn_cli.tables.columns import (
    choose_columns,
    keys_in,
    known_names,
    match_array,
    names_in,
    require_header,
    require_valid,
)
from bn_cli.tables.formats import ARRAY, CSV, PARQUET
from bn_cli.tables.inputs import Input, in_threads, note_empty_rows, open_input
from bn_client import Client, LayerInfo, NotFound
from bn_client.local.scaling import Scaling, unfitted_channels
from bn_core.arrays import FLOAT64, LARGEST, Array, Floats
from bn_core.arrow import float_type, is_numeric
from bn_core.coefficients import DEFAULT_MIN_COUNT, scaled
from bn_core.columns import Columns, Features, find_roles
from bn_core.errors import InvalidInput, excerpt, listed
from bn_core.names import above, key_of
from bn_engine.layers.config import LayerConfig
from bn_tables.files.npy import NpyFile, Piece
from bn_tables.files.sinks import CsvSink, ParquetSink, Sink
from bn_tables.source import Chunk, Table, Wanted

_FORMATS = {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".pq": "parquet", ".npy": "npy"}
_UNWRITABLE = {".gz", ".bz2", ".xz", ".zst", ".zip", ".xlsx", ".xls", ".json", ".jsonl", ".npz", ".arrow", ".feather"}


def transform(arguments: argparse.Namespace) -> None:
    layer, keys = _fetch(arguments)
    config = LayerConfig.of(**layer.config)
    scaling = Scaling.of(layer, arguments.by, keys, _min_count(arguments), arguments.inverse)
    if unfitted := unfitted_channels(layer):
        names = listed([config.feature_name(channel) or str(channel) for channel in unfitted], 20)
        print_note(
            f"{layer.name} has seen no data for {names}, so those values pass through unscaled; `bnserve fit` feeds it"
        )
    chosen, path = names_in(arguments.columns), arguments.output
    pooled_rows: list[int] = []  # of each chunk
    with open_input(arguments, known_names(config, chosen)) as source:
        data, kind = source.data, _output_format(source.kind, path)
        if isinstance(data, NpyFile):
            match_array(data, config, [*chosen, *filter(None, [arguments.by])])
            with whole_output(path) as output:
                rows = _transform_array(source, data, config, scaling.coefficients[0], output, path)
        else:
            require_header(data, config, source.options.header_row)
            roles = find_roles(data.names, Features.of(layer.config), key=arguments.by)
            key, columns = roles.get("key"), choose_columns(data, config, chosen, [], roles).columns
            if config.feature_names and not chosen and (absent := Features(config.feature_names).absent(columns)):
                raise Failure(f"the file lacks {listed(absent)}; to normalize only some columns, give --columns")
            with whole_output(path) as output:
                to_commas = bool(path) and (arguments.file.suffix.lower(), path.suffix.lower()) == (".tsv", ".csv")
                sink = _sink(source, data, columns, key, kind, output, to_commas)
                if key is None:
                    scale = _alike(scaling.coefficients[0][:, [*columns.values()], np.newaxis])
                else:
                    scale = _by_key(arguments, data, key, scaling, keys, [*columns.values()], pooled_rows.append)
                rows = _transform_table(source, data, columns, key, config, scale, sink, path)
            if isinstance(sink, CsvSink) and sink.assumes_decimal_commas:
                print_note(
                    "wrote decimal commas, as is usual beside semicolons, since the first numbers are all whole; "
                    "--decimal point writes points"
                )
    if fallen_back := sum(pooled_rows):
        print_note(
            f"{fallen_back:,} of {counted(rows, 'row')} took the pooled statistics of {layer.name} for some value: "
            f"their key is unknown, or has fewer than --min-count {_min_count(arguments)} values in that column"
        )
    if path:
        print_note(f"wrote {counted(rows, 'row')} to {path}, with version {layer.version} of {layer.name}")


def _fetch(arguments: argparse.Namespace) -> tuple[LayerInfo, list[LayerInfo]]:
    """Return the layer and, with --by, its keys' layers from the same moment."""
    if arguments.by is None and arguments.min_count is not None:
        raise Failure("--min-count goes with --by")
    if arguments.by is not None and arguments.version is not None:
        raise Failure("each key has its own versions, so --by takes --snapshot and not --version")
    with connect(arguments) as client:
        found = [client.get(arguments.name, snapshot=arguments.snapshot, version=arguments.version)]
        if arguments.by is not None:
            found += _with_keys(client, arguments.name, arguments.snapshot)
    layers = {each.name: each for each in found}
    return layers[arguments.name], [each for each in found if above(each.name) == [arguments.name]]


def _with_keys(client: Client, name: str, snapshot: str | None) -> list[LayerInfo]:
    try:
        return client.get_model(name, snapshot=snapshot).layers
    except NotFound as error:
        if error.code != "snapshot_not_found":
            raise
        raise Failure(
            f"{error.detail}, though {name!r} has. Only a snapshot of the whole model holds the keys too: "
            f"`bnserve snapshot {name} {snapshot} --model --replace`"
        ) from None


def _min_count(arguments: argparse.Namespace) -> int:
    return DEFAULT_MIN_COUNT if arguments.min_count is None else max(int(arguments.min_count), 1)


def _alike(table: Floats) -> Callable[[Chunk], object]:
    return lambda chunk: scaled(chunk.values, table, chunk.values)


def _by_key(
    arguments: argparse.Namespace,
    table: Table,
    key: int,
    scaling: Scaling,
    keys: Sequence[LayerInfo],
    channels: list[int],
    on_pooled: Callable[[int], None],
) -> Callable[[Chunk], object]:
    tables = scaling.coefficients[:, :, channels].transpose(1, 2, 0)  # [3, channels, 1 + keys]
    is_pooled = np.ones(tables.shape[1:], bool)
    for layer in keys:
        if place := scaling.keys.get(key_of(layer.name)):
            is_pooled[:, place] = layer.count[channels] < _min_count(arguments)

    def scale(chunk: Chunk) -> None:
        own = keys_in(table, chunk, key, scaling.name)
        places = np.array([*map(scaling.place_of, own.labels)], np.intp)[own.codes]
        on_pooled(int((is_pooled[:, places] & ~np.isnan(chunk.values)).any(axis=0).sum()))
        scaled(chunk.values, tables[:, :, places], chunk.values)

    return scale


def _output_format(source: str, path: Path | None) -> str:
    """The one that the output's name asks for, or else the source's. A format that is only read comes out as CSV."""
    own = {ARRAY: "npy", PARQUET: "parquet"}.get(source, "csv")
    suffix = path.suffix.lower() if path else ""
    kind = _FORMATS.get(suffix, own)
    only_read = own == "csv" and not source.startswith(CSV)
    if suffix in _UNWRITABLE or (only_read and suffix and suffix not in _FORMATS) or (kind == "npy") != (own == "npy"):
        allowed = "an array is written as .npy" if own == "npy" else "a table is written as .csv, .tsv or .parquet"
        raise Failure(f"{allowed}, not {suffix}")
    if path is None and own != "csv" and sys.stdout.isatty():
        raise Failure(f"{own} is not for a terminal; give -o OUT")
    return kind


def _sink(
    source: Input, table: Table, columns: Columns, key: int | None, kind: str, output: BinaryIO, to_commas: bool
) -> Sink:
    if kind == "parquet":
        return ParquetSink(output, table)
    from_text = source.kind.startswith(CSV)
    separator = "\t" if kind == "tsv" else "," if to_commas else None
    return CsvSink(output, table, set(columns), key, source.options.encoding if from_text else "utf-8", separator)


def _transform_table(
    source: Input,
    table: Table,
    columns: Columns,
    key: int | None,
    config: LayerConfig,
    scale: Callable[[Chunk], object],
    sink: Sink,
    path: Path | None,
) -> int:
    dtypes = [_output_type(table, place) for place in columns]

    def process(chunk: Chunk) -> tuple[int, int, Any]:
        present = ~np.isnan(chunk.values)
        with np.errstate(all="ignore"):
            scale(chunk)
        beyond = present & ~(np.abs(chunk.values) <= [[LARGEST[dtype]] for dtype in dtypes])
        if beyond.any():
            row, index = np.argwhere(beyond.T)[0]
            place = f"row {chunk.row_number(int(row))}, column {excerpt(table.names[[*columns][index]])}"
            raise InvalidInput("non_finite_result", f"the output at {place} would overflow {dtypes[index].name}")
        numbers = {
            p: row.astype(dtype, copy=False) for p, row, dtype in zip(columns, chunk.values, dtypes, strict=True)
        }
        return chunk.values.shape[1], chunk.empty_rows, sink.encode(numbers, chunk.others)

    others = [place for place in range(len(table.names)) if place not in columns]
    wanted = Wanted([*columns], config.missing == "skip", others, key)
    rows = empty_rows = 0
    try:
        for count, empty, encoded in source.tracked(table.scan(wanted, process, in_threads)):
            rows += count
            empty_rows += empty
            with writing(path):
                sink.write(encoded)
    except BaseException:
        with suppress(OSError, pa.ArrowException):
            sink.finish()  # or it would try when collected, after the draft has gone
        raise
    with writing(path):
        sink.finish()
    note_empty_rows(empty_rows)
    return rows


def _output_type(table: Table, place: int) -> np.dtype[Any]:
    """A column of floats keeps its type. Text, as in a CSV or a folder's name, becomes float64."""
    field = None if table.schema is None else table.schema.field(place)
    return float_type(field) if field is not None and is_numeric(field.type) else FLOAT64


def _transform_array(
    source: Input, array: NpyFile, config: LayerConfig, table: Floats, output: BinaryIO, path: Path | None
) -> int:
    dtype = array.result_dtype

    def process(piece: Piece) -> Array:
        require_valid(array, piece, config)
        present = ~np.isnan(piece.grid)
        with np.errstate(all="ignore"):
            beyond = present & ~(
                np.abs(scaled(piece.grid, table[:, piece.channels, np.newaxis], piece.grid)) <= LARGEST[dtype]
            )
        if beyond.any():
            index = array.index_of(piece, beyond)
            raise InvalidInput("non_finite_result", f"the output at index {index} would overflow {dtype.name}")
        return piece.grid.astype(dtype, copy=False)

    array.write_header(output)
    for values in source.tracked(in_threads(process, array.pieces(config.axis))):
        with writing(path):
            output.write(values.data)
    return array.samples(config.axis)
