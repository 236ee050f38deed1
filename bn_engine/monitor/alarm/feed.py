"""One feed through its steps: it joins small ones, judges them, learns from the usual ones, and keeps its incident."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bn_engine.arrays import Flags
from bn_engine.monitor.alarm.blocks import Block, Memory, extended
from bn_engine.monitor.alarm.incident import Incident
from bn_engine.monitor.alarm.knowledge import Knowledge
from bn_engine.monitor.alarm.limits import Limits, from_baseline, from_usual
from bn_engine.monitor.alarm.measures import Measures, measure
from bn_engine.monitor.alarm.subject import FeedId, Subject
from bn_engine.monitor.alarm.trail import LONGEST, Footprint, Trail
from bn_engine.monitor.alarm.verdict import VOLUME, Values, Verdict, judged, measures_in, spoilt_statistics
from bn_engine.monitor.alarm.volume import Rhythm, Shortfall
from bn_engine.monitor.packing import Packed
from bn_engine.monitor.score import misfit
from bn_engine.monitor.sketch import Served, Sketch
from bn_engine.tuning import TUNING


class Moment(NamedTuple):
    """The step that is being judged."""

    start: int
    complete: bool  # the service and its store were there throughout


@dataclass
class Joined:
    """Rows that wait for more."""

    start: int
    sketch: Sketch
    complete: bool


@dataclass
class FeedState:
    knowledge: Knowledge = field(default_factory=Knowledge)
    rhythm: Rhythm = field(default_factory=Rhythm)
    knows_volume: bool = False
    first_step: int | None = None  # with live rows; it is partial, so its volume means nothing
    last_step: int | None = None
    from_file: bool = False
    retired: bool = False  # its silence was accepted
    waiting: Joined | None = None
    last_mean: Packed | None = None
    trusted: Served | None = None  # the statistics that fit, and the versions that last served well
    shown: Block | None = None  # the unusual steps since the last one that was learnt,
    lacking: Shortfall | None = None  # and their shortfall
    half_accepted: Packed | None = None  # the measures that were accepted after one step, which may be half broken
    incident: Incident | None = None
    last_incident: float = -math.inf  # its start. A later one starts later, so that ids never repeat
    footprints: int = 0  # that it has left in its trail
    counts: Packed | None = None  # the rows of its latest steps, as `Evidence` has them


class Feed:
    """For each step, call `judge`, and then `conclude` with the topics that are this feed's to answer for."""

    def __init__(
        self, identity: FeedId, state: FeedState | None = None, memory: Memory | None = None, trail: Trail | None = None
    ) -> None:
        self.id = identity
        self.state = state or FeedState()
        self.memory = memory or Memory()
        self.trail = trail or Trail()

    @property
    def is_learning(self) -> bool:
        return self.state.knowledge.usual is None

    @property
    def is_dormant(self) -> bool:
        """Whether a step without rows means nothing to it."""
        return self.state.retired or self.state.first_step is None

    def judge(self, subject: Subject, moment: Moment, sketch: Sketch | None, whole: "Feed") -> Verdict:
        state = self.state
        verdict = Verdict(sketch.rows + sketch.unmeasured if sketch else 0)
        if sketch:
            self._take(moment, sketch)
        if state.knows_volume and self._counts_rows(moment):
            verdict.shortfall = state.rhythm.judge(moment.start, subject.settings, verdict.rows)
        if state.waiting and state.waiting.sketch.rows >= TUNING.measuring.fewest_rows:
            self.judge_waiting(subject, moment, verdict, whole)
        if verdict.values and state.half_accepted is not None:
            self._finish_accepting(subject, moment, verdict.values, state.half_accepted)
        return verdict

    def judge_waiting(self, subject: Subject, moment: Moment, verdict: Verdict, whole: "Feed") -> None:
        """Add the verdict on the rows that have come since the last one, however few."""
        state = self.state
        if state.waiting:
            sketch = state.waiting.sketch
            verdict.values = self.judge_values(subject, state.waiting.start, moment.start, sketch, whole)
            if state.trusted and self.id.kind != "source":
                verdict.spoilt = spoilt_statistics(subject, sketch, state.trusted.statistics)

    def judge_values(self, subject: Subject, start: int, now: int | None, sketch: Sketch, whole: "Feed") -> Values:
        """Hold some rows against this feed's limits, and change nothing. With no `now`, they may be from any time."""
        measures = measure(subject.watched_part(sketch), None if now is None else self.state.last_mean)
        limits = self._limits(subject, measures, now, whole)
        accepted = self.state.knowledge.accepted
        return judged(subject, start, sketch, measures, limits.including(accepted) if limits and accepted else limits)

    def leave_trail(self, subject: Subject, moment: Moment, verdict: Verdict, topics: Flags) -> None:
        """Keep a step's number of rows and, if nothing in it is unusual, its footprint."""
        state, step = self.state, subject.settings.step
        is_counted = state.knows_volume and self._counts_rows(moment)
        usual_rows = state.rhythm.usual_rows(moment.start, step) if is_counted else np.nan
        count = [moment.start, verdict.rows, usual_rows, verdict.shortfall is not None]
        state.counts = np.vstack([count] if state.counts is None else [state.counts[-LONGEST:], count])
        if verdict.values and not topics.any():
            self.trail.added.append(Footprint.of(state.footprints, subject, verdict.values, moment.start + step))
            state.footprints += 1

    def conclude(self, subject: Subject, moment: Moment, verdict: Verdict, topics: Flags) -> None:
        """Learn from the step, if nothing in it is unusual and no incident is open.

        `topics` holds all that is unusual in the step, even what another feed answers for.
        """
        state, step = self.state, subject.settings.step
        is_usual = not topics.any() and state.incident is None
        if verdict.shortfall:
            state.lacking = verdict.shortfall
        elif is_usual or (verdict.rows and moment.complete):
            state.lacking = None
        if self._counts_rows(moment):
            state.rhythm.count_silence(step, verdict.rows, learn=is_usual)
            if is_usual:
                state.rhythm.learn(moment.start, step, verdict.rows)
            else:
                state.rhythm.doubtful.clear()
        else:
            state.rhythm.break_off()
        if verdict.values:
            self._conclude_values(subject, moment, verdict.values, is_usual)
        if verdict.values and verdict.values.sketch.served and is_usual:
            self._trust(verdict.values.sketch, verdict.values.sketch.served)
        has_seen_enough = state.rhythm.observed + step >= subject.settings.learning
        if has_seen_enough and state.knowledge.steps >= TUNING.learning.fewest_live_steps:
            state.knows_volume = True
            if self.is_learning:
                state.knowledge.finish_learning(self.memory)

    def accept(self, subject: Subject, topics: Flags) -> None:
        """Take what the feed has lately shown in these topics for usual."""
        state = self.state
        accepted = measures_in(topics, len(subject.watched))
        if state.shown and accepted.any():
            state.knowledge.accept(self.memory, state.shown, accepted)
            state.half_accepted = accepted if state.shown.steps == 1 else None
            state.shown = None
        if state.lacking and topics[VOLUME].any():
            if state.lacking.silent:
                state.retired = True
                state.rhythm.break_off()
            else:
                state.rhythm.scale(state.lacking.seen / state.lacking.usual)
            state.lacking = None

    def unlearn(self) -> None:
        """Forget all that is known of the values, and keep what is known of the volume."""
        state = self.state
        state.knowledge, self.memory.blocks = Knowledge(), []
        state.shown = state.half_accepted = None
        state.from_file = False

    def _finish_accepting(self, subject: Subject, moment: Moment, values: Values, accepted: Flags) -> None:
        """The step after a fault's first is the one that shows its whole size."""
        knowledge, shown = self.state.knowledge, accepted & values.unusual
        if shown.any():
            block = knowledge.block_of(values.measures, values.start, moment.start, subject.settings.step)
            knowledge.accept(self.memory, block, shown)
            values.excess[shown] = 0
        self.state.half_accepted = None

    def _take(self, moment: Moment, sketch: Sketch) -> None:
        state = self.state
        if self.is_dormant:
            state.first_step, state.retired = moment.start, False
        state.last_step = moment.start
        if state.waiting is None:
            state.waiting = Joined(moment.start, sketch, moment.complete)
        else:
            together = Sketch.merged([state.waiting.sketch, sketch])
            state.waiting = Joined(state.waiting.start, together, state.waiting.complete and moment.complete)

    def _counts_rows(self, moment: Moment) -> bool:
        return moment.complete and not self.is_dormant and moment.start != self.state.first_step

    def _limits(self, subject: Subject, measures: Measures, now: int | None, whole: "Feed") -> Limits | None:
        knowledge = (whole if self.is_learning and self.id.kind == "tag" else self).state.knowledge
        if knowledge.usual:
            recent = None if now is None else knowledge.recent(now, subject.settings.step)
            return from_usual(knowledge.usual, measures, recent, subject.is_model)
        baseline = subject.baseline(self.id) if self.id.kind != "source" else None
        return baseline and from_baseline(measure(subject.watched_part(baseline.sketch)), measures)

    def _conclude_values(self, subject: Subject, moment: Moment, values: Values, is_usual: bool) -> None:
        state, knowledge = self.state, self.state.knowledge
        unusual = values.unusual
        block = knowledge.block_of(values.measures, values.start, moment.start, subject.settings.step)
        if is_usual:
            state.shown = None
            if state.waiting and state.waiting.complete:
                learnt = block.without(unusual) if unusual.any() else block  # those channels are muted
                knowledge.learn(self.memory, learnt, subject.settings.learning)
        elif unusual.any():
            state.shown = extended(state.shown, block)
            knowledge.distrust(unusual)
        knowledge.follow(values.measures, moment.start, unusual)
        state.last_mean = None if values.sketch.points is not None else subject.watched_part(values.sketch).moments.mean
        state.waiting = None

    @np.errstate(all="ignore")
    def _trust(self, sketch: Sketch, served: Served) -> None:
        """Trust each channel's new statistics if they fit well, or better. So small changes cannot add up unseen."""
        trusted = self.state.trusted
        if trusted is None or np.array_equal(served.statistics, trusted.statistics):
            self.state.trusted = served
            return
        live = sketch.mean_and_sigma()
        before = np.nan_to_num(misfit(live, trusted.statistics), nan=np.inf)
        fits = misfit(live, served.statistics) <= np.maximum(before, TUNING.blame.good_misfit)
        self.state.trusted = Served(served.versions, np.where(fits, served.statistics, trusted.statistics), served.tag)
