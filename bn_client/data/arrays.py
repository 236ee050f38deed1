"""The caller's tensors as NumPy arrays, and back. Whoever holds a torch tensor has imported torch already."""

import sys
from typing import Any

import numpy as np

from bn_core.arrays import BFLOAT16, FLOAT64, Array
from bn_core.errors import InvalidInput

_NOT_NUMBERS = {"U": "text", "O": "Python objects; write a missing value as NaN, not None"}  # by NumPy's kind


def is_instance(value: object, module: str, *classes: str) -> bool:
    """`isinstance`, without importing the module."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name) for name in classes))


def to_array(value: Any, field: str) -> Array:
    if is_instance(value, "scipy.sparse", "sparray", "spmatrix"):
        raise InvalidInput("invalid_value", f"{field} is sparse, and centring would fill it; pass .toarray()")
    try:
        array = _from_torch(value) if is_instance(value, "torch", "Tensor") else np.asarray(value)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InvalidInput("invalid_value", f"{field} is not a dense array of numbers: {error}") from None
    if array.dtype == bool:
        array = array.astype(FLOAT64)
    if array.dtype != BFLOAT16 and (array.dtype.kind not in "fiu" or array.itemsize > 8):
        got = _NOT_NUMBERS.get(array.dtype.kind, array.dtype)
        raise InvalidInput("unsupported_dtype", f"{field} must hold integers or floats of up to 64 bits, got {got}")
    if is_instance(value, "numpy.ma", "MaskedArray"):  # the values under the mask are not data
        return np.where(np.ma.getmaskarray(value), np.nan, array)
    return array


def like(original: Any, array: Array) -> Any:
    """The array as a tensor on the original's device, if that is one."""
    if not is_instance(original, "torch", "Tensor"):
        return array
    torch = sys.modules["torch"]
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(original.device)
    return torch.from_numpy(array).to(original.device)


def _from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    bfloat16 = tensor.dtype == torch.bfloat16  # torch has no NumPy type for it, so its bits go as integers
    array: Array = (tensor.detach().view(torch.int16) if bfloat16 else tensor).numpy(force=True)
    return array.view(BFLOAT16) if bfloat16 else array
