"""Fingerprints, sources, and models that are pruned, shared, averaged, traced or frozen by a compiler."""

import asyncio
import copy
import re
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._inductor.config
from functorch.compile import make_boxed_func
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.optim import swa_utils

from bn_cli import main
from bn_client import Conflict, InvalidInput, Shard
from bn_client.torch import RemoteBatchNorm, download, follow, load, publish, upload, watch
from tests.support.programs import eventually


@pytest.fixture
def prefix():
    torch.manual_seed(0)
    return uuid.uuid4().hex


@pytest.fixture
def model(prefix):
    blocks = [[nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=1.0), nn.ReLU()] for _ in range(3)]
    model = nn.Sequential(*(module for block in blocks for module in block), nn.Linear(4, 2))
    model(torch.randn(500, 4))
    return model.eval().requires_grad_(False)


def retrained(model, depth=3):
    other = copy.deepcopy(model)
    other[depth].weight.add_(0.02 * torch.randn_like(other[depth].weight))
    return other


def test_statistics_of_other_weights_are_warned_of_or_refused_whatever_the_dtype(client, model, prefix):
    publish(model, client, prefix, snapshot="prod")
    for same in (copy.deepcopy(model).half().bfloat16(), copy.deepcopy(model).double(), retrained(model, depth=-1)):
        assert len(load(same, client, prefix, strict=True)) == 3
    other = retrained(model)
    other[1].running_mean.zero_()
    for call in (load, follow):
        with pytest.raises(Conflict, match=r"other weights .* '3\.weight'"):
            call(other, client, prefix, snapshot="prod", strict=True)
    assert not other[1].running_mean.any()
    with pytest.warns(UserWarning, match="other weights"):
        load(other, client, prefix)
    assert torch.equal(other[1].running_mean, model[1].running_mean)


def test_the_weights_that_count_are_those_that_run_before_the_last_batchnorm(client, prefix):
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.norm, self.stem = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)

        def forward(self, x):
            return self.head(self.norm(self.stem(x)))

    publish(model := Backwards().requires_grad_(False), client, prefix, baseline=torch.randn(40, 4))
    model.head.weight.neg_()
    load(model, client, prefix, strict=True)
    model.stem.weight.mul_(1.05)
    with pytest.raises(Conflict, match=r"stem\.weight"):
        load(model, client, prefix, strict=True)


def test_later_versions_inherit_a_fingerprint_and_an_import_clears_it(client, model, prefix):
    name = publish(model, client, prefix, snapshot="prod")[1].name
    mark = client.get(name).fingerprint
    client.observe(name, torch.randn(8, 4))
    client.put_state(name, bias=[1] * 4)
    assert mark and client.get(name).fingerprint == mark
    upload(client, model.state_dict(), prefix)
    assert load(retrained(model), client, prefix, strict=True)[1].fingerprint is None
    client.rollback_model(prefix, "prod")
    assert client.get(name).fingerprint == mark
    assert client.put_state(name, running_mean=[0] * 4, running_var=[1] * 4).fingerprint is None


@pytest.mark.filterwarnings("ignore:the statistics of")
def test_a_strict_follower_serves_on_when_other_weights_are_promoted(client, model, prefix, caplog):
    publish(model, client, prefix, snapshot="prod")
    with (
        follow(model, client, prefix, snapshot="prod", interval=0.02, strict=True) as strict,
        follow(copy.deepcopy(model), client, prefix, snapshot="prod", interval=0.02) as lenient,
    ):
        publish(retrained(model), client, prefix, snapshot="prod")
        eventually(lambda: strict.last_error and lenient.updates)
    assert (strict.updates, caplog.text.count("other weights")) == (0, 2)


