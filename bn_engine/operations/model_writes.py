"""Changes to all the layers of a model, each in one transaction. They are made of the writes to single layers."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from bn_core.errors import Conflict
from bn_core.names import above, check_name, check_tag, within
from bn_engine.catalog.cache import in_order
from bn_engine.catalog.draft import Draft
from bn_engine.catalog.wholes import is_key_of
from bn_engine.catalog.writer import Write
from bn_engine.errors import naming, needs_admin
from bn_engine.layers.layer import CURRENT, Layer, Pin
from bn_engine.operations import models, writes
from bn_engine.operations.conditions import Conditions, key_reused
from bn_engine.operations.keyed_tables import require_tag_stays_whole
from bn_engine.store import alarms
from bn_engine.store.layers import Head
from bn_engine.store.receipts import Receipt

Drafts = Mapping[str, Draft]


class ModelOutcome(NamedTuple):
    layers: list[Layer]  # for a replay, as the first call left them, where those versions are retained
    heads: list[Head]
    created: bool  # the model or the tag
    replayed: bool


def snapshot(model: str, tag: str, source: str | None, replace: bool, once: Conditions) -> Write[ModelOutcome]:
    check_tag(tag)

    def apply(drafts: Drafts, members: list[Head]) -> bool:
        models.require_any(model, members)
        chosen = {head.name for head in (members if source is None else models.holding(model, members, source))}
        for head in members:
            if head.name in chosen:
                _tag_layer(drafts, head.name, tag, Pin(source), replace)
                if source and len(chosen) < len(members):  # its date is what shows that the others came later
                    drafts[head.name].tag(tag, drafts[head.name].read(Pin(source)), head.tags[source].tagged_at)
            elif tag in head.tags:  # it came after the source, so a copy of that must lack it too
                if not replace:
                    raise Conflict("snapshot_conflict", f"snapshot {tag!r} holds {head.name!r}; replace=true moves it")
                drafts[head.name].untag(tag)
        return not any(tag in head.tags for head in members)

    return on_model(model, apply, once)


def delete_snapshot(model: str, tag: str, once: Conditions) -> Write[ModelOutcome]:
    def apply(drafts: Drafts, members: list[Head]) -> None:
        holding, ledger = (
            models.holding(model, models.require_any(model, members), tag, partial=True),
            drafts[model].ledger,
        )
        for head in holding:
            drafts[head.name].untag(tag)
        watched = sorted({head.watched_as for head in holding if within(head.watched_as, model)})
        alarms.forget_feed(ledger.session, watched, "tag", tag, ledger.clock.now())

    return on_model(model, apply, once)


def rollback(model: str, tag: str, once: Conditions) -> Write[ModelOutcome]:
    """Layers that came after the snapshot stay as they are, except those of keys, which start again."""
    back = writes.rolling_back(Pin(snapshot=tag))

    def apply(drafts: Drafts, members: list[Head]) -> None:
        models.holding(model, models.require_any(model, members), tag)
        own = drafts[model].head
        for head in members:
            if tag in head.tags or (tag in own.tags and is_key_of(own, head)):
                change = back if tag in head.tags else writes.resetting
                with naming(head.name):
                    writes.update(head.name, change, once).apply(drafts)

    return on_model(model, apply, once)


def delete(model: str, force: bool, once: Conditions) -> Write[ModelOutcome]:
    def apply(drafts: Drafts, members: list[Head]) -> None:
        for head in models.require_any(model, members):
            writes.delete(head.name, force=force).apply(drafts)

    return on_model(model, apply, once, deletes=True)


def tag_all(drafts: Drafts, names: Iterable[str], tag: str, replace: bool, as_admin: bool) -> None:
    """Tag these layers' current versions. Moving a tag takes both `replace` and `as_admin`."""
    for name in names:
        held = drafts[name].head.tags.get(tag)
        if replace and held and held.version != drafts[name].head.version and not as_admin:
            raise needs_admin(f"moving the snapshot {tag!r}")
        _tag_layer(drafts, name, tag, CURRENT, replace)


def _tag_layer(drafts: Drafts, name: str, tag: str, source: Pin, replace: bool) -> None:
    try:
        writes.place_tag(drafts[name], tag, drafts[name].read(source), replace)
    except Conflict as error:
        raise Conflict(error.code, error.detail if name in error.detail else f"layer {name!r}: {error}") from None


def on_model(
    model: str,
    change: Callable[[Drafts, list[Head]], bool | None],
    once: Conditions,
    names: Collection[str] = (),
    deletes: bool = False,
) -> Write[ModelOutcome]:
    """`change` is given the model's layers, and says whether it created something. It may also create `names`.

    An idempotency key, which needs a fingerprint, is kept by each layer and goes with it. Only the key of a change
    that `deletes` them all outlives the layers, or its repeat would delete a model that has been made since.
    """
    check_name(model, "model name")
    own_name = _receipts_name(model)

    def members(drafts: Drafts) -> list[Head]:
        return in_order(model, (draft.head for name, draft in drafts.items() if within(name, model)))

    def replay(drafts: Drafts, before: list[Head], key: str) -> ModelOutcome | None:
        receipt = drafts[own_name].receipts.get(key)
        if receipt is None:
            return None
        is_kept = any(key in drafts[head.name].receipts for head in before)
        if not once.recognizes(receipt.fingerprint):
            if is_kept:
                raise key_reused(key, f"changed model {model!r}")
            return None
        if not deletes and not (is_kept and all(drafts[name].head.layer for name in names)):
            return None
        if any(_was_made_again(drafts[name], key, receipt) for name in names):
            return None
        made = [_made_under(drafts[head.name], key) for head in before]
        return ModelOutcome(made, before, bool(receipt.version), replayed=True)

    def apply(drafts: Drafts) -> ModelOutcome:
        before = members(drafts)
        if once.key and (outcome := replay(drafts, before, once.key)):
            return outcome
        own = drafts[model].head
        created = bool(change(drafts, before))
        for tag, held in drafts[model].head.tags.items() if above(model) else ():  # it may be one key of a table
            if held != own.tags.get(tag):
                layer = drafts[model].read(Pin(tag))
                require_tag_stays_whole(own._replace(layer=layer), tag, layer, [drafts[x].head for x in above(model)])
        after = members(drafts)
        if once.key:
            for head in after:
                if once.key not in drafts[head.name].receipts:
                    drafts[head.name].keep_receipt(once.key, once.fingerprint, head.version)
            # A model has no version, so that field keeps whether something was created.
            drafts[own_name].keep_receipt(once.key, once.fingerprint, int(created))
        return ModelOutcome([drafts[head.name].layer for head in after], after, created, replayed=False)

    return Write([own_name, model, *above(model), *names], apply, once.key, model=model, compound=True)


def _was_made_again(draft: Draft, key: str, receipt: Receipt) -> bool:
    """Whether a layer is younger than a write that named it. In a stored fit of format 3, keys have no receipts."""
    written_at = receipt.expires_at - draft.ledger.policy.idempotency_seconds
    return key not in draft.receipts and draft.layer.created_at > written_at


def _receipts_name(model: str) -> str:
    return f"{model}/"  # no layer can have it


def _made_under(draft: Draft, key: str) -> Layer:
    receipt = draft.receipts.get(key)
    return draft.read(Pin(version=max(receipt.version, draft.head.oldest_version))) if receipt else draft.layer
