"""One value has taken an unusual share of a channel, or a model gets the same inputs again and again."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from bn_core.arrays import Flags, Floats
from bn_engine.jit import per_value
from bn_engine.monitor.checks.spread import SIGMA
from bn_engine.monitor.judging.check import Fault, Topic
from bn_engine.monitor.judging.limits import RARE_SHARE, TAKEN_OVER, VALUES, Limits, Margins, RangeCheck
from bn_engine.monitor.judging.measures import MEASURES, Measure, Measures, angle, define, share_of
from bn_engine.monitor.judging.numbers import at_most, number, percent
from bn_engine.monitor.judging.own_faults import FEWEST_RECURRENCES, Bulk
from bn_engine.monitor.judging.subject import Subject
from bn_engine.monitor.parts import BatchMeans, Blank

# The share of the commonest value but 0. Without points, whether the batches are all the same.
REPEATS = define(Measure("commonest_share", "stuck", rank=20, is_share=True, is_jumpy=True, needs_many_rows=True))
ZEROS = define(Measure("zero_share", "stuck", rank=21, is_share=True, is_jumpy=True, needs_many_rows=True))
STUCK = Topic("stuck", "ranges", within="values")  # so one feed can answer for it while all have a changed level

REPEATED_INPUTS = Topic("repeats", "ranges")  # a model's

_LEAST_ANGLE = 0.08  # the least change that counts. Ties and rounding move these shares more than the missing one
_IDENTICAL_SIGMAS = 1e-5  # batches whose means differ by less hold the same inputs. It allows for float32's rounding
_FLOAT64_ROUNDING = 1e-14


class Stuck(RangeCheck):
    name = "stuck"
    rows = slice(REPEATS, ZEROS + 1)
    topics: ClassVar[Sequence[Topic]] = (VALUES, STUCK)
    first_look = "Look for a default that leaks, a frozen source or a changed unit around {time}."

    def measure(self, measures: Measures) -> None:
        is_constant = measures.sigma <= _FLOAT64_ROUNDING * np.abs(measures.mean)
        measures.put(
            REPEATS, angle((is_constant | _batches_repeat(measures)) + 0 * measures.mean), measures.share_error
        )
        commonest = measures.notes[MEASURES[REPEATS].name] = np.full(len(measures.mean), np.nan)
        _count_repeats(
            measures.points,
            measures.rows_behind_points,
            measures.profile.moments.count,
            measures.table[:, self.rows],
            commonest,
        )

    def set_limits(self, limits: Limits, margins: Margins) -> None:
        _, limits.ceiling[REPEATS] = margins.of_share(REPEATS, _LEAST_ANGLE)  # fewer ties are no fault
        limits.floor[ZEROS], limits.ceiling[ZEROS] = margins.of_share(ZEROS, _LEAST_ANGLE)

    def set_limits_at_any_hour(self, limits: Limits, measures: Measures) -> None:
        limits.ceiling[self.rows] = np.where(
            share_of(limits.typical[self.rows]) < RARE_SHARE, angle(TAKEN_OVER), np.nan
        )

    def own_faults(self, bulk: Bulk, found: Mapping[str, Flags]) -> dict[str, Flags]:
        """A flag such as `holiday` is constant in every step. Its rare value is no fault."""
        stuck = bulk.odd_share(REPEATS) | bulk.odd_share(ZEROS)
        spells = np.count_nonzero(stuck[1:] & ~stuck[:-1], axis=0)
        return {"stuck": stuck & ~((bulk.ceiling[SIGMA] == 0) & (spells >= FEWEST_RECURRENCES))}

    def troubles(self, excess: Floats) -> dict[str, Flags]:
        return super().troubles(excess) | {STUCK.name: np.asarray((excess[self.rows] > 0).any(axis=0))}

    def reasons(self, excess: Floats, measures: Measures) -> Iterator[tuple[str, Flags]]:
        yield "stuck", np.asarray((excess[self.rows] > 0).any(axis=0))
        yield "shape", np.asarray(excess[self.rows].any(axis=0) & ~self.implies(excess, measures)["shape"])

    def implies(self, excess: Floats, measures: Measures) -> dict[str, Flags]:
        return dict.fromkeys(["spread", "shape"], np.asarray(self._has_taken_over(excess, measures.value).any(axis=0)))

    def decisive(self, excess: Floats, value: Floats) -> int | None:
        return next((REPEATS + place for place in np.flatnonzero(self._has_taken_over(excess, value)).tolist()), None)

    def sentence(self, subject: Subject, channel: str, fault: Fault) -> str:
        verb = "is stuck at" if fault.seen >= TAKEN_OVER and fault.has_risen else "is"
        if fault.measure == MEASURES[ZEROS].name:
            least = f"a usual {percent(fault.low)} at least"
            before = f"up from {at_most(fault.high)}" if fault.has_risen else f"down from {least}"
            return f"{channel} {verb} 0 in {percent(fault.seen)} of the rows, {before}"
        value = "one value" if math.isnan(fault.detail) else number(fault.detail, digits=6)
        usual = f"has over {percent(fault.high)}" if fault.high else "repeats"
        return f"{channel} {verb} {value} in {percent(fault.seen)} of the rows, where usually no nonzero value {usual}"

    def _has_taken_over(self, excess: Floats, value: Floats) -> Flags:
        return np.asarray((excess[self.rows] > 0) & (value[self.rows] >= angle(TAKEN_OVER)))


class FrozenInputs(Stuck):
    topics = (REPEATED_INPUTS,)

    def measure(self, measures: Measures) -> None:
        super().measure(measures)
        if (blank := measures.profile.get(Blank)) and blank.rows >= TAKEN_OVER * measures.profile.rows:
            measures.put(REPEATS, angle(1 + 0 * measures.mean), measures.share_error)

    def troubles(self, excess: Floats) -> dict[str, Flags]:
        return RangeCheck.troubles(self, excess)

    def sift(self, excess: Floats, measures: Measures) -> None:
        """A dim input leaves some channels constant, though the inputs differ."""
        if 2 * np.count_nonzero(measures.value[REPEATS] > 0) < excess.shape[1]:
            excess[REPEATS] = 0

    def sentence(self, subject: Subject, channel: str, fault: Fault) -> str:
        return "the inputs are all the same, or blank"


def _batches_repeat(measures: Measures) -> bool:
    """Say whether the step's batches all have the same means, in most channels. In one channel, they can by chance."""
    moments, means = measures.profile.moments, measures.profile.get(BatchMeans)
    if means and means.batches > 1:
        variety = np.sqrt(means.squares / moments.count)
    elif measures.previous_mean is not None:
        variety = np.abs(moments.mean - measures.previous_mean)
    else:
        return False
    return bool(
        2 * np.count_nonzero(variety < _IDENTICAL_SIGMAS * measures.sigma) > np.count_nonzero(measures.sigma > 0)
    )


@per_value
def _count_repeats(points: Floats, rows: Floats, values: Floats, table: Floats, commonest: Floats) -> None:
    """Fill in both shares of each channel that has points, and its commonest value but 0 if any value repeats."""
    for c in np.flatnonzero(rows):
        own, most, zeros, run = points[c], 0, 0, 0
        once = math.ceil(len(own) / values[c])  # with fewer values than points, each value has several points
        for i in range(len(own)):
            run = run + 1 if i and own[i] == own[i - 1] else 1
            if own[i] == 0:
                zeros += 1
            elif run > max(most, once):
                commonest[c], most = own[i], run
        table[0, 0, c], table[0, 1, c] = math.asin(math.sqrt(most / len(own))), math.asin(math.sqrt(zeros / len(own)))
        table[1:, :, c] = 0.5 / math.sqrt(rows[c])
