"""bn_client.onnx, with ONNX Runtime and the torch model as the oracles."""

import subprocess
import sys
import uuid

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from torch import nn

import bn_client.torch
from benchmarks.models.footage import BUGS
from benchmarks.models.graphs import FORMS, export
from bn_client import InvalidInput, NotFound
from bn_client.onnx import publish, watch, watching
from bn_client.watch import sampling
from examples.photos import SPOILERS
from tests.support.photos import network, photos

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

NEVER = 3600


@pytest.fixture
def prefix():
    return uuid.uuid4().hex


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    blocks = [[nn.Conv2d(i, 8, 3, bias=False), nn.BatchNorm2d(8, momentum=1.0), nn.ReLU()] for i in (3, 8, 8)]
    model = nn.Sequential(*(module for block in blocks for module in block), nn.Conv2d(8, 2, 1))
    model(images(200))
    return model.eval()


@pytest.fixture(scope="module")
def files(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    return {form: export(model, form, images(64), folder) for form in FORMS}


def images(rows):
    return torch.randn(rows, 3, 8, 8)


def feeds(x, size=16):
    return [{"x": batch.numpy()} for batch in x.split(size)]


@pytest.mark.parametrize("form", FORMS)
def test_outputs_stay_as_they_are_and_the_moments_are_the_torch_models(client, model, files, prefix, form):
    layers = publish(files[form], client, prefix, snapshot="prod", baseline=feeds(images(200)))
    x, plain = 0.5 * images(64) + 1, onnxruntime.InferenceSession(files[form])
    with watch(files[form], client, prefix, snapshot="prod", source="cam7") as session:
        assert session.get_inputs()[0].name == "x"
        for feed in feeds(x):
            np.testing.assert_array_equal(session.run(None, feed), plain.run(None, feed))
    assert len(layers) == 3 and session.last_error is None
    for depth, layer in zip((1, 4, 7), layers, strict=True):
        var, mean = torch.var_mean(model[: depth + (form != "unfolded")](x).detach(), (0, 2, 3), correction=0)
        seen = [(channel.mean, channel.var) for channel in client.drift(layer.name).channels]
        np.testing.assert_allclose(seen, torch.stack([mean, var], 1), atol=0.05 if form == "int8" else 1e-5)
    [source] = client.model_drift(prefix).sources
    assert (source.source, source.samples, source.kind) == ("cam7", 64, "input")


def test_an_unfolded_graph_has_the_torch_models_layers(client, model, files, prefix):
    theirs = bn_client.torch.publish(model, client, prefix)
    ours = publish(onnx.load(files["unfolded"]), client, prefix)
    assert [(x.name, x.running_var.tolist()) for x in ours] == [(x.name, x.running_var.tolist()) for x in theirs]


def test_folding_that_leaves_no_trace_is_watched_too(client, model, prefix, tmp_path):
    fused = [[nn.utils.fuse_conv_bn_eval(model[at], model[at + 1]), nn.ReLU()] for at in (0, 3, 6)]
    headed = nn.Sequential(*(x for block in fused for x in block), nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 2, 1))
    path = export(headed, "folded", images(2), tmp_path)
    assert len(publish(path.read_bytes(), client, prefix, baseline=feeds(images(40)))) == 3


def test_batchnorm_that_keras_spells_out_is_watched_on_the_last_axis(client, prefix, rng):
    steps = zip(("Sub", "Mul", "Add"), "xab", "aby", strict=True)
    nodes = [helper.make_node(operator, [read, "c"], [made], operator) for operator, read, made in steps]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 5, 4])] for name in "xy"]
    graph = helper.make_graph(nodes, "keras", *ends, [numpy_helper.from_array(np.ones((1, 1, 4), np.float32), "c")])
    spelt_out = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    x = rng.normal(range(4), 1, (40, 5, 4)).astype(np.float32)
    [layer] = publish(spelt_out, client, prefix, baseline={"x": x})
    np.testing.assert_allclose([layer.running_mean, layer.running_var], [x.mean((0, 1)), x.var((0, 1))], atol=1e-5)


