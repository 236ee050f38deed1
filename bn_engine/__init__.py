"""Durable, versioned BatchNorm layers as a library.

>>> with Engine("layers.db") as engine:
...     engine.create("features", num_features=3)
...     normalized = engine.train("features", batch)
...     engine.commit(writes.snapshot("features", "prod"))
...     served = engine.infer("features", rows, Pin(snapshot="prod"))
"""

from bn_engine.catalog import writes
from bn_engine.catalog.policy import Policy
from bn_engine.config import ConfigPatch, LayerConfig
from bn_engine.engine import Engine
from bn_engine.errors import BatchNormError, Conflict, InvalidInput, NotFound, SetupError, Unavailable
from bn_engine.layer import Layer, Pin
from bn_engine.moments import Moments
from bn_engine.shards import Shard

__all__ = [
    "BatchNormError",
    "ConfigPatch",
    "Conflict",
    "Engine",
    "InvalidInput",
    "Layer",
    "LayerConfig",
    "Moments",
    "NotFound",
    "Pin",
    "Policy",
    "SetupError",
    "Shard",
    "Unavailable",
    "writes",
]
