"""`bnserve backtest`: a file's rows in their own time, judged as live traffic is."""

import argparse
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from bn_cli import spans
from bn_cli.display import counted, print_json, print_line, print_note
from bn_cli.failure import Failure
from bn_cli.incidents import print_incidents, print_lessons
from bn_cli.reports.backtest import backtest_report
from bn_cli.reports.backtest_charts import Charts
from bn_cli.reports.page import Report, report_to
from bn_cli.tables.surveying import surveyed
from bn_core.errors import InvalidInput
from bn_core.names import key_layer
from bn_core.profile.accumulator import Splits
from bn_core.profile.categories import CategoryHistory
from bn_core.profile.groups import ANY, Groups
from bn_core.times.clock_changes import steps_cut_short
from bn_engine.layers.alarm_settings import AlarmSettings
from bn_engine.monitor.advice.remedies import first_look
from bn_engine.monitor.alarm import documents, replay
from bn_engine.monitor.alarm.subject import layer_subject
from bn_engine.monitor.alarm.timeline import Step
from bn_engine.monitor.judging.numbers import utc
from bn_engine.monitor.judging.subject import WHOLE
from bn_engine.tuning import TUNING

INCIDENT_STATUS = 3
_LEARNING_SHARE = 1 / 3  # of the steps that have rows, unless `--learning` says otherwise


def backtest(arguments: argparse.Namespace) -> int:
    with report_to(arguments.output) as write_report:
        return _backtest(arguments, write_report)


def _backtest(arguments: argparse.Namespace, write_report: Callable[[Report], None] | None) -> int:
    step = arguments.step
    with surveyed(arguments, None, {}) as survey:
        history = _without_strays(history_of(survey.table.splits, step, survey.table.categories))
        steps = (history.last - history.first) // step + 1
        learning = _learning_end(history) - history.first if arguments.learning is None else arguments.learning
        until = history.first + -(-learning // step) * step
        settings = AlarmSettings(step, until - history.first).watching(survey.config, survey.table.categories.watchlist)
        subject = layer_subject(arguments.file.name, "backtest", settings, survey.config)
        if until > history.last:
            raise Failure(
                f"--learning {spans.written(learning)} leaves nothing to judge, since the file has "
                f"{counted(steps, 'step')} of {spans.written(step)}; make it shorter"
            )
        cut_short = steps_cut_short(survey.occupancy, step) if survey.occupancy else set()
        try:
            timeline, lessons = replay.taught(subject, history, until, cut_short)
        except InvalidInput as error:
            raise InvalidInput(error.code, f"{error.detail}. --learning says how much of the file is history") from None
    if cut_short:
        days = ", ".join(sorted({utc(start)[:10] for start in cut_short}))
        print_note(f"the rows that are lacking on {days} are taken for a change of the clocks, and not for an outage")
    judged = (history.last - until) // step + 1
    charts = Charts(timeline, history, lessons, until) if write_report else None
    for each in _with_progress(replay.steps_of(history, step, until, cut_short), judged):
        verdicts = replay.judge(timeline, each)
        if charts:
            charts.add(each.start, verdicts[WHOLE])
    stored = [documents.stored(subject, found) for found in timeline.incidents.values()]
    looks = (first_look(x.details["reasons"], x.starts_at, False, x.details["check"]) for x in stored)
    incidents = [documents.incident_document(each, [look]) for each, look in zip(stored, looks, strict=True)]
    rows, keys = replay.unjudged(timeline)
    if write_report and charts:
        write_report(backtest_report(timeline, history, charts, survey, incidents))
    if arguments.json:
        print_json({"steps": steps, "judged": judged, "unjudged": {"rows": rows, "keys": keys}, "incidents": incidents})
    else:
        survey.print_left_out()
        print_lessons(documents.lessons_document(lessons, survey.config), step)
        print_line()
        print_incidents(incident | {"advice": []} for incident in incidents)
        found = counted(len(incidents), "incident") if incidents else "No incidents"
        print_line(f"{found} in the {counted(judged, 'step')} that followed.")
        if rows or keys:
            waiting = [counted(count, noun) for count, noun in ((rows, "row"), (keys, "key")) if count]
            print_line(f"{' and '.join(waiting)} had too little to go by, and only a gross fault would show there.")
    return INCIDENT_STATUS if incidents else 0


def history_of(splits: Splits, step: int, categories: CategoryHistory | None = None) -> Groups:
    """Return a table's steps, as the server reads them from `fit`."""
    if "steps" not in splits:
        raise InvalidInput("empty_batch", "there are no rows")
    history = Groups.chained([groups for split, groups in splits.items() if split.startswith("steps")])
    history = replace(
        history,
        labels=[key_layer("table", key) for key in history.labels],
        categories=categories.parts() if categories else {},
    )
    replay.check_span(history, step)
    return history


def _learning_end(history: Groups) -> int:
    """Return the start of the first step to judge, by default."""
    starts = np.unique(history.starts)
    return int(starts[min(round(len(starts) * _LEARNING_SHARE), len(starts) - 1)])


def _without_strays(history: Groups) -> Groups:
    """Leave out a few early steps, if more time follows them in silence than all the learning then takes."""
    starts, end = np.unique(history.starts), _learning_end(history)
    early = range(1, min(TUNING.learning.fewest_file_steps, len(starts[starts < end]) // 2))
    first = max((starts[at] for at in early if starts[at] - starts[at - 1] > end - starts[at]), default=None)
    if first is None:
        return history
    kept = history.starts >= first
    rows = int(history.rows[~kept & (history.keys == ANY)].sum())
    print_note(f"left out {counted(rows, 'row')} from {utc(history.first)} on, long before the rest at {utc(first)}")
    return history.only(kept)


def _with_progress(steps: Iterable[Step], total: int) -> Iterable[Step]:
    if not sys.stderr.isatty():
        return steps
    from rich.console import Console
    from rich.progress import track

    return track(steps, "Judging", total=total, console=Console(stderr=True), transient=True)
