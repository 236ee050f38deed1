"""Reading an ONNX graph: its constants, its BatchNormalization nodes, and the traces that folding leaves."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto

BATCHNORM = "BatchNormalization"
FIELDS = ("weight", "bias", "running_mean", "running_var")  # a node's inputs, after the data

# What torch's two exporters, and ONNX Runtime, call the tensors of a convolution that has swallowed its BatchNorm.
# Quantizing them, or casting them, adds to the end of the name.
_FOLDED_TENSOR = re.compile(r"onnx::Conv_\d+|.*\.weight_bias|ConvBnFusion_")
# A node that had a bias keeps its tensors' names. But torch's default exporter notes on it what it was made from.
_ORIGIN_NOTES = ("pkg.onnxscript.rewriter.rule_name", "pkg.torch.onnx.fx_node")
_FOLDED_ORIGIN = re.compile(r"FuseBatchNorm|target=torch\.ops\.aten\.\w*batch_norm")
_LONGEST_PATH = 150  # which leaves room for a prefix. Converters from TensorFlow write far longer names


class Constant(NamedTuple):
    tensor: TensorProto
    names: tuple[str, ...]  # its own, and then those that it had on the way from the tensor
    casts: tuple[int, ...] = ()  # the types that it went through


def find_constants(graph: GraphProto) -> dict[str, Constant]:
    """Return the values that need no input, through the nodes with which tools share tensors and change their type."""
    constants = {tensor.name: Constant(tensor, (tensor.name,)) for tensor in graph.initializer}
    for index, node in enumerate(graph.node):
        if node.op_type not in ("Constant", "Identity", "Cast"):
            continue
        if not node.output or (node.op_type != "Constant" and not node.input):
            raise ValueError(f"the {node.op_type} node {node.name or index!r} lacks its input or output")
        name = node.output[0]
        if node.op_type == "Constant":
            if node.attribute and node.attribute[0].name == "value":
                constants[name] = Constant(node.attribute[0].t, (name,))
        elif node.input[0] in constants:
            tensor, names, casts = constants[node.input[0]]
            types = tuple(attribute.i for attribute in node.attribute if attribute.name == "to")
            constants[name] = Constant(tensor, (name, *names), casts + types)
    return constants


def batchnorm_nodes(graph: GraphProto, constants: dict[str, Constant]) -> dict[str, list[NodeProto]]:
    """Return the nodes by the path of their layer. A module that runs twice is two nodes and one layer."""

    def origins(node: NodeProto) -> list[str]:
        return [constants[name].names[-1] if name in constants else name for name in node.input[1:]]

    layers: dict[str, list[NodeProto]] = {}
    for index, node in enumerate(node for node in graph.node if node.op_type == BATCHNORM):
        if len(node.input) != 1 + len(FIELDS):
            raise ValueError(f"the node {node.name or index!r} has {len(node.input)} inputs, not 5")
        names = constants[node.input[3]].names if node.input[3] in constants else ()
        matches = (re.fullmatch(r"(?:(.+)\.)?running_mean_*", name) for name in names)
        by_tensor = next(filter(None, matches), None)
        path = as_path((by_tensor[1] or "") if by_tensor else node.name or f"bn{index}")
        if path in layers and origins(layers[path][0]) != origins(node):
            path = f"{path}-{index}"
        layers.setdefault(path, []).append(node)
    return layers


def settings_of(node: NodeProto) -> tuple[float, float]:
    """Return a BatchNormalization's ε, and its momentum as torch counts it: ONNX's weights the old state."""
    given = {each.name: float(str(np.float32(each.f))) for each in node.attribute}  # 1e-5 is stored as 9.99999974e-6
    return given.get("epsilon", 1e-5), round(1 - given.get("momentum", 0.9), 9)


def shows_folding(node: NodeProto, tensors: Iterable[str]) -> bool:
    """Say whether a node with these weights has swallowed a BatchNorm. Folding may also leave no trace."""
    notes = (each.value for each in getattr(node, "metadata_props", ()) if each.key in _ORIGIN_NOTES)
    return any(map(_FOLDED_TENSOR.match, tensors)) or any(map(_FOLDED_ORIGIN.search, notes))


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield these nodes, and those within their branches and loops."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from all_nodes(graph.node)


def as_path(name: str) -> str:
    path = name.strip("/").replace("/", ".").removesuffix(f".{BATCHNORM}")
    return re.sub(r"[^A-Za-z0-9._-]", "_", path)


def short_path(name: str) -> str:
    return as_path(name)[-_LONGEST_PATH:]
