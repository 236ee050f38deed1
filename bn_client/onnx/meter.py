"""Measuring a graph's points: a copy of the graph that gives their moments in place of its outputs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from bn_client.onnx.graph import FIELDS, find_constants, settings_of
from bn_client.onnx.points import Model, Point, batch_input, find_points, folder_of, read_model, title
from bn_client.watch.tally import BatchMoments
from bn_core.errors import InvalidInput

Feed = Mapping[str, Any]

_OWN = "bn_client/"  # begins the names that are added to a graph
_AXES_AS_INPUT = 18  # the opset from which ReduceMean takes its axes as an input


class Meter:
    """Outputs within a graph keep its nodes from being fused, which changes its results. So this never serves."""

    def __init__(self, model: Model, options: Any = None, **session: Any) -> None:
        """`options` and `session` are for `onnxruntime.InferenceSession`."""
        copy, folder = read_model(model), folder_of(model)
        self.points = find_points(copy, title(model))
        self.batch_input = batch_input(copy, self.points[0])
        self.batchnorms = _batchnorms(copy, self.points, folder)  # those whose numbers the graph still has, as layers
        _give_moments(copy, self.points)
        if options is None:
            options = runtime().SessionOptions()
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # it is idle most of the time
        if folder:  # weights in other files stay there, since a graph of over 2 GB cannot be serialized
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        try:
            self._session = runtime().InferenceSession(copy.SerializeToString(), options, **session)
        except Exception as error:  # ONNX Runtime's errors have no common class
            raise InvalidInput("invalid_value", f"ONNX Runtime cannot load {title(model)}: {error}") from None

    def measure(self, feed: Feed) -> Iterator[tuple[str, BatchMoments]]:
        """Return each point's path and moments for one batch."""
        outputs = self._session.run(None, feed)
        return (
            (point.path, BatchMoments(int(shape.prod()) // mean.size, int(shape[0]), mean.ravel(), var.ravel()))
            for point, mean, var, shape in zip(self.points, outputs[::3], outputs[1::3], outputs[2::3], strict=True)
            if shape.all()
        )

    def rows_of(self, feed: Feed) -> int:
        """Return the number of inputs in a feed, without running it."""
        value = feed.get(self.batch_input, [None])
        shape = [len(value)] if isinstance(value, list) else value.shape() if callable(value.shape) else value.shape
        return int(shape[0]) if len(shape) else 1


def runtime() -> Any:
    """Return onnxruntime. The commands that only read graphs do without it, and a GPU's build has another name."""
    try:
        import onnxruntime
    except ImportError:
        raise ImportError("bn_client.onnx needs onnxruntime: install the extra `onnx`", name="onnxruntime") from None
    return onnxruntime


def _batchnorms(model: ModelProto, points: Sequence[Point], folder: str) -> dict[str, dict[str, Any]]:
    """Return the config and the state of each point whose node has plain constants. Quantized ones are left out."""
    constants, layers = find_constants(model.graph), {}
    for point in points:
        if point.node is not None and constants.keys() >= set(point.node.input[1:]):
            vectors = [
                numpy_helper.to_array(constants[name].tensor, folder).astype(np.float64)
                for name in point.node.input[1:]
            ]
            eps, momentum = settings_of(point.node)
            config = {"num_features": vectors[0].size, "eps": eps, "momentum": momentum}
            layers[point.path] = {"config": config, "state": dict(zip(FIELDS, vectors, strict=True))}
    return layers


def _give_moments(model: ModelProto, points: Sequence[Point]) -> None:
    """Replace the model's outputs with each point's mean, variance and shape."""
    graph = model.graph
    opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)

    def constant(values: list[int]) -> str:
        name = f"{_OWN}constant{len(graph.initializer)}"
        graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), name))
        return name

    def node(operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{_OWN}{operator}{len(graph.node)}"
        graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def mean_along(axis: int, x: str) -> str:
        if opset >= _AXES_AS_INPUT:
            return node("ReduceMean", x, constant([axis]))
        return node("ReduceMean", x, axes=[axis])

    def channel_means(x: str) -> str:
        """One axis at a time, which the runtime has fast kernels for, and which keeps float32's sums short."""
        return mean_along(0, mean_along(2, x))

    del graph.output[:]
    model.ir_version = max(model.ir_version, 4)  # before that, each constant had to be listed as an input too
    for point in points:
        layout = [0, 0, -1] if point.last_axis_channels is None else [0, -1, point.last_axis_channels]
        x = node("Reshape", node("Cast", point.tensor, to=TensorProto.FLOAT), constant(layout))
        if point.last_axis_channels is not None:
            x = node("Transpose", x, perm=[0, 2, 1])
        mean = channel_means(x)
        deviations = node("Sub", x, mean)  # E[x²] - E[x]² would cancel
        var = channel_means(node("Mul", deviations, deviations))
        graph.output.extend(helper.make_empty_tensor_value_info(name) for name in (mean, var, node("Shape", x)))
