"""What a command says where a file leaves its verdict or its meaning open."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support.api import ok


@pytest.fixture
def normal(cli, rng):
    frame = pd.DataFrame(rng.normal(5, 1, (300, 2)), columns=["a", "b"])
    frame.to_csv("normal.csv", index=False)
    cli("fit", "normal.csv")
    return frame


def test_a_broken_join_does_not_pass(cli, normal):
    normal.mask(normal.index.to_series() % 5 < 2, axis=0).to_csv("joined.csv", index=False)
    assert "40% of the rows are empty" in cli("compare", "joined.csv", status=1).err
    assert "Drift in 2 columns" in cli("compare", "joined.csv", "--empty-rows", "keep", status=3).out
    assert cli("compare", "joined.csv", "--empty-rows", "skip").err == ""
    for command in ("transform", "baseline", "fit"):
        assert "left out 120 empty rows" in cli(command, "joined.csv").err


@pytest.mark.parametrize(
    ("text", "noted"),
    [("x\n1\n\n3\n\n", True), ("x\n1\n3\n\n", False), ("x,y\n1,2\n\n3,5", False), ("x,y\n1,2\n3,5\n,", True)],
)
def test_an_empty_line_may_be_a_sample_only_in_a_table_of_one_column(cli, text, noted):
    Path("t.csv").write_text(text)
    assert ("left out 1 empty row;" in cli("fit", "t.csv").err) == noted


def test_a_column_that_is_left_out_is_not_judged(cli, normal):
    normal.assign(b=normal.b.mask(normal.index < 150) * 9).to_csv("other.csv", index=False)
    _, b = json.loads(cli("compare", "other.csv", "--columns", "a", "--json").out)["channels"]
    assert (b["reasons"], b["missing_rate"]) == ([], None)
    assert "\nb " not in cli("compare", "other.csv", "--columns", "a").out
    cli("fit", "normal.csv", "--columns", "a")
    assert "No drift" in cli("compare", "normal.csv").out
    cli("baseline", "normal.csv", "--columns", "a")
    for file in ("normal.csv", "other.csv"):
        assert "No drift" in cli("compare", file).out


def test_a_column_that_is_left_out_is_not_unusual(cli, rng):
    frame = pd.DataFrame(
        {"t": 1_700_000_000 + 72 * np.arange(600), "a": rng.normal(size=600), "b": rng.normal(size=600)}
    )
    frame.to_csv("t.csv", index=False)
    cli("fit", "t.csv", "--time", "t", "--step", "1h")
    frame[100:150].to_csv("hour.csv", index=False)
    assert "it is usual" in cli("compare", "hour.csv", "--columns", "a", "--unusual").out


def test_five_rows_cannot_tell(cli, normal):
    normal[:5].to_csv("five.csv", index=False)
    printed = cli("compare", "five.csv").out
    assert "5 rows cannot tell" in printed
    assert "No drift" not in printed
    assert "5 rows cannot tell" in cli("compare", "five.csv", "--json").err


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.feather", "t.npy"])
def test_each_word_for_missing_counts_in_every_format(cli, name):
    values = np.array([[1], [np.inf], [-np.inf], [-999.9], [3]], np.float32)
    frame = pd.DataFrame(values, columns=["x"])
    writers = {"csv": lambda: frame.to_csv(name, index=False), "npy": lambda: np.save(name, values)}
    writers |= {"parquet": lambda: frame.to_parquet(name), "feather": lambda: frame.to_feather(name)}
    writers[name.removeprefix("t.")]()
    assert "--na=inf --na=-inf" in cli.refusal(name)
    assert [*cli.means(name, "--na=inf", "--na=-inf", "--na", "-999.9").values()] == [2]


def test_a_column_of_labels_is_offered_to_exclude(cli):
    tickets = ["A/5 21", "PC 171", "STON/O2", "PP 9549", *range(1000, 1008)]
    pd.DataFrame({"id": range(12), "ticket, no": tickets, "fare": 7.5}).to_csv("t.csv", index=False)
    line = cli.refusal("t.csv", "--exclude", "id")
    assert """--exclude '"ticket, no"'""" in line
    assert "--na" not in line
    assert "--skip-rows" not in line
    assert "--exclude" not in cli.refusal("t.csv", "--columns", '"ticket, no"')
    assert cli.means("t.csv", "--exclude", "id", "--exclude", '"ticket, no"') == {"fare": 7.5}


def test_a_boolean_among_numbers_counts_only_in_a_column_that_is_named(cli):
    Path("t.csv").write_text("x\n5\nTRUE\n3\n")
    assert "row 3, column 'x'" in cli.refusal("t.csv")
    assert cli.means("t.csv", "--columns", "x") == {"x": 3}


def test_a_quoted_word_for_missing_is_a_key_and_is_written_so(cli, http):
    text = 'plan,x,note\n"None",1,NA\n"None",3,NA\n,,\n"null",10,NA\n"null","NA",NA\n"null",30,NA\n'
    Path("t.csv").write_text(text + 'NA,5,"NA"\n')
    assert "row 8 is missing; if 'NA' is a key, put it in double quotes" in cli.refusal("t.csv", "--by", "plan")
    Path("t.csv").write_text(text)
    assert "2 keys" in cli("fit", "t.csv", "--by", "plan").out
    written = cli("transform", "t.csv", "--by", "plan").out.splitlines()
    assert (written[1][:7], written[4]) == ('"None",', '"null",,NA')
    path = f"/v1/models/{cli.layer.name}/infer?key=plan&extra=ignore"
    assert ok(http.post(path, content=text, headers={"Content-Type": "text/csv"})).text.splitlines()[4] == '"null",'


def test_transform_says_when_it_assumes_decimal_commas(cli):
    Path("t.csv").write_text("a;b\n1;2\n2;5\n")
    cli("fit", "t.csv")
    assumed, told = cli("transform", "t.csv"), cli("transform", "t.csv", "--decimal", "point")
    assert "--decimal point" in assumed.err
    assert (told.out, told.err) == (assumed.out.replace(",", "."), "")
    Path("t.csv").write_text("a;b\n1,5;2\n2;5\n")
    assert cli("transform", "t.csv").err == ""
