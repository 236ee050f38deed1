"""What `bnserve compare -o` reports."""

import argparse
import time
from collections.abc import Iterator, Mapping
from typing import Any

from bn_cli.display import counted
from bn_cli.reports.column_sentence import sentence
from bn_cli.reports.page import Report
from bn_cli.survey import Survey
from bn_client import Client, Drift, NotFound, Shard
from bn_core.names import layers_by_key

_MOST_PICTURED = 60  # columns, and as many keys
_MOST_LISTED = 1000

Row = dict[str, Any]


def compare_report(
    client: Client,
    arguments: argparse.Namespace,
    survey: Survey,
    drift: Drift,
    keys: Mapping[str, Drift | None],
    verdicts: list[str],
) -> Report:
    """`verdicts` are the sentences that the command prints. The first is the report's heading."""
    columns = [row for row in _rows(drift, survey) if row["index"] not in survey.unchosen]
    _describe(client, arguments.name, arguments.snapshot, drift, survey.whole, columns[:_MOST_LISTED])
    troubled = {key: own for key, own in keys.items() if own and (own.drifted or own.unusual)}
    worst = {key: _rows(own, survey)[0] for key, own in troubled.items()}
    in_order = sorted(worst, key=lambda key: _rank(worst[key]))
    layers = (
        layers_by_key(arguments.name, [each.name for each in client.layers(f"{arguments.name}.")]) if troubled else {}
    )
    key_rows = [worst[key] | {"title": f"{key}: {worst[key]['title']}"} for key in in_order]
    for key, row in zip(in_order[:_MOST_PICTURED], key_rows, strict=False):
        _describe(client, layers[key], arguments.snapshot, troubled[key], survey.shards_by_key[key], [row])
    for row in key_rows[_MOST_PICTURED:]:
        row["sentence"] = f"{row['title']}: {', '.join(row['reasons'] or row['unusual'])}."
    now = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
    facts = [f"{arguments.file} was compared with the layer {arguments.name} at {now}.", *verdicts[1:]]
    findings = [row["sentence"] for row in [*key_rows[:_MOST_LISTED], *columns[:_MOST_LISTED]]]
    notes = [*_limits(columns, "column"), *_limits(key_rows, "key"), *survey.column_notes()]
    data = {"columns": columns[:_MOST_LISTED], "keys": key_rows[:_MOST_LISTED], "notes": notes}
    return Report("report/compare.js", verdicts[0], bool(drift.unusual), facts, findings, data)


def _rows(drift: Drift, survey: Survey) -> list[Row]:
    """Return the channels as the report has them, the worst first."""
    shared = {"samples": drift.samples, "threshold": drift.threshold}
    rows = [channel.document | shared | {"title": survey.title(channel.index)} for channel in drift.channels]
    return sorted(rows, key=_rank)


def _rank(row: Row) -> tuple[bool, bool, float]:
    return not row["unusual"], not row["drifted"], -row.get("strength", 0)


def _describe(client: Client, layer: str, tag: str | None, drift: Drift, shard: Shard, rows: list[Row]) -> None:
    """Give each row its sentence. The first ones also get what a picture needs."""
    version = None if tag else drift.reference_version
    if drift.against == "baseline":
        try:
            baseline = client.baseline(layer, snapshot=tag, version=version)
        except NotFound:  # a version without one is judged by the current version's
            baseline = client.baseline(layer)
        references = [channel.document | {"name": "Baseline"} for channel in baseline.channels]
    else:
        state = client.get(layer, snapshot=tag, version=version)
        moments = zip(state.running_mean, state.running_var, strict=True)
        references = [{"name": "Statistics", "mean": mean, "var": var, "missing_rate": None} for mean, var in moments]
    for place, row in enumerate(rows):
        points = shard.points[row["index"]] if shard.points is not None else None
        quantiles, reference = None if points is None or row["mean"] is None else list(points), references[row["index"]]
        row["sentence"] = sentence(row, quantiles, reference)
        if place < _MOST_PICTURED:
            row |= {"quantiles": quantiles, "reference": reference}


def _limits(rows: list[Row], noun: str) -> Iterator[str]:
    if len(rows) > _MOST_PICTURED:
        listed = f", and the worst {_MOST_LISTED:,} are listed" if len(rows) > _MOST_LISTED else ""
        yield f"Of {counted(len(rows), noun)}, the worst {_MOST_PICTURED} have a picture{listed}."
