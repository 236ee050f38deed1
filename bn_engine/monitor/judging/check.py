"""What a check is given, what it finds, and how its findings are shared out among feeds."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
from pydantic import AfterValidator, GetPydanticSchema

from bn_core.arrays import Flags
from bn_core.profile.profile import Profile
from bn_engine.layers.alarm_settings import AlarmSettings
from bn_engine.monitor.judging.subject import FeedId, FeedKind, Subject
from bn_engine.monitor.packing import Packed, PackedProfile
from bn_engine.monitor.parts import all_rows

_STEPS_SEEN = 15  # whose median is a fault's size, so that a step that is partly healthy does not dilute it


class Troubles(dict[str, Flags]):
    """For each topic that has any, the columns that are in trouble. A topic of a whole feed has one flag."""

    @classmethod
    def where(cls, by_topic: Mapping[str, Flags]) -> "Troubles":
        return cls({topic: flags for topic, flags in by_topic.items() if flags.any()})

    def __missing__(self, topic: str) -> Flags:
        return np.zeros(1, bool)

    def __and__(self, other: "Troubles") -> "Troubles":
        return self.where({topic: flags & other[topic] for topic, flags in self.items()})

    def __add__(self, other: "Troubles") -> "Troubles":
        return Troubles({topic: self[topic] | other[topic] for topic in {*self, *other}})

    def __sub__(self, other: "Troubles") -> "Troubles":
        return self.where({topic: flags & ~other[topic] for topic, flags in self.items()})


PackedTroubles = Annotated[
    Troubles, GetPydanticSchema(lambda _, schema_of: schema_of(dict[str, Packed])), AfterValidator(Troubles)
]


@dataclass
class Fault:
    """What one channel or a whole feed shows, by its leading measure. Shares are from 0 to 1."""

    check: str
    channel: int | None
    reasons: list[str]
    measure: str
    steps: list[float]  # the measure in the latest unusual steps
    typical: float
    low: float = math.nan  # its usual range
    high: float = math.nan
    sigma: float = math.nan  # of the channel's values, usually
    detail: float = math.nan  # one more number that the check's sentence needs
    strength: float = 0.0  # how far beyond its limit the channel was, in the step that first showed this measure
    odd_steps: int = 0  # in a row, that another measure led

    @property
    def seen(self) -> float:
        return statistics.median_high(self.steps) if self.has_risen else statistics.median_low(self.steps)

    @property
    def has_risen(self) -> bool:
        return self.steps[-1] > self.typical

    def with_reasons(self, reasons: Iterable[str]) -> "Fault":
        return replace(self, reasons=list(dict.fromkeys([*self.reasons, *reasons])))

    def continued(self, later: "Fault") -> "Fault":
        """Return the channel's fault after one more step.

        A fault keeps its description through one odd step, since its last step is often half mended.
        Its first step is often half broken, so a description of one step yields to a stronger one.
        """
        fault = self.with_reasons(later.reasons)
        if (self.measure, self.has_risen) == (later.measure, later.has_risen):
            return replace(fault, steps=[*self.steps, *later.steps][-_STEPS_SEEN:], odd_steps=0)
        is_established = len(self.steps) > 1 or self.strength > later.strength
        return (
            replace(fault, odd_steps=1)
            if is_established and not self.odd_steps
            else replace(later, reasons=fault.reasons)
        )


@dataclass
class Joined:
    """A feed's rows since they were last judged. Small steps are joined until they have enough."""

    start: int
    profile: PackedProfile
    complete: bool


@dataclass
class Observation:
    """One step of one feed, as its checks see it."""

    subject: Subject
    feed: FeedId
    start: int
    arrived: Profile | None  # in this very step
    complete: bool  # the service and its store were there throughout
    is_counted: bool  # so its number of rows means something
    due: Joined | None  # the rows to judge, if there are enough
    kin: Sequence[Mapping[str, Any]]  # the checks of the whole feed, and then those of each tag

    @property
    def rows(self) -> int:
        return all_rows(self.arrived) if self.arrived else 0


