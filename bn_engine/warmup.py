"""Compiles, or loads from the cache, every kernel, so that no request has to wait for that."""

import math

import numpy as np

from bn_engine.arrays import LARGEST
from bn_engine.averaging import fold
from bn_engine.baseline import Baseline, Profile
from bn_engine.batch import Batch
from bn_engine.config import LayerConfig
from bn_engine.layer import Layer
from bn_engine.monitor.alarm.measures import measure
from bn_engine.monitor.drift.comparison import compare
from bn_engine.monitor.drift.evidence import Evidence, Reference
from bn_engine.monitor.record.grouped_rows import GroupedRows
from bn_engine.monitor.record.traffic import Traffic
from bn_engine.monitor.score import batch_shift
from bn_engine.monitor.sketch import Sketch
from bn_engine.normalizer import Normalizer
from bn_engine.sampling import pick
from bn_engine.transform import Transform


def warm_up(normalizer: Normalizer) -> None:
    layer = Layer.new("warm-up", config := LayerConfig.of(num_features=2))
    for dtype in LARGEST:
        batch = Batch(np.eye(2).astype(dtype), config)
        normalizer.apply_to_few(batch.copy(), layer.transform, math.inf)
        measured = normalizer.measure(batch)
        profile = Profile.merged([measured.profile()] * 2, 2)
        measured.operand.survey(layer.yardstick)
        normalizer.require_fit(
            measured, transform := Transform.of_batch(config, layer.state, profile.moments), math.inf
        )
        measured.apply(transform)
        normalizer.backward(layer, batch, batch.copy(), training=True)
        pick(np.zeros((1, 1, 2), dtype), 1)
    for settings in ({}, {"averaging": "exact"}, {"averaging": "decay", "half_life": 1}):
        fold(LayerConfig.of(num_features=2, **settings), layer.state, profile.moments)
    normalizer.backends.batches.clear()
    if profile.summary:
        profile.summary.to_bytes()
    batch_shift(layer, profile.moments)
    measure(Sketch.of(profile))
    grouped = GroupedRows[int](2, 0)
    grouped.add([0], np.zeros(1, np.intp), np.zeros((1, 2)))
    grouped.absorb([0], grouped.finished())
    reference = Reference(layer.yardstick, np.ones(2), 1, Baseline(0, profile, layer.yardstick, config.eps))
    compare(Evidence(reference, [Traffic.of_shards(profile, layer.yardstick)]))


if __name__ == "__main__":  # at install time, so that the first start is as quick and small as later ones
    warm_up(Normalizer("cpu"))
