import asyncio
import subprocess
import sys
import time
import weakref

import httpx
import numpy as np
import pytest
import torch

from bn_engine import Engine, SetupError, Unavailable
from bn_engine.backends import devices, torch_ops
from bn_engine.backends.devices import Backends
from bn_engine.backends.fused import FusedOperand
from bn_engine.backends.transfer import InPlace, Staged
from tests.support.oracle import assert_close, train_output


@pytest.mark.parametrize(("device", "words"), [("cuda:63", "CUDA GPUs are visible"), ("tpu", "auto, cpu, cuda")])
def test_an_absent_device_is_a_clear_error_and_creates_no_store(tmp_path, device, words):
    with pytest.raises(SetupError, match=words):
        Engine(tmp_path / "store.db", device=device)
    assert not list(tmp_path.iterdir())


def test_batches_go_to_the_gpu_from_its_crossover():
    backends, gpu = Backends("cpu"), torch_ops.TorchBackend(Staged(torch.device("cpu")))
    backends.use_gpu(gpu, 100)
    assert isinstance(backends.load(np.zeros((99, 1, 1))), FusedOperand)
    assert isinstance(backends.load(np.zeros((100, 1, 1))), torch_ops.TorchOperand)
    backends.use_gpu(gpu, {(np.dtype("f2"), "backward"): 1})
    half, single = np.zeros((9, 1, 1), "f2"), np.zeros((9, 1, 1), "f4")
    chosen = [backends.load(half), backends.load_gradient(single, single)[0], backends.load_gradient(half, half)[0]]
    assert [type(operand) for operand in chosen] == [FusedOperand, FusedOperand, torch_ops.TorchOperand]


def test_a_device_that_is_never_faster_is_never_chosen():
    class Slow(InPlace):
        def upload(self, blocks):
            time.sleep(0.3)
            yield from blocks[:1]

        def download(self, results, blocks):
            next(iter(results))

    assert Backends("cpu").crossover(torch_ops.TorchBackend(Slow()), (np.dtype("f4"), "forward")) == np.inf


def run_out_of_memory(monkeypatch, function, on_call, error):
    real, calls = getattr(torch_ops, function), iter(range(1, 1000))

    def failing(*arguments):
        if next(calls) == on_call:
            raise error
        return real(*arguments)

    monkeypatch.setattr(torch_ops, function, failing)


@pytest.mark.parametrize("engine", ["staged"], indirect=True)
@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), torch.AcceleratorError("CUDA error: out of memory")])
def test_out_of_memory_refuses_before_the_commit_and_falls_back_after_it(engine, monkeypatch, rng, error):
    engine.create("a", num_features=2)
    x = rng.normal(size=(100_000, 2))
    for _ in range(3):  # more often than there are lanes: a failure must give its lane back
        run_out_of_memory(monkeypatch, "_measure", 2, error)
        with pytest.raises(Unavailable) as refusal:
            engine.train("a", x)
        assert (refusal.value.code, engine.layer("a").version) == ("device_out_of_memory", 0)
    run_out_of_memory(monkeypatch, "_map", 2, error)
    assert_close(engine.train("a", x), train_output(x), 1e-9)


def test_the_engine_imports_no_http():
    probe = "import sys, bn_engine; print({'fastapi', 'service', 'httpx', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == "set()"


class Card(Staged):
    """The GPU's code on CPU tensors, under a GPU's name, until it is told to fail as CUDA does."""

    broken = False

    def upload(self, blocks):
        if Card.broken:
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nCUDA kernel errors might be…")
        yield from super().upload(blocks)


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(Card, "broken", False)
    monkeypatch.setattr(devices, "resolve", lambda _: "cuda:0")
    monkeypatch.setattr(devices, "_torch_backend", lambda _: torch_ops.TorchBackend(Card(torch.device("cpu:0"))))
    monkeypatch.setattr(Backends, "crossover", lambda *_: 4)
    return Card


def test_a_gpu_that_cannot_be_used_is_left_under_auto_and_stops_the_start_under_cuda(tmp_path, card, caplog):
    card.broken = True
    with Engine(tmp_path / "store.db", device="auto") as engine:
        assert engine.device == "cpu"
    assert "illegal memory access was encountered; serving on the CPU" in caplog.text
    with pytest.raises(SetupError, match="cuda:0 is visible, but cannot be used"):
        Engine(tmp_path / "store.db", device="cuda")


def test_a_deferred_initialization_error_leaves_auto_on_the_cpu(card, monkeypatch):
    def fail(_):
        raise torch.cuda.DeferredCudaCallError("CUDA call failed lazily at initialization")

    monkeypatch.setattr(devices, "_torch_backend", fail)
    assert Backends("auto").device == "cpu"
    with pytest.raises(SetupError, match="failed lazily"):
        Backends("cuda")


def test_auto_lets_go_of_a_gpu_that_it_never_uses(card, monkeypatch):
    cards, alive_when_freed = weakref.WeakSet(), []
    monkeypatch.setattr(Backends, "crossover", lambda _, gpu, work: cards.add(gpu) or np.inf)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: alive_when_freed.append(len(cards)))
    assert (Backends("auto").device, alive_when_freed) == ("cpu", [0])


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_after_a_sticky_error_auto_falls_back_and_cuda_is_not_ready(tmp_path, card, device):
    async def scenario(http):
        async def infer():
            return (await http.post("/v1/layers/a/infer", json={"data": [[1]] * 4})).status_code

        await http.put("/v1/layers/a", json={"num_features": 1})
        before = await infer(), (await http.get("/readyz")).json()["device"]
        card.broken = True
        return before, [await infer(), await infer()], await http.get("/readyz"), (await http.get("/metrics")).text

    application = pytest.importorskip("service.app")
    app = application.create_app(application.Settings(store=str(tmp_path / "store.db"), device=device))
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")
    before, after, ready, metrics = asyncio.run(scenario(http))
    assert before == (200, "cpu:0")
    if device == "auto":
        assert (after, ready.json()["device"]) == ([200, 200], "cpu")
        assert 'bn_batches_total{device="cpu"} 2.0' in metrics
    else:
        assert (after, ready.status_code, ready.json()["code"]) == ([503, 503], 503, "device_failed")
