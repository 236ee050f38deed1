"""Each format gives the same table, and what cannot be read is refused by name."""

import gzip
import io
import sys
import zipfile
from datetime import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bn_tables.arrow import ipc, parquet_types
from bn_tables.csv import blocks
from bn_tables.files import workbook

FRAME = pd.DataFrame({"shop": ["a", "None", "é"], "x": [1, 3, 5], "y": [0.5, None, 2.5], "flag": [True, False, True]})
TABLE = pa.Table.from_pandas(FRAME)


def write_stream(path):
    with pa.ipc.new_stream(path, TABLE.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(TABLE, max_chunksize=2)


def write_zstandard(path):
    with pa.CompressedOutputStream(path, "zstd") as file:
        file.write(FRAME.to_csv(index=False, quoting=2).encode())


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()  # whose first sheet stays empty
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def zipped(**files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    return content.getvalue()


WRITERS = {
    "t.parquet": FRAME.to_parquet,
    "t.feather": lambda path: FRAME.to_feather(path, chunksize=2),
    "polars.arrow": lambda path: pl.from_arrow(TABLE).write_ipc(path),
    "t.arrows": write_stream,
    "t.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "t.jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "t.csv.zip": lambda path: FRAME.to_csv(path, index=False, quoting=2),
    "t.csv.zst": write_zstandard,
    "t.xlsx": lambda path: FRAME.to_excel(path, index=False),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_table_and_is_refused_when_cut_short(cli, name):
    WRITERS[name](name)
    Path("cut").write_bytes(Path(name).read_bytes()[:-13])
    assert "cut" in cli.refusal("cut")
    assert cli.means(name, "--columns", "x,y,flag", "--by", "shop") == pytest.approx({"x": 3, "y": 1.5, "flag": 2 / 3})
    cli("transform", name, "-o", "out.parquet")
    expected = FRAME.assign(x=[-1.0, 0, 1], y=[-(0.5**0.5), None, 0.5**0.5], flag=np.array([1, -2, 1]) / 3**0.5)
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), expected)


@pytest.mark.parametrize("name", ["t.parquet", "t.csv.zip"])
def test_booleans_are_features_only_when_named(cli, name):
    WRITERS[name](name)
    assert "Left out 'flag': true or false, which count as 1 and 0 if the column is chosen" in cli("fit", name).out


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'[{"x": 1}, {"x": 2}]', "one JSON document"),
        (b'{\n  "x": [1, 2]\n}', "one JSON document"),
        (b'{"x": 1}\n{"x": "2"}\n', "line 2 "),
        (zipped(a="x\n1\n", b="x\n2\n"), "has 'a', 'b'"),
        (gzip.compress(b"PAR1\x15\x04", mtime=0), "unpack it"),
        (zipped(**{"META-INF/manifest.xml": ""}), "OpenDocument"),
        (zipped(**{"xl/workbook.xml": "<"}), "workbook is damaged"),
        (b"\xd0\xcf\x11\xe0", ".xls"),
        (b"Obj\x01\x04", "Avro"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_read_is_refused_by_name(cli, content, cause):
    Path("t").write_bytes(content)
    assert cause in cli.refusal("t")


def test_json_lines_may_show_a_field_or_a_fraction_late_and_keep_their_text(cli, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 64)
    early = '{"x": 1, "day": "2024-01-31", "y": null}\r\n' * 9
    Path("t.jsonl").write_text("\ufeff" + early + '\r\n{"z": 7, "y": 2, "x": 3.5}')
    assert cli.means("t.jsonl") == {"x": 1.25, "y": 2, "z": 7}
    assert cli("transform", "t.jsonl").out.splitlines()[1].split(",")[1] == "2024-01-31"
    assert "not .ndjson" in cli("transform", "t.jsonl", "-o", "out.ndjson", status=1).err


@pytest.mark.parametrize("write", [pa.ipc.new_file, pa.ipc.new_stream])
def test_a_batch_that_would_unpack_beyond_the_limit_is_refused(cli, monkeypatch, write):
    monkeypatch.setattr(ipc, "_LARGEST_BATCH_BYTES", 1 << 20)
    table = pa.table({"x": np.zeros(1 << 18)})
    with write("t.arrow", table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    assert "takes 2 MiB, and the limit is 1 MiB" in cli.refusal("t.arrow")


def test_a_sheet_meets_the_checks_of_a_csv(cli):
    rows = [["Sales"], [], ["day", "x", "y"], [datetime(2024, 1, 31), 1.125, "#N/A"], [None, 3, 4], ["Total", 4.125, 4]]
    write_workbook("t.xlsx", Sales=rows, Notes=[["by me"]])
    assert "--sheet one of 'Sales', 'Notes'" in cli.refusal("t.xlsx")
    assert "row 6 is labelled 'Total'" in cli.refusal("t.xlsx", "--sheet", "Sales")
    assert cli.means("t.xlsx", "--sheet", "Sales", "--footer-rows", 1) == {"x": 2.0625, "y": 4}


@pytest.mark.parametrize(
    ("cell", "cause"), [("=A2*2", "formula in cell A4"), ("#DIV/0!", "row 4, column 'x'"), ("1,250", "--decimal comma")]
)
def test_a_cell_without_a_sure_value_is_refused(cli, cell, cause):
    assert cause in cli.refusal(write_workbook("t.xlsx", Data=[["x"], [1], [3.125], [cell]]))


def test_a_decimal_comma_in_a_text_cell_leaves_true_numbers_alone(cli):
    write_workbook("t.xlsx", Data=[["x"], [3.125], ["1,250"]])
    assert cli.means("t.xlsx", "--decimal", "comma") == {"x": 2.1875}


def test_a_workbook_needs_its_extra_and_has_a_limit(cli, monkeypatch):
    WRITERS["t.xlsx"]("t.xlsx")
    monkeypatch.setattr(workbook, "_MOST_HELD_BYTES", 100)
    assert "save the sheet as CSV" in cli.refusal("t.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    assert "batchnorm-service[excel]" in cli.refusal("t.xlsx")


def test_transform_keeps_the_types_that_libraries_note_in_a_field(cli):
    sizes = pl.Series(["big", "small"], dtype=pl.Enum(["small", "medium", "big"]))
    pl.DataFrame({"x": [1, 3], "size": sizes}).write_parquet("polars.parquet")
    pd.DataFrame({"x": [1, 3], "band": pd.interval_range(0, 2)}).to_parquet("pandas.parquet")
    cli("fit", "polars.parquet")
    cli("transform", "polars.parquet", "-o", "out.parquet")
    assert pl.read_parquet("out.parquet")["size"].dtype == sizes.dtype
    cli("transform", "pandas.parquet", "-o", "out.parquet")
    assert pq.read_schema("out.parquet").field("band") == pq.read_schema("pandas.parquet").field("band")


def test_transform_keeps_parquets_own_intervals_and_enums(cli):
    span = pa.field("span", pa.binary(12), metadata={"PARQUET:field_id": "7"})
    schema = pa.schema([("x", pa.float64()), span, ("size", pa.binary())])
    pq.write_table(
        pa.table([[1.0, 3.0], [bytes(12), b"\1" * 12], [b"big", None]], schema), "t.parquet", store_schema=False
    )
    with Path("t.parquet").open("r+b") as file:
        parquet_types.annotate(file, {"span": "INTERVAL", "size": "ENUM"})
    cli("fit", "t.parquet")
    cli("transform", "t.parquet", "-o", "out.parquet")
    assert [column.converted_type for column in pq.ParquetFile("out.parquet").schema] == ["NONE", "INTERVAL", "ENUM"]
    assert pq.read_table("out.parquet").drop_columns("x") == pq.read_table("t.parquet").drop_columns("x")


def test_nan_in_json_lines_is_missing_as_python_writes_it(cli):
    Path("t.jsonl").write_text('{"x": 1, "note": "NaN"}\n{"x": NaN, "note": "a NaN"}\n{"x": 3, "note": NaN}\n')
    assert cli.means("t.jsonl") == {"x": 2}
    assert [line.split(",")[1] for line in cli("transform", "t.jsonl").out.splitlines()[1:]] == ["NaN", "a NaN", ""]


@pytest.mark.parametrize(
    ("line", "cause"),
    [('{"x": Infinity}', "no Infinity"), ('{"x": 1,}', "trailing commas"), ("// a note", "no comments")],
)
def test_a_line_that_is_not_json_is_named(cli, line, cause):
    Path("t.jsonl").write_text('{"x": 1}\n\n' * 50 + line + '\n{"x": 2}\n')
    refusal = cli.refusal("t.jsonl")
    assert "line 101 " in refusal
    assert cause in refusal


def test_a_whole_number_beyond_int64_passes_through_json_lines(cli):
    Path("t.jsonl").write_text('{"x": 1, "id": 18446744073709551615}\n{"x": 3, "id": 7}\n')
    cli("fit", "t.jsonl", "--exclude", "id")
    assert cli("transform", "t.jsonl").out.splitlines()[1].endswith(",18446744073709551615")


def test_a_name_that_the_header_has_twice_can_be_excluded(cli):
    Path("t.csv").write_text("note,x,note\n1,1,5\n2,3,6\n")
    assert cli.means("t.csv", "--exclude", "note") == {"x": 2}


def test_a_comment_above_json_lines_is_named(cli):
    Path("t.jsonl").write_text('// exported today\n{"x": 1}\n')
    assert "line 1 is not JSON Lines" in cli.refusal("t.jsonl")
