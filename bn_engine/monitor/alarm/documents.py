"""Incidents and lessons as the documents that the server answers with, and that a backtest prints."""

from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from bn_engine.config import LayerConfig
from bn_engine.monitor.alarm import wording
from bn_engine.monitor.alarm.incident import Incident
from bn_engine.monitor.alarm.replay import Lessons
from bn_engine.monitor.alarm.subject import Subject
from bn_engine.names import key_of
from bn_engine.store.incidents import StoredIncident

_MOST_LISTED = 1000  # of a history's own faults, and of its keys that are too short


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


def _time(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat().replace("+00:00", "Z")
