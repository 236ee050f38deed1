"""The watcher is built for a GPU. The CPU stands in here, and a dispatch mode counts the operations."""

import threading
import uuid

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from bn_client import InvalidInput
from bn_client.torch import follow, following, publish, watch, watched_pass, watching
from tests.support.programs import eventually

NEVER = 3600
WAITING = {"_local_scalar_dense", "equal", "nonzero", "is_nonzero"}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.append(operation.overloadpacket.__name__)
        return operation(*args, **(kwargs or {}))


def operations(model, x):
    with Operations() as seen:
        model(x)
    return seen.names


@pytest.fixture
def model():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)) for _ in range(4)]
    return nn.Sequential(*blocks).eval().requires_grad_(False)


@pytest.fixture
def prefix(client, model):
    publish(model, client, prefix := uuid.uuid4().hex)
    return prefix


@pytest.fixture
def x():
    return torch.randn(2, 3, 16, 16)


def test_a_pass_outside_the_sample_runs_nothing_extra_and_counts_for_volume(client, model, prefix, x, monkeypatch):
    plain, calls, hooks, send = operations(model, x), [], [], client.model_moments
    monkeypatch.setattr(client, "model_moments", lambda *args, **query: calls.append(query) or send(*args, **query))
    with watch(model, client, prefix, sample=0.1, interval=NEVER) as watcher:
        passes = []
        for _ in range(100):
            passes.append(operations(model, x))
            hooks.append(sum(len(module._forward_pre_hooks) for module in model.modules()))
            watcher.flush()
    measured = [names != plain for names in passes]
    assert 7 <= sum(measured) <= 13 and not WAITING & {name for names in passes for name in names}
    assert hooks == [4 if is_measured else 1 for is_measured in measured]
    assert [layer.samples for layer in client.model_drift(prefix).layers] == [2 * sum(measured)] * 4
    assert [call["unmeasured"] for call in calls] == [0 if is_measured else 2 for is_measured in measured]
    assert watcher.last_error is None
    with pytest.raises(InvalidInput, match="sample"):
        watch(model, client, prefix, sample=0)


class SlowDevice:
    def __init__(self):
        self.is_done, self.threads, self.waits = False, set(), 0

    def query(self):
        self.threads.add(threading.get_ident())
        return self.is_done

    def synchronize(self):
        self.threads.add(threading.get_ident())
        self.is_done, self.waits = True, self.waits + 1


def test_no_pass_waits_for_a_device_and_the_reporter_never_asks_it(client, model, prefix, x, monkeypatch):
    device = SlowDevice()
    monkeypatch.setattr(watched_pass, "arrival_marker", lambda _: device)
    with watch(model, client, prefix, interval=0.01) as watcher:
        model(x), model(x)
        watcher._tick()
        assert client.model_drift(prefix).samples == 0
        device.is_done = True
        model(x)
        eventually(lambda: client.model_drift(prefix).samples == 6)
        device.is_done = False
        model(x)
        assert device.waits == 0
    assert (client.model_drift(prefix).samples, device.threads) == (8, {threading.get_ident()})


def test_nothing_is_recorded_or_changed_while_a_graph_is_captured(client, model, prefix, x, monkeypatch):
    plain = operations(model, x)
    with watch(model, client, prefix), follow(model, client, prefix, interval=0.01) as follower:
        with monkeypatch.context() as capture:
            for module in (watching, following):
                capture.setattr(module, "is_capturing", lambda: True)
            client.put_state(f"{prefix}.0.1", running_mean=[1, 1, 1])
            eventually(lambda: follower._gate._change)
            with pytest.warns(UserWarning, match="replays of a CUDA graph"):
                assert operations(model, x) == plain
        model(x)
    assert (follower.updates, client.model_drift(prefix).samples) == (1, 2)
    assert torch.Tag.cudagraph_unsafe in torch.ops.bn_client.record.default.tags


def test_on_a_device_the_models_own_thread_copies_a_promotion_in(client, model, prefix, x):
    held = model[0][1].running_mean
    with follow(model, client, prefix, interval=0.01) as follower:
        follower._gate._is_on_host = lambda: False
        client.put_state(f"{prefix}.0.1", running_mean=[1, 1, 1])
        eventually(lambda: follower._gate._change)
        assert follower.updates == 0
        names = operations(model, x)
    assert names.index("copy_") < names.index("convolution") and held.tolist() == [1, 1, 1]
