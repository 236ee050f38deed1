"""Moving the BatchNorm entries of a state dict to the service and back."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bn_client import Client, Conflict, InvalidInput, LayerInfo, NotFound, Shard
from bn_client.torch.entries import (
    batchnorm_paths,
    check_settings,
    equivalent_entries,
    has_own_order,
    read_state,
    second_names,
    uncompiled,
)
from bn_core.names import dotted, layer_name, relative


class Upload(NamedTuple):
    """One layer's checked settings and state."""

    name: str  # relative to the model
    config: dict[str, Any]
    state: dict[str, Any]
    baseline: list[Shard] | None = None
    fingerprint: str | None = None

    @classmethod
    def of(
        cls, state_dict: Mapping[str, object], prefix: str, path: str, eps: float, momentum: float | None, **config: Any
    ) -> "Upload":
        name, state = layer_name(prefix, uncompiled(path)), read_state(state_dict, path)
        check_settings(name, eps, momentum)
        config |= {
            "num_features": len(state["running_mean"]),
            "affine": "weight" in state,
            "averaging": "cumulative" if momentum is None else "ema",
            "eps": eps,
            "momentum": momentum,
        }
        return cls(uncompiled(path), config, state | {"count": 0})


def upload(
    client: Client, state_dict: Mapping[str, object], prefix: str, *, eps: float = 1e-5, momentum: float | None = 0.1
) -> list[LayerInfo]:
    """Store each BatchNorm of a state dict as the layer `PREFIX.module.path`: all, or none.

    Args:
        client, prefix: The service, and the model's name there.
        state_dict: The entries. Each module with a `running_mean` is taken.
        eps, momentum: The settings of all the layers, since a state dict holds neither.
    >>> [layer.name for layer in upload(client, model.state_dict(), "features")]
    ['features.1']
    """
    uploads = uploads_of(state_dict, prefix, eps, momentum)
    if not uploads:
        raise InvalidInput("invalid_value", "found no BatchNorm layer: no key ends in running_mean or running_var")
    return send(client, prefix, uploads, in_order=has_own_order(state_dict), repeats=second_names(state_dict))


def uploads_of(state_dict: Mapping[str, object], prefix: str, eps: float, momentum: float | None) -> list[Upload]:
    """Return one upload for each BatchNorm module, however many names it has."""
    repeats = second_names(state_dict)
    checked = {path: Upload.of(state_dict, prefix, path, eps, momentum) for path in batchnorm_paths(state_dict)}
    return [item for path, item in checked.items() if path not in repeats]


def download(client: Client, prefix: str, snapshot: str | None = None) -> dict[str, Tensor]:
    """Fetch a model's layers at one moment, as `load_state_dict(strict=False)` takes them.

    The tensors are float32 if that rounds no value, and float64 otherwise.
    Args:
        client, prefix: The service, and the model's name there.
        snapshot: The tag to read. The default is the current versions.
    >>> download(client, "cnn", "prod")["1.running_var"]
    tensor([1., 1.])
    """
    return as_state_dict(prefix, fetch(client, prefix, snapshot))


def as_state_dict(prefix: str, layers: Sequence[LayerInfo]) -> dict[str, Tensor]:
    return narrowed(
        {
            dotted(relative(prefix, layer.name), field): tensor
            for layer in layers
            for field, tensor in equivalent_entries(layer, 1e-5).items()
        }
    )


def narrowed(entries: dict[str, Tensor]) -> dict[str, Tensor]:
    floats = {key: tensor.float() for key, tensor in entries.items() if tensor.is_floating_point()}
    lossless = all(torch.equal(tensor.double(), entries[key]) for key, tensor in floats.items())
    return entries | floats if lossless else entries


def fetch(client: Client, prefix: str, snapshot: str | None, *, partial: bool = False) -> list[LayerInfo]:
    try:
        return client.get_model(prefix, snapshot=snapshot, partial=partial).layers
    except NotFound as error:  # callers have always had this code here
        renamed = NotFound(error.code.replace("model_", "layer_"), error.detail, error.status)
        renamed.request_id = error.request_id
        raise renamed from None


def send(
    client: Client,
    prefix: str,
    uploads: Sequence[Upload],
    snapshot: str | None = None,
    *,
    in_order: bool = True,
    repeats: Mapping[str, str] | None = None,
    whole: bool = True,
) -> list[LayerInfo]:
    """Put the model, `whole` or not, and return these layers of it. Unless they are `in_order`, a model keeps its own.

    `repeats` are modules' further names, each with the first. One that is a layer already gets the same values.
    """
    ordered = list(uploads) if in_order else sorted(uploads, key=_by_name_and_number)
    layers = [_entry(item) for item in ordered + _stored_repeats(client, prefix, uploads, repeats or {})]
    known = None if in_order else next((x for x in client.models(prefix) if x.name == prefix and x.whole), None)
    try:
        model = client.put_model(prefix, layers, snapshot=snapshot, replace=True, ordered=whole and known is None)
    except Conflict as error:
        if error.code != "model_conflict" or snapshot is not None or any(item.baseline for item in uploads):
            raise
        model = client.put_model(prefix, layers, ordered=False)
        warnings.warn(f"the layers are stored, but not as a model with a verdict of its own: {error}", stacklevel=3)
    else:
        if not in_order and len(model.layers) > (known.layers if known else 1):
            warnings.warn(
                "the checkpoint does not record the order in which its layers run (safetensors never does), so "
                f"{'the new ones come last' if known else 'they are ordered by name'}. The drift verdict of {prefix!r} "
                "goes by depth, and may be wrong until bn_client.torch.publish(..., baseline=) has set the order",
                stacklevel=3,
            )
    stored = {relative(prefix, layer.name): layer for layer in model.layers}
    return [stored[item.name] for item in uploads]


def _entry(item: Upload) -> dict[str, Any]:
    return {field: value for field, value in item._asdict().items() if value is not None}


def _stored_repeats(client: Client, prefix: str, uploads: Sequence[Upload], repeats: Mapping[str, str]) -> list[Upload]:
    """Left as it is, such a layer would be exported too, and would overwrite the module's new values."""
    stored = {relative(prefix, layer.name) for layer in client.layers(f"{prefix}.")} if repeats else set()
    by_name = {item.name: item for item in uploads}
    pairs = ((uncompiled(path), uncompiled(first)) for path, first in repeats.items())
    return [by_name[first]._replace(name=path) for path, first in pairs if path in stored]


def _by_name_and_number(item: Upload) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), item.name)
