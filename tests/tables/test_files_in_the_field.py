"""Files as people save them, through `fit` and `transform`."""

import bz2
import json
import lzma

import numpy as np
import pandas as pd
import pytest

from bn_cli import main
from tests.support.api import HttpLayer, unique_name


@pytest.fixture
def name():
    return unique_name()


@pytest.fixture
def run(server, name, capsys, tmp_path):
    def run(command, file, *flags, fails=False, notes=False):
        if isinstance(file, str | bytes):
            (tmp_path / "in.csv").write_bytes(file.encode() if isinstance(file, str) else file)
            file = tmp_path / "in.csv"
        status = main([command, name, str(file), *map(str, flags), "--url", server.url])
        out, err = capsys.readouterr()
        assert status == fails, err
        return out if command == "fit" and not (fails or notes) else err

    return run


@pytest.mark.parametrize(
    ("text", "flags", "means"),
    [
        (" aa  bb\n  1 200\n 30  40\n", ["--separator", "space"], {"aa": 15.5, "bb": 120}),
        ('id    v\n"a  b" 1\nc      3  \n', ["--separator", "space"], {"v": 2}),
        ("a b c\n1  3\n3 4 5\n", ["--separator", "space"], {"a": 2, "b": 4, "c": 4}),
        ('"x"\t"y"\n"1"\t2\t5\n"2"\t4\t9\n', [], {"x": 3, "y": 7}),
        ('"x" "y"\n"1" 2 5\n"2" 4 9\n', ["--separator", "space"], {"x": 3, "y": 7}),
        ("a,b,c\n1,2,3\n4,5\n", ["--short-rows", "pad"], {"a": 2.5, "b": 3.5, "c": 3}),
        ("# by, me\n# on; 5\na,b\n1,2\n# 7,8\n3,4\n", ["--comment", "#"], {"a": 2, "b": 3}),
        ('t,b\n"x\n# y",2\nz,4\n', ["--comment", "#"], {"b": 3}),
        ("7,1,2\n8,3,4\n", ["--header-row", 0, "--exclude", 0], {1: 2, 2: 3}),
        ("1,5,2\n8,3,4\n", ["--columns", 1], {1: 4}),
        ("2020,2021\n1.5,2\n2.5,4\n", ["--columns", 2021], {"2021": 3}),
        ("가격,b\n1,2\n3,4\n".encode("cp949"), ["--encoding", "cp949"], {"가격": 2, "b": 3}),
    ],
)
def test_a_file_gives_its_numbers(run, text, flags, means):
    assert {c["column"]: c["mean"] for c in json.loads(run("fit", text, *flags, "--json"))["columns"]} == means


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        (" aa  bb\n    200\n 30  40\n", ["--separator", "space"], "row 2 has 1 cells"),
        ("a,b,c\n1,2,3\n4,5\n", [], "--short-rows pad"),
        ("a,b\n1,2\n# note\n3,4\n", [], "--comment '#'"),
        ("w\tv\n3.125\t1\n2,5\t2\n", [], "--decimal point"),
        ("w\tv\n3,125\t1\n2.5\t2\n", [], "--decimal comma"),
        ("w;v\n3.125;1\n4.250;1\n2,5;2\n", [], "--decimal point"),
        ("가격,b\n1,2\n".encode("cp949"), [], "cp949 for Korean"),
        ("a,b\n", [], "no rows"),
        ("a,b\n1,2\n3,4\na,b\n5,6\n", [], "repeats the header"),
        ("\ufeffa,b\n1,2\n3,4\n\ufeffa,b\n5,6\n", [], "repeats the header"),
        pytest.param(bz2.compress(b"a\n1\n"), [], "bzip2 -dk", id="bz2"),
        pytest.param(lzma.compress(b"a\n1\n"), [], "xz -dk", id="xz"),
    ],
)
def test_a_doubtful_file_names_its_cause(run, text, flags, cause):
    assert cause in run("fit", text, *flags, fails=True)


def test_new_layers_divide_by_sigma_and_old_ones_go_on_as_they_did(run, name, http, tmp_path):
    run("fit", "small,flat\n0.001,4\n0.003,4\n", "--variance", "biased")
    run("transform", "small,flat\n0.001,6\n", "-o", out := tmp_path / "out.csv")
    np.testing.assert_allclose(pd.read_csv(out), [[-1, 2]], rtol=1e-12)
    http.delete(f"/v1/layers/{name}")
    run("fit", "small\n0.001\n0.003\n", "--variance", "biased", "--eps", 1e-5)
    run("fit", "small\n0.001\n0.003\n")
    np.testing.assert_allclose(HttpLayer(http, name).output("infer", [[0.003]]), [[0.3015]], atol=1e-4)


