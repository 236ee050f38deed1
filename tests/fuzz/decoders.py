"""Any bytes, through each decoder and back out: the result is an answer or one of our errors.

With atheris installed, `python -m tests.fuzz.decoders CORPUS_DIRECTORY -max_total_time=120` fuzzes by coverage.
"""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy

from bn_engine import BatchNormError, Layer, LayerConfig
from bn_engine.layers.batch import Batch
from service.codecs import CODECS, JSON
from service.codecs.base import Answer, Decoding, extent
from service.codecs.options import FormatQuery
from service.errors import STATUS
from service.http.budget import Budget
from service.oip import wire
from tests.support.api import to_npy

LAYER = Layer.new("fuzzed", LayerConfig(feature_names=["a", "b"], missing="skip"))
_X = np.array([[1, 2], [3, 4]], np.float32)
_TENSOR = {"name": "x", "datatype": "FP32", "shape": [2, 2]}
SEEDS = [
    b'{"data": [[1, 2.5], [null, -4e3]]}',
    b'{"data": [1, 2, 3, NaN], "shape": [1, 2, 2]}',
    b'{"data": [{"a": 1, "b": 2}, {"B": null}]}',
    b"a,b\n1,2\n3,\n",
    to_npy(_X),
    to_npy(np.asfortranarray(_X, ">i2")),
    safetensors.numpy.save({"data": _X}),
    json.dumps({"id": "1", "inputs": [{**_TENSOR, "data": _X.tolist()}], "outputs": [{"name": "y"}]}).encode(),
    json.dumps({"inputs": [{**_TENSOR, "parameters": {"binary_data_size": 16}}]}).encode() + _X.tobytes(),
]


def reserve(size):
    Budget(64 << 20).check(size, 0)


def through_codec(codec, body):
    payload = codec.decode(body, Decoding(LAYER.config, ["data"], FormatQuery(), reserve))
    values = Batch(payload.tensors["data"], LAYER.config, table=payload.table).values
    reserve(extent(values.shape) * 26)
    answer = Answer({"data": values}, 0, LAYER.config, payload)
    codec.encode(answer)
    json.loads(b"".join(JSON.encode(answer)))


def through_protocol(_, body):
    envelope, values = wire.decode(body, body.rfind(b"}") + 1, reserve)
    wire.encode(envelope, LAYER, Batch(values, LAYER.config).values)


def accepted_by(body):
    """How many decoders accept the body. Any error but a 4xx of ours escapes."""
    accepted = 0
    for attempt, codec in (*((through_codec, codec) for codec in CODECS), (through_protocol, None)):
        try:
            attempt(codec, body)
            accepted += 1
        except BatchNormError as error:
            assert STATUS[error.code] < 500
    return accepted


if __name__ == "__main__":
    import atheris

    for module in [module for name, module in sys.modules.items() if name.startswith("service.")]:
        for value in vars(module).values():
            for function in [value, *(vars(value).values() if isinstance(value, type) else ())]:
                if hasattr(function, "__code__") and function.__module__ == module.__name__:
                    atheris.instrument_func(function)
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(SEEDS):
        (corpus / f"seed-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, accepted_by)
    atheris.Fuzz()
