"""This process's view of the store. It holds committed state only, and reading it takes no query."""

import logging
import math
import threading
import time
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice

from bn_core.errors import Unavailable
from bn_core.names import check_name, covers, family_of, key_layer, within, without_padding
from bn_engine.catalog import pins
from bn_engine.layers.baseline import Baseline
from bn_engine.layers.layer import CURRENT, Layer, Pin
from bn_engine.store import floors, layers
from bn_engine.store.database import CATALOG, Database, Revisions, Session
from bn_engine.store.layers import Head
from bn_engine.tuning import TUNING

log = logging.getLogger(__name__)

_PINNED_BYTES = 256 << 20
_RECONNECT_SECONDS = 0.25
_SILENCE_SECONDS = 5.0


class _Heads(dict[str, Head]):
    """A deleted layer's head can be forgotten at any moment, so a missing one reads as unused."""

    def __missing__(self, name: str) -> Head:
        return Head.unused(name)


class Cache:
    """Every layer's head, and the pinned versions last used.

    The layers of a family are brought up to date together, so that no reader sees part of a write to a model.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self.heads = _Heads()
        self._names: list[str] = []  # those of `heads`, in order
        self._whole_models: dict[str, set[str]] = {}  # the layers that have a place in each
        self._padded: dict[str, str] = {}  # the layers of padded keys, by their names without the padding
        self._pinned: OrderedDict[tuple[str, int], Layer] = OrderedDict()  # a name's versions never repeat
        self._pinned_bytes = self.layer_count = self.channel_count = 0
        self._floor = 0  # no name that is missing from `heads` has had a higher revision
        self._lock = threading.Lock()
        self.catch_up()
        self.confirmed_at = time.monotonic()  # when the store last vouched for this cache
        self.steady_since = self.confirmed_at  # from when it has done so without a gap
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
            if head.revision > self.revision(name):
                self.publish(self._newer(session, layers.revisions_in(session, family_of(name))))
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

    def lasting(self, name: str, pin: Pin) -> Pin:
        """For a version that has expired, a snapshot that still holds it."""
        head = self.heads.get(name)
        if head is None or pin.version is None or pin.version >= head.oldest_version:
            return pin
        return next((Pin(tag) for tag, held in head.tags.items() if held.version == pin.version), pin)

    def baseline_for(self, layer: Layer) -> Baseline | None:
        """A version without a baseline is judged by the current version's."""
        if layer.baseline:
            return layer.baseline
        current = head.layer if (head := self.heads.get(layer.name)) else None
        return current.baseline if current and current.first_version == layer.first_version else None

    def categories_of(self, name: str) -> tuple[str, ...]:
        head = self.heads.get(name)
        return tuple(head.alarm.watchlist) if head else ()

    def key_layer(self, table: str, key: str | int) -> str:
        """Return the name of a key's layer. A stored layer of the padded key serves unless the plain key has one."""
        name = key_layer(table, key)
        padded = self._padded.get(name)
        return padded if padded and self.heads[padded].layer and not self.heads[name].layer else name

    def were_replaced(self, used: Sequence[Layer]) -> bool:
        """Ask the store whether any of these layers has been deleted since, and perhaps created again."""
        with suppress(Unavailable):
            if self.in_touch:
                with self._database.reading() as session:
                    behind = [x.name for x in used if layers.revision(session, x.name) != self.revision(x.name)]
                self.refresh(behind)
        current = (self.heads[layer.name].layer for layer in used)
        return any(not now or now.first_version != then.first_version for now, then in zip(current, used, strict=True))

    def page(self, prefix: str, after: str, limit: int) -> list[Layer]:
        """Return the first layers by name that start with a prefix and come after a name."""
        with self._lock:
            places = self._starting_with(prefix)
            later = range(max(places.start, bisect_right(self._names, after)), places.stop)
            return [*islice(filter(None, (self.heads[self._names[place]].layer for place in later)), limit)]

    def members(self, model: str) -> list[Head]:
        """The model's layers at one moment: in their order if they have one, and else by name."""
        with self._lock:
            heads = [self.heads[model], *(self.heads[self._names[x]] for x in self._starting_with(f"{model}."))]
        return in_order(model, heads)

    def whole_model(self, model: str) -> list[Head]:
        """The layers that were put whole under this name, in their order. Empty if it is no such model."""
        with self._lock:
            heads = [self.heads[name] for name in self._whole_models.get(model, ())]
        return in_order(model, heads)

    def layers_under(self, prefix: str) -> list[Layer]:
        """Return the layers that an API key with this prefix covers."""
        return [head.layer for head in list(self.heads.values()) if head.layer and covers(prefix, head.name)]

    def heads_of(self, names: Iterable[str]) -> list[Head]:
        """At one moment."""
        with self._lock:
            return [self.heads[name] for name in names]

    def at_versions(self, wanted: Sequence[tuple[Layer, int]]) -> list[Layer] | None:
        """Another version of each layer, or None if the store no longer has one of them."""
        with self._lock:
            found = [x if x.version == version else self._pinned.get((x.name, version)) for x, version in wanted]
        if not all(found):
            with self._database.reading() as session:
                found = [
                    known or layers.read_version(session, *each) for known, each in zip(found, wanted, strict=True)
                ]
        with self._lock:
            return [self._keep(layer) for layer in found if layer] if all(found) else None

    def locked(self, session: Session, revisions: Revisions) -> dict[str, Head]:
        """The heads of the layers that a writer has locked at these revisions."""
        stale = [name for name, revision in revisions.items() if revision != self.revision(name)]
        self.refresh(name for name in stale if "." in name or self._starting_with(f"{name}."))
        heads = {
            name: head for name in revisions if (head := self.heads.get(name)) and head.revision == revisions[name]
        }
        for name in revisions.keys() - heads.keys():
            heads[name] = layers.read_head(session, name, self.heads.get(name))
            self.publish([heads[name]])
        return heads

    def refresh(self, names: Iterable[str]) -> None:
        """Bring these layers' families up to date."""
        if families := set(map(family_of, names)):
            with self._database.reading() as session:
                heads = [head for each in families for head in self._newer(session, layers.revisions_in(session, each))]
            self.publish(heads)

    def publish(self, heads: Iterable[Head]) -> None:
        with self._lock:
            # A slow reader must not undo a newer commit.
            newer = {head.name: head for head in heads if head.revision > self.revision(head.name)}
            for name, head in newer.items():
                if (before := self.heads.get(name)) is None:
                    self._note_name(name)
                self._count(before, -1)
                self._count(head, 1)
            self.heads.update(newer)

    def start_over(self) -> None:
        """The store has gone back in time, as after a failover that lost commits, so nothing cached can be trusted."""
        log.error("the store has lost commits that this process had seen; reloading every layer")
        with self._database.reading() as session:
            heads = {name: layers.read_head(session, name) for name in layers.revisions(session)}
            floor = floors.revision(session)
        with self._lock:
            self._floor = floor
            self.heads, self._pinned, self._pinned_bytes = _Heads(heads), OrderedDict(), 0
            self._names = []
            self._whole_models.clear()
            self.layer_count = self.channel_count = 0
            for name, head in heads.items():
                self._note_name(name)
                self._count(head, 1)
        self.catch_up()  # with whatever was committed meanwhile

    def follow(self, stop: threading.Event) -> None:
        """Keep up with other processes' commits until `stop`, through any outage."""
        while not stop.is_set():
            try:
                for announced in self._database.changes(stop):
                    self.catch_up(announced)
                    if self._away or time.monotonic() - self.confirmed_at > TUNING.downtime.away_seconds:
                        self.steady_since = time.monotonic()
                    self.confirmed_at = time.monotonic()
                    if self._away:
                        log.info("the store is back")
                        self._away = False
            except Unavailable as error:
                if not self._away:
                    log.warning("serving from the cache until the store is back: %s", error)
                    self._away = True
                stop.wait(_RECONNECT_SECONDS)

    def catch_up(self, announced: Revisions | None = None) -> None:
        if announced is not None and CATALOG not in announced:
            self.refresh(name for name, revision in announced.items() if revision > self.revision(name))
            return
        known = list(self.heads.values())
        with self._database.reading() as session:
            heads = self._newer(session, stored := layers.revisions(session))
            floor = floors.revision(session)
        self.publish(heads)
        if any(head.revision > stored.get(head.name, floor) for head in known):
            self.start_over()
        else:
            self._forget_folded(stored, floor)

    def forget_expired(self) -> None:
        """Drop the pinned versions that no pin can name any more."""
        with self._lock:
            pinned = list(self._pinned)
        held: dict[str, set[int]] = {}
        for name, version in pinned:
            head = self.heads[name]
            if name not in held:
                held[name] = {tag.version for tag in head.tags.values()}
            if head.layer is None or (version < head.oldest_version and version not in held[name]):
                with self._lock:
                    if layer := self._pinned.pop((name, version), None):
                        self._pinned_bytes -= _footprint(layer)

    def _forget_folded(self, stored: Revisions, floor: int) -> None:
        """Drop the names whose rows have been folded into floors. One that was made since is above that floor."""
        with self._lock:
            for name in self.heads.keys() - stored.keys():
                if self.heads[name].revision <= floor:
                    self._count(self.heads.pop(name), -1)
                    del self._names[bisect_left(self._names, name)]
            self._floor = max(self._floor, floor)

    def _newer(self, session: Session, stored: Revisions) -> list[Head]:
        behind = [name for name, revision in stored.items() if revision > self.revision(name)]
        return [layers.read_head(session, name, self.heads.get(name)) for name in behind]

    def _starting_with(self, prefix: str) -> range:
        """Return the places in `_names` of the names with this prefix."""
        return range(bisect_left(self._names, prefix), bisect_left(self._names, prefix + "\x80"))  # names are ASCII

    def _note_name(self, name: str) -> None:
        insort(self._names, name)
        if (plain := without_padding(name)) != name:
            self._padded[plain] = min(name, self._padded.get(plain, name))

    def _count(self, head: Head | None, sign: int) -> None:
        if head and head.layer:
            self.layer_count += sign
            self.channel_count += sign * head.layer.config.num_features
        if head and head.place:
            placed = self._whole_models.setdefault(head.place.model, set())
            (placed.add if sign > 0 else placed.discard)(head.name)
            if not placed:
                del self._whole_models[head.place.model]

    def revision(self, name: str) -> int:
        head = self.heads.get(name)
        return head.revision if head else self._floor

    def _keep(self, layer: Layer) -> Layer:
        if self._pinned.setdefault((layer.name, layer.version), layer) is layer:
            self._pinned_bytes += _footprint(layer)
        while self._pinned_bytes > _PINNED_BYTES and self._pinned:
            self._pinned_bytes -= _footprint(self._pinned.popitem(last=False)[1])
        return layer


def in_order(model: str, heads: Iterable[Head]) -> list[Head]:
    def position(head: Head) -> tuple[float, str]:
        return head.place.depth if head.place and within(model, head.place.model) else math.inf, head.name

    return sorted((head for head in heads if head.layer), key=position)


def _footprint(layer: Layer) -> int:
    baseline = layer.baseline.nbytes if layer.baseline else 0  # which it may well share with other versions
    return 3 * layer.state.table.nbytes + baseline + 4096
