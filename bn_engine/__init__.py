"""Durable, versioned BatchNorm layers as a library.

The examples in the docstrings take as given `np`, the package's own names, `rows` (an array that repeats [1.0, 10.0]
and [3.0, 30.0] 50 times), and an open `engine` whose layer "sensors" was made like this:

>>> with Engine("layers.db") as engine:
...     layer = engine.create("sensors", num_features=2, averaging="exact", scaling="standard", variance="biased")
...     version = engine.observe("sensors", rows)
...     snapshot = engine.commit(writes.snapshot("sensors", "prod"))
"""

from importlib import import_module
from typing import TYPE_CHECKING

from bn_core.errors import BatchNormError, Conflict, InvalidInput, NotFound, Unavailable
from bn_core.profile.moments import Moments
from bn_core.profile.shard import Shard
from bn_engine.errors import SetupError
from bn_engine.layers.config import ConfigPatch, LayerConfig

if TYPE_CHECKING:
    from bn_engine.catalog.policy import Policy
    from bn_engine.engine import Engine
    from bn_engine.layers.layer import Layer, Pin
    from bn_engine.operations import writes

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
_HOMES = {"Layer": "layers.layer", "Pin": "layers.layer", "Policy": "catalog.policy"}


def __getattr__(name: str) -> object:
    """The names that need Numba load on first use, so that `errors`, `config` and `arrays` stay light."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "writes":
        return import_module(f"{__name__}.operations.writes")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'engine')}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