def test_one_watcher_keeps_the_sources_of_threads_and_tasks_apart(client, model, prefix):
    def serve(rows):
        with watcher.source(f"cam{rows}"):
            for _ in range(5):
                model(torch.randn(rows, 4))

    async def serve_later(rows):
        with watcher.source(f"cam{rows}"):
            await asyncio.sleep(0)
            model(torch.randn(5 * rows, 4))

    async def both():
        await asyncio.gather(serve_later(4), serve_later(5))

    publish(model, client, prefix)
    with watch(model, client, prefix, source="rest") as watcher, ThreadPoolExecutor() as pool:
        list(pool.map(serve, (2, 3)))
        asyncio.run(both())
        model(torch.randn(7, 4))
        with pytest.raises(InvalidInput, match="source"), watcher.source("no way"):
            pass
    rows = {each.source: each.samples for each in client.model_drift(prefix).sources}
    assert rows == {"cam2": 10, "cam3": 15, "cam4": 20, "cam5": 25, "rest": 7}


@pytest.mark.parametrize("has_baseline", [True, False])
def test_nan_in_a_quarter_of_the_inputs_makes_the_model_drifted(client, model, prefix, has_baseline):
    publish(model, client, prefix, baseline=torch.randn(500, 4) if has_baseline else None)
    with watch(model, client, prefix):
        for turn in range(8):
            model(torch.randn(32, 4) * (1 if turn % 4 else torch.nan))
    drift = client.model_drift(prefix)
    assert (drift.drifted, drift.kind, drift.samples) == (True, None, 256)


def test_a_bad_import_is_blamed_on_the_statistics_though_it_shifts_every_later_layer(client, model, prefix):
    publish(model, client, prefix, baseline=torch.randn(500, 4))
    with follow(model, client, prefix, interval=0.02) as follower, watch(model, client, prefix):
        upload(client, model.state_dict() | {"1.running_mean": model[1].running_mean - 3}, prefix)
        eventually(lambda: follower.updates)
        model(torch.randn(500, 4))
    drift = client.model_drift(prefix)
    assert (drift.kind, [layer.drifted for layer in drift.layers]) == ("statistics", [True] * 3)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def test_a_pruned_or_parametrized_gamma_is_stored_as_it_takes_effect(client, model, prefix):
    model[1].weight.copy_(torch.tensor([0.1, 2, 3, 4]))
    prune.l1_unstructured(model[1], "weight", 1)
    assert upload(client, model.state_dict(), prefix)[0].weight.tolist() == [0, 2, 3, 4]
    parametrize.register_parametrization(model[4], "weight", Doubled())
    with pytest.raises(InvalidInput, match=r"bn_client\.torch\.publish"):
        upload(client, model.state_dict(), prefix)
    assert [layer.weight.tolist() for layer in publish(model, client, prefix)[:2]] == [[0, 2, 3, 4], [2] * 4]
    client.put_state(f"{prefix}.1", weight=[0, 5, 5, 5])
    load(model, client, prefix)
    model(torch.randn(2, 4))
    assert model[1].weight.tolist() == [0, 5, 5, 5]
    for path in ("4", "1"):
        client.put_state(f"{prefix}.{path}", weight=[7] * 4)
        with pytest.raises(Conflict, match=f"'{path}'.* pruned or parametrized"):
            load(model, client, prefix)
    with pytest.raises(InvalidInput, match="'gamma' would be lost"):
        upload(client, dict.fromkeys(("running_mean", "running_var", "gamma"), torch.ones(2)), prefix)


@pytest.mark.parametrize("shares_memory", [True, False])
def test_a_module_with_two_names_has_one_value(client, prefix, shares_memory):
    model = nn.ModuleDict(dict.fromkeys("ab", nn.BatchNorm1d(1)))
    state = {key: x if shares_memory else x.clone() for key, x in model.state_dict().items()}
    assert len(upload(client, state, prefix)) == (1 if shares_memory else 2)
    model["a"].running_mean.fill_(5)
    publish(model, client, prefix)
    assert {x.item() for key, x in download(client, prefix).items() if key.endswith("mean")} == {5}


