"""One layer inside a write transaction."""

import time

import xxhash

from bn_core.errors import Conflict
from bn_engine.catalog import pins
from bn_engine.catalog.ledger import Ledger
from bn_engine.layers.alarm_settings import DEFAULT_ALARM, AlarmSettings
from bn_engine.layers.config import LayerConfig
from bn_engine.layers.layer import Layer, Pin
from bn_engine.store import baselines, layers
from bn_engine.store.layers import Head, Place, Tag
from bn_engine.store.receipts import Receipt

_ROW_OVERHEAD_BYTES = 256
_SWEEP_VERSIONS = 32
_COUNTS_A_BUDGET = 64  # so baselines overshoot `retain_bytes` by about a 64th


class Draft:
    """The stored head plus the changes of this transaction.

    Several writes share a draft, so a write makes all its checks before its first change, unless it is `compound`.
    """

    __slots__ = ("_created", "_freed", "_stored", "head", "ledger", "receipts")

    def __init__(self, ledger: Ledger, head: Head, receipts: dict[str, Receipt]) -> None:
        self.ledger, self.receipts = ledger, receipts
        self.head = self._stored = head
        self._created = False  # and its row is yet to be written
        self._freed = False  # whether a baseline may have lost its last version or snapshot

    @property
    def layer(self) -> Layer:
        return self.head.layer or pins.current(self.head)

    @property
    def is_new(self) -> bool:
        return self._created

    def read(self, pin: Pin) -> Layer:
        latest = self.layer
        version = pins.pinned_version(self.head, pin)
        if version == latest.version:
            return latest
        self.ledger.flush()
        layer = layers.read_version(self.ledger.session, latest, version)
        if layer is None:
            raise pins.gone(self.head, version)
        return layer

    def create(self, config: LayerConfig) -> Layer:
        self.ledger.require_room(1, config.num_features)
        if self.head.name in self.ledger.deleted:
            self.ledger.flush()
        elif self.head.version < 0:
            self.head = self.ledger.above_floors(self.head)
        self._created = True
        layer = self.advance(Layer.new(self.head.name, config, self.head.version + 1), "create")
        self.ledger.count(1, config.num_features)
        self.head = self.head._replace(oldest_version=layer.version, created_config=config)
        return layer

    def advance(self, layer: Layer, kind: str, idempotency_key: str | None = None, fingerprint: bytes = b"") -> Layer:
        """Gives the version as it will be stored."""
        layer = layer.signed(self.ledger.clock.now(), kind, self.ledger.author)
        name, revision, _, oldest_version, _, *rest = self.head
        self.head = Head(name, revision, layer.version, oldest_version, layer, *rest)  # type: ignore[arg-type]
        self.ledger.versions.append(layer)
        if idempotency_key is not None:
            self.keep_receipt(idempotency_key, fingerprint, layer.version)
        return layer

    def keep_receipt(self, idempotency_key: str, fingerprint: bytes, version: int) -> None:
        receipt = Receipt(fingerprint, version, self.ledger.clock.now() + self.ledger.policy.idempotency_seconds)
        self.receipts[idempotency_key] = receipt
        self.ledger.receipts.append((self.head.name, idempotency_key, receipt))

    def delete(self) -> None:
        if self._created:  # its row is needed all the same, so that its versions never repeat
            layers.insert_heads(self.ledger.session, [self.head])
            self.ledger.note_inserted()
            self._created = False
        self.ledger.deleted[self.head.name] = self.head
        self.ledger.count(-1, -self.layer.config.num_features)
        self.receipts.clear()
        self.head = self.head._replace(layer=None, created_config=None, tags={}, place=None, alarm=DEFAULT_ALARM)

    def move_to(self, place: Place | None) -> None:
        if place != self.head.place:
            self.head = self.head._replace(place=place)

    def set_alarm(self, alarm: AlarmSettings) -> None:
        if alarm != self.head.alarm:
            self.head = self.head._replace(alarm=alarm)

    def tag(self, tag: str, layer: Layer, tagged_at: float | None = None) -> Tag:
        if tag in self.head.tags:
            self.untag(tag)
        elif len(self.head.tags) >= (most := self.ledger.policy.max_snapshots):
            raise Conflict("limit_reached", f"layer {layer.name!r} has its limit of {most} snapshots; delete one")
        held = Tag(layer.version, tagged_at or self.ledger.clock.now())
        layers.insert_snapshot(self.ledger.session, layer, tag, held.tagged_at)
        self.head = self.head._replace(tags={**self.head.tags, tag: held})
        return held

    def untag(self, tag: str) -> None:
        layers.delete_snapshot(self.ledger.session, self.head.name, tag)
        self._freed = True
        self.head = self.head._replace(tags={other: held for other, held in self.head.tags.items() if other != tag})

    def finish(self, hurried: bool) -> Head | None:
        """Once the ledger is flushed: the head to store and publish, if it changed.

        A `hurried` transaction leaves versions that are merely old to housekeeping.
        """
        if layer := self.head.layer:
            oldest = self.head.oldest_version
            self._expire_versions(layer, hurried and self.head is not self._stored)
            # Most commits of a busy layer expire a version, and only now and then is it worth looking for leftovers.
            if self._freed or oldest // _SWEEP_VERSIONS < self.head.oldest_version // _SWEEP_VERSIONS:
                baselines.delete_unused(self.ledger.session, layer.name, self.head.oldest_version)
        name, revision, *rest = self.head
        return None if self.head is self._stored else Head(name, revision + 1, *rest)  # type: ignore[arg-type]

    def _expire_versions(self, layer: Layer, hurried: bool) -> None:
        head, policy, session = self.head, self.ledger.policy, self.ledger.session
        affordable = max(policy.retain_bytes // (layer.state.table.nbytes + _ROW_OVERHEAD_BYTES), 1)
        oldest = head.oldest_version if hurried else head.version - policy.retain_versions + 1
        if oldest > head.oldest_version:
            recent = layers.first_version_since(session, head.name, time.time() - policy.retain_seconds)
            oldest = oldest if recent is None else min(oldest, recent)
        oldest = max(oldest, head.version - affordable + 1)
        if layer.baseline and layer.baseline.taken_at > self._stored.version:
            self._freed = True
            # Adding them all up takes long if they are small and many, and then it is seldom needed.
            chance = _COUNTS_A_BUDGET * layer.baseline.nbytes / policy.retain_bytes
            if xxhash.xxh32_intdigest(b"", seed=head.version % 2**32) < chance * 2**32:
                oldest = max(oldest, baselines.oldest_affordable(session, head.name, policy.retain_bytes))
        if oldest > head.oldest_version:
            layers.delete_versions_before(session, head.name, oldest)
            self.head = head._replace(oldest_version=oldest)
