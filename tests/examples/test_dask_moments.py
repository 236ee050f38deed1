import sys

import numpy as np
import pandas as pd

from bn_client import Client
from examples import dask_moments
from tests.support.api import unique_name


def test_partitions_give_the_single_machine_result(server, rng, tmp_path, monkeypatch, capsys):
    frame = pd.DataFrame({"time": rng.normal(1e6, 1, 1000), "age": rng.integers(90, size=1000), "city": "Oslo"})
    frame["income"] = np.where((frame.index < 300) | (frame.index % 7 == 0), np.nan, rng.lognormal(10, 1, 1000))
    for start, end in [(0, 1), (1, 1), (1, 300), (300, 1000)]:  # one row, none, and a column without values
        frame[start:end].to_parquet(tmp_path / f"{start}-{end}.parquet", index=False)
    name = unique_name()
    monkeypatch.setenv("BN_URL", server.url)
    monkeypatch.setattr(sys, "argv", ["dask_moments", name, f"{tmp_path}/*.parquet"])

    dask_moments.main()

    numeric = frame.drop(columns="city")
    with Client() as client:
        layer = client.get(name)
        single = client.create(unique_name(), **layer.config).name
        client.observe(single, numeric)
        whole = client.get(single)
    assert (layer.version, layer.config["feature_names"]) == (1, ["time", "age", "income"])
    assert layer.count.tolist() == numeric.count().tolist()
    for mean, var in [(whole.running_mean, whole.running_var), (numeric.mean(), numeric.var())]:
        np.testing.assert_allclose(layer.running_mean, mean, rtol=1e-12)
        np.testing.assert_allclose(layer.running_var, var, rtol=1e-9)
    assert "income" in capsys.readouterr().out
