"""What a check is given, what it finds, and how its findings are shared out among feeds."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from pydantic import AfterValidator, GetPydanticSchema

from bn_core.arrays import Flags
from bn_core.profile.profile import Profile
from bn_engine.monitor.judging.subject import FeedId, FeedKind, Subject
from bn_engine.monitor.packing import Packed, PackedProfile
from bn_engine.monitor.parts import all_rows

MOST_FAULTS = 100  # that a finding describes, of one topic
SLIGHT_SIZE = 3.0  # a smaller fault can come from another mix of healthy rows
GROSS_SIZE = 10.0  # no other mix of healthy rows gives a fault of this size
WORSENING = 10.0  # a trouble that grows to so many times its first size is a new one

_Kind = TypeVar("_Kind", bound="Finding")


class TroubleFlags(dict[str, Flags]):
    """For each topic that has any, the columns that are in trouble. A topic of a whole feed has one flag."""

    @classmethod
    def where(cls, by_topic: Mapping[str, Flags]) -> "TroubleFlags":
        return cls({topic: flags for topic, flags in by_topic.items() if flags.any()})

    def __missing__(self, topic: str) -> Flags:
        return np.zeros(1, bool)

    def __and__(self, other: "TroubleFlags") -> "TroubleFlags":
        return self.where({topic: flags & other[topic] for topic, flags in self.items()})

    def __add__(self, other: "TroubleFlags") -> "TroubleFlags":
        return TroubleFlags({topic: self[topic] | other[topic] for topic in {*self, *other}})

    def __sub__(self, other: "TroubleFlags") -> "TroubleFlags":
        return self.where({topic: flags & ~other[topic] for topic, flags in self.items()})


PackedFlags = Annotated[
    TroubleFlags, GetPydanticSchema(lambda _, schema_of: schema_of(dict[str, Packed])), AfterValidator(TroubleFlags)
]


@dataclass
class Fault:
    """What one channel or a whole feed shows in one step, by its leading measure. Shares are from 0 to 1."""

    check: str
    channel: int | None
    reasons: list[str]
    measure: str
    seen: float
    typical: float
    size: float  # how far beyond the usual, from 1 on. It does not depend on the step's number of rows
    low: float = math.nan  # the measure's usual range
    high: float = math.nan
    sigma: float = math.nan  # of the channel's values, usually
    detail: float = math.nan  # one more number that the check's sentence needs,
    names: list[list[str]] = field(default_factory=list)  # or some lists of names
    about: list[list[str]] = field(default_factory=list)  # a category's values, which may differ from step to step
    is_certain: bool = True  # False if chance could give it to one of many feeds

    @property
    def members(self) -> list[str]:
        """What it is about: its last list of names, or else its channel."""
        return self.names[-1] if self.names else [str(self.channel)]

    @property
    def has_risen(self) -> bool:
        return self.seen > self.typical


@dataclass
class Joined:
    """Some of a feed's rows under one lineage. Small steps are joined until they have enough."""

    start: int
    profile: PackedProfile
    lineage: int = 0


@dataclass
class Observation:
    """One step of one feed, as its checks see it."""

    subject: Subject
    feed: FeedId
    start: int
    arrived: Mapping[int, Profile]  # in this very step, by lineage
    uptime: float  # the share of the step in which rows could arrive. 0 if their number means nothing
    first_step: int | None  # since the feed began, or came back after it was retired
    checks: Mapping[str, Any]  # the feed's own
    kin: Sequence[Mapping[str, Any]]  # those of the whole feed, and then those of each tag
    peers: int = 1  # the feeds of its kind
    around: TroubleFlags = field(default_factory=TroubleFlags)  # in the incidents of feeds that may share its rows
    waiting: Container[FeedId] = ()  # the feeds whose values were not judged in this step
    due: list[Joined] = field(default_factory=list)  # the rows that are judged now

    @property
    def end(self) -> int:
        return self.start + self.subject.settings.step

    @property
    def whole(self) -> Mapping[str, Any]:
        """The checks of the whole feed."""
        return self.kin[0]

    @cached_property
    def rows(self) -> int:
        return sum(map(all_rows, self.arrived.values()))


@dataclass
class Acceptance:
    """Troubles that someone has called normal. Feeds that showed them without answering for them hear of it too."""

    kinds: list[str]  # of those feeds
    troubles: PackedFlags
    since: int  # when the troubles began
    lineages: list[int] = field(default_factory=lambda: [0])  # that were serving
    rows_left: float = 1  # the share of the usual rows that still comes

    @property
    def is_of_whole(self) -> bool:
        return "whole" not in self.kinds