def test_transform_names_the_columns_that_were_never_observed(run, tmp_path):
    run("fit", "a,b\n1,\n3,\n", "--columns", "a,b")
    assert "no data for 'b'" in run("transform", "a,b\n1,250\n", "-o", tmp_path / "out.csv")


def test_a_pandas_index_is_left_alone(run, tmp_path):
    frame = pd.DataFrame({"price": [1, 3, 5]}, pd.Index([10, 70, 20], name="order_id"))
    frame.to_parquet(path := tmp_path / "in.parquet")
    run("fit", path)
    run("transform", path, "-o", out := tmp_path / "out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(out), frame.assign(price=[-1.0, 0, 1]))


def test_a_folder_of_parts_is_one_table(run, tmp_path):
    (folder := tmp_path / "table.parquet").mkdir()
    for note in ("_SUCCESS", ".part-2.parquet.crc"):
        (folder / note).touch()
    for part, value in ((10, 5.0), (2, 3.0), (1, 1.0)):
        pd.DataFrame({"x": [value]}).to_parquet(folder / f"part-{part}.parquet")
    run("fit", folder)
    run("transform", folder, "-o", out := tmp_path / "out.csv")
    assert pd.read_csv(out).x.tolist() == [-1, 0, 1]
    pd.DataFrame({"y": [1.0]}).to_parquet(folder / "part-11.parquet")
    assert "other columns" in run("fit", folder, fails=True)


def test_an_index_that_pandas_has_named_is_pointed_out(run):
    assert "--exclude 'Unnamed: 0'" in run("fit", "Unnamed: 0,x\n0,5\n1,7\n", notes=True)


def test_nested_columns_are_not_blamed_on_a_separator(run, tmp_path):
    pd.DataFrame({"x": [[1.0], [2.0]]}).to_parquet(path := tmp_path / "in.parquet")
    message = run("fit", path, fails=True)
    assert "list<" in message and "separator" not in message


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_fit_and_transform_by_a_key_equal_pandas(run, name, http, tmp_path, rng, suffix):
    frame = pd.DataFrame({"x": rng.normal(size=300), "shop": rng.integers(0, 4, 300), "note": "n"})
    read, path, out = getattr(pd, f"read_{suffix}"), tmp_path / f"in.{suffix}", tmp_path / f"out.{suffix}"
    getattr(frame, f"to_{suffix}")(path, index=False)
    assert "4 keys" in run("fit", path, "--by", "shop")
    run("transform", path, "--by", "shop", "-o", out)
    expected = frame.assign(x=frame.groupby("shop").x.transform(lambda x: (x - x.mean()) / x.std()))
    pd.testing.assert_frame_equal(read(out), expected, rtol=1e-9)
    run("transform", out, "--by", "shop", "--inverse", "-o", out)
    pd.testing.assert_frame_equal(read(out), frame, rtol=1e-9)
    assert HttpLayer(http, name).get("baseline").json()["samples"] == 300
    assert "no key column" in run("fit", path, "--by", "store", fails=True)


def test_keys_never_take_pooled_or_stale_statistics_in_silence(run, name, http, tmp_path, capsys):
    rows, by = "shop,x\na,1\na,2\na,3\nb,7\nb,9\n", ["--by", "shop"]
    run("fit", rows, *by)
    to_file = [*by, "-o", tmp_path / "out.csv", "--min-count"]
    assert "3 of 7 rows took the pooled" in run("transform", rows + "new,1\nnew,\n", *to_file, 3)
    assert run("transform", rows, *to_file, 2).startswith("bnserve: wrote")
    http.put(f"/v1/layers/{name}/snapshots/prod")
    assert "--model" in run("transform", rows, *by, "--snapshot", "prod", fails=True)
    http.delete(f"/v1/layers/{name}?force=true")
    assert f"delete {name} --model" in run("fit", rows, *by, fails=True)
    assert f"delete {name} --model" in run("fit", rows, notes=True)
    with pytest.raises(SystemExit):
        run("baseline", rows, *by)
    assert "NAME.KEY" in capsys.readouterr().err
