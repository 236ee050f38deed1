"""Records, Arrow and CSV on the tensor routes."""

import decimal
import io
import json
import struct
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.api import JSON, ok, refused

ARROW = {"Content-Type": "application/vnd.apache.arrow.stream"}
CSV = {"Content-Type": "text/csv"}
X = np.array([[31.0, 1200.5], [45.0, 900.0], [27.0, -80.25]])
NORMALIZED = torch.nn.functional.batch_norm(torch.from_numpy(X), None, None, training=True).numpy()


def to_arrow(table, **options):
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=None if len(table) > 99 else 2)
    return sink.getvalue()


def from_arrow(response):
    return pa.ipc.open_stream(ok(response).content).read_all()


def send(layer, form, columns, route="train", headers=None, **query):
    """Columns as (name, values) pairs, since names may repeat."""
    names, rows = [name for name, _ in columns], list(zip(*(values for _, values in columns), strict=True))
    if form == "arrow":
        body, kind = to_arrow(pa.table([pa.array(values) for _, values in columns], names)), ARROW
    elif form == "csv":
        body, kind = "".join(",".join(map(str, row)) + "\n" for row in [names, *rows]).encode(), CSV
    else:
        body, kind = json.dumps({"data": [dict(zip(names, row, strict=True)) for row in rows]}).encode(), JSON
    return layer.post(route, body, kind | (headers or {}), **query)


def received(response):
    kind = ok(response).headers["content-type"]
    if kind == "text/csv":
        names, *rows = (line.split(",") for line in response.text.splitlines())
        return {name: [float(row[i]) if row[i] else None for row in rows] for i, name in enumerate(names)}
    if kind == "application/json":
        return pa.Table.from_pylist(response.json()["data"]).to_pydict()
    return from_arrow(response).to_pydict()


@pytest.fixture
def layer(new_layer):
    return new_layer(feature_names=["age", "café"], missing="skip", axis=0)


@pytest.fixture(params=["records", "arrow", "csv"])
def form(request):
    return request.param


def test_columns_are_matched_by_name_and_answered_as_they_came(layer, form):
    answer = received(send(layer, form, [("CAFE\u0301", X[:, 1]), (" Age ", X[:, 0])]))
    assert [*answer] == ["CAFE\u0301", " Age "]
    np.testing.assert_allclose(np.array([*answer.values()]).T, NORMALIZED[:, ::-1], rtol=1e-12)
    np.testing.assert_allclose(layer.document()["running_mean"], 0.1 * X.mean(0))


def test_an_absent_column_is_missing(layer, new_layer, form):
    assert received(send(layer, form, [("age", X[:, 0])]))["café"] == [None] * 3
    assert layer.document()["count"] == [3, 0]
    strict = new_layer(feature_names=["age", "pay"])
    assert "'pay'" in refused(send(strict, form, [("age", X[:, 0])]), 422)


def test_an_extra_column_is_refused_unless_ignored(layer, form):
    columns = [("id", ["a", "b", "c"]), ("age", X[:, 0]), ("café", X[:, 1])]
    assert "'id'" in refused(send(layer, form, columns), 422, "column_mismatch")
    assert layer.document()["version"] == 0
    assert [*received(send(layer, form, columns, extra="ignore"))] == ["age", "café"]
    refused(send(layer, form, [("other", X[:, 0])], extra="ignore"), 422, "column_mismatch")


def test_exact_names_come_first_and_collisions_are_refused(layer, new_layer, form):
    refused(send(layer, form, [("age", X[:, 0]), ("AGE", X[:, 1])]), 422, "column_mismatch")
    twins = new_layer(feature_names=["ab", "AB"], missing="skip")
    assert "any of" in refused(send(twins, form, [("Ab", X[:, 0])]), 422, "column_mismatch")
    ok(send(twins, form, [("AB", X[:, 1]), ("ab", X[:, 0])]))
    np.testing.assert_allclose(twins.document()["running_mean"], 0.1 * X.mean(0))


@pytest.mark.parametrize("values", [["1", "x", "3"], ["yes", "no", "yes"], [1.0, np.inf, 2.0]])
def test_what_is_not_a_number_is_refused_by_name(layer, form, values):
    assert "age" in refused(send(layer, form, [("age", values)]), 422)


