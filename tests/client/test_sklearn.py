import copy
import io
import pickle
import socket

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from sklearn.utils.validation import validate_data

from bn_client import Client, Conflict, InvalidInput, Unreachable
from bn_client.sklearn import LocalScaler, RemoteScaler, publish
from bn_client.torch import download, load
from tests.support.api import unique_name
from tests.support.programs import eventually


@pytest.fixture
def frame(rng):
    return pd.DataFrame({"tiny": rng.normal(0, 1e-9, 90), "flat": 0.1, "big": rng.normal(1e9, 1e3, 90)})


@pytest.mark.parametrize(
    "options", [{}, {"with_mean": False}, {"with_std": False}, {"with_mean": False, "with_std": False}]
)
def test_a_published_scaler_answers_as_it_does(client, frame, options):
    scaler = StandardScaler(**options).fit(frame)
    publish(scaler, client, name := unique_name(), baseline=frame)
    np.testing.assert_allclose(client.infer(name, frame * 1.5, record=False), scaler.transform(frame * 1.5), rtol=1e-9)
    assert client.compare(name, frame).against == "baseline" and not client.compare(name, frame).drifted


def test_it_works_in_pipelines_and_never_writes(client, server, frame):
    scaler, name, y = StandardScaler().fit(frame), unique_name(), frame.big
    version = publish(scaler, client, name).version
    client.snapshot(name, "prod")
    remote, table = RemoteScaler(name, url=server.url, snapshot="prod"), frame.assign(other=1.0)
    columns = ColumnTransformer([("scaled", remote, ["big", "flat", "tiny"])], verbose_feature_names_out=False)
    expected = scaler.set_output(transform="pandas").transform(frame)[["big", "flat", "tiny"]]
    pd.testing.assert_frame_equal(clone(columns).set_output(transform="pandas").fit_transform(table), expected)
    pipeline = make_pipeline(columns, Ridge())
    assert min(cross_val_score(pipeline, table, y, cv=2, n_jobs=2)) > 0.99
    joblib.dump(pipeline.fit(table, y), file := io.BytesIO())
    file.seek(0)
    np.testing.assert_array_equal(joblib.load(file).predict(table), pipeline.predict(table))
    np.testing.assert_allclose(remote.fit(frame).inverse_transform(remote.transform(frame)), frame, rtol=1e-9)
    assert (client.get(name).version, client.drift(name).samples) == (version, 0)
    remote.set_params(record=True).fit_transform(frame), remote.transform(frame[:5])
    assert client.drift(name).samples == 5


def test_wrong_input_is_refused(client, server, frame):
    publish(scaler := StandardScaler().fit(frame), client, name := unique_name())
    with pytest.raises(TypeError, match=r"[Ss]parse"):
        RemoteScaler(name, server.url).fit(sparse.eye(3).tocsr())
    with pytest.raises(InvalidInput, match="sparse"):
        client.infer(name, sparse.eye(3))
    with pytest.raises(InvalidInput, match="huge"):
        RemoteScaler(name, server.url).fit(frame.rename(columns={"big": "huge"}))
    with pytest.raises(ValueError, match="30"):
        publish(scaler, client, f"{name}-2", baseline=frame[:5])
    assert len(client.layers(name)) == 1


def test_a_key_is_neither_pickled_nor_printed():
    scaler = RemoteScaler("x", api_key="hunter2")
    client = Client(
        "http://me:hunter2@127.0.0.1:1", "hunter2", retries=1, headers={"X-Token": "hunter2", "X-Team": "a"}
    )
    assert b"hunter2" not in pickle.dumps([scaler, client, copy.deepcopy(client)])
    assert "hunter2" not in repr(make_pipeline(scaler))
    assert (clone(scaler).api_key, pickle.loads(pickle.dumps(client)).url) == ("hunter2", "http://127.0.0.1:1")


def test_the_client_warns_once_of_unfitted_channels(client, recwarn):
    client.create(name := unique_name(), 2)
    for _ in range(2):
        client.infer(name, np.ones((1, 2)))
    assert ["2 of its channels" in str(warning.message) for warning in recwarn] == [True]


def test_torch_reproduces_a_standard_layer_or_refuses(client, frame):
    publish(scaler := StandardScaler().fit(frame.to_numpy()), client, name := unique_name())
    load(module := torch.nn.BatchNorm1d(3).double().eval(), client, name)
    x = frame.to_numpy() * 1.5
    np.testing.assert_allclose(module(torch.tensor(x)).detach(), scaler.transform(x), rtol=1e-9)
    with pytest.raises(Conflict, match="onnx"):
        download(client, name)


class OfAnyWidth(RemoteScaler):
    """The checks make up their own data, so each width needs a layer of its own."""

    def _call(self, operation, rows, **options):
        with Client(self.url) as client:
            client.create(name := f"{self.name}-{rows.shape[1]}", rows.shape[1], missing="skip", scaling="standard")
        return RemoteScaler(name, self.url)._call(operation, rows, **options)


