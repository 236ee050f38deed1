"""What the drafts of one transaction share: its session, and the rows that wait to be written together."""

from bn_engine.catalog.cache import Cache
from bn_engine.catalog.policy import Policy
from bn_engine.clock import Clock
from bn_engine.errors import Conflict
from bn_engine.layer import Layer
from bn_engine.store import layers, receipts
from bn_engine.store.database import Session
from bn_engine.store.receipts import Receipt


class Ledger:
    def __init__(self, session: Session, cache: Cache, policy: Policy, clock: Clock) -> None:
        self.session, self._cache, self.policy, self.clock = session, cache, policy, clock
        self.author: str | None = None  # of the write that is being applied
        self.versions: list[Layer] = []
        self.receipts: list[tuple[str, str, Receipt]] = []
        self._added_layers = self._added_channels = 0
        self._stored: tuple[int, int] | None = None  # layers and channels; counted once, however many are created

    def require_room(self, more_layers: int, more_channels: int = 0) -> None:
        """The refusal gives no total, since that would tell one team of the others."""
        if self._stored is None:
            stored = layers.count(self.session) - self._added_layers
            if stored != self._cache.layer_count:
                self._cache.catch_up()
            self._stored = stored, self._cache.channel_count
        for what, more, present, limit in (
            ("layers", more_layers, self._stored[0] + self._added_layers, self.policy.max_layers),
            ("channels", more_channels, self._stored[1] + self._added_channels, self.policy.max_channels),
        ):
            if more and present + more > limit:
                raise Conflict(
                    "limit_reached",
                    f"the store has a limit of {limit} {what}, so there is no room for {more} more; delete some layers",
                )

    def count(self, added_layers: int, added_channels: int) -> None:
        self._added_layers += added_layers
        self._added_channels += added_channels

    def flush(self) -> None:
        if self.versions:
            layers.insert_versions(self.session, self.versions)
        if self.receipts:
            receipts.write(self.session, self.receipts)
        self.versions, self.receipts = [], []
