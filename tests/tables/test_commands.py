"""`bnserve fit` and `bnserve transform` against a real server. Most run in this process, to save their start-up."""

import gzip
import io
import json
import os
import pty
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from bn_cli import main
from bn_tables.csv import blocks
from bn_tables.files import npy
from tests.support.api import HttpLayer, ok, unique_name
from tests.support.server import environment

STAFF = 'zip,age,note,pay\n00501,31,"a, ""b""",1200.5\n10001,45,NA,\n02134,27, c ,-80.25\n'


@pytest.fixture
def layer(http):
    return HttpLayer(http, unique_name())


@pytest.fixture
def run(server, layer, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(npy, "_VALUES_AT_ONCE", 50)
    (tmp_path / "staff.csv").write_text(STAFF)

    def run(command, *arguments, status=0):
        found = main([command, layer.name, *arguments, "--url", server.url])
        output = capfd.readouterr()
        assert found == status, output.err
        return output.err if status == 1 else output.out

    return run


@pytest.fixture
def frame(rng):
    frame = pd.DataFrame({"label": rng.choice(["a", "b"], 900), "x": rng.normal(1e6, 1, 900), "n": range(900)})
    frame.loc[::7, "x"] = np.nan
    return frame


def save(frame, name):
    if name.endswith("parquet"):
        frame.astype({"n": "Int64"}).to_parquet(name, row_group_size=400)
    else:
        frame.to_csv(name, sep="\t" if "tsv" in name else ",", index=False)


def load(name):
    if name.endswith("parquet"):
        return pd.read_parquet(name)
    return pd.read_csv(name, sep="\t" if "tsv" in name else ",", engine="pyarrow")


def test_fit_reports_columns_and_what_it_left_out(run, layer):
    lines = run("fit", "staff.csv").splitlines()
    assert lines[2].split() == ["pay", "2", "33.3%", "560.125", "905.627"]
    assert "'zip': codes with leading zeros" in lines[3]
    assert "'note': text" in lines[4]
    config = layer.document()["config"]
    assert (config["feature_names"], config["averaging"], config["missing"]) == (["age", "pay"], "exact", "skip")


@pytest.mark.parametrize(
    ("name", "out"),
    [
        ("t.csv", "o.parquet"),
        ("t.tsv", "o.csv"),
        ("t.csv.gz", "o.tsv"),
        ("t.parquet", "o.parquet"),
        ("t.parquet", "o.csv"),
    ],
)
def test_each_format_fits_as_torch_and_transforms_as_the_server(run, layer, frame, name, out):
    save(frame, name)
    run("fit", name)
    document = layer.document()
    assert (document["version"], document["count"]) == (1, [771, 900])
    for channel, column in enumerate("xn"):
        var, mean = torch.var_mean(torch.tensor(frame[column].dropna().to_numpy(float)))
        assert document["running_mean"][channel] == pytest.approx(mean.item(), rel=1e-13)
        assert document["running_var"][channel] == pytest.approx(var.item(), rel=1e-10)
    run("transform", name, "-o", out)
    result = load(out)
    np.testing.assert_array_equal(result[["x", "n"]], layer.output("infer", frame[["x", "n"]].to_numpy()))
    assert [*result["label"]] == [*frame["label"]]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("shape", "axis"), [((40, 3), 1), ((4, 3, 9, 9), 1), ((5, 4, 3), -1)])
def test_arrays_of_any_rank_and_order(run, layer, rng, shape, axis, order):
    x = np.asarray(rng.normal(5, 2, shape), ">f4", order=order)
    np.save("x.npy", x)
    run("fit", "x.npy", f"--axis={axis}")
    columns = torch.tensor(np.moveaxis(x, axis, 0).reshape(3, -1).astype(float))
    np.testing.assert_allclose(layer.document()["running_var"], columns.var(1), rtol=1e-12)
    run("transform", "x.npy", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), layer.output("infer", x), strict=True)


def test_columns_are_chosen_and_later_files_matched_by_name(run, layer, tmp_path):
    assert "'salary'" in run("fit", "staff.csv", "--columns", "salary", status=1)
    run("fit", "staff.csv", "--columns", "PAY, zip")
    (tmp_path / "more.csv").write_text("Zip;other;Pay\n7;1;0,5\n")
    report = json.loads(run("fit", "more.csv", "--json"))
    assert report["left_out"] == [{"column": "other", "reason": "not in the layer"}]
    document = layer.document()
    assert (document["config"]["feature_names"], document["count"]) == (["pay", "zip"], [3, 4])


def test_a_file_that_fails_half_way_changes_nothing(run, layer, frame, tmp_path):
    save(frame, "good.csv")
    save(frame.astype({"n": object}).replace({"n": {800: "oops"}}), "bad.csv")
    assert "row 802, column 'n'" in run("fit", "bad.csv", status=1)
    assert layer.get().status_code == 404
    run("fit", "good.csv")
    run("fit", "bad.csv", status=1)
    assert layer.document()["version"] == 1
    (tmp_path / "out.csv").write_text("earlier")
    before = sorted(tmp_path.iterdir())
    for out in ("out.csv", "new.parquet"):
        assert "row 802" in run("transform", "bad.csv", "-o", out, status=1)
    assert (sorted(tmp_path.iterdir()), (tmp_path / "out.csv").read_text()) == (before, "earlier")


