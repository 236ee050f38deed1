"""More of a channel's values are missing than usual."""

from collections.abc import Mapping

import numpy as np

from bn_core.arrays import Flags, Floats
from bn_core.profile.profile import Profile
from bn_engine.monitor.judging.check import Fault, Topic
from bn_engine.monitor.judging.limits import NEARLY_ALL, RARE_SHARE, TAKEN_OVER, Limits, Margins, RangeCheck
from bn_engine.monitor.judging.measures import Measure, Measures, angle, define, share_of
from bn_engine.monitor.judging.numbers import at_most, percent
from bn_engine.monitor.judging.own_faults import Bulk
from bn_engine.monitor.judging.subject import Subject
from bn_engine.monitor.judging.usual import Usual

MISSING_SHARE = define(Measure("missing_share", "missing", rank=10, is_share=True, is_jumpy=True))
GAPS = Topic("gaps", "ranges", disturbs=["values"])

_LEAST_ANGLE = 0.04  # the least rise that counts. With 1,000 rows, 2% shows where there were none
_RARE = 0.02  # a missing share up to this makes three missing values in a row a fault
_BASELINE_FACTOR = (
    5.0  # by Markov's inequality, a healthy feed has so many times the baseline's share a fifth of the time,
)
_BASELINE_SHARE = 0.02  # and this much is added for a baseline that has none,
_BASELINE_ERRORS = 3.0  # and so many standard errors


class Gaps(RangeCheck):
    name = "missing"
    rows = slice(MISSING_SHARE, MISSING_SHARE + 1)
    topics = (GAPS,)
    first_look = "Look for a join that failed or a field that was renamed around {time}."

    def measure(self, measures: Measures) -> None:
        missing = measures.profile.missing
        measures.put(MISSING_SHARE, angle(missing / (missing + measures.profile.moments.count)), measures.share_error)

    def set_limits(self, limits: Limits, margins: Margins) -> None:
        _, limits.ceiling[MISSING_SHARE] = margins.of_share(MISSING_SHARE, _LEAST_ANGLE)  # fewer gaps are no fault

    def set_limits_at_any_hour(self, limits: Limits, measures: Measures) -> None:
        share = share_of(limits.typical[MISSING_SHARE])
        most = angle(_BASELINE_FACTOR * share + _BASELINE_SHARE) + _BASELINE_ERRORS * measures.share_error
        limits.ceiling[MISSING_SHARE] = np.where(share < RARE_SHARE, np.minimum(most, NEARLY_ALL), np.nan)

    def own_faults(self, bulk: Bulk, found: Mapping[str, Flags]) -> dict[str, Flags]:
        return {"missing": bulk.odd_share(MISSING_SHARE)}

    def gross_rows(self, profile: Profile, usual: Usual) -> Floats:
        return np.asarray(
            profile.missing * (profile.moments.count == 0) * (share_of(usual.typical[MISSING_SHARE]) <= _RARE)
        )

    def decisive(self, excess: Floats, value: Floats) -> int | None:
        return MISSING_SHARE if excess[MISSING_SHARE] > 0 and value[MISSING_SHARE] >= angle(TAKEN_OVER) else None

    def sentence(self, subject: Subject, channel: str, fault: Fault) -> str:
        return f"{channel} is missing in {percent(fault.seen)} of the rows, up from {at_most(fault.high)}"


class ModelGaps(Gaps):
    def sentence(self, subject: Subject, channel: str, fault: Fault) -> str:
        layer, _, _ = subject.locate(fault.channel or 0)
        return f"{percent(fault.seen)} of the inputs to layer {layer} are missing or not finite"
