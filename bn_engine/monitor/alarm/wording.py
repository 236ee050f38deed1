"""An incident in words and numbers. The commands and the pages all show these, so that they agree."""

import math
from datetime import UTC, datetime
from typing import Any

from bn_engine.monitor.alarm.incident import Fault, Incident
from bn_engine.monitor.alarm.measures import SERVED_MEAN, SERVED_SIGMA
from bn_engine.monitor.alarm.subject import FeedId, Subject
from bn_engine.monitor.alarm.verdict import VOLUME
from bn_engine.monitor.alarm.volume import Shortfall
from bn_engine.names import key_of
from bn_engine.tuning import TUNING

_LEVELS = {
    "middle": "{}",
    "mean": "{}",
    "percentile_10": "the lowest tenth of {}",
    "percentile_90": "the highest tenth of {}",
}
_MOST_DIGITS = 12
_MOST_NAMED = 3  # of the channels besides the worst


def details(subject: Subject, incident: Incident) -> dict[str, Any]:
    """Return the fields of an incident's document that say what it showed."""
    return {
        "reasons": incident.reasons,
        "present_reasons": incident.present_reasons,
        "kind": incident.kind,
        "channels": [_channel_document(subject, fault) for fault in incident.faults],
        "summary": summary(subject, incident),
    }


def summary(subject: Subject, incident: Incident) -> str:
    """Return one sentence: where, what, in which direction and by how much."""
    clauses = []
    if incident.faults:
        clause = _fault(subject, incident.faults[0])
        if incident.witness:
            clause += f" for {feed_title(incident.witness)}, as for most {incident.witness.kind}s"
        if not subject.is_model:
            clause += _other_channels(subject, incident)
        clauses.append(clause)
    if incident.shortfall:
        clauses.append(_shortfall(incident.shortfall))
    where = subject.name if incident.feed.kind == "whole" else f"{feed_title(incident.feed)} of {subject.name}"
    return f"In {where}, {'; '.join(clauses)}."


def feed_title(feed: FeedId) -> str:
    return f"{feed.kind} {key_of(feed.label) if feed.kind == 'key' else feed.label}"


