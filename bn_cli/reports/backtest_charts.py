"""A backtest's steps, gathered into as many points as a chart of the whole file can show."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from bn_core.arrays import Flags, Floats
from bn_core.profile.categories import Categories
from bn_core.profile.groups import Groups
from bn_engine.monitor.alarm import replay
from bn_engine.monitor.alarm.documents import step_document
from bn_engine.monitor.alarm.replay import Lessons
from bn_engine.monitor.alarm.timeline import Timeline
from bn_engine.monitor.checks.categories import MIX, CategoryCheck
from bn_engine.monitor.checks.level import MIDDLE, PLAIN_MEAN
from bn_engine.monitor.checks.missing import MISSING_SHARE
from bn_engine.monitor.judging.check import Verdict
from bn_engine.monitor.judging.measures import Measures, in_plain_units
from bn_engine.monitor.judging.subject import WHOLE
from bn_engine.monitor.judging.values import Values

MOST_COLUMNS = 100  # that a report charts

_MOST_POINTS = 1000  # of one chart: about one for each pixel
_POINTS_IN_ALL = 12_000  # of the columns' charts. A point takes 200 bytes, and a ticket takes a few megabytes


class Curve:
    """One measure of some channels. A point stands for `span` seconds, and so for one step or several."""

    def __init__(self, first: int, end: int, span: int, channels: int) -> None:
        self._first, self._span = first, span
        shape = (math.ceil((end - first) / span), channels)
        self._starts, self._ends = np.full(shape[0], np.inf), np.full(shape[0], -np.inf)
        self._sum, self._steps = np.zeros(shape), np.zeros(shape)
        self._least, self._most, self._low, self._high, self._worst = np.full((5, *shape), np.nan)

    def add(self, start: int, end: int, values: Floats, usual: Floats, unusual: Flags) -> None:
        """Add a step's values [C], with their usual ranges [2, C]."""
        point = (start - self._first) // self._span
        self._starts[point], self._ends[point] = min(self._starts[point], start), max(self._ends[point], end)
        self._sum[point] += np.nan_to_num(values)
        self._steps[point] += ~np.isnan(values)
        self._least[point], self._most[point] = np.fmin(self._least[point], values), np.fmax(self._most[point], values)
        self._low[point], self._high[point] = np.fmin(self._low[point], usual[0]), np.fmax(self._high[point], usual[1])
        is_nearer = np.abs(values - usual[0]) <= np.abs(self._worst[point] - usual[0])
        is_worst = unusual & ~is_nearer & ~np.isnan(values)
        self._worst[point, is_worst] = values[is_worst]

    def ever_above_zero(self, channel: int) -> bool:
        return bool((self._most[:, channel] > 0).any())

    def points(self, channel: int) -> Iterator[dict[str, Any]]:
        """Yield a channel's points. Each has the mean of its steps, or the farthest of them that is unusual."""
        for point in np.flatnonzero(self._steps[:, channel]).tolist():
            cell = point, channel
            is_unusual = not math.isnan(self._worst[cell])
            value = float(self._worst[cell] if is_unusual else self._sum[cell] / self._steps[cell])
            usual = float(self._low[cell]), float(self._high[cell])
            document = step_document(self._starts[point], self._ends[point], value, usual, is_unusual)
            if self._steps[cell] > 1:
                document["range"] = [self._least[cell], self._most[cell]]
            yield document


class Mixes:
    """The shares of each category's commonest values."""

    def __init__(self, timeline: Timeline, first: int, end: int, span: int) -> None:
        check, self._subject = timeline.feeds[WHOLE].state.checks[CategoryCheck.name], timeline.subject
        self._habit = check.by_lineage[0]
        self.values = self._habit.commonest()
        self.shares = Curve(first, end, span, len(self.values))

    def add(self, start: int, end: int, part: Categories | None, verdict: Verdict | None = None) -> None:
        table = self._habit.shares(self.values, part)
        faults = [fault for finding in verdict.findings for fault in finding.faults(MIX.name)] if verdict else []
        troubled = {self._subject.title(fault.channel or 0) for fault in faults}
        self.shares.add(start, end, table[0], table[1:], np.array([name in troubled for name, _ in self.values], bool))


