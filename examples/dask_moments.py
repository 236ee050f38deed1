"""Fit a layer to a table that no one machine holds: Dask measures each partition, and one call merges them.

    python -m examples.dask_moments NAME "data/*.parquet"

Only moments travel: three numbers a column and partition. Under a `dask.distributed.Client` it runs on the cluster.
"""

import argparse

import dask
import dask.dataframe as dd
import pandas as pd

from bn_client import Client, LayerInfo, Shard


def measure(partition: pd.DataFrame) -> Shard:
    values = partition.astype("float64")
    mean, var = values.mean(), values.var(ddof=0)
    present = values.count() > 0  # a column without values has no moments, and its count of 0 gives them no weight
    return Shard(values.count(), mean.where(present, 0), var.where(present, 0), samples=len(values) or None)


def fit(client: Client, name: str, table: dd.DataFrame) -> LayerInfo:
    numeric = table.select_dtypes("number")
    shards = dask.compute(*map(dask.delayed(measure), numeric.to_delayed()))
    client.create(name, feature_names=list(numeric.columns), averaging="exact", missing="skip")
    # One update from the driver: a task that Dask runs twice is not counted twice, and a failed job changes nothing.
    return client.get(name, version=client.moments(name, shards))


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit a layer to Parquet files with Dask.")
    parser.add_argument("name")
    parser.add_argument("files", help="A folder, or a quoted pattern.")
    arguments = parser.parse_args()
    with Client() as client:
        layer = fit(client, arguments.name, dd.read_parquet(arguments.files))
    summary = {"count": layer.count, "mean": layer.running_mean, "std": layer.running_var**0.5}
    print(pd.DataFrame(summary, index=[repr(name) for name in layer.config["feature_names"]]))


if __name__ == "__main__":
    main()
