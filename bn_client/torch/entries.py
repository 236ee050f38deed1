"""The BatchNorm entries of a state dict, held to the service's rules before any of them is sent."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bn_client import Conflict, InvalidInput, LayerInfo
from bn_core.names import dotted

STATISTICS = ("running_mean", "running_var")
PARAMETERS = ("weight", "bias")
COUNTER = "num_batches_tracked"

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_OTHER_NAMES = {"weight": ("gamma", "scale"), "bias": ("beta", "shift")}  # in BatchNorm modules that are not torch's
_MAX_FEATURES = 65_536
_MAX_COUNT = 2**53
_NEGLIGIBLE_EPS = 1e-37  # just above the least that float32 holds


def uncompiled(path: str) -> str:
    """Without the steps that the wrappers of `torch.compile`, activation checkpointing and FSDP add."""
    return ".".join(part for part in path.split(".") if part not in _WRAPPED)


def batchnorm_paths(state_dict: Mapping[str, object]) -> list[str]:
    """The modules that have a running statistic, in the state dict's order."""
    keys = (key.rpartition(".") for key in state_dict if isinstance(key, str))
    return list(dict.fromkeys(path for path, _, field in keys if field in STATISTICS))


def second_names(state_dict: Mapping[str, object]) -> dict[str, str]:
    """Return the paths under which a module comes again, each with the path under which it came first."""
    first_paths: dict[tuple[object, ...], str] = {}
    repeats = {}
    for path in batchnorm_paths(state_dict):
        entries = (state_dict.get(dotted(path, field)) for field in STATISTICS + PARAMETERS)
        first = first_paths.setdefault(tuple(map(_place_in_memory, entries)), path)
        if first != path:
            repeats[path] = first
    return repeats


def has_own_order(state_dict: Mapping[str, object]) -> bool:
    """Whether the keys are still as the modules were declared. safetensors sorts them, within each module too."""
    places = {key: place for place, key in enumerate(state_dict)}
    return any(
        places.get(dotted(path, first), math.inf) < places.get(dotted(path, second), -1)
        for path in batchnorm_paths(state_dict)
        for first, second in (PARAMETERS, ("running_var", COUNTER))
    )


def read_state(state_dict: Mapping[str, object], path: str) -> dict[str, Any]:
    """One module's entries as the fields of a layer's state."""
    vectors = {
        field: _vector(dotted(path, field), state_dict.get(dotted(path, field)), signed=field != "running_var")
        for field in STATISTICS
    }
    for field in PARAMETERS:
        parameter = _parameter(state_dict, path, field)
        if parameter is not None:
            vectors[field] = parameter
    mean = vectors["running_mean"]
    for field, vector in vectors.items():
        if vector.shape != mean.shape:
            raise InvalidInput(
                "shape_mismatch", f"{dotted(path, field)!r} has {len(vector)} channels, and its mean {len(mean)}"
            )
    if vectors.keys() & PARAMETERS:  # a module may have one without the other
        vectors = {"weight": torch.ones_like(mean), "bias": torch.zeros_like(mean)} | vectors
    tracked = _counter(dotted(path, COUNTER), state_dict.get(dotted(path, COUNTER), 0))
    # A module that has never trained must not weigh on a cumulative average as one batch of mean 0.
    untrained = not mean.any() and bool((vectors["running_var"] == 1).all())
    counters = {COUNTER: tracked, "batches": tracked if untrained else max(tracked, 1)}
    return {field: vector.numpy() for field, vector in vectors.items()} | counters


def layer_entries(layer: LayerInfo) -> dict[str, Tensor]:
    """What the state dict of an `nn.BatchNorm1d` with this state holds, in float64."""
    vectors = {field: getattr(layer, field) for field in PARAMETERS + STATISTICS}
    entries = {field: torch.tensor(vector) for field, vector in vectors.items() if vector is not None}
    return entries | {COUNTER: torch.tensor(layer.num_batches_tracked)}


def own_eps(layer: LayerInfo) -> float:
    """For a BatchNorm that can be told its eps. Standard scaling adds none, which torch does not allow."""
    return float(layer.config["eps"]) if layer.sigma is None else _NEGLIGIBLE_EPS


