"""Serving an ONNX model, and reporting a sample of its traffic."""

import logging
import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto

from bn_client.clients import Client
from bn_client.onnx.meter import Feed, Meter, runtime
from bn_client.onnx.points import Model
from bn_client.watch.reporting import check_interval
from bn_client.watch.sampling import MOST_SOURCES, Sampler, check_sample
from bn_client.watch.watcher import ModelWatcher
from bn_core.names import check_source, layer_name

_TIME_SHARE = 0.04  # of the time spent serving that measuring may take. Copies and reports add a few percent
_FIRST_COST = 3.0  # of measuring a batch, in times its serving, until that has been timed
_MOST_BYTES = 128 << 20  # of the feeds that wait to be measured, and again of the spare ones
_ROWS_FOR_A_VERDICT = 512  # which is what the slightest bugs need
_SPARE_SECONDS = 60.0  # older traffic would be dated too wrongly


class _Batch(NamedTuple):
    source: str | None
    feed: Feed
    rows: int
    size: int  # in bytes
    seconds: float  # that serving it took
    served_at: float


class _Queue:
    """Batches within a bound on their bytes. The oldest make way."""

    def __init__(self) -> None:
        self._batches: deque[_Batch] = deque()
        self._size = 0

    def add(self, batch: _Batch) -> list[_Batch]:
        """Add a batch, and return those that had to go."""
        self._batches.append(batch)
        self._size += batch.size
        dropped = []
        while self._size > _MOST_BYTES and len(self._batches) > 1:
            dropped.append(self._batches.popleft())
            self._size -= dropped[-1].size
        return dropped

    def take(self, served_before: float = np.inf) -> list[_Batch]:
        taken = []
        while self._batches and self._batches[0].served_at < served_before:
            taken.append(self._batches.popleft())
            self._size -= taken[-1].size
        return taken


