"""Compiles, or loads from the cache, every kernel, so that no request has to wait for that."""

import math

import numpy as np

from bn_engine.arrays import LARGEST
from bn_engine.averaging import fold
from bn_engine.backends import fused
from bn_engine.batch import Batch
from bn_engine.config import LayerConfig
from bn_engine.layer import CURRENT, Layer
from bn_engine.moments import Moments
from bn_engine.monitor.drift import batch_shift, onset
from bn_engine.monitor.traffic import Traffic
from bn_engine.normalizer import Normalizer
from bn_engine.transform import Transform


def warm_up(normalizer: Normalizer, *, with_torch: bool = False) -> None:
    for config in (LayerConfig(num_features=2), LayerConfig(num_features=2, averaging="exact")):
        layer = Layer.new("warm-up", config)
        for dtype in [dtype for dtype in LARGEST if with_torch or dtype in fused.DTYPES]:
            measured = normalizer.measure(Batch(np.eye(2).astype(dtype), config))
            moments = Moments.merged([measured.moments], 2)
            transform = Transform.of_batch(config, fold(config, layer.state, moments), moments)
            normalizer.require_fit(measured, transform, math.inf)
            traffic = Traffic.empty(2)
            traffic.add(moments.table, measured.apply(transform), 2, CURRENT, 0.0)
        batch_shift(layer, moments)
        onset([traffic], 0, layer)


if __name__ == "__main__":  # at install time, so that the first start is as quick and small as later ones
    warm_up(Normalizer("cpu"))
