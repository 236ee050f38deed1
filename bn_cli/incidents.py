"""`bnserve incidents`, `accept` and `alarm`."""

import argparse
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from bn_cli import spans
from bn_cli.connection import add_connection_flags, connect
from bn_cli.display import add_json_flag, counted, print_json, print_line, print_note
from bn_cli.failure import Failure

if TYPE_CHECKING:
    from bn_client import Alarm, Client

_FAULTS_PRINTED = 20


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    incidents = commands.add_parser(
        "incidents", help="list the incidents", description="List the incidents, the newest first, with their advice."
    )
    incidents.add_argument("--open", action="store_true", help="Only those that are open.")
    incidents.add_argument("--prefix", default="", help="Only those whose names start with this.")
    incidents.set_defaults(run=_incidents)

    accept = commands.add_parser(
        "accept",
        help="say that an incident is normal now",
        description="End an incident, and make what it showed usual. A silent feed is retired until it sends again.",
    )
    accept.add_argument("id", metavar="ID")
    accept.add_argument("--note", help="Why. It is kept with the incident.")
    accept.set_defaults(run=_accept)

    alarm = commands.add_parser(
        "alarm",
        help="show or change how a layer is watched",
        description="Show the alarm of a layer or a whole model, after any changes. Spans are like 90s, 5m, 1h or 7d.",
    )
    alarm.add_argument("name", metavar="NAME")
    alarm.add_argument("--step", type=spans.span, metavar="SPAN", help="A new one starts the learning again.")
    alarm.add_argument("--learning", type=spans.span, metavar="SPAN", help="For how long a new feed is observed.")
    for flag, meaning in (("--mute", "opens no incident"), ("--unmute", "opens them again")):
        alarm.add_argument(
            flag,
            action="append",
            default=[],
            metavar="C",
            help=f"This channel {meaning}. A name or an index; repeatable.",
        )
    alarm.add_argument(
        "--pause", type=spans.span, metavar="SPAN", help="Judge and learn nothing for so long; 0 resumes."
    )
    alarm.set_defaults(run=_alarm)

    for parser in (incidents, accept, alarm):
        add_connection_flags(parser)
        add_json_flag(parser)


def print_incidents(incidents: Iterable[Mapping[str, Any]]) -> None:
    """Print each incident's document as a heading, its sentence and its advice."""
    for incident in incidents:
        during = (
            f"{utc(incident['start'])} to {utc(incident['end'])}"
            if incident["end"]
            else f"since {utc(incident['start'])}"
        )
        why = f" ({incident['ended_by']})" if incident["ended_by"] not in (None, "mended", "accepted") else ""
        what = ", ".join(dict.fromkeys(filter(None, [incident["kind"], *incident["reasons"]])))
        print_line(f"{incident['id']}  {incident['state']}{why}  {during} UTC  {what}")
        print_line(f"  {incident['summary']}")
        if len(incident["channels"]) > 1 and incident["kind"] is None:
            print_line(f"  It has shown {by_reasons(incident['channels'])}")
        for advice in incident["advice"]:
            print_line(f"  {advice['text']}")
            if advice["command"]:
                print_line(f"    {advice['command']}")
        if incident["note"]:
            print_line(f"  Note: {incident['note']}")
        print_line()


def print_lessons(lessons: Mapping[str, Any], step: int) -> None:
    keys = f", also for {counted(lessons['feeds'] - 1, 'key')}" if lessons["feeds"] > 1 else ""
    print_line(f"Learnt what is usual from {counted(lessons['steps'], 'step')} of {spans.written(step)}{keys}.")
    faults = lessons["set_aside"]
    if faults:
        print_line("Set aside, as the history's own faults (UTC):")
    for fault in faults[:_FAULTS_PRINTED]:
        key = "" if fault["key"] is None else f"  key {fault['key']}"
        print_line(f"  {utc(fault['start'])}{key}  {by_reasons(fault['channels'])}")
    if len(faults) > _FAULTS_PRINTED:
        print_line(f"  ... and {len(faults) - _FAULTS_PRINTED:,} more")
    if lessons["too_short"]:
        few = lessons["too_short"]
        print_note(f"{counted(len(few), 'key')}, such as {few[0]!r}, had too few steps, and will learn from later ones")


