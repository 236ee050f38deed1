"""`bnserve baseline` and `bnserve compare`: a file as normal traffic, and a file against it."""

import argparse
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from bn_cli.connection import connect
from bn_cli.display import counted, print_json, print_line, print_note, print_table
from bn_cli.failure import Failure
from bn_cli.reports.compare import compare_report
from bn_cli.reports.page import report_to
from bn_cli.survey import Survey
from bn_cli.tables.surveying import surveyed
from bn_client import ChannelDrift, Client, Drift
from bn_core.errors import InvalidInput, listed
from bn_core.names import layers_by_key
from bn_engine.layers.config import LayerConfig
from bn_engine.monitor.judging.measures import FEWEST_ROWS_A_STEP
from bn_engine.tuning import TUNING

DRIFTED_STATUS = 3

_FEWEST_ROWS = TUNING.drift.fewest_rows

KeyDrifts = Mapping[str, Drift | None]  # None for a key that has no statistics of its own


def baseline(arguments: argparse.Namespace) -> None:
    with connect(arguments) as client:
        survey = _survey(client, arguments)
        if survey.table.absent and not arguments.columns:
            raise Failure(
                f"{arguments.file} lacks {listed(survey.table.absent)}, which would then be normal only when missing; "
                "for a baseline of the other columns alone, name them with --columns"
            )
        taken = client.put_baseline(arguments.name, shards=[survey.whole])
    if arguments.json:
        print_json(taken.document)
        return
    survey.print_left_out()
    print_line(
        f"Took {counted(taken.samples, 'row')} as the baseline of {arguments.name}; it is at version {taken.version}."
    )


def compare(arguments: argparse.Namespace) -> int:
    if arguments.by and arguments.version is not None:
        raise Failure("each key has versions of its own, so --by takes --snapshot, and not --version")
    with report_to(arguments.output) as write_report, connect(arguments) as client:
        survey = _survey(client, arguments)
        pin = {"snapshot": arguments.snapshot, "version": arguments.version}
        drift = client.compare(arguments.name, shards=[survey.whole], **pin)
        keys = _compare_keys(client, arguments, survey) if arguments.by else {}
        alarming = any(each.unusual if arguments.unusual else each.drifted for each in [drift, *keys.values()] if each)
        if not alarming:
            _refuse_many_empty_rows(survey)
        if write_report:
            write_report(compare_report(client, arguments, survey, drift, keys, _worst_first(drift, keys)))
    if arguments.json:
        print_json(_document(arguments, drift, keys))
        if _has_too_few(drift):
            print_note(_too_few(drift.samples))
    else:
        _print_whole(survey, drift)
        if arguments.by:
            _print_keys(keys)
    if arguments.unusual and drift.unusual is None and drift.samples < FEWEST_ROWS_A_STEP:
        raise Failure(
            f"{counted(drift.samples, 'row')} cannot tell whether a step is usual; that takes {FEWEST_ROWS_A_STEP}"
        )
    if arguments.unusual and drift.unusual is None:
        raise Failure(
            f"{arguments.name} has not learnt what is usual yet; "
            f"`bnserve fit {arguments.name} FILE --time COLUMN --step SPAN` teaches it at once"
        )
    return DRIFTED_STATUS if alarming else 0


def _compare_keys(client: Client, arguments: argparse.Namespace, survey: Survey) -> KeyDrifts:
    model = client.get_model(arguments.name, snapshot=arguments.snapshot, partial=arguments.snapshot is not None)
    fitted = layers_by_key(arguments.name, [layer.name for layer in model.layers if layer.count.any()])
    if not fitted:
        under = f" under the tag {arguments.snapshot}" if arguments.snapshot else ""
        raise Failure(
            f"{arguments.name} has no keys{under}; `bnserve fit --by` makes them, and its --snapshot tags them"
        )
    keys: dict[str, Drift | None] = {}
    for key, shard in sorted(survey.shards_by_key.items()):
        keys[key] = client.compare(fitted[key], shards=[shard], snapshot=arguments.snapshot) if key in fitted else None
    if not any(keys.values()):
        raise Failure(f"{arguments.name} has statistics for none of the file's keys, such as {listed(list(keys))}")
    return keys


