"""What an exported file says of its layers beside their tensors, so that `import` makes the same layers again."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import xxhash
from pydantic import BaseModel, ValidationError
from torch import Tensor

from bn_cli.failure import Failure
from bn_client import LayerInfo
from bn_client.torch.entries import PARAMETERS, STATISTICS
from bn_client.torch.state_dicts import Upload
from bn_core.names import dotted, relative
from bn_engine.errors import explain
from bn_engine.layers.config import LayerConfig

MANIFEST = "batchnorm-service"  # its entry in the metadata of a safetensors file, a state dict or an ONNX model


class _Layer(BaseModel):
    name: str  # relative to the model
    config: LayerConfig
    state: dict[str, Any]  # what the tensors do not hold
    fingerprint: str | None

    @classmethod
    def of(cls, prefix: str, layer: LayerInfo) -> Self:
        state: dict[str, Any] = {"num_batches_tracked": layer.num_batches_tracked}
        for field, counts in (("count", layer.count), ("batches", layer.batches)):
            state[field] = int(counts[0]) if (counts == counts[0]).all() else counts.tolist()
        if layer.sigma is not None:  # torch has no standard scaling, so it gets other numbers with the same effect
            state["running_var"] = layer.running_var.tolist()
            state |= {} if layer.weight is None else {"weight": layer.weight.tolist()}
        name, config = relative(prefix, layer.name), LayerConfig(**layer.config)
        return cls(name=name, config=config, state=state, fingerprint=layer.fingerprint)

    def upload(self, tensors: Mapping[str, Any]) -> Upload:
        fields = (*STATISTICS, *(PARAMETERS if self.config.affine else ()))
        vectors = {field: tensors[dotted(self.name, field)].double().numpy() for field in fields}
        return Upload(self.name, self.config.model_dump(mode="json"), vectors | self.state, None, self.fingerprint)


class Manifest(BaseModel):
    whole: bool  # whether the model was put whole, so that its layers' order counts
    layers: list[_Layer]
    checksum: str  # of the tensors, since a program that edits those may keep the metadata

    @classmethod
    def of(cls, prefix: str, layers: Iterable[LayerInfo], whole: bool, tensors: Mapping[str, Tensor]) -> Self:
        return cls(whole=whole, layers=[_Layer.of(prefix, layer) for layer in layers], checksum=_checksum(tensors))

    @classmethod
    def read(cls, path: Path, text: str) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            raise Failure(f"{path} is damaged, or from a newer release: in its metadata, {explain(error)}") from None

    def uploads(self, tensors: Mapping[str, Any]) -> Sequence[Upload]:
        """Return the layers as they were exported, or none if the tensors have changed since."""
        return [layer.upload(tensors) for layer in self.layers] if _checksum(tensors) == self.checksum else []


def _checksum(tensors: Mapping[str, Any]) -> str:
    digest = xxhash.xxh3_128()
    for key, tensor in sorted(tensors.items()):
        if isinstance(tensor, Tensor) and key.rpartition(".")[2] in (*STATISTICS, *PARAMETERS):
            digest.update(key.encode() + tensor.detach().double().numpy().tobytes())
    return digest.hexdigest()
