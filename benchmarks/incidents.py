"""How often the alarm is right on public tables in their own order, beside NannyML.

DATA is a folder with a checkout of each repository that benchmarks/README.md names.
"""

import argparse
import json
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import servers
from benchmarks.time_ordered import CASES, FAULTS, ROUNDED_FAULTS, UNSEEN, Case, Column, Table, moment, spoilt
from bn_cli.tables.backtest import history_of
from bn_core.arrays import Floats
from bn_core.profile.accumulator import Accumulator
from bn_core.profile.moments import Missing, Moments, moments_of_rows
from bn_core.profile.profile import Profile
from bn_engine.layers.alarm_settings import AlarmSettings
from bn_engine.layers.config import LayerConfig
from bn_engine.monitor.alarm import replay
from bn_engine.monitor.alarm.subject import layer_subject
from bn_engine.monitor.checks.volume import RowCount, Volume
from bn_engine.monitor.judging.check import Joined
from bn_engine.monitor.judging.measures import FEWEST_ROWS_A_STEP
from bn_engine.monitor.judging.subject import WHOLE
from bn_engine.monitor.judging.values import Values

_STEPS_WITH_FAULTS = 40  # of each table, spread evenly; NannyML takes a while for each


class Trial(NamedTuple):
    """One step's rows, as they were or with a fault, and the columns that this alarm flagged."""

    kind: str  # "ordinary", "own fault", or the fault that was put in
    rows: Floats
    spoilt: list[int]
    flagged: list[bool]


class Replay(NamedTuple):
    history: list[Floats]
    trials: list[Trial]
    steps: int  # that were judged, including empty ones and leaving out the table's own faults
    short_of_rows: int
    in_incidents: int
    incidents: int


def profile_of(rows: Floats) -> Profile:
    moments = Moments(moments_of_rows(rows))
    return Profile.of(len(rows), moments, Missing(len(rows) - moments.count)).with_sample(rows)


def joined_steps(table: Table, step: int, start: int, end: int) -> dict[int, Floats]:
    """Return the rows of each step that is judged, by the start of the last step that was joined into it."""
    steps = {}
    for now in range(start, end, step):
        rows = table.between(start, now + step)
        if len(rows) >= FEWEST_ROWS_A_STEP:
            steps[now] = rows
            start = now + step
    return steps