def utc(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _channel_document(subject: Subject, fault: Fault) -> dict[str, Any]:
    layer, index, name = subject.locate(fault.channel)
    return {
        "layer": layer,
        "index": index,
        "name": name,
        "reasons": fault.reasons,
        "measure": fault.measure,
        "seen": finite(fault.seen),
        "usual": [finite(fault.low), finite(fault.high)],
    }


def _other_channels(subject: Subject, incident: Incident) -> str:
    present = incident.topics[:VOLUME].sum(axis=0) > 0
    names = [_channel(subject, fault) for fault in incident.faults[1:] if present[fault.channel]]
    if len(names) > _MOST_NAMED + 1:
        names[_MOST_NAMED:] = [f"{len(names) - _MOST_NAMED} more"]
    if len(names) < 2:
        return "".join(f", and {name} is unusual too" for name in names)
    return f", and {', '.join(names[:-1])} and {names[-1]} are unusual too"


def _channel(subject: Subject, fault: Fault) -> str:
    _, index, name = subject.locate(fault.channel)
    return f"channel {index}" if name is None else name


def _fault(subject: Subject, fault: Fault) -> str:
    layer, channel = subject.locate(fault.channel)[0], _channel(subject, fault)
    if subject.is_model:
        if fault.measure == "commonest_share":
            return "the inputs are all the same"
        if fault.measure == "missing_share":
            return f"{_percent(fault.seen)} of the inputs to layer {layer} are missing or not finite"
        channel += f" of layer {layer}"
    if fault.measure in _LEVELS:
        return _level(_LEVELS[fault.measure].format(channel), fault)
    return _OTHERS[fault.measure](channel, fault)


def _level(what: str, fault: Fault) -> str:
    change = abs(fault.seen - fault.typical)
    in_sigmas = f" ({_number(change / fault.sigma, digits=2)} σ)" if fault.sigma > 0 else ""
    before, after = _number(fault.typical, change), _number(fault.seen, change)
    return f"{what} has {_direction(fault)} by {_number(change)}{in_sigmas}, from about {before} to {after}"


def _missing(channel: str, fault: Fault) -> str:
    return f"{channel} is missing in {_percent(fault.seen)} of the rows, up from {_at_most(fault.high)}"


def _one_value(channel: str, fault: Fault) -> str:
    value = "one value" if math.isnan(fault.commonest) else _number(fault.commonest, digits=6)
    verb = "is stuck at" if fault.seen >= TUNING.any_hour.stuck_share else "is"
    usual = f"has over {_percent(fault.high)}" if fault.high else "repeats"
    return f"{channel} {verb} {value} in {_percent(fault.seen)} of the rows, where usually no value but 0 {usual}"


def _zeros(channel: str, fault: Fault) -> str:
    verb = "is stuck at" if fault.seen >= TUNING.any_hour.stuck_share else "is"
    before = f"up from {_at_most(fault.high)}" if fault.has_risen else f"down from at least {_percent(fault.low)}"
    return f"{channel} {verb} 0 in {_percent(fault.seen)} of the rows, {before}"


def _spread(channel: str, fault: Fault) -> str:
    before, after = _number(fault.typical), _number(fault.seen)
    return f"the spread of {channel} has {'widened' if fault.has_risen else 'narrowed'} from about {before} to {after}"


def _low_tail(channel: str, fault: Fault) -> str:
    gap = fault.low - fault.seen
    seen, usual = _number(fault.seen, gap), _number(fault.low, gap)
    return f"{channel} has values down to {seen}, where its usual least is {usual}"


def _high_tail(channel: str, fault: Fault) -> str:
    gap = fault.seen - fault.high
    seen, usual = _number(fault.seen, gap), _number(fault.high, gap)
    return f"{channel} has values up to {seen}, where its usual most is {usual}"


def _decimals(channel: str, fault: Fault) -> str:
    now = "unrounded values" if fault.seen > TUNING.measuring.most_decimals else f"values with {_places(fault.seen)}"
    return f"{channel} has {now}, up from {_places(fault.high)}, as after a change of unit or a filled-in mean"


def _served_mean(channel: str, fault: Fault) -> str:
    gap = abs(fault.seen - fault.typical)
    side = "high" if fault.has_risen else "low"
    served, live = _number(fault.seen, gap), _number(fault.typical, gap)
    return f"the statistics of {channel} are wrong: their mean of {served} is {_number(gap)} too {side} for its {live}"


def _served_sigma(channel: str, fault: Fault) -> str:
    side = "large" if fault.has_risen else "small"
    served, live = _number(fault.seen), _number(fault.typical)
    return f"the statistics of {channel} are wrong: their σ of {served} is too {side} for its {live}"


_OTHERS = {
    "missing_share": _missing,
    "commonest_share": _one_value,
    "zero_share": _zeros,
    "width": _spread,
    "sigma": _spread,
    "low_tail": _low_tail,
    "high_tail": _high_tail,
    "decimals": _decimals,
    SERVED_MEAN: _served_mean,
    SERVED_SIGMA: _served_sigma,
}


def _shortfall(shortfall: Shortfall) -> str:
    if not shortfall.usual:
        return f"no rows have come since {utc(shortfall.since)}, which is far longer than any pause before"
    usual = _number(shortfall.usual, digits=2)
    if shortfall.silent:
        return f"the rows have stopped, where about {usual} a step are usual at this time"
    seen = _number(shortfall.seen, digits=2)
    return f"the rows have fallen to {seen} a step, where about {usual} are usual at this time"


def _direction(fault: Fault) -> str:
    return "risen" if fault.has_risen else "fallen"


def _places(decimals: float) -> str:
    return {0: "no decimals", 1: "1 decimal"}.get(int(decimals), f"{decimals:.0f} decimals")


def _at_most(share: float) -> str:
    return f"at most {_percent(share)}" if share else "none"


def _percent(share: float) -> str:
    return f"{_number(100 * share, digits=2)}%"


def _number(value: float, apart_by: float = math.inf, digits: int = 3) -> str:
    """Write a number with a few digits, or with as many as it takes to tell it from one that is so far away."""
    if value and apart_by > 0 and math.isfinite(value) and abs(value) > apart_by:
        digits = min(max(digits, math.ceil(math.log10(abs(value) / apart_by)) + 2), _MOST_DIGITS)
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.{_MOST_DIGITS}g}"


def finite(value: float) -> float | None:
    """Return a number as JSON can hold it."""
    return value if math.isfinite(value) else None
