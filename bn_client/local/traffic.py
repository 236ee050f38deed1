"""A local layer's traffic, from its calls to the service, in memory that does not grow with the rows."""

import logging
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from bn_client.fit.body import parts_of_rows, table_body
from bn_client.local.scaling import Scaling
from bn_client.watch.reporting import Reporter
from bn_core.arrays import FLOAT64, Array
from bn_core.errors import InvalidInput
from bn_core.profile.accumulator import MOST_KEYS, Accumulator, Keys, Splits
from bn_core.profile.categories import Carried, CategoryHistory, Tally, Watchlist
from bn_core.profile.groups import ANY, Room
from bn_core.profile.moments import MEAN, SQUARES

if TYPE_CHECKING:
    from bn_client.clients import Client

_INTERVAL = 1.0  # seconds. Traffic is dated on arrival, and the shortest step is 2 s
_ROOMS = Room(4096), Room(256)  # a report's quantiles have 256 points
_BYTES_DEFERRED = 1 << 17  # of small calls' rows. The call that fills them measures them all, in under a millisecond
_FARTHEST = 1e100  # a value is recorded within this, so that sums of squares stay finite


class TrafficReporter(Reporter):
    """Gathers rows, and reports their moments, quantiles and missing values. A report that fails is dropped."""

    _logger: ClassVar = logging.getLogger("bn_client.local")
    _label: ClassVar = "local"

    rows_dropped: int
    _table: Accumulator
    _samples: int
    _categories: Tally
    _keys: set[str]  # that the present report tells apart
    _deferred: bytearray  # rows in float64 that are yet to be measured,
    _deferred_keys: list[str | None]  # and their keys

    def __init__(
        self, client: "Client", scaling: Scaling, snapshot: str | None, source: str | None, watchlist: Watchlist
    ) -> None:
        """It takes over the client, and closes it in the end."""
        super().__init__(client, _INTERVAL)
        self._scaling, self._watchlist = scaling, watchlist
        self._width = scaling.config["num_features"]
        self._query = {"snapshot": snapshot, "version": scaling.version, "source": source}
        self._is_closed = False
        self._forget()

    def add(self, rows: Array, samples: int, keys: Keys | None = None, categories: Carried | None = None) -> None:
        """Count rows [n, C]. They are copied or measured before this returns."""
        if self._is_closed:
            self._drop(samples)
            self._note(InvalidInput("invalid_value", f"the local layer {self._scaling.name!r} is closed"))
        elif rows.nbytes < _BYTES_DEFERRED:
            self._defer(rows if rows.dtype is FLOAT64 else rows.astype(FLOAT64), samples, keys)
        else:
            with self._gathering:
                keys = keys and self._admitted(keys)
            parts = _measured(Accumulator(*_ROOMS), rows, keys)  # without the lock, so that other threads go on
            with self._gathering:
                self._table.absorb(parts)
                self._samples += samples
        if categories and not self._is_closed:
            with self._gathering:
                self._categories.add(categories)
        if self._thread is None and not self._is_closed:
            self._start()

    def flush(self) -> bool:
        """The thread's own report may be failing just now, and leave nothing for this one."""
        dropped = self.rows_dropped
        return super().flush() and self.rows_dropped == dropped

    def close(self, timeout: float = 5.0) -> None:
        self._is_closed = True
        super().close(timeout)

    def _defer(self, rows: Array, samples: int, keys: Keys | None) -> None:
        """Keep a few rows until there are more. Measuring one would take ten times as long as scaling it."""
        with self._gathering:
            self._deferred += rows.tobytes()
            self._samples += samples
            if keys:
                self._deferred_keys += [None if code == ANY else keys.labels[code] for code in keys.codes.tolist()]
            elif self._scaling.by is not None:
                self._deferred_keys += [None] * len(rows)
            if len(self._deferred) >= _BYTES_DEFERRED:
                self._catch_up()

    def _catch_up(self) -> None:
        if self._deferred:
            rows = np.frombuffer(self._deferred).reshape(-1, self._width)
            keys = self._admitted(Keys.of(self._deferred_keys)) if self._deferred_keys else None
            self._deferred, self._deferred_keys = bytearray(), []
            self._table.absorb(_measured(self._table, rows, keys))

    def _admitted(self, keys: Keys) -> Keys:
        """Beyond the most keys that a report tells apart, rows of unknown keys count only in the whole."""
        for label in keys.labels:
            if len(self._keys) < MOST_KEYS or label in self._scaling.keys:
                self._keys.add(label)
        return Keys.of([*(label if label in self._keys else None for label in keys.labels), None], keys.codes)

    def _send(self) -> None:
        with self._gathering:
            self._catch_up()
            table, samples, counted = self._table, self._samples, CategoryHistory()
            self._begin_report()
            if samples:
                counted = CategoryHistory({0: self._categories}, dict(self._watchlist))
                self._categories = self._categories.continued()
        if not samples:
            return
        try:
            splits = table.finished()
            parts = {"categories": counted.document(), **parts_of_rows(splits["whole"].of_rows(0))}
            body = table_body(self._scaling.config, splits, None, samples, **parts)
            self._client._report(self._scaling.name, body, self._query)
        except Exception:
            self._drop(samples)
            raise
        self.last_error = None

    def _drop(self, samples: int) -> None:
        with self._gathering:
            self.rows_dropped += samples

    def _run(self) -> None:
        super()._run()
        self._client.close()

    def _forget(self) -> None:
        self.rows_dropped, self._categories = 0, Tally()
        self._begin_report()

    def _begin_report(self) -> None:
        self._table = Accumulator(*_ROOMS)
        self._samples = 0
        self._keys = set()
        self._deferred = bytearray()
        self._deferred_keys = []


def _measured(table: Accumulator, rows: Array, keys: Keys | None) -> Splits:
    """An infinite value counts as a missing one, since no report can hold it."""
    parts = table.measure(rows, keys=keys)
    [moments] = parts["whole"].moments
    if (np.abs(moments[MEAN]) <= _FARTHEST).all() and (moments[SQUARES] <= _FARTHEST**2).all():
        return parts
    tame = np.where(np.isinf(rows), np.nan, rows.astype(FLOAT64).clip(-_FARTHEST, _FARTHEST))
    return table.measure(tame, keys=keys)
