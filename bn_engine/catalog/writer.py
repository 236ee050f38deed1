"""Group commit: writes that arrive together share one transaction and one sync, each with its own version."""

import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from bn_engine.catalog.cache import Cache
from bn_engine.catalog.draft import Draft
from bn_engine.catalog.ledger import Ledger
from bn_engine.catalog.policy import Policy
from bn_engine.errors import BatchNormError, Unavailable
from bn_engine.store import layers, receipts
from bn_engine.store.database import Database
from bn_engine.store.layers import Head

T = TypeVar("T")

_LARGEST_GROUP = 256
_MANY_LAYERS = 64


@dataclass(slots=True)
class Write(Generic[T]):
    """A change to some layers. `apply` runs inside the transaction, against their stored versions."""

    names: Collection[str]
    apply: Callable[[Mapping[str, Draft]], T]
    idempotency_key: str | None = None
    creates: bool = False
    model: str | None = None  # `apply` also gets this model's layers, which only the transaction can list
    compound: bool = False  # it may be refused after its first change, and then the transaction is rolled back


_Queued = tuple[Write[Any], Callable[[Any], object]]


class Writer:
    def __init__(self, database: Database, cache: Cache, policy: Policy) -> None:
        self._database = database
        self._cache = cache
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
        self._queue.put((write, settle))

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
        while not stopping:
            stopping = self._commit_next_group()

    def _commit_next_group(self) -> bool:
        waiting = [self._queue.get()]
        while len(waiting) < _LARGEST_GROUP and not self._queue.empty():
            waiting.append(self._queue.get())
        if group := [item for item in waiting if item]:
            outcomes = self._commit([write for write, _ in group])
            for (_, settle), outcome in zip(group, outcomes, strict=True):
                settle(outcome)
        return len(group) < len(waiting)

    def _commit(self, writes: list[Write[Any]]) -> list[Any]:
        start = time.perf_counter()
        try:
            with self._database.writing() as session:
                drafts = self._lock(ledger := Ledger(session, self.policy), writes)
                outcomes = [_attempt(write, drafts) for write in writes]
                ledger.flush()
                if heads := [head for draft in drafts.values() if (head := draft.finish(len(drafts) > _MANY_LAYERS))]:
                    layers.update_heads(session, heads)
                    session.announce({head.name: head.revision for head in heads})
        except Unavailable as error:  # refusals too rested on state that was never committed
            return [error] * len(writes)
        except Exception as error:  # all is rolled back, and one write must not fail its neighbours
            return [error] if len(writes) == 1 else [self._commit([write])[0] for write in writes]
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
            for name in [*write.names, *layers.revisions_in(session, write.model)] if write.model else write.names:
                keys[name].update(own)
        known = [head for name in keys if (head := cache.heads.get(name))]
        revisions = layers.lock(session, keys)
        if any(head.revision > revisions.get(head.name, 0) for head in known):
            cache.start_over()
        heads = cache.locked(session, revisions)
        found = receipts.read(session, keys, time.time())
        # A name without a row is not locked, so a layer that appears under it meanwhile must not be touched.
        return {name: Draft(ledger, heads.get(name) or Head.unused(name), found.get(name, {})) for name in keys}


def _attempt(write: Write[Any], drafts: Mapping[str, Draft]) -> Any:
    """A refusal is one write's outcome. Any other error fails the whole transaction."""
    try:
        return write.apply(drafts)
    except BatchNormError as refusal:
        if write.compound:
            raise
        return refusal
