"""This process's view of the store. It holds committed state only, and reading it takes no query."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable

from bn_engine.baseline import Baseline
from bn_engine.catalog import pins
from bn_engine.config import check_name
from bn_engine.errors import Unavailable
from bn_engine.layer import CURRENT, Layer, Pin
from bn_engine.store import layers
from bn_engine.store.database import Database, Revisions
from bn_engine.store.layers import Head

log = logging.getLogger(__name__)

_PINNED_BYTES = 256 << 20
_RECONNECT_SECONDS = 0.25
_SILENCE_SECONDS = 5.0


class Cache:
    """Every layer's head, and the pinned versions last used."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.heads: dict[str, Head] = {}
        self._pinned: OrderedDict[tuple[str, int], Layer] = OrderedDict()  # a name's versions never repeat
        self._pinned_bytes = 0
        self._lock = threading.Lock()
        self._catch_up(None)
        self.confirmed_at = time.monotonic()  # when the store last vouched for this cache
        self._away = False

    @property
    def in_touch(self) -> bool:
        """Whether the store answers, so that this cache is current."""
        return not self._away and time.monotonic() - self.confirmed_at < _SILENCE_SECONDS

    def peek(self, name: str, pin: Pin = CURRENT, min_version: int = 0) -> Layer | None:
        """The layer, if that needs no query. On None, `get` has the layer or the reason."""
        head = self.heads.get(name)
        if head is None or head.version < min_version:
            return None
        if pin == CURRENT:
            return head.layer
        if pin.snapshot is None:
            version = pin.version
            if type(version) is not int or version < head.oldest_version or head.layer is None:
                return None
        elif pin.version is None and pin.snapshot in head.tags:
            version = head.tags[pin.snapshot].version
        else:
            return None
        with self._lock:
            layer = self._pinned.get((name, version))
            if layer is not None:
                self._pinned.move_to_end((name, version))
            elif version == head.version and head.layer:
                layer = self._keep(head.layer)  # it stays servable without the store once the layer moves on
        return layer

    def get(self, name: str, pin: Pin = CURRENT, min_version: int = 0) -> Layer:
        """The layer. A miss asks the store, since another process may have just made what is missing."""
        if layer := self.peek(name, pin, min_version):
            return layer
        check_name(name)
        with self._database.reading() as session:
            head = layers.read_head(session, name, self.heads.get(name))
            self.publish([head])
            latest = pins.current(head)
            if head.version < min_version:
                raise pins.not_yet(head, min_version)
            version = pins.pinned_version(head, pin)
            layer = latest if version == head.version else layers.read_version(session, latest, version)
        if layer is None:
            raise pins.gone(head, version)
        if pin == CURRENT:
            return layer
        with self._lock:
            return self._keep(layer)

    def baseline_for(self, layer: Layer) -> Baseline | None:
        """A version without a baseline is judged by the current version's."""
        if layer.baseline:
            return layer.baseline
        current = head.layer if (head := self.heads.get(layer.name)) else None
        return current.baseline if current and current.first_version == layer.first_version else None

    def current_layers(self) -> list[Layer]:
        return [head.layer for head in list(self.heads.values()) if head.layer]

    def publish(self, heads: Iterable[Head]) -> None:
        with self._lock:
            for head in heads:
                if head.revision > self._revision(head.name):  # a slow reader must not undo a newer commit
                    self.heads[head.name] = head

    def start_over(self) -> None:
        """The store has gone back in time, as after a failover that lost commits, so nothing cached can be trusted."""
        log.error("the store has lost commits that this process had seen; reloading every layer")
        with self._database.reading() as session:
            heads = {name: layers.read_head(session, name) for name in layers.revisions(session)}
        with self._lock:
            self.heads, self._pinned, self._pinned_bytes = heads, OrderedDict(), 0
        self._catch_up(None)  # with whatever was committed meanwhile

    def follow(self, stop: threading.Event) -> None:
        """Keep up with other processes' commits until `stop`, through any outage."""
        while not stop.is_set():
            try:
                for announced in self._database.changes(stop):
                    self._catch_up(announced)
                    self.confirmed_at = time.monotonic()
                    if self._away:
                        log.info("the store is back")
                        self._away = False
            except Unavailable as error:
                if not self._away:
                    log.warning("serving from the cache until the store is back: %s", error)
                    self._away = True
                stop.wait(_RECONNECT_SECONDS)

    def _catch_up(self, announced: Revisions | None) -> None:
        if announced is None:
            known = list(self.heads.values())
            with self._database.reading() as session:
                announced = layers.revisions(session)
            if any(head.revision > announced.get(head.name, 0) for head in known):
                self.start_over()
        if behind := [name for name, revision in announced.items() if revision > self._revision(name)]:
            with self._database.reading() as session:
                heads = [layers.read_head(session, name, self.heads.get(name)) for name in behind]
            self.publish(heads)

    def _revision(self, name: str) -> int:
        head = self.heads.get(name)
        return head.revision if head else 0

    def _keep(self, layer: Layer) -> Layer:
        if self._pinned.setdefault((layer.name, layer.version), layer) is layer:
            self._pinned_bytes += _footprint(layer)
        while self._pinned_bytes > _PINNED_BYTES and self._pinned:
            self._pinned_bytes -= _footprint(self._pinned.popitem(last=False)[1])
        return layer


def _footprint(layer: Layer) -> int:
    summary = layer.baseline and layer.baseline.profile.summary  # which it may well share with other versions
    return 3 * layer.state.table.nbytes + (summary.points.nbytes if summary else 0) + 4096
