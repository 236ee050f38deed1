"""Turning a fitted `StandardScaler` into a layer."""

import warnings
from typing import Any

import numpy as np
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_is_fitted, validate_data

from bn_client import AccessDenied, BatchNormError, Client, InvalidInput, LayerInfo
from bn_client.lookup import find
from bn_client.sklearn.scalers import FLOATS

_FEWEST_BASELINE_ROWS = 30


def publish(scaler: StandardScaler, client: Client, name: str, *, baseline: Any = None) -> LayerInfo:
    """Make a layer answer as a fitted `StandardScaler` does.

    A layer that learns always centres and scales. So for a scaler that leaves out either, the layer is frozen.
    Args:
        scaler: The fitted scaler.
        client, name: The service, and the layer's name there.
        baseline: At least 30 normal rows, such as the training set.
    >>> from sklearn.preprocessing import StandardScaler
    >>> publish(StandardScaler().fit(X), client, "features", baseline=X).sigma
    array([ 1., 10.])
    """
    if not isinstance(scaler, StandardScaler):
        raise InvalidInput("invalid_value", f"expected a StandardScaler, got {type(scaler).__name__}")
    check_is_fitted(scaler)
    if baseline is not None:  # checked first, so that a wrong one changes nothing
        baseline = validate_data(scaler, baseline, reset=False, ensure_min_samples=_FEWEST_BASELINE_ROWS, **FLOATS)
    channels, names = scaler.n_features_in_, getattr(scaler, "feature_names_in_", None)
    count = np.broadcast_to(np.ceil(scaler.n_samples_seen_), channels)
    mean = np.zeros(channels) if scaler.mean_ is None else np.where(count > 0, scaler.mean_, 0)
    scale = np.ones(channels) if scaler.scale_ is None else np.where(count > 0, scaler.scale_, 1)
    constant = np.zeros(channels, bool) if scaler.var_ is None else (scale == 1) & ~np.isclose(scaler.var_, 1)
    config = {"averaging": "exact", "missing": "skip", "variance": "biased", "scaling": "standard"}
    state: dict[str, Any] = {
        "running_mean": mean,
        "running_var": np.where(constant & (count > 0), 0, scale**2),
        "weight": np.ones(channels),
        "bias": np.zeros(channels) if scaler.with_mean else mean / scale,  # the mean is kept, for drift
        "count": count,
    }
    earlier = find(client, name)
    kept = {field: earlier.config[field] for field in ("eps", "drift_threshold")} if earlier else {}
    thaws = bool(earlier and earlier.config["frozen"] and _only_centres_or_scales(earlier))
    if thaws:
        client.patch(name, frozen=False)
    try:
        client.create(name, channels, feature_names=None if names is None else [*names], **config, **kept)
        layer = client.put_state(name, **state)
    except BatchNormError:
        if thaws:
            client.patch(name, frozen=True)
        raise
    if baseline is not None:
        layer = client.get(name, version=client.put_baseline(name, baseline).version)
    return layer if scaler.with_mean and scaler.with_std else _frozen(client, layer)


def _only_centres_or_scales(layer: LayerInfo) -> bool:
    """Say whether a layer is one that `publish` has frozen, and not its owner."""
    if layer.sigma is None or layer.bias is None:
        return False
    return bool((layer.sigma == 1).all() or np.allclose(layer.bias, layer.running_mean / layer.sigma, atol=0))


def _frozen(client: Client, layer: LayerInfo) -> LayerInfo:
    try:
        return client.patch(layer.name, frozen=True)
    except AccessDenied:
        warnings.warn(
            f"layer {layer.name!r} would both centre and scale once it learns from more rows, unlike this scaler; "
            "freezing it prevents that, and needs a key with the scope admin",
            stacklevel=3,
        )
        return layer
