"""What is unusual about one step of one feed."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bn_engine.arrays import Flags, Floats
from bn_engine.monitor.alarm import measures as rows
from bn_engine.monitor.alarm.limits import Limits
from bn_engine.monitor.alarm.measures import Measures, angle
from bn_engine.monitor.alarm.subject import Subject
from bn_engine.monitor.alarm.volume import Shortfall
from bn_engine.monitor.score import spoilage
from bn_engine.monitor.sketch import Served, Sketch
from bn_engine.tuning import TUNING

REASONS = ("statistics", "missing", "stuck", "outside", "mean", "spread", "shape", "volume", "silent")

# Topics are [5, C]: the kinds of trouble that feeds can share, for each channel. A model has one column for all.
# STUCK is a part of VALUES. It lets one feed answer for a stuck value while all have a changed level.
GAPS, VALUES, STUCK, STATISTICS, VOLUME = range(5)


class Values(NamedTuple):
    """The measures of a step, or of several small ones that were joined, against their limits."""

    start: int
    sketch: Sketch
    measures: Measures
    limits: Limits | None  # None while nothing is known to judge them by
    excess: Floats  # [measures, watched channels], as `Limits.excess` has it

    @property
    def unusual(self) -> Flags:
        """For each watched channel, whether any of its measures is."""
        return np.asarray(self.excess.any(axis=0))


class Spoilt(NamedTuple):
    """Statistics that fit the traffic clearly worse than the trusted ones do."""

    by: Floats  # [C], in σ; 0 where they do not
    live: Floats  # the traffic's mean and σ, [2, C]
    served: Served


@dataclass
class Verdict:
    rows: int  # that came in this very step
    values: Values | None = None  # None if there are too few rows so far
    spoilt: Spoilt | None = None
    shortfall: Shortfall | None = None

    def topics(self, subject: Subject) -> Flags:
        """Return what is unusual, leaving out muted channels."""
        topics = no_topics(subject)
        topics[VOLUME] = self.shortfall is not None
        if self.values and self.values.excess.any():
            unusual = (self.values.excess != 0) & ~subject.muted
            topics[GAPS] = _by_column(unusual[rows.MISSING], subject)
            topics[VALUES] = _by_column(unusual[rows.MISSING + 1 :].any(axis=0), subject)
            one_value = (self.values.excess[[rows.REPEATS, rows.ZEROS]] > 0).any(axis=0)
            topics[STUCK] = _by_column(one_value & ~subject.muted, subject)
        if self.spoilt:
            topics[STATISTICS] = _by_column(self.spoilt.by > 0, subject)
        return topics


def no_topics(subject: Subject) -> Flags:
    return np.zeros((VOLUME + 1, 1 if subject.is_model else subject.widths[0]), bool)


def measures_in(topics: Flags, channels: int) -> Flags:
    """Return the measures that these topics are about, [measures, channels]."""
    flags = np.empty((len(rows.NAMES), channels), bool)
    flags[:] = topics[VALUES] | topics[STUCK]
    flags[rows.MISSING] = topics[GAPS]
    return flags


def judged(subject: Subject, start: int, sketch: Sketch, measures: Measures, limits: Limits | None) -> Values:
    """Hold a step's measures against their limits. In a network, only what many of a layer's channels show counts."""
    excess = limits.excess(measures) if limits else np.zeros_like(measures.value)
    if subject.is_model and excess.any():
        if 2 * np.count_nonzero(measures.value[rows.REPEATS] > 0) < len(subject.watched):
            excess[rows.REPEATS] = 0  # a dim input leaves some channels constant, though the inputs differ
        depths = subject.depths[subject.watched]
        shares = np.bincount(depths, excess[rows.MISSING + 1 :].any(axis=0)) / np.bincount(depths)
        excess[rows.MISSING + 1 :, shares[depths] < TUNING.margins.layer_share] = 0
    return Values(start, sketch, measures, limits, excess)


@np.errstate(all="ignore")
def spoilt_statistics(subject: Subject, sketch: Sketch, trusted: Floats) -> Spoilt | None:
    """Find the channels whose statistics have moved away from the trusted ones, and away from the traffic too."""
    served = sketch.served
    if served is None or np.array_equal(served.statistics, trusted):
        return None
    live = sketch.mean_and_sigma()
    worse = spoilage(live, served.statistics, trusted, sketch.rows)
    if not subject.is_model:
        worse[subject.muted] = 0
    return Spoilt(worse, live, served) if worse.any() else None


def reasons_of(values: Values) -> dict[str, Flags]:
    """Return the channels that have each reason. A reason that another one implies is left out."""
    over, unusual = values.excess > 0, values.excess != 0
    one_value = over[[rows.REPEATS, rows.ZEROS]]
    shares = values.measures.value[[rows.REPEATS, rows.ZEROS]]
    taken_over = (one_value & (shares >= angle(TUNING.any_hour.stuck_share))).any(axis=0)
    mean = unusual[[rows.MIDDLE, rows.MEAN]].any(axis=0)
    spread = unusual[rows.SPREADS].any(axis=0)
    reshaped = unusual[[rows.LOW, rows.HIGH, rows.DECIMALS]].any(axis=0) & ~mean & ~spread
    return {
        "missing": over[rows.MISSING],
        "stuck": one_value.any(axis=0),
        "outside": unusual[[rows.LOW_TAIL, rows.HIGH_TAIL]].any(axis=0),
        "mean": mean,
        "spread": spread & ~taken_over,
        "shape": (reshaped | unusual[[rows.REPEATS, rows.ZEROS]].any(axis=0)) & ~taken_over,
    }


def leading_measure(values: Values, channel: int) -> int:
    """Return the unusual measure that says most about what went wrong in a channel."""
    excess, value = values.excess[:, channel], values.measures.value[:, channel]
    for row in (rows.MISSING, rows.REPEATS, rows.ZEROS):
        if excess[row] > 0 and value[row] >= angle(TUNING.any_hour.stuck_share):
            return row
    if excess[rows.MIDDLE] and excess[rows.LOW] * excess[rows.HIGH] > 0:  # all the values have moved
        return rows.MIDDLE
    order = (rows.MISSING, rows.REPEATS, rows.ZEROS, rows.LOW_TAIL, rows.HIGH_TAIL, rows.MIDDLE, rows.MEAN)
    order += (rows.WIDTH, rows.SIGMA, rows.LOW, rows.HIGH, rows.DECIMALS)  # type: ignore[assignment]
    return next(row for row in order if excess[row])


def _by_column(flags: Flags, subject: Subject) -> Flags:
    return np.array([flags.any()]) if subject.is_model else flags