def replayed(case: Case, table: Table, rng: np.random.Generator) -> Replay:
    """Backtest a table. Before some steps are judged, each fault is tried on a copy of their rows."""
    config = LayerConfig.of(feature_names=table.columns)
    subject = layer_subject(case.table, "", AlarmSettings(case.step), config)
    accumulator = Accumulator(seed=0)
    accumulator.add(table.values, table.times // case.step * case.step)
    history, split = history_of(accumulator.finished(), case.step), moment(case.learn_until)
    timeline, _ = replay.taught(subject, history, split)
    learnt = joined_steps(table, case.step, history.first, split)
    ordinary_history = [rows for start, rows in learnt.items() if not case.has_own_fault(start, rows)]
    columns = [Column.of([rows[:, place] for rows in ordinary_history]) for place in range(len(table.columns))]
    every = max(len(joined_steps(table, case.step, split, history.last)) // _STEPS_WITH_FAULTS, 1)
    whole, trials, own_faults, short_of_rows, judged = timeline.feeds[WHOLE], [], set(), 0, 0
    for step in replay.steps_of(history, case.step, split):
        ranges = whole.lineages.latest
        start = ranges.waiting.rows.start if ranges.waiting.rows else step.start
        rows = table.between(start, step.start + case.step)
        is_judged = len(rows) >= FEWEST_ROWS_A_STEP
        if is_judged and case.has_own_fault(step.start, rows):
            own_faults.add(step.start)
        elif is_judged and judged % every == 0:
            for kind, fault in (FAULTS | ROUNDED_FAULTS).items():
                bad, places = spoilt(rows, fault, columns, rng)
                values = ranges.values(subject, WHOLE, Joined(start, profile_of(bad)), step.start, ranges)
                trials.append(Trial(kind, bad, places, values.unusual.tolist()))
        judged += is_judged
        verdict = timeline.advance(step)[WHOLE]
        if found := verdict.get(Values):
            kind = "own fault" if step.start in own_faults else "ordinary"
            trials.append(Trial(kind, rows, [], found.unusual.tolist()))
        if case.has_stopped(step.start, table):
            own_faults.add(step.start)
        elif (count := verdict.get(RowCount)) and count.shortfall and count.start in own_faults:
            own_faults.add(step.start)  # the night after a holiday
        else:
            short_of_rows += Volume.name in verdict.troubles()
    ordinary = set(range(split, history.last + case.step, case.step)) - own_faults
    covered = {
        start
        for incident in timeline.incidents.values()
        for start in range(incident.start, incident.end or history.last + case.step, case.step)
    }
    return Replay(
        list(learnt.values()), trials, len(ordinary), short_of_rows, len(covered & ordinary), len(timeline.incidents)
    )


def by_nannyml(folder: Path, history: list[Floats], judged: list[Floats], job: str, *more: str) -> list[list[bool]]:
    def end_to_end(name: str, steps: list[Floats]) -> dict[str, np.ndarray]:
        return {name: np.concatenate(steps), f"{name}_ends": np.cumsum([len(rows) for rows in steps])}

    np.savez(folder / "steps.npz", allow_pickle=False, **end_to_end("history", history), **end_to_end("judged", judged))
    run_peer(job, folder, *more)
    return list(json.loads((folder / "verdicts.json").read_text()))


def run_peer(*arguments: str | Path) -> None:
    python = servers.environment("nannyml") / "bin/python"
    subprocess.run([python, servers.PEERS / "nannyml_judge.py", *arguments], check=True)


def tally(trials: list[Trial], verdicts: list[list[bool]]) -> tuple[Counter[str], Counter[str]]:
    """Return, by kind, how many steps or spoilt columns there were, and how many of them were flagged."""
    tried, flagged = Counter[str](), Counter[str]()
    for trial, flags in zip(trials, verdicts, strict=True):
        results = [any(flags)] if trial.kind in ("ordinary", "own fault") else [flags[c] for c in trial.spoilt]
        for kind in (trial.kind, "faults") if trial.kind in FAULTS else (trial.kind,):
            tried[kind] += len(results)
            flagged[kind] += sum(results)
    return tried, flagged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--without-nannyml", action="store_true", help="which takes most of the time")
    parser.add_argument("--without-unseen", action="store_true", help="for as long as numbers are being set")
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    totals = {"ours": (Counter[str](), Counter[str]()), "theirs": (Counter[str](), Counter[str]())}
    print("| table | ordinary steps | unusual | by NannyML | faults caught | by NannyML | own faults found |", end="")
    print(" steps in all | short of rows | within incidents | incidents |\n|---" + "|--:" * 10 + "|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run_peer("tables", arguments.data, folder)
        for case in CASES if arguments.without_unseen else CASES + UNSEEN:
            found = replayed(case, Table.read(folder, case), rng)
            tried, ours = tally(found.trials, [trial.flagged for trial in found.trials])
            theirs = Counter[str]()
            if not arguments.without_nannyml:
                judged = [trial.rows for trial in found.trials]
                _, theirs = tally(found.trials, by_nannyml(folder, found.history, judged, "columns"))
            for side, flagged in (("ours", ours), ("theirs", theirs)):
                totals[side][0].update(tried)
                totals[side][1].update(flagged)
            caught = [f"{flagged['faults'] / tried['faults']:.0%}" for flagged in (ours, theirs)]
            own = f"{ours['own fault']} of {tried['own fault']}" if tried["own fault"] else ""
            cells = [case.title, tried["ordinary"], ours["ordinary"], theirs["ordinary"], *caught, own, *found[2:]]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print("\n| kind | tried | flagged | by NannyML |\n|---|--:|--:|--:|")
    for kind in ("ordinary", "faults", *FAULTS, *ROUNDED_FAULTS):
        shares = [f"{flagged[kind] / tried[kind]:.1%}" for tried, flagged in totals.values()]
        print(f"| {kind} | {totals['ours'][0][kind]:,} | {' | '.join(shares)} |")


if __name__ == "__main__":
    main()
