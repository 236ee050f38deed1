"""Whatever `transform` does not scale comes out equal, for every Arrow type and every format that it writes."""

import csv
import decimal
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

ROWS = 40
TEXTS = ["", " ", "007", "1e5", "NA", "null", "a,b", 'say "x"', "two\nlines", "tab\t", "=1+1", "-", "Zürich 🙂", "\r"]
DAYS = (-719_162, 2_932_896)  # from 0001-01-01 to 9999-12-31
TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

SCALARS = [
    pa.null(),
    pa.bool_(),
    *(pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(pa.float16(), pa.float32(), pa.float64()),
    *(pa.decimal32(9, 2), pa.decimal64(18, 4), pa.decimal128(38, 10), pa.decimal256(76, 30)),
    *(pa.string(), pa.large_string(), pa.string_view()),
    *(pa.date32(), pa.date64(), pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns")),
    *(pa.timestamp(unit, zone) for unit in TICKS for zone in (None, "UTC", "Asia/Kolkata")),
    *(pa.duration(unit) for unit in TICKS),
    *(pa.dictionary(pa.int8(), pa.string()), pa.uuid(), pa.json_()),
]
WITHOUT_TEXT = [
    *(pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(5)),
    *(pa.list_(pa.date32()), pa.large_list(pa.int64()), pa.list_(pa.float32(), 2), pa.list_view(pa.int8())),
    pa.struct({"at": pa.timestamp("us"), "tags": pa.list_(pa.string())}),
    pa.map_(pa.string(), pa.float64()),
    pa.month_day_nano_interval(),
    pa.run_end_encoded(pa.int32(), pa.string()),
    pa.sparse_union([pa.field("n", pa.int8()), pa.field("s", pa.string())]),
]


def between(rng, low, high, dtype=np.int64):
    return np.array([low, high, *rng.integers(low, high, ROWS - 2, dtype, endpoint=True)], dtype)


def column_of(kind, rng, nulls=True):
    """The type's extremes, then random values and nulls."""
    types, mask = pa.types, (rng.random(ROWS) < 0.2 * nulls) & (np.arange(ROWS) > 4)
    if types.is_integer(kind):
        limits = np.iinfo(kind.to_pandas_dtype())
        return pa.array(between(rng, limits.min, limits.max, limits.dtype), mask=mask)
    if types.is_floating(kind):
        values = between(rng, 0, 2**kind.bit_width - 1, f"u{kind.bit_width // 8}").view(kind.to_pandas_dtype())
        values[:5] = [np.inf, -np.inf, -0.0, np.nan, 0.1]
        return pa.array(values, mask=mask)
    if types.is_temporal(kind) and not types.is_interval(kind):
        a_day = 86_400 * TICKS[kind.unit] if hasattr(kind, "unit") else 1
        low, high = (0, a_day - 1) if types.is_time(kind) else (DAYS[0] * a_day, DAYS[1] * a_day)
        ticks = between(rng, max(low, -(2**63) + 2**50), min(high, 2**63 - 2**50))
        ticks *= 86_400_000 if types.is_date64(kind) else 1
        return pa.array(ticks.astype(f"i{kind.bit_width // 8}"), mask=mask).view(kind)
    if types.is_run_end_encoded(kind):
        return pc.run_end_encode(column_of(kind.value_type, rng))
    if types.is_union(kind):
        parts = [column_of(field.type, rng) for field in kind]
        return pa.UnionArray.from_sparse(pa.array(mask.astype(np.int8)), parts, [field.name for field in kind])
    return pa.array([None if is_null else cell for is_null, cell in zip(mask, cells_of(kind, rng), strict=True)], kind)


def cells_of(kind, rng):
    types = pa.types

    def inner(kind):
        return column_of(kind, rng, nulls=False).to_pylist()

    if types.is_decimal(kind):
        digits = rng.integers(0, 10, (ROWS, kind.precision)).tolist()
        return [decimal.Decimal((row % 2, each, -kind.scale)) for row, each in enumerate(digits)]
    if types.is_struct(kind):
        return [*zip(*(inner(field.type) for field in kind), strict=True)]
    if types.is_map(kind):
        return [[pair] for pair in zip(inner(kind.key_type), inner(kind.item_type), strict=True)]
    if types.is_nested(kind):
        return [[cell] * getattr(kind, "list_size", row % 3) for row, cell in enumerate(inner(kind.value_type))]
    if "binary" in str(kind):
        return [rng.bytes(5) for _ in range(ROWS)]
    others = {
        pa.null(): [None],
        pa.bool_(): [True, False],
        pa.uuid(): [uuid.UUID(int=7).bytes],
        pa.json_(): ['{"a": 1}'],
        pa.month_day_nano_interval(): [(1, 2, 3)],
    }
    choices = next((cells for other, cells in others.items() if other == kind), TEXTS)
    return [choices[row % len(choices)] for row in range(ROWS)]


def same(got, given):
    """Equal values: NaN is NaN, and 0 keeps its sign."""
    got = got.combine_chunks() if isinstance(got, pa.ChunkedArray) else got
    if pa.types.is_floating(given.type) or pa.types.is_nested(given.type) or pa.types.is_dictionary(given.type):
        return repr(got.to_pylist()) == repr(given.to_pylist())
    return got.cast(given.type).equals(given)


def from_text(cells, kind):
    """What a reader who knows the type makes of a text file's cells."""
    texts = pa.array([cell or None for cell in cells], pa.string())
    if pa.types.is_duration(kind):
        return texts.cast(pa.int64()).view(kind)
    if pa.types.is_time(kind):
        times = pc.binary_join_element_wise("1970-01-01 ", texts, "").cast(pa.timestamp(kind.unit))
        return times.cast(kind)
    return pa.nulls(texts.null_count) if pa.types.is_null(kind) else texts.cast(kind)


@pytest.fixture
def transform(cli):
    """Passes a column through, from an Arrow file. Returns the refusal, if there is one."""
    Path("fitted.csv").write_text("x\n1\n3\n")
    cli("fit", "fitted.csv")

    def transform(column, output, status=0):
        pa.feather.write_feather(pa.table({"c": column, "x": np.arange(len(column), dtype=float)}), "in.arrow")
        return cli("transform", "in.arrow", "-o", output, status=status).err

    return transform


@pytest.mark.parametrize("suffix", ["parquet", "csv", "tsv"])
def test_every_type_of_one_value_comes_out_equal(transform, suffix):
    rng, changed = np.random.default_rng(0), []
    for kind in SCALARS:
        given = column_of(kind, rng)
        transform(given, f"out.{suffix}")
        if suffix == "parquet":
            is_equal = same(pq.read_table("out.parquet")["c"], given)
        else:
            with Path(f"out.{suffix}").open(newline="", encoding="utf-8") as file:
                cells = [row["c"] for row in csv.DictReader(file, delimiter="," if suffix == "csv" else "\t")]
            if "string" in str(kind) or isinstance(kind, pa.BaseExtensionType):
                is_equal = cells == [str(cell or "") for cell in given.to_pylist()]
            else:
                is_equal = same(from_text(cells, kind), given)
        changed += [] if is_equal else [kind]
    assert changed == []


@pytest.mark.parametrize("kind", WITHOUT_TEXT, ids=str)
def test_any_other_type_comes_out_equal_in_parquet_or_is_refused_by_its_column(transform, kind):
    given = column_of(kind, np.random.default_rng(0))
    if pa.types.is_interval(kind) or pa.types.is_union(kind) or pa.types.is_run_end_encoded(kind):
        assert "column 'c'" in transform(given, "out.parquet", status=1)
    else:
        transform(given, "out.parquet")
        assert same(pq.read_table("out.parquet")["c"], given)
    assert "column 'c'" in transform(given, "out.csv", status=1)
    assert not Path("out.csv").exists()


def test_a_period_is_no_feature_and_never_comes_out_as_its_count(cli):
    table = pd.DataFrame({"month": pd.period_range("2025-01", periods=2, freq="M"), "x": [1.0, 3.0]})
    table.to_parquet("in.parquet")
    assert cli.means("in.parquet") == {"x": 2}
    cli("transform", "in.parquet", "-o", "out.parquet")
    assert pd.read_parquet("out.parquet").month.equals(table.month)
    assert "column 'month', of type 'pandas.period'" in cli("transform", "in.parquet", "-o", "out.csv", status=1).err


@pytest.mark.parametrize(
    "times",
    [
        pa.array(np.array(["9999-12-31T23:59:59.999999", "0001-01-01", "2025-03-14"], "M8[us]")),
        pa.array(np.array(["2025-03-14T15:30:00.123456789", "1700-01-01"], "M8[ns]")),
    ],
)
def test_the_times_that_spark_writes_come_out_equal(cli, times):
    table = pa.table({"x": np.arange(len(times), dtype=float), "until": times, "all": [[each] for each in times]})
    pq.write_table(table, "spark.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    cli("fit", "spark.parquet")
    cli("transform", "spark.parquet", "-o", "out.parquet")
    cli("transform", "out.parquet", "-o", "again.parquet")
    got = pq.read_table("again.parquet")
    assert same(got["until"], times)
    assert same(pc.list_flatten(got["all"]), times)
