"""What `bnserve backtest -o` reports."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from bn_cli import spans
from bn_cli.display import counted
from bn_cli.reports.backtest_charts import MOST_COLUMNS, Charts
from bn_cli.reports.page import Report
from bn_cli.survey import Survey
from bn_core.profile.groups import Groups
from bn_core.steps import DAY
from bn_engine.monitor.alarm import documents
from bn_engine.monitor.alarm.evidence import FOLLOWED
from bn_engine.monitor.alarm.timeline import Timeline
from bn_engine.monitor.judging.numbers import utc

_MOST_PICTURED = 40  # incidents. One takes up to 70 KB


def backtest_report(
    timeline: Timeline, history: Groups, charts: Charts, survey: Survey, incidents: Sequence[Mapping[str, Any]]
) -> Report:
    """`incidents` are the documents of the timeline's own, in its order."""
    subject, step = timeline.subject, timeline.subject.settings.step
    end, learnt_until = history.last + step, history.first + subject.settings.learning
    found = counted(len(incidents), "incident") if incidents else "No incidents"
    judged = counted((end - learnt_until) // step, "step")
    facts = [
        f"A backtest of {counted(survey.summary.rows, 'row')}, in steps of {spans.written(step)}. "
        f"The alarm learnt what is usual up to {utc(learnt_until)}, and judged the {judged} that followed."
    ]
    times = {"start": history.first, "end": end, "learnt_until": learnt_until}
    data = {
        **{field: datetime.fromtimestamp(time, UTC) for field, time in times.items()},
        "has_whole_days": step % DAY == 0,
        "incidents": list(_with_evidence(timeline, incidents)),
        "charts": list(_charts(charts, survey, incidents)),
        "notes": list(_notes(charts, survey, is_keyed=bool(history.labels))),
    }
    findings = [f"From {incident['start']}: {incident['summary']}" for incident in incidents]
    return Report("report/backtest.js", f"{found} in {subject.name}", bool(incidents), facts, findings, data)


def _with_evidence(timeline: Timeline, listed: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield each document with its `rank` by size, from 0 for the worst, and the worst with their evidence."""
    found = timeline.incidents
    ranks = {each["id"]: rank for rank, each in enumerate(sorted(listed, key=lambda each: -each["size"]))}
    for document in listed:
        rank, evidence = ranks[document["id"]], None
        if rank < _MOST_PICTURED:
            evidence = documents.evidence_document(timeline.subject, found[document["id"]])
            del evidence["channels"][FOLLOWED:]
        yield {**document, "rank": rank, "evidence": evidence}


def _charts(charts: Charts, survey: Survey, incidents: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the charts of the columns that had incidents, then of the others, the categories and the rows."""
    troubled = {channel["index"] for incident in incidents for channel in incident["channels"]}
    in_order = sorted(range(survey.config.num_features), key=lambda index: index not in troubled)
    for index in in_order[:MOST_COLUMNS]:
        column = {"title": survey.title(index), "index": index}
        yield column | {"measure": "middle", "steps": list(charts.levels.points(index))}
        if charts.missing.ever_above_zero(index):
            yield column | {"measure": "missing_share", "steps": list(charts.missing.points(index))}
    for place, (name, value) in enumerate(charts.mixes.values):
        yield {"title": name, "measure": "value_share", "of": value, "steps": list(charts.mixes.shares.points(place))}
    yield {"title": "Rows", "measure": "rows", "steps": list(charts.rows.points(0))}


def _notes(charts: Charts, survey: Survey, is_keyed: bool) -> Iterator[str]:
    yield (
        "Times are in UTC. A column's level is its mean after clipping to the 10th and 90th percentiles. "
        "It may leave its usual range by a margin. Within that range, a step can be unusual in another way, such as "
        "its spread. Unusual steps among those learnt from were set aside."
    )
    if charts.steps_a_point > 1:
        yield f"A point stands for {charts.steps_a_point:,} steps, and the shade around it for their range."
    if is_keyed:
        yield "These charts are of all the rows, so a key's incident may hardly show. Its own pictures follow them."
    if survey.config.num_features > MOST_COLUMNS:
        yield f"Only {MOST_COLUMNS} of the {survey.config.num_features:,} columns are charted. All were judged."
    yield from survey.column_notes()
