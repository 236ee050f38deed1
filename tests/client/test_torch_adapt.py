"""publish with a baseline, adapt and follow."""

import copy
import io
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bn_client import Client, InvalidInput, NotFound, Unreachable
from bn_client.torch import adapt, follow, load, publish, watch
from tests.support.programs import eventually
from tests.support.server import Server


def images(rows, hazy=False):
    x = torch.randn(rows, 3, 6, 6)
    return x * 0.3 + 2 if hazy else x


@pytest.fixture
def model():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv2d(i, 8, 1), nn.BatchNorm2d(8, momentum=None), nn.ReLU()) for i in (3, 8, 8, 8)]
    model = nn.Sequential(*blocks)
    model(images(500))
    return model.eval()


@pytest.fixture
def prefix(client, model):
    clean = DataLoader(TensorDataset(images(300), torch.zeros(300)), 64)
    publish(model, client, prefix := uuid.uuid4().hex, snapshot="prod", baseline=clean)
    return prefix


def as_found(model):
    hooks = [len(module._forward_pre_hooks) + len(module._forward_hooks) for module in model.modules()]
    return (
        [module.training for module in model.modules()],
        hooks,
        {k: x.tolist() for k, x in model.state_dict().items()},
    )


def test_layers_are_ordered_as_they_run_and_the_pass_leaves_no_trace(client):
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.unused, self.late, self.early = (nn.BatchNorm2d(3) for _ in range(3))

        def forward(self, pixels):
            return self.late(self.early(pixels))

    model, prefix = Backwards(), uuid.uuid4().hex
    before = as_found(model)
    publish(model, client, prefix, baseline=[{"pixels": images(40)}])
    assert [x.name.partition(".")[2] for x in client.get_model(prefix).layers] == ["early", "late", "unused"]
    assert (client.baseline(f"{prefix}.late").samples, as_found(model)) == (40, before)
    for batches, cause in (([], "no batch"), ([images(40) / 0], "not finite")):
        with pytest.raises(InvalidInput, match=cause):
            publish(model, client, prefix, baseline=batches)


@pytest.mark.parametrize("size", [1, 64])
def test_adapting_goes_half_way_and_publishes_a_healthy_model(client, model, prefix, size):
    x, source, first = images(64, hazy=True), client.get_model(prefix).etag, copy.deepcopy(model[0])
    model[1].train()
    modes, hooks, _ = as_found(model)
    with watch(model, client, prefix):
        result = adapt(model, iter(x.split(size)), client, prefix, snapshot="prod", save_as=f"{prefix}-cam")
    assert result.adapted and as_found(model)[:2] == (modes, hooks)
    var, mean = torch.var_mean(first[0](x), (0, 2, 3), correction=0)
    torch.testing.assert_close(model[0][1].running_mean, (first[1].running_mean + mean) / 2)
    torch.testing.assert_close(model[0][1].running_var, (first[1].running_var + var) / 2)
    assert (client.get_model(prefix).etag, client.model_drift(prefix).samples) == (source, 0)
    load(served := copy.deepcopy(model).eval(), client, f"{prefix}-cam", snapshot="prod")
    with watch(served, client, f"{prefix}-cam", snapshot="prod"):
        served(images(200, hazy=True))
    assert not any(layer.drifted for layer in client.model_drift(f"{prefix}-cam").layers)


def test_it_declines_and_changes_nothing(client, model, prefix):
    publish(model, client, bare := uuid.uuid4().hex)
    before, target = as_found(model), f"{prefix}-cam"
    for source, hazy, validate, reason in (
        (prefix, False, None, "not shifted"),
        (prefix, True, lambda _: 1.0, "scored 1 adapted"),
        (bare, True, None, "no baseline"),
    ):
        result = adapt(model, [images(64, hazy)], client, source, save_as=target, validate=validate)
        assert (result.adapted, reason in result.reason, as_found(model)) == (False, True, before)
    assert client.models(target) == [] and "stays in place" not in result.reason
    assert f"{bare!r} earlier stays in place" in adapt(model, images(64, False), client, prefix, save_as=bare).reason
    assert adapt(model, images(64, True), client, bare, validate=lambda m: m[0][1].running_mean.abs().sum()).adapted


