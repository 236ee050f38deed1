"""Putting a whole model: its layers, their order, their baselines and a tag, in one transaction."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace as replaced
from typing import NamedTuple

from numpy.typing import ArrayLike

from bn_core.errors import Conflict, InvalidInput, excerpt
from bn_core.names import check_name, check_tag
from bn_core.profile.profile import Profile
from bn_core.profile.shard import Shard
from bn_engine.catalog.draft import Draft
from bn_engine.catalog.writer import Write
from bn_engine.errors import naming, needs_admin
from bn_engine.layers.alarm_settings import DEFAULT_ALARM
from bn_engine.layers.config import ConfigPatch, LayerConfig
from bn_engine.layers.layer import Layer
from bn_engine.layers.shards import merge_shards
from bn_engine.operations import baselines, models, writes
from bn_engine.operations.changes import Described
from bn_engine.operations.conditions import Conditions
from bn_engine.operations.keyed_tables import drop_order, is_keyed_table
from bn_engine.operations.model_writes import Drafts, ModelOutcome, on_model, tag_all
from bn_engine.store import layers
from bn_engine.store.layers import Head, Place

# An existing layer must agree on these even where the new config leaves them at their defaults.
_DEFINING = {"num_features", "affine", "averaging", "scaling"}
_ALWAYS_SET = {"eps", "momentum"}


class PublishedLayer(NamedTuple):
    name: str  # relative to the model; empty for the layer of the model's own name
    config: LayerConfig
    state: Mapping[str, ArrayLike | None]
    baseline: Sequence[Shard] | None = None
    fingerprint: str | None = None  # of the weights before it; without one, the layer loses the one that it has


def put(
    model: str,
    parts: Sequence[PublishedLayer],
    once: Conditions,
    *,
    tag: str | None = None,
    replace: bool = False,
    ordered: bool = True,
    as_admin: bool = True,
) -> Write[ModelOutcome]:
    """The parts are in forward order. Layers that are left out stay, and come last. A keyed table gets no order."""
    check_name(model, "model name")
    names = [f"{model}.{part.name}" if part.name else model for part in parts]
    _check_names(names)
    if tag is not None:
        check_tag(tag)
    configs = {name: part.config for name, part in zip(names, parts, strict=True)}
    changes = {name: _overwriting(name, part, as_admin) for name, part in zip(names, parts, strict=True)}

    def apply(drafts: Drafts, members: list[Head]) -> bool:
        if ordered:
            _require_no_nesting(model, drafts, members)
        new = {name for name in names if drafts[name].head.layer is None}
        repeated = set()  # the layers that this very write has reached before. The others have been deleted since
        for name in sorted(names, key=new.__contains__):  # a layer that is in the way is the likelier fault
            if name in new:
                drafts[name].ledger.require_room(len(new))
                new.remove(name)
                drafts[name].create(configs[name])
            else:
                _require_compatible(drafts[name].layer, configs[name])
            with naming(name):
                if writes.update(name, changes[name], once).apply(drafts).replayed:
                    repeated.add(name)
        in_order = [drafts[name].head for name in dict.fromkeys([*names, *(head.name for head in members)])]
        if is_keyed_table(drafts[model].head, in_order):
            drop_order(drafts, model, in_order)
        elif ordered:
            alarm = next((head.alarm for head in members if head.place), DEFAULT_ALARM)
            for depth, head in enumerate(in_order):
                drafts[head.name].move_to(Place(model, depth))
                drafts[head.name].set_alarm(alarm)
        if tag is not None:
            tag_all(drafts, [head.name for head in in_order if head.name not in repeated], tag, replace, as_admin)
        return not members

    return on_model(model, apply, once, names)


def _check_names(names: Sequence[str]) -> None:
    for name, times in Counter(names).items():
        check_name(name)
        if times > 1:
            raise InvalidInput("invalid_value", f"layer {name!r} is given {times} times")


def _overwriting(name: str, part: PublishedLayer, as_admin: bool) -> writes.Change:
    profile: Profile | None = None
    if part.baseline is not None:
        with naming(name):
            profile = merge_shards(part.config, part.baseline)

    def change(draft: Draft) -> Layer:
        layer = draft.layer
        given = (part.config.model_fields_set | _ALWAYS_SET) & ConfigPatch.model_fields.keys()
        settings = {field: value for field, value in part.config if field in given}
        config = layer.config.model_copy(update=settings)
        if config != layer.config and not as_admin:
            raise needs_admin(f"changing the settings of layer {name!r}")
        layer = layer.next(layer.state.imported(config, part.state), config=config)
        layer = replaced(layer, fingerprint=part.fingerprint)
        return baselines.with_baseline(layer, profile, layer.yardstick, "the shards") if profile else layer

    return Described(change, "import", {}, despite_frozen=True)  # a layer that is created frozen takes its state


def _require_compatible(layer: Layer, config: LayerConfig) -> None:
    if layer.config.frozen:
        raise Conflict("layer_frozen", f"layer {layer.name!r} is frozen; unfreeze it, or use another prefix")
    fixed = (config.model_fields_set | _DEFINING) - ConfigPatch.model_fields.keys()
    for field, wanted in config:
        if field in fixed and (held := getattr(layer.config, field)) != wanted:
            raise Conflict(
                "config_conflict",
                f"layer {layer.name!r} exists with {field} {excerpt(held)}, not {excerpt(wanted)}; "
                "delete it, or use another prefix",
            )


def _require_no_nesting(model: str, drafts: Drafts, members: list[Head]) -> None:
    """An outer model goes unnamed, since it may lie outside the caller's prefix."""
    holders = {head.place.model for head in members if head.place} - {model}
    outer = models.enclosing(model)[:-1]
    in_this_group = {draft.head.place.model for draft in drafts.values() if draft.head.place}
    if (holders | in_this_group) & {*outer} or layers.whole_models(drafts[model].ledger.session, outer):
        raise Conflict("model_conflict", f"models cannot nest, and {model!r} would lie within one; use another name")
    if inner := min(holders, default=""):
        raise Conflict("model_conflict", f"models cannot nest, and {model!r} would with {inner!r}; use another name")
