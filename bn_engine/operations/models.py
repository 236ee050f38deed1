"""Reading models: the layers under one name, as they were at one moment."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import xxhash

from bn_core.errors import NotFound, Unavailable
from bn_core.names import check_name, check_tag, covers, family_of
from bn_engine.catalog import pins
from bn_engine.core import Core
from bn_engine.layers.layer import Layer, Pin
from bn_engine.store.layers import Head


class ModelSummary(NamedTuple):
    name: str
    layers: int
    whole: bool  # whether it was put whole, and so has an order and a verdict of its own


class ModelTag(NamedTuple):
    tag: str
    layers: int
    tagged_at: float


def summaries(core: Core, prefix: str = "") -> list[ModelSummary]:
    """Those that were put whole, and the first segment of any other dotted name, as far as `prefix` covers them."""
    heads = [head for head in list(core.cache.heads.values()) if head.layer and covers(prefix, head.name)]
    whole = {head.place.model for head in heads if head.place}
    implied = {family_of(head.name) for head in heads if "." in head.name and not whole & {*enclosing(head.name)}}
    sizes = Counter(model for head in heads for model in enclosing(head.name))
    return [ModelSummary(name, sizes[name], name in whole) for name in sorted(whole | implied) if covers(prefix, name)]


def enclosing(name: str) -> list[str]:
    """Every model that a layer of this name belongs to."""
    return [*accumulate(name.split("."), "{}.{}".format)]


def heads(core: Core, model: str, snapshot: str | None = None) -> list[Head]:
    """As the store has them now or, while it is away, as the cache does. Only the store can say what is not there."""
    check_name(model, "model name")
    if not any(snapshot is None or snapshot in head.tags for head in core.cache.members(model)):
        core.cache.refresh([model])
    elif core.cache.in_touch:
        with suppress(Unavailable):
            core.cache.refresh([model])
    return require_any(model, core.cache.members(model))


def read(core: Core, model: str, snapshot: str | None = None, partial: bool = False) -> list[Layer]:
    """The layers in their order. See `holding` for those that lack the snapshot."""
    while True:  # again only if the tag moves, and its version goes, between the two reads
        members = heads(core, model, snapshot)
        if snapshot is None:
            return [pins.current(head) for head in members]
        tagged = holding(model, members, snapshot, partial)
        if found := core.cache.at_versions([(pins.current(head), head.tags[snapshot].version) for head in tagged]):
            return found
        core.cache.refresh([model])


def holding(model: str, members: Sequence[Head], tag: str, partial: bool = False) -> list[Head]:
    """The layers that have a snapshot. The others must have come after it, unless a `partial` model will do."""
    check_tag(tag)
    tagged = [head for head in members if tag in head.tags]
    if not tagged:
        raise NotFound("snapshot_not_found", f"model {model!r} has no snapshot {tag!r}")
    taken_at = max(head.tags[tag].tagged_at for head in tagged)
    for head in () if partial else members:
        if pins.current(head).created_at < taken_at:
            pins.pinned_version(head, Pin(snapshot=tag))
    return tagged


def tags(members: Sequence[Head]) -> list[ModelTag]:
    found: dict[str, ModelTag] = {}
    for head in members:
        for tag, held in head.tags.items():
            _, layers, tagged_at = found.get(tag, (tag, 0, 0.0))
            found[tag] = ModelTag(tag, layers + 1, max(tagged_at, held.tagged_at))
    return sorted(found.values())


def etag(layers: Iterable[Layer | Head]) -> str:
    """A name's versions never repeat, so these stand for all that the layers hold."""
    return xxhash.xxh3_128_hexdigest(" ".join(f"{layer.name} {layer.version}" for layer in layers).encode())


def require_any(model: str, members: list[Head]) -> list[Head]:
    if not members:
        raise NotFound("model_not_found", f"no layer is named {model!r} or starts with {model + '.'!r}")
    return members
