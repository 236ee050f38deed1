"""A file's rows in their own time: `bnserve backtest`, and what `fit --time` adds to a fit."""

import argparse
import json
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bn_cli import spans
from bn_cli.display import counted, print_json, print_line, print_note
from bn_cli.failure import Failure
from bn_cli.incidents import by_reasons, print_incidents, utc
from bn_cli.table_survey import surveyed
from bn_client import Client
from bn_client.wire import tensors_body
from bn_engine.alarm_settings import AlarmSettings
from bn_engine.errors import InvalidInput
from bn_engine.monitor.alarm import documents, replay
from bn_engine.monitor.alarm.replay import History
from bn_engine.monitor.alarm.subject import Subject
from bn_engine.monitor.alarm.timeline import Step
from bn_engine.monitor.blame import first_look
from bn_engine.names import key_of

INCIDENT_STATUS = 3
_LEARNING_SHARE = 1 / 3  # of a file's steps, unless `--learning` says otherwise
_FAULTS_PRINTED = 20


def backtest(arguments: argparse.Namespace) -> int:
    step = arguments.step
    with surveyed(arguments, None, {}) as survey:
        history = survey.history
        assert history
        steps = (history.last - history.first) // step + 1
        learning = round(steps * _LEARNING_SHARE) * step if arguments.learning is None else arguments.learning
        until = history.first + -(-learning // step) * step
        settings = AlarmSettings(step, until - history.first)
        subject = Subject(arguments.file.name, "backtest", settings, [(arguments.file.name, survey.config)])
        if until > history.last:
            raise Failure(
                f"--learning {spans.written(learning)} leaves nothing to judge, since the file has "
                f"{counted(steps, 'step')} of {spans.written(step)}; make it shorter"
            )
        try:
            timeline, lessons = replay.taught(subject, history, until)
        except InvalidInput as error:
            raise InvalidInput(error.code, f"{error.detail}. --learning says how much of the file is history") from None
    judged = (history.last - until) // step + 1
    for each in _with_progress(replay.steps_of(history, step, until), judged):
        timeline.advance(each)
    incidents = [
        documents.incident_document(documents.stored(subject, found), [first_look(found.reasons, found.start, False)])
        for found in timeline.incidents.values()
    ]
    if arguments.json:
        print_json({"steps": steps, "judged": judged, "incidents": incidents})
    else:
        survey.print_left_out()
        print_lessons(documents.lessons_document(lessons, survey.config), step)
        print_line()
        print_incidents(incident | {"advice": []} for incident in incidents)
        found = counted(len(incidents), "incident") if incidents else "No incidents"
        print_line(f"{found} in the {counted(judged, 'step')} that followed.")
        if any(incident["state"] == "open" for incident in incidents):
            print_line("One that is still open may be a lasting change, which live you would accept.")
    return INCIDENT_STATUS if incidents else 0


def teach(client: Client, name: str, history: History, step: int) -> dict[str, Any]:
    """Send a history to a layer's alarm, and return what it has learnt."""
    groups = history.groups
    tensors = {
        "step": np.array([step]),
        "start": history.starts,
        "key": history.keys,
        "rows": groups.rows,
        "moments": groups.moments,
        "sampled": groups.sampled,
        "sample": groups.sample,
        "keys": np.frombuffer(json.dumps([key_of(label) for label in history.labels]).encode(), np.uint8),
    }
    return client._teach(name, tensors_body(tensors))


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


def _with_progress(steps: Iterable[Step], total: int) -> Iterable[Step]:
    if not sys.stderr.isatty():
        return steps
    from rich.console import Console
    from rich.progress import track

    return track(steps, "Judging", total=total, console=Console(stderr=True), transient=True)
