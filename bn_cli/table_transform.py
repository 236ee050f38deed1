"""`bnserve transform`: fetch one version of a layer, then apply the engine's own transform to a file here."""

import argparse
import math
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from bn_cli import table_columns
from bn_cli.connection import connect
from bn_cli.display import counted, printable
from bn_cli.failure import Failure
from bn_cli.output_file import whole_output, writing
from bn_cli.table_input import Input, in_threads, open_input
from bn_client import LayerInfo
from bn_engine.arrays import LARGEST, Array, Floats
from bn_engine.backends.fused import FusedOperand
from bn_engine.config import LayerConfig
from bn_engine.errors import InvalidInput, excerpt
from bn_engine.state import STATE_FIELDS, State
from bn_engine.transform import Transform
from bn_tables.columns import FLOAT64, float_type
from bn_tables.csv_reader import CsvTable
from bn_tables.names import Columns, Features, listed
from bn_tables.npy_file import NpyFile, Piece
from bn_tables.parquet import ParquetTable
from bn_tables.sinks import CsvSink, ParquetSink, Sink
from bn_tables.source import Chunk, Table, Wanted

_FORMATS = {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".pq": "parquet", ".npy": "npy"}
_UNWRITABLE = {".gz", ".zip", ".xlsx", ".xls", ".json", ".jsonl", ".npz", ".arrow", ".feather"}


def transform(arguments: argparse.Namespace) -> None:
    with connect(arguments) as client:
        layer = client.get(arguments.name, snapshot=arguments.snapshot, version=arguments.version)
    config = LayerConfig.of(**layer.config)
    mapping = (Transform.inverse if arguments.inverse else Transform.running)(config, _state(layer, config))
    if not arguments.inverse and not layer.version:
        _note(f"{layer.name} has seen no data, so it changes next to nothing; `bnserve fit` feeds it")
    chosen, path = table_columns.names_in(arguments.columns), arguments.output
    with open_input(arguments, table_columns.known_names(config, chosen)) as source:
        data, kind = source.data, _output_format(source.data, path)
        if isinstance(data, NpyFile):
            table_columns.match_array(data, config, chosen)
            with whole_output(path) as output:
                rows = _transform_array(source, data, config, mapping, output, path)
        else:
            table_columns.require_header(data, config, source.options.header_row)
            columns = table_columns.choose_columns(data, config, chosen, []).columns
            if config.feature_names and not chosen and (absent := Features(config.feature_names).absent(columns)):
                raise Failure(f"the file lacks {listed(absent)}; to normalize only some columns, give --columns")
            with whole_output(path) as output:
                to_commas = bool(path) and (arguments.file.suffix.lower(), path.suffix.lower()) == (".tsv", ".csv")
                sink = _sink(source, data, columns, kind, output, to_commas)
                rows = _transform_table(source, data, columns, config, mapping, sink, path)
    if path:
        _note(f"wrote {counted(rows, 'row')} to {path}, with version {layer.version} of {layer.name}")


def _state(layer: LayerInfo, config: LayerConfig) -> State:
    return State.initial(config.num_features).imported(config, {field: getattr(layer, field) for field in STATE_FIELDS})


def _output_format(data: Table | NpyFile, path: Path | None) -> str:
    own = "npy" if isinstance(data, NpyFile) else "csv" if isinstance(data, CsvTable) else "parquet"
    suffix = path.suffix.lower() if path else ""
    kind = _FORMATS.get(suffix, own)
    if suffix in _UNWRITABLE or (kind == "npy") != (own == "npy"):
        allowed = "an array is written as .npy" if own == "npy" else "a table is written as .csv, .tsv or .parquet"
        raise Failure(f"{allowed}, not {suffix}")
    if path is None and own != "csv" and sys.stdout.isatty():
        raise Failure(f"{own} is not for a terminal; give -o OUT")
    return kind


def _sink(source: Input, table: Table, columns: Columns, kind: str, output: BinaryIO, to_commas: bool) -> Sink:
    if kind == "parquet":
        return ParquetSink(output, table, table.schema if isinstance(table, ParquetTable) else None)
    from_text = isinstance(table, CsvTable)
    separator = "\t" if kind == "tsv" else "," if to_commas else None
    return CsvSink(output, table, set(columns), source.options.encoding if from_text else "utf-8", separator)


def _transform_table(
    source: Input,
    table: Table,
    columns: Columns,
    config: LayerConfig,
    mapping: Transform,
    sink: Sink,
    path: Path | None,
) -> int:
    mapping = Transform(np.ascontiguousarray(mapping.table[:, [*columns.values()]]))
    dtypes = [float_type(table.schema.field(p)) if isinstance(table, ParquetTable) else FLOAT64 for p in columns]

    def process(chunk: Chunk) -> tuple[int, Any]:
        beyond = _apply(mapping, chunk.values[np.newaxis], np.array([[LARGEST[dtype]] for dtype in dtypes]))[0]
        if beyond.any():
            row, index = np.argwhere(beyond.T)[0]
            place = f"row {chunk.row_number(int(row))}, column {excerpt(table.names[[*columns][index]])}"
            raise InvalidInput("non_finite_result", f"the output at {place} would overflow {dtypes[index].name}")
        numbers = {
            p: row.astype(dtype, copy=False) for p, row, dtype in zip(columns, chunk.values, dtypes, strict=True)
        }
        return chunk.values.shape[1], sink.encode(numbers, chunk.others)

    rows, wanted = 0, Wanted([*columns], config.missing == "skip", others=True)
    try:
        for count, encoded in source.tracked(table.scan(wanted, process, in_threads)):
            rows += count
            with writing(path):
                sink.write(encoded)
    except BaseException:
        with suppress(OSError, pa.ArrowException):
            sink.finish()  # or it would try when collected, after the draft has gone
        raise
    with writing(path):
        sink.finish()
    return rows


def _transform_array(
    source: Input, array: NpyFile, config: LayerConfig, mapping: Transform, output: BinaryIO, path: Path | None
) -> int:
    dtype = array.result_dtype

    def process(piece: Piece) -> Array:
        table_columns.require_valid(array, piece, config)
        beyond = _apply(Transform(mapping.table[:, piece.channels].copy()), piece.grid, LARGEST[dtype])
        if beyond.any():
            index = array.index_of(piece, beyond)
            raise InvalidInput("non_finite_result", f"the output at index {index} would overflow {dtype.name}")
        return piece.grid.astype(dtype, copy=False)

    array.write_header(output)
    for values in source.tracked(in_threads(process, array.pieces(config.axis))):
        with writing(path):
            output.write(values.data)
    return array.samples(config.axis)


def _apply(mapping: Transform, grid: Floats, largest: float | Floats) -> Array:
    """Transform in place, and flag the results that are too large for their type."""
    present = ~np.isnan(grid)
    FusedOperand(grid).apply(mapping, math.inf)
    return present & ~(np.abs(grid) <= largest)


def _note(text: str) -> None:
    print("bnserve:", printable(text), file=sys.stderr)
