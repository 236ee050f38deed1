"""`bnserve fit` beside pandas' read_csv with scikit-learn's StandardScaler, on one generated CSV.

    python -m benchmarks.fit [--megabytes 1000] [--repeats 3]

Each is timed as a whole command, imports included. The file is in the page cache for both.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import servers
from benchmarks.load import BOTH_CORES, Request

BNSERVE = [sys.executable, "-m", "bn_cli"]
TOLERANCE = 1e-10

# Both are programs of their own. A child's peak memory starts at its parent's, so this process stays small.
GENERATE = """
import sys, numpy as np, pyarrow as pa, pyarrow.csv
rng, rows = np.random.default_rng(0), 20_000
with open(sys.argv[1], "wb") as file:
    while file.tell() < int(sys.argv[2]) * 1_000_000:
        columns = {"label": pa.array(rng.choice(["north", "south", "east", "west"], rows))}
        for i in range(20):
            values = rng.normal(10.0 ** (i % 5), 10.0 ** (i % 3), rows).round(6)
            columns[f"x{i}"] = pa.array(values, mask=rng.random(rows) < (0.02 if i % 4 == 0 else 0))
        options = pyarrow.csv.WriteOptions(include_header=not file.tell(), quoting_style="none", quoting_header="none")
        pyarrow.csv.write_csv(pa.table(columns), file, options)
"""
PANDAS = """
import json, sys, pandas
from sklearn.preprocessing import StandardScaler
scaler = StandardScaler().fit(pandas.read_csv(sys.argv[1]).select_dtypes("number"))
print(json.dumps({"running_mean": scaler.mean_.tolist(), "running_var": scaler.var_.tolist()}))
"""


class Run(NamedTuple):
    wall: float
    cpu: float
    peak_mib: float
    output: bytes


def run(command: Sequence[str | Path], statuses: Sequence[int] = (0,)) -> Run:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=_environment()) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in statuses:
        raise SystemExit(f"a command failed with status {process.returncode}")
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Run(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak, output)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time bnserve fit beside pandas and scikit-learn.")
    parser.add_argument("--megabytes", type=int, default=1000, help="The size of the CSV. Default: 1000.")
    parser.add_argument("--repeats", type=int, default=3, help="Runs of each, alternating. Default: 3.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bn-fit-") as folder, servers.service(BOTH_CORES) as server:
        table, url = Path(folder) / "table.csv", ["--url", f"http://127.0.0.1:{server.port}"]
        run([sys.executable, "-c", GENERATE, table, str(arguments.megabytes)])
        ours, theirs = [], []
        for repeat in range(max(arguments.repeats, 1)):
            ours.append(run([*BNSERVE, "fit", f"fit-{repeat}", table, "--variance", "biased", *url]))
            theirs.append(run([sys.executable, "-c", PANDAS, table]))
        transform = run([*BNSERVE, "transform", "fit-0", table, "-o", Path(folder) / "out.csv", *url])
        layer, size = json.loads(Request(server.port, "/v1/layers/fit-0").send("GET")[1]), table.stat().st_size

    print(f"{size / 1e6:.0f} MB, 20 numeric columns and a label, {os.cpu_count()} cores; median of {len(ours)}\n")
    print("| command | wall s | CPU s | peak MiB |\n|---|---|---|---|")
    for name, runs in {
        "bnserve fit": ours,
        "read_csv, StandardScaler": theirs,
        "bnserve transform": [transform],
    }.items():
        cpu, peak = statistics.median(r.cpu for r in runs), max(r.peak_mib for r in runs)
        print(f"| {name} | {_wall(runs):.2f} | {cpu:.2f} | {peak:.0f} |")
    difference = max(
        abs(found / expected - 1)
        for field, vector in json.loads(theirs[0].output).items()
        for found, expected in zip(layer[field], vector, strict=True)
    )
    print(
        f"\nfit is {_wall(theirs) / _wall(ours):.2f}x as fast; statistics differ by at most {difference:.1e} (relative)"
    )
    if not difference <= TOLERANCE:
        raise SystemExit(f"that is more than {TOLERANCE}")


def _wall(runs: list[Run]) -> float:
    return statistics.median(r.wall for r in runs)


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("BN_")}


if __name__ == "__main__":
    main()
