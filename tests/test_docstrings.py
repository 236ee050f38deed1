"""Every public function and class explains its parameters and shows a call, and each of those calls is run."""

import ast
import asyncio
import doctest
import inspect
import re
import uuid

import numpy as np
import onnx.parser
import pandas as pd
import pytest
import torch

import bn_client
import bn_client.onnx
import bn_client.sklearn
import bn_client.torch
import bn_engine
from bn_core.profile.part import Part
from bn_engine import Engine, writes
from tests.support.programs import eventually

PACKAGES = [bn_client, bn_client.torch, bn_client.onnx, bn_client.sklearn, bn_engine, writes]
# Users get these from a function, and never call their constructors.
MADE_FOR_THE_USER = {"Follower", "LocalLayer", "Summary", "WatchedSession", "Watcher"}
# Only torch and the profiles call these, through a base class.
HOOKS = {"extra_repr", "named_modules"} | {name for name in vars(Part) if not name.startswith("_")}
# Each docstring gets layers of its own on the shared server, by a suffix to these names.
LAYER_NAME = re.compile(r"""(?<=["'])(sensors|features|cnn|graph)(?=["'.])""")

ROWS = np.tile([[1.0, 10.0], [3.0, 30.0]], (50, 1))
FRAME = pd.DataFrame(ROWS, columns=["heat", "load"]).assign(site=["a", "b"] * 50)
GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
tiny (float[N, 2] x) => (float[N, 2] y) <float[2] one = {1, 1}, float[2] zero = {0, 0}> {
    y = BatchNormalization(x, one, zero, zero, one)
}
"""


def methods_of(cls):
    for name, method in inspect.getmembers(cls, inspect.isroutine):
        home = getattr(method, "__module__", None) or ""
        is_ours = home == Engine.__module__ if cls is Engine else home.startswith("bn_")
        if is_ours and not name.startswith("_") and name not in HOOKS:
            yield name, method


def public_objects():
    """A function that several classes or packages share is listed once, under the first."""
    found = {}
    for package in PACKAGES:
        for name in package.__all__:
            value, label = getattr(package, name), f"{package.__name__}.{name}"
            if inspect.isclass(value) or inspect.isfunction(value):
                found.setdefault(value, pytest.param(package, value, id=label))
            for method_name, method in methods_of(value) if inspect.isclass(value) else ():
                function = inspect.unwrap(getattr(method, "__func__", method))
                found.setdefault(function, pytest.param(package, function, id=f"{label}.{method_name}"))
    return list(found.values())


def parameters_of(value):
    if inspect.isclass(value):
        inherits_its_fields = issubclass(value, bn_client.BatchNormError) and "__init__" not in vars(value)
        if inherits_its_fields or value.__name__ in MADE_FOR_THE_USER:
            return set()
        return set(inspect.signature(value).parameters) - {"document"}
    names = list(inspect.signature(value).parameters)
    return set(names[1:] if names[:1] in (["self"], ["cls"], ["session"]) else names)


PUBLIC = public_objects()


@pytest.mark.parametrize(("package", "value"), PUBLIC)
def test_a_docstring_explains_each_parameter_and_shows_a_call(package, value):
    text = inspect.cleandoc(value.__doc__ or "")
    assert doctest.DocTestParser().get_examples(text)
    assert text.splitlines()[0].endswith(".")
    entries = re.findall(r"^    ([\w*, ]+): \S", text, re.MULTILINE)
    explained = {name.strip(" *") for entry in entries for name in entry.split(",")}
    assert parameters_of(value) <= explained
    if not inspect.isclass(value):
        assert explained <= parameters_of(value)


@pytest.fixture(scope="module")
def incident(server):
    """Opening one takes seconds, so the examples share it. They show nothing that accepting it changes."""
    name, noise = f"gauges-{uuid.uuid4().hex}", np.random.default_rng(0).normal(size=(12_000, 2))
    history = pd.DataFrame(noise, columns=["heat", "load"]).assign(when=np.arange(len(noise)) // 300 * 2)
    with bn_client.Client(server.url) as client:
        client.fit(name, history, time="when", step=2)
        client.infer(name, history[["heat", "load"]][:300].assign(heat=np.nan))
        return eventually(lambda: client.incidents(name))[0]


@pytest.fixture
def client(server, monkeypatch):
    monkeypatch.setenv("BN_URL", server.url)
    monkeypatch.delenv("BN_API_KEY", raising=False)
    with bn_client.Client() as client:
        yield client


@pytest.fixture
def engine(tmp_path):
    with Engine(tmp_path / "given.db") as engine:
        yield engine


def given(package, text, suffix, fixture):
    """Make what the packages' docstrings promise, as far as this text uses it."""
    home = bn_engine if package is writes else package
    names = {name: getattr(home, name) for name in home.__all__} | {"np": np, "rows": ROWS.copy()}
    if home is bn_engine:
        engine, name = fixture("engine"), f"sensors{suffix}"
        engine.create(name, num_features=2, averaging="exact", scaling="standard", variance="biased")
        engine.observe(name, ROWS)
        engine.commit(writes.snapshot(name, "prod"))
        return names | {"engine": engine}
    client = fixture("client")
    names |= {"client": client, "frame": FRAME.copy(), "X": FRAME[["heat", "load"]], "torch": torch}
    if "sensors" in text:
        client.fit(f"sensors{suffix}", FRAME, variance="biased", snapshot="prod")
    if "incident." in text:
        names["incident"] = fixture("incident")
    if "cnn" in text or home is bn_client.torch:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3), torch.nn.BatchNorm2d(2)).eval()
            names |= {"model": model, "images": torch.randn(64, 3, 8, 8)}
        bn_client.torch.publish(model, client, f"cnn{suffix}", snapshot="prod", baseline=[names["images"]])
    if home is bn_client.onnx:
        onnx.save(onnx.parser.parse_model(GRAPH), "model.onnx")
        names["feed"] = {"x": ROWS[:64].astype(np.float32)}
        bn_client.onnx.publish("model.onnx", client, f"graph{suffix}")
    return names


def run_awaiting(source, names):
    """Run an example as `python -m asyncio` would. doctest alone cannot await."""
    asyncio.run(eval(compile(source, "<example>", "single", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names))


@pytest.mark.parametrize(("package", "value"), [*PUBLIC, pytest.param(bn_engine, bn_engine, id="bn_engine")])
def test_an_example_gives_what_it_shows(package, value, client, request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    suffix = f"-{uuid.uuid4().hex}"
    text = LAYER_NAME.sub(rf"\1{suffix}", value.__doc__ or "")
    test = doctest.DocTestParser().get_doctest(text, {}, value.__name__, None, 0)
    code = "".join(example.source for example in test.examples)
    test.globs |= given(package, code, suffix, request.getfixturevalue) | {"run_awaiting": run_awaiting}
    for example in test.examples:
        if "await " in example.source:
            example.source = f"run_awaiting({example.source!r}, globals())\n"
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    if runner.run(test, out=report.append).failed:
        pytest.fail("".join(report), pytrace=False)
