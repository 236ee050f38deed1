"""The points of an ONNX graph where a BatchNorm is, or was before it was folded away."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx.inliner
from onnx import ModelProto, NodeProto

from bn_client.onnx.graph import BATCHNORM, all_nodes, batchnorm_nodes, find_constants, short_path, shows_folding
from bn_client.watch.watcher import WITHOUT_BATCHNORM
from bn_core.errors import InvalidInput

Model = str | os.PathLike[str] | bytes | ModelProto

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_OPAQUE = ("QLinearConv", "ConvInteger", "FusedConv", "NhwcConv", "NhwcFusedConv")  # their plain output is never made
_CARRIERS = ("Cast", "Identity", "QuantizeLinear", "DequantizeLinear", "Transpose")  # they leave values as they are
_POOLS = ("GlobalAveragePool", "GlobalMaxPool", "ReduceMean")
_OTHER_NORMS = ("LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization")


class Point(NamedTuple):
    """One tensor to measure. Several have the same path where a module runs more than once."""

    path: str
    tensor: str
    node: NodeProto | None = None  # the BatchNormalization that reads it, if that is still there
    last_axis_channels: int | None = None  # its channels, if they are on its last axis and not on axis 1


def read_model(model: Model) -> ModelProto:
    """Return a copy of the model that may be changed, with its functions written out. External weights are not read."""
    try:
        if isinstance(model, str | os.PathLike):
            loaded = onnx.load(model, format="protobuf", load_external_data=False)
        else:
            loaded = onnx.load_from_string(model if isinstance(model, bytes) else serialized(model))
        return onnx.inliner.inline_local_functions(loaded) if loaded.functions else loaded
    except Exception as error:  # a damaged file fails in any way at all
        raise InvalidInput("invalid_value", f"{title(model)} cannot be read as ONNX: {error}") from None


def serialized(model: ModelProto) -> bytes:
    try:
        return bytes(model.SerializeToString())
    except Exception:  # protobuf's error depends on its build
        raise ValueError(
            "a graph in memory can have 2 GB at most; save it with external data, and give its path"
        ) from None


def folder_of(model: Model) -> str:
    """Return where a model's external weights lie, or an empty string if it is no file."""
    return str(Path(model).absolute().parent) if isinstance(model, str | os.PathLike) else ""


def batch_input(model: ModelProto, point: Point) -> str:
    """Return the input that a point's rows come from. One whose first axis is free goes before a table or a mask."""
    makers = {output: node for node in model.graph.node for output in node.output}
    reached, waiting = dict[str, None](), [point.tensor]
    while waiting:
        if (name := waiting.pop()) not in reached:
            reached[name] = None
            waiting += reversed(makers[name].input) if name in makers else []
    axes = {each.name: each.type.tensor_type.shape.dim for each in model.graph.input}
    constants = {tensor.name for tensor in model.graph.initializer}
    found = [name for name in reached if axes.get(name) and name not in constants]
    return min(found, key=lambda name: (axes[name][0].dim_value > 0, -len(axes[name])), default="")


def title(model: Model) -> str:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else "the model"


def find_points(model: ModelProto, name: str) -> list[Point]:
    """Return the points in the order in which they run. Warn of what cannot be watched, and refuse if nothing can."""
    try:
        graph = _Graph(model)
        points = graph.points()
    except (ValueError, IndexError) as error:
        raise InvalidInput("invalid_value", f"{name} is a damaged ONNX model: {error}") from None
    hidden = "; ".join(graph.what_is_hidden())
    if not points:
        cause = hidden or f"it has no BatchNorm, and no convolution that one was folded into; {WITHOUT_BATCHNORM}"
        raise InvalidInput("invalid_value", f"{name} has nothing to watch: {cause}")
    if hidden:
        warnings.warn(f"{name} is watched only in part: {hidden}", stacklevel=4)
    return points


