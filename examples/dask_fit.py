"""Fit a layer to a table that no one machine holds, with Dask.

    python -m examples.dask_fit NAME "data/*.parquet" [--time COLUMN --step SECONDS] [--by COLUMN]

The workers summarize the partitions, and only summaries travel. A `dask.distributed.Client` picks a cluster.
"""

import argparse

import dask.dataframe as dd

from bn_client import Client


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit a layer to Parquet files with Dask.")
    parser.add_argument("name")
    parser.add_argument("files", help="A folder, or a quoted pattern.")
    parser.add_argument("--time", metavar="COLUMN")
    parser.add_argument("--step", type=int, metavar="SECONDS")
    parser.add_argument("--time-format", metavar="FORMAT")
    parser.add_argument("--zone")
    parser.add_argument("--by", metavar="COLUMN")
    arguments = parser.parse_args()
    options = {option: getattr(arguments, option) for option in ("time", "step", "time_format", "zone", "by")}
    table = dd.read_parquet(arguments.files)
    with Client() as client:
        layer = client.fit(arguments.name, table, replace=True, **options)
    print(f"Fitted {layer.name} to {layer.count.max():,} rows; it is at version {layer.version}.")


if __name__ == "__main__":
    main()
