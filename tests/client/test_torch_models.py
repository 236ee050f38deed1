"""publish and load, and upload and download beneath them."""

import copy
import uuid

import pytest
import torch
from torch import nn

from bn_client import AccessDenied, BatchNormError, Client, Conflict, InvalidInput, NotFound
from bn_client.torch import download, load, publish, upload
from tests.support.server import Server


@pytest.fixture
def prefix():
    return uuid.uuid4().hex


def network(seed, dtype=torch.float64, **last):
    torch.manual_seed(seed)
    inner = nn.Sequential(nn.BatchNorm1d(3, affine=False, momentum=None), nn.BatchNorm1d(3, track_running_stats=False))
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3), inner, nn.BatchNorm1d(3, **last)).to(dtype)
    for parameter in model.parameters():
        nn.init.uniform_(parameter, 0.5, 2)
    for _ in range(2):
        model(torch.randn(8, 3, dtype=dtype) * 3 + 1)
    return model


def tracked_entries(model):
    return {key: value for key, value in model.state_dict().items() if key.startswith(("0.", "2.0.", "3."))}


def assert_identical(actual, expected, **options):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, **options)


def versions(client, prefix):
    return {layer.name: layer.version for layer in client.layers(prefix)}


def test_published_layers_infer_and_go_on_training_as_their_modules_do(client, prefix):
    model, x = network(0, eps=0.1, momentum=0.3), torch.randn(8, 3, dtype=torch.float64)
    layers = publish(model, client, prefix)
    assert [layer.name for layer in layers] == [f"{prefix}.{path}" for path in ("0", "2.0", "3")]
    for layer, module in zip(layers, (model[0], model[2][0], model[3]), strict=True):
        torch.testing.assert_close(client.train(layer.name, x), module.train()(x), rtol=1e-9, atol=1e-9)
        torch.testing.assert_close(client.infer(layer.name, x), module.eval()(x), rtol=1e-9, atol=1e-9)


def test_load_restores_state_eps_and_momentum_from_a_snapshot(client, prefix):
    source, target = network(0, eps=0.1, momentum=0.3), network(1)
    for layer in publish(nn.DataParallel(source), client, prefix):
        client.snapshot(layer.name, "prod")
    publish(network(2), client, prefix)
    client.patch(f"{prefix}.3", momentum=0.3)
    load(target, client, prefix, snapshot="prod")
    assert_identical(tracked_entries(target), tracked_entries(source))
    assert (target[3].eps, target[3].momentum, target[2][0].momentum) == (0.1, 0.3, None)
    assert_identical(download(client, prefix, snapshot="prod"), tracked_entries(source))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_round_trip_changes_no_value(client, prefix, dtype):
    source, target = network(0).to(dtype), network(1).to(dtype)
    entries = {key: value for key, value in source.state_dict().items() if not key.startswith("2.1.")}
    upload(client, entries, prefix)
    upload(client, network(2).state_dict(), f"{prefix}-other")
    assert_identical(download(client, prefix), tracked_entries(source), check_dtype=dtype.itemsize > 2)
    assert not target.load_state_dict(download(client, prefix), strict=False).unexpected_keys
    assert_identical(tracked_entries(target), tracked_entries(source))


def test_a_bare_module_without_counter_or_bias_takes_the_prefix_as_its_name(client, prefix):
    entries = {"running_mean": torch.ones(2), "running_var": torch.zeros(2), "weight": torch.full([2], 3.0)}
    assert [layer.name for layer in upload(client, entries, prefix)] == [prefix]
    assert_identical(
        download(client, prefix), entries | {"bias": torch.zeros(2), "num_batches_tracked": torch.tensor(0)}
    )


def test_uploading_again_replaces_state_and_settings(client, prefix):
    upload(client, network(0).state_dict(), prefix)
    layers = upload(client, network(1).state_dict(), prefix, eps=1e-3, momentum=0.01)
    assert {(layer.config["eps"], layer.config["momentum"]) for layer in layers} == {(1e-3, 0.01)}
    assert_identical(download(client, prefix), tracked_entries(network(1)))