class WatchedSession(ModelWatcher):
    """An `onnxruntime.InferenceSession` that reports its traffic. `watch` makes it.

    An error in watching is counted and logged, and never raised.
    Attributes:
        reports_sent, reports_dropped, rows_skipped, last_error: As for `bn_client.torch.Watcher`.
    >>> with watch("model.onnx", client, "graph") as session:
    ...     [each.name for each in session.get_inputs()]
    ['x']
    """

    _logger = logging.getLogger("bn_client.onnx")

    def __init__(
        self,
        session: Any,
        meter: Meter,
        client: Client,
        *,
        prefix: str,
        snapshot: str | None,
        interval: float,
        source: str | None,
        sample: float | None,
    ) -> None:
        self._session, self._meter, self._sampler = session, meter, Sampler(sample, _TIME_SHARE, _FIRST_COST)
        self._names = {point.path: layer_name(prefix, point.path) for point in meter.points}
        layers = list(self._names.values())
        super().__init__(client, layers, prefix=prefix, snapshot=snapshot, interval=interval, source=source)
        self._forget()
        self._begin()

    def run(self, output_names: Sequence[str] | None, input_feed: Feed, run_options: Any = None) -> Any:
        """Run the model as it is, and keep a copy of the feed if it belongs to the sample.

        Args:
            output_names, input_feed, run_options: As for `InferenceSession.run`.
        >>> with watch("model.onnx", client, "graph") as session:
        ...     [output] = session.run(None, feed)
        """
        start = time.perf_counter()
        outputs = self._session.run(output_names, input_feed, run_options)
        if not self._closing.is_set():
            try:
                self._offer(input_feed, time.perf_counter() - start)
                self._start()
            except Exception as error:
                self._note(error)
        return outputs

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name.startswith("run_"):
            warnings.warn(f"{name} is not watched; only run is", stacklevel=2)
        return getattr(self._session, name)

    def flush(self) -> bool:
        """Measure the batches that wait or were kept for a short job, and report. Return False if that was dropped.

        >>> with watch("model.onnx", client, "graph") as session:
        ...     outputs = session.run(None, feed)
        ...     session.flush()
        True
        """
        self._take_in_spare()
        return super().flush()

    def close(self, timeout: float = 5.0) -> None:
        """Measure as `flush` does and stop reporting, as a `with` block does at its end. `run` goes on working.

        Args:
            timeout: The most seconds to wait for the last report.
        >>> watch("model.onnx", client, "graph").close(timeout=1)
        """
        if timeout > 0 and not self._closing.is_set():
            self._take_in_spare()
            self._measure_waiting()
        with self._gathering:
            self._spare.take()
        super().close(timeout)

    def _tick(self) -> None:
        with self._gathering:
            self._spare.take(time.monotonic() - _SPARE_SECONDS)
        super()._tick()

    def _offer(self, feed: Feed, seconds: float) -> None:
        source, rows = self._source.get(), self._meter.rows_of(feed)
        with self._gathering:
            if len(self._rows) >= MOST_SOURCES:
                self._rows.clear()
            is_due = self._sampler.takes(source)
            is_spare = self._sampler.share is None and self._rows[source] < _ROWS_FOR_A_VERDICT
            self._rows[source] += rows
            if not is_due:
                self._unmeasured[source] += rows
        if is_due or is_spare:
            copies = {name: _copied(value) for name, value in feed.items()}
            size = sum(getattr(value, "nbytes", 0) for value in copies.values())
            batch = _Batch(source, copies, rows, size, seconds, time.monotonic())
            with self._gathering:
                if not is_due:
                    self._spare.add(batch)
                    return
                overflow = self._waiting.add(batch)
            if self._sampler.share:  # a share that was asked for is kept, whatever it costs
                self._measure(overflow)
            else:
                self._leave_unmeasured(overflow)

    def _leave_unmeasured(self, batches: list[_Batch]) -> None:
        with self._gathering:
            for batch in batches:
                self._unmeasured[batch.source] += batch.rows

    def _take_in_spare(self) -> None:
        with self._gathering:
            spare = self._spare.take()
            for batch in spare:
                self._unmeasured[batch.source] = max(self._unmeasured[batch.source] - batch.rows, 0)
        self._measure(spare)

    def _measure_waiting(self) -> None:
        with self._measuring:  # so that a report waits for the batches that another thread has taken
            with self._gathering:
                waiting = self._waiting.take()
            self._measure(waiting)

    def _measure(self, batches: list[_Batch]) -> None:
        for batch in batches:
            start = time.perf_counter()
            try:
                measured = self._meter.measure(batch.feed)
            except Exception as error:
                self._note(error)
                continue
            cost = (time.perf_counter() - start) / max(batch.seconds, 1e-9)
            with self._gathering:
                self._sampler.note_cost(cost)
                for path, moments in measured:
                    self._tallies[batch.source, self._names[path], None].add(moments)

    def _send(self) -> None:
        self._measure_waiting()
        super()._send()

    def _forget(self) -> None:
        super()._forget()
        self._rows: Counter[str | None] = Counter()  # that each source has sent
        self._waiting = _Queue()
        self._spare = _Queue()  # a new source's batches that were passed over; a short job has them measured at its end
        self._measuring = threading.Lock()


def watch(
    model: Model,
    client: Client,
    prefix: str,
    *,
    snapshot: str | None = None,
    interval: float = 1.0,
    source: str | None = None,
    sample: float | None = None,
    **session: Any,
) -> WatchedSession:
    """Open an ONNX Runtime session that reports a sample of its traffic, in the background.

    Args:
        model: A published graph, as a path, bytes or a `ModelProto`.
        client, prefix: The service, and the model's name there.
        snapshot: The tag that the graph serves.
        interval: The seconds between two reports.
        source: The sender, such as a camera, that the traffic counts under.
        sample: The share of the batches to measure. By default, as many as take 4% of the time of serving.
        **session: Options for ONNX Runtime, such as `providers`.
    >>> with watch("model.onnx", client, "graph", source="cam7", sample=1) as session:
    ...     outputs = session.run(None, feed)
    >>> client.model_drift("graph").samples
    64
    """
    check_interval(interval)
    check_source(source)
    check_sample(sample)
    options = session.pop("sess_options", None)
    meter = Meter(model, options, **session)  # first, so that files which the options name describe the served graph
    served = model.SerializeToString() if isinstance(model, ModelProto) else model
    plain = runtime().InferenceSession(served, options, **session)
    return WatchedSession(
        plain, meter, client, prefix=prefix, snapshot=snapshot, interval=interval, source=source, sample=sample
    )


def _copied(value: Any) -> Any:
    """The caller may fill the same array again. Lists stay lists, which the runtime converts to the input's type."""
    if isinstance(value, list):
        return [_copied(item) for item in value]
    array = value.numpy() if hasattr(value, "numpy") else value
    return array.copy() if isinstance(array, np.ndarray) else array
