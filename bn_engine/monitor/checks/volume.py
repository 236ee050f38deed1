"""A feed has fewer rows than it usually has at this hour of the week, or none."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from bn_core.arrays import Flags, Floats
from bn_core.steps import DAY, HOUR, WEEK
from bn_engine.layers.alarm_settings import AlarmSettings
from bn_engine.monitor.judging.check import (
    Acceptance,
    Check,
    Fault,
    Finding,
    Observation,
    Suspects,
    Topic,
    Troubles,
    Verdict,
)
from bn_engine.monitor.judging.numbers import number, utc
from bn_engine.monitor.judging.subject import WHOLE, FeedId, Subject
from bn_engine.monitor.judging.usual import quantile
from bn_engine.monitor.packing import Packed
from bn_engine.monitor.parts import LastRows

_WEEKS = 4  # that each hour of the week remembers, which outvote one holiday
_LOW_SHARE = 0.65  # fewer than this share of the usual rows is a shortfall. A day at half its volume must count
_RECOVERED_SHARE = 0.8  # one step with this share of the usual rows ends a shortfall
_ERRORS = 6.0  # standard errors of the count. An empty stretch of a steady feed reaches this when 9 rows were due
_BUSIEST_HOUR = 2.0  # the hour that a change of the clocks moves out of a long step can be so many times its average
_STEADY_DISPERSION = (
    1.5  # an hour that varies up to so many times as Poisson counts do is held to its mean, else its least
)
_FEWEST_PAIRS = 6  # of hours, to tell how much a feed's volume varies
_LONGEST_OBSERVED_SILENCE = (
    3 * DAY
)  # of a pause counts towards `learning`: a weekend does, the weeks before a launch not
_SILENCE_FACTOR = 1.5  # a feed that comes in bursts is silent after so many times its longest pause,
_SILENCE_DOUBT = 10.0  # plus this over the number of pauses seen, since a few of them understate the longest
_SURGE = 3.0  # so many times the usual rows are a backfill or a burst, which may hold another mix of rows,
_LONGEST_SURGE = 12 * HOUR  # unless they keep coming for this long
_GROWTH = 1.4  # a surge is learnt as so many times the usual rows. The usual ones are then still no shortfall
_DISTURBING_SHARE = (
    0.1  # while some subfeeds lack this share of all the rows, the feeds that share them learn no volume
)
_DUE_ROWS = 9  # an empty stretch is a silence once so many rows were due in it
_EMPTY_CHANCE = 1e-3  # or once hours that are hardly ever empty have been so for longer than has this chance
_THINNEST, _SILENCE = 100.0, 1000.0  # the sizes of the worst shortfall and of a silence, which is so a worsening
_MOSTLY_UP = 0.9  # the share of a step for which the service must have been there, for its rows to be learnt
_FEWEST_BUSY_STEPS = 4  # to learn from
_EXPLAINED_SHARE = 0.5  # subfeeds answer for the whole feed's shortfall if they lack this share of what it lacks
_HOURS = WEEK // HOUR
_SHIFTS = (-1, 0, 1)  # the clocks may have changed by an hour, either way
_MOST_DOUBTFUL = 64  # steps that wait to be learnt
_MEDIAN_OF_CHI_SQUARE = 0.455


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
    def lacking(self) -> float:
        return max(self.shortfall.usual * (1 - self.shortfall.share), 0) if self.shortfall else 0

    def troubles(self) -> Troubles:
        return Troubles(volume=np.ones(1, bool)) if self.shortfall else Troubles()

    def faults(self, topic: str) -> Iterator[Fault]:
        if self.shortfall and topic == self.check:
            _, seen, usual, silent = self.shortfall
            if silent:
                yield Fault(self.check, None, ["silent"], "silence", 0, usual, _SILENCE, detail=self.last_rows_at)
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
        def lacking(verdict: Verdict) -> float:
            count = verdict.get(RowCount)
            return count.lacking if count else 0

        return sum(map(lacking, suspects.verdicts)) >= _EXPLAINED_SHARE * lacking(suspects.whole)


@dataclass
class _Hour:
    """The steps that have begun within the present hour."""

    index: int  # hours since 1970
    steps: int = 0
    rows: float = 0
    squares: float = 0
    least: float = math.inf

    @property
    def floor(self) -> float:
        """The rows that a step of this hour can be expected to have."""
        mean = self.rows / self.steps
        variance = (self.squares - self.rows * mean) / max(self.steps - 1, 1)
        return mean if variance <= _STEADY_DISPERSION * mean else self.least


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
    topics: ClassVar = [_VolumeTopic("volume", "volume", explains=["gaps", "values"])]
    first_look: ClassVar = "Check the sender around {time}, and whether its requests are being refused."

    is_ready: bool = False  # it has learnt
    is_retired: bool = False  # its silence was accepted
    is_disturbed: bool = False  # in the latest step
    lacking: Shortfall | None = None  # in the unusual steps since the last one that was learnt
    floors: Packed = field(default_factory=lambda: np.full((_WEEKS, _HOURS), -1.0))  # newest first; -1: unseen
    dispersion: float = 0  # how many times as much as a Poisson count the floors vary; 0 if that is not known
    observed: int = 0  # seconds
    hour: _Hour | None = None
    runs: list[_Run | None] = field(default_factory=lambda: [None] * len(_SHIFTS))
    doubtful: list[tuple[int, int]] = field(default_factory=list)  # the start and rows of steps within a run
    silence: int = 0  # seconds since the last row
    longest_silence: int = 0
    silences: int = 0
    busy_steps: int = 0
    surge: int = 0  # seconds
    last_rows_at: float = 0

    def judge(self, step: Observation) -> Iterator[RowCount]:
        """An absence of the service spares the rows that it could explain, if it fell in the step's busiest time."""
        settings, share = step.subject.settings, 1 - _BUSIEST_HOUR * (1 - step.uptime)
        if step.arrived:
            latest = LastRows.merged([*step.arrived.values()])
            self.last_rows_at = latest.at if latest else step.start + settings.step
        if self.is_ready and share > 0:
            floors = [floor * share for floor in self._floors_around(step.start, settings.step)]
            usual, shortfall = floors[_SHIFTS.index(0)], self._shortfall(step, floors)
            self.surge = self.surge + settings.step if step.rows > _SURGE * max(floors) > 0 else 0
            is_surge = 0 < self.surge <= max(_LONGEST_SURGE, settings.step)
            yield RowCount(
                shortfall.since if shortfall else step.start, step.rows, usual, shortfall, self.last_rows_at, is_surge
            )

    def review(self, steps: Mapping[FeedId, Observation], verdicts: Mapping[FeedId, Verdict]) -> None:
        """The whole feed is short if it has few rows and most subfeeds are short, however much it varies itself."""
        counts = {feed: count for feed, verdict in verdicts.items() if (count := verdict.get(RowCount))}
        whole = counts.get(WHOLE)
        for kind in ("source", "key") if whole else ():
            peers = {feed: count for feed, count in counts.items() if feed.kind == kind}
            short = [count for count in peers.values() if count.shortfall]
            if whole and short and sum(count.lacking for count in short) >= _DISTURBING_SHARE * whole.usual:
                for feed in counts.keys() - peers.keys():
                    counts[feed].is_disturbed = True
                if (
                    2 * len(short) > max(len(peers), 2)
                    and whole.rows < _LOW_SHARE * whole.usual
                    and not whole.shortfall
                ):
                    whole.start = max(count.start for count in short)
                    whole.shortfall = Shortfall(whole.start, whole.rows, whole.usual, not whole.rows)
        for feed, count in counts.items():
            own = steps[feed].checks[self.name]
            if own.is_disturbed and not count.is_disturbed and count.rows:  # the rows that it lacked were another's
                own.break_off()
                count.shortfall = None
            own.is_disturbed = count.is_disturbed

    def learn(self, step: Observation, verdict: Verdict, troubled: Troubles) -> None:
        count, settings = verdict.get(RowCount), step.subject.settings
        if count and count.shortfall:
            self.lacking = count.shortfall
        elif count and step.rows:
            self.lacking = None
        if step.start == step.first_step:
            self.break_off()
        elif step.uptime:
            is_backfill = count and count.is_surge and not math.isnan(self._floor_at(step.start))
            rows = round(_GROWTH * count.usual) if count and is_backfill else step.rows
            is_usual = self.name not in troubled and not (count and count.is_disturbed)
            self.count(step.start, settings.step, rows, step.uptime, is_usual)
        self.is_ready |= self.observed + settings.step >= settings.learning and self.busy_steps >= _FEWEST_BUSY_STEPS

    def accept(self, subject: Subject, acceptance: Acceptance) -> None:
        """Silence retires the feed. After a shortfall, only that share of the rows is expected."""
        if self.name in acceptance.troubles:
            self.expect(acceptance.rows_left)

    def expect(self, share: float) -> None:
        """From now on, expect only this share of the rows. With 0, the feed is retired until it sends again."""
        if share:
            self._close_hour()
            self.floors = np.where(self.floors < 0, -1, self.floors * share).astype(np.float32).astype(np.float64)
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
        waiting = _MOST_DOUBTFUL if self.runs[_SHIFTS.index(0)] else 0
        while len(self.doubtful) > waiting:
            self._add_to_hour(*self.doubtful.pop(0))

    def break_off(self) -> None:
        """Forget the present run and pause, because the steps that follow are not known to continue them."""
        self.runs = [None] * len(_SHIFTS)
        self.doubtful.clear()
        self.silence = 0

    def _shortfall(self, observed: Observation, floors: list[float]) -> Shortfall | None:
        """Follow the feed's count for one more step, and return its shortfall if it has one beyond chance.

        A run must fall short of what is usual at this time, and of that an hour earlier and later.
        """
        start, settings, rows = observed.start, observed.subject.settings, observed.rows
        step, errors = settings.step, math.sqrt(_ERRORS**2 + 2 * math.log(observed.peers))
        recovered = rows >= _RECOVERED_SHARE * floors[_SHIFTS.index(0)] and (rows or not self.lacking)
        if rows and self.lacking and self.lacking.silent:  # the rows are back, and are judged afresh
            self.runs = [None] * len(_SHIFTS)
        for place, usual in enumerate(floors):
            run = (self.runs[place] or _Run(start)).after(step, rows, usual)
            self.runs[place] = None if recovered or run.seen >= _LOW_SHARE * run.usual else run
        runs = [
            x
            for x in self.runs
            if x and (self._is_beyond_chance(x, step, errors) or self._is_never_so_empty(x, observed))
        ]
        if len(runs) == len(_SHIFTS):
            run = runs[_SHIFTS.index(0)]
            since = max(run.since, start - self.silence - step) if run.has_stopped else run.since
            return Shortfall(since, run.seen / run.steps, run.usual / run.steps, run.has_stopped)
        if not rows and self._has_paused_too_long(settings):
            return Shortfall(start - self.silence, 0, 0, silent=True)
        return None

    def _floors_around(self, start: int, step: int) -> list[float]:
        """Return the rows that this step should have, for each shift of the clocks."""
        own = self._floor_at(start)
        if math.isnan(own):  # a time of the week that it has not seen is held to all its steps
            seen = self.floors[self.floors >= 0].tolist() + ([self.hour.floor] if self.hour else [])
            return [min(seen, default=0.0)] * len(_SHIFTS)
        moved = min(_BUSIEST_HOUR * HOUR / step, 1)  # a long step loses only one hour to its neighbour
        neighbours = [self._floor_at(start + shift * max(step, HOUR)) for shift in _SHIFTS]
        return [own if math.isnan(other) else own + moved * (other - own) for other in neighbours]

    def _floor_at(self, moment: int) -> float:
        """Return the lower median of the weeks that have seen this hour, or NaN.

        One week alone may have had a backfill, so it counts for no more than that hour does on the other days.
        """
        slot = moment // HOUR % _HOURS
        weeks: list[float] = sorted(floor for floor in self.floors[:, slot].tolist() if floor >= 0)
        if len(weeks) == 1:
            days = [x for day, x in enumerate(self.floors[0, slot % 24 :: 24].tolist()) if x > 0 and day != slot // 24]
            return min(weeks[0], statistics.median_high(days)) if days else weeks[0]
        return weeks[(len(weeks) - 1) // 2] if weeks else math.nan

    def _is_beyond_chance(self, run: _Run, step: int, errors: float) -> bool:
        """The root of a count has the same noise at every size. The steps of one hour share their floor's error."""
        dispersion = max(self.dispersion * min(run.steps, max(HOUR // step, 1)), 1)
        return 2 * (math.sqrt(run.usual) - math.sqrt(run.seen)) > errors * math.sqrt(dispersion)

    def _is_never_so_empty(self, run: _Run, observed: Observation) -> bool:
        """However bursty a feed is, it may have hours that always have some rows."""
        hours = run.due_seconds // max(observed.subject.settings.step, HOUR)
        if hours < 2 or run.due < hours * _DUE_ROWS:
            return False
        seen, busy = (self.floors >= 0).sum(axis=0), (self.floors > 0).sum(axis=0)
        is_busy = 2 * busy > seen
        empty_share = ((seen - busy)[is_busy].sum() + 1) / (seen[is_busy].sum() + 2)
        return bool(seen.max() > 1 and empty_share**hours * observed.peers < _EMPTY_CHANCE)

    def _has_paused_too_long(self, settings: AlarmSettings) -> bool:
        """A feed that comes in bursts, such as a nightly job, has no floor at any hour."""
        if not self.silences:  # it may have stopped while it was learning, and have learnt the silence
            return self.silence > max(settings.learning, self.observed / 2)
        factor = _SILENCE_FACTOR + _SILENCE_DOUBT / self.silences
        return self.silence > factor * (self.longest_silence + settings.step)

    def _add_to_hour(self, start: int, rows: int) -> None:
        if self.hour is None or self.hour.index != start // HOUR:
            self._close_hour()
            self.hour = _Hour(start // HOUR)
        self.hour.steps += 1
        self.hour.rows += rows
        self.hour.squares += float(rows) ** 2
        self.hour.least = min(self.hour.least, rows)

    def _close_hour(self) -> None:
        if self.hour:
            slot = self.hour.index % _HOURS
            self.floors = self.floors.copy()
            self.floors[:, slot] = [np.float32(self.hour.floor), *self.floors[:-1, slot]]
            self.dispersion = _dispersion(self.floors)
            self.hour = None


def _dispersion(floors: Floats) -> float:
    """Return how much the floors differ from week to week.

    In the first weeks, neighbouring hours and days stand in. Both also differ by the rhythm, so the closer ones count.
    """
    latest, seen = floors[0], floors[0, floors[0] >= 0]
    of_neighbours = filter(None, [_difference(seen[:-1], seen[1:]), _difference(latest[:-24], latest[24:])])
    return _difference(floors[:-1], floors[1:]) or min(of_neighbours, default=0.0)


def _difference(first: Floats, second: Floats) -> float:
    """Return how many times as much as Poisson counts these pairs differ, or 0 if they are too few."""
    busy = (first > 0) & (second > 0)
    if np.count_nonzero(busy) < _FEWEST_PAIRS:
        return 0.0
    ratios = (first[busy] - second[busy]) ** 2 / (first[busy] + second[busy])
    return max(float(quantile(ratios, 0.5)) / _MEDIAN_OF_CHI_SQUARE, math.ulp(1))
