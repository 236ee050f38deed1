"""The subject that an alarm's name stands for, as the cache has it."""

from collections.abc import Sequence

import xxhash

from bn_engine.catalog.cache import Cache
from bn_engine.layer import Layer
from bn_engine.monitor.alarm.subject import FeedId, Normal, Subject
from bn_engine.monitor.sketch import Served, Sketch
from bn_engine.store.layers import Head


def heads_of(cache: Cache, name: str) -> list[Head]:
    """Return the layers that an alarm watches: a whole model's, or the one of that name. Empty if there are none."""
    head = cache.heads.get(name)
    return cache.whole_model(name) or ([head] if head and head.layer and not head.place else [])


def subject_of(cache: Cache, heads: Sequence[Head]) -> Subject:
    layers = [head.layer for head in heads if head.layer]
    name, settings, is_model = heads[0].watched_as, heads[0].alarm, heads[0].place is not None
    lives = " ".join(f"{layer.name} {layer.first_version}" for layer in layers)
    identity = f"{settings.step} {is_model} {xxhash.xxh3_64_hexdigest(lives.encode())}"

    def baseline(feed: FeedId) -> Normal | None:
        if feed.kind == "key":
            own = cache.peek(f"{name}.{feed.label}")
            return _normal(own) if own and own.config.reads_batches_like(layers[0].config) else None
        normals = [_normal(layer) for layer in layers]
        if not is_model or not any(normals):
            return normals[0]
        widths = [layer.config.num_features for layer in layers]
        sketch = Sketch.side_by_side([normal and normal.sketch for normal in normals], widths)
        return Normal(sketch, sketch.served) if sketch.served else None

    return Subject(name, identity, settings, [(layer.name, layer.config) for layer in layers], is_model, baseline)


def _normal(layer: Layer) -> Normal | None:
    if layer.baseline is None:
        return None
    served = Served([layer.baseline.taken_at], layer.baseline.statistics)
    return Normal(Sketch.of(layer.baseline.profile, served), served)
