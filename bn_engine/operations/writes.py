"""Every change that a layer can undergo, with its rules. Each function describes a write; none runs it."""

from collections.abc import Callable, Mapping
from dataclasses import replace as replaced
from typing import NamedTuple, TypeVar

from numpy.typing import ArrayLike

from bn_core.errors import Conflict, InvalidInput, NotFound, excerpt, whole_number
from bn_core.names import above, check_name, check_tag
from bn_core.profile.moments import Moments
from bn_engine.catalog import pins
from bn_engine.catalog.draft import Draft
from bn_engine.catalog.writer import Write
from bn_engine.errors import naming
from bn_engine.layers.averaging import fold
from bn_engine.layers.config import ConfigPatch, LayerConfig
from bn_engine.layers.layer import CURRENT, Layer, Pin
from bn_engine.monitor.score import batch_shift
from bn_engine.operations.changes import Change as Change
from bn_engine.operations.changes import Described, fingerprinted, require_same_channels
from bn_engine.operations.conditions import UNCONDITIONAL, Conditions, Offsets, key_reused
from bn_engine.operations.keyed_tables import require_tag_stays_whole
from bn_engine.store import alarms, streams
from bn_engine.store.layers import Tag

# What a library user commits. The other functions serve the engine's own operations.
__all__ = [
    "create",
    "delete",
    "delete_snapshot",
    "importing",
    "patch",
    "resetting",
    "rolling_back",
    "snapshot",
    "stepping",
    "update",
]

T = TypeVar("T")

_MOST_STREAMS = 1000


class Outcome(NamedTuple):
    version: int  # the version that the write made
    layer: Layer  # that version; for a replay that has outlived it, the oldest one retained
    replayed: bool = False


class Snapshot(NamedTuple):
    layer: Layer
    tag: Tag
    created: bool


def create(name: str, config: LayerConfig, if_version: int | None = None) -> Write[tuple[Layer, bool]]:
    """Describe a write that creates a layer. Its result is the layer, and whether it is new.

    Args:
        name, config: The layer's name and settings. An existing layer with other settings raises `Conflict`.
        if_version: Raise `Conflict` unless the layer is at this version.
    >>> layer, is_new = engine.commit(writes.create("features", LayerConfig(num_features=3)))
    """

    def apply(draft: Draft) -> tuple[Layer, bool]:
        if draft.head.layer is None:
            if if_version is not None:
                raise Conflict("version_conflict", f"expected version {if_version}, but {name!r} does not exist")
            return draft.create(config), True
        layer = _at_version(draft, if_version)
        if not any(config.describes(own) for own in (layer.config, draft.head.created_config) if own):
            differences = ", ".join(
                f"{field} is {excerpt(value)}, not {excerpt(getattr(config, field))}"
                for field, value in layer.config
                if value != getattr(config, field)
            )
            raise Conflict("config_conflict", f"layer {name!r} exists with another config: {differences}")
        return layer, False

    return _on_layer(name, apply, creates=True)


def patch(name: str, changes: ConfigPatch, if_version: int | None = None) -> Write[Layer]:
    """Describe a write that changes a layer's settings. Its result is the layer.

    Args:
        name, changes: The layer's name, and the new settings.
        if_version: Raise `Conflict` unless the layer is at this version.
    >>> engine.commit(writes.patch("sensors", ConfigPatch(frozen=True))).config.frozen
    True
    """

    def apply(draft: Draft) -> Layer:
        layer = _at_version(draft, if_version)
        config = changes.applied_to(layer.config)
        if config != layer.config:
            draft.advance(layer.next(layer.state, config=config), "patch")
        return draft.layer

    return _on_layer(name, apply)


def delete(name: str, *, force: bool = False, if_version: int | None = None) -> Write[Layer]:
    """Describe a write that deletes a layer. Its result is the layer's last version.

    Args:
        name: The layer's name.
        force: Delete the layer even if it has snapshots.
        if_version: Raise `Conflict` unless the layer is at this version.
    >>> last = engine.commit(writes.delete("sensors", force=True))
    """

    def apply(draft: Draft) -> Layer:
        layer = unfrozen(_at_version(draft, if_version))
        if draft.head.tags and not force:
            raise Conflict(
                "has_snapshots",
                f"layer {name!r} has the snapshots {excerpt(sorted(draft.head.tags), 200)}, which may be "
                "serving; delete them first, or use force=true",
            )
        draft.delete()
        return layer

    return _on_layer(name, apply)


