"""What to do about an incident. Where the statistics are to blame, it names the version to go back to."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from bn_core.arrays import Floats
from bn_core.errors import NotFound
from bn_engine.catalog.cache import Cache
from bn_engine.catalog.wholes import whole_around
from bn_engine.layers.layer import Layer, Pin
from bn_engine.monitor.advice.last_good import good_snapshot, kept_version, last_good
from bn_engine.monitor.checks import CHECKS, LAYER_CHECKS
from bn_engine.monitor.checks.altered import AlteredStatistics
from bn_engine.monitor.checks.statistics import Statistics
from bn_engine.monitor.judging.habits import HabitCheck
from bn_engine.monitor.judging.limits import RangeCheck
from bn_engine.monitor.judging.measures import MEASURES
from bn_engine.monitor.judging.numbers import utc
from bn_engine.monitor.judging.subject import FeedId, Subject
from bn_engine.monitor.parts import Served
from bn_engine.monitor.score import misfit
from bn_engine.store.incidents import StoredIncident
from bn_engine.store.layers import Head
from bn_engine.tuning import TUNING


class Advice(NamedTuple):
    text: str
    command: str | None = None


class Mending(NamedTuple):
    """How to get good statistics back. It is stored with the incident."""

    tag: str | None  # that the traffic names, and that therefore has to move
    versions: dict[str, int | None]  # for each layer that is still spoilt, its last good version if one is left


def mending(cache: Cache, subject: Subject, feed: FeedId, statistics: Statistics) -> Mending | None:
    """Find the version that served last while each spoilt layer was still good."""
    served, trusted = statistics.spoilt, statistics.trusted
    if served is None or trusted is None:
        return None
    versions: dict[str, int | None] = {}
    for depth, (name, _) in enumerate(subject.layers):
        own = subject.depths == depth
        good = trusted.statistics[:, own]
        layer = f"{name}.{feed.label}" if feed.kind == "key" else name
        current = None if served.tag else cache.peek(layer)
        serving = [served.statistics[:, own], *([current.yardstick] if current else [])]
        if all((misfit(good, each) > TUNING.blame.spoiling_misfit).any() for each in serving):
            last = _last_good(cache, layer, good, served.versions[depth], trusted.versions[depth], served.tag)
            versions[layer] = last.version if last else None
    if versions and len(subject.layers) > 1:
        versions = _changed_with_them(cache, subject, served, trusted) | versions
    return Mending(served.tag, versions)


def advice(cache: Cache, incident: StoredIncident) -> list[Advice]:
    """Return what to do now. Each command is checked against the versions and tags that exist at this moment."""
    if incident.ends_at is not None:
        return []
    details = incident.details
    remedies = [Advice(AlteredStatistics.remedy)] if details.get("is_altered") else []
    if details.get("mending"):
        remedies.append(_restoring(cache, incident.name, Mending(*details["mending"])))
    return remedies or list(_about_the_traffic(cache, incident))


def first_look(reasons: list[str], start: float, is_model: bool, leading: str | None = None) -> Advice:
    """Return where to look for the cause of a fault in the traffic. `leading` is the check of its worst trouble."""
    checks = (check for check in CHECKS if check.name == leading or not issubclass(check, HabitCheck))
    of_feed = [check for check in checks if check.first_look and set(check.reasons) & set(reasons)]
    if of_feed:
        text = of_feed[0].first_look
    elif is_model:
        text = "Check the sensor and the preprocessing for what changed around {time}."
    else:
        giving = (check for check in LAYER_CHECKS if {x.reason for x in MEASURES[check.rows]} & set(reasons))
        text = next(giving, RangeCheck).first_look
    return Advice(text.format(time=utc(start)))


def _changed_with_them(cache: Cache, subject: Subject, served: Served, trusted: Served) -> dict[str, int | None]:
    """Return the version that last served well for each of a model's layers that has changed since.

    An import that spoils some layers changes the others too, if by less. Left in, those would keep the model wrong.
    """
    versions: dict[str, int | None] = {}
    for (name, _), good, bad in zip(subject.layers, trusted.versions, served.versions, strict=True):
        if 0 <= good != bad >= 0:
            with suppress(NotFound):
                earlier = cache.get(name, cache.lasting(name, Pin(version=good)))
                serving = cache.get(name, Pin(served.tag))
                if not np.array_equal(earlier.transform.table, serving.transform.table):
                    versions[name] = good
    return versions


def _about_the_traffic(cache: Cache, incident: StoredIncident) -> Iterator[Advice]:
    reasons = incident.details["present_reasons"]
    channels = [channel for channel in incident.details["channels"] if not channel.get("until")]
    is_model = bool(cache.whole_model(incident.name))
    last_rows_at = incident.details.get("last_rows_at") if "silent" in reasons else None
    since = datetime.fromisoformat(last_rows_at).timestamp() if last_rows_at else incident.starts_at
    yield first_look(reasons, since, is_model, incident.details.get("check"))
    if is_model and not {"silent", "volume"} >= {*reasons}:
        yield _diagnosing(incident)
    case = "If this feed has been switched off" if "silent" in reasons else "If this is normal now"
    yield Advice(f"{case}, accept the incident.", f"bnserve accept {incident.id}")
    if channels and not is_model:
        yield _muting(incident, channels)


def _muting(incident: StoredIncident, channels: Sequence[Any]) -> Advice:
    """Suggest muting the incident's worst channel."""
    worst, *others = channels
    has_name = worst["name"] and worst["name"].isprintable()
    channel = worst["name"] if has_name else str(worst["index"])
    title = channel if has_name else f"channel {channel}"
    sentences = [f"If {title if others else 'this channel'} always moves, as an id or a clock does, mute it."]
    if incident.kind != "whole":
        sentences.append(f"That holds for every {incident.kind}.")
    if others:
        sentences.append("The other channels keep this open.")
    return Advice(" ".join(sentences), f"bnserve alarm {incident.name} {shlex.quote(f'--mute={channel}')}")


