"""Group commit: writes that arrive together share one transaction and one sync, each with its own version."""

import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from bn_engine.catalog.cache import Cache
from bn_engine.catalog.draft import Draft
from bn_engine.catalog.ledger import Ledger
from bn_engine.catalog.policy import Policy
from bn_engine.clock import Clock
from bn_engine.errors import BatchNormError, Contended, Unavailable
from bn_engine.names import within
from bn_engine.store import layers, receipts
from bn_engine.store.database import CATALOG, PATIENCE_SECONDS, Database
from bn_engine.store.layers import Head

T = TypeVar("T")

_LARGEST_GROUP = 256
_MANY_LAYERS = 64
_LOCK_SECONDS = 0.2  # then the writes that need that lock step aside
_BUSY_LOCK_SECONDS = 2.0  # for a lock whose holders do commit, since stepping aside loses the place in line
_RETRY_SECONDS = 0.05


@dataclass(slots=True)
class Write(Generic[T]):
    """A change to some layers. `apply` runs inside the transaction, against their stored versions."""

    names: Collection[str]
    apply: Callable[[Mapping[str, Draft]], T]
    idempotency_key: str | None = None
    creates: bool = False
    model: str | None = None  # `apply` also gets this model's layers, which only the transaction can list
    compound: bool = False  # it may be refused after its first change, and then the transaction is rolled back
    author: str | None = None

    def needs(self, locks: set[str]) -> bool:
        if CATALOG in locks and (self.creates or self.model):
            return True
        return not locks.isdisjoint(self.names) or bool(self.model and any(within(x, self.model) for x in locks))


class _Queued(NamedTuple):
    write: Write[Any]
    settle: Callable[[Any], object]
    since: float


