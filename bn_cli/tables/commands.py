"""The flags of the commands that read a file: `fit`, `transform`, `baseline`, `compare`, `backtest` and `check`."""

import argparse
from pathlib import Path
from typing import NoReturn

from bn_cli import spans
from bn_cli.connection import add_connection_flags
from bn_cli.display import add_json_flag
from bn_tables.files.address import Address


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    fit = commands.add_parser(
        "fit",
        help="add a file's statistics to a layer",
        description="Measure a file and add it to a layer and its baseline in one update. "
        "A new layer is exact, divides by σ, skips missing values, and takes its names from the header.",
    )
    _add_common_flags(fit)
    fit.add_argument(
        "--replace",
        action="store_true",
        help="Make the statistics and the baseline those of this file alone, and with --time also what is usual.",
    )
    fit.add_argument("--snapshot", metavar="TAG", help="Tag the result. Moving a tag needs an admin key.")
    new = fit.add_argument_group("for a new layer")
    new.add_argument("--variance", choices=["unbiased", "biased"], help="Default: unbiased. scikit-learn's is biased.")
    new.add_argument("--eps", type=float, metavar="X", help="Divide by √(var + X), as BatchNorm does, and not by σ.")
    new.add_argument("--axis", type=int, help="The channel axis of an .npy array. Default: 1.")
    _add_time_flags(fit, required=False)
    fit.set_defaults(run=_fit)

    transform = commands.add_parser(
        "transform",
        help="normalize a file with a layer",
        description="Normalize the layer's columns with one version of it, and pass the others through.",
    )
    _add_common_flags(transform)
    transform.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="OUT",
        help="Ending it in .csv, .tsv or .parquet picks that format for a table. Default: standard output.",
    )
    transform.add_argument("--inverse", action="store_true", help="Undo the normalization instead.")
    transform.set_defaults(run=_transform)

    baseline = commands.add_parser(
        "baseline",
        help="take a file for a layer's normal traffic",
        description="Replace the layer's baseline, which drift is judged against. Its statistics stay as they are.",
    )
    _add_common_flags(baseline)
    baseline.set_defaults(run=_baseline)

    compare = commands.add_parser(
        "compare",
        help="check a file for drift",
        description="Compare a file with the layer's baseline, and exit with 3 if it has drifted. Records nothing.",
    )
    _add_common_flags(compare)
    compare.add_argument(
        "--unusual", action="store_true", help="Exit with 3 if the file is unusual as one step, and not for drift."
    )
    compare.set_defaults(run=_compare)

    backtest = commands.add_parser(
        "backtest",
        help="find the incidents in a file",
        description="Learn what is usual from the start of a file, and judge the rest step by step, as live traffic "
        "is judged. It needs no server. Exits with 3 if there is any incident.",
    )
    _add_file_flags(backtest)
    _add_time_flags(backtest, required=True)
    backtest.add_argument(
        "--learning",
        type=spans.span,
        metavar="SPAN",
        help="How much of the file to learn from. Default: a third of the steps that have rows.",
    )
    backtest.add_argument("--by", metavar="COLUMN", help="Also judge each value of this key column by itself.")
    backtest.set_defaults(run=_backtest, name="table")

    check = commands.add_parser(
        "check",
        help="ask whether a job's file is usual",
        description="Judge a file as one step of a layer's deliveries, and learn from it if it is usual. "
        "Exits with 3 if it is unusual.",
    )
    _add_common_flags(check)
    check.add_argument(
        "--at", metavar="TIME", help="When it is for, such as 2025-03-14. Default: now. UTC, unless it says."
    )
    check.add_argument("--by", metavar="COLUMN", help="Also judge each value of this key column by itself.")
    check.set_defaults(run=_check)

    for parser in (fit, backtest):
        parser.add_argument(
            "--categories",
            metavar="A,B",
            help="Codes to watch and not to scale. With --time, text columns are watched without being listed.",
        )
    for parser in (fit, baseline, compare, backtest, check):
        parser.add_argument(
            "--exclude", action="append", default=[], metavar="A,B", help="Columns to leave out, such as ids."
        )
        add_json_flag(parser)
    for parser in (compare, backtest, check):
        parser.add_argument(
            "-o",
            "--output",
            type=_html_file,
            metavar="REPORT.html",
            help="Also write a report with pictures, as one file that needs no server.",
        )
    for parser in (fit, transform):
        parser.add_argument("--by", metavar="COLUMN", help="Keep statistics for each value of this key column.")
    compare.add_argument("--by", metavar="COLUMN", help="Also compare each key's rows with its own baseline.")
    baseline.add_argument("--by", type=_not_by_key, help=argparse.SUPPRESS)  # only to say what to do instead
    transform.add_argument(
        "--min-count",
        type=_count,
        metavar="N",
        help="With --by: the values that a key needs to be served. Default: 30.",
    )
    for parser in (transform, compare):
        pin = parser.add_mutually_exclusive_group()
        pin.add_argument("--snapshot", metavar="TAG", help="Use the version that this tag holds.")
        pin.add_argument("--version", type=_count, metavar="N", help="Use this version.")


