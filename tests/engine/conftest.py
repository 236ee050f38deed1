import pytest
import torch

from bn_engine import Engine
from bn_engine.backends.torch_ops import TorchBackend
from bn_engine.backends.transfer import Staged

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")


@pytest.fixture(params=["fused", "torch", "staged", pytest.param("cuda", marks=NEEDS_GPU)])
def engine(request, tmp_path):
    """An engine on each backend. `staged` is the GPU's code, buffers and all, on CPU tensors."""
    device = "cuda" if request.param == "cuda" else "cpu"
    with Engine(tmp_path / "store.db", device=device, fused_kernels=request.param == "fused") as opened:
        if request.param == "staged":
            opened.normalizer.backends.use_gpu(TorchBackend(Staged(torch.device("cpu"), block_values=1 << 16)), 0)
        yield opened