def _document(arguments: argparse.Namespace, drift: Drift, keys: KeyDrifts) -> dict[str, Any]:
    now = datetime.now(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")
    document = {"name": arguments.name, "file": str(arguments.file), "time": now, **drift.document}
    if arguments.by:
        document["keys"] = [{"key": key, **each.document} for key, each in keys.items() if each]
        document["unknown_keys"] = [key for key, each in keys.items() if each is None]
    return document


def _print_whole(survey: Survey, drift: Drift) -> None:
    headings = ["column", "drifted", "mean", "shift, σ", "σ ratio", "distance", "missing"]
    headings += [] if drift.unusual is None else ["unusual"]
    rows = [
        (
            survey.title(channel.index),
            ", ".join(channel.reasons) or None,
            channel.mean,
            channel.mean_shift,
            channel.std_ratio,
            channel.distance,
            None if channel.missing_rate is None else f"{channel.missing_rate:.1%}",
            ", ".join(channel.unusual or ()) or None,
        )[: len(headings)]
        for channel in drift.channels
        if channel.index not in survey.unchosen
    ]
    print_table(headings, rows, text_columns=["column", "drifted", "unusual"])
    survey.print_left_out()
    for sentence in _verdicts(drift):
        print_line(sentence)


def _verdicts(drift: Drift) -> Iterator[str]:
    if _has_too_few(drift):
        yield f"{_too_few(drift.samples)}."
    else:
        drifted = sum(channel.drifted for channel in drift.channels)
        verdict = f"Drift in {counted(drifted, 'column')}" if drifted else "No drift"
        against = f"against the {drift.against} of version {drift.reference_version}"
        yield f"{verdict}: {counted(drift.samples, 'row')} {against}."
    if drift.unusual is not None:
        unusual = sum(bool(channel.unusual) for channel in drift.channels)
        verdict = f"unusual in {counted(unusual, 'column')}" if unusual else "usual"
        yield f"As one step, it is {verdict}."


def _print_keys(keys: KeyDrifts) -> None:
    known = {key: drift for key, drift in keys.items() if drift}
    troubled = [
        (key, drift.samples, _faults(drift.channels, "reasons"), _faults(drift.channels, "unusual"))
        for key, drift in known.items()
        if drift.drifted or drift.unusual
    ]
    if troubled:
        print_line()
        print_table(["key", "rows", "drifted", "unusual"], troubled, text_columns=["key", "drifted", "unusual"])
    for sentence in _verdicts_on_keys(keys):
        print_line(sentence)


def _verdicts_on_keys(keys: KeyDrifts) -> Iterator[str]:
    known = {key: drift for key, drift in keys.items() if drift}
    drifted = sum(drift.drifted for drift in known.values())
    yield f"Drift in {drifted:,} of {counted(len(known), 'key')}."
    too_few = [key for key, drift in known.items() if _has_too_few(drift)]
    if too_few:
        yield f"Under {_FEWEST_ROWS} rows, which cannot tell: {listed(too_few)}."
    unknown = [key for key in keys if key not in known]
    if unknown:
        yield f"Without statistics of their own, and so judged only with all the rows: {listed(unknown)}."


def _worst_first(drift: Drift, keys: KeyDrifts) -> list[str]:
    """Return all the verdicts. "No drift" must not head a report on a file with other trouble."""
    whole, by_key = list(_verdicts(drift)), list(_verdicts_on_keys(keys)) if keys else []
    if drift.drifted:
        return whole + by_key
    if drift.unusual:
        return whole[::-1] + by_key
    return by_key + whole if any(own and own.drifted for own in keys.values()) else whole + by_key


def _faults(channels: Iterable[ChannelDrift], field: str) -> str | None:
    reasons = {channel.name or channel.index: getattr(channel, field) for channel in channels}
    return "; ".join(f"{name}: {', '.join(own)}" for name, own in reasons.items() if own) or None


def _has_too_few(drift: Drift) -> bool:
    return not drift.drifted and drift.samples < _FEWEST_ROWS


def _too_few(rows: int) -> str:
    return f"{counted(rows, 'row')} cannot tell whether there is drift; that takes at least {_FEWEST_ROWS}"


def _refuse_many_empty_rows(survey: Survey) -> None:
    """Give no all-clear if the rows that were left out would have counted as drift."""
    share = survey.empty_rows / (survey.summary.rows + survey.empty_rows)
    if share >= TUNING.drift.missing_change:
        raise Failure(f"{share:.0%} of the rows are empty, so the verdict depends on --empty-rows keep or skip")


def _survey(client: Client, arguments: argparse.Namespace) -> Survey:
    with surveyed(arguments, LayerConfig.of(**client.get(arguments.name).config), {}) as survey:
        if not survey.summary.rows:
            raise InvalidInput("empty_batch", "there are no rows")
    return survey
