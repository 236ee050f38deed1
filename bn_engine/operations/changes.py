"""A change computes a layer's next version. One that describes itself can be recognized when it is repeated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from bn_core.arrays import MAX_FEATURES, as_array
from bn_core.errors import Conflict
from bn_engine.catalog.draft import Draft
from bn_engine.layers.config import LayerConfig
from bn_engine.layers.layer import Layer
from bn_engine.operations.conditions import Conditions, check_idempotency_key

Change = Callable[[Draft], Layer]  # it leaves the draft as it is


@dataclass(slots=True)
class Described:
    make: Change
    kind: str  # its first word is the kind of the version that it makes
    arguments: Mapping[str, ArrayLike | None]
    despite_frozen: bool = False  # it leaves statistics and parameters alone

    def __call__(self, draft: Draft) -> Layer:
        return self.make(draft)


def fingerprinted(conditions: Conditions, changes: Mapping[str, Change]) -> Conditions:
    if conditions.offsets:
        conditions.offsets.check()
    if conditions.key is None:
        return conditions
    check_idempotency_key(conditions.key)
    if conditions.fingerprint:
        return conditions
    digest = xxhash.xxh3_128(f"{conditions.if_version}{conditions.offsets or ''}".encode())
    for name, change in sorted(changes.items()):
        if isinstance(change, Described):
            digest.update(f"{name} {change.kind}".encode(errors="replace"))
            for label, value in sorted(change.arguments.items()):
                array = as_array(value, label)
                digest.update(f"{label} {array.shape if array.size > 1 else ()}".encode())
                if array.size <= 4 * MAX_FEATURES:  # a larger one will be refused, so it is not worth a copy
                    digest.update(array.astype(np.float64).tobytes())
    # The first release stored the empty fingerprint for a library call.
    return conditions._replace(fingerprint=digest.digest(), former_fingerprint=conditions.former_fingerprint or bytes)


def require_same_channels(layer: Layer, measured_as: LayerConfig) -> None:
    if not layer.config.reads_batches_like(measured_as):
        raise Conflict("config_conflict", f"layer {layer.name!r} was recreated meanwhile; send it again")
