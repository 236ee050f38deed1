"""Columns that are watched and not scaled: how often each value comes, as far as that may be told."""

import re
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from numbers import Integral, Real
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from bn_core.arrays import Array, Flags
from bn_core.names import MISSING_WORDS, PADDING
from bn_core.profile.part import Part

if TYPE_CHECKING:
    from bn_core.profile.profile import Profile

# For each category, the values that are common in its history. None for a private one, of which no value is named.
Watchlist = Mapping[str, frozenset[str] | None]
NO_CATEGORIES: Watchlist = MappingProxyType({})

MOST_CATEGORIES = 64  # of one layer
MOST_VALUES = 100  # that are named, of one column
LONGEST_VALUE = 100  # characters
NOT_SENT = ", not sent>"  # ends what a client puts in place of a record's text that it keeps to itself
SENT_NOTE = "bn_client.categories"  # in an Arrow schema, it lists the text columns that a client has not blanked

_COMMON_SHARE, _COMMON_ROWS = 0.01, 10  # a value is named only if it fills both
_NAMEABLE_SHARE = 0.9  # of a column's history must be its commonest values, or it may hold ids, addresses or free text
_COUNTED = 256  # values of one column and step. Twice as many are thinned to the commonest
_MISSING = -1  # as a value's place
_WHOLE_NUMBER = re.compile(r"-?[0-9]+(?=\.0+$)")
_ADDRESS = re.compile(r"\w@[\w-]+\.\w")  # of e-mail. It is never named, however common
_BOOLEANS = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}


def watchlist_of(common_values: Mapping[str, Iterable[str] | None]) -> Watchlist:
    return {name: None if values is None else frozenset(values) for name, values in common_values.items()}


def value_of(cell: object) -> str | None:
    """Return a cell as a category's value, or None if it is missing. So 7, 7.0, "7" and " 7.0" are one value."""
    if isinstance(cell, str):
        return _of_text(cell) if len(cell) <= LONGEST_VALUE else _of_text.__wrapped__(cell)
    if isinstance(cell, Real) and not isinstance(cell, Integral) and float(cell).is_integer():
        cell = int(float(cell))
    return None if cell is None or (text := str(cell)) == "NaT" else _of_text.__wrapped__(text)


@lru_cache(4096)
def _of_text(cell: str) -> str | None:
    text = cell.strip(PADDING)
    text = whole[0] if (whole := _WHOLE_NUMBER.match(text)) else _BOOLEANS.get(text, text)
    if len(text) > LONGEST_VALUE:
        text = f"{text[: LONGEST_VALUE - 1]}…"
    return None if text in MISSING_WORDS else text.encode(errors="replace").decode()


class Pseudonyms(dict[str, str]):
    """Stands in for a private column's values within one request. It tells only which of them are the same."""

    def of(self, value: str | None) -> str | None:
        return None if value is None else self.get(value) or self.setdefault(value, f"x{secrets.token_hex(6)}")


class Cells(NamedTuple):
    """A column of a table. Most of a column of ids never has to become Python objects."""

    codes: Array  # for each row, the place of its cell among the distinct ones
    look_up: Callable[[Array], Sequence[Any]]  # gives the cells at these places


@dataclass(slots=True)
class Counts:
    """One category in some rows."""

    rows: int = 0  # that had the column
    missing: int = 0
    neighbours: int = 0  # the values that came right after another,
    repeats: int = 0  # and that were the same as it. So a private column can be seen to be stuck
    values: dict[str, int] = field(default_factory=dict)
    last: str | None = None  # it never leaves this process

    @property
    def present(self) -> int:
        return self.rows - self.missing

    def add(self, cell: object) -> None:
        value = value_of(cell)
        self.rows += 1
        if value is None:
            self.missing += 1
            return
        self.neighbours += self.last is not None
        self.repeats += value == self.last
        self.last, self.values[value] = value, self.values.get(value, 0) + 1
        if len(self.values) > 2 * _COUNTED:
            self._thin()

    def absorb(self, other: "Counts") -> None:
        self.rows, self.missing = self.rows + other.rows, self.missing + other.missing
        self.neighbours, self.repeats = self.neighbours + other.neighbours, self.repeats + other.repeats
        both = {value: self.values[value] + other.values[value] for value in self.values.keys() & other.values.keys()}
        self.values |= other.values
        self.values |= both
        if len(self.values) > 2 * _COUNTED:
            self._thin()

    def common_values(self) -> frozenset[str]:
        return frozenset(self.told(frozenset()).values)

    def is_nameable(self, of_rows: int | None = None) -> bool:
        """Say whether its commonest values fill nearly all its rows. A value that comes once may be an id."""
        counts = sorted(count for value, count in self.values.items() if count > 1 and not _ADDRESS.search(value))
        return sum(counts[-MOST_VALUES:]) >= _NAMEABLE_SHARE * (self.present if of_rows is None else of_rows) > 0

    def told(self, known: frozenset[str] | None) -> "Counts":
        """Return what may be sent, stored and shown: the values that are common here, or `known` to be."""
        least, own = max(_COMMON_ROWS, _COMMON_SHARE * self.rows), () if known is None else self.values.items()
        values = {x: n for x, n in own if x in (known or ()) or (n >= least and not _ADDRESS.search(x))}
        return Counts(self.rows, self.missing, self.neighbours, self.repeats, values)

    def _thin(self) -> None:
        self.values = dict(Counter(self.values).most_common(_COUNTED))