def by_reasons(channels: Iterable[Mapping[str, Any]]) -> str:
    grouped: dict[str, list[str]] = {}
    for channel in channels:
        grouped.setdefault(", ".join(channel["reasons"]), []).append(channel["name"] or str(channel["index"]))
    return "; ".join(f"{reasons}: {', '.join(names)}" for reasons, names in grouped.items())


def utc(time: str) -> str:
    return f"{datetime.fromisoformat(time).astimezone(UTC):%Y-%m-%d %H:%M:%S}"


def _incidents(arguments: argparse.Namespace) -> None:
    with connect(arguments) as client:
        documents = [incident.document for incident in client.incidents(arguments.prefix, open=arguments.open)]
    if arguments.json:
        print_json(documents)
        return
    print_incidents(documents)
    still_open = sum(document["state"] == "open" for document in documents)
    if documents:
        print_line(f"{counted(len(documents), 'incident')}, {still_open:,} open.")
    else:
        print_line("No open incidents." if arguments.open else "No incidents.")


def _accept(arguments: argparse.Namespace) -> None:
    with connect(arguments) as client:
        incident = client.accept(arguments.id, arguments.note)
    if arguments.json:
        print_json(incident.document)
    elif incident.state == "accepted":
        print_line(f"Accepted {incident.id}: {incident.summary}")
    else:
        print_line(f"{incident.id} had ended already, so nothing has become usual.")


def _alarm(arguments: argparse.Namespace) -> None:
    with connect(arguments) as client:
        is_model = any(model.name == arguments.name and model.whole for model in client.models(arguments.name))
        alarm = client.alarm(arguments.name, model=is_model)
        changes = _changes(client, arguments, alarm, is_model)
        if changes:
            before, alarm = alarm, client.patch_alarm(arguments.name, model=is_model, **changes)
            if before.feeds and alarm.step != before.step:
                print_note("the step has changed, so every feed learns afresh")
        table = arguments.name.rpartition(".")[0]
        if table and not alarm.feeds and any(layer.name == table for layer in client.layers(table)):
            print_note(
                f"this alarm watches only requests to this layer; the keys of {table} belong to that one's alarm"
            )
    if arguments.json:
        print_json(alarm.document)
        return
    is_paused = alarm.paused_until and alarm.paused_until.timestamp() > time.time()
    states = Counter(feed.state for feed in alarm.feeds)
    print_line(f"step      {spans.written(alarm.step)}")
    print_line(f"learning  {spans.written(alarm.learning)}")
    print_line(f"muted     {', '.join(map(str, alarm.muted)) or 'none'}")
    if alarm.categories:
        print_line(f"watched   {', '.join(alarm.categories)}, as categories")
    print_line(f"paused    {f'until {alarm.paused_until:%Y-%m-%d %H:%M:%S} UTC' if is_paused else 'no'}")
    print_line(f"feeds     {', '.join(f'{count:,} {state}' for state, count in states.items()) or 'none yet'}")
    for kind in alarm.full:
        print_note(f"there is no room for more feeds of {kind}s, so further {kind}s count only in the whole feed")


def _changes(client: "Client", arguments: argparse.Namespace, alarm: "Alarm", is_model: bool) -> dict[str, Any]:
    changes = {flag: getattr(arguments, flag) for flag in ("step", "learning") if getattr(arguments, flag) is not None}
    if arguments.pause is not None:
        changes["paused_until"] = time.time() + arguments.pause  # 0 still leaves out the step that was paused
    if arguments.mute or arguments.unmute:
        if is_model:
            raise Failure(
                f"{arguments.name} is a whole model, which is judged by its layers together; it has no --mute"
            )
        names = client.get(arguments.name).config["feature_names"] or []
        changes["muted"] = _muted(alarm.muted, arguments.mute, arguments.unmute, names)
    return changes


def _muted(before: Sequence[str | int], mute: list[str], unmute: list[str], names: list[str]) -> list[str | int]:
    def channel(given: str | int) -> str | int:
        """Return a channel's name if it has one, and else its index. Digits are an index unless they are a name."""
        if isinstance(given, str) and given not in names and given.isascii() and given.isdigit():
            given = int(given)
        return names[given] if isinstance(given, int) and given < len(names) else given

    muted = dict.fromkeys(map(channel, [*before, *mute]))
    for given in unmute:
        if channel(given) not in muted:
            raise Failure(f"{given!r} is not muted; the muted channels are: {', '.join(map(str, muted)) or 'none'}")
        del muted[channel(given)]
    return list(muted)
