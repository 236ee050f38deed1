"""A table that was measured elsewhere: as a whole, by key, and by step."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from bn_engine.arrays import Array
from bn_engine.config import LayerConfig
from bn_engine.monitor.alarm.replay import History
from bn_engine.monitor.record.grouped_rows import Groups
from bn_engine.shards import Shard

ANY_TIME = -1  # the start of a group that holds all of a key's rows. No step starts then


class ByKey(NamedTuple):
    names: list[str]  # of the keys' layers
    groups: Groups


class MeasuredTable(NamedTuple):
    config: LayerConfig  # of the layer that it was measured for
    whole: Shard
    by_key: ByKey | None = None
    history: History | None = None
    step: int | None = None  # the history's

    def digest(self, purpose: bytes) -> bytes:
        """Return a hash of the columns, the keys, the steps and the moments. Stores hold these: never change it."""
        names = [self.config.feature_names, self.step, self.by_key and self.by_key.names]
        arrays = [self.whole.count, self.whole.mean, self.whole.var]
        arrays += [self.by_key.groups.moments] if self.by_key else []
        arrays += [self.history.starts, self.history.groups.moments] if self.history else []
        digest = xxhash.xxh3_128(purpose + json.dumps(names).encode())
        for array in arrays:
            digest.update(np.ascontiguousarray(array, "<f8").data)
        return digest.digest()


def split_groups(
    names: Sequence[str], tensors: Mapping[str, Array], unchosen: Sequence[int] = ()
) -> tuple[ByKey | None, History | None]:
    """Return the groups of whole keys, and those of steps. `names` are the keys' layers, and the tensors are sound."""
    if not tensors:
        return None, None
    starts, places = tensors["start"], tensors["key"]
    groups = Groups(tensors["rows"], tensors["moments"], tensors["sampled"], tensors["sample"], unchosen)
    dated = np.not_equal(starts, ANY_TIME)
    by_key = history = None
    if not dated.all():
        by_key = ByKey([names[place] for place in places[~dated].tolist()], groups.only(~dated))
    if dated.any():
        labels = [name.rpartition(".")[2] for name in names]
        history = History(starts[dated], places[dated], labels, groups.only(dated))
    return by_key, history
