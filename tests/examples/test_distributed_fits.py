import os
import subprocess
import sys
from itertools import pairwise

import pytest

from bn_client import Client
from examples import dask_fit
from tests.support.api import unique_name
from tests.support.programs import require_program
from tests.support.sales import assert_knows_the_shops, sales
from tests.support.server import environment

FLAGS = ["--time", "when", "--step", "86400", "--by", "shop"]


@pytest.fixture
def table(tmp_path):
    """Saved in parts: one row, none, a column without values, and many more."""
    table, ends = sales(), [0, 1, 1, 30, *range(500, 6001, 500)]
    for number, (start, end) in enumerate(pairwise(ends)):
        part = table[start:end]
        part.assign(when=part.when.dt.tz_localize("UTC")).to_parquet(tmp_path / f"{number}.parquet", index=False)
    return table


def test_dask_gives_the_whole_tables_result_also_when_run_again(server, table, tmp_path, monkeypatch, capsys):
    name = unique_name()
    monkeypatch.setenv("BN_URL", server.url)
    monkeypatch.setattr(sys, "argv", ["dask_fit", name, f"{tmp_path}/*.parquet", *FLAGS])
    dask_fit.main()
    dask_fit.main()
    assert "to 6,000 rows; it is at version 2" in capsys.readouterr().out
    with Client() as client:
        assert_knows_the_shops(client, name, table)


@pytest.mark.slow
def test_spark_gives_the_whole_tables_result_in_any_zone(server, table, tmp_path):
    require_program("java")
    spark = {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_HOSTNAME": "localhost"}
    spark |= {"PYSPARK_SUBMIT_ARGS": "--master local[1] --conf spark.ui.enabled=false pyspark-shell"}
    settings = environment(url=server.url) | spark | {"TZ": "Asia/Tokyo", "PYTHONPATH": os.pathsep.join(sys.path)}
    name = unique_name()
    command = [sys.executable, "-m", "examples.spark_fit", name, f"{tmp_path}/*.parquet", *FLAGS]
    assert "to 6,000 rows" in subprocess.check_output(command, env=settings, text=True, timeout=300)
    with Client(server.url) as client:
        assert_knows_the_shops(client, name, table)
