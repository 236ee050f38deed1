"""What categories and deliveries cost, each beside the same work without them."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks import fit, servers
from benchmarks.load import BOTH_CORES, Request

_FEATURES, _CATEGORIES, _CONNECTIONS, _ROUNDS = 20, 5, 16, 9

# A program of its own, since a child's peak memory starts at its parent's.
_GENERATE = """
import sys, numpy as np, pyarrow as pa, pyarrow.compute, pyarrow.csv
rng, rows, ids = np.random.default_rng(0), int(sys.argv[2]), int(sys.argv[3])
columns = {"when": 1_600_000_000 + np.arange(rows) * 30 * 86_400 // rows, "kind": rng.choice(list("abcdef"), rows)}
columns["id"] = pa.compute.binary_join_element_wise("id", pa.array(rng.permutation(rows) % ids).cast("string"), "")
pyarrow.csv.write_csv(pa.table(columns | {f"x{i}": rng.normal(size=rows).round(3) for i in range(5)}), sys.argv[1])
"""


def record_with_categories() -> float:
    """Return the server's time for one record with categories, over its time without them."""
    import numpy as np  # only now, so that this process is small while it measures the commands' memory
    import pandas as pd

    from benchmarks import paired, wires
    from bn_client import Client

    rng, rows = np.random.default_rng(0), 3000
    numbers = pd.DataFrame(rng.normal(size=(rows, _FEATURES))).add_prefix("feature")
    table = numbers.assign(**{f"kind{x}": rng.choice(["north", "south", "east"], rows) for x in range(_CATEGORIES)})
    with servers.service() as ours, servers.service() as plain:
        requests = []
        for server, own in ((ours, table), (plain, numbers)):
            with Client(f"http://127.0.0.1:{server.port}") as client:
                client.fit(
                    "t", own.assign(when=pd.date_range("2020", periods=rows, freq="min")), time="when", step=3600
                )
            body = json.dumps({"data": own[:1].to_dict("records")}).encode()
            requests.append(Request(server.port, "/v1/layers/t/infer", body, wires.JSON))
        return 1 / statistics.median(paired.ratios(requests[0], requests[1], _CONNECTIONS, _ROUNDS))


def commands(folder: Path, rows: int, ids: int) -> None:
    """Print a row for each command on one file. The store's size is that of a backup."""
    table, store, by_day = folder / "table.csv", folder / f"{ids}.db", ["--time", "when", "--step", "1d"]
    fit.run([fit.BNSERVE[0], "-c", _GENERATE, table, str(rows), str(ids)])
    with servers.service(BOTH_CORES, store=str(store)) as server:
        url = ["--url", f"http://127.0.0.1:{server.port}", "--json"]
        runs: dict[str, list[str | Path]] = {
            "`fit --time`, without the text": ["fit", "b", table, *by_day, "--exclude", "kind,id"],
            "`fit --time`": ["fit", "a", table, *by_day],
            "`fit`": ["fit", "c", table, "--exclude", "when"],
            "`check`": ["check", "a", table, "--exclude", "when"],
        }
        for title, arguments in runs.items():
            run = fit.run([*fit.BNSERVE, *arguments, *url], statuses=(0, 3))
            print(f"| {ids:,} | {title} | {run.wall:.1f} | {run.peak_mib:.0f} | |", flush=True)
        fit.run([*fit.BNSERVE, "backup", backup := folder / f"{ids}.backup", "--store", store])
    print(f"| {ids:,} | the store | | | {backup.stat().st_size >> 10} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    rows = parser.parse_args().rows
    print("| distinct ids | command | seconds | peak MiB | KiB |\n|--:|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for ids in (10_000, rows):
            commands(Path(folder), rows, ids)
    print(
        f"\nA record with {_CATEGORIES} categories takes {record_with_categories():.2f} times as long as one without."
    )


if __name__ == "__main__":
    main()