class LocalOfAnyWidth(LocalScaler):
    def fit(self, X, y=None):
        width, name = validate_data(self, X, ensure_all_finite="allow-nan").shape[1], self.name
        with Client(self.url) as client:
            self.name = client.create(f"{name}-{width}", width, missing="skip", scaling="standard").name
        try:
            return super().fit(X, y)
        finally:
            self.name = name


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [OfAnyWidth, LocalOfAnyWidth])
def test_scikit_learns_own_checks(server, kind):
    results = check_estimator(kind(unique_name(), server.url), on_fail=None)
    assert [(x["check_name"], x["exception"]) for x in results if x["status"] == "failed"] == []
    assert {x["check_name"] for x in results if x["status"] != "passed"} <= {"check_array_api_input"}


def test_a_fitted_pipeline_keeps_its_answers_wherever_the_tag_moves(client, server, frame):
    name, table = unique_name(), frame.assign(other=1.0)
    client.fit(name, frame, snapshot="prod", variance="biased")
    local = LocalScaler(name, server.url, "prod")
    columns = ColumnTransformer([("scaled", local, ["big", "flat", "tiny"])], verbose_feature_names_out=False)
    expected = StandardScaler().set_output(transform="pandas").fit_transform(frame[["big", "flat", "tiny"]])
    pd.testing.assert_frame_equal(clone(columns).set_output(transform="pandas").fit_transform(table), expected)
    np.testing.assert_allclose(local.fit(frame).inverse_transform(local.fit_transform(frame)), frame, rtol=1e-9)
    pipeline = make_pipeline(columns, Ridge()).fit(table, frame.big)
    client.fit(name, frame * 3, replace=True, snapshot="prod")
    deployed = pickle.loads(pickle.dumps(pipeline))
    scaler = deployed[0].named_transformers_["scaled"].set_params(source="oslo")
    np.testing.assert_allclose(deployed.predict(table), Ridge().fit(expected, frame.big).predict(expected))
    scaler.layer_.close()
    assert (scaler.layer_.version, client.drift(name).samples, client.drift(name, source="oslo").samples) == (1, 90, 90)


def test_joblibs_workers_report_too(client, server, frame):
    name = unique_name()
    client.fit(name, frame)
    scaler = LocalScaler(name, server.url).fit(frame)
    joblib.Parallel(2)(joblib.delayed(scaler.transform)(frame) for _ in range(3))
    eventually(lambda: client.drift(name).samples == 270)


@pytest.mark.parametrize("kind", [LocalScaler, RemoteScaler])
def test_columns_are_never_swapped_in_silence(client, server, kind):
    name, frame = unique_name(), pd.DataFrame({10: [1.0, 3.0], 20: [100.0, 300.0]})
    client.fit(name, frame, variance="biased")
    scaler = kind(name, server.url).fit(frame[[20, 10]])
    rows = pd.DataFrame({10: [3.0], 20: [100.0]})
    assert scaler.transform(rows).tolist() == scaler.transform(rows[[20, 10]]).tolist() == [[-1, 1]]
    with pytest.warns(UserWarning, match="no names, so they are taken for '10', '20'"):
        make_pipeline(SimpleImputer(), kind(name, server.url)).fit(frame[[20, 10]])


@pytest.mark.parametrize("kind", [LocalScaler, RemoteScaler])
def test_booleans_are_scaled_as_by_the_scaler_that_was_fitted_on_them(client, server, kind):
    name, frame = unique_name(), pd.get_dummies(pd.DataFrame({"x": [1.0, 2, 4], "city": list("aab")}))
    scaler = StandardScaler().fit(frame)
    publish(scaler, client, name)
    np.testing.assert_allclose(client.infer(name, frame), scaler.transform(frame))
    np.testing.assert_allclose(kind(name, server.url).fit_transform(frame), scaler.transform(frame))


@pytest.mark.parametrize("options", [{"with_mean": False}, {"with_std": False}])
def test_a_layer_that_only_centres_or_scales_refuses_to_learn_but_can_be_published_again(client, frame, options):
    name = unique_name()
    for rows in (frame, frame * 2):
        scaler = StandardScaler(**options).fit(rows)
        publish(scaler, client, name)
        with pytest.raises(Conflict, match="another config"):
            publish(StandardScaler(**options).fit(rows[["big"]]), client, name)
        with pytest.raises(Conflict, match="frozen"):
            client.observe(name, frame)
        np.testing.assert_allclose(client.infer(name, frame), scaler.transform(frame), rtol=1e-9)


def test_a_timeout_ends_the_only_attempt(client, server, frame):
    name = unique_name()
    client.fit(name, frame)
    scaler = RemoteScaler(name, server.url, timeout=30).fit(frame)
    with socket.create_server(("127.0.0.1", 0)) as hung:
        scaler.set_params(url=f"http://127.0.0.1:{hung.getsockname()[1]}", timeout=0.2)
        with pytest.raises(Unreachable, match="in time"):
            scaler.transform(frame)
        hung.setblocking(False)
        hung.accept()[0].close()
        with pytest.raises(BlockingIOError):
            hung.accept()


def test_a_local_scaler_for_some_of_a_layers_columns_says_what_that_records(client, server, frame):
    name = unique_name()
    client.fit(name, frame, variance="biased")
    with pytest.warns(UserWarning, match="will be recorded as missing"):
        scaled = LocalScaler(name, server.url).fit_transform(frame[["big"]])
    np.testing.assert_allclose(scaled, StandardScaler().fit_transform(frame[["big"]]), atol=1e-8)
