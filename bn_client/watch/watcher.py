"""What the watchers of torch and ONNX models share: sources, the versions that serve, and the reports."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from bn_client.watch.reporting import Reporter
from bn_client.watch.tally import Tally
from bn_core.errors import NotFound
from bn_core.names import check_source
from bn_core.profile.shard import Alteration, Shard

if TYPE_CHECKING:
    from bn_client.clients import Client

WITHOUT_BATCHNORM = (
    "to watch a model without BatchNorm, record its embeddings with a local layer: "
    "client.create(NAME, WIDTH) once, and then client.local(NAME).record(embeddings)"
)

_START_SECONDS = 2.0  # that a new watcher waits to learn the versions


class Altered(NamedTuple):
    """The first layer that served with other statistics than its version's."""

    layer: str
    how: Alteration


@dataclass
class _Report:
    """One call's worth of traffic: one source, and one version of each layer."""

    source: str | None
    shards: dict[str, list[Shard]] = field(default_factory=dict)
    versions: dict[str, int | None] = field(default_factory=dict)  # that served, where the model knows them
    unmeasured: int = 0
    blank: int = 0
    altered: Altered | None = None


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
        ModelWatcher._forget(self)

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

    def _forget(self) -> None:
        self._tallies = defaultdict[tuple[str | None, str, int | None], Tally](Tally)  # by source, layer and version
        self._unmeasured: Counter[str | None] = Counter()  # the rows that the sample left out
        self._blank: Counter[str | None] = Counter()  # the measured rows that showed nothing
        self._altered: dict[str | None, Altered] = {}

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
        reports = self._take()
        try:
            if reports:
                self._resolve()
            while reports:
                self._deliver(reports[0])
                del reports[0]
        finally:
            self.reports_dropped += len(reports)
            with self._gathering:  # a renewal is told only once, so it must not be dropped
                for report in reports:
                    if report.altered and report.altered.how == "renewed":
                        self._altered.setdefault(report.source, report.altered)

    def _take(self) -> list[_Report]:
        """Remove what has been gathered, and return it as reports."""
        with self._gathering:
            tallies, unmeasured, blank, altered = self._tallies, +self._unmeasured, self._blank, self._altered
            ModelWatcher._forget(self)
            busy = {*unmeasured, *(source for source, _, _ in tallies)}
            self._altered = {source: own for source, own in altered.items() if source not in busy}
        reports = {source: [_Report(source, unmeasured=rows)] for source, rows in unmeasured.items()}
        for (source, layer, version), tally in tallies.items():
            if tally.rows_not_finite and not self.rows_skipped[layer]:
                self._logger.warning("watch: the input of %s is not finite; such batches count as missing", layer)
            self.rows_skipped[layer] += tally.rows_not_finite
            own = reports.setdefault(source, [])
            if not (report := next((each for each in own if layer not in each.shards), None)):
                own.append(report := _Report(source))
            report.shards[layer], report.versions[layer] = [tally.shard()], version
        for source, (first, *_) in reports.items():
            first.blank, first.altered = blank[source], altered.get(source)
        return [report for own in reports.values() for report in own]

    def _deliver(self, report: _Report) -> None:
        shards, altered = report.shards, dict([report.altered] if report.altered else [])
        shards = {layer: [] for layer in [*altered, *([] if shards else list(self.rows_skipped)[:1])]} | shards
        versions = {layer: self._at_start.get(layer) if x is None else x for layer, x in report.versions.items()}
        self._client.model_moments(
            shards,
            mode="infer",
            snapshot=self._snapshot,
            source=report.source,
            versions={layer: version for layer, version in versions.items() if version is not None},
            unmeasured=report.unmeasured,
            blank=report.blank,
            altered=altered,
        )
        self.reports_sent += 1
        self.last_error = None