def snapshot(
    name: str, tag: str, source: Pin = CURRENT, *, replace: bool = False, if_version: int | None = None
) -> Write[Snapshot]:
    """Describe a write that keeps a version under a tag. Its result has the `layer`, the `tag` and `created`.

    Args:
        name, tag: The layer's name, and the tag to set.
        source: The version to keep. The default is the current version.
        replace: Move the tag if it holds another version. By default that raises `Conflict`.
        if_version: Raise `Conflict` unless the layer is at this version.
    >>> engine.commit(writes.snapshot("sensors", "previous", Pin(snapshot="prod"))).layer.version
    1
    """
    check_name(name)
    check_tag(tag)

    def apply(drafts: Mapping[str, Draft]) -> Snapshot:
        draft = drafts[name]
        _at_version(draft, if_version)
        layer = draft.read(source)
        if replace or tag not in draft.head.tags:
            require_tag_stays_whole(draft.head, tag, layer, (other.head for other in drafts.values()))
        return place_tag(draft, tag, layer, replace)

    return Write([name, *above(name)], apply, model=name)


def place_tag(draft: Draft, tag: str, layer: Layer, replace: bool) -> Snapshot:
    """Within a write, tag one version of the draft's layer."""
    held = draft.head.tags.get(tag)
    if held and held.version == layer.version:
        return Snapshot(layer, held, created=False)
    if held and not replace:
        raise Conflict(
            "snapshot_conflict",
            f"snapshot {tag!r} holds version {held.version}, not {layer.version}; replace=true moves it",
        )
    return Snapshot(layer, draft.tag(tag, layer), created=held is None)


def delete_snapshot(name: str, tag: str, if_version: int | None = None) -> Write[int]:
    """Describe a write that deletes a snapshot. Its result is the number of the version that the snapshot held.

    Args:
        name, tag: The layer's name, and the snapshot's tag.
        if_version: Raise `Conflict` unless the layer is at this version.
    >>> engine.commit(writes.delete_snapshot("sensors", "prod"))
    1
    """

    def apply(draft: Draft) -> int:
        _at_version(draft, if_version)
        version = pins.pinned_version(draft.head, Pin(snapshot=tag))
        draft.untag(tag)
        if not draft.head.place:  # a whole model's tag outlives its place on one layer
            alarms.forget_feed(draft.ledger.session, [name], "tag", tag, draft.ledger.clock.now())
        return version

    return _on_layer(name, apply)


def forget_stream(name: str, stream: str, if_version: int | None = None) -> Write[None]:
    check_name(stream, "stream")

    def apply(draft: Draft) -> None:
        _at_version(draft, if_version)
        if not streams.forget(draft.ledger.session, name, stream):
            raise NotFound("stream_not_found", f"layer {name!r} has no stream {stream!r}")

    return _on_layer(name, apply)


def update(name: str, change: Change, conditions: Conditions = UNCONDITIONAL) -> Write[Outcome]:
    """Describe a write that changes a layer's state. Its result has the `version`, the `layer` and `replayed`.

    Args:
        name: The layer's name.
        change: `resetting`, or what `stepping`, `importing` or `rolling_back` returned.
        conditions: A `Conditions`, with an expected version, an idempotency key or a stream's offsets.
    >>> engine.commit(writes.update("sensors", writes.resetting)).layer.state.running_mean
    array([0., 0.])
    """
    conditions = fingerprinted(conditions, {name: change})

    def apply(draft: Draft) -> Outcome:
        return _record(draft, _prepare(draft, change, conditions), change, conditions)

    return _on_layer(name, apply, conditions.key)


def update_all(changes: Mapping[str, Change], conditions: Conditions) -> Write[dict[str, Outcome]]:
    """`update` for several layers: all, or none."""
    conditions = fingerprinted(conditions, changes)

    def apply(drafts: Mapping[str, Draft]) -> dict[str, Outcome]:
        outcomes = {}
        for name, change in changes.items():
            with naming(name):
                outcomes[name] = _prepare(drafts[name], change, conditions)
        return {name: _record(drafts[name], outcome, changes[name], conditions) for name, outcome in outcomes.items()}

    return Write(changes.keys(), apply, conditions.key)


def folded(layer: Layer, measured_as: LayerConfig, batch: Moments) -> Layer:
    """Return the version that has learnt from the batch, unless the layer has had other channels since."""
    require_same_channels(layer, measured_as)
    return learnt(layer, layer.config, batch)


def learnt(layer: Layer, averaging: LayerConfig, batch: Moments) -> Layer:
    """Return the version that has averaged a batch in, by the rules of this config."""
    return layer.next(fold(averaging, layer.state, batch), batch_shift=batch_shift(layer, batch))


def folding(measured_as: LayerConfig, batch: Moments) -> Change:
    return Described(lambda draft: folded(draft.layer, measured_as, batch), "moments", {"batch": batch.table})


