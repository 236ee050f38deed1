"""Layers as JSON or npz, for programs in any language: y = x·scale + shift, along each layer's axis."""

import io
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bn_cli.failure import Failure
from bn_client import LayerInfo
from bn_client.local.scaling import divisor_of
from bn_core.names import dotted, relative


def json_bytes(prefix: str, layers: Sequence[LayerInfo]) -> bytes:
    entries = [{"name": relative(prefix, layer.name), **_fields(layer)} for layer in layers]
    return json.dumps({"name": prefix, "layers": entries}, default=np.ndarray.tolist).encode() + b"\n"


def npz_bytes(prefix: str, layers: Sequence[LayerInfo]) -> bytes:
    arrays = {
        dotted(relative(prefix, layer.name), field): value
        for layer in layers
        for field, value in _fields(layer).items()
        if value is not None
    }
    np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
    return file.getvalue()


def as_keyed_table(prefix: str, layers: Sequence[LayerInfo]) -> Sequence[LayerInfo]:
    """Return the layers as they serve rows by key, with the table's γ, β and ε, if they are a keyed table."""
    table, *keys = sorted(layers, key=lambda layer: layer.name)
    channels = {(layer.name.rpartition(".")[0], *(layer.config["feature_names"] or ())) for layer in keys}
    if table.name != prefix or channels != {(prefix, *(table.config["feature_names"] or [None]))}:
        return layers
    eps = {"eps": table.config["eps"]}
    return [replace(layer, weight=table.weight, bias=table.bias, config=layer.config | eps) for layer in layers]


def _fields(layer: LayerInfo) -> dict[str, Any]:
    sigma = divisor_of(layer, layer)
    with np.errstate(all="ignore"):
        scale = (1 if layer.weight is None else layer.weight) / sigma
        shift = (0 if layer.bias is None else layer.bias) - layer.running_mean * scale
    if not np.isfinite([scale, shift]).all():
        raise Failure(f"the folded scale or shift of {layer.name!r} would overflow float64")
    return {
        "version": layer.version,
        "axis": layer.config["axis"],
        "eps": layer.config["eps"] if layer.sigma is None else 0.0,
        "feature_names": layer.config["feature_names"],
        **{field: getattr(layer, field) for field in ("running_mean", "running_var", "weight", "bias")},
        "scale": scale,
        "shift": shift,
    }
