import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bn_engine import InvalidInput
from service.codecs.json_arrays import JsonDocument
from tests.fuzz.decoders import SEEDS, accepted_by

PIECES = [b"", b"[", b"]", b"{", b"}", b",", b'"', b"-", b"0", b"9" * 20, b"null", b"true", b"[]", b"\xff", rb"\ud800"]
EDITS = st.lists(
    st.tuples(st.integers(0, 200), st.integers(0, 6), st.sampled_from(PIECES) | st.binary(max_size=3)), max_size=3
)


@pytest.mark.parametrize("seed", SEEDS, ids=range(len(SEEDS)))
@settings(max_examples=150)
@given(edits=EDITS)
def test_a_damaged_body_is_answered_or_refused_but_never_a_500(seed, edits):
    body = seed
    for position, length, piece in edits:
        position %= len(body) + 1
        body = body[:position] + piece + body[position + length :]
    assert accepted_by(body) or body != seed


@settings(max_examples=500)
@given(
    st.lists(
        st.recursive(st.integers(-9, 9) | st.none(), lambda items: st.lists(items, max_size=2), max_leaves=8),
        max_size=3,
    )
)
def test_nested_lists_are_read_exactly_when_numpy_finds_them_regular(data):
    document = JsonDocument(json.dumps(data).encode(), lambda _: None)
    try:
        expected = np.array(data, np.float64)
    except ValueError:
        with pytest.raises(InvalidInput):
            document.arrays({"data": document.root})["data"]
    else:
        np.testing.assert_array_equal(document.arrays({"data": document.root})["data"], expected, strict=True)
