"""What makes some layers a keyed table, and the rules that keep them together."""

from collections.abc import Iterable, Mapping, Sequence

from bn_core.errors import Conflict
from bn_engine.catalog.draft import Draft
from bn_engine.catalog.wholes import is_key_of
from bn_engine.layers.alarm_settings import DEFAULT_ALARM
from bn_engine.layers.config import LayerConfig
from bn_engine.layers.layer import Layer
from bn_engine.store.layers import Head


def is_keyed_table(table: Head, members: Sequence[Head], gets_keys: bool = False) -> bool:
    """Whether a model is one layer and its keys. Without feature names it could be a network, until it gets keys."""
    if table.layer is None or (table.place and table.place.model != table.name):
        return False
    has_only_keys = all(is_key_of(table, head) for head in members if head.name != table.name)
    return has_only_keys and (gets_keys or table.layer.config.feature_names is not None)


def drop_order(drafts: Mapping[str, Draft], table: str, members: Iterable[Head]) -> None:
    """Make a model that was put whole an ordinary keyed table, whose alarm is that of its own layer."""
    for head in members:
        if head.place:
            drafts[head.name].move_to(None)
            if head.name != table:
                drafts[head.name].set_alarm(DEFAULT_ALARM)


def key_config(table: LayerConfig, key: LayerConfig | None = None) -> LayerConfig:
    """Return the config by which a key learns: with its table's momentum, and starting from its first batch."""
    key = key or table
    if key.averaging != "ema":
        return key
    momentum = table.momentum if table.averaging == "ema" else key.momentum
    return key.model_copy(update={"init": "first_batch", "momentum": momentum})


def require_tag_stays_whole(head: Head, tag: str, layer: Layer, others: Iterable[Head]) -> None:
    """Refuse to tag this version of one layer alone, if a keyed table's tag would then serve a mix of two moments.

    `others` are the layers that will not be tagged with it, among which its table or its keys may be.
    """
    own = head.tags.get(tag)
    if own and own.version == layer.version:
        return
    for other in others:
        held, is_table = other.tags.get(tag), is_key_of(head, other)
        if held is None or not (is_table or is_key_of(other, head)):
            continue
        if is_table and not own and layer.created_at > held.tagged_at:  # that was tagged before it could be a key
            continue
        if own or layer.updated_at > held.tagged_at:
            table = head.name if is_table else other.name
            raise Conflict(
                "snapshot_conflict",
                f"{other.name!r} has the snapshot {tag!r} too, so tagging {head.name!r} alone would mix two "
                f"versions of a keyed table. Tag all of it: `bnserve snapshot {table} {tag} --model --replace`, "
                f"or by the route PUT /v1/models/{table}/snapshots/{tag}",
            )
