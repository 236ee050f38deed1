"""The types of arrays and of their values."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from bn_core.errors import InvalidInput, excerpt

Array = NDArray[Any]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

MAX_FEATURES = 65_536
MAX_RANK = 8

FLOAT64: np.dtype[Any] = np.dtype(np.float64)
BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)

# The floating types, each with its largest finite value.
LARGEST: dict[np.dtype[Any], float] = {
    np.dtype(kind): float(ml_dtypes.finfo(kind).max) for kind in (np.float16, BFLOAT16, np.float32, np.float64)
}


def result_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which numbers come back. Floats keep theirs, and small integers fit float32 exactly."""
    if dtype in LARGEST:
        return dtype
    if dtype.kind in "iu" and not dtype.fields:
        return np.dtype(np.float32 if dtype.itemsize <= 2 else np.float64)
    if dtype.kind == "f" and dtype.itemsize <= 8 and not dtype.fields:
        return np.dtype(dtype.type)
    raise InvalidInput(
        "unsupported_dtype", f"expected float16, bfloat16, float32, float64 or integers, got {excerpt(str(dtype))}"
    )


def as_array(value: object, name: str) -> Array:
    try:
        return np.asarray(value)
    except ValueError:
        raise InvalidInput("shape_mismatch", f"the rows of {name} differ in length") from None