def test_transform_passes_other_columns_through_and_inverts_at_a_snapshot(run, layer, tmp_path):
    run("fit", "staff.csv")
    ok(layer.put("snapshots/prod"), 201)
    normalized = run("transform", "staff.csv")
    ok(layer.post("observe", [[1000, 1000]]))
    assert run("transform", "staff.csv") != normalized == run("transform", "staff.csv", "--snapshot", "prod")
    (tmp_path / "z.csv").write_text(normalized)
    run("transform", "z.csv", "-o", "z.csv", "--inverse", "--snapshot", "prod")
    back, original = (pd.read_csv(f, converters={"zip": str, "note": str}) for f in ("z.csv", io.StringIO(STAFF)))
    pd.testing.assert_frame_equal(back, original, check_dtype=False, rtol=1e-12)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b\n", "holds numbers"),
        (b"a,a\n1,2\n", "rename or remove"),
        (b"a\n1e200\n-1e200\n", "overflow"),
        (b"PK\x03\x04", "Excel"),
        (b"PAR1\x15\x04", "cannot read"),
        (b"\x93NUMPY\x01", "damaged"),
        (gzip.compress(STAFF.encode(), mtime=0)[:-9], "cannot read"),
    ],
)
def test_a_bad_file_gets_one_line_and_leaves_no_layer(run, layer, tmp_path, content, message):
    (tmp_path / "bad").write_bytes(content)
    [line] = run("fit", "bad", status=1).splitlines()
    assert message in line
    assert layer.get().status_code == 404


def test_an_array_of_objects_is_never_unpickled(run):
    np.save("objects.npy", np.array([[{}, {}]]))
    assert "or integers, got" in run("fit", "objects.npy", status=1)


def test_a_terminal_sees_progress_and_torch_stays_unloaded(server, layer, tmp_path):
    (tmp_path / "t.csv").write_text("x,\x1b[31m\n1,a\n2,b\n")
    script = (
        "import sys; from bn_cli import main; "
        f"sys.exit(main(['fit', '{layer.name}', 't.csv']) or main(['transform', '{layer.name}', 't.csv', '-o', 'o'])"
        " or 'torch' in sys.modules)"
    )
    ours, theirs = pty.openpty()
    settings = environment(url=server.url) | {"TERM": "xterm"}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=settings, stderr=theirs)
    assert b"Reading" in os.read(ours, 1 << 16)
    assert b"\x1b" not in output
    os.close(ours)
    os.close(theirs)


def test_a_missing_word_that_is_not_text_is_refused(run):
    assert "--na" in run("fit", "staff.csv", "--na", os.fsdecode(b"\xff"), status=1)


def test_a_feature_cannot_be_dropped_or_renamed_unnoticed(run, layer, tmp_path):
    run("fit", "staff.csv")
    assert "bnserve delete" in run("fit", "staff.csv", "--exclude", "age", status=1)
    assert layer.document()["version"] == 1
    (tmp_path / "renamed.csv").write_text(STAFF.replace("pay", "wage"))
    assert "lacks 'pay'" in run("transform", "renamed.csv", "-o", "out.csv", status=1)
    assert not (tmp_path / "out.csv").exists()
    assert "1200.5" in run("transform", "renamed.csv", "--columns", "age")


def test_fit_takes_a_baseline_that_compare_judges_by_and_baseline_replaces(run, layer, frame, rng):
    frame.to_csv("normal.csv", index=False)
    frame.assign(x=frame.x.mask(frame.index == 1, 1e100))[["n", "x", "label"]].to_parquet("wild.parquet")
    frame.assign(x=frame.x.mask(rng.random(900) < 0.5), n=frame.n.clip(upper=500)).to_csv("bad.csv", index=False)
    assert "only learnt" in run("fit", "staff.csv")
    ok(layer.http.delete(layer.path), 204)
    assert "now in its baseline" in run("fit", "normal.csv")
    baseline = ok(layer.get("baseline")).json()
    assert (baseline["version"], baseline["samples"]) == (layer.document()["version"], 900)
    assert baseline["channels"][0]["missing_rate"] == frame.x.isna().mean()
    assert "No drift: 900 rows against the baseline" in run("compare", "wild.parquet")
    report = run("compare", "bad.csv", status=3)
    assert [line.split()[:2] for line in report.splitlines()[1:3]] == [["x", "missing"], ["n", "shape"]]
    before = layer.document()["running_mean"]
    assert "Took 900 rows" in run("baseline", "bad.csv")
    assert (json.loads(run("compare", "bad.csv", "--json"))["drifted"], layer.document()["running_mean"]) == (
        False,
        before,
    )
    assert layer.drift()["samples"] == 0
    frame.rename(columns={"n": "m"}).to_csv("renamed.csv", index=False)
    assert "lacks 'n'" in run("baseline", "renamed.csv", status=1)
    frame[:29].to_csv("few.csv", index=False)
    assert "needs 30 rows" in run("baseline", "few.csv", status=1)


def test_images_in_an_npy_file_get_points_though_they_are_read_a_channel_at_a_time(run, layer, rng):
    np.save("images.npy", rng.normal([[0], [10]], 1, (40, 2, 64)))
    run("fit", "images.npy")
    baseline = ok(layer.get("baseline")).json()
    assert baseline["samples"] == 40
    assert [channel["quantiles"][128] for channel in baseline["channels"]] == pytest.approx([0, 10], abs=0.1)
