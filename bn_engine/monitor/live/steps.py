"""From an alarm's stored parts to the steps that its timeline judges."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from bn_engine.monitor.alarm.subject import Subject
from bn_engine.monitor.alarm.timeline import Step
from bn_engine.monitor.live.runs import Uptime
from bn_engine.monitor.record.step_parts import SKETCHES
from bn_engine.monitor.sketch import Part, Sketch, compacted
from bn_engine.store import alarms
from bn_engine.store.alarms import PartRow
from bn_engine.store.layers import Head


def ended_steps(
    subject: Subject, heads: Sequence[Head], rows: Iterable[PartRow], starts: range, uptime: Uptime
) -> Iterator[Step]:
    """Yield the steps that begin at `starts`. Of a run of empty ones in downtime, only the first is yielded.

    A part that came after its step was judged counts in the first step, whose volume then means nothing.
    """
    by_start: defaultdict[int, list[PartRow]] = defaultdict(list)
    for row in rows:
        by_start[max(subject.settings.step_start(row.starts_at), starts.start)].append(row)
    start = starts.start
    while start < starts.stop:
        own = by_start.pop(start, [])
        complete = uptime.covers(start, start + starts.step) and all(row.starts_at >= start for row in own)
        yield Step(start, list(_parts(subject, heads, own)), complete)
        start += starts.step
        if not complete:
            next_of_note = min(uptime.next_up(start), starts.stop, *by_start)
            start = max(start, subject.settings.step_start(next_of_note))


def compacted_rows(rows: Iterable[PartRow]) -> tuple[list[int], list[PartRow]]:
    """Merge the parts of a long step that is still going on. Returns the ids to delete, and the rows to insert."""
    by_sender: defaultdict[PartRow, list[PartRow]] = defaultdict(list)
    for row in rows:
        by_sender[row._replace(id=0, sketch=b"")].append(row)
    replaced, merged = [], []
    for sender, own in by_sender.items():
        if len(own) > 1:
            replaced += [row.id for row in own]
            sketches = compacted([SKETCHES.unpack(row.sketch)[0] for row in own])
            merged += [sender._replace(id=alarms.new_id(), sketch=SKETCHES.pack([sketch])) for sketch in sketches]
    return replaced, merged


def _parts(subject: Subject, heads: Sequence[Head], rows: Iterable[PartRow]) -> Iterator[Part]:
    """Yield one part for each sender. A tag that has been deleted since makes no feed, and a deleted layer no part."""
    depths = {(head.name, head.layer.first_version): depth for depth, head in enumerate(heads) if head.layer}
    by_sender: dict[tuple[str | None, ...], defaultdict[int, list[Sketch]]] = {}
    for row in rows:
        depth = depths.get((row.layer, row.first_version))
        if depth is not None and not (subject.is_model and row.key is not None):
            layers = by_sender.setdefault((row.source, row.tag, row.key), defaultdict(list))
            layers[depth] += SKETCHES.unpack(row.sketch)
    for (source, tag, key), layers in sorted(by_sender.items(), key=lambda item: str(item[0])):
        merged = {depth: Sketch.merged(own) for depth, own in layers.items()}
        if subject.is_model:
            sketch = Sketch.side_by_side([merged.get(depth) for depth in range(len(heads))], subject.widths)
        else:
            sketch = merged[0]
        if tag is not None and not any(tag in head.tags for head in heads):
            sketch, tag = replace(sketch, served=None), None
        yield Part(sketch, source, tag, key)
