"""Numbers between JSON and arrays, without a Python object for each."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import orjson

from bn_core.arrays import MAX_RANK, Array, Floats
from bn_core.errors import InvalidInput, excerpt
from service.errors import RequestError
from service.reply import Buffer

try:
    import simdjson
except ImportError:  # it has no wheel for the newest Pythons
    simdjson = None

HAS_FAST_PARSER = simdjson is not None
LISTS: Any = (simdjson.Array, list) if simdjson else list
OBJECTS: Any = (simdjson.Object, dict) if simdjson else dict
ANSWER_BYTES_PER_VALUE = 26

_PARSED_A_BYTE, _PARSED_AN_ITEM, _PARSED_A_CONTAINER = 8, 128, 400  # measured, on the documents that grow most
_MOST_FIELDS = 64  # simdjson finds each key by a scan
_SHORT_BYTES = 1 << 13
_VALUES_AT_ONCE = 1 << 16  # between chances for other threads to take the GIL
_SATURATED_LENGTH = 0xFFFFFF  # simdjson counts a list's items only this far
_NUMBER_OR_NULL = {int, float, type(None)}
_FLAT_PARSER = simdjson and simdjson.Parser()  # making one takes longer than reading a row


class JsonDocument:
    """A parsed body. `root` and its nodes are simdjson's lazy views or, for lenient JSON, Python's own types."""

    __slots__ = ("_lists", "root")

    def __init__(self, body: Buffer, reserve: Callable[[int], None]) -> None:
        lists = _occurrences(body, b"[")
        items = len(body) // 2 if len(body) < _SHORT_BYTES else lists + _occurrences(body, b",")
        reserve(2 * len(body) + 40 * items)  # simdjson's copy, strings, index and tape, and our float64
        if simdjson:
            try:
                self.root, self._lists = simdjson.Parser().parse(body), lists
                return
            except (ValueError, RuntimeError):
                pass
        # NaN, Infinity, 1e999 and 30-digit integers are read, so that a refusal can say where they are.
        reserve(96 * items)
        self.root, self._lists = _parse_leniently(body), -1

    def fields(self, node: Any, what: str) -> dict[str, Any]:
        if not isinstance(node, OBJECTS):
            raise InvalidInput("invalid_value", f"{what} must be a JSON object, got {describe(node)}")
        if len(node) > _MOST_FIELDS:
            raise InvalidInput("invalid_value", f"{what} has {len(node)} fields, far more than are known")
        fields = {key: node[key] for key in node if "\0" not in key}  # where the look-up would cut a key short
        if len(fields) < len(node):
            raise InvalidInput("invalid_value", f"{what} gives a field twice, or one with a NUL in its name")
        return fields

    def arrays(self, nodes: Mapping[str, Any], other_lists: int = 0) -> dict[str, Floats]:
        """Nested lists of numbers as float64, with NaN for null. Anything irregular is refused.

        simdjson's `as_buffer` flattens whatever it meets. It is safe once the rows are known to be equally long,
        and they, with the `other_lists` that the caller has seen in the document, account for its every `[`.
        Otherwise each value is looked at.
        """
        shapes, lists = {}, other_lists
        for field, node in nodes.items():
            shapes[field], own_lists = _regular_shape(node, field)
            lists += own_lists
        return {field: self._values(node, field, shapes[field], lists) for field, node in nodes.items()}

    def _values(self, node: Any, field: str, shape: list[int], lists: int) -> Floats:
        if lists == self._lists:
            try:
                return np.frombuffer(node.as_buffer(of_type="d")).reshape(shape)
            except (TypeError, ValueError):
                pass
        values, position = np.empty(math.prod(shape)), 0
        for row in _rows(node, len(shape)):
            items = iter(row)
            while chunk := list(islice(items, _VALUES_AT_ONCE)):
                if not _NUMBER_OR_NULL.issuperset(map(type, chunk)):
                    offset = next(i for i, item in enumerate(chunk) if type(item) not in _NUMBER_OR_NULL)
                    index = "".join(f"[{i}]" for i in np.unravel_index(position + offset, shape))
                    raise InvalidInput(
                        "invalid_value", f"{field}{index} must be a number, got {describe(chunk[offset])}"
                    )
                values[position : position + len(chunk)] = chunk
                position += len(chunk)
        return values.reshape(shape)


def flat_numbers(text: bytes) -> memoryview | None:
    """Return the float64 bytes of a short, flat list of numbers. Anything else is left to `JsonDocument`."""
    if not _FLAT_PARSER or text.rfind(b"[") != 0:
        return None
    try:
        return memoryview(_FLAT_PARSER.parse(text).as_buffer(of_type="d"))
    except (ValueError, TypeError, RuntimeError):
        return None


def small_list(node: Any) -> Any:
    """A short list, such as a shape, as a Python list. Anything else as words for an error."""
    if isinstance(node, LISTS) and len(node) <= 2 * MAX_RANK:
        return [item if type(item) in _NUMBER_OR_NULL else describe(item) for item in node]
    return describe(node)


def describe(node: Any) -> str:
    if isinstance(node, LISTS):
        return "a list"
    if isinstance(node, OBJECTS):
        return "an object"
    return f"the text {excerpt(node)}" if isinstance(node, str) else json.dumps(node)


def dump_array(array: Array) -> Iterator[Buffer]:
    """The array as nested lists, in pieces. NaN becomes null."""
    if array.size <= _VALUES_AT_ONCE:
        yield dump_few(array)
        return
    rows = _VALUES_AT_ONCE // (array.size // len(array))
    for start in range(0, len(array), rows or 1):
        yield b"," if start else b"["
        if rows:
            [piece] = dump_array(array[start : start + rows])
            yield memoryview(piece)[1:-1]
        else:
            yield from dump_array(array[start])
    yield b"]"


def dump_few(array: Array) -> bytes:
    """Return the array as nested lists, in one piece."""
    return orjson.dumps(array.astype(np.float32) if array.itemsize == 2 else array, option=orjson.OPT_SERIALIZE_NUMPY)


def _parse_leniently(body: Buffer) -> Any:
    try:
        return json.loads(str(body, "utf-8-sig"), parse_int=_integer, object_pairs_hook=_object)
    except RecursionError:
        raise RequestError("malformed_body", "the JSON is nested too deeply") from None
    except ValueError as error:
        raise RequestError("malformed_body", f"the body is not JSON: {error}") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise InvalidInput("invalid_value", "an object in the body gives a field twice")
    return fields


def _integer(digits: str) -> int | float:
    """Keep a whole number exact within 64 bits, as the other parsers do."""
    return int(digits) if len(digits) <= 20 and -(1 << 63) <= int(digits) < 1 << 64 else float(digits)


def parsed_bytes(text: Buffer) -> int:
    """Return the memory that JSON may need as Python objects, and then as a checked document."""
    containers = _occurrences(text, b"[") + _occurrences(text, b"{")
    return _PARSED_A_BYTE * len(text) + _PARSED_AN_ITEM * _occurrences(text, b",") + _PARSED_A_CONTAINER * containers


def _occurrences(body: Buffer, byte: bytes) -> int:
    if len(body) < _SHORT_BYTES:
        return bytes(body).count(byte)
    text, step = np.frombuffer(body, np.uint8), 1 << 18
    return sum(int(np.count_nonzero(text[i : i + step] == byte[0])) for i in range(0, len(text), step))


def _length(node: Any) -> int:
    return len(node) if len(node) < _SATURATED_LENGTH else sum(1 for _ in node)


def _regular_shape(node: Any, field: str) -> tuple[list[int], int]:
    """With the number of lists that it takes."""
    if not isinstance(node, LISTS):
        raise InvalidInput("invalid_value", f"{field} must be a list of numbers, got {describe(node)}")
    shape: list[int] = []
    first, lists, rows = node, 0, 1
    while isinstance(first, LISTS):
        if len(shape) == MAX_RANK:
            raise InvalidInput("shape_mismatch", f"{field} is nested deeper than the highest rank, 8")
        shape.append(length := _length(first))
        lists, rows = lists + rows, rows * length
        first = first[0] if length else None
    if len(shape) > 1 and shape[0] > (len(shape) == 2):  # a lone row is like itself
        _require_regular(node, shape, field)
    return shape, lists


def _require_regular(node: Any, shape: list[int], place: str) -> None:
    for index, item in enumerate(node):
        if not isinstance(item, LISTS) or _length(item) != shape[1]:
            got = f"{_length(item)}" if isinstance(item, LISTS) else describe(item)
            raise InvalidInput(
                "shape_mismatch", f"{place}[{index}] must be a list of {shape[1]} like the first, got {got}"
            )
        if len(shape) > 2:
            _require_regular(item, shape[1:], f"{place}[{index}]")


def _rows(node: Any, rank: int) -> Iterator[Any]:
    if rank == 1:
        yield node
    else:
        for item in node:
            yield from _rows(item, rank - 1)
