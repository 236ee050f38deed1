import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from bn_engine import Engine, SetupError, Unavailable
from bn_engine.backends import torch_ops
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
    assert backends.torch_for(np.zeros((99, 1, 1))) is not gpu
    assert backends.torch_for(np.zeros((100, 1, 1))) is gpu


def test_a_device_that_is_never_faster_is_never_chosen():
    class Slow(InPlace):
        def upload(self, blocks):
            time.sleep(0.3)
            yield from blocks[:1]

        def download(self, results, blocks):
            next(iter(results))

    assert Backends("cpu").crossover(torch_ops.TorchBackend(Slow())) == np.inf


def run_out_of_memory(monkeypatch, function, on_call):
    real, calls = getattr(torch_ops, function), iter(range(1, 1000))

    def failing(*arguments):
        if next(calls) == on_call:
            raise torch.OutOfMemoryError
        return real(*arguments)

    monkeypatch.setattr(torch_ops, function, failing)


@pytest.mark.parametrize("engine", ["staged"], indirect=True)
def test_out_of_memory_refuses_before_the_commit_and_falls_back_after_it(engine, monkeypatch, rng):
    engine.create("a", num_features=2)
    x = rng.normal(size=(100_000, 2))
    for _ in range(3):  # more often than there are lanes: a failure must give its lane back
        run_out_of_memory(monkeypatch, "_measure", on_call=2)
        with pytest.raises(Unavailable) as refusal:
            engine.train("a", x)
        assert (refusal.value.code, engine.layer("a").version) == ("device_out_of_memory", 0)
    run_out_of_memory(monkeypatch, "_map", on_call=2)
    assert_close(engine.train("a", x), train_output(x), 1e-9)


def test_the_engine_imports_no_http():
    probe = "import sys, bn_engine; print({'fastapi', 'service', 'httpx', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == "set()"
