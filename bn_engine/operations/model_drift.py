"""A model's drift: its layers' reports, read together."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from bn_core.errors import NotFound
from bn_core.profile.shard import Shard
from bn_engine.core import Core
from bn_engine.errors import naming
from bn_engine.layers.layer import Pin
from bn_engine.monitor.drift.model_verdict import LayerShift, ModelVerdict, judge
from bn_engine.monitor.drift.ranking import Ranked
from bn_engine.operations import inference, models
from bn_engine.store.layers import Head


class ModelDrift(NamedTuple):
    name: str
    whole: bool
    verdict: ModelVerdict
    layers: list[Ranked]  # in the model's order
    sources: dict[str, ModelVerdict]

    @classmethod
    def of(cls, name: str, whole: bool, layers: list[Ranked]) -> "ModelDrift":
        by_source: defaultdict[str, list[LayerShift]] = defaultdict(list)
        for entry in layers:
            for source, reading in entry.sources.items():
                by_source[source].append(reading)
        sources = {source: judge(by_source[source], whole) for source in sorted(by_source)}
        return cls(name, whole, judge([entry.reading for entry in layers], whole), layers, sources)


def drift(
    core: Core, model: str, window: float, snapshot: str | None, source: str | None, until: float | None = None
) -> ModelDrift:
    members = _members(core, model, snapshot)
    core.reports.flush(layers := [head.layer for head in members if head.layer])
    ranked = [*map(Ranked.of, core.reports.drifts(layers, window, Pin(snapshot), source, until))]
    report = ModelDrift.of(model, _is_whole(model, members), ranked)
    core.blindness.require_sight(report.verdict.drifted)
    return report


def compare(core: Core, model: str, shards: Mapping[str, Sequence[Shard]], snapshot: str | None) -> ModelDrift:
    """The verdict on these shards alone, given by each layer's full name. Records nothing."""
    members, pin, layers = _members(core, model, snapshot), Pin(snapshot), []
    if strangers := shards.keys() - {head.name for head in members}:
        raise NotFound("layer_not_found", f"model {model!r} has no layer {min(strangers)[:200]!r}")
    for name in (head.name for head in members if head.name in shards):
        with naming(name):
            report, _ = inference.compare(core, core.cache.get(name, pin), pin, shards[name])
        layers.append(Ranked.of(report))
    return ModelDrift.of(model, _is_whole(model, members), layers)


def of_ranking(core: Core, ranking: Iterable[Ranked], listed: Iterable[models.ModelSummary]) -> list[ModelDrift]:
    """Of each of these models that had traffic, worst first."""
    whole = {summary.name: summary.whole for summary in listed}
    by_model: defaultdict[str, list[Ranked]] = defaultdict(list)
    for entry in ranking if whole else ():
        if owner := next((name for name in reversed(models.enclosing(entry.layer.name)) if name in whole), None):
            by_model[owner].append(entry)
    reports = []
    for name, entries in by_model.items():
        depth = {head.name: depth for depth, head in enumerate(core.cache.members(name))}
        entries.sort(key=lambda entry: depth.get(entry.layer.name, len(depth)))
        reports.append(ModelDrift.of(name, whole[name], entries))
    return sorted(reports, key=lambda report: (not report.verdict.drifted, -(report.verdict.score or 0)))


def _members(core: Core, model: str, snapshot: str | None) -> list[Head]:
    members = models.heads(core, model)
    return members if snapshot is None else models.holding(model, members, snapshot)


def _is_whole(model: str, members: Sequence[Head]) -> bool:
    return any(head.place and head.place.model == model for head in members)
