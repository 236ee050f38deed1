"""Measuring a graph's points: a copy of the graph that gives their moments in place of its outputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper, numpy_helper

from bn_client.onnx.graph import FIELDS, find_constants, settings_of
from bn_client.onnx.points import Model, Point, find_points, read_model, title
from bn_core.errors import InvalidInput
from bn_core.profile.moments import pooled
from bn_core.profile.shard import Shard

Feed = Mapping[str, Any]

_OWN = "bn_client/"  # begins the names that are added to a graph
_AXES_AS_INPUT = 18  # the opset from which ReduceMean takes its axes as an input


class Inputs(NamedTuple):
    """Of one layer's inputs. A batch that is not finite counts only as skipped."""

    values: int  # how many each channel had
    rows: int
    skipped_values: int
    skipped_rows: int
    mean: NDArray[np.float64]
    squares: NDArray[np.float64]  # the sum of squared deviations from the mean

    @classmethod
    def of(cls, mean: NDArray[Any], var: NDArray[Any], shape: NDArray[np.int64]) -> "Inputs":
        values, rows = int(shape.prod()) // mean.size, int(shape[0])
        if not np.isfinite(var).all():
            return cls(0, 0, values, rows, np.zeros(mean.size), np.zeros(mean.size))
        return cls(values, rows, 0, 0, mean.ravel().astype(np.float64), values * var.ravel().astype(np.float64))

    def merged(self, other: "Inputs | None") -> "Inputs":
        if other is None:
            return self
        values, mean, squares = pooled(*((each.values, each.mean, each.squares) for each in (self, other)))
        return Inputs(
            values=values,
            rows=self.rows + other.rows,
            skipped_values=self.skipped_values + other.skipped_values,
            skipped_rows=self.skipped_rows + other.skipped_rows,
            mean=mean,
            squares=squares,
        )

    def shard(self) -> Shard:
        var = self.squares / max(self.values, 1)
        return Shard(self.values, self.mean, var, self.rows + self.skipped_rows, self.skipped_values or None)


class Meter:
    """Outputs within a graph keep its nodes from being fused, which changes its results. So this never serves."""

    def __init__(self, model: Model, options: Any = None, **session: Any) -> None:
        """`options` and `session` are for `onnxruntime.InferenceSession`."""
        copy = read_model(model)
        self.points = find_points(copy, title(model))
        self.batchnorms = _batchnorms(copy, self.points)  # those whose numbers the graph still has, as layers
        _give_moments(copy, self.points)
        if options is None:
            options = runtime().SessionOptions()
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # it is idle most of the time
        try:
            self._session = runtime().InferenceSession(copy.SerializeToString(), options, **session)
        except Exception as error:  # ONNX Runtime's errors have no common class
            raise InvalidInput("invalid_value", f"ONNX Runtime cannot load {title(model)}: {error}") from None

    def measure(self, feed: Feed) -> dict[str, Inputs]:
        """Return each layer's moments for one batch, by path."""
        outputs = self._session.run(None, feed)
        found: dict[str, Inputs] = {}
        for index, point in enumerate(self.points):
            mean, var, shape = outputs[3 * index : 3 * index + 3]
            if shape.all():
                found[point.path] = Inputs.of(mean, var, shape).merged(found.get(point.path))
        return found


def runtime() -> Any:
    """Return onnxruntime. The commands that only read graphs do without it, and a GPU's build has another name."""
    try:
        import onnxruntime
    except ImportError:
        raise ImportError("bn_client.onnx needs onnxruntime: install the extra `onnx`", name="onnxruntime") from None
    return onnxruntime


def _batchnorms(model: ModelProto, points: Sequence[Point]) -> dict[str, dict[str, Any]]:
    """Return the config and the state of each point whose node has plain constants. Quantized ones are left out."""
    constants, layers = find_constants(model.graph), {}
    for point in points:
        if point.node is not None and constants.keys() >= set(point.node.input[1:]):
            vectors = [
                numpy_helper.to_array(constants[name].tensor).astype(np.float64) for name in point.node.input[1:]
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
