import asyncio
import inspect
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

from bn_client import AsyncClient, BatchNormError, Client, Conflict, InvalidInput, NotFound, Shard
from bn_client.calls import layers as layer_plans
from tests.support.api import unique_name
from tests.support.oracle import as_float64, assert_close, torch_layer, train_output
from tests.support.programs import eventually


@pytest.fixture
def name(client):
    return client.create(unique_name(), 3).name


def test_importing_loads_nothing_heavy():
    heavy = {"torch", "service", "bn_engine", "pandas", "polars", "pyarrow"}
    script = f"import sys, bn_client; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_training_and_inference_follow_torch(client, name, rng):
    reference = torch_layer((4, 3, 5))
    for _ in range(3):
        x = rng.normal(7, 3, (4, 3, 5))
        assert_close(client.train(name, x), reference(as_float64(x)), 1e-10)
    layer = client.get(name)
    assert (layer.version, layer.num_batches_tracked, layer.count.tolist()) == (3, 3, [60] * 3)
    assert_close(layer.running_var, reference.running_var, 1e-12)
    output, version = client.forward(name, x, training=False)
    assert version == 3
    assert_close(output, reference.eval()(as_float64(x)), 1e-10)
    assert_close(client.inverse(name, output), x, 1e-10)
    assert np.array_equal(client.infer(name, x, clip=0.5), output.clip(-0.5, 0.5))


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-10), (torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)],
)
def test_a_tensor_comes_back_in_its_type(client, name, rng, dtype, tolerance):
    x = torch.tensor(rng.normal(size=(3, 8)), dtype=dtype, requires_grad=True).T
    output = client.train(name, x)
    assert (output.dtype, output.device) == (dtype, x.device)
    assert_close(output.double(), train_output(x.detach().double().numpy()), tolerance)
    assert client.backward(name, x, output).grad_input.dtype == dtype


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_tensor_comes_back_on_its_device(client, name):
    x = torch.ones(2, 3, device="cuda", dtype=torch.bfloat16)
    assert client.infer(name, x).device == x.device


@pytest.mark.parametrize(
    "arrange",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        lambda x: x.astype(">f8"),
        lambda x: x.astype(np.int64),
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: np.broadcast_to(x, x.shape),
    ],
)
def test_any_memory_layout_gives_the_same_answer(client, name, rng, arrange):
    x = rng.integers(100, size=(6, 3)).astype(float)
    output = client.train(name, arrange(x))
    assert output.flags.writeable
    assert_close(output, train_output(x), 1e-10)
    assert np.array_equal(client.backward(name, arrange(x), x).grad_input, client.backward(name, x, x).grad_input)


def test_one_sample_an_empty_batch_and_numpy_bfloat16(client, name):
    assert client.infer(name, np.ones(3)).shape == (3,)
    assert client.infer(name, np.ones((0, 3))).shape == (0, 3)
    assert client.infer(name, torch.ones(0, 3, dtype=torch.bfloat16)).shape == (0, 3)
    assert client.infer(name, np.ones((2, 3), ml_dtypes.bfloat16)).dtype == ml_dtypes.bfloat16


def test_a_body_of_many_pieces_arrives_whole(server, client, name, rng):
    async def send():
        async with AsyncClient(server.url) as client:
            return await client.train(name, x)

    x = rng.normal(size=(100_000, 3))
    for output in (client.train(name, x), asyncio.run(send())):
        assert_close(output, train_output(x), 1e-10)


@pytest.mark.parametrize(("cell", "cause"), [(None, "NaN, not None"), ("abc", "got text")])
def test_a_list_with_something_else_than_numbers_is_refused_with_the_cause(client, name, cell, cause):
    with pytest.raises(InvalidInput, match=cause):
        client.infer(name, [[1.0, 2.0, cell]])


def test_masked_values_are_missing(client):
    name = client.create(unique_name(), 1, averaging="exact", missing="skip").name
    client.observe(name, np.ma.masked_equal([[1], [-999], [3]], -999))
    assert client.get(name).running_mean.tolist() == [2]


@pytest.mark.parametrize("mode", ["train", "infer"])
def test_gradients_and_a_step_follow_autograd(client, name, rng, mode):
    x, upstream = (torch.tensor(rng.normal(size=(5, 3)), requires_grad=True) for _ in range(2))
    reference = torch_layer(x.shape).train(mode == "train")
    reference(x).backward(upstream)
    gradients = client.backward(name, x, upstream, mode=mode)
    for actual, expected in zip(gradients, (x, reference.weight, reference.bias), strict=True):
        assert_close(actual, expected.grad, 1e-10)
    torch.optim.SGD(reference.parameters(), lr=0.3).step()
    assert_close(client.step(name, *gradients[1:], 0.3).weight, reference.weight, 1e-10)


