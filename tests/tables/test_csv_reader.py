"""Files as people save them give the clean file's numbers, or a message that names the cause."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bn_core.columns import Features
from bn_core.errors import InvalidInput
from bn_core.options import Caller
from bn_tables.csv import blocks, parser
from bn_tables.csv.reader import CsvTable
from bn_tables.options import CsvOptions
from bn_tables.source import Wanted

CLEAN = "city,age,pay\nOslo,31,1200.5\nRome,45,\nLima,27,-80.25\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
EXPECTED = {"age": [31, 45, 27], "pay": [1200.5, np.nan, -80.25]}


def read(text, features=None, **options):
    data = text if isinstance(text, bytes) else text.encode()
    table = CsvTable(
        lambda: io.BytesIO(data), CsvOptions(**options, caller=Caller.COMMAND), features and Features(features)
    )
    skipped = table.non_numeric()
    places = [place for place in range(len(table.names)) if place not in skipped]
    values = np.hstack([*table.scan(Wanted(places), lambda chunk: chunk.values)]) if places else []
    return {table.names[place].strip(): list(column) for place, column in zip(places, values, strict=True)}


SAVED = {
    "clean": CLEAN,
    "byte order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": SEMICOLONS,
    "quoted decimal commas": CLEAN.replace("1200.5", '"1200,5"').replace("-80.25", '"-80,25"'),
    "sep line": "sep=;\r\n" + SEMICOLONS,
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "spaces": CLEAN.replace(",", " , "),
    "spaces and quotes": CLEAN.replace(",", ", ").replace("age", '"age"').replace("31", '"31"'),
    "title": "Staff report\n" + CLEAN,
    "title with commas": "Staff, pay, 2024\n\n" + SEMICOLONS,
    "padded title": "Staff report,,\nYear:,2024,\n,,\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n") + "  \n",
    "bare separators": CLEAN.replace("\nRome", "\n,,\nRome") + ",,\n,,\n",
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "trailing separator in the header": CLEAN.replace("pay\n", "pay,\n"),
    "trailing separator in one row": CLEAN.replace(".5\n", ".5,\n"),
    "NA": CLEAN.replace("45,", "45,NA"),
    "#n/a": CLEAN.replace("45,", "45, #n/a"),
    "thousands": CLEAN.replace("1200.5", '"1,200.5"'),
    "thousands with points": SEMICOLONS.replace("1200", "1.200"),
    "thousands with spaces": SEMICOLONS.replace("1200", "1\u202f200"),
    "a real minus sign": CLEAN.replace("-", "−"),
    "a line break in a cell": CLEAN.replace("Rome", '"Ro\nme, ""IT"""'),
    "an inch mark": CLEAN.replace("Rome", '5" disk'),
}


@pytest.mark.parametrize("features", [None, ["age", "pay"]], ids=["new layer", "known names"])
@pytest.mark.parametrize("form", SAVED)
def test_a_saved_form_reads_as_the_clean_file(form, features):
    np.testing.assert_equal(read(SAVED[form], features), EXPECTED)


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_form_reads_the_same_when_wide(monkeypatch, form):
    monkeypatch.setattr(parser, "_WIDE", 1)
    np.testing.assert_equal(read(SAVED[form]), EXPECTED)
    with pytest.raises(InvalidInput, match="row 3 has 3 cells"):
        read("a,b\n1,2\n3,4,5\n6\n7,8\n9,1\n")


@pytest.mark.parametrize(
    ("text", "words", "options"),
    [
        (CLEAN + "Total,103,1120.25\n", ["row 5", "--footer-rows 1"], {"footer_rows": 1}),
        (CLEAN + ",103,1120.25\n\n", ["row 5", "sum", "--footer-rows 1"], {"footer_rows": 1}),
        (CLEAN + "\nSource: payroll\n", ["row 6", "--footer-rows"], {"footer_rows": 1}),
        (CLEAN.replace("pay\n", "pay\n,years,EUR\n"), ["row 2", "'years'", "--skip-rows 1"], {"skip_rows": 1}),
        (CLEAN.replace("pay\n", "pay\nname,years,EUR\n"), ["row 2", "--skip-rows"], {"header_row": 1, "skip_rows": 1}),
        (CLEAN.replace("45,", "45,?"), ["row 3", "'pay'", "'?'", "--na"], {"na": "?"}),
        (CLEAN.replace("Oslo", "Tromsø").encode("cp1252"), ["--encoding cp1252"], {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), ["--encoding utf-16"], {"encoding": "utf-16"}),
    ],
)
def test_a_doubt_names_the_flag_that_settles_it(text, words, options):
    with pytest.raises(InvalidInput) as refusal:
        read(text)
    assert all(word in refusal.value.detail for word in words), refusal.value.detail
    np.testing.assert_equal(read(text, **options), EXPECTED)


