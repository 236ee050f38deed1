"""One sheet of an Excel workbook as CSV, so that titles, units and totals meet the checks that a CSV's do."""

import re
import tempfile
import warnings
from collections.abc import Iterator
from datetime import MAXYEAR, date, datetime, time, timedelta
from typing import Any, BinaryIO
from zipfile import ZipFile

from bn_core.errors import InvalidInput, excerpt, listed
from bn_tables.options import CsvOptions, ambiguous, malformed

WORKBOOK_ENTRY = "xl/workbook.xml"

_MOST_HELD_BYTES = 1 << 26  # the texts and styles, which are read whole and take about three times their size
_MOST_ROWS = 1 << 20  # Excel's own limit
_UNCALCULATED = re.compile(rb'fullCalcOnLoad="(1|true)"')  # how a program says that it has left the formulas to Excel
_COMMA_NUMBER = re.compile(r"\s*[-+]?[1-9][0-9]{0,2},[0-9]{3}\s*")


def write_sheet(
    openpyxl: Any, archive: ZipFile, sheet: str | None, options: CsvOptions, output: BinaryIO, rounds_times: bool
) -> None:
    """Write a sheet's values in UTF-8, separated by commas, with the options' decimal mark or else a point.

    With `rounds_times`, a time is written as Excel shows it, so 13:59:59.996 is 14:00.
    """
    _require_small(archive)
    with tempfile.TemporaryFile() as ragged:
        shapes: list[tuple[int, int]] = []  # each row's bytes and cells
        for cells in _rows(openpyxl, archive, sheet):
            texts = [_text(cell, options, rounds_times) for cell in cells]
            while texts and not texts[-1]:  # cells that only have a format
                texts.pop()
            shapes.append((ragged.write(",".join(texts).encode()), max(len(texts), 1)))
            if len(shapes) > _MOST_ROWS:
                raise malformed(f"the sheet has over {_MOST_ROWS:,} rows, which Excel cannot have")
        width = max((count for _, count in shapes), default=0)
        while shapes and not shapes[-1][0]:
            shapes.pop()
        ragged.seek(0)
        for size, count in shapes:
            output.write(ragged.read(size) + b"," * (width - count) + b"\n")


def _require_small(archive: ZipFile) -> None:
    held = sum(
        entry.file_size
        for entry in archive.infolist()
        if entry.filename.endswith((".xml", ".rels"))
        and not re.match("xl/(worksheets/|calcChain|pivot)", entry.filename)
    )
    if held > _MOST_HELD_BYTES:
        raise malformed(
            f"the workbook's texts and styles take {held >> 20:,} MiB, and the limit is {_MOST_HELD_BYTES >> 20} MiB; "
            "save the sheet as CSV"
        )


def _rows(openpyxl: Any, archive: ZipFile, name: str | None) -> Iterator[Any]:
    try:
        calculated = not _UNCALCULATED.search(archive.read(WORKBOOK_ENTRY))
        with warnings.catch_warnings(action="ignore"):  # of formats and extensions that it would not save
            workbook = openpyxl.load_workbook(archive.fp, read_only=True, data_only=calculated, keep_links=False)
            for sheet in workbook.worksheets:
                sheet.reset_dimensions()  # some programs state too small a size, and the rest would be cut off
            yield from _chosen(workbook.worksheets, name).iter_rows()
    except InvalidInput:
        raise
    except Exception as error:  # openpyxl has no error of its own for XML that is not what it expects
        raise malformed(f"the Excel workbook is damaged: {str(error)[:200]}") from None


def _chosen(sheets: list[Any], name: str | None) -> Any:
    if name is not None:
        for sheet in sheets:
            if sheet.title == name:
                return sheet
        raise malformed(f"there is no sheet {excerpt(name)}; give --sheet one of {_titles(sheets)}")
    filled = [sheet for sheet in sheets if sheet.sheet_state == "visible" and _has_values(sheet)]
    if not filled:
        raise malformed("the workbook is empty")
    if len(filled) > 1:
        raise ambiguous(f"the workbook has several sheets; give --sheet one of {_titles(filled)}")
    return filled[0]


def _has_values(sheet: Any) -> bool:
    return any(value is not None for row in sheet.iter_rows(values_only=True) for value in row)


def _titles(sheets: list[Any]) -> str:
    return listed([sheet.title for sheet in sheets], 20)


def _text(cell: Any, options: CsvOptions, rounds_times: bool) -> str:
    value = cell.value
    if value is None or value == "":
        return ""
    if cell.data_type == "f":
        raise malformed(f"the formula in cell {cell.coordinate} has not been calculated; open and save it in Excel")
    if isinstance(value, str):
        if options.decimal is None and _COMMA_NUMBER.fullmatch(value):
            raise ambiguous(
                f"the text {excerpt(value)} in cell {cell.coordinate} may have a decimal mark or a thousands "
                f"separator; give {options.spell('decimal', 'point')} or {options.spell('decimal', 'comma')}"
            )
        # An error such as #N/A is no text, and so no key.
        return value if cell.data_type == "e" else '"' + value.replace('"', '""') + '"'
    if rounds_times and isinstance(value, datetime) and ".0" not in cell.number_format and value.year < MAXYEAR:
        value = (value + timedelta(seconds=0.5)).replace(microsecond=0)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, float):
        text = repr(value).removesuffix(".0").replace(".", options.decimal_mark or ".")
    else:
        text = str(value)
    return f'"{text}"' if "," in text else text