def test_it_leaves_alone_a_model_that_bears_the_shift_unless_a_score_says_otherwise(client):
    torch.manual_seed(0)
    early = [module for i in (3, 8, 8) for module in (nn.Conv2d(i, 8, 1), nn.BatchNorm2d(8, momentum=None))]
    model = nn.Sequential(*early, nn.InstanceNorm2d(8), nn.Conv2d(8, 8, 1), nn.ReLU(), nn.BatchNorm2d(8))
    model(images(500))
    publish(model.eval(), client, prefix := uuid.uuid4().hex, baseline=[images(300)])
    before, hazy = as_found(model), images(64, hazy=True)  # which the instance norm undoes
    result = adapt(model, hazy, client, prefix)
    assert (result.adapted, result.drift.kind, as_found(model)) == (False, "input", before)
    assert "bears this shift" in result.reason
    assert adapt(model, hazy, client, prefix, validate=lambda m: m[1].running_mean.abs().sum()).adapted


def test_a_lone_layer_adapts_though_its_input_comes_no_closer(client):
    model = nn.Sequential(nn.BatchNorm2d(3)).eval()
    publish(model, client, prefix := uuid.uuid4().hex, baseline=[images(300)])
    assert adapt(model, images(64, hazy=True), client, prefix).adapted


def test_a_failure_leaves_the_model_as_it_was(client, model, prefix):
    before, rising = as_found(model.train()), iter([0, 1])
    for save_as in (prefix, f"{prefix}.cam"):
        with pytest.raises(InvalidInput, match="overlap"):
            adapt(model, [images(64, True)], client, prefix, save_as=save_as)
    with pytest.raises(InvalidInput, match=r"refuses a batch.*2, 5, 6, 6"):
        adapt(model, [images(64, True), torch.ones(2, 5, 6, 6)], client, prefix)
    with pytest.raises(InvalidInput, match="30 rows"):
        adapt(model, [images(20) * 0.1 + 9], client, prefix, save_as=f"{prefix}-cam", validate=lambda _: next(rising))
    assert as_found(model) == before


def test_a_stale_process_stays_drifted_after_a_promotion(client, model, prefix):
    stale = copy.deepcopy(model)
    with watch(stale, client, prefix, snapshot="prod"):
        publish(model, client, prefix, snapshot="prod", baseline=images(100, hazy=True))
        stale(images(100, hazy=True))
    assert client.model_drift(prefix).kind == "input"


def test_a_followers_watcher_reports_each_version_apart(client, model, prefix):
    served = copy.deepcopy(model)
    with (
        follow(served, client, prefix, snapshot="prod", interval=0.02) as follower,
        watch(served, client, prefix, snapshot="prod", interval=3600),
    ):
        served(images(10))
        publish(model, client, prefix, snapshot="prod")
        eventually(lambda: follower.updates)
        served(images(20))
        torch.save(served, io.BytesIO())
    assert [(pin.version, pin.samples) for pin in client.drift(f"{prefix}.0.1").pins] == [(2, 20), (1, 10)]
    assert as_found(served) == as_found(model)


@pytest.mark.parametrize("way", ["__call__", "forward"])
def test_no_pass_of_any_thread_sees_two_versions(client, way):
    def shifting_by(value):
        model = nn.Sequential(*(nn.BatchNorm1d(1, eps=1e-30) for _ in range(30))).eval()
        for layer in model:
            layer.running_mean.fill_(-value)
        return model

    def serve():
        while not done.is_set():
            outputs.add(getattr(model, way)(torch.zeros(1, 1)).item())

    model, prefix, outputs, done = shifting_by(0), uuid.uuid4().hex, set(), threading.Event()
    publish(model, client, prefix, snapshot="prod")
    with follow(model, client, prefix, snapshot="prod", interval=0.005), ThreadPoolExecutor() as pool:
        jobs = [pool.submit(serve) for _ in range(2)]
        try:
            for value in (31, 62, 93):
                publish(shifting_by(value), client, prefix, snapshot="prod")
                eventually(lambda value=value: 30 * value in outputs)
        finally:
            done.set()
        [job.result() for job in jobs]
    assert outputs <= {0, 930, 1860, 2790}


def test_a_follower_serves_through_an_outage(tmp_path, model):
    with Server(tmp_path) as server, Client(server.url, retries=0) as client:
        with pytest.raises(NotFound):
            follow(model, client, "net")
        publish(model, client, "net")
        expected = model(x := images(2))
        with follow(model, client, "net", interval=0.02) as follower:
            server.kill()
            assert isinstance(eventually(lambda: follower.last_error), Unreachable)
            assert torch.equal(model(x), expected)
            server.start()
            client.put_state("net.3.1", bias=[9.0] * 8)
            eventually(lambda: follower.updates)
        assert model[3][1].bias.tolist() == [9] * 8