def stepping(grad_weight: ArrayLike, grad_bias: ArrayLike, lr: ArrayLike) -> Change:
    """Describe one step of plain SGD on γ and β, for `update`.

    Args:
        grad_weight, grad_bias, lr: The gradients of γ and β, and the learning rate.
    >>> engine.commit(writes.update("sensors", writes.stepping([1.0, 2.0], [0.0, 0.0], 0.1))).layer.state.weight
    array([0.9, 0.8])
    """
    step = {"grad_weight": grad_weight, "grad_bias": grad_bias, "lr": lr}
    return Described(lambda d: d.layer.next(d.layer.state.stepped(d.layer.config, **step)), "step", step)


def importing(fields: Mapping[str, ArrayLike | None]) -> Change:
    """Describe new values for some of a layer's statistics or parameters, for `update`.

    Args:
        fields: Any of `running_mean`, `running_var`, `weight`, `bias`, `num_batches_tracked`, `count` and `batches`.
    >>> engine.commit(writes.update("sensors", writes.importing({"bias": [1.0, 2.0]}))).layer.state.bias
    array([1., 2.])
    """

    def change(draft: Draft) -> Layer:
        layer = draft.layer.next(draft.layer.state.imported(draft.layer.config, fields))
        has_other_statistics = {"running_mean", "running_var"} <= fields.keys()
        return replaced(layer, fingerprint=None) if has_other_statistics else layer

    return Described(change, "import", fields)


resetting: Change = Described(lambda draft: draft.layer.next(draft.layer.state.reset()), "reset", {})


def rolling_back(target: Pin) -> Change:
    """Describe a return to an earlier version's state, baseline and `eps`, for `update`.

    Args:
        target: The snapshot or the version to bring back.
    >>> engine.commit(writes.update("sensors", writes.rolling_back(Pin(snapshot="prod")))).version
    2
    """
    if target == CURRENT:
        raise InvalidInput("invalid_value", "give the snapshot or the version to roll back to")

    def change(draft: Draft) -> Layer:
        earlier = draft.read(target)
        config = draft.layer.config.model_copy(update={"eps": earlier.config.eps})
        layer = draft.layer.next(earlier.state, config=config)
        kept = {field: getattr(earlier, field) for field in ("baseline", "fingerprint", "lineage")}
        return replaced(layer, restored=earlier.version, **kept)

    return Described(change, f"rollback {target.snapshot} {target.version}", {})


def _on_layer(
    name: str, apply: Callable[[Draft], T], idempotency_key: str | None = None, *, creates: bool = False
) -> Write[T]:
    check_name(name)
    return Write((name,), lambda drafts: apply(drafts[name]), idempotency_key, creates)


def _prepare(draft: Draft, change: Change, conditions: Conditions) -> Outcome:
    receipt = None if conditions.key is None else draft.receipts.get(conditions.key)
    if receipt is None:
        layer = _at_version(draft, conditions.if_version)
        if not (isinstance(change, Described) and change.despite_frozen):
            unfrozen(layer)
        if conditions.offsets:
            _require_position(draft, conditions.offsets)
        layer = change(draft)
        return Outcome(layer.version, layer)
    if not conditions.recognizes(receipt.fingerprint):
        raise key_reused(conditions.key, f"made version {receipt.version}")
    nearest = draft.read(Pin(version=max(receipt.version, draft.head.oldest_version)))
    return Outcome(receipt.version, nearest, replayed=True)


def _record(draft: Draft, outcome: Outcome, change: Change, conditions: Conditions) -> Outcome:
    if outcome.replayed:
        return outcome
    kind = change.kind.partition(" ")[0] if isinstance(change, Described) else "update"
    layer = draft.advance(outcome.layer, kind, conditions.key, conditions.fingerprint)
    if offsets := conditions.offsets:
        streams.move(draft.ledger.session, draft.head.name, offsets.stream, offsets.end)
    return Outcome(layer.version, layer)


def _require_position(draft: Draft, offsets: Offsets) -> None:
    session, name = draft.ledger.session, draft.head.name
    position = streams.position(session, name, offsets.stream)
    if position is None and len(streams.positions(session, name)) >= _MOST_STREAMS:
        raise Conflict("limit_reached", f"layer {name!r} has its limit of {_MOST_STREAMS} streams; delete one")
    if position is not None and position != offsets.start:
        detail = f"stream {offsets.stream!r} stands at {position}, not {offsets.start}; resume from there"
        conflict = Conflict("offset_conflict", detail)
        conflict.position = position
        raise conflict


def _at_version(draft: Draft, expected: int | None) -> Layer:
    layer = draft.layer
    if expected is not None and layer.version != whole_number("if_version", expected):
        raise Conflict("version_conflict", f"layer {layer.name!r} is at version {layer.version}, not {expected}")
    return layer


def unfrozen(layer: Layer) -> Layer:
    if layer.config.frozen:
        raise Conflict("layer_frozen", f"layer {layer.name!r} is frozen; set frozen to false to change it")
    return layer