class _Graph:
    def __init__(self, model: ModelProto) -> None:
        self._graph = model.graph
        self._nodes = list(model.graph.node)
        self._constants = find_constants(model.graph)
        self._makers = {output: node for node in self._nodes for output in node.output}
        self._readers: defaultdict[str, list[NodeProto]] = defaultdict(list)
        for node in self._nodes:
            for name in node.input:
                self._readers[name].append(node)

    def points(self) -> list[Point]:
        """Where folding has left no trace and no BatchNorm remains, any convolution with a bias may have taken one."""
        layers = batchnorm_nodes(self._graph, self._constants)
        paths = {node.output[0]: path for path, nodes in layers.items() for node in nodes}
        spelt_out = {node.output[0]: point for node in self._nodes for point in self._spelt_out(node)}
        norms = paths.keys() | spelt_out.keys()
        normalized = {self._origin(node.input[0]) for node in self._nodes if node.output[0] in norms}
        linear = [x for x in self._nodes if x.op_type in (*_CONVOLUTIONS, "Gemm") and x.domain in ("", "ai.onnx")]
        folded = {node.output[0] for node in linear if _has_bias(node) and shows_folding(node, self._weights(node))}
        if not (norms or folded or any(node.op_type in _OTHER_NORMS for node in self._nodes)):
            folded = self._biased_convolutions()
        points: list[Point] = []
        for index, node in enumerate(self._nodes):
            output = node.output[0]
            if output in paths:
                points.append(Point(paths[output], node.input[0], node))
            elif output in spelt_out or (output in folded and output not in normalized):
                path = short_path(node.name or f"{node.op_type}{index}")
                is_taken = path in layers or any(point.path == path for point in points)
                point = spelt_out.get(output, Point("", output))
                points.append(point._replace(path=f"{path}-{index}" if is_taken else path))
        return points

    def what_is_hidden(self) -> Iterator[str]:
        nested = [node for outer in self._nodes for node in list(all_nodes([outer]))[1:]]
        if any(node.op_type in (BATCHNORM, *_CONVOLUTIONS) for node in nested):
            yield "layers within a branch or a loop cannot be measured; export the model without those"
        opaque = {x.op_type for x in self._nodes if x.op_type in _OPAQUE or (x.op_type == "Conv" and "." in x.domain)}
        if opaque:
            yield (
                f"its {' and '.join(sorted(opaque))} nodes hide their convolutions' outputs; use the graph from before "
                "the runtime optimized it, or quantize that in the QDQ format"
            )

    def _spelt_out(self, node: NodeProto) -> Iterator[Point]:
        """Keras writes a BatchNorm as Sub, Mul and Add. Only a Sub and a Mul, of an input, normalize pixels."""
        if node.op_type != "Sub" or node.input[1] not in self._constants or node.input[0] in self._constants:
            return
        shape = list(self._constants[node.input[1]].tensor.dims)
        channels = max(shape, default=1)
        then = self._readers[node.output[0]]
        if channels < 2 or shape.count(1) != len(shape) - 1 or [each.op_type for each in then] != ["Mul"]:
            return
        is_shifted = any(each.op_type == "Add" for each in self._readers[then[0].output[0]])
        if is_shifted or self._origin(node.input[0]) in self._makers:
            yield Point("", node.input[0], last_axis_channels=channels if shape[-1] == channels else None)

    def _biased_convolutions(self) -> set[str]:
        """Those after a global pool are left out: they belong to a head, or to a squeeze-and-excitation block."""
        pooled, found = set[str](), set[str]()
        for node in self._nodes:
            data = [name for name in node.input if name and self._origin(name) not in self._constants]
            if node.op_type in _POOLS or (data and pooled.issuperset(data)):
                pooled.update(node.output)
            elif node.op_type in _CONVOLUTIONS and "." not in node.domain and _has_bias(node):
                found.add(node.output[0])
        return found

    def _weights(self, node: NodeProto) -> Iterator[str]:
        for name in node.input[1:]:
            yield name
            yield self._origin(name)

    def _origin(self, name: str) -> str:
        """Return the name that a value had before it was cast, transposed or quantized."""
        for _ in self._nodes:  # a damaged graph can have a cycle
            if name not in self._makers or self._makers[name].op_type not in _CARRIERS:
                break
            name = self._makers[name].input[0]
        return name


def _has_bias(node: NodeProto) -> bool:
    """Folding a BatchNorm into a node always gives it one."""
    return len(node.input) > 2 and bool(node.input[2])
