"""The BatchNormalization nodes of ONNX models: reading them, writing them, and setting them in place."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bn_cli.checkpoints.manifest import MANIFEST, Manifest
from bn_cli.checkpoints.torch_files import check_vector, reading
from bn_cli.display import counted
from bn_cli.extras import optional
from bn_cli.failure import Failure
from bn_client import LayerInfo
from bn_client.torch.entries import equivalent_entries, own_eps
from bn_client.torch.state_dicts import Upload, narrowed
from bn_core.names import dotted, relative

_FIELDS = ("weight", "bias", "running_mean", "running_var")  # a node's inputs, after the data
_OPERATOR = "BatchNormalization"
_FLOATS = {"FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16"}  # the types that the operator takes
_OPSET, _IR_VERSION = 15, 8  # old enough for runtimes in the field
KEEP_BATCHNORM = "export it from PyTorch with do_constant_folding=False, or under dynamo with optimize=False"


def is_onnx(path: Path) -> bool:
    """Protobuf has no magic number. A model starts with its IR version, and then with another of its first fields."""
    with suppress(OSError), path.open("rb") as file:
        return bool(re.fullmatch(rb'\x08[\x01-\x1f][\x12\x1a"(2:B]', file.read(3)))
    return False


class OnnxModel:
    def __init__(self, path: Path) -> None:
        self._onnx, self._path = optional("onnx", "onnx"), path
        self._graphs = optional("bn_client.onnx.graph", "onnx")
        self._folder = path.absolute().parent  # of external data
        self._digests: dict[str, str] = {}
        with reading(path, "cannot be read as ONNX"):
            self._model = self._onnx.load(path, format="protobuf", load_external_data=False)
            self._constants = self._graphs.find_constants(self._model.graph)
            self._nodes = self._find_layers()

    def folded(self) -> int:
        """How many convolutions show that a BatchNorm was folded into them. Folding may also leave no trace."""
        convolutions = (node for node in self._model.graph.node if "Conv" in node.op_type)
        return sum(self._graphs.shows_folding(node, node.input[1:]) for node in convolutions)

    def manifest_text(self) -> str | None:
        return next((each.value for each in self._model.metadata_props if each.key == MANIFEST), None)

    def tensors(self) -> dict[str, torch.Tensor]:
        """The layers' vectors, named as in a state dict."""
        return {
            dotted(path, field): self._vector(name)
            for path, (node, *_) in self._nodes.items()
            for field, name in zip(_FIELDS, node.input[1:], strict=True)
        }

    def uploads(self, prefix: str) -> list[Upload]:
        tensors = self.tensors()
        return [  # ONNX trains with the biased variance
            Upload.of(tensors, prefix, path, *self._graphs.settings_of(node), axis=1, variance="biased")
            for path, (node, *_) in self._nodes.items()
        ]

    def with_statistics(self, prefix: str, layers: Sequence[LayerInfo], partial: bool) -> tuple[bytes, list[str]]:
        """The model with every node set from its layer, and those layers' paths."""
        self._onnx.load_external_data_for_model(self._model, str(self._folder))
        by_path, graph = {relative(prefix, layer.name): layer for layer in layers}, self._model.graph
        for path, nodes in self._nodes.items():
            if path not in by_path:
                raise Failure(f"{self._path} has the node {path!r}, and there is no layer {dotted(prefix, path)!r}")
            layer = by_path[path]
            for place, (field, values) in enumerate(_inputs(layer).items(), 1):
                old = self._array(nodes[0].input[place])
                with np.errstate(over="ignore"):
                    new = values.numpy().astype(old.dtype)
                if new.shape != old.shape or not np.isfinite(new).all():
                    raise Failure(f"the {field} of {layer.name!r} does not fit its node's {old.dtype} {[*old.shape]}")
                self._set_input(nodes, place, dotted(path, field), new)
            for node in nodes:
                kept = [each for each in node.attribute if each.name != "epsilon"]
                del node.attribute[:]
                node.attribute.extend([*kept, self._onnx.helper.make_attribute("epsilon", own_eps(layer))])
        notes = {each.key: each.value for each in self._model.metadata_props if each.key != MANIFEST}
        self._onnx.helper.set_model_props(self._model, notes)  # an earlier export's manifest would now be wrong
        if not partial:
            self._require_all([layer.name for path, layer in by_path.items() if path not in self._nodes])
        if graph.ByteSize() >= 2**31:
            raise Failure(f"{self._path} takes over 2 GiB with its weights, which one ONNX file cannot hold")
        return self._model.SerializeToString(), [*self._nodes]

    def _require_all(self, without_node: list[str]) -> None:
        """New statistics in some layers and old ones in the rest make a model that nobody has tried."""
        if without_node:
            fault = f"has no node for {counted(len(without_node), 'layer')}, such as {without_node[0]!r}"
        elif folded := self.folded():
            fault = f"seems to have a BatchNorm folded into {counted(folded, 'convolution')}"
        else:
            return
        raise Failure(
            f"{self._path} {fault}. A BatchNorm that was folded into its convolution would keep its old statistics; "
            f"{KEEP_BATCHNORM}. If the file is meant to lack them, give --partial"
        )

    def _set_input(self, nodes: list[Any], place: int, label: str, values: np.typing.NDArray[Any]) -> None:
        """In place, so that the file imports under the same names again, unless other nodes read that tensor too."""
        graph, name = self._model.graph, nodes[0].input[place]
        readers = sum([*node.input].count(name) for node in self._graphs.all_nodes(graph.node))
        own = next((tensor for tensor in graph.initializer if tensor.name == name), None)
        alias = next((node for node in graph.node if name in node.output), None)
        is_cast = alias is not None and alias.op_type.startswith("Cast")  # its name would not tell the layer's
        if readers > len(nodes) or is_cast or any(node.input[place] != name for node in nodes):
            taken = self._constants.keys() | {output for node in graph.node for output in node.output}
            name = next(free for count in range(len(taken) + 1) if (free := label + "_" * count) not in taken)
            for node in nodes:
                node.input[place] = name
        elif own is not None:
            graph.initializer.remove(own)
        else:
            graph.node.remove(alias)
        tensor = self._onnx.numpy_helper.from_array(values, name)
        self._constants[name] = self._graphs.Constant(tensor, (name,))
        graph.initializer.append(tensor)

    def _find_layers(self) -> dict[str, list[Any]]:
        graph = self._model.graph
        functions = (node for each in self._model.functions for node in each.node)
        everywhere = list(self._graphs.all_nodes([*graph.node, *functions]))
        layers: dict[str, list[Any]] = self._graphs.batchnorm_nodes(graph, self._constants)
        if sum(node.op_type == _OPERATOR for node in everywhere) > sum(map(len, layers.values())):
            raise Failure(f"{self._path} has {_OPERATOR} within a function, branch or loop, which cannot be read")
        if not layers:
            raise Failure(f"{self._path} has no {_OPERATOR} node{_where_it_went({x.op_type for x in everywhere})}")
        for path, (node, *_) in layers.items():
            if not self._constants.keys() >= {*node.input[1:]}:
                raise Failure(f"{self._path}: the node {node.name or path!r} has statistics that are not constants")
        return layers

    def _vector(self, name: str) -> torch.Tensor:
        return torch.tensor(self._array(name).astype(np.float64))

    def _array(self, name: str) -> Any:
        tensor, _, casts = self._constants[name]
        with reading(self._path, f"has a damaged tensor, {name!r}"):
            kinds = {self._onnx.TensorProto.DataType.Name(each) for each in (tensor.data_type, *casts)}
            check_vector(self._path, name, tensor.dims, floats=kinds <= _FLOATS)
            external = {entry.key: entry.value for entry in tensor.external_data}
            array = self._onnx.numpy_helper.to_array(tensor, str(self._folder))  # refuses a location outside the folder
            if "checksum" in external and self._onnx.external_data_helper.uses_external_data(tensor):
                self._check_digest(external["location"], external["checksum"])
            for cast in casts:
                array = array.astype(self._onnx.helper.tensor_dtype_to_np_dtype(cast))
            return array

    def _check_digest(self, location: str, expected: str) -> None:
        """A tensor may record the SHA-1 of the file that holds its values, which onnx does not verify."""
        if location not in self._digests:
            with (self._folder / location).open("rb") as file:
                self._digests[location] = hashlib.file_digest(file, "sha1").hexdigest()
        if self._digests[location] != expected.lower():
            raise ValueError(f"the checksum of {location!r} is wrong")