def test_booleans_count_as_0_and_1(layer, form):
    ok(send(layer, form, [("age", [True, False, None, True, True]), ("café", [1.0, 2.0, 3.0, 4.0, 5.0])]))
    np.testing.assert_allclose(layer.document()["running_mean"], [0.075, 0.3])


def test_without_names_columns_go_by_position(new_layer):
    layer = new_layer(2)
    for form in ("arrow", "csv"):
        answer = received(send(layer, form, [("q", X[:, 0]), ("p", X[:, 1])]))
        np.testing.assert_allclose(answer["q"], NORMALIZED[:, 0])
    bare = ok(layer.post("train", b"31,1200.5\n45,900\n27,-80.25\n", CSV))
    np.testing.assert_allclose(np.loadtxt(io.StringIO(bare.text), delimiter=","), NORMALIZED)
    refused(send(layer, "records", [("q", X[:, 0]), ("p", X[:, 1])]), 422, "column_mismatch")


def test_a_named_layer_takes_no_header_only_when_told(new_layer):
    layer = new_layer(feature_names=["a", "b"])
    assert "?header_row=0" in refused(layer.post("train", b"1,2\n3,5\n", CSV), 422)
    assert len(ok(layer.post("train", b"1,2\n3,5\n", CSV, header_row=0)).text.splitlines()) == 2


def test_any_format_answers_through_accept(new_layer, form):
    layer = new_layer(feature_names=["age", "pay"])
    response = send(layer, form, [("pay", X[:, 1]), ("age", X[:, 0])], headers={"Accept": "application/x-npy"})
    np.testing.assert_allclose(np.load(io.BytesIO(ok(response).content)), NORMALIZED)
    for kind in (*CSV.values(), *ARROW.values()):
        np.testing.assert_allclose(received(layer.post("train", X, {"Accept": kind}))["pay"], NORMALIZED[:, 1])
        refused(layer.post("train", np.ones((2, 2, 2)), {"Accept": kind}), 406)
    assert layer.document()["version"] == 3


def test_backward_takes_records(new_layer, rng):
    layer, upstream = new_layer(feature_names=["a", "b"]), rng.normal(size=X.shape)
    x = torch.tensor(X, requires_grad=True)
    torch.nn.functional.batch_norm(x, None, None, training=True).backward(torch.from_numpy(upstream))
    body = {"data": [{"b": b, "a": a} for a, b in X], "grad_output": [{"a": a, "b": b} for a, b in upstream]}
    answer = ok(layer.post("backward", body)).json()
    np.testing.assert_allclose([[row["a"], row["b"]] for row in answer["grad_input"]], x.grad, atol=1e-12)
    np.testing.assert_allclose(answer["grad_bias"], upstream.sum(0))


def test_arrow_columns_keep_their_types(new_layer):
    columns = {
        "half": pa.array(np.array([1, 2, 4], np.float16)),
        "single": pa.array([1, 2, 4], pa.float32()),
        "byte": pa.array([1, 2, 4], pa.uint8()),
        "long": pa.array([1, 2, 4]),
        "coded": pa.array([1.0, 2.0, 4.0]).dictionary_encode(),
        "money": pa.array(map(decimal.Decimal, ["1.0", "2.0", "4.0"])),
    }
    answer = from_arrow(new_layer(6).post("inverse", to_arrow(pa.table(columns), compression="zstd"), ARROW))
    assert [*map(str, answer.schema.types)] == ["halffloat", "float", "float", "double", "double", "double"]
    np.testing.assert_allclose([*answer.to_pydict().values()], [[1, 2, 4]] * 6, rtol=1e-4)


@pytest.mark.parametrize(("route", "query"), [("infer", {}), ("train", {}), ("observe", {"normalize": True})])
def test_a_narrow_column_that_overflows_is_refused_and_changes_nothing(new_layer, route, query):
    layer = new_layer(2)
    before = ok(layer.put("state", {"weight": [1e6, 1]})).json()
    body = to_arrow(pa.table({"a": np.array([1, 2], np.float16), "b": [1.0, 2.0]}))
    assert "float16" in refused(layer.post(route, body, ARROW, **query), 422, "non_finite_result")
    assert layer.document() == before
    assert (
        np.abs(ok(layer.post(route, body, ARROW | {"Accept": "application/json"}, **query)).json()["data"]).max() > 1e5
    )


