"""The alarm's records of format 3, as today's.

They are upgraded when they are read, and stored anew with their feed's next step. Rewriting every record in the
migration would keep a store of 10,000 layers closed for minutes.

Each function takes a record's JSON, in which an array is the name of one of `tensors`.
"""

from typing import Any

import numpy as np

from bn_core.arrays import Array

Tensors = dict[str, Array]

_LEVELS = ["percentile_10", "middle", "percentile_90", "mean"]
_MEASURES = [
    "missing_share",
    "commonest_share",
    "zero_share",
    *_LEVELS,
    "width",
    "sigma",
    "low_tail",
    "high_tail",
    "decimals",
]
_CHECKS = ["missing", "stuck", "outside", "spread", "level", "decimals"]
_TOPICS = ["gaps", "values", "stuck", "statistics", "volume"]
_KINDS = ["whole", "tag", "source", "key"]

ROWS = {"measures": _MEASURES, "levels": _LEVELS}


def unchanged(record: Any, tensors: Tensors) -> Any:
    return record


def profile(sketch: Any, tensors: Tensors) -> Any:
    if sketch is None:
        return None

    def tensor(array: Array) -> dict[str, str]:
        return {"tensor": _named(array, tensors)}

    table, served = tensors[sketch["table"]], sketch["served"]
    parts: dict[str, Any] = {
        "moments": {"table": tensor(table[:3])},
        "missing": {"count": tensor(table[3])},
        "batch_means": {"batches": sketch["batches"], "squares": tensor(table[4])},
        "unmeasured": {"rows": sketch.get("unmeasured", 0)},
    }
    if sketch["points"] is not None:
        parts["quantiles"] = {
            "points": {"tensor": sketch["points"]},
            "weight": tensor(table[5]),
            "noise": tensor(table[6]),
        }
    if served:
        parts["served"] = served | {"statistics": {"tensor": served["statistics"]}}
    return {"rows": sketch["rows"], "parts": parts}


def footprint(record: Any, tensors: Tensors) -> Any:
    return record | {"profile": profile(record["sketch"], tensors)}


def feed(record: Any, tensors: Tensors) -> Any:
    waiting, incident = record["waiting"], record["incident"]
    ranges = {field: record[field] for field in ("last_mean", "shown", "half_accepted")} | {"ready": _CHECKS}
    volume = {"is_ready": record["knows_volume"], "is_retired": record["retired"], "lacking": record["lacking"]}
    checks = {
        "statistics": {"trusted": record["trusted"], "spoilt": incident and incident["served"]},
        "ranges": record["knowledge"] | ranges,
        "volume": record["rhythm"] | volume,
    }
    waiting = waiting and waiting | {"profile": profile(waiting["sketch"], tensors)}
    return record | {"checks": checks, "waiting": waiting, "incident": incident and _incident(incident, tensors)}


def accepted(flags: bytes) -> dict[str, dict[str, Array]] | None:
    """Return the troubles that each kind of feed is yet to accept, or None if they are in today's format."""
    if max(flags) > 1:
        return None
    by_kind = np.frombuffer(flags, bool).reshape(len(_KINDS), len(_TOPICS), -1)
    return {kind: _troubles(own) for kind, own in zip(_KINDS, by_kind, strict=True)}


def _incident(record: Any, tensors: Tensors) -> Any:
    troubles = {topic: _named(flags, tensors) for topic, flags in _troubles(tensors[record["topics"]]).items()}
    unseen_for = zip(_TOPICS[:3], tensors[record["unseen_for"]], strict=False) if record["unseen_for"] else ()
    faults = [
        fault
        | {"check": "statistics" if fault["measure"].startswith("served") else "ranges", "detail": fault["commonest"]}
        for fault in record["faults"]
    ]
    since, seen, usual, is_silent = record["shortfall"] or (0, 0, 0, False)
    of_feed = {
        "check": "volume",
        "channel": None,
        "reasons": record["volume_reasons"],
        "steps": [seen],
        "typical": usual,
    }
    of_feed |= {"measure": "silence" if is_silent else "rows", "detail": since}
    for course in record["evidence"]["courses"] if record["evidence"] else ():
        course["names"] = [*_MEASURES, "served_mean", "served_sigma"]
        course["before"], course["during"] = profile(course["before"], tensors), profile(course["during"], tensors)
    return record | {
        "troubles": troubles,
        "unseen_for": {topic: _named(steps, tensors) for topic, steps in unseen_for},
        "faults": faults,
        "feed_fault": of_feed if record["volume_reasons"] else None,
    }


def _troubles(topics: Array) -> dict[str, Array]:
    by_topic = zip(_TOPICS, topics, strict=True)
    return {topic: flags[:1] if topic == "volume" else flags for topic, flags in by_topic if flags.any()}


def _named(array: Array, tensors: Tensors) -> str:
    tensors[name := f"upgraded {len(tensors)}"] = np.array(array)
    return name
