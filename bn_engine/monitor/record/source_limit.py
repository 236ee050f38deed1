"""Bounds the sources that a process tells apart, so that a flood of new names never displaces those that have feeds."""

import time

from bn_engine.catalog.cache import Cache
from bn_engine.store import alarms
from bn_engine.store.database import Database

_CROWDED = 500  # senders of one layer. From here on the names of its feeds are worth reading
_MOST_STRANGERS = 2000  # twice the feeds that sources can have, to leave room for a second tag
_KNOWN_SECONDS = 10  # for which those names are kept


class SourceLimit:
    def __init__(self, database: Database, cache: Cache) -> None:
        self._database = database
        self._cache = cache
        self._crowded: dict[str, float] = {}  # by alarm, when it last was
        self._known: dict[str, frozenset[str]] = {}
        self._read_at = -float("inf")

    def admits(self, layer: str, source: str | None, senders: int) -> bool:
        """Say whether a layer that has so many senders in memory takes one more, from this source."""
        if senders < _CROWDED or layer not in self._cache.heads:
            return True
        alarm = self._cache.heads[layer].watched_as
        self._crowded[alarm] = time.monotonic()
        return senders < _MOST_STRANGERS or source in self._known.get(alarm, ())

    def refresh(self) -> None:
        """Read the sources that the crowded alarms have feeds for. Requests must not wait for the store."""
        now = time.monotonic()
        if self._crowded.keys() <= self._known.keys() and now - self._read_at < _KNOWN_SECONDS:
            return
        self._crowded = {name: at for name, at in list(self._crowded.items()) if now - at < 10 * _KNOWN_SECONDS}
        known = {}
        for name in list(self._crowded):
            with self._database.reading() as session:
                feeds = alarms.feed_states(session, name)
            known[name] = frozenset(label for kind, label, _ in feeds if kind == "source")
        self._known, self._read_at = known, now
