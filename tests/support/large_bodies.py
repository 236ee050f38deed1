"""For each route that takes a body, the bodies that cost it the most memory for their size."""

import functools
import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import safetensors.numpy

from tests.support.api import to_npy

JSON, NPY, CSV = "application/json", "application/x-npy", "text/csv"
SAFETENSORS, ARROW = "application/x-safetensors", "application/vnd.apache.arrow.stream"
NARROW, SAMPLED, WIDEST = 4, 1024, 65_536  # channels; a layer wider than SAMPLED has no points


class Body(NamedTuple):
    """`make(n)` gives a body of n rows, keys or layers, for a layer `m` of this width. `most` is beyond the limits."""

    label: str
    media_type: str
    make: Callable[[int], bytes]
    most: int
    width: int = NARROW
    query: str = ""
    members: int = 0  # the layers `m.0`, `m.1`, ... that must exist


def dumps(document):
    return json.dumps(document, separators=(",", ":")).encode()


def repeated(item, count):
    return b"[" + b",".join([item] * count) + b"]"


def values(*shape, dtype=np.float32):
    return np.resize(np.arange(251, dtype=dtype), shape)


def json_rows(count, width=NARROW):
    return repeated(repeated(b"1", width), count)


def arrow_stream(columns):
    table, sink = pa.table(columns), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return sink.getvalue().to_pybytes()


def columns_of(rows, width):
    return {f"c{channel}": values(rows, dtype=np.uint8) for channel in range(width)}


def csv_rows(keys, width):
    header = ",".join(f"c{channel}" for channel in range(width))
    return "".join([f"k,{header}\n", *(f"{key}{',1' * width}\n" for key in keys)]).encode()


def shard(width, points=0):
    moments = {"count": 300, "mean": [0] * width, "var": [1] * width}
    return moments | ({"points": [[0] * points] * width} if points else {})


def shards(count, width, points=0):
    return b'{"shards":%b}' % repeated(dumps(shard(width, points)), count)


def by_layer(prefix, count, width, points=0):
    return dumps({"layers": {f"{prefix}{place}": {"shards": [shard(width, points)]} for place in range(count)}})


def whole_model(count, width, points=0):
    baseline = {"baseline": {"shards": [shard(width, points)]}} if points else {}
    return dumps({"layers": [{"name": f"{at}", "config": {"num_features": width}} | baseline for at in range(count)]})


def measured_table(width, keys=0, steps=0, sampled=1, label="k"):
    """Each key has a group for all its rows, and the whole feed and each key have one for each step."""
    starts = np.repeat(np.arange(-1, steps) * 3600, keys + 1)[1:].clip(-1)
    places = np.tile(np.arange(-1, keys), steps + 1)[1:]
    head = {"config": {"num_features": width}, "whole": shard(width), "keys": [f"{label}{key}" for key in range(keys)]}
    groups = {
        "start": starts,
        "key": places,
        "rows": np.full(len(starts), 250),
        "sampled": np.full(len(starts), sampled),
        "moments": np.full((len(starts), 3, width), 250, np.uint8),
        "sample": values(len(starts) * sampled, width, dtype=np.uint8),
    }
    table = np.frombuffer(dumps(head | ({"step": 3600} if steps else {})), np.uint8)
    return safetensors.numpy.save({"table": table, **groups})


def open_inference(rows):
    return b'{"inputs":[{"name":"input","datatype":"FP64","shape":[%d,%d],"data":%b}]}' % (
        rows,
        NARROW,
        repeated(b"1", rows * NARROW),
    )


def vectors(*names, **more):
    return Body("widest", JSON, lambda _: dumps(dict.fromkeys(names, [1] * WIDEST) | more), 1, WIDEST)


