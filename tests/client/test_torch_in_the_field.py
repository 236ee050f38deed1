"""Real training code: frozen, lazy, compiled and replicated models, mixed precision, checkpointing and Lightning."""

import copy
import uuid

import pytest
import torch
from torch import nn
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint

from bn_client import InvalidInput
from bn_client.torch import RemoteBatchNorm, follow, load, publish, upload, watch, without_writing
from examples.photos import allow_torchvision
from tests.support.hub import hub_file


@pytest.fixture
def prefix():
    torch.manual_seed(0)
    return uuid.uuid4().hex


def network():
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(3))).eval()


def rows(client, prefix):
    return [layer.samples for layer in client.model_drift(prefix).layers]


def test_timms_frozen_and_fused_layers(client, prefix):
    allow_torchvision()
    import timm

    model = timm.create_model("mobilenetv3_small_050").eval()
    timm.utils.freeze(model, ["blocks.0", "blocks.1"])
    layers = publish(model, client, prefix, baseline=torch.randn(30, 3, 32, 32))
    assert len(layers) == sum(key.endswith("running_mean") for key in model.state_dict())
    client.put_state(f"{prefix}.blocks.0.0.bn1", running_var=[7.0] * 16)
    load(model, client, prefix)
    assert model.blocks[0][0].bn1.running_var.tolist() == [7] * 16


@pytest.mark.slow
def test_detrs_frozen_layers(client, prefix):
    allow_torchvision()
    from safetensors.torch import load_file
    from transformers import DetrConfig, DetrModel

    stored = upload(client, load_file(hub_file("facebook/detr-resnet-50", "model.safetensors")), f"{prefix}-file")
    config = DetrConfig.from_json_file(hub_file("facebook/detr-resnet-50", "config.json"))
    config.encoder_layers = config.decoder_layers = 1
    model = DetrModel(config).eval()
    layers = publish(model, client, prefix)
    assert len(layers) == len(stored) == 53
    client.put_state(layers[0].name, running_mean=stored[0].running_mean)
    load(model, client, prefix)
    assert (
        model.get_submodule(layers[0].name.partition(".")[2]).running_mean.tolist() == stored[0].running_mean.tolist()
    )
    with watch(model, client, prefix), torch.no_grad():
        model(torch.randn(2, 3, 64, 64))
    assert rows(client, prefix) == [2] * 53


@pytest.mark.parametrize("how", ["fresh", "warmed up", "in parts", "one graph"])
def test_each_layer_of_a_compiled_model_gets_its_own_rows(client, prefix, how):
    torch.compiler.reset()
    model, x = network(), torch.randn(5, 4)
    expected = [model[:depth](x) for depth in range(3)]
    expected = [block[0](each).mean(0).tolist() for block, each in zip(model, expected, strict=True)]
    publish(model, client, prefix)
    if how == "in parts":
        compiled = nn.Sequential(*(torch.compile(block, backend="aot_eager") for block in model))
    else:
        compiled = torch.compile(model, backend="aot_eager", fullgraph=how == "one graph")
    with torch.no_grad():
        if how != "fresh":
            compiled(x)
        with watch(compiled, client, prefix), follow(compiled, client, prefix):
            compiled(x), compiled(x)
        compiled(x)
    assert rows(client, prefix) == [10] * 3
    for depth, means in enumerate(expected):
        assert [channel.mean for channel in client.drift(f"{prefix}.{depth}.1").channels] == pytest.approx(
            means, abs=1e-5
        )


def test_a_watcher_that_compiled_code_passes_by_says_so(client, prefix):
    publish(model := network(), client, prefix)
    (compiled := torch.compile(model, backend="eager"))(x := torch.randn(5, 4))
    with pytest.warns(UserWarning, match="torch.compile"), watch(model, client, prefix):
        compiled(x)


def test_a_compiled_part_has_one_name_in_a_checkpoint_and_in_a_model(client, prefix):
    model = nn.ModuleDict({"body": torch.compile(network(), backend="eager")})
    assert (
        upload(client, model.state_dict(), prefix)[0].name
        == load(model, client, prefix)[0].name
        == f"{prefix}.body.0.1"
    )


