"""One scrape: the workers' counts and the layers' state, within the label budgets."""

import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from bn_core.names import covers
from bn_engine import Layer
from bn_engine.core import Core
from bn_engine.monitor.blindness import TASKS
from bn_engine.monitor.drift.comparison import REASONS
from bn_engine.monitor.drift.ranking import Ranked, Ranking
from bn_engine.operations import model_drift, models
from bn_engine.operations.incidents import OpenIncidents
from service.metrics.counters import BOUNDS, SUM, Tally
from service.settings import Settings

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
OTHER_LAYERS = "_other"  # no layer can have this name

_WIDEST_BY_CHANNEL = 256

Sample = tuple[Sequence[object], float]


@dataclass
class Scrape:
    engine: Core
    settings: Settings
    prefix: str  # of the caller's key, who then sees nothing that other layers add to
    tallies: list[Tally]
    ranking: Ranking | None
    open_incidents: OpenIncidents
    inflight_bytes: int

    def __post_init__(self) -> None:
        heads = [head for head in list(self.engine.cache.heads.values()) if covers(self.prefix, head.name)]
        # The oldest layers keep their series, so that a new layer never displaces one.
        self._layers = sorted((head.layer for head in heads if head.layer), key=lambda layer: layer.created_at)
        self._shown = self._layers[: self.settings.metrics_max_layers]
        self._whole = {head.place.model for head in heads if head.place and covers(self.prefix, head.place.model)}
        self._labels = {(layer.name, layer.first_version): OTHER_LAYERS for layer in self._layers}
        self._labels |= {(layer.name, layer.first_version): layer.name for layer in self._shown}
        if not self.prefix:
            self._labels["", 0] = ""

    def collect(self) -> Iterator[Metric]:
        yield from self._traffic()
        yield from self._incidents()
        drift_channels = yield from self._drift()
        yield from self._statistics(self.settings.metrics_max_channel_series - drift_channels)
        yield from self._health()
        if not self.prefix:
            yield from self._whole_server()

    def _traffic(self) -> Iterator[Metric]:
        requests, samples = self._by_layer("requests"), self._by_layer("samples")
        yield _counter("bn_requests", "Answered requests.", ["layer", "operation", "status"], requests.items())
        yield _counter("bn_samples", "Rows learnt from or served.", ["layer", "mode"], samples.items())

    def _incidents(self) -> Iterator[Metric]:
        """No budget holds for a name with an open incident, since that is what pages."""
        quiet = dict.fromkeys((self._model_of(layer) or layer.name for layer in self._shown), 0)
        counts = quiet | {
            name: count for name, count in self.open_incidents.counts.items() if covers(self.prefix, name)
        }
        meaning = "The open incidents of a layer or a whole model, in all of its feeds."
        yield _gauge("bn_incidents_open", meaning, ["name"], [([name], count) for name, count in counts.items()])
        oldest = [(labels, 1) for labels in self.open_incidents.oldest if covers(self.prefix, labels[0])]
        yield _gauge("bn_incident_open", "1 for each of the 200 oldest open incidents.", ["name", "id", "what"], oldest)

    def _drift(self) -> Generator[Metric, None, int]:
        """Returns how many series with a channel or source label it made."""
        entries = self.ranking.layers if self.ranking else []
        ranking = [entry for entry in entries if (entry.layer.name, entry.layer.first_version) in self._labels]
        yield _gauge(
            "bn_drift_age_seconds",
            "The age of the oldest verdict. Absent, like the verdicts, if there are none from the last 5 minutes.",
            [],
            [([], self.ranking.age)] if self.ranking else [],
        )
        names = {layer.name for layer in self._shown}
        shown = [entry for entry in ranking if entry.layer.name in names]
        in_models = {layer.name for layer in self._shown if self._model_of(layer)}
        drifted = {entry.layer.name: entry for entry in shown if entry.drifted}
        # Within the budget, every drifted layer gets its worst channel before any gets its second.
        places = [(rank, e.layer, *item) for e in drifted.values() for rank, item in enumerate(e.culprits.items())]
        of_models = yield from self._models(ranking, self.settings.metrics_max_channel_series // 2)
        budget = self.settings.metrics_max_channel_series - of_models
        culprits = sorted(places, key=lambda place: place[0])[:budget]
        every_source = [([e.layer.name, source], x.drifted) for e in shown for source, x in e.sources.items()]
        every_source.sort(key=lambda sample: (sample[0][0] in in_models, not sample[1]))
        sources = every_source[: budget - len(culprits)]
        yield _gauge(
            "bn_drift_score",
            "The worst channel's drift over 5 minutes, in σ. Absent without traffic.",
            ["layer"],
            [([entry.layer.name], entry.score) for entry in shown],
        )
        yield _gauge(
            "bn_drifted",
            "1 if the drift exceeds the layer's threshold by more than chance explains.",
            ["layer"],
            [([layer.name], layer.name in drifted) for layer in self._shown if self.ranking],
        )
        yield _gauge(
            "bn_drifted_channel_score",
            "The scores of a drifted layer's worst channels.",
            ["layer", "channel"],
            [([layer.name, _channel_label(layer, channel)], score) for _, layer, channel, score in culprits],
        )
        yield _gauge(
            "bn_drifted_channels",
            "How many of a layer's channels have drifted for this reason. Absent without traffic.",
            ["layer", "reason"],
            [([entry.layer.name, reason], entry.reasons.get(reason, 0)) for entry in shown for reason in REASONS],
        )
        yield _gauge("bn_source_drifted", "1 if this source's traffic has drifted.", ["layer", "source"], sources)
        # Beyond the budget, a whole model's layers would raise a second alert beside the model's.
        total = sum(
            entry.drifted and (entry.layer.name in names or not self._model_of(entry.layer)) for entry in ranking
        )
        totals: list[Sample] = [([], total)] if self.ranking else []
        yield _gauge("bn_drifted_layers", "Drifted layers, with or without series of their own.", [], totals)
        return len(culprits) + len(sources) + of_models

    def _models(self, ranking: list[Ranked], source_budget: int) -> Generator[Metric, None, int]:
        listed = [models.ModelSummary(name, 0, whole=True) for name in self._whole]
        whole = model_drift.of_ranking(self.engine, ranking, listed)[: self.settings.metrics_max_layers]
        yield _gauge(
            "bn_model_drifted",
            "1 if a whole model's traffic has drifted in this way. Absent without traffic.",
            ["model", "kind"],
            [
                ([report.name, label], report.verdict.drifted and report.verdict.kind in kinds)
                for report in whole
                for label, kinds in (("input", ["input"]), ("content", ["content"]), ("other", ["statistics", None]))
            ],
        )
        every_source = [([x.name, source], verdict.drifted) for x in whole for source, verdict in x.sources.items()]
        sources = sorted(every_source, key=lambda sample: not sample[1])[:source_budget]
        yield _gauge("bn_model_source_drifted", "1 if this source's traffic has drifted.", ["model", "source"], sources)
        yield _gauge(
            "bn_layer_model_info",
            "The whole model that a layer belongs to, whose alert stands for the layer's.",
            ["layer", "model"],
            [([layer.name, model], 1) for layer in self._shown if (model := self._model_of(layer))],
        )
        return len(sources)

    def _model_of(self, layer: Layer) -> str | None:
        return next((name for name in models.enclosing(layer.name) if name in self._whole), None)

    def _statistics(self, channel_budget: int) -> Iterator[Metric]:
        detailed, summarized = [], []
        for layer in self._shown:
            channels = layer.config.num_features
            if channels <= _WIDEST_BY_CHANNEL and 2 * channels <= channel_budget:
                channel_budget -= 2 * channels
                detailed.append(layer)
            else:
                summarized.append(layer)
        for field in ("running_mean", "running_var"):
            yield _gauge(
                f"bn_{field}",
                f"Each channel's {field}.",
                ["layer", "channel"],
                [
                    ([layer.name, _channel_label(layer, channel)], value)
                    for layer in detailed
                    for channel, value in enumerate(getattr(layer.state, field).tolist())
                ],
            )
            yield _gauge(
                f"bn_{field}_across_channels",
                f"The least, mean and greatest {field} of a layer without series by channel.",
                ["layer", "statistic"],
                [
                    ([layer.name, statistic], getattr(getattr(layer.state, field), statistic)())
                    for layer in summarized
                    for statistic in ("min", "mean", "max")
                ],
            )
        yield _gauge(
            "bn_layer_version", "The current version.", ["layer"], [([x.name], x.version) for x in self._shown]
        )
        yield _gauge(
            "bn_batch_shift",
            "The last training batch's drift score against the statistics that it met.",
            ["layer"],
            [([layer.name], layer.batch_shift) for layer in self._shown if layer.batch_shift is not None],
        )
        channels = sum(x.config.num_features for x in self._layers) - sum(x.config.num_features for x in detailed)
        yield _gauge(
            "bn_metrics_omitted",
            "Layers and channels that have no series of their own, because of the budgets.",
            ["kind"],
            [(["layers"], len(self._layers) - len(self._shown)), (["channels"], channels)],
        )

    def _health(self) -> Iterator[Metric]:
        cache = self.engine.cache
        yield _gauge("bn_device_info", "The device in use.", ["device"], [([self.engine.device], 1)])
        yield _gauge(
            "bn_monitor_blind",
            "1 while traffic cannot be stored, or cannot be judged.",
            ["task"],
            [([task], bool(self.engine.blindness.why(task))) for task in TASKS],
        )
        for name, meaning, value in (
            ("bn_layers", "The layers in the store.", len(self._layers)),
            ("bn_store_up", "1 while the store answers.", cache.in_touch),
            (
                "bn_cache_age_seconds",
                "Since the store last confirmed the cache.",
                time.monotonic() - cache.confirmed_at,
            ),
        ):
            yield _gauge(name, meaning, [], [([], value)])

    def _whole_server(self) -> Iterator[Metric]:
        yield _counter(
            "bn_batches", "Batches, by the device that took them.", ["device"], self._summed("batches").items()
        )
        yield _counter("bn_rejected", "Refused requests, by error code.", ["code"], self._summed("rejected").items())
        yield _histogram(
            "bn_request_duration_seconds",
            "From a request's headers until its answer is ready.",
            ["operation"],
            self._summed("durations"),
        )
        yield _histogram("bn_commit_duration_seconds", "One transaction, with its sync.", [], self._summed("commits"))
        yield _gauge("bn_inflight_bytes", "The answering worker's budget in use.", [], [([], self.inflight_bytes)])
        if self.settings.workers == 1:  # with more, each scrape would describe another process
            yield from ProcessCollector(registry=None).collect()

    def _summed(self, family: str) -> Counter[tuple[Any, ...]]:
        totals: Counter[tuple[Any, ...]] = Counter()
        for tally in self.tallies:
            for *labels, value in tally[family]:
                totals[*labels] += value
        return totals

    def _by_layer(self, family: str) -> Counter[tuple[Any, ...]]:
        totals: Counter[tuple[Any, ...]] = Counter()
        for tally in self.tallies:
            for name, first_version, *labels, value in tally[family]:
                if (label := self._labels.get((name, first_version))) is not None:
                    totals[label, *labels] += value
        return totals


def _channel_label(layer: Layer, channel: int) -> str:
    return layer.config.feature_name(channel) or str(channel)


def _gauge(name: str, meaning: str, labels: list[str], samples: Iterable[Sample]) -> Metric:
    return _filled(GaugeMetricFamily(name, meaning, labels=labels), samples)


def _counter(name: str, meaning: str, labels: list[str], samples: Iterable[Sample]) -> Metric:
    return _filled(CounterMetricFamily(name, meaning, labels=labels), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: Iterable[Sample]) -> Metric:
    for labels, value in samples:
        family.add_metric([str(label) for label in labels], float(value))
    return family


def _histogram(name: str, meaning: str, labels: list[str], slots: Counter[tuple[Any, ...]]) -> Metric:
    family = HistogramMetricFamily(name, meaning, labels=labels)
    for values in dict.fromkeys(key[:-1] for key in slots):
        counts = accumulate(slots[*values, index] for index in range(SUM))
        family.add_metric(values, list(zip([*map(str, BOUNDS), "+Inf"], counts, strict=True)), slots[*values, SUM])
    return family
