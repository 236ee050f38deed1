"""A table through HTTP, the two clients and a local layer."""

import asyncio
import io
import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from sklearn.preprocessing import StandardScaler

from benchmarks.breadth.case import DAYS, FEATURES, Case, sales
from benchmarks.load import Request
from bn_client import AsyncClient, Client
from bn_core.steps import DAY

_FEWEST_FOR_A_HISTORY = 20 * DAYS


def _arrow_stream(table: pd.DataFrame) -> bytes:
    batch, sink = pa.record_batch(table), io.BytesIO()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write(batch)
    return sink.getvalue()


def over_http(client: Client, port: int, rows: int) -> Iterator[Case]:
    table = sales(rows)[FEATURES]
    client.fit("http", table, replace=True)
    scaler = StandardScaler().set_output(transform="pandas").fit(table)

    def post(body: bytes, media_type: str) -> Request:
        return Request(port, "/v1/layers/http/infer", body, {"Content-Type": media_type})

    csv, arrow = table.to_csv(index=False).encode(), _arrow_stream(table)
    records = table.to_json(orient="records").encode()
    yield Case(
        "infer, CSV",
        post(csv, "text/csv").send,
        "pandas and scikit-learn, in process",
        lambda: scaler.transform(pd.read_csv(io.BytesIO(csv))).to_csv(),
    )
    yield Case(
        "infer, Arrow",
        post(arrow, "application/vnd.apache.arrow.stream").send,
        "the same",
        lambda: _arrow_stream(scaler.transform(pa.ipc.open_stream(arrow).read_pandas())),
    )
    yield Case(
        "infer, JSON records",
        post(b'{"data":%b}' % records, "application/json").send,
        "the same",
        lambda: scaler.transform(pd.read_json(io.BytesIO(records))).to_json(orient="records"),
    )


def through_the_clients(client: Client, port: int, rows: int) -> Iterator[Case]:
    whole = sales(rows)
    table, keyed = whole[FEATURES], whole[[*FEATURES, "shop"]]
    array, full, arrow = table.to_numpy(), table.fillna(0).to_numpy(), pa.table(table)
    client.fit("plain", table, replace=True)
    client.fit("keyed", keyed, by="shop", replace=True)
    buffer = io.BytesIO()
    np.save(buffer, array)
    bare = Request(port, "/v1/layers/plain/infer", buffer.getvalue(), {"Content-Type": "application/x-npy"})
    floor = "infer of a ready npy body", bare.send
    records = table.to_dict("records")
    for kind, data in (("an array", array), ("pandas", table), ("Polars", pl.DataFrame(arrow)), ("records", records)):
        yield Case(f"infer, {kind}", partial(client.infer, "plain", data), *floor)
    with asyncio.Runner() as runner:
        awaited = AsyncClient(client.url)
        yield Case("infer, pandas, async", lambda: runner.run(awaited.infer("plain", table)), *floor)
        runner.run(awaited.aclose())
    yield Case("inverse", partial(client.inverse, "plain", table), *floor)
    yield Case("backward", partial(client.backward, "plain", full, full), *floor)
    yield Case("compare", partial(client.compare, "plain", table), *floor)
    yield Case("train", partial(client.train, "plain", table), *floor)
    yield Case("put_baseline", partial(client.put_baseline, "plain", table), *floor)
    by_shop = "pandas' `groupby`", lambda: keyed.groupby("shop").agg(["mean", "var"])
    yield Case("observe_by", partial(client.observe_by, "keyed", keyed, "shop"), *by_shop)
    yield Case("infer_by", partial(client.infer_by, "keyed", keyed, "shop"), *by_shop)
    yield Case("fit, by key", partial(client.fit, "keyed", keyed, by="shop", replace=True), *by_shop)
    fitting = "scikit-learn's `fit`", lambda: StandardScaler().fit(table)
    yield Case("fit", partial(client.fit, "plain", table, replace=True), *fitting)
    if rows >= _FEWEST_FOR_A_HISTORY:
        yield Case("fit, by day", partial(client.fit, "daily", whole, time="when", step=DAY, replace=True), *fitting)
        days = (whole["when"].max() + pd.Timedelta(days=later) for later in itertools.count(1))
        yield Case("check", lambda: client.check("daily", whole.drop(columns="when"), at=next(days)), *fitting)
        client.delete("daily")


def in_a_local_layer(client: Client, _port: int, rows: int) -> Iterator[Case]:
    keyed = sales(rows)[[*FEATURES, "shop"]]
    table = keyed[FEATURES]
    client.fit("local", keyed, by="shop", replace=True)
    scaler, records = StandardScaler().fit(table), table.to_dict("records")
    scaling = "scikit-learn's `transform`", lambda: scaler.transform(table)
    with client.local("local") as layer, client.local("local", by="shop") as by_shop:
        yield Case("infer, pandas", partial(layer.infer, table), *scaling)
        yield Case("infer, by key", partial(by_shop.infer, keyed), *scaling)
        yield Case(
            "infer, records",
            partial(layer.infer, records),
            "the same, by way of pandas",
            lambda: pd.DataFrame(scaler.transform(pd.DataFrame(records)), columns=FEATURES).to_dict("records"),
        )
