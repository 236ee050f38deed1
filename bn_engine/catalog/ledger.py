"""What the drafts of one transaction share: its session, and the rows that wait to be written together."""

from bn_engine.catalog.policy import Policy
from bn_engine.errors import Conflict
from bn_engine.layer import Layer
from bn_engine.store import layers, receipts
from bn_engine.store.database import Session
from bn_engine.store.receipts import Receipt


class Ledger:
    def __init__(self, session: Session, policy: Policy) -> None:
        self.session, self.policy = session, policy
        self.versions: list[Layer] = []
        self.receipts: list[tuple[str, str, Receipt]] = []
        self._layers: int | None = None  # counted once, however many are created

    def require_room(self, added: int) -> None:
        if self._layers is None:
            self._layers = layers.count(self.session)
        if self._layers + added > self.policy.max_layers:
            raise Conflict(
                "limit_reached",
                f"the store holds {self._layers} layers of its limit of {self.policy.max_layers}, "
                f"so there is no room for {added} more; delete some",
            )

    def count(self, added: int) -> None:
        if self._layers is not None:
            self._layers += added

    def flush(self) -> None:
        if self.versions:
            layers.insert_versions(self.session, self.versions)
        if self.receipts:
            receipts.write(self.session, self.receipts)
        self.versions, self.receipts = [], []