@pytest.mark.parametrize(
    ("text", "point", "comma"),
    [
        ("a;b\n1.234;1\n950;2\n", 1.234, 1234),
        ("a\tb\n1.234\t1\n950\t2\n", 1.234, 1234),
        ("a;b\n1,234;1\n950;2\n", 1234, 1.234),
        ('a,b\n"1,234",1\n950,2\n', 1234, 1.234),
    ],
)
def test_a_mark_before_three_digits_is_not_guessed(text, point, comma):
    with pytest.raises(InvalidInput, match=r"column 'a'.*--decimal point or --decimal comma"):
        read(text)
    assert read(text, decimal="point")["a"] == [point, 950]
    assert read(text, decimal="comma")["a"] == [comma, 950]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("45", "forty"), "row 3, column 'age'.*'forty'"),
        (CLEAN.replace("31", "forty"), "row 2, column 'age'.*'forty'"),
        (CLEAN.replace("45", "45%"), "row 3, column 'age'.*percent"),
        (CLEAN.replace("45", "1e999"), "row 3, column 'age' is infinite"),
        (CLEAN.replace("1200.5", "1200,5"), "row 2 has 4 cells"),
        (CLEAN.replace("1200.5", '"1200,5"'), "row 2, column 'pay'.*--decimal"),
        (CLEAN[:-10], "row 4 has 2 cells"),
        ('a,b\n1,"x\n2,y\n', "row 2 opens a quote"),
        ('a,b\n1,"x\n2,"y\n3,z\n', "row 2 opens a quote"),
        ("x\n1,5\n2,25\n", "--separator"),
        ("2022,2023\n1.5,2.5\n", "names or data"),
        ("0,1\n1.5,2.5\n", "names or data"),
        ("400,410,420,430,440,450,460,470\n" + "0.5," * 7 + "0.5\n", "names or data"),
        (",a,b\nname,kg,m\nx,1,2\ny,3,5\nz,4,1\n", "the header may be row 1"),
        (",a,b\n0,x,y\n1,1.5,2\n2,3,5\n3,4,1\n", "the header may be row 1"),
        ("", "empty"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_place(text, message):
    with pytest.raises(InvalidInput, match=message):
        read(text)


def test_a_space_between_digits_is_not_guessed():
    text = "a b\n1 200\n3 500\n"
    with pytest.raises(InvalidInput, match=r"row 2.*--separator space.*--separator semicolon"):
        read(text)
    assert read(text, separator="space") == {"a": [1, 3], "b": [200, 500]}
    assert read(text, separator="semicolon") == {"a b": [1200, 3500]}


@pytest.mark.parametrize("text", ["a,b\n-999.0,1\n3,-999\n", "a;b\n-999,00;1\n3;-999\n"])
def test_a_number_that_means_missing_does_so_in_any_spelling(text):
    np.testing.assert_equal(read(text, na="-999"), {"a": [np.nan, 3], "b": [1, np.nan]})


def test_ids_dates_and_labels_are_not_numbers():
    text = "zip,day,when,label,blank,x\n00501,2024-01-31,31.01.2024,a,,1\n10001,2024-02-01,01.02.2024,b,,2\n"
    assert read(text) == {"x": [1, 2]}


def test_empty_rows_can_be_samples():
    np.testing.assert_equal(read("a,b\n1,2\n,\n3,5\n", empty_rows="keep"), {"a": [1, np.nan, 3], "b": [2, np.nan, 5]})
    np.testing.assert_equal(read('a\n1\n""\n\n3\n'), {"a": [1, np.nan, 3]})


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_blocks_keep_rows_whole_and_numbered(monkeypatch, newline):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 97)
    rows = [f'"é{newline}{i},",{i},{i if i > 150 else ""}' for i in range(200)]
    text = newline.join(["note,x,late", *rows, ""])
    found = read(text)
    assert found["x"] == list(range(200))
    assert np.nansum(found["late"]) == sum(range(151, 200))
    with pytest.raises(InvalidInput, match="row 342, column 'x'"):
        read(text.replace('",170,', '",oops,'))


@given(
    st.lists(
        st.tuples(st.text("ab \"',;\t\n", max_size=6), st.floats(-1e9, 1e9), st.integers(-999, 999)),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_reads_back_exactly(rows, separator, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("note", "x", "y"), *rows])
    found = read(text.getvalue(), footer_rows=0, decimal="point")
    assert found == {"x": [row[1] for row in rows], "y": [row[2] for row in rows]}


def test_a_wide_table_reads_like_a_narrow_one(rng):
    values = rng.integers(10, size=(3, 4200)).astype(float)
    rows = [[f"c{i}" for i in range(4200)], *values.tolist(), ["NA"] * 4199 + [-999]]
    found = read("".join(",".join(map(str, row)) + "\n" for row in rows), na="-999")
    np.testing.assert_array_equal([*found.values()], np.vstack([values, np.full(4200, np.nan)]).T)


def test_a_short_table_that_adds_up_by_chance_is_data():
    np.testing.assert_equal(read("a,b\n5,1\n6,2\n,3\n"), {"a": [5, 6, np.nan], "b": [1, 2, 3]})
    assert read("a,b\n1,10\n2,20\n3,30\n") == {"a": [1, 2, 3], "b": [10, 20, 30]}
