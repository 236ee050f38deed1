"""A feed has fewer rows than it usually has at this hour of the week, or none."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from bn_core.arrays import Flags
from bn_core.steps import DAY, HOUR
from bn_engine.layers.alarm_settings import AlarmSettings
from bn_engine.monitor.judging.check import (
    WORSENING,
    Acceptance,
    Check,
    Fault,
    Finding,
    Observation,
    Suspects,
    Topic,
    TroubleFlags,
    Verdict,
)
from bn_engine.monitor.judging.numbers import number, utc
from bn_engine.monitor.judging.rhythm import BUSIEST_HOUR, SHIFTS, Rhythm
from bn_engine.monitor.judging.subject import WHOLE, FeedId, Subject
from bn_engine.monitor.parts import LastRows

_LOW_SHARE = 0.65  # fewer than this share of the usual rows is a shortfall. A day at half its volume must count
_RECOVERED_SHARE = 0.8  # one step with this share of the usual rows ends a shortfall
_ERRORS = 6.0  # standard errors of the count. An empty stretch of a steady feed reaches this when 9 rows were due
_DUE_ROWS = 9  # an empty stretch is a silence once so many rows were due in it,
_EMPTY_CHANCE = 1e-3  # or once hours that are hardly ever empty have been so for longer than has this chance
_SILENCE_FACTOR = 1.5  # a feed that comes in bursts is silent after so many times its longest pause,
_SILENCE_DOUBT = 10.0  # plus this over the number of pauses seen, since a few of them understate the longest
_THINNEST = 100.0  # the size of the worst shortfall. A silence after it is a worsening

_SURGE = 3.0  # so many times the usual rows are a backfill or a burst, which may hold another mix of rows,
_LONGEST_SURGE = 12 * HOUR  # unless they keep coming for this long
_GROWTH = 1.4  # a surge is learnt as so many times the usual rows. The usual ones are then still no shortfall
_NOTABLE_SHARE = 0.1  # of all the rows. If a subfeed has so many more or fewer, the feeds that share its rows notice
_EXPLAINED_SHARE = 0.5  # subfeeds answer for the whole feed's shortfall if they lack this share of what it lacks

_LONGEST_OBSERVED_SILENCE = 3 * DAY  # a weekend counts towards `learning`, and the weeks before a launch do not
_MOSTLY_UP = 0.9  # the share of a step for which the service must have been there, for its rows to be learnt
_FEWEST_BUSY_STEPS = 4  # to learn from
_MOST_DOUBTFUL = 64  # steps that wait to be learnt


class Shortfall(NamedTuple):
    """Too few rows. Both counts are for an average step since it began."""

    since: int
    seen: float
    usual: float
    silent: bool

    @property
    def share(self) -> float:
        """Of the usual rows, that which still comes."""
        return 0 if self.silent else self.seen / self.usual


@dataclass
class RowCount(Finding):
    check: ClassVar = "volume"

    start: int
    rows: int
    usual: float
    shortfall: Shortfall | None
    last_rows_at: float
    is_surge: bool = False
    is_disturbed: bool = False  # by another feed's shortfall, so it is not learnt from

    @property
    def absent_rows(self) -> float:
        return max(self.shortfall.usual * (1 - self.shortfall.share), 0) if self.shortfall else 0

    def troubles(self) -> TroubleFlags:
        return TroubleFlags(volume=np.ones(1, bool)) if self.shortfall else TroubleFlags()

    def faults(self, topic: str) -> Iterator[Fault]:
        if self.shortfall and topic == self.check:
            _, seen, usual, silent = self.shortfall
            if silent:
                yield Fault(
                    self.check, None, ["silent"], "silence", 0, usual, WORSENING * _THINNEST, detail=self.last_rows_at
                )
            else:
                yield Fault(self.check, None, ["volume"], "rows", seen, usual, usual / max(seen, usual / _THINNEST))

    def hides(self, fault: Fault) -> bool:
        """A quiet hour shows no shortfall, though its rows are still too few."""
        return fault.check == self.check and self.rows < _LOW_SHARE * self.usual


class _VolumeTopic(Topic):
    has_columns: ClassVar = False
    is_in_rows: ClassVar = False

    def may_hide(self, verdict: Verdict) -> bool:
        return not (verdict.rows and verdict.has_judged(self.check))

    def is_confined_to(self, suspects: Suspects) -> Flags:
        return suspects.columns

    def is_all_of_it(self, suspects: Suspects) -> bool:
        """They must lack much of what the whole feed lacks, and the other rows must not be too few as well."""
        whole, own = suspects.whole.get(RowCount), [x for each in suspects.verdicts if (x := each.get(RowCount))]
        if whole is None or whole.shortfall is None:
            return True
        short = [count for count in own if count.shortfall]
        seen, usual = whole.rows - sum(x.rows for x in short), max(whole.usual - sum(x.usual for x in short), 0)
        is_rest_usual = seen >= _RECOVERED_SHARE * usual - _ERRORS / 2 * math.sqrt(usual)
        # A silence that begins within a step leaves each feed the same share, and chance picks those that show it.
        left = sum(x.rows for x in short) / max(sum(x.usual for x in short), 1)
        is_rest_usual &= seen >= (1 + left) / 2 * usual
        return is_rest_usual and sum(x.absent_rows for x in short) >= _EXPLAINED_SHARE * whole.absent_rows


@dataclass
class _Run:
    """Steps in a row that, together, have too few rows."""

    since: int
    steps: int = 0
    seen: float = 0
    usual: float = 0
    busy_steps: int = 0  # that had rows
    due: float = 0  # the usual rows of the steps since the last of those,
    due_seconds: int = 0  # and the time in which some were usual

    def after(self, step: int, rows: int, usual: float) -> "_Run":
        due = (0, 0) if rows else (self.due + usual, self.due_seconds + step * (usual > 0))
        return _Run(
            self.since, self.steps + 1, self.seen + rows, self.usual + usual, self.busy_steps + (rows > 0), *due
        )

    @property
    def has_stopped(self) -> bool:
        """Whether the latest steps are empty beyond what a thin feed has by chance."""
        return self.due > 0 and (self.busy_steps <= 1 or self.due * self.seen >= _DUE_ROWS * (self.usual - self.due))


@dataclass
class Volume(Check):
    name: ClassVar = "volume"
    reasons: ClassVar = ["volume", "silent"]
    topics: ClassVar = [
        _VolumeTopic("volume", "volume", disturbs=["gaps", "values", "category gaps", "category values", "ties"])
    ]
    first_look: ClassVar = "Check the sender around {time}, and whether its requests are being refused."

    is_ready: bool = False  # it has learnt
    is_retired: bool = False  # its silence was accepted
    is_disturbed: bool = False  # in the latest step
    lacking: Shortfall | None = None  # in the unusual steps since the last one that was learnt
    rhythm: Rhythm = field(default_factory=Rhythm)
    observed: int = 0  # seconds
    runs: list[_Run | None] = field(default_factory=lambda: [None] * len(SHIFTS))
    doubtful: list[tuple[int, int]] = field(default_factory=list)  # the start and rows of steps within a run
    silence: int = 0  # seconds since the last row
    longest_silence: int = 0
    silences: int = 0
    busy_steps: int = 0
    surge: int = 0  # seconds
    last_rows_at: float = 0

    def judge(self, step: Observation) -> Iterator[RowCount]:
        """An absence of the service spares the rows that it could explain, if it fell in the step's busiest time."""
        settings, share = step.subject.settings, 1 - BUSIEST_HOUR * (1 - step.uptime)
        if step.arrived:
            latest = LastRows.merged([*step.arrived.values()])
            self.last_rows_at = latest.at if latest else step.start + settings.step
        if self.is_ready and share > 0:
            floors = [floor * share for floor in self.rhythm.floors_around(step.start, settings.step)]
            usual, shortfall = floors[SHIFTS.index(0)], self._shortfall(step, floors)
            self.surge = self.surge + settings.step if step.rows > _SURGE * max(floors) > 0 else 0
            is_surge = 0 < self.surge <= max(_LONGEST_SURGE, settings.step)
            yield RowCount(
                shortfall.since if shortfall else step.start, step.rows, usual, shortfall, self.last_rows_at, is_surge
            )

    def review(self, steps: Mapping[FeedId, Observation], verdicts: Mapping[FeedId, Verdict]) -> None:
        """Allow for what one feed's surge or shortfall does to the feeds that share its rows."""
        counts = {feed: count for feed, verdict in verdicts.items() if (count := verdict.get(RowCount))}
        if any(x.is_surge and x.rows - x.usual >= _NOTABLE_SHARE * verdicts[WHOLE].rows for x in counts.values()):
            for finding in (finding for verdict in verdicts.values() for finding in verdict.findings):
                finding.excuse()
        for kind in ("tag", "source", "key") if WHOLE in counts else ():
            _pass_shortfalls_on(kind, counts, steps[WHOLE].start)
        for feed, count in counts.items():
            own = steps[feed].checks[self.name]
            if own.is_disturbed and not count.is_disturbed and count.rows:  # the rows that it lacked were another's
                own.break_off()
                count.shortfall = None
            own.is_disturbed = count.is_disturbed

    def learn(self, step: Observation, verdict: Verdict, troubled: TroubleFlags) -> None:
        count, settings = verdict.get(RowCount), step.subject.settings
        if count and count.shortfall:
            self.lacking = count.shortfall
        elif count and step.rows:
            self.lacking = None
        if step.start == step.first_step:
            self.break_off()
        elif step.uptime:
            is_backfill = count and count.is_surge and not math.isnan(self.rhythm.floor_at(step.start))
            rows = round(_GROWTH * count.usual) if count and is_backfill else step.rows
            is_usual = self.name not in troubled and not (count and count.is_disturbed)
            self.count(step.start, settings.step, rows, step.uptime, is_usual)
        has_learnt = self.observed + settings.step >= settings.learning and self.busy_steps >= _FEWEST_BUSY_STEPS
        if has_learnt and not self.is_ready:
            # A name that has stopped by now may have been a trial or a mistake. It is awaited once it sends again.
            is_awaited = step.feed == WHOLE or (step.feed.kind == "key" and step.subject.is_known(step.feed))
            self.is_ready = True
            self.is_retired |= not (step.rows or is_awaited)

    def accept(self, subject: Subject, acceptance: Acceptance) -> None:
        """Silence retires the feed. After a shortfall, only that share of the rows is expected."""
        if self.name in acceptance.troubles and not self.is_retired:
            self.expect(acceptance.rows_left)

    def expect(self, share: float) -> None:
        """From now on, expect only this share of the rows. With 0, the feed is retired until it sends again."""
        if share:
            self.rhythm.scale(share)
        self.is_retired, self.lacking = not share, None
        self.break_off()

    @classmethod
    def sentence(cls, subject: Subject, fault: Fault) -> str:
        if not fault.typical:
            return f"no rows have come since {utc(fault.detail)}, which is far longer than any pause before"
        usual = number(fault.typical, digits=2)
        if fault.measure == "silence":
            return f"the rows have stopped, where about {usual} a step are usual at this time"
        return (
            f"the rows have fallen to {number(fault.seen, digits=2)} a step, where about {usual} are usual at this time"
        )

    def count(self, start: int, step: int, rows: int, uptime: float = 1, is_usual: bool = True) -> None:
        """Follow one step's rows. A step within a run is learnt later, or it would lower its own floor."""
        if rows and self.silence and is_usual:
            self.longest_silence = max(self.longest_silence, self.silence)
            self.silences += 1
        self.silence = 0 if rows else self.silence + round(step * uptime)
        if not is_usual:
            self.doubtful.clear()
            return
        self.busy_steps += rows > 0
        if self.silence <= _LONGEST_OBSERVED_SILENCE:
            self.observed += step if uptime > _MOSTLY_UP else round(step * uptime)
        if uptime > _MOSTLY_UP:
            self.doubtful.append((start, round(rows / uptime)))
        waiting = _MOST_DOUBTFUL if self.runs[SHIFTS.index(0)] else 0
        while len(self.doubtful) > waiting:
            self.rhythm.add(*self.doubtful.pop(0))

    def break_off(self) -> None:
        """Forget the present run and pause, because the steps that follow are not known to continue them."""
        self.runs = [None] * len(SHIFTS)
        self.doubtful.clear()
        self.silence = 0

    def _shortfall(self, observed: Observation, floors: list[float]) -> Shortfall | None:
        """Follow the feed's count for one more step, and return its shortfall if it has one beyond chance.

        A run must fall short of what is usual at this time, and of that an hour earlier and later.
        """
        start, settings, rows = observed.start, observed.subject.settings, observed.rows
        step, errors = settings.step, math.sqrt(_ERRORS**2 + 2 * math.log(observed.peers))
        recovered = rows >= _RECOVERED_SHARE * floors[SHIFTS.index(0)] and (rows or not self.lacking)
        if rows and self.lacking and self.lacking.silent:  # the rows are back, and are judged afresh
            self.runs = [None] * len(SHIFTS)
        for place, usual in enumerate(floors):
            run = (self.runs[place] or _Run(start)).after(step, rows, usual)
            self.runs[place] = None if recovered or run.seen >= _LOW_SHARE * run.usual else run
        runs = [
            x
            for x in self.runs
            if x and (self._is_beyond_chance(x, step, errors) or self._is_never_so_empty(x, observed))
        ]
        if len(runs) == len(SHIFTS):
            run = runs[SHIFTS.index(0)]
            since = max(run.since, start - self.silence - step) if run.has_stopped else run.since
            return Shortfall(since, run.seen / run.steps, run.usual / run.steps, run.has_stopped)
        if not rows and self._has_paused_too_long(settings):
            return Shortfall(start - self.silence, 0, 0, silent=True)
        return None

    def _is_beyond_chance(self, run: _Run, step: int, errors: float) -> bool:
        """The root of a count has the same noise at every size. The steps of one hour share their floor's error."""
        dispersion = max(self.rhythm.dispersion * min(run.steps, max(HOUR // step, 1)), 1)
        return 2 * (math.sqrt(run.usual) - math.sqrt(run.seen)) > errors * math.sqrt(dispersion)

    def _is_never_so_empty(self, run: _Run, observed: Observation) -> bool:
        """However bursty a feed is, it may have hours that always have some rows."""
        hours = run.due_seconds // max(observed.subject.settings.step, HOUR)
        if hours < 2 or run.due < hours * _DUE_ROWS:
            return False
        return self.rhythm.empty_share**hours * observed.peers < _EMPTY_CHANCE

    def _has_paused_too_long(self, settings: AlarmSettings) -> bool:
        """A feed that comes in bursts, such as a nightly job, has no floor at any hour."""
        if not self.silences:  # it may have stopped while it was learning, and have learnt the silence
            return self.silence > max(settings.learning, self.observed / 2)
        factor = _SILENCE_FACTOR + _SILENCE_DOUBT / self.silences
        return self.silence > factor * (self.longest_silence + settings.step)


def _pass_shortfalls_on(kind: str, counts: Mapping[FeedId, RowCount], now: int) -> None:
    """A whole feed with few rows is short, however much it varies, if most subfeeds are or one has just become so."""
    whole, peers = counts[WHOLE], {feed: count for feed, count in counts.items() if feed.kind == kind}
    short = [count for count in peers.values() if count.shortfall]
    if short and sum(count.absent_rows for count in short) >= _NOTABLE_SHARE * whole.usual:
        least = min(count.shortfall.share for count in short if count.shortfall)
        for other in (counts[feed] for feed in counts.keys() - peers.keys()):
            other.is_disturbed |= not other.shortfall or other.shortfall.share > least
        is_telling = 2 * len(short) > max(len(peers), 2) or all(count.start == now for count in short)
        if is_telling and whole.rows < _LOW_SHARE * whole.usual and not whole.shortfall:
            whole.start = max(count.start for count in short)
            whole.shortfall = Shortfall(whole.start, whole.rows, whole.usual, not whole.rows)
