"""RemoteBatchNorm against torch's own modules, in float64."""

import copy
import io
import uuid
from functools import partial

import pytest
import torch
from torch import nn

from bn_client import Client, Conflict, InvalidInput, NotFound, Unreachable
from bn_client.torch import RemoteBatchNorm
from tests.support.programs import eventually, free_port
from tests.support.server import Server

randn = partial(torch.randn, dtype=torch.float64)
assert_close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-9)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def forgetful(tmp_path_factory):
    """The client of a server that keeps no version but the newest."""
    server = Server(tmp_path_factory.mktemp("forgetful"), retain_versions=1, retain_seconds=0)
    with server, Client(server.url) as client:
        yield client


def twins(client, kind=nn.BatchNorm1d, **config):
    """A remote layer and a local one, with the same γ and β."""
    local = kind(3, **config).double()
    for parameter in local.parameters():
        nn.init.uniform_(parameter, 0.5, 2)
    remote = RemoteBatchNorm(client, uuid.uuid4().hex, 3, dtype=torch.float64, **config)
    remote.load_state_dict(local.state_dict())
    return remote, local


def gradients(module, loss, x):
    return torch.autograd.grad(loss, [x, *module.parameters()])


def stored_weight(module):
    return torch.tensor(module.client.get(module.name).weight)


def is_gone(client, name, version):
    try:
        client.get(name, version=version)
    except NotFound as error:
        return error.code == "version_gone"


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("kind", "shape", "config"),
    [
        (nn.BatchNorm1d, (8, 3), {}),
        (nn.BatchNorm1d, (4, 3, 5), {"momentum": None}),
        (nn.BatchNorm2d, (2, 3, 4, 4), {"eps": 0.1, "momentum": 0.5}),
        (nn.BatchNorm3d, (2, 3, 2, 2, 2), {"affine": False}),
    ],
)
def test_outputs_gradients_and_state_equal_torch(client, kind, shape, config, training):
    earlier, x, upstream = randn(shape) * 3 + 1, randn(shape, requires_grad=True), randn(shape)
    results = []
    for module in twins(client, kind, **config):
        module(earlier)
        output = module.train(training)(x).relu_()
        results.append((output, gradients(module, (output * upstream).sum(), x), module.state_dict()))
    assert_close(*results)


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
        partial(torch.optim.AdamW, lr=0.05, fused=True),
        partial(torch.optim.LBFGS, lr=0.1, max_iter=3),
    ],
)
def test_any_optimizer_trains_it_and_its_last_step_reaches_the_server(client, optimizer):
    (remote, local), linear, x, target = twins(client), nn.Linear(5, 3, bias=False).double(), randn(16, 5), randn(16, 3)

    def fit(model):
        def loss():
            model.zero_grad()
            (value := (model(x) - target).square().mean()).backward()
            return value.detach()

        stepper = optimizer(model.parameters())
        for _ in range(3):
            stepper.step(loss)
        return model

    models = [fit(nn.Sequential(copy.deepcopy(linear), norm)) for norm in (remote, local)]
    assert_close(stored_weight(remote), local.weight)
    assert_close(*(model.state_dict() for model in models))


def test_a_change_by_hand_is_sent_before_the_next_call(client):
    x, modules = randn(8, 3), twins(client)
    for module in modules:
        module.weight.data.mul_(3)
    assert_close(*(module(x) for module in modules))


def test_inference_and_casts_make_no_version(client):
    remote, _ = twins(client)
    before = client.get(remote.name)
    with torch.inference_mode():
        remote.eval()(randn(4, 3))
    assert remote.bfloat16()(randn(4, 3).bfloat16()).dtype == torch.bfloat16
    remote.double()(randn(4, 3))
    remote.load_state_dict(remote.state_dict())
    assert client.get(remote.name).version == before.version


def test_a_float32_model_trains_under_autocast(client):
    model = nn.Sequential(nn.Linear(5, 3), RemoteBatchNorm(client, uuid.uuid4().hex, 3))
    with torch.autocast("cpu", torch.bfloat16):
        output = model(torch.randn(8, 5))
    output.sum().backward()
    assert output.dtype == torch.bfloat16
    assert_close(model[1].bias.grad, torch.full([3], 8.0))


@pytest.mark.parametrize("training", [True, False])
def test_backward_uses_the_version_of_its_forward(client, training):
    (remote, local), x = twins(client), randn(8, 3, requires_grad=True)
    losses = [module.train(training)(x).pow(3).sum() for module in (remote, local)]
    client.put_state(remote.name, weight=[9, 9, 9], running_var=[5, 5, 5])
    assert_close(gradients(remote, losses[0], x), gradients(local, losses[1], x))


def test_many_forwards_before_one_backward_outlive_their_versions(forgetful):
    (remote, local), x = twins(forgetful), randn(8, 3, requires_grad=True)
    losses = [nn.Sequential(*[module, nn.Tanh()] * 4)(x).pow(3).sum() for module in (remote, local)]
    eventually(lambda: is_gone(forgetful, remote.name, 2))
    assert_close(gradients(remote, losses[0], x), gradients(local, losses[1], x))