def test_a_sample_covers_each_camera_and_the_rest_is_counted(client, files, prefix, monkeypatch):
    publish(files["folded"], client, prefix, baseline=feeds(images(40)))
    [feed], calls, report = feeds(images(1)), [], client.model_moments
    monkeypatch.setattr(client, "model_moments", lambda *x, **more: calls.append(more) or report(*x, **more))
    with watch(files["folded"], client, prefix, sample=0.25, interval=NEVER) as session:
        for turn in range(400):
            with session.source(f"cam{turn % 4}"):
                session.run(None, feed)
    measured = {each.source: each.samples for each in client.model_drift(prefix).sources}
    assert all(20 <= rows <= 30 for rows in measured.values())
    assert {x["source"]: x["unmeasured"] + measured[x["source"]] for x in calls} == dict.fromkeys(measured, 100)


def test_what_waits_is_bounded_and_is_a_copy(client, files, prefix, monkeypatch):
    publish(files["unfolded"], client, prefix)
    [feed] = feeds(images(16))
    monkeypatch.setattr(watching, "_MOST_BYTES", 2 * feed["x"].nbytes)
    with watch(files["unfolded"], client, prefix, interval=NEVER) as session:
        for _ in range(50):
            session.run(None, feed)
        feed["x"][:] = np.nan
    assert 16 < client.model_drift(prefix).samples <= 4 * 16
    assert not any(session.rows_skipped.values())


def test_sources_that_come_and_go_are_forgotten(client, files, prefix, monkeypatch):
    publish(files["unfolded"], client, prefix)
    [feed] = feeds(images(1))
    for module in (watching, sampling):
        monkeypatch.setattr(module, "MOST_SOURCES", 4)
    with watch(files["unfolded"], client, prefix, sample=0.01, interval=NEVER) as session:
        for number in range(12):
            with session.source(f"cam{number}"):
                session.run(None, feed)
        assert 0 < len(session._rows) <= 4 >= len(session._sampler.sources())


def test_an_incident_of_a_folded_graph_leads_to_a_diagnosis(client, model, files, prefix):
    normal, spoiled = images(200), 255 * images(64)
    publish(files["folded"], client, f"{prefix}-onnx", baseline=feeds(normal))
    with pytest.raises(NotFound, match=r"folded ONNX graph.*publish this model under a name of its own"):
        bn_client.torch.diagnose(model, spoiled, client, f"{prefix}-onnx")
    bn_client.torch.publish(model, client, prefix, baseline=normal)
    assert bn_client.torch.diagnose(model, spoiled, client, prefix).cause == "scaling"


def test_nan_is_missing_and_other_ways_to_run_say_that_they_are_not_watched(client, files, prefix):
    publish(files["folded"], client, prefix, baseline=feeds(images(200)))
    x = images(128)
    x[:32] = torch.nan
    with watch(files["folded"], client, prefix) as session:
        for feed in feeds(x):
            session.run(None, feed)
        with pytest.warns(UserWarning, match="not watched"):
            assert callable(session.run_with_iobinding)
    drift = client.model_drift(prefix)
    assert (drift.drifted, drift.layers[0].document["reasons"]) == (True, ["missing"])


def test_what_cannot_be_watched_is_refused_in_words(client, files, prefix, tmp_path):
    plain = export(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), "folded", torch.ones(2, 4), tmp_path)
    quantization.quantize_dynamic(files["folded"], dynamic := tmp_path / "dynamic.onnx")
    (damaged := tmp_path / "damaged.onnx").write_bytes(files["folded"].read_bytes()[:300])
    for path, cause in ((plain, "embeddings with a local layer"), (dynamic, "QDQ"), (damaged, "cannot be read")):
        for call in (publish, watch):
            with pytest.raises(InvalidInput, match=cause):
                call(path, client, prefix)
    for baseline, cause in (
        (None, "give baseline="),
        ([], "no batch"),
        ([images(40).numpy()], "maps the inputs' names"),
        ([{"y": images(40).numpy()}], "refuses a feed"),
        (feeds(images(40) / 0), "not finite"),
    ):
        with pytest.raises(InvalidInput, match=cause):
            publish(files["folded"], client, prefix, baseline=baseline)
    with pytest.raises(InvalidInput, match="sample"):
        watch(files["folded"], client, prefix, sample=0)
    assert client.models(prefix) == []