class Finding(ABC):
    """What one check has made of one step. It may be that nothing is unusual."""

    check: ClassVar[str]
    start: int  # of the first step that it covers
    lineage = 0
    is_judged = True  # False if nothing was known to judge the step by
    unknown: Flags | None = None  # the columns that it knew nothing of, if it knew of others

    @abstractmethod
    def troubles(self) -> TroubleFlags:
        """Return what is unusual, leaving out muted channels."""

    @abstractmethod
    def faults(self, topic: str) -> Iterator[Fault]:
        """Describe the troubles of one topic, the worst first."""

    def explains(self) -> Flags | None:
        """Return the watched channels whose unusual values this finding accounts for, in every feed."""
        return None

    def excuse(self, channels: Flags | None = None) -> None:  # noqa: B027
        """Drop the unusual values of these watched channels, or else those that are only slight."""

    def hides(self, fault: Fault) -> bool:
        """Say whether an earlier fault could go on without showing in this step."""
        return False

    def rules_out(self, fault: Fault) -> bool:
        """Say whether this step was judged for another feed's fault, and is free of it."""
        return False


@dataclass
class Verdict:
    """The findings on one step of one feed."""

    rows: int  # that came in this very step
    findings: list[Finding] = field(default_factory=list)

    def troubles(self) -> TroubleFlags:
        return sum((own for finding in self.findings if (own := finding.troubles())), TroubleFlags())

    def has_judged(self, check: str) -> bool:
        return any(finding.check == check and finding.is_judged for finding in self.findings)

    def judged_columns(self, check: str) -> Flags | bool:
        own = [finding for finding in self.findings if finding.check == check and finding.is_judged]
        return bool(own) and (own[0].unknown is None or ~own[0].unknown)

    def get(self, kind: type[_Kind]) -> _Kind | None:
        """Return the finding of this kind. Of several lineages' findings, an unusual one goes first."""
        own = [finding for finding in self.findings if isinstance(finding, kind)]
        return max(own, key=lambda finding: bool(finding.troubles())) if len(own) > 1 else next(iter(own), None)


class Check(ABC):
    """One way in which a step can be unusual. An instance is a dataclass of what one feed has learnt for it.

    It is stored under its name, so a new check starts to learn in an old store.
    """

    name: ClassVar[str]
    topics: ClassVar[Sequence["Topic"]] = ()
    reasons: ClassVar[Sequence[str]] = ()
    first_look: ClassVar[str] = ""  # the advice, with `{time}`

    def take(self, step: Observation) -> None:  # noqa: B027
        """Take a step's rows in, before any check judges it."""

    def judge(self, step: Observation) -> Iterable[Finding]:
        """Return the findings on one feed's step."""
        return ()

    def review(self, steps: Mapping[FeedId, Observation], verdicts: Mapping[FeedId, Verdict]) -> None:  # noqa: B027
        """Change the verdicts in view of each other. Only the whole feed's check is asked."""

    def learn(self, step: Observation, verdict: Verdict, troubled: TroubleFlags) -> None:  # noqa: B027
        """Learn from a step, except where it is `troubled`: what is unusual now, or has not yet been usual for long."""

    @classmethod
    @abstractmethod
    def sentence(cls, subject: Subject, fault: Fault) -> str:
        """Return the clause that tells of one of this check's faults."""

    def accept(self, subject: Subject, acceptance: Acceptance) -> None:  # noqa: B027
        """Take what the feed has lately shown in these troubles for usual."""


class Suspects(NamedTuple):
    """The few sources, tags or keys that show a topic's trouble."""

    columns: Flags  # in which they are few
    verdicts: Sequence[Verdict]
    whole: Verdict
    is_doubtful: Flags  # the columns in which the whole feed is unusual too, and no usual peers speak for the rest
    rest: Callable[[], TroubleFlags]  # the whole feed's troubles without the suspects' rows


@dataclass(frozen=True)
class Topic:
    """A kind of trouble that feeds can share, and the rule by which one of them answers for it.

    By default the trouble is in the rows. It then belongs to a few subfeeds if the whole feed is usual without them.
    """

    name: str
    check: str
    disturbs: Sequence[str] = ()  # in a few subfeeds, it changes the mix of rows that these topics see elsewhere
    within: str | None = None  # it is a form of this topic's trouble, and matters only for who answers

    has_columns: ClassVar[bool] = True
    is_in_rows: ClassVar[bool] = (
        True  # so some rows can be judged for it, and most subfeeds can show what the whole hides
    )

    def width(self, subject: Subject) -> int:
        return subject.columns if self.has_columns else 1

    def column_of(self, subject: Subject, fault: Fault, columns: Flags) -> int:
        """Return which of these troubled columns a fault belongs to."""
        return 0 if fault.channel is None else subject.column_of(fault.channel, columns)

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

    def own_rule(self, kind: FeedKind, troubled: Mapping[FeedId, TroubleFlags]) -> Flags | None:
        """Return the columns that feeds of this kind answer for themselves, or None for the common rule."""
        return None
