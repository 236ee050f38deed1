"""Incidents and lessons as the documents that the server answers with, and that a backtest prints."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import numpy as np

from bn_core.names import key_of
from bn_core.profile.profile import Profile
from bn_engine.layers.config import LayerConfig
from bn_engine.monitor.alarm.evidence import Course, left_out_before
from bn_engine.monitor.alarm.incident import Incident, Trouble
from bn_engine.monitor.alarm.replay import Lessons
from bn_engine.monitor.checks import CHECKS, listed_reasons
from bn_engine.monitor.judging.check import Fault
from bn_engine.monitor.judging.measures import ROW
from bn_engine.monitor.judging.subject import WHOLE, Subject
from bn_engine.store.incidents import StoredIncident

_MOST_CHANNELS = 100  # that an incident lists
_MOST_NAMED = 3  # of the channels besides the worst
_MOST_LISTED = 1000  # of a history's own faults, and of its keys that are too short
_MOST_QUANTILES = 128  # enough for a fault in 1% of the rows to show


def stored(subject: Subject, incident: Incident) -> StoredIncident:
    troubles = incident.worst_first
    faults = [fault for trouble in troubles for fault in trouble.faults]
    return StoredIncident(
        id=incident.id(subject),
        name=subject.name,
        kind=incident.feed.kind,
        label=incident.feed.label,
        state="open" if incident.end is None else "accepted" if incident.ended_by == "accepted" else "ended",
        starts_at=incident.start,
        ends_at=incident.end,
        details={
            "reasons": listed_reasons(reason for fault in faults for reason in fault.reasons),
            "present_reasons": listed_reasons(
                y for x in incident.troubles for fault in x.faults for y in fault.reasons
            ),
            "kind": subject.kind_of(faults),
            "delivery": subject.is_delivered,
            "check": faults[0].check if faults else None,
            "size": max(trouble.size for trouble in troubles),
            "last_rows_at": next((_time(x.detail) for x in faults if "silent" in x.reasons and x.detail > 0), None),
            "channels": [_channel_document(subject, incident, own) for own in _by_channel(incident).values()],
            "summary": _summary(subject, incident),
        },
        opened_at=incident.opened_at,
        ended_by=incident.ended_by,
        what=incident.what,
    )


def incident_document(incident: StoredIncident, advice: Iterable[tuple[str, str | None]]) -> dict[str, Any]:
    end = None if incident.ends_at is None else _time(incident.ends_at)
    return {
        "id": incident.id,
        "name": incident.name,
        **feed_fields(incident.kind, incident.label),
        "delivery": incident.details.get("delivery", False),
        "state": incident.state,
        "start": _time(incident.starts_at),
        "opened_at": _time(incident.opened_at),
        "end": end,
        "ended_by": incident.ended_by,
        **{field: incident.details.get(field) for field in ("reasons", "kind", "size", "last_rows_at", "summary")},
        "channels": [
            channel | {"since": channel.get("since", _time(incident.starts_at)), "until": channel.get("until") or end}
            for channel in incident.details["channels"]
        ],
        "advice": [{"text": text, "command": command} for text, command in advice],
        "accepted_by": incident.accepted_by,
        "note": incident.note,
    }


def evidence_document(subject: Subject, incident: Incident) -> dict[str, Any]:
    """Return what an incident's pictures are drawn from. Its channels are in the order of the incident's own."""
    evidence, step = incident.evidence, subject.settings.step
    if evidence is None:
        return {"left_out": None, "rows": [], "channels": []}
    courses = {course.channel: course for course in evidence.courses}
    starts, cut = evidence.counts[:, 0].tolist(), left_out_before(evidence.counts)
    gap = (starts[cut - 1] + step, starts[cut]) if cut else (0, 0)
    return {
        "left_out": [*map(_time, gap)] if gap[0] < gap[1] else None,
        "rows": [
            step_document(start, start + step, rows, (usual, math.nan), is_short)
            for start, rows, usual, is_short in evidence.counts.tolist()
        ],
        "channels": [
            _course_document(subject, incident, fault, courses[fault.channel])
            for (_, fault), *_ in _by_channel(incident).values()
            if fault.channel in courses and fault.measure in courses[fault.channel].names
        ],
    }


def step_document(start: float, end: float, value: float, usual: Iterable[float], unusual: float) -> dict[str, Any]:
    """Return one measure in one step, with its usual least and greatest."""
    return {
        "start": _time(start),
        "end": _time(end),
        "value": _finite(value),
        "usual": [_finite(bound) for bound in usual],
        "unusual": bool(unusual),
    }


def feed_fields(kind: str, label: str) -> dict[str, str | None]:
    return {
        "source": label if kind == "source" else None,
        "snapshot": label if kind == "tag" else None,
        "key": key_of(label) if kind == "key" else None,
    }


def lessons_document(lessons: Lessons, config: LayerConfig) -> dict[str, Any]:
    set_aside = (
        {
            "start": _time(fault.start),
            "key": feed_fields(*feed)["key"],
            "channels": [
                {"index": index, "name": config.feature_name(index), "reasons": reasons}
                for index, reasons in fault.reasons.items()
            ],
        }
        for feed, lesson in lessons.by_feed.items()
        for fault in lesson.faults
    )
    return {
        "steps": lessons.steps,
        "feeds": len(lessons.by_feed),
        "set_aside": list(islice(set_aside, _MOST_LISTED)),
        "too_short": [key_of(feed.label) for feed in lessons.too_short[:_MOST_LISTED]],
    }


def _by_channel(incident: Incident) -> dict[int | None, list[tuple[Trouble, Fault]]]:
    """Return each channel's faults with their troubles, the worst first."""
    by_channel = defaultdict[int | None, list[tuple[Trouble, Fault]]](list)
    for trouble in incident.worst_first:
        for fault in (fault for fault in trouble.faults if fault.channel is not None):
            by_channel[fault.channel].append((trouble, fault))
    return dict(islice(by_channel.items(), _MOST_CHANNELS))


