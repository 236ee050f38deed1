"""`export` and then `import` gives the same layers."""

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

from bn_client import Client

ROWS = pd.DataFrame({"age": [30.0, 41, 57], "tiny": [1e-4, 2e-4, 4e-4], "same": [5.0, 5, 5]})


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client


def moved(client, run, prefix, file):
    run("export", "-o", file)
    client.delete_model(prefix)
    run("import", file)


@pytest.mark.parametrize("suffix", ["safetensors", "pt", "onnx"])
def test_a_moved_layer_has_its_config_its_counts_and_its_answers(client, run, prefix, tmp_path, suffix):
    client.fit(prefix, ROWS)
    client.create(f"{prefix}.last", num_features=2, axis=-1, eps=0.5, momentum=0.3, affine=False)
    client.train(f"{prefix}.last", np.arange(12.0).reshape(2, 3, 2))
    before, answer = client.get_model(prefix).layers, client.infer(prefix, ROWS[["tiny", "same", "age"]])
    moved(client, run, prefix, tmp_path / f"layers.{suffix}")
    for old, new in zip(before, client.get_model(prefix).layers, strict=True):
        changing = {"version", "created_at", "updated_at", "baseline_version"}
        assert {field for field in old.document if old.document[field] != new.document.get(field)} <= changing
    pd.testing.assert_frame_equal(client.infer(prefix, ROWS[["tiny", "same", "age"]]), answer)


@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
def test_torch_loads_the_file_and_gives_the_same_output(client, run, prefix, tmp_path, suffix):
    client.fit(prefix, ROWS)
    run("export", "-o", file := tmp_path / f"layer.{suffix}")
    module = torch.nn.BatchNorm1d(3, dtype=torch.float64).eval()
    module.load_state_dict(torch.load(file) if suffix == "pt" else safetensors.torch.load_file(file))
    np.testing.assert_allclose(module(torch.tensor(ROWS.to_numpy())).detach(), client.infer(prefix, ROWS), atol=1e-9)


def test_edited_tensors_are_imported_as_they_are_with_a_note(client, run, prefix, tmp_path):
    client.fit(prefix, ROWS[["age"]])
    run("export", "-o", file := tmp_path / "layer.pt")
    state_dict = torch.load(file)
    state_dict["running_mean"] += 1
    torch.save(state_dict, file)
    client.delete_model(prefix)
    run("import", file, notes=["the tensors have changed since the export"])
    assert client.get(prefix).running_mean == pytest.approx(ROWS.age.mean() + 1)


def test_a_plain_export_of_a_keyed_table_gives_its_keyed_answers(client, run, prefix, tmp_path):
    rows = pd.DataFrame({"k": "a", "x": np.arange(40.0)})
    client.fit(prefix, pd.concat([rows, rows.assign(k="b", x=rows.x * 9)]), by="k", scaling="batchnorm")
    client.put_state(prefix, weight=[10], bias=[100])
    client.patch(prefix, eps=50.0)
    run("export", "-o", tmp_path / "table.npz")
    with np.load(tmp_path / "table.npz") as exported, client.local(prefix, by="k") as local:
        np.testing.assert_allclose(rows.x * exported["a.scale"] + exported["a.shift"], local.infer(rows).x)
