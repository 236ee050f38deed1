"""How often the whole alarm is right about categories, relations and repeated rows, beside NannyML.

DATA is a folder with a checkout of each repository that benchmarks/README.md names.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.incidents import by_nannyml, run_peer
from benchmarks.time_ordered import CASES, UNSEEN, Case, Rng, Table, moment
from bn_cli.tables.backtest import history_of
from bn_core.arrays import Array, Floats
from bn_core.profile.accumulator import Accumulator
from bn_core.profile.categories import Categories, CategoryHistory, Cells, counts_by_step, counts_of
from bn_core.steps import DAY
from bn_engine.layers.alarm_settings import AlarmSettings
from bn_engine.layers.config import LayerConfig
from bn_engine.monitor.alarm import replay
from bn_engine.monitor.alarm.subject import layer_subject
from bn_engine.monitor.alarm.timeline import Step, Timeline
from bn_engine.monitor.judging.check import Fault, Verdict
from bn_engine.monitor.judging.measures import FEWEST_ROWS_A_STEP
from bn_engine.monitor.judging.subject import WHOLE
from bn_engine.monitor.parts import Arrival

BIRDS = Case("bird strikes, by 28 days", "birds", 28 * DAY, "1996-01-01")  # no number was set on it

_STEPS_WITH_FAULTS = 20  # of each table, spread evenly
_STRONG = 0.5  # a partner is strong if nine in ten of the history's steps have this rank correlation
_COMMON = 0.1  # a value is common if it fills this share of the history
_MOSTLY = 0.9  # if one value has filled this share of a step, one value everywhere is no news


class Words(list[str]):
    """A table's words, to which a fault can add."""

    def code(self, word: str) -> int:
        self.append(word)
        return len(self) - 1


def _in_other_case(codes: Array, common: int, words: Words, rng: Rng) -> Array:
    distinct, places = np.unique(codes, return_inverse=True)
    return np.array([code and words.code(words[code].swapcase()) for code in distinct])[places]


def _some(codes: Array, share: float, code: int, rng: Rng) -> Array:
    return np.where(rng.permutation(len(codes)) < share * len(codes), code, codes)


# Each is given a category's codes and that of its commonest value. It marks a dropped row with -1.
CATEGORY_FAULTS: dict[str, Callable[[Array, int, Words, Rng], Array]] = {
    "another letter case": _in_other_case,
    "a fifth unknown": lambda x, _, words, rng: _some(x, 1 / 5, words.code("unheard of"), rng),
    "a third empty": lambda x, _, words, rng: _some(x, 1 / 3, 0, rng),
    "one value everywhere": lambda x, common, *_: np.full_like(x, common),
    "a common value renamed": lambda x, common, words, _: np.where(x == common, words.code("renamed"), x),
    "a common value dropped": lambda x, common, *_: np.where(x == common, -1, x),
}


class Trial(NamedTuple):
    kind: str
    rows: Floats  # the numbers, and then the categories' codes
    column: int | None  # that was spoilt
    is_flagged: bool