def _add_common_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="The layer.")
    add_connection_flags(parser)
    _add_file_flags(parser)


def _add_time_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    group = parser.add_argument_group("to learn what is usual")
    group.add_argument(
        "--time",
        required=required,
        metavar="COLUMN",
        help="When each row happened: timestamps, dates, text or epoch numbers.",
    )
    group.add_argument(
        "--time-format",
        metavar="FORMAT",
        help="How the times are written, if they have two readings: strptime's format, such as %%d/%%m/%%Y, "
        "or %%s for epoch numbers, or excel for a spreadsheet's days.",
    )
    group.add_argument("--zone", help="The zone of times that have none, such as Europe/Berlin. Default: UTC.")
    group.add_argument(
        "--step",
        required=required,
        type=spans.span,
        metavar="SPAN",
        help="The span to judge at once, such as 5m or 1d.",
    )


def _add_file_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        type=Address,
        metavar="FILE",
        help="CSV, Parquet, Arrow, JSON Lines, .xlsx or .npy: a file, a folder of parts, a glob in quotes, or a URL.",
    )
    parser.add_argument("--columns", metavar="A,B", help="The columns to use, by name. Quote one as in a CSV.")
    parser.add_argument(
        "--na",
        action="append",
        default=[],
        metavar="WORD",
        help="One more word or number for a missing value, such as ?, -999 or inf. Repeat it for more, as --na=-inf.",
    )
    parser.add_argument("--sheet", metavar="NAME", help="The sheet to read, if a workbook has several.")
    csv = parser.add_argument_group("for a CSV or a sheet that is ambiguous")
    csv.add_argument("--separator", metavar="NAME", help="comma, semicolon, tab, pipe or space.")
    csv.add_argument("--decimal", metavar="MARK", help="point or comma.")
    csv.add_argument("--header-row", type=_count, metavar="N", help="The row of names, from 1; 0 if there is none.")
    csv.add_argument("--skip-rows", type=_count, default=0, metavar="N", help="Rows under the header, such as units.")
    csv.add_argument(
        "--footer-rows", type=_count, metavar="N", help="Rows at the end, such as totals; 0 if the last is data."
    )
    csv.add_argument(
        "--empty-rows",
        choices=["skip", "keep"],
        help="Whether a row of bare separators is left out (the default) or is a row of missing values.",
    )
    csv.add_argument(
        "--short-rows",
        choices=["error", "pad"],
        default="error",
        help="Whether a row with too few cells is refused (the default) or lacks its last values.",
    )
    csv.add_argument("--comment", metavar="MARK", help="Leave out the lines that start with this, such as '#'.")
    csv.add_argument("--encoding", default="utf-8", metavar="NAME", help="Such as cp1252 or utf-16. Default: utf-8.")


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 19):
        raise argparse.ArgumentTypeError(f"expected a whole number from 0, got {text!r}")
    return int(text)


def _not_by_key(_: str) -> NoReturn:
    raise argparse.ArgumentTypeError(
        "`fit --by` gives each key a baseline. Without it, all the rows are taken together; "
        "for one key, give its layer NAME.KEY and a file of its rows"
    )


def _fit(arguments: argparse.Namespace) -> None:
    from bn_cli.tables.fit import fit

    fit(arguments)


def _transform(arguments: argparse.Namespace) -> None:
    from bn_cli.tables.transform import transform

    transform(arguments)


def _baseline(arguments: argparse.Namespace) -> None:
    from bn_cli.tables.drift import baseline

    baseline(arguments)


def _html_file(text: str) -> Path:
    """Insisting on the suffix keeps a slip from overwriting the data."""
    if not text.lower().endswith((".html", ".htm")):
        raise argparse.ArgumentTypeError(f"a report is HTML, so its name must end in .html; got {text!r}")
    return Path(text)


def _backtest(arguments: argparse.Namespace) -> int:
    from bn_cli.tables.backtest import backtest

    return backtest(arguments)


def _check(arguments: argparse.Namespace) -> int:
    from bn_cli.tables.check import check

    return check(arguments)


def _compare(arguments: argparse.Namespace) -> int:
    from bn_cli.tables.drift import compare

    return compare(arguments)
