"""Which of a file's columns a command uses."""

import csv
from typing import NamedTuple

import numpy as np

from bn_engine.config import LayerConfig
from bn_engine.errors import InvalidInput
from bn_tables.names import Columns, Features, listed, match_columns, mismatch, without_text_mark
from bn_tables.npy_file import NpyFile, Piece
from bn_tables.source import Table


class Choice(NamedTuple):
    columns: Columns
    left_out: dict[int, str]  # by place, with the reason


def names_in(flag: str | None) -> list[str]:
    return (
        [*dict.fromkeys(filter(None, next(csv.reader(flag.splitlines(), skipinitialspace=True), [])))] if flag else []
    )


def known_names(config: LayerConfig | None, chosen: list[str]) -> Features | None:
    """The names that the header is expected to have."""
    names = (config and config.feature_names) or chosen
    return Features(names) if names else None


def feature_name(column: str) -> str:
    return without_text_mark(column).strip()


def choose_columns(table: Table, config: LayerConfig | None, chosen: list[str], excluded: list[str]) -> Choice:
    """For a layer, or with no `config` for one that is yet to be made."""
    everything = range(len(table.names))
    left_out = dict.fromkeys(_find(table, excluded, "--exclude"), "excluded")
    places = _find(table, chosen, "--columns") if chosen else [*everything]
    left_out |= dict.fromkeys(set(everything) - set(places), "not chosen")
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
        raise mismatch(
            f"none of the columns ({listed(table.names)}) holds numbers; if they are split wrongly, give --separator"
        )
    if config is None:
        names = [feature_name(table.names[place]) for place in places]
        Features(names).match(names)  # refuses a name that comes twice
    return Choice({place: channel for channel, place in enumerate(places)}, left_out)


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
        raise InvalidInput("non_finite_input", f"the values must be finite, got {value} at index {index}")


def _find(table: Table, names: list[str], flag: str) -> list[int]:
    """The places of the named columns, in the names' order."""
    features = Features(names)
    found = features.match(table.names)
    if absent := features.absent(found):
        raise mismatch(f"{flag} has {listed(absent)}, but the columns are {listed(table.names, 20)}")
    return sorted(found, key=found.__getitem__)
