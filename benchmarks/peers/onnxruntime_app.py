"""ONNX Runtime behind Granian, an HTTP server in Rust, with no framework and no protocol: the body is the tensor."""

from typing import Any

import numpy as np
import onnxruntime
import orjson
from onnx import TensorProto, helper, numpy_helper
from reference import SHAPES, state


def _session(name: str, training: bool) -> Any:
    vectors = state(SHAPES[name][1])
    outputs = ["y", "new_mean", "new_var"] if training else ["y"]
    inputs = ["x", "weight", "bias", "running_mean", "running_var"]
    graph = helper.make_graph(
        [helper.make_node("BatchNormalization", inputs, outputs, training_mode=int(training))],
        name,
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, SHAPES[name])],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, None) for output in outputs],
        [numpy_helper.from_array(vector, field) for field, vector in vectors.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 15)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


_SESSIONS = {(name, mode): _session(name, mode == "train") for name in SHAPES for mode in ("infer", "train")}


async def app(scope: Any, protocol: Any) -> None:
    if scope.path == "/":
        protocol.response_empty(200, [])
        return
    _, form, name, mode = scope.path.split("/")
    body = await protocol()
    x = np.frombuffer(body, np.float32) if form == "raw" else np.array(orjson.loads(body)["data"], np.float32)
    [y] = _SESSIONS[name, mode].run(["y"], {"x": x.reshape(SHAPES[name])})
    answer = y.tobytes() if form == "raw" else orjson.dumps({"data": y}, option=orjson.OPT_SERIALIZE_NUMPY)
    protocol.response_bytes(200, [], answer)
