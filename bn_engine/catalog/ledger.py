"""What the drafts of one transaction share: its session, and the rows that wait to be written together."""

from bn_core.errors import Conflict
from bn_engine.catalog.cache import Cache
from bn_engine.catalog.policy import Policy
from bn_engine.catalog.rehearsal import Outdated, Rehearsal
from bn_engine.clock import Clock
from bn_engine.layers.layer import Layer
from bn_engine.store import alarms, floors, layers, receipts
from bn_engine.store.database import Session
from bn_engine.store.layers import Head
from bn_engine.store.receipts import Receipt


class Ledger:
    def __init__(self, session: Session, cache: Cache, policy: Policy, clock: Clock) -> None:
        self.session, self._cache, self.policy, self.clock = session, cache, policy, clock
        self.author: str | None = None  # of the write that is being applied
        self.versions: list[Layer] = []
        self.receipts: list[tuple[str, str, Receipt]] = []
        self.deleted: dict[str, Head] = {}  # as they were
        self._added_layers = self._added_channels = 0
        self._stored: tuple[int, int] | None = None  # layers and channels; counted once, however many are created
        self._removed_layers = 0  # by statements that have run
        self._floors: dict[int, tuple[int, int]] = {}

    def require_room(self, more_layers: int, more_channels: int = 0) -> None:
        """A rehearsal goes by the cache, since a count would outdate it whenever any layer is made meanwhile."""
        if self._stored is None:
            is_rehearsal = isinstance(self.session, Rehearsal)
            cached = self._cache.layer_count, self._cache.channel_count
            self._stored = cached if is_rehearsal else self._counted(self.session)
        self._require(self._stored, more_layers, more_channels)

    def confirm_room(self, session: Session) -> None:
        """Before a rehearsal is performed, check that the store still has room for what it adds."""
        if self._added_layers > 0:
            session.lock_catalog()
            stored_layers, stored_channels = self._counted(session)
            before = stored_layers - self._added_layers, stored_channels - self._added_channels
            try:
                self._require(before, self._added_layers, self._added_channels)
            except Conflict:  # but what took the room may be these very layers
                raise Outdated from None

    def count(self, added_layers: int, added_channels: int) -> None:
        self._added_layers += added_layers
        self._added_channels += added_channels

    def note_inserted(self) -> None:
        """Note that a new layer's row has been written ahead of the others."""
        self._removed_layers -= 1

    def above_floors(self, head: Head) -> Head:
        """Return the head of a name without a row, at a revision and version that no forgotten layer has passed."""
        slot = floors.slot_of(head.name)
        if slot not in self._floors:
            self._floors[slot] = floors.revision(self.session), floors.version(self.session, slot)
        revision, version = self._floors[slot]
        return head._replace(revision=revision, version=version)

    def flush(self) -> None:
        if self.versions:
            layers.insert_versions(self.session, self.versions)
        if self.receipts:
            receipts.write(self.session, self.receipts)
        if self.deleted:
            self._delete()
        self.versions, self.receipts, self.deleted = [], [], {}

    def _delete(self) -> None:
        """A layer's feeds go with it, or its whole model's. If it is a key's layer, so does that key's feed."""
        now, heads = self.clock.now(), self.deleted.values()
        layers.delete_layers(self.session, [*self.deleted], now)
        self._removed_layers += len(heads)
        alarms.forget(self.session, sorted({head.watched_as for head in heads}), now)
        for head in heads:
            table, _, key = head.name.rpartition(".")
            if table and not head.place and table not in self.deleted:
                alarms.forget_feed(self.session, [table], "key", key, now)

    def _counted(self, session: Session) -> tuple[int, int]:
        """Return the store's layers and channels before this transaction."""
        removed = self._removed_layers if session is self.session else 0
        stored = layers.count(session) + removed
        if stored != self._cache.layer_count:
            self._cache.catch_up()
        return stored, self._cache.channel_count

    def _require(self, stored: tuple[int, int], more_layers: int, more_channels: int) -> None:
        """The refusal gives no total, since that would tell one team of the others."""
        for what, more, present, limit in (
            ("layers", more_layers, stored[0] + self._added_layers, self.policy.max_layers),
            ("channels", more_channels, stored[1] + self._added_channels, self.policy.max_channels),
        ):
            if more and present + more > limit:
                raise Conflict(
                    "limit_reached",
                    f"the store has a limit of {limit} {what}, so there is no room for {more} more; delete some layers",
                )
