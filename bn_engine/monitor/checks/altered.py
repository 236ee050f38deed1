"""A model's own process reports that it serves with other statistics than its version's.

By accident, that is a fault of the whole model, and of no source. On purpose it is none, and the later layers' new
inputs are taken for usual.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bn_core.arrays import Flags
from bn_engine.monitor.judging.changes import Expectation
from bn_engine.monitor.judging.check import Check, Fault, Finding, Observation, Topic, TroubleFlags, Verdict
from bn_engine.monitor.judging.lineages import Lineages
from bn_engine.monitor.judging.subject import WHOLE, Subject
from bn_engine.monitor.parts import Altered

_SIZE = 100.0  # as that of a column that is all null
_SENTENCES = {
    "training": "layer {} runs in train mode, so it normalizes each batch by itself and changes its running statistics",
    "changed": "the running statistics of layer {} were changed within the serving process",
}


class _AlteredTopic(Topic):
    has_columns: ClassVar = False
    is_in_rows: ClassVar = False

    def may_hide(self, verdict: Verdict) -> bool:
        return not verdict.rows


@dataclass
class Alteration(Finding):
    check: ClassVar = "altered"

    subject: Subject
    start: int
    altered: Altered
    is_fault: bool

    def troubles(self) -> TroubleFlags:
        return TroubleFlags({self.check: np.ones(1, bool)} if self.is_fault else {})

    def explains(self) -> Flags | None:
        return self.subject.downstream_of(self.subject.depths == self.altered.depth)

    def faults(self, topic: str) -> Iterator[Fault]:
        if self.is_fault and topic == self.check:
            yield Fault(self.check, None, ["statistics"], self.altered.how, 1, 0, _SIZE, detail=self.altered.depth)


@dataclass
class AlteredStatistics(Check):
    name: ClassVar = "altered"
    reasons: ClassVar = ["statistics"]
    topics: ClassVar = [_AlteredTopic("altered", "altered")]
    remedy: ClassVar = (
        "In the serving process, call model.eval(), and then bn_client.torch.load to get the statistics back. "
        "If the change is meant, publish the model."
    )

    def judge(self, step: Observation) -> Iterator[Alteration]:
        if altered := Altered.merged([*step.arrived.values()]):
            yield Alteration(step.subject, step.start, altered, step.feed == WHOLE and altered.how != "renewed")

    def learn(self, step: Observation, verdict: Verdict, troubled: TroubleFlags) -> None:
        """The step of a renewal has old and new rows, so the next step shows what is usual from now on."""
        found = verdict.get(Alteration)
        later = found.explains() if found and found.altered.how == "renewed" else None
        if later is not None:
            for ranges in step.checks[Lineages.name].by_lineage.values():
                ranges.waiting.release()
                ranges.changes.expect(Expectation.of_levels(later, np.full((2, len(later)), np.nan)))

    @classmethod
    def sentence(cls, subject: Subject, fault: Fault) -> str:
        return _SENTENCES[fault.measure].format(subject.layers[int(fault.detail)][0])
