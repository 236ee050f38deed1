"""Which of a file's columns a command uses."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bn_engine.config import LayerConfig
from bn_engine.errors import InvalidInput, excerpt
from bn_tables.names import Columns, Features, listed, loosely, match_columns, mismatch, without_text_mark
from bn_tables.npy_file import NpyFile, Piece
from bn_tables.numbers import EMPTY
from bn_tables.source import INFINITY_REMEDY, Table


class Choice(NamedTuple):
    columns: Columns
    left_out: dict[int, str]  # by place, with the reason


def names_in(flag: str | None) -> list[str]:
    return (
        [*dict.fromkeys(filter(None, next(csv.reader(flag.splitlines(), skipinitialspace=True), [])))] if flag else []
    )


def known_names(config: LayerConfig | None, chosen: list[str]) -> Features | None:
    """The names that the header is expected to have."""
    may_be_places = all(name.isdecimal() and len(name) < 4 for name in chosen)  # a row of data may hold these
    names = (config and config.feature_names) or ([] if may_be_places else chosen)
    return Features(names) if names else None


def feature_name(column: str) -> str:
    return without_text_mark(column).strip()


def choose_columns(
    table: Table, config: LayerConfig | None, chosen: list[str], excluded: list[str], roles: Mapping[int, str]
) -> Choice:
    """For a layer, or with no `config` for one that is yet to be made. Columns with other `roles` are no features."""
    everything = range(len(table.names))
    left_out = dict.fromkeys(_all_named(table, excluded), "excluded")
    places = _chosen_places(table, chosen) if chosen else [*everything]
    left_out |= dict.fromkeys(set(everything) - set(places), "not chosen")
    left_out |= roles
    places = [place for place in places if place not in left_out]
    if config and config.feature_names and table.has_header:
        if needed := Features(config.feature_names).match(excluded):
            raise mismatch(
                f"--exclude has {listed([excluded[index] for index in needed])}, which the layer has as a feature; "
                "to start over, remove the layer with `bnserve delete`"
            )
        matched = match_columns(config, [table.names[place] for place in places], ignore_extra=True)
        columns = {places[index]: channel for index, channel in matched.items()}
        if chosen and (unknown := [table.names[place] for place in places if place not in columns]):
            raise mismatch(f"--columns has {listed(unknown)}, which the layer does not")
        return Choice(columns, dict.fromkeys(set(places) - set(columns), "not in the layer") | left_out)
    if not chosen and (config is None or len(places) != config.num_features):
        unnamed = {place: "no name" for place in places if not table.names[place].strip()}
        left_out = table.non_numeric() | unnamed | left_out
        places = [place for place in places if place not in left_out]
    if config and len(places) != config.num_features:
        raise mismatch(
            f"the layer takes {config.num_features} columns by position, and {len(places)} are numeric or chosen "
            f"({listed([table.names[place] for place in places])}); --columns picks them"
        )
    if not places:
        reasons = [f"{table.names[place][:40]!r} is {reason}" for place, reason in sorted(left_out.items())]
        if set(left_out.values()) <= {EMPTY, "no name", *roles.values()}:
            raise InvalidInput(
                "empty_batch", f"no column holds numbers: there are no rows of values under {listed(table.names)}"
            )
        split = "; if they are split wrongly, give --separator" if table.schema is None else ""
        raise mismatch(f"none of the columns holds numbers to scale: {', '.join(reasons[:5])}{split}")
    if config is None:
        names = [feature_name(table.names[place]) for place in places]
        Features(names).match(names)  # refuses a name that comes twice
    return Choice({place: channel for channel, place in enumerate(places)}, left_out)


def find_time(config: LayerConfig | None, header: Sequence[str], column: str, key: int | None) -> int:
    """The time column's place."""
    if config and config.feature_names and column in Features(config.feature_names):
        raise mismatch(
            f"{excerpt(column)} is one of the layer's features, so it cannot be the time; name another column"
        )
    for place in Features([column]).match(header):
        if place == key:
            raise mismatch(f"{excerpt(column)} cannot be both the key and the time")
        return place
    raise mismatch(f"the table has no time column {excerpt(column)}; give --time one of {listed(header, 20)}")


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


def _chosen_places(table: Table, names: list[str]) -> list[int]:
    """The places of the named columns, in the names' order."""
    features = Features(names)
    found = features.match(table.names)
    if absent := features.absent(found):
        raise mismatch(f"--columns has {listed(absent)}, but the columns are {listed(table.names, 20)}")
    return sorted(found, key=found.__getitem__)


def _all_named(table: Table, names: list[str]) -> Iterator[int]:
    """Yield the place of every column that has one of these names: exactly, or else loosely."""
    for name in names:
        spelt = str if name in table.names else loosely
        places = [place for place, column in enumerate(table.names) if spelt(column) == spelt(name)]
        if not places:
            raise mismatch(f"--exclude has {excerpt(name)}, but the columns are {listed(table.names, 20)}")
        yield from places
