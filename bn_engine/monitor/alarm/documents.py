"""Incidents and lessons as the documents that the server answers with, and that a backtest prints."""

import math
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import numpy as np

from bn_engine.config import LayerConfig
from bn_engine.monitor.alarm import wording
from bn_engine.monitor.alarm.evidence import COLUMNS, Course
from bn_engine.monitor.alarm.incident import Fault, Incident
from bn_engine.monitor.alarm.measures import NAMES
from bn_engine.monitor.alarm.replay import Lessons
from bn_engine.monitor.alarm.subject import Subject
from bn_engine.monitor.sketch import Sketch
from bn_engine.names import key_of
from bn_engine.store.incidents import StoredIncident

_MOST_LISTED = 1000  # of a history's own faults, and of its keys that are too short
_MOST_QUANTILES = 128  # enough for a fault in 1% of the rows to show


def stored(subject: Subject, incident: Incident) -> StoredIncident:
    return StoredIncident(
        id=incident.id(subject),
        name=subject.name,
        kind=incident.feed.kind,
        label=incident.feed.label,
        state="open" if incident.end is None else "ended",
        starts_at=incident.start,
        ends_at=incident.end,
        details=wording.details(subject, incident),
    )


def incident_document(incident: StoredIncident, advice: Iterable[tuple[str, str | None]]) -> dict[str, Any]:
    return {
        "id": incident.id,
        "name": incident.name,
        **feed_fields(incident.kind, incident.label),
        "state": incident.state,
        "start": _time(incident.starts_at),
        "end": None if incident.ends_at is None else _time(incident.ends_at),
        **{field: incident.details[field] for field in ("reasons", "kind", "channels", "summary")},
        "advice": [{"text": text, "command": command} for text, command in advice],
        "accepted_by": incident.accepted_by,
        "note": incident.note,
    }


def evidence_document(subject: Subject, incident: Incident) -> dict[str, Any]:
    """Return what an incident's pictures are drawn from. Its channels are in the order of the incident's own."""
    evidence, step = incident.evidence, subject.settings.step
    if evidence is None:
        return {"rows": [], "channels": []}
    courses = {course.channel: course for course in evidence.courses}
    return {
        "rows": [
            step_document(start, start + step, rows, (usual, math.nan), is_short)
            for start, rows, usual, is_short in evidence.counts.tolist()
        ],
        "channels": [
            _course_document(subject, incident, fault, courses[fault.channel])
            for fault in incident.faults
            if fault.channel in courses
        ],
    }


def step_document(start: float, end: float, value: float, usual: Iterable[float], unusual: float) -> dict[str, Any]:
    """Return one measure in one step, with its usual least and greatest."""
    return {
        "start": _time(start),
        "end": _time(end),
        "value": wording.finite(value),
        "usual": [wording.finite(bound) for bound in usual],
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


def _course_document(subject: Subject, incident: Incident, fault: Fault, course: Course) -> dict[str, Any]:
    layer, index, name = subject.locate(fault.channel)
    usual = [fault.low, fault.high]
    if course.feed != incident.feed and fault.measure in NAMES:  # the fault's range may be another witness's by now
        usual = course.usual[:, NAMES.index(fault.measure)].tolist()
    columns = [COLUMNS.index(column) for column in ("start", "end", fault.measure, "unusual")]
    return {
        "layer": layer,
        "index": index,
        "name": name,
        **feed_fields(*course.feed),
        "measure": fault.measure,
        "steps": [
            step_document(start, end, value, usual, unusual)
            for start, end, value, unusual in course.steps[:, columns].tolist()
        ],
        "before": course.before and distribution_document(course.before),
        "during": course.during and distribution_document(course.during),
    }


@np.errstate(all="ignore")
def distribution_document(sketch: Sketch) -> dict[str, Any]:
    """Describe the values of a sketch of one channel."""
    profile, quantiles = sketch.profile, None
    has_values = profile.moments.count[0] > 0
    if sketch.points is not None and profile.summarized[0]:
        points = sketch.points[0]
        quantiles = points[:: math.ceil(len(points) / _MOST_QUANTILES)].tolist()
    return {
        "mean": wording.finite(float(profile.moments.mean[0])) if has_values else None,
        "var": wording.finite(float(profile.moments.var[0])) if has_values else None,
        "missing_rate": float(profile.missing_rate[0]),
        "quantiles": quantiles,
    }


def _time(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat().replace("+00:00", "Z")
