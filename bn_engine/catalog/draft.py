"""One layer inside a write transaction."""

import time
from collections.abc import Collection
from dataclasses import replace

from bn_engine.catalog import pins
from bn_engine.catalog.policy import Policy
from bn_engine.config import LayerConfig
from bn_engine.errors import Conflict
from bn_engine.layer import Layer, Pin
from bn_engine.store import baselines, layers, receipts
from bn_engine.store.database import Session
from bn_engine.store.layers import Head, Tag
from bn_engine.store.receipts import Receipt

_ROW_OVERHEAD_BYTES = 256
_SWEEP_VERSIONS = 32


class Draft:
    """The stored head plus the changes of this transaction. New versions and receipts are written together.

    Several writes share a draft, so a write makes all its checks before its first change.
    """

    def __init__(self, session: Session, head: Head, idempotency_keys: Collection[str], policy: Policy) -> None:
        self._session = session
        self._policy = policy
        self._head, self._version_before = head, head.version
        self._changed = False
        self._freed = False  # whether a baseline may have lost its last version or snapshot
        self._new_versions: list[Layer] = []
        self._new_receipts: dict[str, Receipt] = {}
        self.receipts = receipts.read(session, head.name, idempotency_keys, time.time()) if idempotency_keys else {}

    @property
    def head(self) -> Head:
        if self._new_versions and self._head.layer is not (latest := self._new_versions[-1]):
            self._head = replace(self._head, version=latest.version, layer=latest)
        return self._head

    @property
    def layer(self) -> Layer:
        return self._new_versions[-1] if self._new_versions else pins.current(self._head)

    def read(self, pin: Pin) -> Layer:
        latest = self.layer
        version = pins.pinned_version(self.head, pin)
        if version == latest.version:
            return latest
        self._write_pending()
        layer = layers.read_version(self._session, latest, version)
        if layer is None:
            raise pins.gone(self.head, version)
        return layer

    def create(self, config: LayerConfig) -> Layer:
        if layers.count(self._session) >= self._policy.max_layers:
            raise Conflict(
                "limit_reached", f"the store holds its limit of {self._policy.max_layers} layers; delete one"
            )
        layer = Layer.new(self.head.name, config, self.head.version + 1)
        layers.insert_layer(self._session, layer)
        self._change(oldest_version=layer.version, created_config=config)
        self.advance(layer)
        return layer

    def advance(self, layer: Layer, idempotency_key: str | None = None, fingerprint: bytes = b"") -> None:
        self._new_versions.append(layer)
        self._changed = True
        if idempotency_key is not None:
            receipt = Receipt(fingerprint, layer.version, layer.updated_at + self._policy.idempotency_seconds)
            self.receipts[idempotency_key] = self._new_receipts[idempotency_key] = receipt

    def delete(self) -> None:
        self._write_pending()
        layers.delete_layer(self._session, self.head.name)
        self.receipts.clear()
        self._change(layer=None, created_config=None, tags={})

    def tag(self, tag: str, layer: Layer) -> Tag:
        if tag in self.head.tags:
            self.untag(tag)
        elif len(self.head.tags) >= self._policy.max_snapshots:
            raise Conflict(
                "limit_reached",
                f"layer {layer.name!r} has its limit of {self._policy.max_snapshots} snapshots; delete one",
            )
        held = Tag(layer.version, time.time())
        layers.insert_snapshot(self._session, layer, tag, held.tagged_at)
        self._change(tags={**self.head.tags, tag: held})
        return held

    def untag(self, tag: str) -> None:
        layers.delete_snapshot(self._session, self.head.name, tag)
        self._freed = True
        self._change(tags={other: held for other, held in self.head.tags.items() if other != tag})

    def finish(self) -> Head | None:
        """Write what is pending, and return the head to publish after the commit, if it changed."""
        self._write_pending()
        oldest = self.head.oldest_version
        self._expire_versions()
        # Most commits of a busy layer expire a version, and only now and then is it worth looking for leftovers.
        if (layer := self.head.layer) and (
            self._freed or oldest // _SWEEP_VERSIONS < self.head.oldest_version // _SWEEP_VERSIONS
        ):
            baselines.delete_unused(self._session, layer.name, layer.baseline.taken_at if layer.baseline else -1)
        if not self._changed:
            return None
        self._change(revision=self.head.revision + 1)
        layers.update_head(self._session, self.head)
        return self.head

    def _change(self, **fields: object) -> None:
        self._head = replace(self.head, **fields)  # type: ignore[arg-type]
        self._changed = True

    def _write_pending(self) -> None:
        name = self.head.name
        if self._new_versions:
            layers.insert_versions(self._session, self._new_versions)
        if self._new_receipts:
            receipts.write(self._session, name, self._new_receipts)
        self._new_versions, self._new_receipts = [], {}

    def _expire_versions(self) -> None:
        head, policy = self.head, self._policy
        if head.layer is None:
            return
        affordable = max(policy.retain_bytes // (head.layer.state.table.nbytes + _ROW_OVERHEAD_BYTES), 1)
        oldest = head.version - policy.retain_versions + 1
        if oldest > head.oldest_version:
            recent = layers.first_version_since(self._session, head.name, time.time() - policy.retain_seconds)
            oldest = oldest if recent is None else min(oldest, recent)
        oldest = max(oldest, head.version - affordable + 1)
        if head.layer.baseline and head.layer.baseline.taken_at > self._version_before:
            oldest = max(oldest, baselines.oldest_affordable(self._session, head.name, policy.retain_bytes))
            self._freed = True
        if oldest > head.oldest_version:
            layers.delete_versions_before(self._session, head.name, oldest)
            self._change(oldest_version=oldest)