@pytest.mark.parametrize(
    ("entries", "settings", "message"),
    [
        ({"3.running_var": torch.tensor([1, -1.0, 1])}, {}, "'3.running_var' must not be negative.*channel 1"),
        ({"3.weight": torch.tensor([1, 1, torch.nan])}, {}, "'3.weight' must be finite.*channel 2"),
        ({"3.bias": torch.ones(4)}, {}, "'3.bias' has 4 channels"),
        ({"3.running_mean": torch.ones(1, 3)}, {}, r"needs shape \[C\]"),
        ({"3.running_mean": torch.ones(3, device="meta")}, {}, "no values"),
        ({"3.running_mean": "zeros"}, {}, "tensor of floats, got str"),
        ({"3.num_batches_tracked": torch.tensor(-1)}, {}, "whole number"),
        ({"4.running_mean": torch.ones(3)}, {}, "'4.running_var' is missing"),
        ({"a b.running_mean": torch.ones(3), "a b.running_var": torch.ones(3)}, {}, "'a b'"),
        ({}, {"eps": 0}, "eps"),
        ({}, {"momentum": 1.5}, "momentum"),
    ],
)
def test_a_bad_entry_is_refused_before_the_first_write(client, prefix, entries, settings, message):
    with pytest.raises(InvalidInput, match=message):
        upload(client, network(0).state_dict() | entries, prefix, **settings)
    assert versions(client, prefix) == {}


@pytest.mark.parametrize(
    "config", [{"num_features": 4}, {"frozen": True}, {"affine": False}, {"averaging": "exact"}], ids=str
)
def test_a_layer_in_the_way_is_found_before_the_first_write(client, prefix, config):
    client.create(f"{prefix}.3", **{"num_features": 3} | config)
    with pytest.raises(Conflict, match=next(iter(config))):
        publish(network(0), client, prefix)
    assert versions(client, prefix) == {f"{prefix}.3": 0}


@pytest.mark.slow
def test_a_weak_key_or_a_full_store_leaves_the_layers_as_they_were(tmp_path):
    server = Server(tmp_path, max_layers=2, api_keys="writer:write,owner:admin")
    with server, Client(server.url, "writer") as writer, Client(server.url, "owner") as owner:
        owner.create("net.3", 3, eps=0.5)
        with pytest.raises(AccessDenied):
            publish(network(0), writer, "net")
        assert versions(owner, "net") == {"net.3": 0}
        with pytest.raises(BatchNormError, match="2"):
            publish(network(0), owner, "net")
        layer = owner.get("net.3")
        assert ([*versions(owner, "net")], layer.config["eps"], layer.num_batches_tracked) == (["net.3"], 0.5, 0)


def test_a_load_that_does_not_fit_leaves_the_model_alone(client, prefix):
    publish(network(0), client, prefix)
    client.put_state(f"{prefix}.3", running_var=[1, 1, 1e6])
    cases = [
        (network(1).append(nn.BatchNorm1d(3)), NotFound, f"{prefix}.4"),
        (network(1)[:3].append(nn.BatchNorm1d(4)), Conflict, "3 channels, not 4"),
        (network(1, affine=False), Conflict, "affine"),
        (network(1).half(), Conflict, "running_var overflows"),
    ]
    for model, kind, message in cases:
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(kind, match=message):
            load(model, client, prefix)
        assert_identical(model.state_dict(), before)


def test_nothing_to_move_is_an_error(client, prefix):
    with pytest.raises(InvalidInput, match="no BatchNorm"):
        upload(client, nn.Linear(2, 2).state_dict(), prefix)
    with pytest.raises(InvalidInput, match="Linear has no"):
        publish(nn.Linear(2, 2), client, prefix)
    with pytest.raises(InvalidInput, match="lazy"):
        publish(nn.LazyBatchNorm1d(), client, prefix)
    with pytest.raises(NotFound, match=prefix):
        download(client, prefix)