def test_a_layer_without_parameters_has_none(client):
    layer = client.create(unique_name(), np.int64(2), affine=False)
    assert (layer.weight, layer.bias) == (None, None)
    assert client.backward(layer.name, np.eye(2), np.eye(2))[1:] == (None, None)


def test_state_settings_and_reset(client, name):
    mean = torch.tensor([1, 2, 3], dtype=torch.bfloat16)
    layer = client.put_state(name, running_mean=mean, weight=[2, 2, 0.1], bias=None, num_batches_tracked=7)
    assert (layer.running_mean.tolist(), layer.weight.tolist(), layer.batches[0]) == ([1, 2, 3], [2, 2, 0.1], 7)
    assert client.patch(name, eps=0.5).config["eps"] == 0.5
    layer = client.reset(name)
    assert (layer.version, layer.running_mean.tolist(), layer.weight[0]) == (3, [0, 0, 0], 2)
    assert [summary.version for summary in client.versions(name, 2)] == [3, 2]


def test_shards_merge_into_one_batch(client, rng):
    first, second = (client.create(unique_name(), 3, averaging="exact").name for _ in range(2))
    x = rng.normal(5, 2, (10, 3))
    shards = [Shard(len(part), part.mean(0), torch.tensor(part.var(0))) for part in (x[:3], x[3:])]
    assert client.moments(first, shards) == 1
    assert_close(client.get(first).running_var, x.var(0, ddof=1), 1e-12)
    assert client.model_moments({first: shards, second: shards}) == {first: 2, second: 1}
    assert client.model_moments({first: shards}, mode="infer") == {first: 2}
    assert client.moments(first, shards, mode="infer") == 2
    eventually(lambda: client.drift(first, window=60).samples == 20)
    assert_close([channel.mean for channel in client.drift(first).channels], x.mean(0), 1e-10)


def test_observe_and_infer_uses_the_new_version(client, name, rng):
    x = rng.normal(5, 2, (10, 3))
    assert np.array_equal(client.observe_and_infer(name, x, clip=4), client.infer(name, x, version=1, clip=4))


def test_promote_and_roll_back(client, name, rng):
    x = rng.normal(size=(8, 3))
    client.observe(name, x)
    assert client.snapshot(name, "prod").version == 1
    served = client.infer(name, x)
    client.observe(name, x + 1e6)
    assert np.array_equal(client.infer(name, x, snapshot="prod"), served)
    assert client.rollback(name, "prod").version == 3
    assert np.array_equal(client.infer(name, x), served)
    assert client.rollback(name, 0).num_batches_tracked == 0
    client.snapshot(name, "previous", source="prod")
    client.snapshot(name, "prod", version=3, replace=True)
    assert [(held.tag, held.version) for held in client.snapshots(name)] == [("previous", 1), ("prod", 3)]
    client.delete_snapshot(name, "previous")
    with pytest.raises(Conflict, match="prod"):
        client.delete(name)
    client.delete(name, force=True)
    with pytest.raises(NotFound, match="no layer"):
        client.get(name)
    assert client.get(client.create(name, 1).name).version == 5


def test_listing_follows_every_page(client, monkeypatch):
    monkeypatch.setattr(layer_plans, "_PAGE", 2)
    prefix = unique_name()
    names = [client.create(f"{prefix}.{number}", 1).name for number in range(5)]
    assert [layer.name for layer in client.layers(prefix)] == names
    assert client.layers(f"{prefix}&limit=1") == []


