"""What is known of a table without its rows, and how that becomes one layer's channels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bn_core.columns import (
    EMPTY,
    READABLE,
    Choice,
    Features,
    choose,
    column_name,
    feature_name,
    find_categories,
    mismatch,
    places_of,
)
from bn_core.errors import InvalidInput, listed
from bn_core.options import Caller
from bn_core.profile.accumulator import Accumulator, Splits
from bn_core.profile.categories import MOST_CATEGORIES, CategoryHistory
from bn_core.profile.groups import Groups
from bn_core.profile.moments import COUNT
from bn_core.steps import check_step

if TYPE_CHECKING:
    from bn_core.times.column import TimeColumn

NEW_LAYER = {"averaging": "exact", "missing": "skip"}


class Options(NamedTuple):
    time: str | None = None
    step: int | None = None
    by: str | None = None
    columns: tuple[str, ...] | None = None
    time_format: str | None = None
    zone: str | None = None
    categories: tuple[str, ...] = ()  # that the caller has named
    known: tuple[tuple[str, frozenset[str] | None], ...] = ()  # that the layer's alarm watches already

    @classmethod
    def of(
        cls,
        time: object,
        step: object,
        by: object,
        columns: Iterable[object] | None,
        time_format: object,
        zone: object,
        caller: Caller = Caller.PYTHON,
        categories: Iterable[object] | None = None,
    ) -> "Options":
        spell = caller.spell
        if (time is None) != (step is None):
            example = f"{spell('time', 'departed')} {spell('step', 3600 if caller is Caller.PYTHON else '1h')}"
            raise InvalidInput("invalid_value", f"{spell('time')} and {spell('step')} go together, as in {example}")
        if time is None and (time_format or zone):
            detail = (
                f"{spell('time_format')} and {spell('zone')} are about the time column, which {spell('time')} names"
            )
            raise InvalidInput("invalid_value", detail)
        if step is not None:
            check_step(step)
        for option, names in (("columns", columns), ("categories", categories)):
            if isinstance(names, str):
                raise InvalidInput("invalid_value", f"{option} is a list of names, as in {option}=[{names!r}]")
        return cls(
            None if time is None else column_name(time, "time"),
            int(float(step)) if isinstance(step, Real) else None,
            None if by is None else column_name(by, "by"),
            None if columns is None else tuple(column_name(each, "each of columns") for each in columns),
            None if time_format is None else str(time_format),
            None if zone is None else str(zone),
            tuple(column_name(each, "each of categories") for each in (() if categories is None else categories)),
        )

    def find_categories(
        self, header: Sequence[str], free: Iterable[int], is_text: Callable[[int], bool], caller: Caller
    ) -> dict[int, str]:
        """Return the categories among a table's `free` columns, by place. With times, all its text columns are."""
        named = places_of(header, self.categories, caller, "categories")
        known = find_categories(header, [name for name, _ in self.known])
        is_history = self.time is not None
        texts = [x for x in free if x in known or (is_history and header[x].strip() and is_text(x))]
        found = {place: known.get(place) or feature_name(header[place]) for place in [*named, *texts]}
        return dict(list(found.items())[:MOST_CATEGORIES])

    def told(self, counted: CategoryHistory) -> CategoryHistory:
        """Return what may leave this process. A private column stays so, unless the caller lists it."""
        known, chosen = dict(self.known), Features(self.categories)
        named = {name for name in counted.watchlist if name in chosen or known.get(name) is not None}
        settled = {name: own for name, own in known.items() if self.time is None or name not in named}
        return counted.told(named, settled, known)

    def time_column(self, caller: Caller = Caller.PYTHON) -> "TimeColumn":
        try:
            from bn_core.times.column import TimeColumn
        except ImportError:
            raise ImportError("time= needs `pip install pandas pyarrow`") from None
        return TimeColumn(self.time or "", self.time_format, self.zone, caller)


