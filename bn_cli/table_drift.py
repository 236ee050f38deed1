"""`bnserve baseline` and `bnserve compare`: a file as normal traffic, and a file against it."""

import argparse

from bn_cli.connection import connect
from bn_cli.display import counted, print_json, print_line, print_note, print_table
from bn_cli.failure import Failure
from bn_cli.table_survey import Survey, surveyed
from bn_client import Client
from bn_engine.baseline import FEWEST_ROWS
from bn_engine.config import LayerConfig
from bn_engine.errors import InvalidInput
from bn_engine.state import require_finite_result
from bn_engine.tuning import TUNING
from bn_tables.names import listed

DRIFTED_STATUS = 3


def baseline(arguments: argparse.Namespace) -> None:
    with connect(arguments) as client:
        survey = _survey(client, arguments)
        if survey.absent and not arguments.columns:
            raise Failure(
                f"{arguments.file} lacks {listed(survey.absent)}, which would then be normal only when missing; "
                "for a baseline of the other columns alone, name them with --columns"
            )
        taken = client.put_baseline(arguments.name, shards=[survey.shard()])
    if arguments.json:
        print_json(taken.document)
        return
    survey.print_left_out()
    print_line(
        f"Took {counted(taken.samples, 'row')} as the baseline of {arguments.name}; it is at version {taken.version}."
    )


def compare(arguments: argparse.Namespace) -> int:
    with connect(arguments) as client:
        survey = _survey(client, arguments)
        drift = client.compare(
            arguments.name, shards=[survey.shard()], snapshot=arguments.snapshot, version=arguments.version
        )
    alarming = drift.unusual if arguments.unusual else drift.drifted
    if not alarming:
        _refuse_many_empty_rows(survey)
    too_few = not drift.drifted and drift.samples < FEWEST_ROWS
    if arguments.json:
        print_json(drift.document)
        if too_few:
            print_note(_too_few(drift.samples))
    else:
        rows: list[tuple[object, ...]] = [
            (
                c.name or survey.labels.get(c.index, str(c.index)),
                ", ".join(c.reasons) or None,
                c.mean,
                c.mean_shift,
                c.std_ratio,
                c.distance,
                None if c.missing_rate is None else f"{c.missing_rate:.1%}",
            )
            for c in drift.channels
        ]
        headings = ["column", "drifted", "mean", "shift, σ", "σ ratio", "distance", "missing"]
        if drift.unusual is not None:
            headings.append("unusual")
            rows = [(*row, ", ".join(c.unusual or ()) or None) for row, c in zip(rows, drift.channels, strict=True)]
        rows = [row for row, c in zip(rows, drift.channels, strict=True) if c.index not in survey.unchosen]
        print_table(headings, rows, text_columns=["column", "drifted", "unusual"])
        survey.print_left_out()
        drifted = sum(channel.drifted for channel in drift.channels)
        verdict = f"Drift in {counted(drifted, 'column')}" if drifted else "No drift"
        against = f"against the {drift.against} of version {drift.reference_version}"
        print_line(
            f"{_too_few(drift.samples)}." if too_few else f"{verdict}: {counted(drift.samples, 'row')} {against}."
        )
        if drift.unusual is not None:
            unusual = sum(bool(channel.unusual) for channel in drift.channels)
            verdict = f"unusual in {counted(unusual, 'column')}" if unusual else "usual"
            print_line(f"As one step, it is {verdict}.")
    if arguments.unusual and drift.unusual is None:
        raise Failure(
            f"{arguments.name} has not learnt what is usual yet; "
            f"`bnserve fit {arguments.name} FILE --time COLUMN --step SPAN` teaches it at once"
        )
    return DRIFTED_STATUS if alarming else 0


def _too_few(rows: int) -> str:
    return f"{counted(rows, 'row')} cannot tell whether there is drift; that takes at least {FEWEST_ROWS}"


def _refuse_many_empty_rows(survey: Survey) -> None:
    """Give no all-clear if the rows that were left out would have counted as drift."""
    share = survey.empty_rows / (survey.rows + survey.empty_rows)
    if share >= TUNING.drift.missing_change:
        raise Failure(f"{share:.0%} of the rows are empty, so the verdict depends on --empty-rows keep or skip")


def _survey(client: Client, arguments: argparse.Namespace) -> Survey:
    with surveyed(arguments, LayerConfig.of(**client.get(arguments.name).config), {}) as survey:
        if not survey.rows:
            raise InvalidInput("empty_batch", "there are no rows")
        require_finite_result(survey.config, "the variance", survey.moments.var)
    return survey
