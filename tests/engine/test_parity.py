"""The engine against torch, ONNX, scikit-learn and the textbook, on every backend."""

import warnings

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import StandardScaler

from bn_core.arrays import BFLOAT16
from bn_engine import InvalidInput, writes
from tests.support.oracle import as_float64, assert_close, torch_layer, train_output


def set_state(engine, name, **fields):
    engine.commit(writes.update(name, writes.importing(fields)))


@pytest.mark.parametrize("momentum", [0.1, 0.7, None])
@pytest.mark.parametrize("shape", [(7, 5), (4, 3, 6), (3, 4, 5, 2), (2, 3, 2, 3, 4)])
def test_several_steps_equal_torch_state_included(engine, rng, shape, momentum):
    reference = torch_layer(shape, momentum=momentum, eps=1e-3)
    with torch.no_grad():
        reference.weight.copy_(as_float64(rng.normal(size=shape[1])))
        reference.bias.copy_(as_float64(rng.normal(size=shape[1])))
    engine.create("a", num_features=shape[1], momentum=momentum, eps=1e-3)
    set_state(engine, "a", weight=reference.weight.detach(), bias=reference.bias.detach())
    for step in range(5):
        x = rng.normal(step, step + 1, shape)
        assert_close(engine.train("a", x), reference.train()(as_float64(x)), 1e-9)
        assert_close(engine.infer("a", x[:1]), reference.eval()(as_float64(x[:1])), 1e-9)
    state = engine.layer("a").state
    assert_close(state.running_mean, reference.running_mean, 1e-12)
    assert_close(state.running_var, reference.running_var, 1e-12)
    assert state.num_batches_tracked == reference.num_batches_tracked == 5


@pytest.mark.parametrize("rank", range(2, 9))
def test_every_rank_and_axis(engine, rng, rank):
    x = rng.normal(size=[2, 3, 2, 4, 2, 2, 3, 2][:rank])
    for axis in range(-rank, rank):
        engine.create(f"axis{axis}", num_features=x.shape[axis], axis=axis)
        expected = np.moveaxis(train_output(np.moveaxis(x, axis, 1)), 1, axis)
        assert_close(engine.train(f"axis{axis}", x), expected, 1e-9)


@pytest.mark.parametrize(
    ("given", "returned", "tolerance"),
    [
        (np.float16, np.float16, 1e-3),
        (BFLOAT16, BFLOAT16, 8e-3),
        (np.float32, np.float32, 1e-6),
        (">f4", np.float32, 1e-6),
        (np.uint8, np.float32, 1e-6),
        (np.int16, np.float32, 1e-6),
        (np.int32, np.float64, 1e-9),
        (np.uint64, np.float64, 1e-9),
    ],
)
def test_types_and_the_callers_array_is_left_alone(engine, rng, given, returned, tolerance):
    x = rng.uniform(0, 200, (50, 3, 4)).astype(given)
    before = x.copy()
    engine.create("a", num_features=3)
    output = engine.train("a", x)
    assert output.dtype == returned
    assert_close(output, train_output(x), tolerance)
    assert x.tobytes() == before.tobytes()


@pytest.mark.parametrize("missing", ["error", "skip"])
@pytest.mark.parametrize("shape", [(300_000, 2), (3, 2, 100_000)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-9)])
@pytest.mark.parametrize(("mean", "outlier"), [(1e6, None), (0, 1e7), (1e6, 0)])
def test_a_large_mean_or_an_outlier_first_costs_no_digits(engine, rng, mean, outlier, dtype, tolerance, shape, missing):
    x = (rng.normal(size=shape) + mean).astype(dtype)
    if outlier is not None:
        x.flat[0] = outlier
    engine.create("a", num_features=2, momentum=1, variance="biased", missing=missing)
    expected = train_output(x.astype(np.float64) - mean)  # centred, or the oracle itself would round
    assert_close(engine.train("a", x), expected, tolerance)
    assert_close(engine.infer("a", x), expected, tolerance)


def test_biased_variance_is_the_textbook_update(engine, rng):
    engine.create("a", num_features=4, variance="biased", momentum=0.3)
    mean, var = np.zeros(4), np.ones(4)
    for _ in range(4):
        x = rng.normal(2, 3, (6, 4))
        mu, sigma2 = x.sum(0) / 6, ((x - x.sum(0) / 6) ** 2).sum(0) / 6
        mean, var = 0.7 * mean + 0.3 * mu, 0.7 * var + 0.3 * sigma2
        assert_close(engine.train("a", x), (x - mu) / np.sqrt(sigma2 + 1e-5), 1e-12)
    assert_close(engine.layer("a").state.table[:2], np.array([mean, var]), 1e-12)


@pytest.fixture(scope="module")
def onnx_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases("BatchNormalization")


