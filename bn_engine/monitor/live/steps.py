"""From an alarm's stored arrivals to the steps that its timeline judges."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from bn_core.profile.profile import Profile
from bn_engine.monitor.alarm.timeline import Step
from bn_engine.monitor.judging.subject import Subject
from bn_engine.monitor.live.runs import Uptime
from bn_engine.monitor.packing import PROFILES
from bn_engine.monitor.parts import Arrival, Served, compacted, of_model
from bn_engine.store import alarms
from bn_engine.store.alarms import ArrivalRow
from bn_engine.store.layers import Head


def ended_steps(
    subject: Subject, heads: Sequence[Head], rows: Iterable[ArrivalRow], starts: range, uptime: Uptime
) -> Iterator[Step]:
    """Yield the steps that begin at `starts`. Of a run of empty ones in downtime, only the first is yielded.

    An arrival that came after its step was judged counts in the first step, whose volume then means nothing.
    """
    by_start: defaultdict[int, list[ArrivalRow]] = defaultdict(list)
    for row in rows:
        by_start[max(subject.settings.step_start(row.starts_at), starts.start)].append(row)
    start = starts.start
    while start < starts.stop:
        own = by_start.pop(start, [])
        share = uptime.share(start, start + starts.step) * all(row.starts_at >= start for row in own)
        yield Step(start, list(_arrivals(subject, heads, own)), share)
        start += starts.step
        if not share:
            next_of_note = min(uptime.next_up(start), starts.stop, *by_start)
            start = max(start, subject.settings.step_start(next_of_note))


def compacted_rows(rows: Iterable[ArrivalRow]) -> tuple[list[int], list[ArrivalRow]]:
    """Merge the arrivals of a long step that is still going on. Return the ids to delete, and the rows to insert."""
    by_sender: defaultdict[ArrivalRow, list[ArrivalRow]] = defaultdict(list)
    for row in rows:
        by_sender[row._replace(id=0, profile=b"")].append(row)
    replaced, merged = [], []
    for sender, own in by_sender.items():
        if len(own) > 1:
            replaced += [row.id for row in own]
            profiles = compacted([PROFILES.unpack(row.profile)[0] for row in own])
            merged += [sender._replace(id=alarms.new_id(), profile=PROFILES.pack([each])) for each in profiles]
    return replaced, merged


def _arrivals(subject: Subject, heads: Sequence[Head], rows: Iterable[ArrivalRow]) -> Iterator[Arrival]:
    """Yield one arrival for each sender. A deleted tag makes no feed, and a deleted layer no arrival."""
    depths = {(head.name, head.layer.first_version): depth for depth, head in enumerate(heads) if head.layer}
    is_model, by_sender = heads[0].place is not None, dict[tuple[Any, ...], defaultdict[int, list[Profile]]]()
    for row in rows:
        depth = depths.get((row.layer, row.first_version))
        if depth is not None and not (is_model and row.key is not None):
            layers = by_sender.setdefault(
                (row.source, row.tag, row.key, 0 if is_model else row.lineage), defaultdict(list)
            )
            layers[depth] += PROFILES.unpack(row.profile)
    for (source, tag, key, lineage), layers in sorted(by_sender.items(), key=lambda item: str(item[0])):
        merged = {depth: Profile.merged(own) for depth, own in layers.items()}
        profile = of_model([*map(merged.get, range(len(heads)))], subject.widths) if is_model else merged[0]
        if tag is not None and not any(tag in head.tags for head in heads):
            profile, tag = profile.without(Served), None
        yield Arrival(profile, source, tag, key, lineage)
