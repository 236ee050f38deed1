"""Inference requests and answers: JSON, perhaps followed by a tensor's raw bytes."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import orjson

from bn_core.arrays import BFLOAT16, Array
from bn_core.errors import InvalidInput, excerpt
from bn_engine.layers.layer import Layer
from service.codecs.base import checked_shape, memory_of, view_as
from service.codecs.frames import LONGEST_BODY, BinaryFrame, Frame, FrameWithId, JsonFrame
from service.codecs.json import reshaped
from service.codecs.json_arrays import LISTS, JsonDocument, describe, dump_array, small_list
from service.errors import RequestError
from service.reply import JSON_TYPE, Buffer, Reply

DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": BFLOAT16,
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{
        f"{kind}{bits}": np.dtype(f"<{kind[0].lower()}{bits // 8}")
        for kind in ("INT", "UINT")
        for bits in (8, 16, 32, 64)
    },
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH_HEADER = b"inference-header-content-length"
_LONGEST_REMEMBERED = 512
_UNSUPPORTED_PARAMETERS = ("shared_memory_region", "classification")  # ignoring these would answer wrongly


class Envelope(NamedTuple):
    """What a request says besides its values."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    binary_size: int | None
    request_id: str | None
    output_name: str
    binary_output: bool
    source: str | None


def header_length(headers: dict[bytes, bytes]) -> int | None:
    """How many bytes of the body are JSON, if the request uses the binary extension."""
    value = headers.get(_LENGTH_HEADER)
    if value is None:
        return None
    if not value.isdigit() or len(value) > 15:
        raise RequestError("malformed_header", f"Inference-Header-Content-Length is a size, got {excerpt(value)}")
    if int(value) == 0:
        raise RequestError(
            "malformed_header",
            "Inference-Header-Content-Length: 0 marks a raw binary request, which has no shape or type and is not "
            "served; send a JSON header before the bytes",
        )
    return int(value)


def decode(body: Buffer, json_length: int | None, reserve: Callable[[int], None]) -> tuple[Envelope, Array]:
    if json_length is None:
        text, raw = body, memoryview(b"")
    elif json_length > len(body):
        raise RequestError("malformed_body", f"the JSON header claims {json_length} bytes of a body of {len(body)}")
    else:
        text, raw = body[:json_length], memoryview(body)[json_length:]
    if raw and len(text) < _LONGEST_REMEMBERED:
        envelope, values = _read_remembered(bytes(text))
    else:
        envelope, values = _read(text, reserve)
    if len(raw) != (envelope.binary_size or 0):
        raise RequestError(
            "malformed_body", f"binary_data_size is {envelope.binary_size}, and {len(raw)} bytes follow the JSON"
        )
    return envelope, view_as(raw, envelope.dtype, envelope.shape, "the input") if values is None else values


def encode(envelope: Envelope, layer: Layer, output: Array) -> Reply:
    tensor: dict[str, Any] = {"name": envelope.output_name, "datatype": _NAMES[output.dtype], "shape": output.shape}
    if envelope.binary_output:
        tensor["parameters"] = {"binary_data_size": output.nbytes}
    answer = {"model_name": layer.name, "model_version": str(layer.version)}
    if envelope.request_id is not None:
        answer["id"] = envelope.request_id
    text = orjson.dumps({**answer, "outputs": [tensor]})
    if not envelope.binary_output:
        return Reply([text.removesuffix(b"}]}") + b',"data":', *dump_array(output.reshape(-1)), b"}]}"], JSON_TYPE)
    reply = Reply([text, memory_of(output)], b"application/octet-stream")
    reply.raw_headers.append((_LENGTH_HEADER, b"%d" % len(text)))
    return reply


