"""The subject that an alarm's name stands for, as the cache has it."""

from collections.abc import Sequence

import xxhash

from bn_core.profile.profile import Profile
from bn_engine.catalog.cache import Cache
from bn_engine.layers.layer import Layer
from bn_engine.monitor.alarm.subject import ModelSubject, layer_subject
from bn_engine.monitor.judging.subject import FeedId, Subject
from bn_engine.monitor.parts import Served, of_model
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

    def baseline(feed: FeedId) -> Profile | None:
        if feed.kind == "key":
            own = cache.peek(f"{name}.{feed.label}")
            return _baseline_of(own) if own and own.config.reads_batches_like(layers[0].config) else None
        profiles = [*map(_baseline_of, layers)]
        return (
            of_model(profiles, [x.config.num_features for x in layers]) if is_model and any(profiles) else profiles[0]
        )

    def has_layer(feed: FeedId) -> bool:
        return feed.kind == "key" and cache.peek(f"{name}.{feed.label}") is not None

    if is_model:
        return ModelSubject(name, identity, settings, [(x.name, x.config) for x in layers], baseline, has_layer)
    return layer_subject(name, identity, settings, layers[0].config, baseline=baseline, is_known=has_layer)


def _baseline_of(layer: Layer) -> Profile | None:
    baseline = layer.baseline
    return baseline.profile.having(Served([baseline.taken_at], baseline.statistics)) if baseline else None