def test_the_replicas_that_data_parallel_makes_report(client, prefix):
    publish(model := nn.BatchNorm1d(4).eval(), client, prefix)
    with watch(nn.DataParallel(model), client, prefix):
        replica = model._replicate_for_data_parallel()  # as on each GPU
        replica.weight, replica.bias = model.weight.detach(), model.bias.detach()
        replica(torch.randn(5, 4))
    assert rows(client, prefix) == [5]


def test_a_lazy_module_loads(client, prefix):
    publish(source := nn.BatchNorm2d(3), client, prefix)
    client.put_state(prefix, running_mean=[1, 2, 3])
    load(lazy := nn.LazyBatchNorm2d().eval(), client, prefix)
    load(source.eval(), client, prefix)
    torch.testing.assert_close(lazy(x := torch.randn(2, 3, 2, 2)), source(x))


def test_publishing_within_a_whole_model_still_stores_the_layers(client, prefix):
    publish(network(), client, prefix)
    with pytest.warns(UserWarning, match="cannot nest"):
        assert publish(nn.BatchNorm1d(2), client, f"{prefix}.head")[0].name == f"{prefix}.head"


def remote_network(client, name):
    return nn.Sequential(nn.Linear(4, 4), RemoteBatchNorm(client, name, 4), nn.Linear(4, 1))


def test_a_remote_layer_trains_within_a_compiled_model(client, prefix):
    model = remote_network(client, prefix)
    torch.compile(model, backend="aot_eager")(torch.randn(8, 4)).square().sum().backward()
    assert client.get(prefix).num_batches_tracked == 1 and model[0].weight.grad.any()


@pytest.mark.parametrize(("size", "scale"), [(1, 2.0**40), (1e6, 2.0)], ids=["backward", "forward"])
def test_a_grad_scaler_skips_a_step_that_overflows(client, prefix, size, scale):
    model, scaler = remote_network(client, prefix), torch.amp.GradScaler("cpu", init_scale=scale)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with torch.autocast("cpu", torch.float16):
        loss = model(torch.randn(8, 4) * size).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (scaler.get_scale(), client.get(prefix).weight.tolist()) == (scale / 2, [1] * 4)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_counts_a_batch_once(client, prefix, reentrant):
    model, x = remote_network(client, prefix), torch.randn(8, 4, requires_grad=True)
    local = nn.Sequential(copy.deepcopy(model[0]), nn.BatchNorm1d(4), copy.deepcopy(model[2]))
    checkpoint(model, x, use_reentrant=reentrant).sin().sum().backward()
    local(x).sin().sum().backward()
    assert client.get(prefix).num_batches_tracked == 1
    for ours, theirs in zip(model.parameters(), local.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_what_is_done_to_a_local_module_works_or_raises(client, prefix):
    model = remote_network(client, prefix)
    bn = model[1]
    bn.momentum, bn.eps = 0, 0.5
    model(torch.randn(8, 4))
    assert (bn.eps, bn.momentum, bn.running_mean.tolist(), int(bn.num_batches_tracked)) == (0.5, 0, [0] * 4, 1)
    with pytest.raises(InvalidInput):
        bn.momentum = None
    for change in (
        lambda: bn.running_mean.copy_(torch.ones(4)),
        lambda: bn.running_var.data.fill_(2),
        lambda: bn.running_var[1:].zero_(),
        lambda: nn.init.zeros_(bn.running_var),
        lambda: bn.running_mean.__setitem__(0, 1),
        lambda: swa_utils.update_bn([torch.randn(8, 4)], model),
    ):
        with pytest.raises(TypeError, match="layer"):
            change()
    assert (bn.running_mean + 1).add_(1).tolist() == bn.running_var.clone().mul_(2).tolist() == [2] * 4
    bn.reset_running_stats()
    assert client.get(prefix).num_batches_tracked == 0


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
def test_lightning_evaluates_a_checkpoint_without_rewinding_the_layer(client, prefix, tmp_path):
    allow_torchvision()
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = remote_network(client, prefix)

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", **quiet)
    trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(16, 4), 8))
    trainer.save_checkpoint(path := tmp_path / "task.ckpt")
    version = client.observe(prefix, torch.randn(8, 4))
    with without_writing():
        Task.load_from_checkpoint(path)
    assert client.get(prefix).version == version
    with pytest.warns(UserWarning, match="rewinds .* from 3 batches to 2"):
        Task.load_from_checkpoint(path)
