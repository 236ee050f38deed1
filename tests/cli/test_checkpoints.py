import argparse
import errno
import json
import os
from datetime import datetime
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.api import HttpLayer, ok
from tests.support.hub import hub_file
from tests.support.oracle import assert_close


def new_model():
    inner = torch.nn.Sequential(torch.nn.BatchNorm1d(4, affine=False))
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), inner)


@pytest.fixture
def state():
    torch.manual_seed(0)
    model = new_model()
    torch.nn.init.normal_(model[1].weight)
    model(torch.randn(8, 3))
    return model.state_dict()


def wrapped(state, wrapper):
    return {wrapper + key: value for key, value in state.items()}


FORMS = {
    "plain": torch.save,
    "safetensors": save_file,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "parallel": lambda state, path: save_file(wrapped(state, "module."), path),
    "compiled": lambda state, path: torch.save(wrapped(state, "_orig_mod.module."), path),
    "nested": lambda state, path: torch.save({"model_state_dict": state, "optimizer": {"state": {0: {}}}}, path),
    "bystanders": lambda state, path: torch.save(
        {"state_dict": state, "best": np.float32(0.5), "losses": np.ones(3), "to": Path("a"), "at": datetime.now()},
        path,
    ),
    "training": lambda state, path: torch.save(
        {"ema": new_model().state_dict(), "state_dict": wrapped(state, "module."), "args": argparse.Namespace(lr=1)},
        path,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_round_trip_changes_no_value(run, state, prefix, tmp_path, form):
    FORMS[form](state, tmp_path / "in.bin")
    notes = ["ordered by name"] * (form in ("safetensors", "parallel"))
    imported = json.loads(run("import", tmp_path / "in.bin", "--json", notes=notes))
    assert [layer["name"] for layer in imported] == [f"{prefix}.1", f"{prefix}.2.0"]
    for file, load in [("out.pt", torch.load), ("out.safetensors", load_file)]:
        assert "Exported 2 layers" in run("export", "-o", tmp_path / file)
        exported = load(tmp_path / file)
        assert new_model().load_state_dict(exported, strict=False) == (["0.weight", "0.bias"], [])
        torch.testing.assert_close(exported, {key: state[key] for key in exported}, rtol=0, atol=0)


def test_a_sorted_checkpoint_claims_no_order_and_leaves_a_known_one(run, http, prefix, tmp_path):
    def state_of(*names):
        return torch.nn.ModuleDict({name: torch.nn.BatchNorm1d(1) for name in names}).state_dict()

    def order():
        return [x["name"].removeprefix(f"{prefix}.") for x in http.get(f"/v1/models/{prefix}").json()["layers"]]

    save_file(state_of("stem", "b2", "b10"), path := tmp_path / "in.safetensors")
    run("import", path, notes=["ordered by name"])
    assert order() == ["b2", "b10", "stem"]
    torch.save(state_of("stem", "b2", "b10"), tmp_path / "declared.pt")
    torch.save(load_file(path), tmp_path / "converted.pt")
    for file in (tmp_path / "declared.pt", path, tmp_path / "converted.pt"):
        run("import", file)
        assert order() == ["stem", "b2", "b10"]
    save_file(state_of("a", "b2"), path)
    run("import", path, notes=["new ones come last", "unchanged: 2 layers"])
    assert order() == ["stem", "b2", "b10", "a"]


def test_an_export_says_when_its_name_misleads_or_it_cannot_come_back(run, new_layer, prefix, tmp_path):
    new_layer(1, f"{prefix}.bn")
    for suffix in ("keras", "h5"):
        run("export", "-o", path := tmp_path / f"out.{suffix}", notes=["holds a PyTorch state dict"])
        assert "bn.bias" in torch.load(path)
    for suffix in ("json", "npz"):
        run("export", "-o", path := tmp_path / f"out.{suffix}")
        assert "cannot be imported again" in run("import", path, fails=True)


def test_settings_and_an_old_checkpoint_without_counters(run, state, http, prefix, tmp_path):
    torch.save({key: value for key, value in state.items() if "tracked" not in key}, tmp_path / "in.pt")
    assert "Imported 2 layers" in run("import", tmp_path / "in.pt", "--eps", 1e-3, "--momentum", "none")
    layer = HttpLayer(http, f"{prefix}.1").document()
    assert (layer["config"]["eps"], layer["config"]["averaging"], layer["num_batches_tracked"]) == (
        1e-3,
        "cumulative",
        0,
    )
    assert layer["running_var"] == state["1.running_var"].tolist()


def test_an_averaged_counter_is_rounded(run, state, http, prefix, tmp_path):
    torch.save(state | {"1.num_batches_tracked": torch.tensor(10.6)}, tmp_path / "in.pt")
    run("import", tmp_path / "in.pt")
    assert HttpLayer(http, f"{prefix}.1").document()["num_batches_tracked"] == 11


def test_a_module_named_module_keeps_its_name(run, state, stored, prefix, tmp_path):
    torch.save(wrapped(state, "module.") | {"head.weight": torch.ones(1)}, tmp_path / "in.pt")
    run("import", tmp_path / "in.pt")
    assert stored() == [f"{prefix}.module.1", f"{prefix}.module.2.0"]


def test_several_models_need_a_choice(run, state, http, prefix, tmp_path):
    torch.save({"student": new_model().state_dict(), "teacher": {"net": state}}, path := tmp_path / "in.pt")
    assert "['student', 'teacher/net']; choose one with --key" in run("import", path, fails=True)
    assert "under 'other'" in run("import", path, "--key", "other", fails=True)
    run("import", path, "--key", "teacher/net")
    assert HttpLayer(http, f"{prefix}.1").document()["weight"] == state["1.weight"].tolist()


@pytest.mark.parametrize("form", ["plain", "safetensors", "legacy"])
def test_a_truncated_file_is_refused_wherever_it_ends(run, state, stored, tmp_path, form):
    FORMS[form](state, path := tmp_path / "in.bin")
    whole = path.read_bytes()
    for length in [*range(10, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        assert "truncated" in run("import", path, fails=True)
    assert stored() == []


def flip_a_bit(state, path):
    torch.save(state, path)
    content = bytearray(path.read_bytes())
    content[content.index(state["1.running_var"].numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda state, path: None, "No such file"),
        (lambda state, path: path.mkdir(), "Is a directory"),
        (lambda state, path: path.touch(), "is empty"),
        (lambda state, path: path.write_text("a,b\n1,2\n"), "neither safetensors nor"),
        (lambda state, path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (flip_a_bit, "checksum"),
        (lambda state, path: torch.save(state, path, pickle_protocol=4), "pickle_protocol=4"),
        (lambda state, path: torch.save(new_model(), path), "could run code"),
        (lambda state, path: torch.save({"state_dict": state, "lr": Fraction(1)}, path), "'fractions.Fraction'"),
        (lambda state, path: torch.save(torch.ones(1), path), "no BatchNorm"),
        (lambda state, path: torch.save(state | {"2.0.running_var": -torch.ones(4)}, path), "'2.0.running_var'"),
        (lambda state, path: torch.save(state | wrapped(state, "no way"), path), "no way"),
    ],
)
def test_a_bad_file_names_its_cause_and_stores_nothing(run, state, stored, tmp_path, save, cause):
    save(state, path := tmp_path / "in\x1b[2J.pt")
    message = run("import", path, fails=True)
    assert cause in message and "\x1b" not in message
    assert stored() == []


def test_a_conflict_in_the_last_layer_stops_the_first(run, state, stored, new_layer, prefix, tmp_path):
    new_layer(9, f"{prefix}.2.0")
    torch.save(state, tmp_path / "in.pt")
    assert "num_features" in run("import", tmp_path / "in.pt", fails=True)
    assert stored() == [f"{prefix}.2.0"]


def test_export_of_a_snapshot(run, new_layer, prefix, tmp_path):
    layer = new_layer(1, f"{prefix}.bn")
    ok(layer.put("snapshots/prod"), 201)
    ok(layer.put("state", {"bias": [5.0]}))
    assert json.loads(run("export", "-o", tmp_path / "out.pt", "--snapshot", "prod", "--json"))["modules"] == ["bn"]
    assert torch.load(tmp_path / "out.pt")["bn.bias"].tolist() == [0]


def test_a_failed_export_leaves_the_old_file(run, new_layer, prefix, tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (output := tmp_path / "out.pt").write_text("old")
    assert "no layer" in run("export", "-o", output, fails=True)
    new_layer(1, f"{prefix}.bn")
    assert "no snapshot" in run("export", "-o", output, "--snapshot", "absent", fails=True)
    assert "No such file" in run("export", "-o", tmp_path / "absent" / "out.pt", fails=True)
    assert "Is a directory" in run("export", "-o", tmp_path, fails=True)
    monkeypatch.setattr(os, "fsync", disk_full)
    assert "No space left" in run("export", "-o", output, fails=True)
    assert ([*tmp_path.iterdir()], output.read_text()) == ([output], "old")


def test_resnet18(run, http, prefix, tmp_path, rng):
    path = hub_file("timm/resnet18.a1_in1k", "model.safetensors")
    original = load_file(path)
    layers = json.loads(run("import", path, "--json", notes=["ordered by name"]))
    assert len(layers) == 20
    for layer in layers:
        module = layer["name"].removeprefix(f"{prefix}.")
        vectors = [
            original[f"{module}.{field}"].double() for field in ("running_mean", "running_var", "weight", "bias")
        ]
        x = rng.normal(size=(2, layer["num_features"], 3, 3))
        expected = torch.nn.functional.batch_norm(torch.from_numpy(x), *vectors)
        assert_close(HttpLayer(http, layer["name"]).output("infer", x), expected, 1e-10)
        assert_close(HttpLayer(http, layer["name"]).output("infer", x.astype(np.float32)), expected, 1e-4)
    run("export", "-o", tmp_path / "out.safetensors")
    exported = load_file(tmp_path / "out.safetensors")
    assert len(exported) == 100
    torch.testing.assert_close(exported, {key: original[key] for key in exported}, rtol=0, atol=0)
