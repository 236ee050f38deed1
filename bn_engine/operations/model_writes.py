"""Changes to all the layers of a model, each in one transaction. They are made of the writes to single layers."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from bn_engine.catalog.cache import in_order
from bn_engine.catalog.draft import Draft
from bn_engine.catalog.writer import Write
from bn_engine.config import check_name, check_tag
from bn_engine.errors import Conflict, naming
from bn_engine.layer import CURRENT, Layer, Pin
from bn_engine.names import within
from bn_engine.operations import models, writes
from bn_engine.operations.conditions import Conditions, key_reused
from bn_engine.store import alarms, receipts
from bn_engine.store.layers import Head
from bn_engine.store.receipts import Receipt

Drafts = Mapping[str, Draft]


class ModelConditions(NamedTuple):
    if_match: Collection[str] | None = None  # ETags, of which the model must have one; `*` is any
    once: Conditions = Conditions()  # with a fingerprint, if it has a key


class ModelOutcome(NamedTuple):
    layers: list[Layer]  # for a replay, as the first call left them, where those versions are retained
    heads: list[Head]
    created: bool  # the model or the tag
    replayed: bool


def snapshot(
    model: str, tag: str, source: str | None, replace: bool, conditions: ModelConditions
) -> Write[ModelOutcome]:
    check_tag(tag)

    def apply(drafts: Drafts, members: list[Head]) -> bool:
        models.require_any(model, members)
        chosen = {head.name for head in (members if source is None else models.holding(model, members, source))}
        for head in members:
            if head.name in chosen:
                tag_layer(drafts, head.name, tag, Pin(source), replace)
                if source and len(chosen) < len(members):  # its date is what shows that the others came later
                    drafts[head.name].tag(tag, drafts[head.name].read(Pin(source)), head.tags[source].tagged_at)
            elif tag in head.tags:  # it came after the source, so a copy of that must lack it too
                if not replace:
                    raise Conflict("snapshot_conflict", f"snapshot {tag!r} holds {head.name!r}; replace=true moves it")
                drafts[head.name].untag(tag)
        return not any(tag in head.tags for head in members)

    return on_model(model, apply, conditions)


def delete_snapshot(model: str, tag: str, conditions: ModelConditions) -> Write[ModelOutcome]:
    def apply(drafts: Drafts, members: list[Head]) -> None:
        holding, ledger = (
            models.holding(model, models.require_any(model, members), tag, partial=True),
            drafts[model].ledger,
        )
        for head in holding:
            drafts[head.name].untag(tag)
        watched = sorted({head.watched_as for head in holding if within(head.watched_as, model)})
        alarms.forget_feed(ledger.session, watched, "tag", tag, ledger.clock.now())

    return on_model(model, apply, conditions)


def rollback(model: str, tag: str, conditions: ModelConditions) -> Write[ModelOutcome]:
    """Layers that came after the snapshot stay as they are, except those of keys, which start again."""
    back = writes.rolling_back(Pin(snapshot=tag))

    def apply(drafts: Drafts, members: list[Head]) -> None:
        models.holding(model, models.require_any(model, members), tag)
        own = drafts[model].head
        for head in members:
            if tag in head.tags or (tag in own.tags and is_key_of(own, head)):
                change = back if tag in head.tags else writes.resetting
                with naming(head.name):
                    writes.update(head.name, change, conditions.once).apply(drafts)

    return on_model(model, apply, conditions)


def delete(model: str, force: bool, conditions: ModelConditions) -> Write[ModelOutcome]:
    def apply(drafts: Drafts, members: list[Head]) -> None:
        for head in models.require_any(model, members):
            writes.delete(head.name, force=force).apply(drafts)
        receipts.forget(drafts[model].ledger.session, _receipts_name(model))

    return on_model(model, apply, conditions)


def tag_layer(drafts: Drafts, name: str, tag: str, source: Pin = CURRENT, replace: bool = False) -> None:
    try:
        writes.snapshot(name, tag, source, replace=replace).apply(drafts)
    except Conflict as error:
        raise Conflict(error.code, error.detail if name in error.detail else f"layer {name!r}: {error}") from None


def on_model(
    model: str,
    change: Callable[[Drafts, list[Head]], bool | None],
    conditions: ModelConditions,
    names: Collection[str] = (),
) -> Write[ModelOutcome]:
    """`change` is given the model's layers, and says whether it created something. It may also create `names`."""
    check_name(model, "model name")
    once, own_name = conditions.once, _receipts_name(model)

    def members(drafts: Drafts) -> list[Head]:
        return in_order(model, (draft.head for name, draft in drafts.items() if within(name, model)))

    def apply(drafts: Drafts) -> ModelOutcome:
        ledger, before = drafts[own_name].ledger, members(drafts)
        if once.key and (receipt := drafts[own_name].receipts.get(once.key)):
            if not once.recognizes(receipt.fingerprint):
                raise key_reused(once.key, f"changed model {model!r}")
            made = [_made_under(drafts[head.name], once.key) for head in before]
            return ModelOutcome(made, before, bool(receipt.version), replayed=True)
        _require_match(model, before, conditions.if_match)
        created = bool(change(drafts, before))
        if once.key:  # a model has no version, so that field keeps whether something was created
            receipt = Receipt(once.fingerprint, int(created), ledger.clock.now() + ledger.policy.idempotency_seconds)
            drafts[own_name].receipts[once.key] = receipt
            ledger.receipts.append((own_name, once.key, receipt))
        after = members(drafts)
        return ModelOutcome([drafts[head.name].layer for head in after], after, created, replayed=False)

    return Write([own_name, model, *names], apply, once.key, model=model, compound=True)


def is_key_of(own: Head, head: Head) -> bool:
    """Nothing marks a key's layer, but it lies directly under the model's own, and has that one's channels."""
    if own.place or not (own.layer and head.layer) or head.name.rpartition(".")[0] != own.name:
        return False
    return head.layer.config.reads_batches_like(own.layer.config)


def _receipts_name(model: str) -> str:
    return f"{model}/"  # no layer can have it


def _made_under(draft: Draft, key: str) -> Layer:
    receipt = draft.receipts.get(key)
    return draft.read(Pin(version=max(receipt.version, draft.head.oldest_version))) if receipt else draft.layer


def _require_match(model: str, members: list[Head], if_match: Collection[str] | None) -> None:
    if if_match is not None and not (members and ("*" in if_match or models.etag(members) in if_match)):
        state = f'has the ETag "{models.etag(members)}"' if members else "does not exist"
        raise Conflict("precondition_failed", f"If-Match does not hold: model {model!r} {state}")