def test_an_averaged_model_has_the_plain_ones_names(client, server, model, prefix, tmp_path):
    averaged = swa_utils.AveragedModel(model)
    names = [layer.name for layer in publish(averaged, client, prefix, baseline=torch.randn(40, 4))]
    torch.save(averaged.state_dict(), tmp_path / "swa.pt")
    assert [layer.name for layer in load(model, client, prefix, strict=True)] == names
    assert main(["import", str(tmp_path / "swa.pt"), "--prefix", prefix, "--url", server.url]) == 0
    assert [layer.name for layer in client.get_model(prefix).layers] == names


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_traced_model_is_refused_and_the_module_that_it_came_from_works(client, model, prefix):
    traced = torch.jit.trace(model, x := torch.randn(5, 4))
    publish(model, client, prefix)
    for call in (watch, follow, lambda *arguments: publish(*arguments, baseline=x)):
        with pytest.raises(InvalidInput, match="module that it was made from"):
            call(traced, client, prefix)
    with pytest.warns(UserWarning, match="traced or exported copy"), watch(model, client, prefix):
        traced(x)
    with warnings.catch_warnings(action="error"), watch(model, client, prefix):
        model(x)
    assert client.model_drift(prefix).samples == 5


def test_a_layer_that_never_runs_and_a_model_without_batchnorm_are_named(client, model, prefix, caplog):
    publish(model, client, prefix)
    with watch(model, client, prefix):
        model[:5](torch.randn(5, 4))
    assert f"1 of 3 layers go unwatched, such as {prefix}.7" in caplog.text
    with pytest.raises(InvalidInput, match="embeddings with a local layer") as refusal:
        watch(nn.Linear(4, 4), client, prefix)
    given = {"client": client, "NAME": f"{prefix}-embeddings", "WIDTH": 4, "embeddings": torch.randn(9, 4)}
    for call in re.findall(r"client\.\S+(?: WIDTH\))?", str(refusal.value)):
        eval(call, given)
    eventually(lambda: client.drift(given["NAME"]).samples == 9)


def inductor_without_code(graph, inputs):
    """Inductor up to the C++ compiler, which would take a minute."""
    from torch._inductor.compile_fx import compile_fx

    def interpret(frozen, *_, **__):
        return make_boxed_func(frozen.forward)

    return compile_fx(graph, inputs, inner_compile=interpret)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_update_reaches_a_model_that_inductor_has_frozen(client, prefix):
    model, x = nn.Sequential(nn.BatchNorm1d(4)).eval(), torch.randn(5, 4)
    publish(model, client, prefix)
    compiled = torch.compile(model, backend=inductor_without_code)
    freezing = torch._inductor.config.patch(freezing=True)
    with freezing, torch.no_grad(), follow(compiled, client, prefix, interval=0.02) as follower:
        before = compiled(x)
        model[0].running_var.add_(1)
        assert torch.equal(compiled(x), before)  # so they are frozen indeed
        client.put_state(f"{prefix}.0", running_var=[4] * 4)
        eventually(lambda: follower.updates)
        torch.testing.assert_close(compiled(x), before / 2, atol=1e-4, rtol=0)


def test_the_advice_for_update_bn_gives_its_statistics(client, prefix):
    model = nn.Sequential(nn.Linear(4, 4), RemoteBatchNorm(client, prefix, 4))
    batches = (torch.randn(64, 4) + 2).split(16)
    with pytest.raises(TypeError, match=r"load_state_dict\(twin"):
        swa_utils.update_bn(batches, model)
    swa_utils.update_bn(batches, twin := nn.Sequential(copy.deepcopy(model[0]), nn.BatchNorm1d(4)))
    model.load_state_dict(twin.state_dict())
    assert client.get(prefix).running_mean == pytest.approx(model[0](torch.cat(batches)).mean(0).tolist(), abs=1e-5)


def test_ranks_that_send_their_shards_together_get_syncbatchnorms_statistics(client, prefix):
    ranks, together = [torch.randn(8, 4).double() + rank for rank in range(2)], nn.BatchNorm1d(4).double()
    together(torch.cat(ranks))
    for name in ("shared", "merged"):
        client.create(f"{prefix}.{name}", 4)
    for x in ranks:
        RemoteBatchNorm(client, f"{prefix}.shared", 4)(x)
    client.moments(f"{prefix}.merged", [Shard(len(x), x.mean(0), x.var(0, correction=0)) for x in ranks])
    expected = pytest.approx(together.running_var.tolist())
    assert client.get(f"{prefix}.merged").running_var == expected
    assert client.get(f"{prefix}.shared").running_var != expected
