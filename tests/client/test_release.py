"""What the release left with its users: their pickles, and their deployed clients."""

import base64
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support.api import unique_name
from tests.support.programs import require_program

RELEASE = "92b0514"
ROOT = Path(__file__).parents[2]
# The table that the release fitted the layer `released` to, by shop and with the biased variance.
TABLE = pd.DataFrame({"shop": ["a", "b"] * 40, "x": [1.0, 11.0, 3.0, 13.0] * 20, "y": [10.0, 10.0, 30.0, 30.0] * 20})
ROW = pd.DataFrame({"x": [7 + 26**0.5], "y": [40.0]})  # 1 σ and 2 σ above the table's means

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def released(name):
    return pickle.loads(base64.decodebytes((Path(__file__).with_name("pickles") / f"{name}.b64").read_bytes()))


def test_pickled_local_layers_scale_without_a_server():
    with released("local-layer") as layer, released("keyed-local-layer") as keyed:
        np.testing.assert_allclose(layer.infer(ROW, record=False), [[1, 2]])
        assert keyed.infer({"shop": "b", "x": 15, "y": 0}, record=False) == {"shop": "b", "x": 3, "y": -2}


@pytest.mark.parametrize("kind", ["local-scaler", "remote-scaler"])
def test_pickled_scalers_scale_and_report_to_a_new_server(client, server, kind):
    client.fit("released", TABLE, by="shop", variance="biased", replace=True)
    scaler = released(kind).set_params(url=server.url, record=True)
    before = sum(pin.samples for pin in client.drift("released").pins)
    np.testing.assert_allclose(scaler.transform(ROW), [[1, 2]])
    assert kind == "remote-scaler" or scaler.layer_.flush()
    assert sum(pin.samples for pin in client.drift("released").pins) == before + 1
    np.testing.assert_allclose(scaler.inverse_transform([[1, 2]]), ROW)


def test_the_released_client_works_against_this_server(server, tmp_path):
    archive = subprocess.run([require_program("git"), "archive", RELEASE, "bn_client"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASE}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    program = f"""
import numpy as np, pandas as pd, bn_client
assert bn_client.__file__.startswith({str(tmp_path)!r})
client, name, rng = bn_client.Client({server.url!r}), {unique_name()!r}, np.random.default_rng(0)
times = np.arange(4000) * 360 + 1_700_000_000
table = pd.DataFrame({{"at": times, "shop": ["a", "b"] * 2000, "x": rng.normal(5, 2, 4000)}})
fitted = client.fit(name, table, time="at", step=86_400, by="shop", snapshot="prod")
assert fitted.document["usual"]["feeds"] == 3
assert client.fit(name, table, time="at", by="shop", step=86_400).version == 2
rows = table[["shop", "x"]][:100]
with client.local(name, by="shop", snapshot="prod", source="app") as local:
    assert np.allclose(local.infer(rows).x, client.infer_by(name, rows, "shop", snapshot="prod").x) and local.flush()
assert client.drift(name).samples == 200 and client.compare(name, rows[["x"]] * 100).unusual
assert client.train(name, [[1.0], [3.0]]).tolist() == [[-1], [1]] and client.rollback(name, "prod").version == 4
assert {{feed.key for feed in client.alarm(name).feeds}} == {{None, "a", "b"}} and client.incidents(name) == []
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
