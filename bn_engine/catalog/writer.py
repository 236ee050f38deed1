"""Group commit: writes that arrive together share one transaction and one sync, each with its own version."""

import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from bn_core.errors import BatchNormError, Unavailable
from bn_core.names import family_of, within
from bn_engine.catalog.cache import Cache
from bn_engine.catalog.draft import Draft
from bn_engine.catalog.ledger import Ledger
from bn_engine.catalog.policy import Policy
from bn_engine.catalog.rehearsal import Outdated, Rehearsal, Unrehearsable
from bn_engine.clock import Clock
from bn_engine.errors import Contended
from bn_engine.store import layers, receipts
from bn_engine.store.database import CATALOG, PATIENCE_SECONDS, Database, Session
from bn_engine.store.layers import Head

T = TypeVar("T")

_LARGEST_GROUP = 256  # writes. A sync shared by more saves little, and the first of them waits for all
_MANY_LAYERS = 64  # a transaction over more leaves old versions to housekeeping, to stay short
_LARGE_WRITE = 256  # layers; from here on it is rehearsed
_MOST_LARGE_WAITING = 8
_MOST_REHEARSALS = 3  # of one write, while other processes keep changing its layers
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
    rehearsals: int = 1


class _Worked(NamedTuple):
    """What some writes came to, once their statements have been run or noted."""

    ledger: Ledger
    outcomes: list[Any]
    heads: list[Head]