def _summary(subject: Subject, incident: Incident) -> str:
    """Return one sentence about its worst step: where, what, in which direction and by how much."""
    checks, clauses = {check.name: check for check in CHECKS}, []
    troubles = [trouble for trouble in incident.worst_first[: len(incident.troubles) or None] if trouble.faults]
    of_columns = [trouble for trouble in troubles if trouble.faults[0].channel is not None]
    for trouble in of_columns[:1]:
        fault, witness = trouble.faults[0], trouble.witness
        shown_by = f" for {witness.title}, as for most {witness.kind}s" if witness else ""
        said = fault.channel, fault.detail if "relation" in fault.reasons else None
        others = {
            y.channel: None
            for x in of_columns
            for y in x.faults
            if y.channel not in said and not subject.has_sound_inputs
        }
        clauses.append(
            checks[fault.check].sentence(subject, fault) + shown_by + _others([subject.title(x or 0) for x in others])
        )
    of_feed = (trouble.faults[0] for trouble in troubles if trouble.faults[0].channel is None)
    clauses += [checks[fault.check].sentence(subject, fault) for fault in of_feed]
    whole = f"the deliveries of {subject.name}" if subject.is_delivered else subject.name
    where = whole if incident.feed == WHOLE else f"{incident.feed.title} of {whole}"
    return f"In {where}, {'; '.join(clauses)}."


def _others(names: list[str]) -> str:
    if len(names) > _MOST_NAMED + 1:
        names[_MOST_NAMED:] = [f"{len(names) - _MOST_NAMED} more"]
    if len(names) < 2:
        return "".join(f", and {name} is unusual too" for name in names)
    return f", and {', '.join(names[:-1])} and {names[-1]} are unusual too"


def _channel_document(subject: Subject, incident: Incident, own: Sequence[tuple[Trouble, Fault]]) -> dict[str, Any]:
    fault, troubles = own[0][1], [trouble for trouble, _ in own]
    layer, index, name = subject.locate(fault.channel or 0)
    goes_on = any(trouble is each for trouble in troubles for each in incident.troubles)
    return {
        "layer": layer,
        "index": index,
        "name": name,
        "reasons": listed_reasons(reason for _, each in own for reason in each.reasons),
        "measure": fault.measure,
        "seen": _finite(fault.seen),
        "usual": [_finite(fault.low), _finite(fault.high)],
        "since": _time(min(trouble.since for trouble in troubles)),
        "until": None if goes_on else _time(max(trouble.until for trouble in troubles)),
    }


def _course_document(subject: Subject, incident: Incident, fault: Fault, course: Course) -> dict[str, Any]:
    layer, index, name = subject.locate(course.channel)
    usual, place = [fault.low, fault.high], course.names.index(fault.measure)
    is_of_witness = course.feed != incident.feed and fault.measure in ROW  # the fault's may be another's by now
    if course.fault or is_of_witness:
        usual = course.usual[:, place].tolist()
    return {
        "layer": layer,
        "index": index,
        "name": name,
        **feed_fields(*course.feed),
        "measure": fault.measure,
        "of": _subject_of_measure(subject, course.fault),
        "steps": [
            step_document(start, end, value, usual, unusual)
            for start, end, value, unusual in course.steps[:, [0, 1, 3 + place, 2]].tolist()
        ],
        "before": course.before and distribution_document(course.before),
        "during": course.during and distribution_document(course.during),
    }


def _subject_of_measure(subject: Subject, fault: Fault | None) -> str | None:
    """Return the value whose share a measure is, or the partner in a relation."""
    if fault and "relation" in fault.reasons:
        return subject.title(int(fault.detail))
    return fault.about[0][0] if fault and fault.measure == "value_share" else None


@np.errstate(all="ignore")
def distribution_document(profile: Profile) -> dict[str, Any]:
    """Describe the values of a profile of one channel."""
    has_values, quantiles = profile.moments.count[0] > 0, None
    if profile.quantiles and profile.has_quantiles[0]:
        points = profile.quantiles.points[0]
        quantiles = points[:: math.ceil(len(points) / _MOST_QUANTILES)].tolist()
    return {
        "mean": _finite(float(profile.moments.mean[0])) if has_values else None,
        "var": _finite(float(profile.moments.var[0])) if has_values else None,
        "missing_rate": float(profile.missing_rate[0]),
        "quantiles": quantiles,
    }


def _time(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat().replace("+00:00", "Z")


def _finite(value: float) -> float | None:
    """Return a number as JSON can hold it."""
    return value if math.isfinite(value) else None