def test_a_lost_version_with_another_weight_is_an_error_not_a_wrong_gradient(forgetful):
    remote, _ = twins(forgetful)
    loss = remote(randn(8, 3)).sum()
    forgetful.put_state(remote.name, weight=[9, 9, 9])
    eventually(lambda: is_gone(forgetful, remote.name, 2))
    with pytest.raises(NotFound, match="expired"):
        loss.backward()


def test_a_pinned_module_infers_in_train_mode_and_follows_its_tag(forgetful):
    (remote, local), x = twins(forgetful), randn(8, 3, requires_grad=True)
    version = forgetful.snapshot(remote.name, "prod").version
    remote(x * 5)
    eventually(lambda: is_gone(forgetful, remote.name, version))
    pinned = RemoteBatchNorm(forgetful, remote.name, snapshot="prod", dtype=torch.float64).train()
    assert not pinned.weight.requires_grad
    assert_close(*(torch.autograd.grad(module(x).pow(3).sum(), x) for module in (pinned, local.eval())))

    forgetful.put_state(remote.name, weight=[9, 9, 9])
    forgetful.snapshot(remote.name, "prod", replace=True)
    assert_close(pinned(x), remote.eval()(x))
    assert pinned.weight.tolist() == [9, 9, 9]

    pinned.weight.add_(1)
    with pytest.raises(Conflict, match="pinned"):
        pinned(x)
    assert stored_weight(remote).tolist() == [9, 9, 9]


def test_a_change_on_the_server_is_trained_on_not_overwritten(client):
    remote, _ = twins(client)
    client.put_state(remote.name, weight=[9, 9, 9])
    remote(randn(8, 3)).square().mean().backward()
    torch.optim.SGD(remote.parameters(), lr=0.1).step()
    assert_close(stored_weight(remote), 9 - 0.1 * remote.weight.grad)


def test_a_frozen_layer_infers_and_refuses_to_train(client):
    (remote, local), x = twins(client), randn(8, 3)
    client.patch(remote.name, frozen=True)
    frozen = RemoteBatchNorm(client, remote.name, dtype=torch.float64)
    assert not frozen.weight.requires_grad
    with pytest.raises(Conflict, match="frozen"):
        frozen(x)
    frozen.load_state_dict(local.state_dict())
    assert_close(frozen.eval()(x), local.eval()(x))


@pytest.mark.parametrize("config", [{}, {"averaging": "exact"}, {"averaging": "cumulative", "missing": "skip"}])
def test_a_checkpoint_resumes_on_another_layer(client, config):
    first, second = (RemoteBatchNorm(client, uuid.uuid4().hex, 3, **config) for _ in range(2))
    first(randn(8, 3) * torch.tensor([1, 1, torch.nan if "missing" in config else 1]))
    first(randn(4, 3))
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    x = randn(8, 3)
    first(x)
    second(x)
    assert_close(first.state_dict(), second.state_dict())
    assert_close(first.running_var, second.running_var)


def test_a_bad_checkpoint_changes_nothing(client):
    remote, _ = twins(client)
    before = copy.deepcopy(remote.state_dict())
    with pytest.raises(InvalidInput, match="4"):
        remote.load_state_dict(nn.BatchNorm1d(4).state_dict())
    assert remote.load_state_dict({"extra": randn(1)}, strict=False) == (
        ["weight", "bias", "running_mean", "running_var"],
        ["extra"],
    )
    assert_close(remote.state_dict(), before)


def test_a_deep_copy_keeps_its_moment_and_cannot_write(client):
    (remote, _), x = twins(client), randn(8, 3)
    remote.weight.data.add_(1)
    clone, expected = copy.deepcopy(nn.Sequential(remote)), remote.eval()(x)
    remote.train()(x * 5).square().sum().backward()
    torch.optim.SGD(remote.parameters(), lr=0.1).step()
    version = client.get(remote.name).version
    assert_close(clone.train()(x), expected)
    assert client.get(remote.name).version == version


def test_a_diverged_step_never_reaches_the_server(client):
    remote, local = twins(client)
    remote.weight.grad = torch.full_like(remote.weight, torch.nan)
    with pytest.raises(InvalidInput, match="weight must be finite"):
        torch.optim.SGD(remote.parameters(), lr=0.1).step()
    remote.pull()
    assert_close(remote.weight, local.weight)


def test_mistakes_name_their_cause(client):
    remote, _ = twins(client, eps=0.1)
    assert RemoteBatchNorm(client, remote.name, 3).num_features == 3
    with pytest.raises(Conflict, match="num_features 3, not 4"):
        RemoteBatchNorm(client, remote.name, 4)
    with pytest.raises(InvalidInput, match="epsilon"):
        RemoteBatchNorm(client, remote.name, epsilon=0.1)
    with pytest.raises(NotFound, match="no snapshot 'prod'"):
        RemoteBatchNorm(client, remote.name, snapshot="prod")
    with pytest.raises(InvalidInput, match="at least 2"):
        remote(randn(1, 3))
    with pytest.raises(TypeError, match="state_dict"):
        torch.save(remote, io.BytesIO())
    with Client(f"http://127.0.0.1:{free_port()}", retries=0) as away, pytest.raises(Unreachable):
        RemoteBatchNorm(away, "layer", 3)
