"""A layer's stored traffic over some time, sorted by pin and source and ready to be judged."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from bn_engine.layers.layer import CURRENT, Layer, Pin
from bn_engine.monitor.drift.comparison import compare_all
from bn_engine.monitor.drift.deviations import Deviations
from bn_engine.monitor.drift.verdicts import PinComparison, judge_pins
from bn_engine.monitor.drift.versions import Versions
from bn_engine.monitor.record.bucket_rows import Stretch
from bn_engine.monitor.record.series import Series, within_limits

_LEARNING = ("train", "observe", "moments", "step")  # the kinds of version that change a model only a little
_OVERLAP_SECONDS = 5  # two versions still serve side by side if their last rows are no farther apart


@dataclass(frozen=True)
class Window:
    versions: Versions
    stored: Sequence[Stretch]  # every bucket, also those that hold only the statistics of their time
    served: Sequence[Stretch]  # the buckets with the traffic that was asked for
    names: dict[Series, Series]  # what each series counts under
    by_pin: dict[Pin, Deviations]  # not compared yet, since many layers can share that pass
    sources: dict[str, PinComparison]  # empty if all the traffic has one source

    @classmethod
    def of(cls, versions: Versions, stored: Sequence[Stretch], is_past: bool = False) -> "Window":
        served = [stretch for stretch in stored if stretch.samples]
        head = versions.cache.heads.get(versions.layer.name)
        if head and head.place and versions.only is None:
            served = _since_the_last_change(versions, served)
        if is_past:
            versions.recall(served)
        names = within_limits(served)
        if versions.only is not None:
            served = [each for each in served if versions.only in (each.series.pin, names[each.series].pin)]
        by_source: dict[str | None, dict[Pin, list[Stretch]]] = {}
        for stretch in served:
            pin, source = names[stretch.series]
            by_source.setdefault(source, {}).setdefault(pin, []).append(stretch)
        by_pin: dict[Pin, Deviations] = {}
        sources: dict[str, PinComparison] = {}
        for source, stretches in by_source.items():  # one at a time, since deviations are far larger than traffic
            own = {pin: _evidence(versions, pin, some) for pin, some in stretches.items()}
            if source and len(by_source) > 1:
                sources[source] = judge_pins(versions, own, compare_all(own.values())).as_one()
            for pin, deviations in own.items():
                if pin in by_pin:
                    by_pin[pin].absorb(deviations)
                else:
                    by_pin[pin] = deviations
        if not by_pin:
            idle = versions.only or CURRENT
            by_pin[idle] = _evidence(versions, idle, [])
        return cls(versions, stored, served, names, by_pin, dict(sorted(sources.items())))

    @property
    def sole_source(self) -> str | None:
        """The source of all the traffic, if there is just one."""
        return self.names[self.served[0].series].source if self.served and not self.sources else None

    def held_against(self, version: Layer) -> list[Stretch]:
        """Return the traffic of the pins that lead to this version."""
        pins = {pin for pin in self.by_pin if self.versions.resolve(pin)[0].version == version.version}
        return [stretch for stretch in self.served if self.names[stretch.series].pin in pins]


def _since_the_last_change(versions: Versions, served: Sequence[Stretch]) -> list[Stretch]:
    """Leave out the traffic of the versions that a sender has moved on from, unless it did so by learning.

    A network's layer gets its input through the statistics of the layers before it. So after a rollback, the bad
    version's rows say nothing of the version that serves.
    """
    senders: defaultdict[tuple[str | None, str | None], list[Stretch]] = defaultdict(list)
    for each in sorted(served, key=lambda each: each.served_at):
        senders[each.series.source, each.series.pin.snapshot].append(each)
    outdated: set[Stretch] = set()
    for own in senders.values():
        ends, last = {each.serving_version: each.served_at for each in own}, own[-1]
        if len(ends) > 1 and versions.resolve(Pin(version=last.serving_version))[0].kind not in _LEARNING:
            outdated.update(x for x in own if ends[x.serving_version] < last.served_at - _OVERLAP_SECONDS)
    return [each for each in served if each not in outdated]


def _evidence(versions: Versions, pin: Pin, stretches: Sequence[Stretch]) -> Deviations:
    reference = versions.reference(versions.resolve(pin)[0])
    needs_quantiles = reference.baseline is not None
    deviations = Deviations(reference, (stretch.traffic(needs_quantiles) for stretch in stretches))
    deviations.served_at = max((stretch.served_at for stretch in stretches), default=0)
    return deviations