def equivalent_entries(layer: LayerInfo, eps: float) -> dict[str, Tensor]:
    """The entries with which a BatchNorm that adds `eps` gives this layer's output."""
    entries = layer_entries(layer)
    if layer.sigma is not None:
        entries["running_var"] = torch.tensor(layer.sigma**2 - eps)
        if (entries["running_var"] < 0).any():
            raise Conflict(
                "config_conflict",
                f"layer {layer.name!r} divides by a σ of {layer.sigma.min():.3g}, which no BatchNorm with eps {eps} "
                "can; export it as .onnx, .json or .npz",
            )
    return entries


def check_settings(name: str, eps: float, momentum: float | None) -> None:
    if not 0 < eps < math.inf:
        raise InvalidInput("invalid_value", f"layer {name!r}: eps must be finite and above 0, got {eps}")
    if momentum is not None and not 0 <= momentum <= 1:
        raise InvalidInput("invalid_value", f"layer {name!r}: momentum must be from 0 to 1, got {momentum}")


def _parameter(state_dict: Mapping[str, object], path: str, field: str) -> Tensor | None:
    """Return γ or β as it takes effect, or None if the module has none. One that cannot be worked out is refused."""
    key = dotted(path, field)
    if key in state_dict:
        return _vector(key, state_dict[key], signed=True)
    if f"{key}_orig" in state_dict and f"{key}_mask" in state_dict:
        whole, mask = (_vector(key + end, state_dict[key + end], signed=True) for end in ("_orig", "_mask"))
        if whole.shape == mask.shape:
            return whole * mask
    derived = (f"{key}_", dotted(path, "parametrizations", field) + ".")
    renamed = [dotted(path, name) for name in _OTHER_NAMES[field]]
    for other in state_dict:
        if isinstance(other, str) and other.startswith(derived):
            raise InvalidInput(
                "invalid_value",
                f"{key!r} is computed from {other!r} by code that a state dict lacks; "
                "store the model itself, with bn_client.torch.publish",
            )
        if other in renamed:
            raise InvalidInput("invalid_value", f"{other!r} would be lost; rename it to {key!r}")
    return None


def _place_in_memory(entry: object) -> object:
    if isinstance(entry, Tensor) and entry.layout == torch.strided and not torch.nn.parameter.is_lazy(entry):
        return entry.device, entry.data_ptr() or id(entry), entry.shape, entry.stride()
    return id(entry)


def _vector(key: str, value: object, *, signed: bool) -> Tensor:
    if value is None:
        raise InvalidInput("invalid_value", f"{key!r} is missing; a BatchNorm layer needs its mean and its variance")
    if not isinstance(value, Tensor) or not value.is_floating_point():
        kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise InvalidInput("invalid_value", f"{key!r} must be a tensor of floats, got {kind}")
    if torch.nn.parameter.is_lazy(value) or value.is_meta:
        raise InvalidInput("invalid_value", f"{key!r} has no values yet: it is lazy, or on the meta device")
    if value.ndim != 1 or not 1 <= len(value) <= _MAX_FEATURES:
        raise InvalidInput(
            "shape_mismatch", f"{key!r} needs shape [C], with C from 1 to {_MAX_FEATURES:,}; got {[*value.shape]}"
        )
    vector = value.detach().cpu().to_dense().double()
    _refuse_where(~vector.isfinite(), vector, "non_finite_input", f"{key!r} must be finite")
    if not signed:
        _refuse_where(vector < 0, vector, "invalid_value", f"{key!r} must not be negative")
    return vector


def _refuse_where(wrong: Tensor, vector: Tensor, code: str, rule: str) -> None:
    if wrong.any():
        channel = int(wrong.nonzero()[0])
        raise InvalidInput(code, f"{rule}: got {float(vector[channel])} at channel {channel}")


def _counter(key: str, value: object) -> int:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta:
        value = value.item()
    if not isinstance(value, int | float) or not 0 <= value < _MAX_COUNT:
        shown = value if isinstance(value, int | float) else f"a {type(value).__name__}"
        raise InvalidInput("invalid_value", f"{key!r} must be one whole number from 0 to 2**53 - 1, got {shown}")
    return round(value)  # averaging several checkpoints leaves a fraction