class Charts:
    """The whole feed's rows, levels and shares. Make it when the timeline has learnt, and `add` each step."""

    def __init__(self, timeline: Timeline, history: Groups, lessons: Lessons, until: int) -> None:
        self._timeline, self._step = timeline, timeline.subject.settings.step
        channels, end = timeline.subject.widths[0], history.last + self._step
        most = min(_POINTS_IN_ALL // min(channels, MOST_COLUMNS), _MOST_POINTS)
        self.steps_a_point = math.ceil((end - history.first) / self._step / most)
        span = self.steps_a_point * self._step
        self.rows, self.levels, self.missing = (Curve(history.first, end, span, n) for n in (1, channels, channels))
        self.mixes = Mixes(timeline, history.first, end, span)
        self._add_history(history, lessons, until)

    def add(self, start: int, verdict: Verdict) -> None:
        """Add the step that the timeline has just judged."""
        counts = self._timeline.feeds[WHOLE].state.counts
        assert counts is not None
        _, rows, usual_rows, is_short = counts[-1]
        self._add_rows(start, rows, usual_rows, bool(is_short))
        values = verdict.get(Values)
        if values and values.limits:
            usual, in_gaps = (values.limits.low, values.limits.high), values.excess[MISSING_SHARE] != 0
            unusual = np.asarray(np.delete(values.excess, MISSING_SHARE, axis=0).any(axis=0)), in_gaps
            self._add_values(values.start, start + self._step, values.measures, usual, unusual)
            self.mixes.add(values.start, start + self._step, values.profile.get(Categories), verdict)

    def _add_history(self, history: Groups, lessons: Lessons, until: int) -> None:
        """These steps are shown within the ranges that they taught. Those that were set aside count as unusual."""
        usual = self._timeline.feeds[WHOLE].lineages.latest.usual
        assert usual
        groups = replay.groups_by_feed(history, until)[WHOLE]
        for group in groups:
            self._add_rows(int(history.starts[group]), history.rows[group], math.nan, False)
        set_aside = {fault.start: fault.reasons for fault in lessons.by_feed[WHOLE].faults}
        for first, last, joined, measures in replay.measured_steps(self._timeline.subject, history, groups):
            in_values, in_gaps = np.zeros((2, usual.low.shape[1]), bool)
            for channel, reasons in set_aside.get(first, {}).items():
                in_values[channel], in_gaps[channel] = reasons != ["missing"], "missing" in reasons
            self._add_values(first, last + self._step, measures, (usual.low, usual.high), (in_values, in_gaps))
            categories = Categories.together(map(history.categories.get, history.starts[joined].tolist()))
            self.mixes.add(first, last + self._step, categories)

    def _add_rows(self, start: int, rows: float, usual: float, is_short: bool) -> None:
        self.rows.add(start, start + self._step, np.array([rows]), np.array([[usual], [np.nan]]), np.array([is_short]))

    def _add_values(
        self, start: int, end: int, measures: Measures, usual: tuple[Floats, Floats], unusual: tuple[Flags, Flags]
    ) -> None:
        """`unusual` says which channels are in their values, and which in their missing share."""
        tables = np.array([in_plain_units(table) for table in (measures.value, *usual)])
        has_only_moments = np.isnan(usual[0][MIDDLE])  # as in a very wide table
        levels = np.where(has_only_moments, tables[:, PLAIN_MEAN], tables[:, MIDDLE])
        self.levels.add(start, end, levels[0], levels[1:], unusual[0])
        self.missing.add(start, end, tables[0, MISSING_SHARE], tables[1:, MISSING_SHARE], unusual[1])
