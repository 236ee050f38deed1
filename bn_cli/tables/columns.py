"""Which of a file's columns a command uses."""

import csv
from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np

from bn_client.fit.summary import Options
from bn_core import arrow
from bn_core.columns import READABLE, Choice, Features, choose, loosely, mismatch, places_of
from bn_core.errors import InvalidInput, excerpt, listed
from bn_core.names import key_layer, key_text
from bn_core.options import Caller
from bn_core.profile.accumulator import Keys
from bn_engine.layers.config import LayerConfig
from bn_tables.files.npy import NpyFile, Piece
from bn_tables.keys import distinct_keys
from bn_tables.source import INFINITY_REMEDY, Chunk, Table


def names_in(flag: str | None) -> list[str]:
    return (
        [*dict.fromkeys(filter(None, next(csv.reader(flag.splitlines(), skipinitialspace=True), [])))] if flag else []
    )


def known_names(config: LayerConfig | None, chosen: list[str]) -> Features | None:
    """The names that the header is expected to have."""
    may_be_places = all(name.isdecimal() and len(name) < 4 for name in chosen)  # a row of data may hold these
    names = (config and config.feature_names) or ([] if may_be_places else chosen)
    return Features(names) if names else None


def choose_columns(
    table: Table, config: LayerConfig | None, chosen: list[str], excluded: list[str], roles: Mapping[str, int]
) -> Choice:
    """Choose for a layer or, without `config`, for a new one. Columns with other `roles` are no features."""
    features = Features.of(vars(config), by_position=not table.has_header) if config else None
    taken = dict.fromkeys(_all_named(table, excluded), "excluded") | {at: f"the {role}" for role, at in roles.items()}
    if features and (needed := features.match(excluded)):
        raise mismatch(
            f"--exclude has {listed([excluded[index] for index in needed])}, which the layer has as a feature; "
            "to start over, remove the layer with `bnserve delete`"
        )
    if_none = "; if they are split wrongly, give --separator" if table.schema is None else ""
    return choose(table.names, table.non_numeric, features, chosen, taken, Caller.COMMAND, if_none)


def choose_columns_and_categories(
    table: Table, config: LayerConfig | None, options: Options, excluded: list[str], roles: Mapping[str, int]
) -> tuple[Choice, dict[int, str]]:
    """Return the choice of features, and the categories by place. A layer's feature is never taken for text."""
    names, features = table.names, Features(config.feature_names if config else None)
    chosen = places_of(names, options.columns, Caller.COMMAND) if options.columns else range(len(names))
    taken = {*_all_named(table, excluded), *roles.values()}
    free = [place for place in chosen if place not in taken and names[place] not in features and table.has_header]
    reasons = cache(table.non_numeric)

    def is_text(place: int) -> bool:
        return reasons().get(place) not in READABLE and (
            table.schema is None or arrow.is_text(table.schema.types[place])
        )

    categories = options.find_categories(names, free, is_text, Caller.COMMAND)
    categories = {place: name for place, name in categories.items() if place not in taken}
    for name in categories.values():
        features.refuse_role(name, "name of a category")
    others = {**roles, **{f"category {place}": place for place in categories}}
    return choose_columns(table, config, list(options.columns or ()), excluded, others), categories


def keys_in(table: Table, chunk: Chunk, place: int, layer: str) -> Keys:
    """Return the keys of a chunk's rows, from the column at this place."""
    name = table.names[place]
    distinct, codes = distinct_keys(table.key_cells(chunk.others[place], name), name, chunk.row_number)
    keys = Keys.of((key_text(key, name) for key in distinct), codes)
    for key in keys.labels:
        key_layer(layer, key)  # refuses a key that no layer can have, before the rest is read
    return keys


def require_header(table: Table, config: LayerConfig | None, header_row: int | None) -> None:
    if config and config.feature_names and not table.has_header and header_row != 0:
        raise mismatch(
            f"expected a header with {listed(config.feature_names)}; "
            "--header-row 0 takes the columns in that order without one"
        )


def match_array(array: NpyFile, config: LayerConfig, chosen: list[str]) -> None:
    """Check an array against a layer. A vector is one sample if it has a value for each of several channels."""
    if chosen:
        raise mismatch("an .npy array has no column names to choose from")
    array.one_sample = array.shape == (config.num_features,)
    if (channels := array.channels(config.axis)) != config.num_features:
        raise InvalidInput(
            "shape_mismatch",
            f"expected {config.num_features} channels on axis {config.axis}, got {channels} (shape {[*array.shape]})",
        )


def require_valid(array: NpyFile, piece: Piece, config: LayerConfig) -> None:
    wrong = np.isinf(piece.grid) if config.missing == "skip" else ~np.isfinite(piece.grid)
    if wrong.any():
        value, index = piece.grid.flat[wrong.argmax()], array.index_of(piece, wrong)
        remedy = INFINITY_REMEDY if np.isinf(value) else ""
        raise InvalidInput("non_finite_input", f"the values must be finite, got {value} at index {index}{remedy}")


def _all_named(table: Table, names: list[str]) -> Iterator[int]:
    """Yield the place of every column that has one of these names: exactly, or else loosely."""
    for name in names:
        spelt = str if name in table.names else loosely
        places = [place for place, column in enumerate(table.names) if spelt(column) == spelt(name)]
        if not places:
            raise mismatch(f"--exclude has {excerpt(name)}, but the columns are {listed(table.names, 20)}")
        yield from places
