"""How often the alarm is right: on public tables beside Evidently, and on generated columns of every size."""

import argparse
import json
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import servers
from benchmarks.faults import DISTRIBUTIONS, FAULTS, HARMLESS, MOVED, Rng, with_wild_value
from bn_core.arrays import Floats
from bn_engine import Engine, writes
from bn_engine.monitor.drift.comparison import Comparison

BASELINE_ROWS, WINDOW_ROWS = 10_000, 1000


class Window(NamedTuple):
    kind: str
    table: str
    rows: Floats
    columns: list[int]  # the spoiled ones, or all
    reasons: set[str]  # the right ones; none for a harmless window


def windows_of(table: str, normal: Floats, rest: Floats, repeats: int, rng: Rng) -> Iterator[Window]:
    """Each fault takes the columns that it applies to in turn."""
    every_column = [*range(normal.shape[1])]

    def fresh() -> Floats:
        return rest[rng.choice(len(rest), WINDOW_ROWS, replace=False)]

    def plain_and_wild(kind: str, rows: Floats, columns: list[int], reasons: set[str]) -> Iterator[Window]:
        yield Window(kind, table, rows, columns, reasons)
        yield Window(kind, table, with_wild_value(rows, columns[0], rng), columns, reasons)

    for repeat in range(repeats):
        for kind, fault in FAULTS.items():
            suitable = [column for column in every_column if fault.applies_to(normal[:, column])]
            rows, column = fresh(), suitable[repeat % len(suitable)]
            rows[:, column] = fault.spoil(rows[:, column], normal[:, column], rng)
            yield from plain_and_wild(kind, rows, [column], fault.reasons)
        rows, pair = fresh(), [repeat % 4, repeat % 4 + 1]  # two flags side by side would hardly change
        rows[:, pair] = rows[:, pair[::-1]]
        yield from plain_and_wild("two columns swapped", rows, pair, MOVED)
        for kind, vary in HARMLESS.items():
            yield from (Window(kind, table, vary(fresh(), rng), every_column, set()) for _ in range(2))


def served(engine: Engine, normal: Floats, rows: Floats) -> Comparison:
    """Fit a new layer, serve the rows in a few batches, and read its report from the store."""
    engine.create("judged", num_features=normal.shape[1], averaging="exact", missing="skip")
    engine.observe("judged", normal)
    engine.put_baseline("judged", normal)
    for batch in np.array_split(rows, 7):
        engine.infer("judged", batch)
    channels = engine.reports.drift("judged").channels
    engine.commit(writes.delete("judged"))
    return channels


def public_tables(engine: Engine, folder: Path, repeats: int, rng: Rng, *, with_evidently: bool) -> None:
    peer = [servers.environment("evidently") / "bin/python", servers.PEERS / "evidently_judge.py"]
    subprocess.run([*peer, "tables", folder], check=True)
    normal: dict[str, Floats] = {}
    windows: list[Window] = []
    for table, rows in np.load(folder / "tables.npz").items():
        normal[table], rest = np.split(rng.permutation(rows), [BASELINE_ROWS])
        windows += windows_of(table, normal[table], rest, repeats, rng)
    theirs = [False] * len(windows)
    if with_evidently:
        arrays: dict[str, Any] = normal | {str(number): each.rows for number, each in enumerate(windows)}
        np.savez(folder / "windows.npz", **arrays)
        (folder / "windows.json").write_text(json.dumps([(each.table, each.columns) for each in windows]))
        subprocess.run([*peer, "judge", folder], check=True)
        theirs = json.loads((folder / "verdicts.json").read_text())
    counts: dict[str, Counter[str]] = {}
    for window, their_verdict in zip(windows, theirs, strict=True):
        channels = served(engine, normal[window.table], window.rows)
        reasons = {reason for column in window.columns for reason in channels.reasons_of(column)}
        for row in (window.kind, "**all faulty**" if window.reasons else "**all harmless**"):
            tally = {
                "windows": 1,
                "ours": bool(reasons),
                "right": bool(reasons & window.reasons),
                "theirs": their_verdict,
            }
            counts.setdefault(row, Counter()).update({name: int(count) for name, count in tally.items()})
    print("| traffic | windows | flagged | for a right reason | flagged by Evidently |\n|---|--:|--:|--:|--:|")
    for row in [*FAULTS, "two columns swapped", "**all faulty**", *HARMLESS, "**all harmless**"]:
        found = counts[row]
        cells = [found["windows"], found["ours"], found["right"] or "", found["theirs"] if with_evidently else ""]
        print(f"| {row} | {' | '.join(map(str, cells))} |")


def generated_columns(engine: Engine, repeats: int, rng: Rng) -> None:
    """Unchanged traffic. Every trial has a baseline of its own, and a flag on any channel counts."""
    shapes = [(10, 8), (100, 8), (1000, 8), (30_000, 8), (1_000_000, 2), (10, 500), (1000, 500)]
    print(f"\n| false alarms in {repeats} trials | {' | '.join(f'{rows:,} × {width}' for rows, width in shapes)} |")
    print(f"|---{'|--:' * len(shapes)}|")
    for name, draw in DISTRIBUTIONS.items():
        alarms = [
            sum(
                served(engine, draw(rng, (BASELINE_ROWS, shape[1])), draw(rng, shape)).drifted.any()
                for _ in range(repeats)
            )
            for shape in shapes
        ]
        print(f"| {name} | {' | '.join(map(str, alarms))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=10, help="of each kind on each table")
    parser.add_argument("--trials", type=int, default=10, help="of each generated case")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--without-evidently", action="store_true", help="which takes most of the time")
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    with tempfile.TemporaryDirectory() as folder, Engine(f"{folder}/store.db", device="cpu") as engine:
        public_tables(engine, Path(folder), arguments.repeats, rng, with_evidently=not arguments.without_evidently)
        generated_columns(engine, arguments.trials, rng)


if __name__ == "__main__":
    main()