Carried = Mapping[str, Counts | list[Any]]  # a batch's categories: counted, or as the cells of a few records


def counts_of(cells: Cells) -> Counts:
    return counts_by_step(cells).get(0) or Counts()


def counts_by_step(cells: Cells, starts: Array | None = None) -> dict[int, Counts]:
    """Count a column in each step, or else under 0."""
    codes = cells.codes
    if not len(codes):
        return {}
    steps, places = np.unique(np.zeros(1, int) if starts is None else starts, return_inverse=True)
    places = np.broadcast_to(places, codes.shape)
    texts, codes = _common_texts(cells, places)
    counts = _without_values(codes, places, codes == _MISSING)
    is_named = (codes >= 0) & (codes < len(texts))
    pairs, sizes = np.unique(places[is_named] * len(texts) + codes[is_named], return_counts=True)
    ends = np.searchsorted(pairs, np.arange(len(steps) + 1) * len(texts)).tolist()
    names, numbers = np.array(texts, object)[pairs % max(len(texts), 1)].tolist(), sizes.tolist()
    for own, start, end in zip(counts, ends, ends[1:], strict=False):
        own.values = dict(zip(names[start:end], numbers[start:end], strict=True))
    return dict(zip(steps.tolist(), counts, strict=True))


def _common_texts(cells: Cells, places: Array) -> tuple[list[str], Array]:
    """Return the values that could be named, and each row's place among them. Other values have places beyond."""
    totals = np.bincount(cells.codes)
    chosen = np.argsort(-totals, kind="stable")[:_COUNTED]
    if len(totals) > _COUNTED:
        may_stand_out = totals[cells.codes] >= _COMMON_ROWS
        pairs, sizes = np.unique((places * len(totals) + cells.codes)[may_stand_out], return_counts=True)
        stands_out = sizes >= np.maximum(_COMMON_ROWS, np.bincount(places)[pairs // len(totals)] / _COUNTED)
        chosen = np.union1d(chosen, pairs[stands_out] % len(totals))
    texts, codes = dict[str, int](), np.arange(len(totals)) + len(chosen)
    values = map(value_of, cells.look_up(chosen))
    codes[chosen] = [_MISSING if value is None else texts.setdefault(value, len(texts)) for value in values]
    return [*texts], codes[cells.codes]


def _without_values(codes: Array, places: Array, is_missing: Flags) -> list[Counts]:
    """Return each step's four numbers. `places` has each row's step."""
    order = np.flatnonzero(~is_missing)[np.argsort(places[~is_missing], kind="stable")]
    later, is_neighbour = places[order[1:]], np.diff(places[order]) == 0
    counted = places, places[is_missing], later[is_neighbour], later[is_neighbour & (np.diff(codes[order]) == 0)]
    return [Counts(*own) for own in np.array([np.bincount(x, minlength=places.max() + 1) for x in counted]).T.tolist()]


class Tally(defaultdict[str, Counts]):
    """The categories of some traffic, by name, while it is still in this process."""

    def __init__(self) -> None:
        super().__init__(Counts)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tally, (), None, None, iter(self.items())

    def add(self, carried: "Carried") -> None:
        for name, cells in carried.items():
            own = self[name]
            if isinstance(cells, Counts):
                own.absorb(cells)
            else:
                for cell in cells:
                    own.add(cell)

    def continued(self) -> "Tally":
        """Return an empty tally for the rows that follow these."""
        later = Tally()
        later.update({name: Counts(last=own.last) for name, own in self.items()})
        return later

    def absorb(self, other: Mapping[str, Counts]) -> None:
        for name, counts in other.items():
            self[name].absorb(counts)


@dataclass(slots=True, eq=False)
class Categories(Part):
    """For each category: its name, its four numbers as in `Counts`, its named values, and their counts."""

    name: ClassVar = "categories"

    columns: list[Any]

    @classmethod
    def of(cls, counts: Mapping[str, Counts], watchlist: Watchlist) -> "Categories | None":
        """Return what may be told of the watched columns."""
        return cls._packed(
            {name: x.told(watchlist[name]) for name, x in counts.items() if name in watchlist and x.rows}
        )

    @classmethod
    def merged(cls, profiles: Sequence["Profile"]) -> "Categories | None":
        return cls.together(each.get(cls) for each in profiles)

    @classmethod
    def together(cls, parts: Iterable["Categories | None"]) -> "Categories | None":
        tally = Tally()
        for part in filter(None, parts):
            tally.absorb(part.counts())
        return cls._packed(tally)

    def counts(self) -> dict[str, Counts]:
        return {
            name: Counts(rows, missing, neighbours, repeats, dict(zip(values, counts, strict=True)))
            for name, rows, missing, neighbours, repeats, values, counts in self.columns
        }

    def of_channels(self, channels: slice | Array) -> None:
        return None

    @classmethod
    def _packed(cls, counts: Mapping[str, Counts]) -> "Categories | None":
        columns = [
            [name, x.rows, x.missing, x.neighbours, x.repeats, [*x.values], [*x.values.values()]]
            for name, x in counts.items()
        ]
        return cls(columns) if columns else None


@dataclass
class CategoryHistory:
    """A table's categories by step. Without times, all the rows count under 0."""

    steps: dict[int, Tally] = field(default_factory=dict)
    watchlist: dict[str, frozenset[str] | None] = field(default_factory=dict)

    def add(self, name: str, by_step: Mapping[int, Counts]) -> None:
        self.watchlist.setdefault(name, frozenset())
        for start, counts in by_step.items():
            tally = self.steps.get(start) or self.steps.setdefault(start, Tally())
            if name in tally:
                tally[name].absorb(counts)
            else:
                tally[name] = counts

    def joined(self, other: "CategoryHistory", named: Container[str]) -> "CategoryHistory":
        """Add up two parts of a table that have been `told`.

        A column is private if it is so in one part, or if the parts' named values together are too many.
        """
        total, sums = CategoryHistory(), Tally()
        for part in (self, other):
            for name, known in part.watchlist.items():
                earlier = total.watchlist.get(name, frozenset())
                total.watchlist[name] = None if known is None or earlier is None else known | earlier
            for start, tally in part.steps.items():
                total.steps.setdefault(start, Tally()).absorb(tally)
                sums.absorb(tally)
        few = {name for name, own in sums.items() if not own.values or own.is_nameable(sum(own.values.values()))}
        return total.told({name for name in total.watchlist if name in few or name in named}, {}, {})

    def told(self, named: Container[str], settled: Watchlist, earlier: Watchlist) -> "CategoryHistory":
        """Return what may leave this process.

        A `named` column is not made private. A `settled` one stays as it is. `earlier` common values stay common.
        """
        totals, told = Tally(), CategoryHistory()
        for tally in self.steps.values():
            totals.absorb(tally)
        for name, own in self.watchlist.items():
            is_private = own is None or not (name in named or totals[name].is_nameable())
            common = None if is_private else totals[name].common_values() | (earlier.get(name) or frozenset())
            told.watchlist[name] = settled.get(name, common)
        for start, tally in self.steps.items():
            told.steps[start] = Tally()
            told.steps[start].update({name: counts.told(told.watchlist[name]) for name, counts in tally.items()})
        return told

    def document(self) -> dict[str, Any] | None:
        """Return it as a request carries it."""
        watchlist = {name: None if known is None else sorted(known) for name, known in self.watchlist.items()}
        steps = {start: part.columns for start, part in self.parts().items()}
        return {"watchlist": watchlist, "steps": steps} if watchlist else None

    def parts(self) -> dict[int, Categories]:
        return {start: part for start, tally in self.steps.items() if (part := Categories.of(tally, self.watchlist))}
