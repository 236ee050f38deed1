"""Storing an ONNX model's points as the layers of a whole model."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bn_client.clients import Client
from bn_client.documents import LayerInfo
from bn_client.onnx.meter import Feed, Meter
from bn_client.onnx.points import Model, title
from bn_client.watch.tally import Tallies
from bn_core.errors import InvalidInput
from bn_core.names import layer_name, relative
from bn_core.profile.shard import Shard

_FOLDED_EPS = 1e-8  # a folded output has been scaled by γ, so the usual ε would hide the channels with a small one


def publish(
    model: Model,
    client: Client,
    prefix: str,
    *,
    snapshot: str | None = None,
    baseline: Iterable[Feed] | None = None,
    **session: Any,
) -> list[LayerInfo]:
    """Store each point where a graph has or had a BatchNorm as a layer, for watching: all, or none.

    Args:
        model: A path, bytes or a `ModelProto`. It is not changed.
        client, prefix: The service, and the model's name there.
        snapshot: A tag to set or move.
        baseline: Feeds of normal inputs, as `InferenceSession.run` takes them. A folded graph needs them.
        **session: Options for ONNX Runtime, such as `providers`.
    >>> len(publish("model.onnx", client, "graph", snapshot="prod", baseline=[feed]))
    1
    """
    meter = Meter(model, session.pop("sess_options", None), **session)
    for point in meter.points:
        layer_name(prefix, point.path)
    moments = {} if baseline is None else _measure(meter, baseline)
    layers = {}
    for point in meter.points:
        seen = moments.get(point.path)
        if point.path in meter.batchnorms:
            layer = meter.batchnorms[point.path]
        elif seen:
            layer = _standing_in(seen[0])
        else:
            raise InvalidInput(
                "invalid_value",
                f"{title(model)} no longer has the statistics of {point.path!r}, so only a baseline can say what is "
                "normal there; give baseline=, some hundred normal inputs",
            )
        layers[point.path] = {"name": point.path, **layer, "baseline": seen}
    stored = client.put_model(prefix, layers.values(), snapshot=snapshot, replace=True).layers
    return [layer for layer in stored if relative(prefix, layer.name) in layers]


def _measure(meter: Meter, feeds: Iterable[Feed]) -> dict[str, list[Shard]]:
    tallies = Tallies()
    for feed in [feeds] if isinstance(feeds, Mapping) else feeds:
        if not isinstance(feed, Mapping):
            raise InvalidInput("invalid_value", f"a feed maps the inputs' names to arrays; got a {type(feed).__name__}")
        try:
            measured = meter.measure(feed)
        except Exception as error:  # ONNX Runtime's errors have no common class
            raise InvalidInput("invalid_value", f"the model refuses a feed of the baseline: {error}") from None
        for path, batch in measured:
            tallies[path].add(batch)
    return tallies.shards()


def _standing_in(seen: Shard) -> dict[str, Any]:
    """Return a layer for a point whose statistics are gone. The baseline's moments take their place."""
    return {
        "config": {"num_features": np.size(seen.mean), "affine": False, "eps": _FOLDED_EPS},
        "state": {"running_mean": seen.mean, "running_var": seen.var},
    }
