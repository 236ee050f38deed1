"""The guide's scikit-learn model in production, with steps of two seconds."""

import re
import time
from pathlib import Path

import numpy as np
import pytest

from bn_cli import main
from bn_client import Client
from tests.support.programs import eventually
from tests.support.server import Server

GUIDE = (Path(__file__).parents[2] / "docs/guides/tables.md").read_text()
PAGE = GUIDE.split("## A scikit-learn model in production")[1].replace("3600", "2")


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_page_does_what_it_says(tmp_path, monkeypatch, capsys):
    data, fit, deploy, fault, retrain, go_back = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    with Server(tmp_path) as server:
        monkeypatch.setenv("BN_URL", server.url)
        page = {"client": Client()}
        exec(data, page)
        page["may"].to_parquet("may.parquet")
        assert main(["backtest", "may.parquet", "--time", "departed", "--step", "2s"]) == 0
        exec(fit, page)
        client, rows = page["client"], page["flights"](1)[page["FEATURES"]]
        assert client.drift("delay").samples == 0
        exec(deploy, page)
        in_may = page["model"].predict(rows)
        eventually(lambda: client.drift("delay", snapshot="2013-05").samples or client.drift("delay").samples)
        time.sleep(4)
        assert client.incidents() == []

        exec(fault, page)
        eventually(lambda: {each.name for each in client.incidents(open=True)} == {"delay", "delay-predicted"})
        assert main(["incidents", "--open"]) == 0
        assert "distance has risen" in capsys.readouterr().out

        deployed = page["model"]
        exec(retrain, page)
        assert {each.name for each in client.incidents(open=True)} == {"delay", "delay-predicted"}  # May's, as pinned
        np.testing.assert_allclose(client.get("delay").running_mean, page["june"][page["FEATURES"]].mean())
        assert np.array_equal(deployed.predict(rows), in_may)
        assert not np.allclose(page["model"].predict(rows), in_may)

        exec(go_back, page)
        np.testing.assert_allclose(client.infer("delay", rows), page["model"][0].transform(rows))
        server.kill()
        assert np.array_equal(page["joblib"].load("2013-05.joblib").predict(rows), in_may)
