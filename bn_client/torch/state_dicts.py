"""Moving the BatchNorm entries of a state dict to the service and back."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bn_client import BatchNormError, Client, Conflict, InvalidInput, LayerInfo, NotFound
from bn_client.torch.entries import batchnorm_paths, check_settings, dotted, layer_entries, layer_name, read_state


class Upload(NamedTuple):
    """One layer's checked settings and state."""

    name: str
    config: dict[str, Any]
    state: dict[str, Any]

    @classmethod
    def of(
        cls, state_dict: Mapping[str, object], prefix: str, path: str, eps: float, momentum: float | None
    ) -> "Upload":
        name, state = layer_name(prefix, path), read_state(state_dict, path)
        check_settings(name, eps, momentum)
        config = {
            "num_features": len(state["running_mean"]),
            "affine": "weight" in state,
            "averaging": "cumulative" if momentum is None else "ema",
            "eps": eps,
            "momentum": momentum,
        }
        return cls(name, config, state)


def upload(
    client: Client, state_dict: Mapping[str, object], prefix: str, *, eps: float = 1e-5, momentum: float | None = 0.1
) -> list[LayerInfo]:
    """Store each BatchNorm of a state dict as the layer `PREFIX.module.path`, and return the layers.

    A state dict holds neither `eps` nor `momentum`, so all its layers get the ones given here.
    """
    paths = batchnorm_paths(state_dict)
    if not paths:
        raise InvalidInput("invalid_value", "found no BatchNorm layer: no key ends in running_mean or running_var")
    return send(client, [Upload.of(state_dict, prefix, path, eps, momentum) for path in paths])


def download(client: Client, prefix: str, snapshot: str | None = None) -> dict[str, Tensor]:
    """The layers under a prefix, as `load_state_dict(strict=False)` takes them.

    The tensors are float32 if that rounds none of them, as after importing a float32 model, and else float64.
    """
    names = [layer.name for layer in client.layers(prefix) if f"{layer.name}.".startswith(f"{prefix}.")]
    if not names:
        raise NotFound("layer_not_found", f"no layer is named {prefix!r} or starts with {prefix + '.'!r}")
    entries = {
        dotted(name[len(prefix) + 1 :], field): tensor
        for name in names
        for field, tensor in layer_entries(client.get(name, snapshot=snapshot)).items()
    }
    narrowed = {key: tensor.float() for key, tensor in entries.items() if tensor.is_floating_point()}
    lossless = all(torch.equal(tensor.double(), entries[key]) for key, tensor in narrowed.items())
    return entries | narrowed if lossless else entries


def send(client: Client, uploads: list[Upload]) -> list[LayerInfo]:
    """Write the layers, once all that exist already are known to take them."""
    existing = {item.name: layer for item in uploads if (layer := find(client, item.name))}
    for item in uploads:
        if item.name in existing:
            _require_compatible(item, existing[item.name])
    # Two refusals cannot be foreseen: a key that may not patch, and a store with no room for another layer.
    # So settings go first, where they are easy to take back, and no state is overwritten until they all hold.
    with ExitStack() as undo:
        for item in sorted(uploads, key=lambda item: item.name not in existing):
            _configure(client, item, existing.get(item.name), undo)
        undo.pop_all()
    return [client.put_state(item.name, count=0, **item.state) for item in uploads]


def find(client: Client, name: str) -> LayerInfo | None:
    try:
        return client.get(name)
    except NotFound as error:
        if error.code != "layer_not_found":
            raise
        return None


def _require_compatible(item: Upload, layer: LayerInfo) -> None:
    if layer.config["frozen"]:
        raise Conflict("layer_frozen", f"layer {item.name!r} is frozen; unfreeze it, or use another prefix")
    for field in ("num_features", "affine", "averaging"):
        if layer.config[field] != item.config[field]:
            raise Conflict(
                "config_conflict",
                f"layer {item.name!r} exists with {field} {layer.config[field]!r}, not {item.config[field]!r}; "
                "delete it, or use another prefix",
            )


def _configure(client: Client, item: Upload, layer: LayerInfo | None, undo: ExitStack) -> None:
    def take_back() -> None:
        with suppress(BatchNormError):  # the caller needs to see the first error
            if layer is None:
                client.delete(item.name, if_version=made.version)
            else:
                client.patch(item.name, if_version=made.version, **{field: layer.config[field] for field in changed})

    if layer is None:
        made = client.create(item.name, **item.config)
    elif changed := [field for field in ("eps", "momentum") if layer.config[field] != item.config[field]]:
        made = client.patch(item.name, **{field: item.config[field] for field in changed})
    else:
        return
    undo.callback(take_back)
