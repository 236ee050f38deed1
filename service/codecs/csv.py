"""CSV, read as people save it and answered in the same dialect."""

import io
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bn_core.arrays import Floats
from bn_core.columns import Features, as_spreadsheet_text, find_categories, mismatch
from bn_core.errors import excerpt, listed
from bn_core.profile.categories import Tally, counts_of
from bn_tables.keys import KeyColumn, distinct_keys
from bn_tables.options import CsvOptions, character_set
from service.codecs.base import BYTES_PER_KEY_CELL, Answer, Codec, Decoding, Payload, answer_columns, key_place
from service.errors import RequestError
from service.reply import Buffer

if TYPE_CHECKING:
    from bn_tables.options import Dialect
    from bn_tables.source import Chunk

_CHARSET = re.compile(rb';\s*charset="?([^";\s]+)', re.IGNORECASE)
_NUMBER = re.compile(r"-[0-9]+")
_LARGEST_BLOCK = 1 << 23  # two of the longest rows
_BYTES_PER_BLOCK_BYTE = 40  # a block of one-digit cells, as text, on the slow path
_BYTES_PER_COLUMN = 4096
_VALUES_AT_ONCE = 1 << 17


class _Layout(NamedTuple):
    names: dict[int, str]  # by channel, in the request's order
    has_header: bool
    dialect: "Dialect"


def decode(body: Buffer, decoding: Decoding) -> Payload:
    from bn_core.arrow import cells_of
    from bn_tables.csv.reader import CsvTable
    from bn_tables.source import Wanted

    config, options = decoding.config, _options(decoding)
    decoding.reserve(len(body) + min(len(body), _LARGEST_BLOCK) * _BYTES_PER_BLOCK_BYTE)
    text = bytes(body)
    features = Features(config.feature_names) if config.feature_names else None
    table = CsvTable(lambda: io.BytesIO(text), options, features)
    decoding.reserve(table.cells_per_row * _BYTES_PER_COLUMN)
    positional = options.header_row == 0  # the caller's word that the columns are in the layer's order
    if features and not table.has_header and not positional:
        raise mismatch(
            f"expected a header with {listed(features.names)}; "
            f"{options.spell('header_row', 0)} takes the columns in that order without one"
        )
    key = None if decoding.key is None else key_place(config, table.names, decoding.key)
    categories, tally = find_categories(table.names, decoding.categories if table.has_header else (), key), Tally()
    places = [place for place in range(len(table.names)) if place != key and place not in categories]
    header, ignore_extra = [table.names[place] for place in places], decoding.options.extra == "ignore"
    matched = Features.of(vars(config), positional).require(header, ignore_extra)
    columns, key_cells = {places[at]: channel for at, channel in matched.items()}, list[Any]()

    def keep(chunk: "Chunk") -> Floats:
        decoding.reserve(chunk.values.shape[1] * (len(columns) + config.num_features) * 8)
        if key is not None:
            decoding.reserve(chunk.values.shape[1] * BYTES_PER_KEY_CELL)
            key_cells.extend(cells := table.key_cells(chunk.others[key], table.names[key]))
            distinct_keys(cells, table.names[key], chunk.row_number)  # here, where the file's row numbers are known
        tally.add({name: counts_of(cells_of(chunk.others[place])) for place, name in categories.items()})
        return chunk.values

    parts = [
        *table.scan(
            Wanted([*columns], config.missing == "skip", [*([] if key is None else [key]), *categories], key), keep
        )
    ]
    values, start = np.full((sum(part.shape[1] for part in parts), config.num_features), np.nan), 0
    for part in parts:
        values[start : start + part.shape[1], [*columns.values()]] = part.T
        start += part.shape[1]
    names = {channel: table.names[place] for place, channel in columns.items()}
    payload = Payload({decoding.fields[0]: values}, table=True, layout=_Layout(names, table.has_header, table.dialect))
    payload.categories = tally
    if key is not None:
        name = table.names[key]
        payload.keys = KeyColumn(name, sum(place < key for place in columns), *distinct_keys(key_cells, name))
    return payload


def encode(answer: Answer) -> list[Buffer]:
    from bn_core.arrow import text_array
    from bn_tables.csv.writer import header_text, number_cells, rows_text, text_cells
    from bn_tables.options import Dialect

    rows, layout = answer.rows(), answer.request.layout
    if not isinstance(layout, _Layout):
        layout = _Layout({}, bool(answer.config.feature_names or answer.request.keys), Dialect())
    names, dialect = answer_columns(answer.config, layout.names), layout.dialect
    header, keys = [*map(as_spreadsheet_text, names.values())], answer.request.keys
    if keys:
        header.insert(keys.place, as_spreadsheet_text(keys.name))
        texts = [str(key) if _NUMBER.fullmatch(str(key)) else as_spreadsheet_text(str(key)) for key in keys.distinct]
    parts: list[Buffer] = [header_text(header if layout.has_header else None, dialect)]
    step = max(_VALUES_AT_ONCE // len(names), 16)
    for start in range(0, len(rows), step):
        cells = number_cells(rows[start : start + step].T[[*names]], dialect)
        if keys:
            own = text_array([texts[code] for code in keys.codes[start : start + step].tolist()])
            cells.insert(keys.place, text_cells(own, dialect, are_keys=True))
        parts.append(rows_text(cells, dialect))
    return parts


def _options(decoding: Decoding) -> CsvOptions:
    options, charset = decoding.options.csv, _CHARSET.search(decoding.content_type)
    if not charset or decoding.options.encoding:
        return options
    try:
        return replace(options, encoding=character_set(charset[1].decode("latin-1")))
    except ValueError as error:
        raise RequestError("unsupported_media_type", f"{error}; got {excerpt(charset[1].decode('latin-1'))}") from None


CSV = Codec("text/csv", decode, encode, binary=False, tables_only=True, answer_bytes_per_value=56)
