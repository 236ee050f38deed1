"""A table that was measured elsewhere: as a whole, by key, and by step."""

import json
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xxhash

from bn_core.profile.categories import NO_CATEGORIES, Watchlist
from bn_core.profile.groups import ANY, Groups
from bn_core.profile.part import Part
from bn_core.profile.shard import Shard
from bn_engine.layers.config import LayerConfig


class MeasuredTable(NamedTuple):
    config: LayerConfig  # of the layer that it was measured for
    whole: Shard
    by_key: Groups | None = None  # in the order of their labels, which are the names of the keys' layers
    history: Groups | None = None  # by step, and again by step and key
    step: int | None = None  # the history's
    watchlist: Watchlist = NO_CATEGORIES  # the categories that a fit is to watch
    parts: tuple[Part | None, ...] = ()  # of the whole, besides those of its shard

    @classmethod
    def of(cls, config: LayerConfig, whole: Shard, groups: Groups | None, step: int | None) -> "MeasuredTable":
        """Return the table with these groups, of which some are whole keys and the others have a start."""
        if groups is None:
            return cls(config, whole, step=step)
        dated, by_key = groups.starts != ANY, None
        if not dated.all():
            undated = groups.only(~dated)
            by_key = replace(
                undated, labels=[groups.labels[key] for key in undated.keys.tolist()], keys=np.arange(len(undated.keys))
            )
        return cls(config, whole, by_key, groups.only(dated) if dated.any() else None, step)

    def digest(self, purpose: bytes) -> bytes:
        """Return a hash of the columns, the keys, the steps and the moments. Stores hold these: never change it."""
        names = [self.config.feature_names, self.step, self.by_key and self.by_key.labels]
        arrays = [self.whole.count, self.whole.mean, self.whole.var]
        arrays += [self.by_key.moments] if self.by_key else []
        arrays += [self.history.starts, self.history.moments] if self.history else []
        digest = xxhash.xxh3_128(purpose + json.dumps(names).encode())
        for array in arrays:
            digest.update(np.ascontiguousarray(array, "<f8").data)
        return digest.digest()