def test_arrow_claims_are_refused_before_the_memory_is_spent(new_layer):
    layer = new_layer(missing="skip")
    nulls = pa.table({"a": pa.Array.from_buffers(pa.null(), 2**31 - 1, [None])})
    refused(layer.post("infer", to_arrow(nulls), ARROW), 413)
    packed = to_arrow(pa.table({"a": np.zeros(12345)}), compression="zstd")
    refused(layer.post("infer", packed.replace(struct.pack("<q", 12345 * 8), struct.pack("<q", 2**40)), ARROW), 413)
    wild = pa.DictionaryArray.from_arrays([0, 99], [1.0], safe=False)
    refused(layer.post("infer", to_arrow(pa.table({"a": wild})), ARROW), 400)


def test_csv_is_answered_in_its_dialect(new_layer):
    layer = new_layer(feature_names=["a", "é"], missing="skip", eps=1e-300)
    text = "\ufeffsep=;\r\né;a\r\n1,5;\r\nNA;NA\r\n-2;0,25\r\n"
    assert ok(layer.post("infer", text.encode(), CSV)).content == text.encode()
    assert ok(layer.post("infer", "é,a\n".encode(), CSV)).text == "é,a\n"
    latin = "é,a\n1,2\n".encode("cp1252")
    assert "?encoding=cp1252" in refused(layer.post("infer", latin, CSV), 400)
    assert ok(layer.post("infer", latin, {"Content-Type": "text/csv; charset=cp1252"})).text == "é,a\n1,2\n"
    refused(layer.post("infer", latin, CSV, encoding="punycode"), 422, "invalid_query")


def test_names_stay_text_in_a_spreadsheet_and_still_match(new_layer):
    layer = new_layer(feature_names=["=1+1", "@b"])
    answer = ok(layer.post("infer", [[1, 2]], {"Accept": "text/csv"}))
    assert answer.text.startswith("'=1+1,'@b\n")
    back = ok(layer.post("inverse", answer.content, CSV | {"Accept": "application/json"}))
    np.testing.assert_allclose(back.json()["data"], [[1, 2]])


@pytest.fixture(scope="module")
def targets(new_layer):
    return new_layer(feature_names=["a", "b"], missing="skip"), new_layer(2)


def never_fails(targets, body, headers, **query):
    for layer in targets:
        before = layer.document()["version"]
        response = layer.post("train", body, headers, **query)
        assert response.status_code in (200, 400, 413, 422), (body, response.text)
        assert layer.document()["version"] == before + response.is_success


CSV_PIECES = st.sampled_from([*'ab,,;\t\n\n\r" .-12\0\ufeffé', "a,b\n", "1,2\n", "sep=;\n", "NA", "1e999", "Total"])
CSV_QUERIES = st.fixed_dictionaries(
    {},
    optional={
        "header_row": st.integers(0, 3),
        "skip_rows": st.integers(0, 3),
        "footer_rows": st.integers(0, 3),
        "separator": st.sampled_from(["comma", "space", "tab"]),
        "decimal": st.sampled_from(["comma", "point"]),
        "empty_rows": st.just("keep"),
        "extra": st.just("ignore"),
        "encoding": st.sampled_from(["utf-16", "cp1252"]),
    },
)


@given(st.lists(CSV_PIECES, max_size=25).map("".join), CSV_QUERIES)
@example("a,b\n\n\n", {})
def test_no_csv_gives_a_500(targets, text, query):
    never_fails(targets, text.encode(), CSV, **query)


@given(
    st.sampled_from([None, "lz4", "zstd"]), st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 255)), max_size=3)
)
def test_no_damaged_arrow_gives_a_500(targets, compression, damage):
    table = pa.table({"a": [1.0, None, 3.0], "b": pa.array([5, 6, 5]).dictionary_encode()})
    body = bytearray(to_arrow(table, compression=compression))
    for place, value in damage:
        body[place % len(body)] = value
    never_fails(targets, bytes(body), ARROW)


CELLS = st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["1", [1], {"a": 1}, 10**400])


@given(st.lists(st.dictionaries(st.sampled_from(["a", "b", "A", "", "a\0", "\ud800"]), CELLS) | CELLS, max_size=4))
def test_no_records_give_a_500(targets, records):
    never_fails(targets, json.dumps({"data": records}).encode(), JSON, extra="ignore")


def test_the_server_loads_pyarrow_only_for_a_table():
    script = "import sys, service.app, bn_cli; sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