class Finding(ABC):
    """What one check has made of one step. It may be that nothing is unusual."""

    start: int  # of the first step that it covers
    is_judged = True  # False if nothing was known to judge the step by

    @abstractmethod
    def troubles(self) -> Troubles:
        """Return what is unusual, leaving out muted columns."""

    @abstractmethod
    def faults(self, troubles: Troubles) -> Iterator[Fault]:
        """Describe those of these troubles that this finding shows, the worst first."""

    def explains(self) -> Flags | None:
        """Return the watched channels whose unusual values this finding accounts for, in every feed."""
        return None

    def excuse(self, channels: Flags) -> None:  # noqa: B027
        """Drop the unusual values of these watched channels."""

    def lingers(self, fault: Fault) -> bool:
        """Say whether an earlier fault seems to go on, in a step that could not be judged."""
        return False


@dataclass
class Verdict:
    """The findings on one step of one feed, by check."""

    rows: int  # that came in this very step
    findings: dict[str, Any] = field(default_factory=dict)

    def troubles(self) -> Troubles:
        return Troubles(chain.from_iterable(finding.troubles().items() for finding in self.findings.values()))

    def has_judged(self, check: str) -> bool:
        return check in self.findings and self.findings[check].is_judged


class Check(ABC):
    """One way in which a step can be unusual. An instance is a dataclass of what one feed has learnt for it.

    It is stored under its name, so a new check starts to learn in an old store.
    """

    name: ClassVar[str]
    topics: ClassVar[Sequence["Topic"]] = ()
    reasons: ClassVar[Sequence[str]] = ()
    first_look: ClassVar[str] = ""  # the advice, with `{time}`

    @abstractmethod
    def judge(self, step: Observation) -> Finding | None:
        """Return the finding on a step, or None if the step has nothing for this check."""

    @abstractmethod
    def learn(self, step: Observation, finding: Any, is_usual: bool) -> None:
        """Conclude a step. It `is_usual` if no check has found anything, and no incident is open."""

    @classmethod
    @abstractmethod
    def sentence(cls, subject: Subject, fault: Fault) -> str:
        """Return the clause that tells of one of this check's faults."""

    def accept(self, subject: Subject, troubles: Troubles) -> None:  # noqa: B027
        """Take what the feed has lately shown in these troubles for usual."""

    def has_seen_enough(self, settings: AlarmSettings) -> bool:
        return True

    def finish_learning(self, subject: Subject) -> None:  # noqa: B027
        """Start to judge. It is called after each step once all the feed's checks have seen enough."""


class Suspects(NamedTuple):
    """The few sources, tags or keys that show a topic's trouble."""

    columns: Flags  # in which they are few
    verdicts: Sequence[Verdict]
    whole: Verdict
    is_doubtful: Flags  # the columns in which the whole feed is unusual too, and no usual peers speak for the rest
    rest: Callable[[], Troubles]  # the whole feed's troubles without the suspects' rows


@dataclass(frozen=True)
class Topic:
    """A kind of trouble that feeds can share, and the rule by which one of them answers for it.

    By default the trouble is in the rows. It then belongs to a few subfeeds if the whole feed is usual without them.
    """

    name: str
    check: str
    reasons: Sequence[str] = ()  # that are over once this topic is
    explains: Sequence[str] = ()  # in a few subfeeds, it changes the mix of rows that these topics see elsewhere
    within: str | None = None  # it opens an incident only where this topic has one, or opens one

    has_columns: ClassVar[bool] = True
    is_in_rows: ClassVar[bool] = True  # so it can flicker, and rows can be judged for it at any time

    def may_hide(self, verdict: Verdict) -> bool:
        """Say whether a step could not have shown this trouble."""
        return not verdict.has_judged(self.check)

    def is_confined_to(self, suspects: Suspects) -> Flags:
        """Return the columns in which the trouble is the suspects' alone."""
        if not suspects.is_doubtful.any():
            return suspects.columns
        return suspects.columns & ~(suspects.is_doubtful & suspects.rest()[self.name])

    def is_all_of_it(self, suspects: Suspects) -> bool:
        """Say whether the suspects' trouble is large enough to be the whole feed's too."""
        return True

    def own_rule(self, kind: FeedKind, troubled: Mapping[FeedId, Troubles]) -> Flags | None:
        """Return the columns that feeds of this kind answer for themselves, or None for the common rule."""
        return None