class Replay:
    """One table's backtest. Before some steps are judged, each fault is tried on a copy of the whole alarm."""

    def __init__(self, case: Case, table: Table, rng: Rng) -> None:
        self.case, self.table, self.rng, self.words = case, table, rng, Words(table.words)
        self.width, self.split = len(table.columns), moment(case.learn_until) // case.step * case.step
        starts, categories = table.times // case.step * case.step, CategoryHistory()
        for name, codes in zip(table.categories, table.codes.T, strict=True):
            categories.add(name, counts_by_step(self._cells(codes), starts))
        categories, accumulator = categories.told((), {}, {}), Accumulator(seed=0)
        accumulator.add(table.values, starts)
        self.groups = history_of(accumulator.finished(), case.step, categories)
        config = LayerConfig.of(feature_names=table.columns)
        self.settings = AlarmSettings(case.step).watching(config, categories.watchlist)
        self.timeline, _ = replay.taught(layer_subject(case.table, "", self.settings, config), self.groups, self.split)
        steps = (self._rows(start, start + case.step) for start in range(self.groups.first, self.split, case.step))
        self.history = [rows for rows in steps if len(rows) >= FEWEST_ROWS_A_STEP]

    def trials(self) -> Iterator[Trial]:
        step, last = self.case.step, self.history[-1]
        full = np.unique(self.table.times[self.table.times >= self.split] // step, return_counts=True)[1]
        every, judged = max(int(np.sum(full >= FEWEST_ROWS_A_STEP)) // _STEPS_WITH_FAULTS, 1), 0
        for each in replay.steps_of(self.groups, step, self.split):
            waiting = self.timeline.feeds[WHOLE].lineages.latest.waiting.rows
            rows = self._rows(waiting.start if waiting else each.start, each.start + step)
            is_ordinary = len(rows) >= FEWEST_ROWS_A_STEP and not self.case.has_own_fault(each.start, rows)
            judged += is_ordinary
            if is_ordinary and not waiting and judged % every == 0:
                yield from self._spoilt(each.start, rows, last)
            faults = _faults(self.timeline.advance(each)[WHOLE])
            if is_ordinary:
                yield Trial("ordinary", rows, None, bool(faults))
            last = rows[:0] if waiting or not is_ordinary else rows

    def _spoilt(self, start: int, rows: Floats, last: Floats) -> Iterator[Trial]:
        def trial(kind: str, bad: Floats, column: int | None, reason: str | None = None) -> Trial:
            faults = [x for x in _faults(self._judged(start, bad)) if reason is None or reason in x.reasons]
            return Trial(kind, bad, column, column in _named(faults))

        for column, common, kinds in self._categories:
            for kind in kinds:
                bad = rows.copy()
                bad[:, column] = CATEGORY_FAULTS[kind](rows[:, column].astype(int), common, self.words, self.rng)
                if np.count_nonzero(bad[:, column] >= 0) >= FEWEST_ROWS_A_STEP and (bad != rows)[:, column].any():
                    yield trial(kind, bad[bad[:, column] >= 0], column)
        for column in range(self.width):
            bad = rows.copy()
            if column in self._tied:
                bad[:, column] = self.rng.permutation(rows[:, column])
                yield trial("shuffled against a strong partner", bad.copy(), column, "relation")
            pair = [column, (column + 1) % self.width]
            bad[:, pair] = rows[:, pair[::-1]]
            named = _named(_faults(self._judged(start, bad)))
            yield Trial("swapped with the next column", bad, column, column in named)
            yield Trial("the same, with either column named", bad, column, bool(named & {*pair}))
        if len(last):
            yield trial("the step before again", last, None, "repeated")
        yield trial("each row twice", rows.repeat(2, axis=0), None, "repeated")

    def _judged(self, start: int, rows: Floats) -> Verdict:
        accumulator = Accumulator(seed=0)
        accumulator.add(np.ascontiguousarray(rows[:, : self.width]), np.full(len(rows), start))
        codes = zip(self.table.categories, rows[:, self.width :].astype(int).T, strict=True)
        told = Categories.of({name: counts_of(self._cells(own)) for name, own in codes}, self.settings.watchlist)
        profile = history_of(accumulator.finished(), self.case.step).profile(0).having(told)
        subject = self.timeline.subject
        copy: Timeline = deepcopy(self.timeline, {id(subject): subject, id(self.timeline.incidents): {}})
        return copy.advance(Step(start, [Arrival(profile)]))[WHOLE]

    @cached_property
    def _categories(self) -> list[tuple[int, int, list[str]]]:
        """Each category's column, its commonest value, and the faults that it can show."""
        found = []
        for column, name in enumerate(self.table.categories, self.width):
            steps = [rows[:, column].astype(int) for rows in self.history]
            sizes = np.bincount(np.concatenate(steps))
            common, kinds = int(sizes[1:].argmax()) + 1, ["a third empty"] * bool(sizes[0] < sizes.sum() / 2)
            if all(np.bincount(codes)[1:].max(initial=0) < _MOSTLY * np.count_nonzero(codes) for codes in steps):
                kinds.append("one value everywhere")
            if self.settings.watchlist[name] is not None:
                kinds += ["another letter case", "a fifth unknown"]
                kinds += ["a common value renamed", "a common value dropped"] * bool(
                    sizes[common] > _COMMON * sizes.sum()
                )
            found.append((column, common, kinds))
        return found

    @cached_property
    def _tied(self) -> set[int]:
        by_step = np.nan_to_num([pd.DataFrame(rows[:, : self.width]).corr("spearman") for rows in self.history])
        weakest = np.quantile(by_step * np.sign(np.median(by_step, axis=0)), 0.1, axis=0)
        return set(np.flatnonzero((weakest - np.eye(self.width) >= _STRONG).any(axis=0)).tolist())

    def _rows(self, start: int, end: int) -> Floats:
        own = slice(*np.searchsorted(self.table.times, [start, end]))
        return np.hstack([self.table.values[own], self.table.codes[own]])

    def _cells(self, codes: Array) -> Cells:
        return Cells(codes, lambda chosen: [self.words[code] for code in chosen])


def _faults(verdict: Verdict) -> list[Fault]:
    """Leave out the number of rows, which `benchmarks.incidents` reports."""
    faults = (fault for x in verdict.findings for topic in x.troubles() for fault in x.faults(topic))
    return [fault for fault in faults if fault.check != "volume"]


def _named(faults: list[Fault]) -> set[float | None]:
    return {x.channel for x in faults} | {x.detail for x in faults if "relation" in x.reasons}


def _theirs(trial: Trial, flags: list[bool], width: int) -> bool:
    if trial.column is None:
        return any(flags)
    return flags[max(trial.column - width + 1, 0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--without-nannyml", action="store_true", help="which takes most of the time")
    parser.add_argument("--without-unseen", action="store_true", help="for as long as numbers are being set")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    totals: dict[str, Counter[str]] = {"tried": Counter(), "ours": Counter(), "theirs": Counter()}
    print("| table | ordinary steps | unusual | by NannyML | faults | caught | by NannyML |\n|---" + "|--:" * 6 + "|")
    with tempfile.TemporaryDirectory() as name:
        run_peer("tables", arguments.data, folder := Path(name))
        for case in CASES if arguments.without_unseen else (*CASES, *UNSEEN, BIRDS):
            played = Replay(case, Table.read(folder, case), rng)
            trials, theirs = list(played.trials()), Counter[str]()
            if not arguments.without_nannyml:
                verdicts = by_nannyml(folder, played.history, [x.rows for x in trials], "whole", str(played.width))
                theirs.update(x.kind for x, own in zip(trials, verdicts, strict=True) if _theirs(x, own, played.width))
            sides = Counter(x.kind for x in trials), Counter(x.kind for x in trials if x.is_flagged), theirs
            for total, side in zip(totals.values(), sides, strict=True):
                total.update(side)
            tried, *caught = (side.total() - side["ordinary"] for side in sides)
            cells = [case.title, *(side["ordinary"] for side in sides), tried, *(f"{x / tried:.0%}" for x in caught)]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print("\n| kind | tried | flagged | by NannyML |\n|---|--:|--:|--:|")
    for kind, tried in totals["tried"].most_common():
        print(f"| {kind} | {tried:,} | {totals['ours'][kind] / tried:.2%} | {totals['theirs'][kind] / tried:.2%} |")


if __name__ == "__main__":
    main()