class Writer:
    def __init__(self, database: Database, cache: Cache, policy: Policy, clock: Clock) -> None:
        self._database = database
        self._cache = cache
        self._clock = clock
        self._parked: list[_Queued] = []  # behind someone else's lock
        self._held: dict[str, int] = {}  # those locks, each with its layer's revision at the time
        self.policy = policy
        self.on_commit: list[Callable[[list[Head], float], None]] = []  # the new heads, and the seconds taken
        self._queue: queue.SimpleQueue[_Queued | None] = queue.SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="bn-writer", daemon=True)
        self._thread.start()

    def enqueue(self, write: Write[T], settle: Callable[[T | Exception], object]) -> None:
        """The writer's thread calls `settle` once the write is on disk and served by this process, or refused."""
        if self._closed:
            raise Unavailable("store_unavailable", "the engine is closed")
        self._queue.put(_Queued(write, settle, time.monotonic()))

    def submit(self, write: Write[T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()  # a queued write cannot be taken back
        self.enqueue(write, lambda x: future.set_exception(x) if isinstance(x, Exception) else future.set_result(x))
        return future

    def close(self) -> None:
        """Commit what is queued, then stop."""
        self._closed = True
        self._queue.put(None)
        self._thread.join()

    def _run(self) -> None:
        stopping = False
        while not stopping or self._parked:
            stopping |= self._commit_next_group()

    def _commit_next_group(self) -> bool:
        arrived: list[_Queued | None] = []
        with suppress(queue.Empty):
            arrived.append(self._queue.get(timeout=_RETRY_SECONDS if self._parked else None))
        while len(arrived) < _LARGEST_GROUP and not self._queue.empty():
            arrived.append(self._queue.get())
        waiting, self._parked = [*self._parked, *filter(None, arrived)], []
        try:
            patience = _BUSY_LOCK_SECONDS if self._held and self._look_at_locks() else _LOCK_SECONDS
            group = self._unhindered(waiting) if self._held else waiting
            outcomes = self._commit([item.write for item in group], patience) if group else []
        except Unavailable as error:
            group, outcomes = waiting, [error] * len(waiting)
        for item, outcome in zip(group, outcomes, strict=True):
            if isinstance(outcome, Contended):
                self._parked.append(item)
                self._held |= {name: self._cache.revision(name) for name in (CATALOG, *self._names(item.write))}
            else:
                item.settle(outcome)
        if self._parked:
            self._refuse_overdue()
        return None in arrived

    def _look_at_locks(self) -> bool:
        """Keep only the locks that are stuck. Returns whether any turned out to be merely busy."""
        unmoved = {name: seen for name, seen in self._held.items() if seen == self._cache.revision(name)}
        busy = len(unmoved) < len(self._held)
        self._held = {name: unmoved[name] for name in self._database.held(unmoved)}
        return busy

    def _unhindered(self, waiting: list[_Queued]) -> list[_Queued]:
        """Park the writes that need a held lock, and later ones to the same layers. The others need not wait."""
        free, blocked = [], {*self._held}
        for item in waiting:
            if item.write.needs(blocked):
                self._parked.append(item)
                blocked.update(self._names(item.write))
            else:
                free.append(item)
        return free

    def _names(self, write: Write[Any]) -> list[str]:
        members = self._cache.members(write.model) if write.model else []
        return [*write.names, *(head.name for head in members)]

    def _refuse_overdue(self) -> None:
        parked, self._parked, now = self._parked, [], time.monotonic()
        for item in parked:
            if now - item.since < PATIENCE_SECONDS:
                self._parked.append(item)
            else:
                item.settle(Unavailable("store_unavailable", "the store failed: another writer holds its lock"))

    def _commit(self, writes: list[Write[Any]], patience: float) -> list[Any]:
        start = time.perf_counter()
        try:
            with self._database.writing(patience) as session:
                drafts = self._lock(ledger := Ledger(session, self._cache, self.policy, self._clock), writes)
                outcomes = [_attempt(write, ledger, drafts) for write in writes]
                ledger.flush()
                finished = (draft.finish(hurried=len(drafts) > _MANY_LAYERS) for draft in drafts.values())
                heads = [head for head in finished if head]
                if heads:
                    layers.update_heads(session, heads)
                    session.announce({head.name: head.revision for head in heads})
        except Unavailable as error:  # refusals too rested on state that was never committed
            return [error] * len(writes)
        except Exception as error:  # all is rolled back, and one write must not fail its neighbours
            return [error] if len(writes) == 1 else [self._commit([write], patience)[0] for write in writes]
        if heads:
            self._cache.publish(heads)
            for listener in self.on_commit:
                listener(heads, time.perf_counter() - start)
        return outcomes

    def _lock(self, ledger: Ledger, writes: list[Write[Any]]) -> dict[str, Draft]:
        session, cache = ledger.session, self._cache
        if any(write.creates or write.model for write in writes):
            session.lock_catalog()
        keys: defaultdict[str, set[str]] = defaultdict(set)
        for write in writes:
            own = () if write.idempotency_key is None else (write.idempotency_key,)
            members = layers.revisions_in(session, write.model) if write.model else ()
            for name in (*write.names, *members):
                keys[name].update(own)
        known = [head for name in keys if (head := cache.heads.get(name))]
        revisions = layers.lock(session, keys)
        if any(head.revision > revisions.get(head.name, 0) for head in known):
            cache.start_over()
        heads = cache.locked(session, revisions)
        found = receipts.read(session, keys, time.time())
        # A name without a row is not locked, so a layer that appears under it meanwhile must not be touched.
        return {name: Draft(ledger, heads.get(name) or Head.unused(name), found.get(name, {})) for name in keys}


def _attempt(write: Write[Any], ledger: Ledger, drafts: Mapping[str, Draft]) -> Any:
    """A refusal is one write's outcome. Any other error fails the whole transaction."""
    ledger.author = write.author
    try:
        return write.apply(drafts)
    except BatchNormError as refusal:
        if write.compound:
            raise
        return refusal