class _Rehearsing(NamedTuple):
    item: _Queued
    names: set[str]  # other writes to these wait, or they would outdate it
    result: Future[_Worked]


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
        self._rehearsals = ThreadPoolExecutor(1, "bn-rehearsal")
        self._rehearsing: _Rehearsing | None = None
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
        self._rehearsals.shutdown()

    def _run(self) -> None:
        stopping = False
        while not stopping or self._parked or self._rehearsing:
            stopping |= self._commit_next_group()

    def _commit_next_group(self) -> bool:
        arrived: list[_Queued | None] = []
        with suppress(queue.Empty):
            arrived.append(self._queue.get(timeout=_RETRY_SECONDS if self._parked or self._rehearsing else None))
        while len(arrived) < _LARGEST_GROUP and not self._queue.empty():
            arrived.append(self._queue.get())
        if self._rehearsing and self._rehearsing.result.done():
            self._perform(self._rehearsing)
        waiting, self._parked = [*self._parked, *filter(None, arrived)], []
        try:
            patience = _BUSY_LOCK_SECONDS if self._held and self._look_at_locks() else _LOCK_SECONDS
            waiting = group = self._unhindered(waiting)
            outcomes = self._commit([item.write for item in group], patience) if group else []
        except Unavailable as error:
            group, outcomes = waiting, [error] * len(waiting)
        for item, outcome in zip(group, outcomes, strict=True):
            self._settle(item, outcome)
        if self._parked:
            self._refuse_overdue()
        return None in arrived

    def _settle(self, item: _Queued, outcome: object) -> None:
        if isinstance(outcome, Contended):
            self._parked.append(item)
            self._held |= {name: self._cache.revision(name) for name in (CATALOG, *self._names(item.write))}
        else:
            item.settle(outcome)

    def _look_at_locks(self) -> bool:
        """Keep only the locks that are stuck. Returns whether any turned out to be merely busy."""
        unmoved = {name: seen for name, seen in self._held.items() if seen == self._cache.revision(name)}
        busy = len(unmoved) < len(self._held)
        self._held = {name: unmoved[name] for name in self._database.held(unmoved)}
        return busy

    def _unhindered(self, waiting: list[_Queued]) -> list[_Queued]:
        """Return the writes that can be committed now. A large one is first rehearsed.

        Those that need a held lock or a rehearsed layer are parked, and so are later ones to the same layers.
        """
        free: list[_Queued] = []
        blocked, large = {*self._held, *(self._rehearsing.names if self._rehearsing else ())}, 0
        for item in waiting:
            write = item.write
            is_large = len(write.names) >= _LARGE_WRITE or (write.model and len(self._names(write)) >= _LARGE_WRITE)
            large += bool(is_large)
            if not is_large and not (blocked and write.needs(blocked)):
                free.append(item)
            elif is_large and large > _MOST_LARGE_WAITING:
                item.settle(Unavailable("overloaded", "too many writes to hundreds of layers are waiting; try again"))
            elif is_large and not (self._rehearsing or write.needs(blocked.union(*(x.write.names for x in free)))):
                self._rehearsing = _Rehearsing(
                    item, {*self._names(write)}, self._rehearsals.submit(self._rehearse, write)
                )
                blocked |= self._rehearsing.names
            else:
                self._parked.append(item)
                blocked.update(self._names(write))
        return free

    def _rehearse(self, write: Write[Any]) -> _Worked:
        with self._database.reading() as reader:
            rehearsal = Rehearsal(reader)
            try:
                return self._work(rehearsal, [write])
            except Exception as error:
                if rehearsal.has_written and not isinstance(error, Unavailable):
                    raise Unrehearsable from None
                raise

    def _perform(self, rehearsing: _Rehearsing) -> None:
        """Commit a rehearsed write. If that cannot be done, the write is worked out within its transaction."""
        self._rehearsing, item, start = None, rehearsing.item, time.perf_counter()
        try:
            ledger, [outcome], heads = rehearsing.result.result()
            assert isinstance(ledger.session, Rehearsal)
            with self._database.writing(_BUSY_LOCK_SECONDS) as session:
                ledger.confirm_room(session)
                ledger.session.perform(session)
            self._publish(heads, start)
        except (Outdated, Unrehearsable) as error:
            if isinstance(error, Outdated) and item.rehearsals < _MOST_REHEARSALS:
                self._parked.insert(0, item._replace(rehearsals=item.rehearsals + 1, since=time.monotonic()))
                return
            [outcome] = self._commit([item.write], _BUSY_LOCK_SECONDS)
        except Exception as error:
            outcome = error
        self._settle(item, outcome)

    def _names(self, write: Write[Any]) -> list[str]:
        members = self._cache.members(write.model) if write.model else []
        return [*write.names, *(head.name for head in members)]

    def _refuse_overdue(self) -> None:
        parked, self._parked, now = self._parked, [], time.monotonic()
        for item in parked:
            if now - item.since < PATIENCE_SECONDS:
                self._parked.append(item)
            elif self._held:
                item.settle(Unavailable("store_unavailable", "the store failed: another writer holds its lock"))
            else:
                item.settle(Unavailable("overloaded", "larger writes to these layers came first; try again"))

    def _commit(self, writes: list[Write[Any]], patience: float) -> list[Any]:
        start = time.perf_counter()
        try:
            with self._database.writing(patience) as session:
                _, outcomes, heads = self._work(session, writes)
        except Unavailable as error:  # refusals too rested on state that was never committed
            return [error] * len(writes)
        except Exception as error:  # all is rolled back, and one write must not fail its neighbours
            return [error] if len(writes) == 1 else [self._commit([write], patience)[0] for write in writes]
        self._publish(heads, start)
        return outcomes

    def _work(self, session: Session, writes: list[Write[Any]]) -> _Worked:
        ledger = Ledger(session, self._cache, self.policy, self._clock)
        drafts = self._lock(ledger, writes)
        outcomes = [_attempt(write, ledger, drafts) for write in writes]
        ledger.flush()
        finished = (draft.finish(hurried=len(drafts) > _MANY_LAYERS) for draft in drafts.values())
        heads = [head for head in finished if head]
        if new := [head for head in heads if drafts[head.name].is_new]:
            layers.insert_heads(session, new)
        if heads:
            layers.update_heads(session, (head for head in heads if not drafts[head.name].is_new))
            one_a_family = {family_of(head.name): head for head in heads}  # caches take in a family as a whole
            session.announce({head.name: head.revision for head in one_a_family.values()})
        return _Worked(ledger, outcomes, heads)

    def _publish(self, heads: list[Head], started_at: float) -> None:
        if heads:
            self._cache.publish(heads)
            for listener in self.on_commit:
                listener(heads, time.perf_counter() - started_at)

    def _lock(self, ledger: Ledger, writes: list[Write[Any]]) -> dict[str, Draft]:
        session, cache = ledger.session, self._cache
        if any(write.creates or write.model for write in writes):
            session.lock_catalog()
        keys: defaultdict[str, set[str]] = defaultdict(set)
        for write in writes:
            own = () if write.idempotency_key is None else (write.idempotency_key,)
            members = layers.members(session, write.model) if write.model else ()
            for name in (*write.names, *members):
                keys[name].update(own)
        known = [head for name in keys if (head := cache.heads.get(name))]
        revisions = layers.lock(session, keys)
        if any(head.revision > revisions.get(head.name, 0) for head in known):
            cache.catch_up()  # it finds out whether they were deleted long ago, or the store has lost commits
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
