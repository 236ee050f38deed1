"""The ways in which a step can be unusual, one in each file. A new check is its file, and its place in a list here."""

from collections.abc import Iterable, Sequence

from bn_engine.monitor.checks.altered import AlteredStatistics
from bn_engine.monitor.checks.categories import CategoryCheck
from bn_engine.monitor.checks.decimals import Decimals
from bn_engine.monitor.checks.level import Level, ModelLevel
from bn_engine.monitor.checks.missing import Gaps, ModelGaps
from bn_engine.monitor.checks.moves import Moves
from bn_engine.monitor.checks.outside import Outside
from bn_engine.monitor.checks.relations import RelationCheck
from bn_engine.monitor.checks.repeated import RepeatedCheck
from bn_engine.monitor.checks.spread import Spread
from bn_engine.monitor.checks.statistics import Statistics
from bn_engine.monitor.checks.stuck import FrozenInputs, Stuck
from bn_engine.monitor.checks.surplus import Surplus
from bn_engine.monitor.checks.swaps import SwapCheck
from bn_engine.monitor.checks.volume import Volume
from bn_engine.monitor.judging.check import Check, Topic
from bn_engine.monitor.judging.limits import RangeCheck
from bn_engine.monitor.judging.lineages import Lineages
from bn_engine.monitor.judging.measures import MEASURES, by_rank

# A fault of an earlier one leads an incident's sentence, and a later one reviews what an earlier one has left.
CHECKS: list[type[Check]] = [
    AlteredStatistics,
    Statistics,
    Lineages,
    CategoryCheck,
    SwapCheck,
    RelationCheck,
    RepeatedCheck,
    Volume,
    Surplus,
    Moves,
]

# Those that `Lineages` runs. An earlier one can explain a later one's reasons.
LAYER_CHECKS: list[RangeCheck] = [Gaps(), Stuck(), Outside(), Spread(), Level(), Decimals()]
MODEL_CHECKS: list[RangeCheck] = [ModelGaps(), FrozenInputs(), Spread(), ModelLevel()]


def topics_of(range_checks: Sequence[RangeCheck]) -> dict[str, Topic]:
    return {
        topic.name: topic for own in (*(x.topics for x in range_checks), *(x.topics for x in CHECKS)) for topic in own
    }


def listed_reasons(reasons: Iterable[str] | None = None) -> list[str]:
    """Return these reasons, or all, once each and in the order in which an incident lists them."""
    of_values, wanted = by_rank({measure.reason for measure in MEASURES}), None if reasons is None else set(reasons)
    known = (reason for check in CHECKS for reason in (of_values if check is Lineages else check.reasons))
    return [reason for reason in dict.fromkeys(known) if wanted is None or reason in wanted]
