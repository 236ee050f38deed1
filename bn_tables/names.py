"""Which column is which channel."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property

from bn_engine.config import LayerConfig
from bn_engine.errors import InvalidInput, excerpt

Columns = dict[int, int]  # a column's place in its table -> its channel, in the table's order

IGNORE_EXTRA = "?extra=ignore leaves such columns out"

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def as_spreadsheet_text(name: str) -> str:
    """With the apostrophe that keeps a spreadsheet from running it as a formula."""
    return f"'{name}" if _FORMULA.match(name) else name


def without_text_mark(name: str) -> str:
    return name[1:] if name.startswith("'") and _FORMULA.match(name, 1) else name


def loosely(name: str) -> str:
    """What is left of a name without its case, its surrounding spaces and its Unicode form."""
    folded = unicodedata.normalize("NFKC", without_text_mark(name)).casefold()
    return " ".join(unicodedata.normalize("NFKC", folded).split())


def listed(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(excerpt, names[:most])) + more


class Features:
    """Feature names, to look columns up in."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._exact = {name: channel for channel, name in enumerate(names)}

    @cached_property
    def _loose(self) -> dict[str, list[int]]:
        channels: dict[str, list[int]] = {}
        for channel, name in enumerate(self.names):
            channels.setdefault(loosely(name), []).append(channel)
        return channels

    def __contains__(self, column: str) -> bool:
        return column in self._exact or loosely(column) in self._loose

    def match(self, header: Sequence[str]) -> Columns:
        """The columns that are features: by exact name, or else loosely. Two for one feature is an error."""
        places: dict[int, int] = {}
        for place, column in enumerate(header):
            channel = self._exact.get(column)
            if channel is None:
                candidates = self._loose.get(loosely(column))
                if not candidates:
                    continue
                if len(candidates) > 1:
                    features = listed([self.names[candidate] for candidate in candidates])
                    raise mismatch(f"column {excerpt(column)} could be any of {features}; spell it exactly")
                [channel] = candidates
            if channel in places:
                raise mismatch(
                    f"columns {excerpt(header[places[channel]])} and {excerpt(column)} are both "
                    f"the feature {excerpt(self.names[channel])}; rename or remove one"
                )
            places[channel] = place
        return {place: channel for channel, place in places.items()}

    def absent(self, columns: Columns) -> list[str]:
        present = set(columns.values())
        return [name for channel, name in enumerate(self.names) if channel not in present]

    def refuse_extra(self, header: Sequence[str], columns: Columns, where: str = "the table") -> None:
        if len(columns) < len(header):
            extra = [column for place, column in enumerate(header) if place not in columns]
            absent = self.absent(columns)
            lacks = f", and lacks {listed(absent)}" if absent else ""
            raise mismatch(f"{where} has {listed(extra)}, which the layer does not{lacks}; {IGNORE_EXTRA}")


def match_columns(
    config: LayerConfig, header: Sequence[str], *, ignore_extra: bool, positional: bool = False
) -> Columns:
    """By name if the layer has names, and otherwise by position."""
    if config.feature_names is None or positional:
        if len(header) != config.num_features:
            raise InvalidInput(
                "shape_mismatch",
                f"expected {config.num_features} columns, got {len(header)}; without names, columns go by position",
            )
        return {place: place for place in range(len(header))}
    features = Features(config.feature_names)
    columns = features.match(header)
    if not columns:
        raise mismatch(f"expected the columns {listed(features.names)}; got {listed(header) or 'none'}")
    if not ignore_extra:
        features.refuse_extra(header, columns)
    if config.missing != "skip" and len(columns) < config.num_features:
        raise mismatch(
            f"the table lacks {listed(features.absent(columns))}; "
            "only a layer with missing: 'skip' accepts absent columns"
        )
    return columns


def answer_columns(config: LayerConfig, asked: dict[int, str]) -> dict[int, str]:
    """Each channel's name in an answer: first the request's, in its order and spelling, then those it lacked."""
    names = config.feature_names or [str(channel) for channel in range(config.num_features)]
    return asked | {channel: name for channel, name in enumerate(names) if channel not in asked}


def mismatch(detail: str) -> InvalidInput:
    return InvalidInput("column_mismatch", detail)
