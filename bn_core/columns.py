"""Which column of a table is which channel of a layer. HTTP, the commands and the client all decide it here."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

from bn_core.errors import InvalidInput, excerpt, listed
from bn_core.options import Caller

Columns = dict[int, int]  # a column's place in its table -> its channel

# Why a column is no feature. It becomes one if it is asked for by name.
EMPTY = "empty"
INDEX = "pandas' index"
BOOLEANS = "true or false, which count as 1 and 0 if the column is chosen by name"
READABLE = (None, EMPTY, INDEX, BOOLEANS)  # a column with any other reason has no numbers at all

_NO_NAME = "no name"
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


class Features:
    """A layer's channels, to look columns up in. Without names, columns go by position."""

    def __init__(self, names: Sequence[str] | None, width: int = 0, skips_missing: bool = True) -> None:
        self.names = names or ()
        self.width = width or len(self.names)
        self.skips_missing = skips_missing
        self._exact = {name: channel for channel, name in enumerate(self.names)}

    @classmethod
    def of(cls, config: Mapping[str, Any], by_position: bool = False) -> "Features":
        """Return the features of a layer with this config."""
        names = None if by_position else config.get("feature_names")
        return cls(names, config.get("num_features") or len(config["feature_names"]), config["missing"] == "skip")

    def __contains__(self, column: str) -> bool:
        return column in self._exact or loosely(column) in self._loose

    def match(self, header: Sequence[str]) -> Columns:
        """Return the columns that are features, by exact name or else loosely. Two for one feature are an error."""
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

    def require(self, header: Sequence[str], ignore_extra: bool, caller: Caller = Caller.HTTP) -> Columns:
        """Return the columns that are features, or refuse a table that the layer cannot take."""
        if not self.names:
            if len(header) != self.width:
                detail = f"expected {self.width} columns, got {len(header)}; without names, columns go by position"
                raise InvalidInput("shape_mismatch", detail)
            return {place: place for place in range(self.width)}
        columns = self.match(header)
        if not columns:
            raise mismatch(f"expected the columns {listed(self.names)}; got {listed(header) or 'none'}")
        if not ignore_extra:
            self.refuse_extra(header, columns, caller=caller)
        if not self.skips_missing and len(columns) < self.width:
            remedy = "only a layer with missing: 'skip' accepts absent columns"
            raise mismatch(f"the table lacks {listed(self.absent(columns))}; {remedy}")
        return columns

    def refuse_extra(
        self, header: Sequence[str], columns: Columns, where: str = "the table", caller: Caller = Caller.HTTP
    ) -> None:
        if len(columns) < len(header):
            extra = [column for place, column in enumerate(header) if place not in columns]
            lacks = f", and lacks {listed(absent)}" if (absent := self.absent(columns)) else ""
            remedy = f"{caller.spell('extra', 'ignore')} leaves such columns out"
            raise mismatch(f"{where} has {listed(extra)}, which the layer does not{lacks}; {remedy}")

    def absent(self, columns: Columns) -> list[str]:
        """Return the features that have no column."""
        present = set(columns.values())
        return [name for channel, name in enumerate(self.names) if channel not in present]

    def refuse_role(self, column: str, role: str) -> None:
        """Refuse a feature as the key or the time."""
        if column in self:
            raise mismatch(f"{excerpt(column)} is one of the layer's features, so it cannot be the {role}")

    @cached_property
    def _loose(self) -> dict[str, list[int]]:
        channels: dict[str, list[int]] = {}
        for channel, name in enumerate(self.names):
            channels.setdefault(loosely(name), []).append(channel)
        return channels


class Choice(NamedTuple):
    columns: Columns
    left_out: dict[int, str]  # by place, with the reason