def frame_of(body: Buffer, json_length: int | None, envelope: Envelope, values: Array) -> Frame | None:
    """Return the frame of a request that is binary both ways and has no ID, or that is JSON both ways."""
    if envelope.binary_size and envelope.binary_output and envelope.request_id is None:
        return BinaryFrame.of(body[:json_length], envelope.dtype)
    if json_length is not None or envelope.binary_output or len(body) > LONGEST_BODY:
        return None
    if envelope.request_id is None:
        return JsonFrame.of(bytes(body), values, answers_flat=True)
    return FrameWithId.of(bytes(body), values)


@lru_cache(1024)  # a client's binary requests mostly repeat one header
def _read_remembered(text: bytes) -> tuple[Envelope, Array | None]:
    return _read(text, lambda _: None)


def _read(text: Buffer, reserve: Callable[[int], None]) -> tuple[Envelope, Array | None]:
    """The envelope, and the values if the JSON holds them. Unknown fields pass, as the protocol's clients expect."""
    document = JsonDocument(text, reserve)
    request = document.fields(document.root, "the request")
    tensor = _only(document, request.get("inputs"), "inputs")
    datatype = tensor.get("datatype")
    if not isinstance(datatype, str) or datatype not in DTYPES:
        raise InvalidInput("unsupported_dtype", f"datatype is one of {', '.join(DTYPES)}; got {describe(datatype)}")
    outputs = request.get("outputs")
    none_named = outputs is None or (isinstance(outputs, LISTS) and not len(outputs))
    output = {} if none_named else _only(document, outputs, "outputs")
    parameters = _parameters(document, request)
    binary_by_default = _typed(parameters, "binary_data_output", bool, False)
    envelope = Envelope(
        DTYPES[datatype],
        checked_shape(small_list(tensor.get("shape")), "the input"),
        _typed(_parameters(document, tensor), "binary_data_size", int, None),
        _typed(request, "id", str, None),
        _typed(output, "name", str, "output"),
        _typed(_parameters(document, output), "binary_data", bool, binary_by_default),
        _typed(parameters, "source", str, None),
    )
    if (envelope.binary_size is None) == (tensor.get("data") is None):
        raise InvalidInput("invalid_value", "the input needs either data or the parameter binary_data_size")
    if envelope.binary_size is not None:
        return envelope, None
    other_lists = 2 if outputs is None else 3  # inputs, shape and outputs
    values = document.arrays({"data": tensor["data"]}, other_lists)["data"]
    return envelope, _cast(reshaped(values, envelope.shape, "data"), datatype)


def _cast(values: Array, datatype: str) -> Array:
    """JSON's numbers in the type that they claim to have. Integers must be exactly that."""
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(DTYPES[datatype], copy=False)
    if cast.dtype.kind in "iu" and (unfit := cast != values).any():
        index = int(unfit.argmax())
        raise InvalidInput("invalid_value", f"data[{index}] is {values.flat[index]}, which {datatype} cannot hold")
    return cast


def _only(document: JsonDocument, node: Any, field: str) -> dict[str, Any]:
    if not isinstance(node, LISTS) or len(node) != 1:
        got = len(node) if isinstance(node, LISTS) else describe(node)
        raise InvalidInput("invalid_value", f"{field} must list exactly one tensor, got {got}")
    return document.fields(node[0], f"{field}[0]")


def _parameters(document: JsonDocument, owner: dict[str, Any]) -> dict[str, Any]:
    if owner.get("parameters") is None:
        return {}
    parameters = document.fields(owner["parameters"], "parameters")
    for name in _UNSUPPORTED_PARAMETERS:
        if parameters.get(name):
            raise InvalidInput("invalid_value", f"the parameter {name} is not supported")
    return parameters


def _typed(fields: dict[str, Any], name: str, kind: type, default: Any) -> Any:
    value = fields.get(name)
    if value is None:
        return default
    if type(value) is not kind:
        raise InvalidInput("invalid_value", f"{name} must be of type {kind.__name__}, got {describe(value)}")
    if isinstance(value, str) and value.encode(errors="ignore").decode() != value:
        raise InvalidInput("invalid_value", f"{name} has half of a surrogate pair")
    return value
