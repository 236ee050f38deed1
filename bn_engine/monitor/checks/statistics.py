"""The statistics that serve a feed have moved away from the trusted ones, and away from its traffic too."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar

import numpy as np

from bn_core.arrays import Flags, Floats
from bn_core.profile.profile import Profile
from bn_engine.monitor.judging.check import (
    MOST_FAULTS,
    Check,
    Fault,
    Finding,
    Observation,
    Suspects,
    Topic,
    TroubleFlags,
    Verdict,
)
from bn_engine.monitor.judging.limits import VALUES
from bn_engine.monitor.judging.numbers import number
from bn_engine.monitor.judging.subject import FeedId, FeedKind, Subject
from bn_engine.monitor.parts import Altered, Served
from bn_engine.monitor.score import misfit, spoilage
from bn_engine.tuning import TUNING

SERVED_MEAN, SERVED_SIGMA = "served_mean", "served_sigma"  # its measures


class _StatisticsTopic(Topic):
    """Each tag has statistics of its own. So has each key, but it answers for them only while its table's are good."""

    is_in_rows: ClassVar = False

    def is_confined_to(self, suspects: Suspects) -> Flags:
        return np.zeros(1, bool)

    def own_rule(self, kind: FeedKind, troubled: Mapping[FeedId, TroubleFlags]) -> Flags:
        of_table = [own[self.name] for feed, own in troubled.items() if kind == "key" and feed.kind in ("whole", "tag")]
        return ~reduce(np.logical_or, of_table, np.zeros(1, bool))


@dataclass
class Misfit(Finding):
    check: ClassVar = "statistics"

    subject: Subject
    start: int
    by: Floats  # [C], how much worse the statistics fit than the trusted ones, in σ; 0 unless clearly
    live: Floats  # the traffic's mean and σ, [2, C]
    served: Served

    def troubles(self) -> TroubleFlags:
        return TroubleFlags.where({"statistics": self.subject.columns_of(self.by > 0)})

    def explains(self) -> Flags | None:
        return self.subject.downstream_of(self.by > 0)

    def faults(self, topic: str) -> Iterator[Fault]:
        """Each channel is described by its mean or its σ, whichever is farther off."""
        by = self.by * (topic == self.check)
        for c in np.argsort(-by, kind="stable")[: min(np.count_nonzero(by), MOST_FAULTS)].tolist():
            (live_mean, live_sigma), (mean, sigma) = self.live[:, c].tolist(), self.served.statistics[:, c].tolist()
            is_mean = abs(mean - live_mean) >= abs(sigma - live_sigma)
            measure, seen, live = (SERVED_MEAN, mean, live_mean) if is_mean else (SERVED_SIGMA, sigma, live_sigma)
            yield Fault(
                "statistics", c, ["statistics"], measure, seen, live, 1 + min(float(by[c]), 1e9), live, live, live_sigma
            )


@dataclass
class Statistics(Check):
    name: ClassVar = "statistics"
    reasons: ClassVar = ["statistics"]
    topics: ClassVar = [_StatisticsTopic("statistics", "ranges")]

    trusted: Served | None = None  # the statistics that fit, and the versions that last served well
    spoilt: Served | None = None  # the latest that did not
    former: Served | None = None  # a model's trusted ones before its last change. They may come back

    def judge(self, step: Observation) -> Iterator[Misfit]:
        if self.trusted is None and (served := Served.merged([*step.arrived.values()])):
            self.trusted = self._first_trusted(step) or served
        for found in filter(None, (self.misfit(step.subject, rows.start, rows.profile) for rows in step.due)):
            self.spoilt = found.served
            yield found

    @np.errstate(all="ignore")
    def misfit(self, subject: Subject, start: int, profile: Profile) -> Misfit | None:
        """Hold the statistics that served some rows against the trusted ones, and change nothing."""
        served, trusted = profile.get(Served), self.trusted
        if served is None or trusted is None or np.array_equal(served.statistics, trusted.statistics):
            return None
        live = _mean_and_sigma(profile)
        worse = spoilage(live, served.statistics, trusted.statistics, profile.rows) * ~subject.muted
        worse *= ~self._is_former(served)
        if altered := profile.get(Altered):  # some of these rows have reached the later layers through other statistics
            worse *= subject.depths <= altered.depth
        return Misfit(subject, start, worse, live, served) if (worse > 0).any() else None

    @np.errstate(all="ignore")
    def learn(self, step: Observation, verdict: Verdict, troubled: TroubleFlags) -> None:
        """Trust each channel's new statistics if they fit well, or better. So small changes cannot add up unseen."""
        # During a rollout the old version still serves, and must not be held to the new one's statistics.
        oldest = min((lineage for lineage, rows in step.arrived.items() if rows.get(Served)), default=None)
        for rows in (x for x in step.due if self.name not in troubled and oldest in (x.lineage, None)):
            served, trusted = None if rows.profile.get(Altered) else rows.profile.get(Served), self.trusted
            if served and trusted and not np.array_equal(served.statistics, trusted.statistics):
                live = _mean_and_sigma(rows.profile)
                before = np.nan_to_num(misfit(live, trusted.statistics), nan=np.inf)
                fits = misfit(live, served.statistics) <= np.maximum(before, TUNING.blame.good_misfit)
                fits = (fits & ~step.subject.channels_of(troubled[VALUES.name])) | self._is_former(served)
                if step.subject.has_sound_inputs and served.versions != trusted.versions:
                    self.former = trusted
                served = replace(served, statistics=np.where(fits, served.statistics, trusted.statistics))
            self.trusted, self.spoilt = served or trusted, None

    @classmethod
    def sentence(cls, subject: Subject, fault: Fault) -> str:
        wrong, gap = f"the statistics of {subject.title(fault.channel or 0)} are wrong", abs(fault.seen - fault.typical)
        if fault.measure == SERVED_SIGMA:
            side = "large" if fault.has_risen else "small"
            return f"{wrong}: their σ of {number(fault.seen)} is too {side} for the traffic's {number(fault.typical)}"
        side, served, live = "high" if fault.has_risen else "low", number(fault.seen, gap), number(fault.typical, gap)
        return f"{wrong}: their mean of {served} is too {side} for the traffic's {live}"

    def _is_former(self, served: Served) -> Flags:
        if self.former is None:
            return np.zeros(1, bool)
        return np.asarray(misfit(self.former.statistics, served.statistics) <= TUNING.blame.spoiling_misfit)

    def _first_trusted(self, step: Observation) -> Served | None:
        """A feed's first statistics are held against those that serve its kin, or else against its baseline's."""
        known = (checks[self.name].trusted for checks in step.kin if step.feed.kind != "key")
        trusted: Served | None = next(filter(None, known), None)
        baseline = None if trusted else step.subject.baseline(step.feed)
        return baseline.get(Served) if baseline else trusted


def _mean_and_sigma(profile: Profile) -> Floats:
    """Return [2, C], with NaN where there are no values. Points stand in where a few wild values swamp σ."""
    moments, quantiles = profile.moments, profile.quantiles
    mean, sigma = moments.mean, np.sqrt(moments.var)
    if quantiles and quantiles.size > 2:
        inner = quantiles.points[:, 1:-1]
        swamped = (quantiles.weight > 0) & ~(sigma <= np.ptp(inner, axis=1)) & (inner[:, 0] < inner[:, -1])
        if swamped.any():
            mean, sigma = np.where(swamped, [inner.mean(axis=1), inner.std(axis=1)], [mean, sigma])
    return np.where(moments.count > 0, [mean, sigma], np.nan)
