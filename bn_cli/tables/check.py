"""`bnserve check`: measure a file here, and have the service judge it as a job's delivery."""

import argparse

from bn_cli.connection import connect
from bn_cli.display import counted, print_json, print_line
from bn_cli.incidents import print_incidents
from bn_cli.reports.page import Report, report_to
from bn_cli.tables.backtest import INCIDENT_STATUS
from bn_cli.tables.surveying import surveyed
from bn_client import Client, Verdict
from bn_core.errors import InvalidInput
from bn_engine.layers.config import LayerConfig
from bn_engine.monitor.alarm.evidence import FOLLOWED

_MOST_PICTURED = 40  # incidents
_WORDS = {
    True: "is unusual",
    False: "is usual",
    None: "was not judged, since its feed is still learning or paused, or its rows are too few",
}


def check(arguments: argparse.Namespace) -> int:
    with report_to(arguments.output) as write_report, connect(arguments) as client:
        config = LayerConfig.of(**client.get(arguments.name).config)
        with surveyed(arguments, config, {}, client.alarm(arguments.name).common_values, is_delivery=True) as survey:
            if not survey.summary.rows:
                raise InvalidInput("empty_batch", "there are no rows")
        verdict = client.check(arguments.name, survey.summary, at=arguments.at)
        delivery = f"The delivery of {counted(verdict.rows, 'row')} for {verdict.start:%Y-%m-%d %H:%M:%S} UTC"
        sentence = f"{delivery} {_WORDS[verdict.unusual]}."
        if write_report:
            write_report(_report(client, verdict, sentence, survey.column_notes()))
    if arguments.json:
        print_json(verdict.document)
    else:
        print_incidents(incident.document for incident in verdict.incidents)
        print_line(sentence)
    return INCIDENT_STATUS if verdict.unusual else 0


def _report(client: Client, verdict: Verdict, sentence: str, notes: list[str]) -> Report:
    """It is a backtest's report without the charts of a whole file."""
    incidents = []
    for rank, incident in enumerate(sorted(verdict.incidents, key=lambda each: -(each.size or 0))):
        evidence = client.evidence(incident.id) if rank < _MOST_PICTURED else None
        evidence = evidence and evidence | {"channels": evidence["channels"][:FOLLOWED]}
        incidents.append(incident.document | {"rank": rank, "evidence": evidence})
    data = {"incidents": incidents, "charts": [], "notes": ["Times are in UTC.", *notes]}
    findings = [incident.summary for incident in verdict.incidents]
    return Report("report/backtest.js", sentence.removesuffix("."), bool(verdict.unusual), [], findings, data)
