"""ONNX models and the service. It needs the extra `onnx`, which is onnx and onnxruntime, and no torch.

The examples take as given what those of `bn_client` do, and also the file "model.onnx", which is published as
"graph", and `feed`, which holds 64 inputs for it.
"""

from importlib.util import find_spec

if find_spec("onnx") is None:
    raise ImportError("bn_client.onnx needs onnx and onnxruntime: install the extra `onnx`", name="onnx")

from bn_client.onnx.publishing import publish
from bn_client.onnx.watching import WatchedSession, watch

__all__ = ["WatchedSession", "publish", "watch"]
