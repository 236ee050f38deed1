from datetime import date
from decimal import Decimal
from enum import Enum
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from bn_client import InvalidInput
from bn_client.data import tables
from bn_client.data.wire import batch_body
from tests.support.api import unique_name
from tests.support.oracle import assert_close, train_output

COLUMNS = {"income": [100.0, 300.0, 800.0], "age": [20, 30, 70]}  # not in the layer's order
KINDS = pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])


@pytest.fixture
def name(client):
    return client.create(unique_name(), feature_names=["age", "income"], averaging="exact", missing="skip").name


@KINDS
def test_a_table_comes_back_as_its_kind_in_its_order(client, name, make):
    table = make(COLUMNS)
    output = client.train(name, table)
    assert type(output) is type(table)
    assert pa.table(output).column_names == ["income", "age"]
    assert_close(np.array(pa.table(output)), train_output(np.array([*COLUMNS.values()]).T), 1e-10)
    assert client.get(name).running_mean.tolist() == [40, 400]
    assert_close(client.inverse(name, client.infer(name, table))["age"], COLUMNS["age"], 1e-10)


@KINDS
def test_no_rows(client, name, make):
    output = client.infer(name, make(COLUMNS)[:0])
    assert (type(output), output.shape) == (type(make(COLUMNS)), (0, 2))


@KINDS
def test_other_columns_are_refused_or_ignored_and_their_text_is_not_sent(client, name, make):
    table = make({"email": ["private"] * 3, **COLUMNS})
    with pytest.raises(InvalidInput, match="email"):
        client.observe(name, table)
    assert pa.table(client.train(name, table, extra="ignore")).column_names == ["income", "age"]
    assert b"private" not in tables.write(table, None, {})


@KINDS
def test_text_in_a_feature_is_refused_not_read_as_missing(client, name, make):
    with pytest.raises(InvalidInput, match="'age' must hold numbers"):
        client.observe(name, make({**COLUMNS, "age": ["20", "30", "70"]}))


def test_pandas_keeps_its_index_types_and_missing_values(client, name):
    index = pd.MultiIndex.from_tuples([("a", 1), ("a", 1), ("b", 0)], names=["site", "age"])
    columns = {"income": np.float32([1, np.nan, 3]), "age": pd.array([None, 30, 50], "Int64"), "note": [1, "x", {}]}
    frame = pd.DataFrame(columns, index=index)
    output = client.train(name, frame, extra="ignore")
    expected = pd.DataFrame({"income": np.float32([-1, np.nan, 1]), "age": [np.nan, -1, 1]}, index=index)
    pd.testing.assert_frame_equal(output, expected, atol=1e-4)
    output.iloc[0, 0] = 5  # it is the caller's to change


def test_pandas_labels_need_not_be_text(client):
    name = client.create(unique_name(), 2).name
    for labels in (pd.RangeIndex(2), pd.Index(["a", "a"]), pd.MultiIndex.from_tuples([("a", 1), ("a", 2)])):
        output = client.train(name, pd.DataFrame(np.eye(2), columns=labels))
        pd.testing.assert_index_equal(output.columns, labels)
        assert_close(output, train_output(np.eye(2)), 1e-10)


def test_pandas_storage_makes_no_difference(client, name):
    frame = pd.DataFrame(COLUMNS)
    for dtype in (">f8", "Sparse[float64]", "float64[pyarrow]", "category", object):
        pd.testing.assert_frame_equal(client.infer(name, frame.astype(dtype)), client.infer(name, frame))


def test_an_absent_column_comes_back_missing(client, name):
    output = client.infer(name, pl.DataFrame({"income": [1.0]}))
    assert (output.columns, output["age"].to_list()) == (["income", "age"], [None])


def test_what_would_lose_its_names_is_refused(client, name):
    frame = pd.DataFrame(COLUMNS)
    with pytest.raises(InvalidInput, match="Series"):
        client.infer(name, frame.iloc[0])
    with pytest.raises(InvalidInput, match="not tables"):
        client.backward(name, frame, frame)


def test_a_remedy_is_spelt_as_the_client_takes_it(client, name):
    with pytest.raises(InvalidInput, match='; extra="ignore" leaves'):
        client.infer(name, pd.DataFrame(COLUMNS | {"id": 1}))


def test_records_take_any_kind_of_number_and_send_no_text(client, name):
    client.train(name, pd.DataFrame(COLUMNS))
    cells = [1.5, 2, 2**70, True, np.float32(0.5), np.int64(3), np.True_, Decimal("2.5"), Fraction(1, 4), pd.NA, np.nan]
    records = [{"income": cell, np.str_("age"): 30} for cell in cells]
    expected = client.infer(name, np.array([[30, np.nan if cell is pd.NA else float(cell)] for cell in cells]))
    for answer in client.infer(name, records), client.local(name).infer(records, record=False):
        assert [record["income"] for record in answer[-2:]] == [None, None]
        assert_close([[record["age"], record["income"]] for record in answer[:-2]], expected[:-2], 1e-10)
    assert b"private" not in batch_body([{"age": 1.0}, {"age": 1.0, "email": "private"}]).content


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"shop": "a", "age": np.inf}, "finite.*age"),
        ({"shop": "a", "age": 10**400}, "finite.*age"),
        ({"shop": "a", "age": np.timedelta64(3, "s")}, "must be a number"),
        ({"shop": date(2020, 1, 1), "age": 1}, "text or an integer"),
        ({"shop": pd.NA, "age": 1}, "missing"),
        ({"shop": 2**70, "age": 1}, "64-bit"),
        ({"shop": "\ud800", "age": 1}, "surrogates"),
    ],
)
def test_a_record_with_an_unusable_key_or_feature_is_refused(client, name, record, cause):
    with pytest.raises(InvalidInput, match=cause):
        client.infer_by(name, [record], "shop")


def test_no_records_and_an_ignored_infinity_are_no_errors(client, name):
    client.train(name, pd.DataFrame(COLUMNS))
    assert client.infer(name, []) == client.infer_by(name, [], "shop") == []
    assert client.infer(name, {"age": 40, "income": 400, "ratio": np.inf}, extra="ignore") == {"age": 0, "income": 0}


@pytest.mark.parametrize("kind", [str, int])
def test_an_enums_member_is_the_key_of_its_value(client, kind):
    name, shop = unique_name(), Enum("Shop", {"OSLO": kind(7)}, type=kind).OSLO
    client.fit(name, pd.DataFrame({"shop": [7] * 40 + [8] * 40, "x": [0.0, 2] * 20 + [50, 52] * 20}), by="shop")
    records = [{"shop": shop, "x": 1}]
    assert client.infer_by(name, records, "shop")[0]["x"] == client.local(name, by="shop").infer(records)[0]["x"] == 0
