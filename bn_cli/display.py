"""What commands print: tables for people, JSON for programs. Users' text is never markup or an escape sequence."""

import argparse
import json
import os
import sys
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime

_UNLIMITED_WIDTH = 100_000


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print JSON instead.")


def printable(text: str) -> str:
    """With control characters spelt out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def print_json(document: object) -> None:
    _write(json.dumps(document, indent=2) + "\n")


def print_line(text: str = "") -> None:
    _write(printable(text) + "\n")


def print_note(text: str) -> None:
    """On standard error, so that it reaches a person also when the output goes to a program."""
    print("bnserve:", printable(text), file=sys.stderr)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: Collection[str]) -> None:
    """Numbers go to the right. A terminal's width folds cells; it never cuts one, and a pipe gets whole lines."""
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="left" if heading in text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    width = None if sys.stdout.isatty() else _UNLIMITED_WIDTH
    console = Console(width=width, markup=False, emoji=False, highlight=False)
    with console.capture() as rendered:
        console.print(table)
    _write("".join(line.rstrip() + "\n" for line in rendered.get().splitlines()))


def cell(value: object) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case int():
            return str(value)
        case float():
            return f"{value:.6g}"
        case datetime():
            return f"{value.astimezone():%Y-%m-%d %H:%M:%S}"
    return printable(str(value))


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
