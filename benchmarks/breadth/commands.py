"""A CSV file through the commands, each timed as a whole program."""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import pyarrow as pa
import pyarrow.csv

from benchmarks import fit, servers
from benchmarks.breadth.case import Case, sales
from bn_client import Client

_REWRITE = """
import sys, pandas
from sklearn.preprocessing import StandardScaler
table = pandas.read_csv(sys.argv[1])
numbers = table.select_dtypes("number").columns
table[numbers] = StandardScaler().fit_transform(table[numbers])
table.to_csv(sys.argv[2])
"""


def on_a_file(client: Client, _port: int, rows: int) -> Iterator[Case]:
    with servers.scratch() as home:
        file, by_day = home / "sales.csv", ["--time", "when", "--step", "1d"]
        pyarrow.csv.write_csv(pa.table(sales(rows)), file)

        def bnserve(*arguments: object) -> Callable[[], object]:
            url = [] if arguments[0] == "backtest" else ["--url", client.url]
            return partial(fit.run, [*fit.BNSERVE, *map(str, arguments), *url], statuses=(0, 3))

        reading = "pandas and scikit-learn's `fit`", partial(fit.run, [sys.executable, "-c", fit.PANDAS, file])
        yield Case("fit", bnserve("fit", "file", file, "--replace"), *reading)
        yield Case("fit --by", bnserve("fit", "shops", file, "--replace", "--by", "shop"), *reading)
        yield Case("fit --time", bnserve("fit", "days", file, "--replace", *by_day), *reading)
        yield Case("compare", bnserve("compare", "file", file), *reading)
        yield Case("check", bnserve("check", "days", file, "--exclude", "when"), *reading)
        yield Case("backtest, with a report", bnserve("backtest", file, *by_day, "-o", home / "report.html"), *reading)
        rewriting = partial(fit.run, [sys.executable, "-c", _REWRITE, file, home / "theirs.csv"])
        yield Case(
            "transform",
            bnserve("transform", "file", file, "-o", home / "ours.csv"),
            "the same, and `to_csv`",
            rewriting,
        )
        client.delete("days")
