"""ONNX, Keras, JSON and npz, with ONNX Runtime and Keras as the oracles."""

import json
import os
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from torch import nn

from bn_cli import main
from bn_client import Client

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client


@pytest.fixture(scope="module")
def keras():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    return keras


def run_onnx(path, **inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)


def exported(model, path, x, **options):
    torch.onnx.export(model.eval(), (x,), path, input_names=["x"], dynamo=False, **options)
    return path


def test_onnx_nodes_come_in_and_go_back(run, client, prefix, tmp_path):
    # Untrained layers are equal, so the exporter lets them share their tensors.
    model = nn.Sequential(nn.BatchNorm2d(3, eps=0.01, momentum=0.3), nn.Tanh(), nn.BatchNorm2d(3), nn.BatchNorm2d(3))
    model[0](x := torch.randn(4, 3, 2, 2) + 1)
    run("import", path := exported(model, tmp_path / "model.bin", x))

    def through_the_service():
        first = client.infer(f"{prefix}.0", x).tanh()
        return client.infer(f"{prefix}.3", client.infer(f"{prefix}.2", first))

    assert [client.get(f"{prefix}.0").config[field] for field in ("eps", "momentum")] == [0.01, 0.3]
    np.testing.assert_allclose(through_the_service(), run_onnx(path, x=x.numpy())[0], atol=1e-6)
    client.put_state(f"{prefix}.2", running_mean=[1, 2, 3], running_var=[4, 5, 6])
    client.patch(f"{prefix}.3", eps=0.5)
    run("export", "--into", path, "-o", changed := tmp_path / "changed.onnx")
    onnx.checker.check_model(changed, full_check=True)
    np.testing.assert_allclose(through_the_service(), run_onnx(changed, x=x.numpy())[0], atol=1e-6)
    assert [layer["name"] for layer in json.loads(run("import", changed, "--json"))] == [f"{prefix}.{n}" for n in "023"]
    assert "takes no --eps" in run("import", path, "--eps", 1, fails=True)
    path.write_bytes(path.read_bytes()[:200])
    assert "as ONNX" in run("import", path, fails=True)


def test_a_folded_model_is_called_so(run, tmp_path):
    path = exported(nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)), tmp_path / "m.onnx", torch.ones(1, 3, 2, 2))
    assert "folded into its convolutions" in run("import", path, fails=True)


def test_a_partly_folded_model_takes_no_statistics_unasked(run, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU(), nn.BatchNorm2d(3))
    model(x := torch.randn(2, 3, 2, 2))
    folded, out = exported(model, tmp_path / "folded.onnx", x), tmp_path / "out.onnx"
    whole = exported(model, tmp_path / "whole.onnx", x, do_constant_folding=False)
    assert "Imported 1 layer" in run("import", folded, notes=["folded into 1 convolution"])
    assert "do_constant_folding=False" in run("export", "--into", folded, "-o", out, fails=True)
    assert "Imported 2 layers" in run("import", whole)
    assert "no node for 1 layer" in run("export", "--into", folded, "-o", out, fails=True)
    assert not out.exists()
    assert "Exported 1 layer" in run("export", "--into", folded, "-o", out, "--partial", notes=["no node"])
    assert "Exported 2 layers" in run("export", "--into", whole, "-o", out)


def test_each_export_is_its_format_and_gives_the_services_output(run, client, prefix, tmp_path, rng):
    x = rng.normal(size=(5, 2))
    for name, affine in (("a", True), ("b", False)):
        client.create(f"{prefix}.{name}", 2, affine=affine, eps=0.25)
        client.put_state(
            f"{prefix}.{name}", running_mean=[0.1, 7], running_var=[2, 0.3], weight=[3, -1] if affine else None
        )
    for suffix in ("onnx", "JSON", "npz"):
        run("export", "-o", tmp_path / f"out.{suffix}")
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    outputs = run_onnx(tmp_path / "out.onnx", **{"a.input": x, "b.input": x})
    arrays, entries = np.load(tmp_path / "out.npz"), json.loads((tmp_path / "out.JSON").read_text())["layers"]
    for name, output, entry in zip("ab", outputs, entries, strict=True):
        folded = [x * arrays[f"{name}.scale"] + arrays[f"{name}.shift"], x * entry["scale"] + entry["shift"]]
        np.testing.assert_allclose([output, *folded], [client.infer(f"{prefix}.{name}", x)] * 3, rtol=1e-12)


def test_keras_layers_infer_and_train_as_keras_does(run, client, keras, prefix, tmp_path, rng):
    norm = keras.layers.BatchNormalization
    layers = {
        "first": norm(name="first"),
        "inner.across": norm(name="across", axis=1, epsilon=0.1, momentum=0.5, scale=False),
        "inner.plain": norm(name="plain", center=False, scale=False),
        "last": norm(name="last"),
    }
    first, across, plain, last = layers.values()
    inner = keras.Sequential([across, keras.layers.Dense(4), plain], name="inner")
    model = keras.Model(start := keras.Input((3, 4)), last(inner(first(start))))
    model.set_weights([rng.uniform(0.5, 2, weight.shape) for weight in model.get_weights()])
    model.save(path := tmp_path / "model.keras")
    assert "Imported 4 layers" in run("import", path)
    x = torch.from_numpy(rng.normal(size=(6, 3, 4)).astype(np.float32))
    for name, layer in layers.items():
        for call, training in ((client.infer, False), (client.train, True), (client.infer, False)):
            np.testing.assert_allclose(call(f"{prefix}.{name}", x), layer(x, training=training).detach(), atol=1e-5)


