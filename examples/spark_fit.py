"""Fit a layer to a table that no one machine holds, with Spark.

    python -m examples.spark_fit NAME data/ [--time COLUMN --step SECONDS] [--by COLUMN]

The executors summarize the partitions and add the summaries up, so they need the client with its extra `tables`.
Only the driver calls the service, once. So a task that Spark runs twice counts once, and a failed job changes nothing.
"""

import argparse
import operator
from collections.abc import Iterator
from itertools import islice
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, Row, SparkSession, functions
from pyspark.sql.pandas.types import to_arrow_schema

from bn_client import Client, Summary, summarize

ROWS_AT_ONCE = 100_000


def summarize_on_executors(table: DataFrame, **options: Any) -> Summary:
    time = options.get("time")
    if time and dict(table.dtypes)[time] == "timestamp":  # a Row would give it in the executor's own zone
        table = table.withColumn(time, functions.unix_seconds(time))
        options["time_format"] = "%s"
    schema = to_arrow_schema(table.schema)

    def of_partition(rows: Iterator[Row]) -> Iterator[Summary]:
        while batch := [row.asDict() for row in islice(rows, ROWS_AT_ONCE)]:
            yield summarize(pa.Table.from_pylist(batch, schema), **options)

    summary: Summary = table.rdd.mapPartitions(of_partition).treeReduce(operator.add)
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit a layer to Parquet files with Spark.")
    parser.add_argument("name")
    parser.add_argument("files", help="A folder, or a quoted pattern.")
    parser.add_argument("--time", metavar="COLUMN")
    parser.add_argument("--step", type=int, metavar="SECONDS")
    parser.add_argument("--time-format", metavar="FORMAT")
    parser.add_argument("--zone")
    parser.add_argument("--by", metavar="COLUMN")
    arguments = parser.parse_args()
    options = {option: getattr(arguments, option) for option in ("time", "step", "time_format", "zone", "by")}
    with SparkSession.builder.appName("fit a scaler").getOrCreate() as spark:
        table = spark.read.parquet(arguments.files)
        summary = summarize_on_executors(table, **options)
    with Client() as client:
        layer = client.fit(arguments.name, summary, replace=True)
    print(f"Fitted {layer.name} to {summary.rows:,} rows; it is at version {layer.version}.")


if __name__ == "__main__":
    main()