def choose(
    header: Sequence[str],
    not_numbers: Callable[[], Mapping[int, str]],
    features: Features | None,
    chosen: Sequence[str] | None,
    taken: Mapping[int, str],
    caller: Caller,
    if_none: str = "",
) -> Choice:
    """Return the columns that a layer learns from or, without `features`, those that a new layer gets.

    `not_numbers` gives the columns that are no features unless they are named, and `taken` those that never are. Both
    have the reason for each. `chosen` are the names that the caller has asked for. `if_none` ends the error
    for a table without numbers.
    """
    option = caller.spell("columns")
    places = places_of(header, chosen, caller) if chosen else [*range(len(header))]
    left_out = dict.fromkeys(set(range(len(header))) - set(places), "not chosen") | dict(taken)
    places = [place for place in places if place not in left_out]
    if features and features.names:
        matched = features.require([header[place] for place in places], ignore_extra=True)
        columns = {places[index]: channel for index, channel in matched.items()}
        unknown = [place for place in places if place not in columns]
        if chosen and unknown:
            raise mismatch(f"{option} has {listed([header[x] for x in unknown])}, which the layer does not")
        return Choice(columns, dict.fromkeys(unknown, "not in the layer") | left_out)
    if not chosen and (features is None or len(places) != features.width):
        unnamed = {place: _NO_NAME for place in places if not header[place].strip()}
        left_out = {**not_numbers(), **unnamed, **left_out}
        places = [place for place in places if place not in left_out]
    if features and len(places) != features.width:
        raise InvalidInput(
            "shape_mismatch",
            f"the layer takes {features.width} columns by position, and {len(places)} are numeric or chosen "
            f"({listed([header[place] for place in places])}); {option} picks them",
        )
    if not places:
        if set(left_out.values()) <= {EMPTY, _NO_NAME, *taken.values()}:
            detail = f"no column holds numbers: there are no rows of values under {listed(header)}"
            raise InvalidInput("empty_batch", detail)
        reasons = [f"{excerpt(header[place], 40)} is {reason}" for place, reason in sorted(left_out.items())[:5]]
        raise mismatch(f"none of the columns holds numbers to scale: {', '.join(reasons)}{if_none}")
    if features is None:
        names = [feature_name(header[place]) for place in places]
        Features(names).match(names)  # refuses a name that comes twice
    return Choice({place: channel for channel, place in enumerate(places)}, left_out)


def places_of(header: Sequence[str], chosen: Sequence[str], caller: Caller, option: str = "columns") -> list[int]:
    """Return the places of the chosen columns, in the order of their names."""
    wanted = Features(chosen)
    found = wanted.match(header)
    if absent := wanted.absent(found):
        raise mismatch(f"{caller.spell(option)} has {listed(absent)}, but the columns are {listed(header, 20)}")
    return sorted(found, key=found.__getitem__)


def find_roles(header: Sequence[str], features: Features | None, **columns: str | None) -> dict[str, int]:
    """Return the place of each column that has a role, as in `find_roles(header, features, key="shop")`."""
    places: dict[str, int] = {}
    for role, column in columns.items():
        if column is None:
            continue
        if features:
            features.refuse_role(column, role)
        place = next(iter(Features([column]).match(header)), None)
        if place is None:
            raise mismatch(f"the table has no {role} column {excerpt(column)}; it has {listed(header, 20) or 'none'}")
        if place in places.values():
            raise mismatch(f"{excerpt(column)} cannot be both the {' and the '.join([*places, role])}")
        places[role] = place
    return places


def find_categories(header: Sequence[str], names: Sequence[str], key: int | None = None) -> dict[int, str]:
    """Return the categories that a table carries, by place. The column of its `key` is never one."""
    found = Features(names).match(header) if names else {}
    return {place: names[index] for place, index in found.items() if place != key}


def column_name(label: object, option: str) -> str:
    """Return the name of the column that an option gives. pandas' labels may be numbers, and count as text."""
    if isinstance(label, bool) or not isinstance(label, str | Integral):
        detail = (
            f"{option} is the name of one column, got a {type(label).__name__}; to take several, join them into one"
        )
        raise InvalidInput("invalid_value", detail)
    return str(label)


def feature_name(column: str) -> str:
    """Return the name that a new layer gives to a column."""
    return _without_text_mark(column).strip()


def describe_channel(names: Sequence[str] | None, channel: int) -> str:
    return f"channel {channel} ({names[channel]!r})" if names else f"channel {channel}"


def loosely(name: str) -> str:
    """Return what is left of a name without its case, its surrounding spaces and its Unicode form."""
    folded = unicodedata.normalize("NFKC", _without_text_mark(name)).casefold()
    return " ".join(unicodedata.normalize("NFKC", folded).split())


def as_spreadsheet_text(name: str) -> str:
    """Return a name with the apostrophe that keeps a spreadsheet from running it as a formula."""
    return f"'{name}" if _FORMULA.match(name) else name


def mismatch(detail: str) -> InvalidInput:
    return InvalidInput("column_mismatch", detail)


def _without_text_mark(name: str) -> str:
    return name[1:] if name.startswith("'") and _FORMULA.match(name, 1) else name
