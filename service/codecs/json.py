"""JSON: nested lists, a flat list with its shape, or records."""

import math
from typing import Any

from bn_core.arrays import Array
from bn_core.errors import InvalidInput, excerpt
from service.codecs.base import Answer, Codec, Decoding, Payload, checked_shape
from service.codecs.frames import LONGEST_BODY, JsonFrame
from service.codecs.json_arrays import ANSWER_BYTES_PER_VALUE, LISTS, JsonDocument, dump_array, small_list
from service.codecs.json_records import Records, are_records, dump_records, read_records
from service.reply import Buffer

_FLAT = "flat"


def decode(body: Buffer, decoding: Decoding) -> Payload:
    document = JsonDocument(body, decoding.reserve)
    fields = document.fields(document.root, "the body")
    shape = fields.pop("shape", None)
    if fields.keys() != set(decoding.fields):
        raise InvalidInput(
            "invalid_value", f"expected the fields {[*decoding.fields]} and perhaps 'shape', got {excerpt([*fields])}"
        )
    if any(map(are_records, fields.values())):
        return _decode_records(fields, shape, decoding)
    tensors = document.arrays(fields, isinstance(shape, LISTS))
    if shape is not None:
        flat = tensors[decoding.fields[0]].ndim == 1
        shape = checked_shape(small_list(shape), "data")
        return Payload({name: reshaped(t, shape, name) for name, t in tensors.items()}, layout=_FLAT if flat else None)
    if all(tensor.shape == (0,) for tensor in tensors.values()):  # no rows, so nothing shows their width
        return Payload({name: t.reshape(0, decoding.config.num_features) for name, t in tensors.items()}, table=True)
    first, *others = tensors.values()
    is_small = not others and len(body) <= LONGEST_BODY
    return Payload(tensors, frame=JsonFrame.of(bytes(body), first) if is_small else None)


def _decode_records(fields: dict[str, Any], shape: object, decoding: Decoding) -> Payload:
    if shape is not None:
        raise InvalidInput("invalid_value", "records take no shape")
    if not all(map(are_records, fields.values())):
        raise InvalidInput("invalid_value", f"{' and '.join(fields)} must both be records, or neither")
    read = {name: read_records(fields[name], name, decoding) for name in decoding.fields}
    values, records, carried, frame = read[decoding.fields[0]]
    decoding.reserve(records.name_bytes * len(values))
    tensors = {name: own[0] for name, own in read.items()}
    return Payload(tensors, table=True, layout=records, keys=records.keys, frame=frame, categories=carried)


def reshaped(values: Array, shape: tuple[int, ...], field: str) -> Array:
    if values.shape not in (shape, (math.prod(shape),)):
        raise InvalidInput(
            "shape_mismatch",
            f"shape {[*shape]} needs {field} as a flat list of {math.prod(shape)} numbers, got shape {[*values.shape]}",
        )
    return values.reshape(shape)


def encode(answer: Answer) -> list[Buffer]:
    parts: list[Buffer] = []
    layout = answer.request.layout
    if answer.request.keys and type(layout) is not Records:
        layout = Records.of(answer.config, {}, answer.request.keys)
    flat, shape = layout is _FLAT, None
    for name, array in answer.tensors.items():
        parts.append(b'%b"%b":' % (b"," if parts else b"{", name.encode()))
        if array is None:
            parts.append(b"null")
        elif type(layout) is Records and array.ndim == 2:
            parts += dump_records(array, layout)
        else:
            shape = array.shape if shape is None else shape
            parts += dump_array(array.reshape(-1) if flat else array)
    if flat and shape is not None:
        parts.append(b',"shape":[%b]' % ",".join(map(str, shape)).encode())
    parts.append(b',"version":%d}' % answer.version)
    return parts


JSON = Codec(
    "application/json", decode, encode, binary=False, named_tensors=True, answer_bytes_per_value=ANSWER_BYTES_PER_VALUE
)