class LayerTable(NamedTuple):
    """A summary with one layer's channels."""

    splits: Splits
    categories: CategoryHistory
    absent: list[str]  # the features that the table has no column for
    left_out: dict[str, str]  # the columns that are no features, each with the reason


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """What `client.fit` needs of some rows. It comes from `summarize`, pickles, and adds with `+` in any order.

    Attributes:
        rows: The number of rows.
    >>> client.fit("features", summarize(frame[:40]) + summarize(frame[40:])).count
    array([100, 100])
    """

    options: Options
    columns: Mapping[str, str | None]  # those that may be features, each with why it is none unless it is named
    splits: Splits  # of those columns that are readable as numbers
    has_names: bool = True  # an array's columns have none
    unchosen: Sequence[str] = ()  # the columns that the option `columns` leaves out
    spoilt: frozenset[str] = frozenset()  # the unreadable columns that mostly hold numbers
    samples: int | None = None  # the rows, where each has many values of a channel
    caller: Caller = Caller.PYTHON
    categories: CategoryHistory = field(default_factory=CategoryHistory)  # only what may be told

    @property
    def rows(self) -> int:
        return self.samples or int(self.splits["whole"].rows[0])

    def __repr__(self) -> str:
        return f"Summary({self.rows:,} rows of {listed(readable(self.columns))})"

    def __add__(self, other: "Summary") -> "Summary":
        if not isinstance(other, Summary):
            return NotImplemented
        if self.options != other.options:
            raise InvalidInput("invalid_value", f"summaries need the same options: {self.options}, {other.options}")
        if not (self.rows and other.rows):  # an empty part may have lost its columns' types
            return self if self.rows else other
        if self.columns.keys() != other.columns.keys() or self.has_names != other.has_names:
            odd = sorted(self.columns.keys() ^ other.columns.keys()) or ["names"]
            raise mismatch(f"only one of the two summaries has {listed(odd)}")
        columns = {name: _common_reason(name, reason, other.columns[name]) for name, reason in self.columns.items()}
        accumulator = Accumulator()
        for each in (self, other):
            accumulator.absorb(each._splits_of(readable(columns)))
        chosen = {name for name in self.categories.watchlist if name in Features(self.options.categories)}
        spoilt, categories = (
            self.spoilt | other.spoilt,
            self.categories.joined(other.categories, chosen),
        )
        return replace(self, columns=columns, splits=accumulator.checked(), spoilt=spoilt, categories=categories)

    def __radd__(self, start: object) -> "Summary":
        """`sum` starts from 0."""
        return self if start == 0 else NotImplemented

    def new_config(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the config of a new layer for this table.

        Args:
            settings: What replaces the defaults. The layer divides by σ unless these have `eps`.
        >>> summarize(frame).new_config({})["scaling"]
        'standard'
        """
        header = list(self.columns)
        names = [header[place] for place in self._choice(None).columns]
        shape = {"feature_names": names} if self.has_names else {"num_features": len(names)}
        return {**shape, **NEW_LAYER, **({} if "eps" in settings else {"scaling": "standard"}), **settings}

    def for_layer(self, config: Mapping[str, Any]) -> LayerTable:
        """Return the table with a layer's channels, or refuse what that layer cannot take.

        Args:
            config: The layer's config.
        >>> summarize(frame[["heat"]]).for_layer(client.get("sensors").config).absent
        ['load']
        """
        features, header = Features.of(config, by_position=not self.has_names), list(self.columns)
        for role, column in (("time", self.options.time), ("key", self.options.by)):
            if column is not None:
                features.refuse_role(column, role)
        for column in self.categories.watchlist:
            if column in features and column not in Features(self.options.categories):
                raise InvalidInput("unsupported_dtype", f"the column {column!r} must hold numbers or booleans")
            features.refuse_role(column, "name of a category")
        choice = self._choice(features)
        by_channel = {channel: header[place] for place, channel in choice.columns.items()}
        for column in by_channel.values():
            if self.columns[column] not in READABLE:
                raise InvalidInput("unsupported_dtype", f"the column {column!r} must hold numbers or booleans")
        unchosen = [c for c in range(features.width) if c not in by_channel] if self.options.columns else []
        splits = self._splits_of([*map(by_channel.get, range(features.width))], unchosen)
        _require_usable(splits["whole"], config)
        left_out = {header[x]: self.columns[header[x]] or choice.left_out[x] for x in sorted(choice.left_out)}
        return LayerTable(
            splits,
            self.categories,
            features.absent(choice.columns),
            left_out | dict.fromkeys(self.unchosen, "not chosen"),
        )

    def _choice(self, features: Features | None) -> Choice:
        header = list(self.columns)
        reasons = {place: reason for place, reason in enumerate(self.columns.values()) if reason}
        return choose(header, reasons.copy, features, self.options.columns and header, {}, self.caller)

    def _splits_of(self, columns: Sequence[str | None], unchosen: Sequence[int] = ()) -> Splits:
        """Return what is known of these columns. None stands for one without values."""
        places = {name: place for place, name in enumerate(readable(self.columns))}
        chosen = [None if name is None else places[name] for name in columns]
        return {split: groups.with_columns(chosen, unchosen) for split, groups in self.splits.items()}


def readable(columns: Mapping[str, str | None]) -> list[str]:
    return [name for name, reason in columns.items() if reason in READABLE]


def _require_usable(whole: Groups, config: Mapping[str, Any]) -> None:
    moments = whole.moments[0]
    faults = {
        "has values that are infinite, or whose variance would overflow float64": ~np.isfinite(moments).all(axis=0)
    }
    if config["missing"] != "skip":
        faults["has missing values; only a layer with missing: 'skip' accepts those"] = moments[COUNT] < whole.rows[0]
    for fault, channels in faults.items():
        if channels.any():
            channel, names = int(channels.argmax()), config.get("feature_names")
            raise InvalidInput("non_finite_input", f"{repr(names[channel]) if names else f'channel {channel}'} {fault}")


def _common_reason(name: str, first: str | None, second: str | None) -> str | None:
    reasons = [reason for reason in (first, second) if reason != EMPTY] or [EMPTY]
    if len({reason in READABLE for reason in reasons}) > 1:
        raise mismatch(f"{name!r} holds numbers in only one of the two summaries; convert it, or leave it out")
    return reasons[0] if reasons[0] == reasons[-1] or reasons[0] not in READABLE else None
