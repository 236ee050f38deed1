"""`LocalLayer`, which `client.local` returns."""

import copy
import warnings
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from bn_client.local.rows import Reader
from bn_client.local.scaling import Scaling
from bn_client.local.traffic import TrafficReporter
from bn_core.arrays import Array
from bn_core.errors import InvalidInput
from bn_core.names import check_source
from bn_core.profile.categories import NO_CATEGORIES, Watchlist

if TYPE_CHECKING:
    from bn_client.clients import Client


class LocalLayer:
    """One version of a layer, which scales in this process and never waits for the service. `client.local` makes it.

    Its traffic is reported in the background. Threads may share it, and it goes on working after a fork. A pickle
    holds its statistics but no API key, which is taken from BN_API_KEY where it is unpickled.
    Attributes:
        name, version: The layer's name, and the version that was fetched.
    >>> with client.local("sensors") as layer:
    ...     layer.version, layer.rows_dropped, layer.last_error
    (1, 0, None)
    """

    def __init__(
        self,
        client: "Client",
        scaling: Scaling,
        snapshot: str | None,
        source: str | None,
        watchlist: Watchlist = NO_CATEGORIES,
    ) -> None:
        check_source(source)
        self.name = scaling.name
        self.version = scaling.version
        self._client = client
        self._scaling = scaling
        self._snapshot = snapshot
        self._source = source
        self._watchlist = dict(watchlist)
        self._unfitted = scaling.unfitted  # until `infer` has warned of them
        strict = Reader(scaling, list(watchlist))
        self._readers = {None: strict, "error": strict, "ignore": Reader(scaling, list(watchlist), ignore_extra=True)}
        self._lenient_reader = Reader(scaling, list(watchlist), lenient=True)
        takes_matrices = scaling.by is None and scaling.config["axis"] in (1, -1)
        self._plain_row = (scaling.config["num_features"],) if takes_matrices else None
        self._traffic = TrafficReporter(client, scaling, snapshot, source, watchlist)
        weakref.finalize(self, self._traffic.close, 0).atexit = False  # its thread must not outlive it

    @property
    def rows_dropped(self) -> int:
        """The rows, in this process, whose report the service has not confirmed."""
        return self._traffic.rows_dropped

    @property
    def last_error(self) -> Exception | None:
        """Why the latest report failed, or None if it arrived."""
        return self._traffic.last_error

    def infer(self, rows: Any, *, record: bool = True, extra: Literal["error", "ignore"] | None = None) -> Any:
        """Normalize rows as the server's `infer` would. The output is of the input's kind.

        Args:
            rows: One record, a list of records, an array, a tensor or a frame.
            record: Whether the rows count as traffic.
            extra: "ignore" leaves out a table's columns that the layer lacks. By default they are an error.
        >>> client.local("sensors").infer({"heat": 4.0, "load": 10.0}, record=False)
        {'heat': 2.0, 'load': -1.0}
        """
        if extra not in self._readers:
            raise InvalidInput("invalid_value", f'extra is "error" or "ignore", got {extra!r:.60}')
        if type(rows) is np.ndarray and rows.shape[1:] == self._plain_row and rows.dtype.char in "df":
            return self._infer_matrix(rows, record)
        if self._unfitted:
            self._warn_of_unfitted()
        values, samples, dtype, keys, answer, categories = self._readers[extra].read(rows)
        places = keys and np.array([*map(self._scaling.place_of, keys.labels)], np.intp)[keys.codes]
        output = answer(self._scaling.apply(values, dtype, places))
        if record:
            self._traffic.add(values, samples, keys, categories)
        return output

    def record(self, rows: object) -> None:
        """Count rows as traffic, without scaling them. A value that is not a finite number counts as missing.

        Args:
            rows: As for `infer`, but other columns are left out. A one-channel layer also takes a vector or a number.
        >>> with client.local("sensors") as layer:
        ...     layer.record(frame)
        >>> client.drift("sensors").samples
        100
        """
        values, samples, _, keys, _, categories = self._lenient_reader.read(rows)
        self._traffic.add(values, samples, keys, categories)

    def flush(self) -> bool:
        """Report now, and wait a few seconds at most for the answer. Return False if the report was dropped.

        >>> with client.local("sensors") as layer:
        ...     layer.record(rows)
        ...     layer.flush()
        True
        """
        return self._traffic.flush()

    def close(self, timeout: float = 5.0) -> None:
        """Stop reporting, as a `with` block does at its end. `infer` goes on answering.

        Args:
            timeout: The most seconds to wait for the last report.
        >>> client.local("sensors").close(timeout=1)
        """
        self._traffic.close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LocalLayer({self.name!r}, version={self.version})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._client, self._scaling, self._snapshot, self._source, self._watchlist)

    def __copy__(self) -> Self:
        return type(self)(copy.deepcopy(self._client), self._scaling, self._snapshot, self._source, self._watchlist)

    def __deepcopy__(self, _: dict[int, Any]) -> Self:
        return copy.copy(self)

    def _infer_matrix(self, rows: Array, record: bool) -> Array:
        """Scale floats [n, C], which need no reading."""
        if self._unfitted:
            self._warn_of_unfitted()
        output = self._scaling.apply(rows, rows.dtype)
        if record:
            self._traffic.add(rows, len(rows))
        return output

    def _channels_of(self, columns: Sequence[str] | None, width: int) -> list[int] | None:
        """Return the channel of each of a matrix's columns, or None if they are in the layer's order."""
        reader = self._readers[None]
        channels = reader.channels_of(columns, width)
        return None if list(channels.values()) == list(range(reader.width)) else list(channels.values())

    def _warn_of_unfitted(self) -> None:
        channels, self._unfitted = self._unfitted, 0
        message = f"layer {self.name!r} has seen no data for {channels} of its channels, so those are not scaled"
        warnings.warn(message, stacklevel=3)
