"""torch in float64, which every result is held against."""

import numpy as np
import torch

_MODULES = {2: torch.nn.BatchNorm1d, 3: torch.nn.BatchNorm1d, 4: torch.nn.BatchNorm2d, 5: torch.nn.BatchNorm3d}


def torch_layer(shape, **options):
    return _MODULES[len(shape)](shape[1], dtype=torch.float64, **options)


def as_float64(array):
    return torch.from_numpy(np.array(array, np.float64))


def train_output(x, eps=1e-5):
    return torch.nn.functional.batch_norm(as_float64(x), None, None, training=True, eps=eps).numpy()


def assert_close(actual, expected, tolerance):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, rtol=tolerance, atol=tolerance)