def _diagnosing(incident: StoredIncident) -> Advice:
    """Suggest `diagnose`. It needs the model and its inputs, which only the caller has, so there is no command."""
    source = incident.label if incident.kind == "source" else incident.details.get("shown_by")
    inputs = f"64 inputs from {source}" if source else "64 of its inputs"
    pin = (f', snapshot="{incident.label}"' if incident.kind == "tag" else "") + (
        f', source="{source}"' if source else ""
    )
    call = f'bn_client.torch.diagnose(model, batches, client, "{incident.name}"{pin})'
    return Advice(f"To have the bug named, run {call} on {inputs}. It changes nothing.")


def _restoring(cache: Cache, name: str, mending: Mending) -> Advice:
    if not mending.versions:
        return Advice("The current statistics are good. If this stays open, requests name the bad version by number.")
    heads = cache.heads_of(mending.versions)
    commands = [_restoring_layer(head, mending.versions[head.name], mending.tag) for head in heads]
    if not commands or not all(commands):
        return Advice("No version with good statistics is left. Fit or import them again.")
    what = f"Move the tag {mending.tag} back to" if mending.tag else "Roll back to"
    text = f"{what} the statistics that last served this traffic well."
    is_table = whole_around(cache, name) == name and not cache.whole_model(name)
    needs_all_keys = is_table and bool(mending.tag or name in mending.versions)  # one key's own rollback splits nothing
    holder = _tag_of_the_whole(cache.members(name) if needs_all_keys else cache.whole_model(name), mending)
    if holder and mending.tag:
        return Advice(text, f"bnserve snapshot {name} {mending.tag} --from {holder} --replace --model")
    if holder:
        return Advice(text, f"bnserve rollback {name} {holder} --model")
    if needs_all_keys and mending.tag and name not in mending.versions and _holds_the_rest(cache, name, mending):
        rollbacks = [_restoring_layer(head, mending.versions[head.name], None) for head in heads]
        tagging = f"bnserve snapshot {name} {mending.tag} --replace --model"
        if all(rollbacks):
            return Advice(text, " && ".join([*filter(None, rollbacks), tagging]))
    if needs_all_keys:
        tagging = f", and move the tag {mending.tag} to that fit" * bool(mending.tag)
        return Advice(f"No snapshot has good statistics for the table and all its keys. Fit it again{tagging}.")
    return Advice(text, " && ".join(filter(None, commands)))


def _restoring_layer(head: Head, version: int | None, tag: str | None) -> str | None:
    if version is None or head.layer is None:
        return None
    is_retained = version >= head.oldest_version
    holder = next((other for other, held in head.tags.items() if held.version == version), None)
    if not (is_retained or holder):
        return None
    if tag:
        source = f"--version {version}" if is_retained else f"--from {holder}"
        return f"bnserve snapshot {head.name} {tag} {source} --replace"
    return None if head.layer.config.frozen else f"bnserve rollback {head.name} {version if is_retained else holder}"


def _holds_the_rest(cache: Cache, table: str, mending: Mending) -> bool:
    """Say whether the tag has each other layer's current version, so that tagging them all anew promotes nothing."""
    others = (head for head in cache.members(table) if head.name not in mending.versions)
    return all((held := head.tags.get(mending.tag or "")) and held.version == head.version for head in others)


def _tag_of_the_whole(members: Sequence[Head], mending: Mending) -> str | None:
    """Return a tag that all these layers have, and that holds each good version."""
    if len(members) < 2 or any(head.layer and head.layer.config.frozen for head in members):
        return None
    for tag in members[0].tags:
        held = {head.name: head.tags[tag].version for head in members if tag in head.tags}
        if len(held) == len(members) and mending.versions.items() <= held.items():
            return tag
    return None


def _last_good(cache: Cache, name: str, trusted: Floats, bad: int, served_well: int, tag: str | None) -> Layer | None:
    """A tag goes back to what it served. The versions after that one never served its traffic, and may be rejects."""
    spoilt = kept_version(cache, name, bad) or cache.peek(name)
    if spoilt is None:
        return None
    earlier = kept_version(cache, name, served_well) if served_well >= 0 else None
    if earlier and (misfit(trusted, earlier.yardstick) > TUNING.blame.spoiling_misfit).any():
        earlier = None
    if tag and earlier:
        return earlier
    return last_good(cache, spoilt, trusted, trusted, [served_well]) or earlier or good_snapshot(cache, spoilt, trusted)