def test_it_works_without_torch(server, files, prefix):
    script = f"""
import sys
sys.modules["torch"] = None
import numpy as np
from bn_client import Client
from bn_client.onnx import publish, watch
client, feed = Client({server.url!r}), {{"x": np.random.randn(40, 3, 8, 8).astype("f")}}
publish({str(files["int8"])!r}, client, {prefix!r}, baseline=[feed])
with watch({str(files["int8"])!r}, client, {prefix!r}) as session:
    session.run(None, feed)
print(client.model_drift({prefix!r}).samples)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "40\n"


@pytest.mark.slow
def test_a_pretrained_graph_gets_the_torch_models_verdicts(client, prefix, tmp_path):
    model, normal, clean = network(), photos(256, 0), photos(128, 1)
    cases = {"clean": clean, "haze": photos(128, 1, SPOILERS["haze"]), "rotated": BUGS["rotated by 90°"][1](clean)}
    bn_client.torch.publish(model, client, prefix, baseline=normal.split(32))
    path = export(model, "folded", normal, tmp_path)
    assert len(publish(path, client, f"{prefix}-onnx", baseline=feeds(normal))) == len(client.get_model(prefix).layers)
    with bn_client.torch.watch(model, client, prefix) as watcher, watch(path, client, f"{prefix}-onnx") as session:
        for case, x in cases.items():
            with watcher.source(case), session.source(case):
                model(x)
                session.run(None, {"x": x.numpy()})
    theirs, ours = ({x.source: x.kind for x in client.model_drift(name).sources} for name in (prefix, f"{prefix}-onnx"))
    assert ours == theirs
    assert (ours["clean"], ours["haze"], bool(ours["rotated"])) == (None, "input", True)


def test_the_default_exporters_graph_is_watched_at_every_fold(client, prefix, tmp_path):
    blocks = [[nn.Conv2d(3, 3, 1, bias=depth > 0), nn.BatchNorm2d(3), nn.ReLU()] for depth in range(3)]
    head = [nn.Conv2d(3, 2, 1), nn.Flatten(), nn.Linear(128, 5), nn.BatchNorm1d(5)]
    model = nn.Sequential(*(module for block in blocks for module in block), *head)
    model(x := images(40))
    torch.onnx.export(model.eval(), (x,), path := tmp_path / "m.onnx", input_names=["x"], verbose=False)
    layers = publish(path, client, prefix, baseline=feeds(x, 40))
    assert [layer.config["num_features"] for layer in layers] == [3, 3, 3, 5]


def graph_with_a_table(folder):
    """Its largest input is no batch, and its weights are in a file of their own."""
    vectors = [numpy_helper.from_array(np.ones(2, "f"), name) for name in ("gamma", "beta", "mean", "var")]
    nodes = [
        helper.make_node("ReduceMean", ["table"], ["level"], keepdims=0),
        helper.make_node("Add", ["level", "x"], ["sum"]),
        helper.make_node("BatchNormalization", ["sum", "gamma", "beta", "mean", "var"], ["y"], "norm"),
    ]
    shapes = {"table": [500, 3], "x": ["rows", 2], "y": ["rows", 2]}
    *inputs, output = (helper.make_tensor_value_info(name, TensorProto.FLOAT, own) for name, own in shapes.items())
    graph = helper.make_graph(nodes, "g", inputs, [output], vectors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, size_threshold=0)
    return folder / "m.onnx"


@pytest.mark.parametrize("wrap", [np.asarray, onnxruntime.OrtValue.ortvalue_from_numpy, np.ndarray.tolist])
def test_the_rows_that_a_sample_leaves_out_are_the_batchs(client, prefix, tmp_path, monkeypatch, wrap):
    path, unmeasured, send = graph_with_a_table(tmp_path), [], client.model_moments
    monkeypatch.setattr(client, "model_moments", lambda *x, **y: unmeasured.append(y["unmeasured"]) or send(*x, **y))
    assert publish(path, client, prefix)[0].running_var.tolist() == [1, 1]
    with watch(path, client, prefix, sample=0.2, interval=NEVER) as session:
        for _ in range(20):
            session.run(None, {"table": wrap(np.ones((500, 3), "f")), "x": wrap(np.ones((4, 2), "f"))})
    assert 0 < sum(unmeasured) == 80 - client.model_drift(prefix).samples
