"""The few numbers that describe each channel of a step, each with its noise. The checks define them."""

import math
from collections.abc import Iterable
from typing import Annotated, NamedTuple

import numpy as np

from bn_core.arrays import Array, Flags, Floats
from bn_core.profile.profile import Profile
from bn_engine.jit import per_channel
from bn_engine.monitor.packing import Packed, by_name

FEWEST_ROWS_A_STEP = 20  # steps are joined until they have so many. With fewer, a tenth of the values is a single one
FEWEST_GROSS_ROWS = 3  # so many in a row are judged at once, if each of them is grossly wrong
SIGMAS_A_WIDTH = 2.563  # from the 10th to the 90th percentile of a Gaussian
ERROR_REACH = 2.5  # a percentile's error is read so many standard errors away, to span the gaps between whole numbers

_FEWEST_VALUES = 2  # a channel with fewer is measured only by its missing share
_MANY_VALUES = 12  # that a measure with `needs_many_rows` takes
_MOST_VALUES_A_ROW = 16.0  # an image's pixels count as at most this many independent values
_LARGEST = 1e150  # values are kept within this, so that their squares stay finite


class Measure(NamedTuple):
    name: str  # under which it is stored and shown
    reason: str  # that an incident gives when it is unusual
    rank: int  # of a channel's unusual measures, the one of the lowest rank tells the story
    is_share: bool = False  # it is kept as an angle
    is_level: bool = False  # it is followed from step to step, so that a jump shows
    is_jumpy: bool = False  # its most extreme block is discounted
    needs_many_rows: bool = False


MEASURES: list[Measure] = []
ROW: dict[str, int] = {}  # each measure's, in a table of measures
LEVELS: list[int] = []  # the rows of the levels, which also have tables of their own

ByMeasure = Annotated[Packed, by_name("measures")]  # [measures, C]
ByLevel = Annotated[Packed, by_name("levels")]  # [levels, C]


def define(measure: Measure) -> int:
    """Add a measure, and return its row. Tables are stored by name, so the order of the rows is of no account."""
    ROW[measure.name] = len(MEASURES)
    MEASURES.append(measure)
    LEVELS.extend([ROW[measure.name]] * measure.is_level)
    return ROW[measure.name]


def names_of_rows() -> dict[str, list[str]]:
    return {"measures": list(ROW), "levels": [MEASURES[row].name for row in LEVELS]}


def by_rank(reasons: Iterable[str]) -> list[str]:
    """Return the measures' reasons by rank."""
    ranks = {measure.reason: measure.rank for measure in MEASURES}
    return sorted(reasons, key=ranks.__getitem__)


def rows_where(trait: str) -> Flags:
    return np.array([getattr(measure, trait) for measure in MEASURES])


class Measures:
    """One step's measures, each table [measures, C], with NaN for what cannot be measured. The checks fill them in."""

    @np.errstate(all="ignore")
    def __init__(self, profile: Profile, previous_mean: Floats | None = None) -> None:
        """`previous_mean` is that of the step before."""
        moments, quantiles = profile.moments, profile.quantiles
        self.profile, self.previous_mean = profile, previous_mean
        self.table = np.full((3, len(MEASURES), moments.channels), np.nan)
        self.value, self.error_down, self.error_up = self.table  # a percentile's standard error differs by direction
        self.notes: dict[str, Array] = {}  # what else a check has found out, by the name of a measure or its own

        count = np.where(moments.count >= _FEWEST_VALUES, moments.count, np.nan)
        self.mean = np.clip(moments.mean, -_LARGEST, _LARGEST) + 0 * count
        self.sigma = np.fmin(np.sqrt(moments.var), _LARGEST) + 0 * count
        values_a_row = np.clip(np.sqrt(count / profile.rows), 1, _MOST_VALUES_A_ROW)
        self.mean_error = self.sigma / np.sqrt(np.minimum(count, profile.rows * values_a_row))
        self.share_error = 0.5 / math.sqrt(max(profile.rows, 1))

        self.points = np.zeros((moments.channels, 1))
        self.rows_behind_points = np.zeros(moments.channels)  # independent ones; 0 for a channel without points
        if quantiles:
            self.points = np.ascontiguousarray(np.clip(quantiles.points, -_LARGEST, _LARGEST))
            self.rows_behind_points = np.where(profile.has_quantiles & (count > 0), 1 / quantiles.noise, 0)
        self.rows = float(self.rows_behind_points.max()) or float(profile.rows)

    def drop_what_is_too_thin(self) -> None:
        is_thin = self.profile.moments.count < _MANY_VALUES
        if is_thin.any():
            self.value[rows_where("needs_many_rows")[:, np.newaxis] & is_thin] = np.nan

    def put(self, row: int, value: Floats, error: float | Floats) -> None:
        self.value[row], self.table[1:, row] = value, error


def typical_width(table: Floats) -> Floats:
    """Return each channel's width, the unit of its levels. σ stands in for it where there have been no points."""
    width, sigma = table[ROW["width"]], table[ROW["sigma"]]
    return np.asarray(np.where(np.isnan(width), SIGMAS_A_WIDTH * sigma, width))


def angle(share: float | Floats) -> Floats:
    """Return the arcsine of a share's root. Its noise is the same for every share: 1 ÷ (2 √rows)."""
    return np.asarray(np.arcsin(np.sqrt(np.clip(share, 0, 1))))


def share_of(angles: float | Floats) -> Floats:
    """Undo `angle`."""
    return np.asarray(np.sin(np.clip(angles, 0, math.pi / 2)) ** 2)


def in_plain_units(table: Floats) -> Floats:
    """Return a table of measures with its shares from 0 to 1, in place of their angles."""
    plain, shares = table.copy(), rows_where("is_share")
    plain[shares] = share_of(table[shares])
    return plain


@per_channel
def at_rank(ordered: Floats, rank: float) -> float:
    return ordered[min(max(int(rank * len(ordered)), 0), len(ordered) - 1)]  # type: ignore[no-any-return]


@per_channel
def rank_moved(rank: float, errors: float, rows: float) -> float:
    """Return a rank, moved by so many of its standard errors in a sample of so many rows."""
    moved = math.asin(math.sqrt(rank)) + errors * (0.5 / math.sqrt(rows))
    return math.sin(min(max(moved, 0.0), math.pi / 2)) ** 2
