"""What the watchers of torch and ONNX models share: sources, the versions that serve, and the reports."""

import threading
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from bn_client.watch.reporting import Reporter
from bn_core.errors import NotFound
from bn_core.names import check_source
from bn_core.profile.shard import Shard

if TYPE_CHECKING:
    from bn_client.clients import Client

WITHOUT_BATCHNORM = (
    "to watch a model without BatchNorm, record its embeddings with a local layer: "
    "client.local(NAME).record(embeddings)"
)

_START_SECONDS = 2.0  # that a new watcher waits to learn the versions


class Seen(NamedTuple):
    """What one layer has had from one source since the last report."""

    source: str | None
    layer: str
    version: int | None  # that served, where the model knows it
    shard: Shard  # batches that were not finite are its missing values
    rows_not_finite: int


class ModelWatcher(Reporter):
    """Reports the moments of a model's layers, for each source apart."""

    _label = "watch"

    def __init__(
        self,
        client: "Client",
        layers: list[str],
        *,
        prefix: str | None,
        snapshot: str | None,
        interval: float,
        source: str | None,
    ) -> None:
        super().__init__(client, interval)
        self.reports_sent = 0
        self.reports_dropped = 0
        self.rows_skipped = dict.fromkeys(layers, 0)  # by layer, for holding NaN or infinity
        self._prefix = prefix
        self._snapshot = snapshot
        self._source = ContextVar("source", default=source)
        self._at_start: dict[str, int] = {}  # the published versions, for layers that do not know their own
        self._started = threading.Event()

    @contextmanager
    def source(self, name: str) -> Iterator[None]:
        """Count what this thread or task runs within the block as the traffic of one sender.

        Args:
            name: The sender's name.
        >>> with watch(model, client, "cnn") as watcher, watcher.source("cam8"):
        ...     output = model(images)
        >>> [each.source for each in client.model_drift("cnn").sources]
        ['cam8']
        """
        check_source(name)
        token = self._source.set(name)
        try:
            yield
        finally:
            self._source.reset(token)

    @abstractmethod
    def _take(self) -> tuple[list[Seen], Mapping[str | None, int]]:
        """Remove and return what has been gathered, and for each source the rows that were left unmeasured."""

    def _begin(self) -> None:
        self._start()
        self._started.wait(_START_SECONDS)

    def _run(self) -> None:
        with suppress(Exception):  # the first report tries again, and says why it cannot
            self._leave_inherited_connections()
            self._resolve()
        self._started.set()
        super()._run()

    def _resolve(self) -> None:
        if self._prefix and not self._at_start:
            with suppress(NotFound):
                model = self._client.get_model(self._prefix, snapshot=self._snapshot, partial=True)
                self._at_start = {layer.name: layer.version for layer in model.layers}

    def _send(self) -> None:
        seen, unmeasured = self._take()
        for each in seen:
            if each.rows_not_finite and not self.rows_skipped[each.layer]:
                self._logger.warning("watch: the input of %s is not finite; such batches count as missing", each.layer)
            self.rows_skipped[each.layer] += each.rows_not_finite
        unsent = len({each.source for each in seen})
        try:
            if seen:
                self._resolve()
            reports = _in_reports(seen)
            unsent = len(reports)
            for report in reports:
                self._report(report, unmeasured.get(report[0].source, 0))
                unsent -= 1
        finally:
            self.reports_dropped += unsent

    def _report(self, report: list[Seen], unmeasured: int) -> None:
        versions = {x.layer: self._at_start.get(x.layer) if x.version is None else x.version for x in report}
        self._client.model_moments(
            {each.layer: [each.shard] for each in report},
            mode="infer",
            snapshot=self._snapshot,
            source=report[0].source,
            versions={layer: version for layer, version in versions.items() if version is not None},
            unmeasured=unmeasured,
        )
        self.reports_sent += 1
        self.last_error = None


def _in_reports(seen: list[Seen]) -> list[list[Seen]]:
    """Split the traffic into calls, each of which takes one source, and one version of each layer."""
    reports: defaultdict[tuple[str | None, int], list[Seen]] = defaultdict(list)
    versions_so_far: Counter[tuple[str | None, str]] = Counter()
    for each in seen:
        reports[each.source, versions_so_far[each.source, each.layer]].append(each)
        versions_so_far[each.source, each.layer] += 1
    return list(reports.values())
