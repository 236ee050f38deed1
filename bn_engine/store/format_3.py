"""The alarm's records of format 3, as today's.

They are upgraded when they are read, and stored anew with their feed's next step. Rewriting every record in the
migration would keep a store of 10,000 layers closed for minutes.

Each function takes a record's JSON, in which an array is the name of one of `tensors`.
"""

import json
import statistics
from typing import Any

import numpy as np
import safetensors.numpy

from bn_core.arrays import Array
from bn_core.steps import WEEK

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


def block(record: Any, tensors: Tensors) -> Any:
    return {"lineage": 0, "blocks": [record]}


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
    waiting, incident, knowledge = record["waiting"], record["incident"], record["knowledge"]
    track = {"levels": knowledge["levels"], "at": knowledge["levels_at"], "earlier": knowledge.get("earlier_levels")}
    changes = {"candidate": record["shown"], "stand_in": knowledge["accepted"]}
    if accepted := knowledge["accepted"]:
        changes["seconds_left"] = _named(np.where(np.isnan(tensors[accepted["low"]]).all(axis=0), 0.0, WEEK), tensors)
    ranges = {"ready": _CHECKS, "last_mean": record["last_mean"], "track": track, "changes": changes}
    ranges["waiting"] = {"rows": waiting and waiting | {"profile": profile(waiting["sketch"], tensors)}}
    volume = {"is_ready": record["knows_volume"], "is_retired": record["retired"], "lacking": record["lacking"]}
    volume["rhythm"] = record["rhythm"]
    checks = {
        "statistics": {"trusted": record["trusted"], "spoilt": incident and incident["served"]},
        "ranges": {"by_lineage": {0: knowledge | ranges}},
        "volume": record["rhythm"] | volume,
    }
    docket = {"incidents": [_incident(incident, tensors)] if incident else []}
    return record | {"checks": checks, "docket": docket | {"last_number": record["last_incident"]}}


def acceptances(stored: bytes) -> bytes:
    """Return an alarm's pending acceptances as records. Format 3 has them as bare flags, by kind of feed and topic."""
    if max(stored) > 1:
        return stored
    by_kind = np.frombuffer(stored, np.uint8).reshape(len(_KINDS), len(_TOPICS), -1)
    fields = json.dumps(
        [{"kinds": [kind], "flags": flags.tolist()} for kind, flags in zip(_KINDS, by_kind, strict=True)]
    )
    return safetensors.numpy.save({"fields": np.frombuffer(fields.encode(), np.uint8)})


def acceptance(record: Any, tensors: Tensors) -> Any:
    by_topic = zip(_TOPICS, np.array(record["flags"], bool), strict=True)
    kept = {topic: flags[:1] if topic == "volume" else _as_columns(flags) for topic, flags in by_topic if flags.any()}
    troubles = {topic: _named(flags, tensors) for topic, flags in kept.items() if topic != "stuck"}
    return {"kinds": record["kinds"], "troubles": troubles, "since": 0}


def _incident(record: Any, tensors: Tensors) -> Any:
    """Return a feed's one incident, with a trouble for each topic and column. The next steps give them a size."""
    since, seen, usual, is_silent = record["shortfall"] or (0, 0, 0, False)
    of_feed = {
        "check": "volume",
        "channel": None,
        "reasons": record["volume_reasons"],
        "steps": [seen],
        "typical": usual,
    }
    faults: list[Any] = [of_feed | {"measure": "silence" if is_silent else "rows", "commonest": since}]
    for fault in record["faults"]:
        faults.append(fault | {"check": "statistics" if fault["measure"].startswith("served") else "ranges"})
    faults = [x | {"seen": statistics.median(x["steps"]), "detail": x["commonest"], "size": 1} for x in faults]
    flags, troubles = dict(zip(_TOPICS, tensors[record["topics"]], strict=True)), []
    times = {"since": record["start"], "until": record["unusual_until"], "calm_since": record["calm_since"]}
    times |= {"calm_steps": record["calm_steps"], "steps": 0, "size": 1, "first_size": 1}
    for topic in ("gaps", "values", "statistics", "volume"):
        columns = flags[topic][:1] if topic == "volume" else _as_columns(flags[topic])
        for column in np.flatnonzero(columns).tolist():
            is_of_all = len(columns) == 1 or column == len(flags[topic])
            own = faults[:1] if topic == "volume" else [x for x in faults[1:] if is_of_all or x["channel"] == column]
            is_stuck = topic == "values" and not is_of_all and flags["stuck"][column]
            reasons = ["silent"] if topic == "volume" and is_silent else []
            trouble = {"topic": topic, "column": column, "faults": own, "latest_reasons": reasons}
            troubles += [times | trouble | {"shows": [topic, "stuck"] if is_stuck else [topic]}] if own else []
    for course in record["evidence"]["courses"] if record["evidence"] else ():
        course["names"] = [*_MEASURES, "served_mean", "served_sigma"]
        course["before"], course["during"] = profile(course["before"], tensors), profile(course["during"], tensors)
    return record | {"number": record["start"], "opened_at": record["start"], "what": "", "troubles": troubles}


def _as_columns(channels: Array) -> Array:
    """A layer of over 100 channels has one more column now, for a trouble of an eighth of them or of 64."""
    if len(channels) <= 100:
        return channels
    are_many = channels.sum() >= min(len(channels) / 8, 64)
    return np.append(channels & ~are_many, are_many)


def _named(array: Array, tensors: Tensors) -> str:
    tensors[name := f"upgraded {len(tensors)}"] = np.array(array)
    return name