@pytest.mark.filterwarnings("ignore:You are saving a model that has not yet been built")
@pytest.mark.parametrize("settings", [{}, {"scale": False}, {"scale": False, "center": False}])
def test_keras_layers_that_the_file_does_not_describe_are_refused_with_advice_that_works(
    run, client, keras, prefix, tmp_path, settings
):
    class Block(keras.layers.Layer):
        def build(self, shape):
            self.other = keras.layers.LayerNormalization(name="a")
            self.own = keras.layers.BatchNormalization(name="within", epsilon=0.25, **settings)

        def call(self, x):
            return self.own(self.other(x))

    outer, block, path = keras.layers.BatchNormalization(name="outer"), Block(), tmp_path / "m.keras"
    keras.Sequential([keras.Input((4,)), outer, block]).save(path)
    message = run("import", path, fails=True)
    assert "custom layer ('within'" in message and "keras.Sequential(layers).save(FILE)" in message
    block.own.moving_mean.assign([1, 2, 3, 4])
    keras.Sequential([outer, block.own]).save(path)
    assert "Imported 2 layers" in run("import", path)
    layer = client.get(f"{prefix}.within")
    assert (layer.running_mean.tolist(), layer.config["eps"]) == ([1, 2, 3, 4], 0.25)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_keras_layers_in_half_precision(run, client, keras, prefix, tmp_path, dtype):
    norm = keras.layers.BatchNormalization(name="bn", dtype=dtype)
    model = keras.Sequential([keras.Input((2,)), norm])
    norm.moving_mean.assign([1.5, -3])
    model.save(tmp_path / "m.keras")
    run("import", tmp_path / "m.keras")
    assert client.get(f"{prefix}.bn").running_mean.tolist() == [1.5, -3]


@pytest.mark.parametrize("in_float32", [[], ["BatchNormalization"]], ids=["all in half", "behind casts"])
def test_onnx_in_half_precision_comes_in_and_goes_back(run, client, prefix, tmp_path, in_float32):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Tanh(), nn.BatchNorm1d(2))
    model(x := torch.randn(8, 2) + 1)
    path, options = exported(model, tmp_path / "m.onnx", x), {"keep_io_types": True, "force_fp16_initializers": True}
    half = convert_float_to_float16(onnx.load(path), op_block_list=in_float32, **options)
    OnnxModel.graph_topological_sort(half.graph)
    onnx.save(half, path)
    run("import", path)
    assert client.get(f"{prefix}.0").running_mean.tolist() == model[0].running_mean.half().tolist()
    client.put_state(f"{prefix}.2", running_mean=[1, 2])
    run("export", "--into", path, "-o", changed := tmp_path / "changed.onnx")
    expected = client.infer(f"{prefix}.2", client.infer(f"{prefix}.0", x).tanh())
    np.testing.assert_allclose(run_onnx(changed, x=x.numpy())[0], expected, atol=0.02)
    assert [layer["name"] for layer in json.loads(run("import", changed, "--json"))] == [f"{prefix}.{n}" for n in "02"]


def test_an_onnx_layer_trains_with_the_biased_variance_unless_it_exists_with_the_other(run, client, prefix, tmp_path):
    path = exported(nn.Sequential(nn.BatchNorm1d(1)), tmp_path / "m.onnx", torch.ones(2, 1))
    run("import", path)
    client.train(f"{prefix}.0", [[0.0], [2.0]])
    assert client.get(f"{prefix}.0").running_var == pytest.approx([1])
    client.delete(f"{prefix}.0")
    client.create(f"{prefix}.0", 1)
    run("import", path, notes=["biased variance"])


def test_a_missing_library_is_named(run, client, prefix, tmp_path, monkeypatch):
    client.create(prefix, 1)
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "pip install 'batchnorm-service[onnx]'" in run("export", "-o", tmp_path / "out.onnx", fails=True)


def test_commands_take_a_whole_model(client, server, prefix, capsys):
    def command(name, *arguments):
        status = main([name, prefix, *arguments, "--model", "--url", server.url])
        return status, "".join(capsys.readouterr())

    client.put_model(prefix, [{"name": name, "config": {"num_features": 1}} for name in "ba"])
    assert command("snapshot", "prod") == (0, f"Snapshot prod of {prefix} holds 2 layers.\n")
    client.put_state(f"{prefix}.a", bias=[1])
    assert (command("rollback", "1")[0], command("rollback", "prod")[0], client.get(f"{prefix}.a").bias) == (1, 0, [0])
    assert "snapshots  prod" in command("show")[1]
    assert (command("delete")[0], command("delete", "--force")[0], client.models(prefix)) == (1, 0, [])