def onnx_bytes(prefix: str, layers: Sequence[LayerInfo], whole: bool) -> bytes:
    """A model with one node for each layer, from its own input [N, C] to its own output."""
    onnx = optional("onnx", "onnx")
    paths = {relative(prefix, layer.name): layer for layer in layers}
    tensors = narrowed({dotted(path, field): x for path, layer in paths.items() for field, x in _inputs(layer).items()})
    constants = [onnx.numpy_helper.from_array(tensor.numpy(), name) for name, tensor in tensors.items()]
    nodes, inputs, outputs = [], list[Any](), list[Any]()
    for path, layer in paths.items():
        ends = [dotted(path, end) for end in ("input", "output")]
        for name, declared in zip(ends, (inputs, outputs), strict=True):
            shape = [f"{ends[0]}.rows", layer.config["num_features"]]
            declared.append(onnx.helper.make_tensor_value_info(name, constants[0].data_type, shape))
        momentum = 0.1 if layer.config["momentum"] is None else layer.config["momentum"]
        reads = [ends[0], *(dotted(path, field) for field in _FIELDS)]
        nodes.append(
            onnx.helper.make_node(
                _OPERATOR, reads, ends[1:], layer.name, epsilon=own_eps(layer), momentum=1.0 - momentum
            )
        )
    graph = onnx.helper.make_graph(nodes, prefix, inputs, outputs, constants)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
    onnx.helper.set_model_props(model, {MANIFEST: Manifest.of(prefix, layers, whole, tensors).model_dump_json()})
    return bytes(model.SerializeToString())


def _inputs(layer: LayerInfo) -> dict[str, torch.Tensor]:
    entries = equivalent_entries(layer, own_eps(layer))
    entries = {"weight": torch.ones_like(mean := entries["running_mean"]), "bias": torch.zeros_like(mean)} | entries
    return {field: entries[field] for field in _FIELDS}


def _where_it_went(operators: set[str]) -> str:
    """Return what may have become of a graph's BatchNorm layers, and how to get them."""
    causes = []
    if any("Conv" in operator or operator == "Gemm" for operator in operators):
        causes.append(
            "its BatchNorm layers, if it had any, were folded into its convolutions, and their statistics are gone. "
            f"Import the checkpoint instead, or {KEEP_BATCHNORM}"
        )
    if {"Sub", "Mul"} <= operators:
        causes.append("Keras writes BatchNorm as Sub, Mul and Add: import its .keras file instead")
    return f": {'. '.join(causes)}. To only watch it, use bn_client.onnx" if causes else ""
