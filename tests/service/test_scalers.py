"""Standard scaling against scikit-learn, decay against pandas, and the sign of a layer that was never fitted."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import StandardScaler

from bn_engine import Engine, Shard
from tests.support.api import ok, refused

STANDARD = {"scaling": "standard", "averaging": "exact", "variance": "biased", "missing": "skip"}


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("scale", [1e-12, 1e-4, 1, 1e12])
def test_standard_scaling_equals_scikit_learn(tmp_path, rng, scale, fused):
    x = np.column_stack([rng.normal(3, 1, 500), np.full(500, 0.1), np.zeros(500), rng.exponential(size=500)]) * scale
    x[::7, 3] = np.nan
    later, scaler = np.nan_to_num(x[:50]) + rng.normal(size=(50, 4)) * scale, StandardScaler().fit(x)
    with Engine(tmp_path / "store.db", device="cpu", fused_kernels=fused) as engine:
        engine.create("x", num_features=4, **STANDARD)
        engine.observe("x", x[:123])
        np.testing.assert_allclose(
            engine.train("x", x[123:]), StandardScaler().fit_transform(x[123:]), atol=1e-9 * max(scale, 1)
        )
        np.testing.assert_allclose(engine.infer("x", later), scaler.transform(later), rtol=1e-9)
        np.testing.assert_allclose(engine.inverse("x", scaler.transform(later)), later, rtol=1e-9)
        gradient = engine.backward("x", later, np.ones((50, 4)), training=False).grad_input
        np.testing.assert_allclose(gradient[0], 1 / scaler.scale_, rtol=1e-9)
        for _ in ("against the statistics", "against a baseline"):
            assert not engine.compare("x", x).drifted and engine.compare("x", x).channels.worst_score < 1e-3
            moved = engine.compare("x", x + np.array([2 * scaler.scale_[0], 0, 0, 0])).channels
            assert (moved.drifted.tolist(), moved.mean_shift[0]) == ([True, False, False, False], pytest.approx(2))
            engine.put_baseline("x", x)


def test_the_gradient_of_standard_training_is_torchs(tmp_path, rng):
    x, upstream = torch.tensor(rng.normal(size=(9, 2)) * 1e-6, requires_grad=True), rng.normal(size=(9, 2))
    ((x - x.mean(0)) / x.std(0, correction=0)).backward(torch.tensor(upstream))
    with Engine(tmp_path / "store.db") as engine:
        engine.create("x", num_features=2, **STANDARD)
        np.testing.assert_allclose(engine.backward("x", x.detach().numpy(), upstream).grad_input, x.grad, rtol=1e-9)


@pytest.mark.parametrize(("offset", "half_life"), [(0, 0.5), (0, 20), (1.7e9, 20), (5, 1e12)])
def test_decay_row_by_row_equals_pandas(new_layer, rng, offset, half_life):
    x = rng.normal(offset, 1, (60, 2))
    x[::5, 1] = np.nan
    layer, expected = (
        new_layer(2, averaging="decay", half_life=half_life, missing="skip"),
        pd.DataFrame(x).ewm(halflife=half_life, ignore_na=True),
    )
    for row in x:
        ok(layer.post("observe", row))
    document = layer.document()
    np.testing.assert_allclose(document["running_mean"], expected.mean().iloc[-1], rtol=1e-12)
    np.testing.assert_allclose(
        document["running_var"], expected.var(bias=True).iloc[-1], rtol=1e-6 if offset > 9 else 1e-10
    )
    assert document["config"]["variance"] == "biased"


@pytest.mark.parametrize("seen", [7, 5 * 10**9])
def test_a_batch_and_its_shards_take_the_same_share(tmp_path, rng, seen):
    x, factor = rng.normal(4, 2, (40, 1)), 2 ** (-1 / 100)
    share = (1 - factor**40) / (1 - factor ** (seen + 40))
    with Engine(tmp_path / "store.db") as engine:
        for name in "ab":
            engine.create(name, num_features=1, averaging="decay", half_life=100)
            engine.merge(name, [Shard(seen, [1.0], [3.0])])
        engine.observe("a", x)
        engine.merge("b", [Shard(len(part), part.mean(0), part.var(0)) for part in (x[:9], x[9:])])
        mean = 1 + share * (x.mean() - 1)
        var = (1 - share) * (3 + (1 - mean) ** 2) + share * ((x - mean) ** 2).mean()
        for name in "ab":
            np.testing.assert_allclose(engine.layer(name).state.table[:2, 0], [mean, var], rtol=1e-11)


@pytest.mark.parametrize(
    "config",
    [
        {"averaging": "decay"},
        {"half_life": 5},
        {"averaging": "decay", "half_life": 0},
        {"averaging": "decay", "half_life": "5"},
        {"averaging": "decay", "half_life": 5, "variance": "unbiased"},
    ],
)
def test_a_wrong_decay_is_refused(http, config):
    refused(http.put("/v1/layers/never", json={"num_features": 1, **config}), 422, "invalid_value")


def test_an_import_under_decay_needs_its_count(new_layer):
    assert "count" in refused(new_layer(averaging="decay", half_life=5).put("state", {"running_mean": [1]}), 422)


def test_an_answer_says_how_many_channels_were_never_fitted(new_layer, http):
    layer = new_layer(3, **STANDARD)
    assert layer.post("infer", [[250, 1, 1]]).headers["BN-Unfitted"] == "3"
    assert layer.post("observe", [[1, None, 1]], normalize=True).headers["BN-Unfitted"] == "1"
    tensor = {"name": "x", "datatype": "FP64", "shape": [1, 3], "data": [1, 2, 3]}
    assert http.post(f"/v2/models/{layer.name}/infer", json={"inputs": [tensor]}).headers["BN-Unfitted"] == "1"
    ok(layer.put("state", {"running_mean": [0, 0, 0], "count": 5}))
    assert "BN-Unfitted" not in ok(layer.post("infer", [[250, 1, 1]])).headers


@pytest.mark.parametrize("constant", [0.1, 5.0, 1e6 + 0.1])
def test_a_standard_scaler_starts_from_its_first_batch_and_a_constant_stays_one(new_layer, constant):
    layer = new_layer(scaling="standard")
    for rows in range(2, 40):
        ok(layer.post("observe", {"data": [[constant]] * rows}))
        assert ok(layer.post("infer", {"data": [constant + 1]})).json()["data"] == [pytest.approx(1)]