def keyed(width):
    def as_records(count):
        return dumps({"data": [{"k": key, **{f"c{at}": 1 for at in range(width)}} for key in range(count)]})

    def as_arrow(rows, keys):
        return arrow_stream({"k": np.arange(rows, dtype=np.int32) % keys, **columns_of(rows, width)})

    body = functools.partial(Body, width=width, query="key=k")
    return [
        body(f"new keys of {width}", CSV, lambda n: csv_rows(range(n), width), 500_000 // width),
        body(f"records of {width}", JSON, as_records, 500_000 // width),
        body(f"few keys of {width}", ARROW, lambda n: as_arrow(n, 50), 5_000_000 // width),
    ]


BYTES = Body("bytes", NPY, lambda n: to_npy(values(n, NARROW, dtype=np.uint8)), 1 << 23)
FLOATS = Body("floats", NPY, lambda n: to_npy(values(n, SAMPLED)), 1 << 15, SAMPLED)
DIGITS = Body("digits", JSON, lambda n: b'{"data":%b}' % json_rows(n), 1 << 19)
BATCHES = [
    BYTES,
    FLOATS,
    DIGITS,
    Body("halves", SAFETENSORS, lambda n: safetensors.numpy.save({"data": values(n, NARROW, dtype="f2")}), 1 << 24),
    Body("columns", ARROW, lambda n: arrow_stream(columns_of(n, NARROW)), 1 << 21),
    Body("cells", CSV, lambda n: b"c0,c1,c2,c3\n" + b"1,1,1,1\n" * n, 1 << 19),
]
SHARDS = [
    Body("many shards", JSON, lambda n: shards(n, NARROW), 64_000),
    Body("points", JSON, lambda n: shards(n, SAMPLED, 256), 8, SAMPLED),
]
KEYS = [
    Body("wide keys", SAFETENSORS, lambda n: measured_table(SAMPLED, n), 1000, SAMPLED),
    Body("sampled keys", SAFETENSORS, lambda n: measured_table(64, n, sampled=250), 500, 64),
    Body("narrow keys", SAFETENSORS, lambda n: measured_table(NARROW, n), 9000),
]
MUTED = Body("muted", JSON, lambda n: dumps({"muted": [*range(n)]}), WIDEST, WIDEST)
NESTED = Body(
    "nested lists", JSON, lambda n: repeated(b"[" * 20 + b"]" * 20, n), 1 << 18
)  # for each way of reading JSON

BODIES = {
    "create_layer": [
        Body("names", JSON, lambda n: dumps({"feature_names": [f"{at:0200}" for at in range(n)]}), WIDEST)
    ],
    "train": [BYTES, FLOATS, DIGITS],
    "infer": BATCHES,
    "inverse": [BYTES],
    "observe": [BYTES, FLOATS],
    "backward": [
        Body("digits", JSON, lambda n: b'{"data":%b,"grad_output":%b}' % (json_rows(n), json_rows(n)), 1 << 20),
        Body(
            "bytes",
            SAFETENSORS,
            lambda n: safetensors.numpy.save(dict.fromkeys(["data", "grad_output"], values(n, NARROW, dtype="u1"))),
            1 << 22,
        ),
    ],
    "moments": SHARDS,
    "model_moments": [
        Body("layers", JSON, lambda n: by_layer("m.", n, 64), 2000, 64, members=2000),
        Body("points", JSON, lambda n: by_layer("m.", n, 64, 256), 100, 64, "baseline=true", 100),
    ],
    "fit": [
        *KEYS,
        Body("steps", SAFETENSORS, lambda n: measured_table(64, 0, n, 100), 1000, 64),
        Body("keys and steps", SAFETENSORS, lambda n: measured_table(64, n, 20), 200, 64),
    ],
    "traffic": KEYS,
    "check_delivery": [
        Body("sampled keys", SAFETENSORS, lambda n: measured_table(64, n, steps=1, sampled=250), 250, 64),
        Body("narrow keys", SAFETENSORS, lambda n: measured_table(NARROW, n, steps=1, sampled=20), 9000),
    ],
    "put_state": [vectors("running_mean", "running_var", "weight", "bias", "count")],
    "step": [vectors("grad_weight", "grad_bias", lr=0.1)],
    "put_baseline": [BYTES, FLOATS, *SHARDS],
    "compare": [BYTES, FLOATS, *SHARDS],
    "put_model": [
        Body("many layers", JSON, lambda n: whole_model(n, NARROW), 9000),
        Body("wide layers", JSON, lambda n: whole_model(n, WIDEST), 100),
        Body("points", JSON, lambda n: whole_model(n, 64, 256), 100),
    ],
    "compare_model": [Body("points", JSON, lambda n: by_layer("", n, 64, 256), 100, 64, members=100)],
    "patch_alarm": [MUTED],
    "observe_by_key": [*keyed(NARROW), *keyed(SAMPLED)],
    "infer_by_key": [*keyed(NARROW), *keyed(SAMPLED)],
    "v2_infer": [Body("digits", JSON, open_inference, 1 << 19)],
    "v2_version_infer": [Body("digits", JSON, open_inference, 1 << 19)],
    # These take a few short fields.
    "patch_layer": [],
    "reset": [],
    "put_snapshot": [],
    "rollback": [],
    "put_model_snapshot": [],
    "rollback_model": [],
    "patch_model_alarm": [],
    "accept_incident": [],
}
