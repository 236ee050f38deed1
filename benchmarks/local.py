"""A local layer, with recording on, beside scikit-learn's StandardScaler.

    python -m benchmarks.local [--columns 20] [--rounds 7]

It counts this process's CPU time, so the reporting thread's work is included.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.preprocessing import StandardScaler

from benchmarks import servers
from benchmarks.load import BOTH_CORES
from bn_client import Client
from bn_client.sklearn import LocalScaler

_SECONDS_A_ROUND = 0.3
_MANY_ROWS = 1_000_000


class Case(NamedTuple):
    ours: Callable[[], object]
    theirs: Callable[[], object]


def seconds_a_call(call: Callable[[], object]) -> float:
    start, calls, batch = time.process_time(), 0, 1
    while time.process_time() - start < _SECONDS_A_ROUND:
        for _ in range(batch):
            call()
        calls += batch
        batch = min(2 * batch, 1000)
    return (time.process_time() - start) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a local layer beside scikit-learn's StandardScaler.")
    parser.add_argument("--columns", type=int, default=20, help="Default: 20.")
    parser.add_argument("--rounds", type=int, default=7, help="Of each, alternating. Default: 7.")
    arguments = parser.parse_args()
    many = np.random.default_rng(0).normal(50, 10, (_MANY_ROWS, arguments.columns))
    frame = pd.DataFrame(many).add_prefix("x")
    holes = np.where(many > 70, np.nan, many)
    row, record = many[:1], frame.iloc[0].to_dict()
    of_arrays, of_frames = StandardScaler().fit(many), StandardScaler().fit(frame)
    with servers.service(BOTH_CORES) as server, Client(f"http://127.0.0.1:{server.port}") as client:
        client.fit("named", frame, variance="biased")
        client.fit("nameless", many, variance="biased")
        layer, scaler = client.local("named"), LocalScaler("nameless", client.url).fit(row)
        np.testing.assert_allclose(layer.infer(many), of_arrays.transform(many), atol=1e-9)
        cases = {
            "one row": Case(lambda: layer.infer(row), lambda: of_arrays.transform(row)),
            "one record, against one row": Case(lambda: layer.infer(record), lambda: of_arrays.transform(row)),
            "one row, by `LocalScaler`": Case(lambda: scaler.transform(row), lambda: of_arrays.transform(row)),
            "a million rows": Case(lambda: layer.infer(many), lambda: of_arrays.transform(many)),
            "the same, 2% missing": Case(lambda: layer.infer(holes), lambda: of_arrays.transform(holes)),
            "the same, as a pandas frame": Case(lambda: layer.infer(frame), lambda: of_frames.transform(frame)),
        }
        print("| input | local layer, µs | scikit-learn, µs | times as fast |\n|---|--:|--:|--:|")
        for label, case in cases.items():
            rounds = [(seconds_a_call(case.ours), seconds_a_call(case.theirs)) for _ in range(arguments.rounds)]
            ours, theirs = (1e6 * statistics.median(times) for times in zip(*rounds, strict=True))
            print(f"| {label} | {ours:,.1f} | {theirs:,.1f} | {theirs / ours:.2f} |", flush=True)
        layer.close()
        scaler.layer_.close()
        if layer.rows_dropped or scaler.layer_.rows_dropped:
            raise SystemExit(f"rows went unreported: {layer.last_error or scaler.layer_.last_error}")


if __name__ == "__main__":
    main()