@pytest.mark.parametrize(
    ("call", "kind", "code", "status"),
    [
        (lambda c, n: c.get("absent"), NotFound, "layer_not_found", 404),
        (lambda c, n: c.get(n, version=9), NotFound, "version_not_found", 404),
        (lambda c, n: c.delete("absent"), NotFound, "layer_not_found", 404),
        (lambda c, n: c.rollback(n, "absent"), NotFound, "snapshot_not_found", 404),
        (lambda c, n: c.create(n, 4), Conflict, "config_conflict", 409),
        (lambda c, n: c.train(n, np.eye(3), if_version=1), Conflict, "version_conflict", 409),
        (lambda c, n: c.train(n, np.eye(4)), InvalidInput, "shape_mismatch", 422),
        (lambda c, n: c.backward(n, np.eye(3), np.ones((2, 3))), InvalidInput, "shape_mismatch", 422),
        (lambda c, n: c.step(n, [np.nan] * 3, [0] * 3, 0.1), InvalidInput, "non_finite_input", 422),
        (lambda c, n: c.forward(n, np.eye(3), training=True, version=0), InvalidInput, "invalid_query", 422),
        (lambda c, n: c.train(n, [[1, 2, 3], [1]]), InvalidInput, "invalid_value", None),
        (lambda c, n: c.train(n, [["1", "2", "3"]]), InvalidInput, "unsupported_dtype", None),
        (lambda c, n: c.train(n, torch.eye(3).to_sparse()), InvalidInput, "invalid_value", None),
        (lambda c, n: c.reset(n, idempotency_key="a\nb"), InvalidInput, "invalid_value", None),
    ],
)
def test_errors_are_typed_and_change_nothing(client, name, call, kind, code, status):
    with pytest.raises(BatchNormError) as raised:
        call(client, name)
    error = pickle.loads(pickle.dumps(raised.value))  # as it would leave a worker process
    assert (type(error), error.code, error.status, error.maybe_applied) == (kind, code, status, False)
    assert client.get(name).version == 0


@pytest.mark.parametrize("text", ["{}/snapshots/prod", "x/../{}", "{}?force=true", "{}#", "{}%2F", "..", "", "é\udc80"])
def test_a_name_is_never_read_as_a_url(client, name, text):
    client.snapshot(name, "prod")
    for call in (
        lambda: client.delete(text.format(name), True),
        lambda: client.delete_snapshot(name, text.format("prod")),
    ):
        with pytest.raises(InvalidInput) as raised:
            call()
        assert raised.value.code == "invalid_name"
    assert client.get(name, snapshot="prod").version == 0


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://me:hunter2@localhost", "http://", "http://localhost:x"])
def test_a_wrong_url_is_refused_at_once(url):
    with pytest.raises(InvalidInput, match="expected a server's URL") as raised:
        Client(url)
    assert "hunter2" not in str(raised.value)


def test_threads_share_a_client(client, name):
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: client.observe(name, np.eye(3)), range(20))) == list(range(1, 21))


def test_the_async_client_does_the_same(server, rng, monkeypatch):
    monkeypatch.setenv("BN_URL", server.url + "/")
    x = rng.normal(size=(8, 3))

    async def run():
        async with AsyncClient() as client:
            name = (await client.create(unique_name(), 3)).name
            outputs = await asyncio.gather(*(client.train(name, x) for _ in range(10)))
            with pytest.raises(NotFound):
                await client.infer(name, x, snapshot="absent")
            return outputs, await client.get(name)

    outputs, layer = asyncio.run(run())
    assert_close(outputs, [train_output(x)] * 10, 1e-10)
    assert layer.version == 10


def test_both_clients_have_every_call():
    def calls(cls):
        return {name: member.__wrapped__ for name, member in inspect.getmembers(cls) if hasattr(member, "__wrapped__")}

    assert calls(Client) == calls(AsyncClient)
    assert all(name == plan.__name__ for name, plan in calls(Client).items())


def test_baselines_sources_and_comparisons(client, name, rng):
    normal, shifted = rng.normal(size=(500, 3)), rng.normal([0, 2, 0], 1, (200, 3))
    assert client.put_baseline(name, normal).channels[0].quantiles.shape == (256,)
    assert [channel.reasons for channel in client.compare(name, shifted).channels] == [[], ["shape", "mean"], []]
    client.infer(name, shifted, record=False)
    client.infer(name, normal, source="good")
    client.moments(name, [Shard(200, shifted.mean(0), shifted.var(0))], mode="infer", source="bad")
    drift = client.drift(name)
    assert (drift.against, drift.pins[0].samples) == ("baseline", 700)
    assert [(each.source, each.drifted) for each in drift.sources] == [("bad", True), ("good", False)]
    assert client.drift(name, source="bad").samples == 200
    assert client.put_baseline(name, window=60).samples == client.baseline(name).samples == 700
    client.delete_baseline(name)
    with pytest.raises(NotFound, match="no baseline"):
        client.baseline(name)
    with pytest.raises(InvalidInput, match="exactly one"):
        client.put_baseline(name, normal, window=60)
