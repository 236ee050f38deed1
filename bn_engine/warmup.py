"""Compiles, or loads from the cache, every kernel, so that no request has to wait for that."""

import math

import numpy as np

from bn_core.arrays import LARGEST
from bn_engine.backends.normalizer import Normalizer
from bn_engine.backends.sampling import pick
from bn_engine.layers.alarm_settings import AlarmSettings
from bn_engine.layers.averaging import fold
from bn_engine.layers.baseline import Baseline
from bn_engine.layers.batch import Batch
from bn_engine.layers.config import LayerConfig
from bn_engine.layers.layer import Layer
from bn_engine.layers.transform import Transform
from bn_engine.monitor.alarm.subject import LayerSubject
from bn_engine.monitor.drift.comparison import compare
from bn_engine.monitor.drift.dating import total
from bn_engine.monitor.drift.deviations import Deviations, Reference
from bn_engine.monitor.judging.values import measured
from bn_engine.monitor.record import bucket_rows
from bn_engine.monitor.record.buckets import Bucket
from bn_engine.monitor.record.tails import Totals, with_tails
from bn_engine.monitor.score import batch_shift


def warm_up(normalizer: Normalizer) -> None:
    layer = Layer.new("warm-up", config := LayerConfig.of(num_features=2))
    for dtype in LARGEST:
        batch = Batch(np.eye(2).astype(dtype), config)
        normalizer.apply_to_few(batch.copy(), layer.transform, math.inf)
        surveyed = normalizer.measure(batch)
        profile = surveyed.profile()
        surveyed.operand.survey(layer.yardstick)
        normalizer.require_fit(
            surveyed, transform := Transform.of_batch(config, layer.state, profile.moments), math.inf
        )
        surveyed.apply(transform)
        normalizer.backward(layer, batch, batch.copy(), training=True)
        pick(np.zeros((1, 1, 2), dtype), 1)
    for settings in ({}, {"averaging": "exact"}, {"averaging": "decay", "half_life": 1}):
        fold(LayerConfig.of(num_features=2, **settings), layer.state, profile.moments)
    normalizer.backends.batches.clear()
    batch_shift(layer, profile.moments)
    measured(LayerSubject(layer.name, "", AlarmSettings(), [(layer.name, config)]), profile)
    traffic = with_tails(profile, layer.yardstick)
    Totals(2).absorb(Totals(2))
    bucket_rows.to_row(Bucket(layer.name, 0, 0, 0, 1, 0, None, layer.yardstick, traffic))
    reference = Reference(layer.yardstick, np.ones(2), 1, Baseline(0, profile, layer.yardstick, config.eps))
    compare(total([Deviations(reference, [traffic])]))


if __name__ == "__main__":  # at install time, so that the first start is as quick and small as later ones
    warm_up(Normalizer("cpu"))