def test_onnx_conformance_cases(engine, onnx_cases):
    assert len(onnx_cases) == 4
    for case in onnx_cases:
        attributes = {a.name: a.f or a.i for a in case.model.graph.node[0].attribute}
        [((x, weight, bias, mean, var), expected)] = case.data_sets
        # ONNX's momentum weights the old state.
        options = {"eps": attributes.get("epsilon", 1e-5), "momentum": 1 - attributes.get("momentum", 0.9)}
        engine.create(case.name, num_features=x.shape[1], variance="biased", **options)
        set_state(engine, case.name, weight=weight, bias=bias, running_mean=mean, running_var=var)
        output = (engine.train if attributes.get("training_mode") else engine.infer)(case.name, x)
        for actual, wanted in zip((output, *engine.layer(case.name).state.table[:2]), expected, strict=False):
            assert_close(actual, wanted, 1e-5)


@pytest.mark.parametrize("holes", [0, 0.3])
def test_exact_equals_standard_scaler_however_it_is_batched(engine, rng, holes):
    x = load_breast_cancer().data
    x[rng.random(x.shape) < holes] = np.nan
    scaler = StandardScaler().fit(x)
    engine.create("a", num_features=30, averaging="exact", variance="biased", missing="skip", eps=1e-30)
    for part in np.split(x, [1, 2, 5, 100, 101, 400]):
        engine.observe("a", part)
    layer = engine.layer("a")
    np.testing.assert_allclose(layer.state.table[:2], [scaler.mean_, scaler.var_], rtol=1e-12)
    np.testing.assert_array_equal(layer.state.fields(layer.config)["count"], scaler.n_samples_seen_)
    assert_close(engine.infer("a", x), scaler.transform(x), 1e-9)
    assert_close(engine.inverse("a", scaler.transform(x)), x, 1e-9)


def test_a_channel_with_too_few_values_keeps_its_statistics_and_counters(engine):
    engine.create("a", num_features=3, missing="skip", init="first_batch")
    output = engine.train("a", [[1, 5, np.nan], [3, np.nan, np.nan]])
    assert_close(output, np.array([[-1, 0, np.nan], [1, np.nan, np.nan]]), 1e-5)
    engine.train("a", [[1, 5, np.nan], [3, 7, np.nan]])
    layer = engine.layer("a")
    fields = layer.state.fields(layer.config)
    assert [fields[key].tolist() for key in ("running_mean", "count", "batches")] == [[2, 6, 0], [4, 2, 0], [2, 1, 0]]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(9, 4), (3, 4, 5, 2), (2, 4, 40_000)])
def test_gradients_and_sgd_equal_autograd(engine, rng, shape, training):
    reference = torch_layer(shape)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.01)
    engine.create("a", num_features=4)
    for _ in range(3):
        x, upstream = rng.normal(3, 2, shape), rng.normal(size=shape)
        engine.train("a", x)
        reference.train()(as_float64(x))
        inputs = as_float64(x).requires_grad_()
        optimizer.zero_grad()
        statistics = (None, None) if training else (reference.running_mean, reference.running_var)
        torch.nn.functional.batch_norm(inputs, *statistics, *reference.parameters(), training).backward(
            as_float64(upstream)
        )
        gradients = engine.backward("a", x, upstream, training=training)
        for actual, wanted in zip(gradients, (inputs, reference.weight, reference.bias), strict=True):
            assert_close(actual, wanted.grad, 1e-8)
        optimizer.step()
        engine.commit(writes.update("a", writes.stepping(*gradients[1:], 0.01)))
    assert_close(engine.layer("a").state.weight, reference.weight, 1e-8)
    assert_close(engine.layer("a").state.bias, reference.bias, 1e-8)


def test_missing_values_get_no_gradient(engine, rng):
    engine.create("a", num_features=1, missing="skip")
    x, upstream = rng.normal(size=(2, 8, 1))
    x[[0, 5]] = upstream[5] = np.nan
    present = ~np.isnan(x[:, 0])
    whole, dense = engine.backward("a", x, upstream), engine.backward("a", x[present], upstream[present])
    assert_close(whole.grad_input[present], dense.grad_input, 1e-12)
    assert not whole.grad_input[~present].any()
    assert_close(whole.grad_weight, dense.grad_weight, 1e-12)
    upstream[1] = np.nan
    with pytest.raises(InvalidInput, match="grad_output is missing at row 1"):
        engine.backward("a", x, upstream)


def test_an_output_that_overflows_its_type_is_refused_before_the_commit(engine):
    engine.create("a", num_features=2)
    set_state(engine, "a", weight=[1, 1e5])
    x = np.array([[1, 1], [3, 3]], np.float16)
    for call in (engine.train, engine.infer):
        with pytest.raises(InvalidInput, match="row 0, channel 1 would overflow float16"):
            call("a", x)
    assert engine.layer("a").version == 1
    assert engine.infer("a", x, clip=5)[:, 1].tolist() == [5, 5]
    set_state(engine, "a", weight=[1, 6e4])  # beyond the quick bound, but it fits
    assert engine.train("a", x)[1, 1] == 60000


def test_values_too_large_to_square_are_served_but_not_learnt(engine):
    engine.create("a", num_features=1)
    x = np.array([[-1e200], [1e200]])
    assert_close(engine.infer("a", x), x / np.sqrt(1 + 1e-5), 1e-12)
    with pytest.raises(InvalidInput, match="variance would overflow"):
        engine.train("a", x)
