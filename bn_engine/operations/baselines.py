"""Taking, extending, reading and dropping a layer's baseline."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from bn_core.arrays import Floats
from bn_core.errors import InvalidInput, NotFound, whole_number
from bn_core.profile.profile import Merger, Profile
from bn_core.profile.quantiles import Quantiles
from bn_core.profile.shard import Shard
from bn_engine.catalog.draft import Draft
from bn_engine.core import Core
from bn_engine.layers.baseline import FEWEST_ROWS, Baseline
from bn_engine.layers.batch import Batch
from bn_engine.layers.layer import Layer
from bn_engine.layers.scaling import divisor
from bn_engine.layers.shards import merge_shards
from bn_engine.layers.state import require_finite_result
from bn_engine.monitor.record.buckets import LONGEST_WINDOW
from bn_engine.monitor.score import misfit
from bn_engine.operations.changes import Change, Described, require_same_channels


def of(layer: Layer) -> Baseline:
    if layer.baseline is None:
        raise NotFound("baseline_not_found", f"version {layer.version} of layer {layer.name!r} has no baseline")
    return layer.baseline


def taking(core: Core, layer: Layer, rows: Batch | Sequence[Shard]) -> Change:
    """The same statistics, with these rows as the baseline."""
    if isinstance(rows, Batch):
        rows.require_values(1, "take a baseline from")
        profile = core.normalizer.measure(rows).profile()
        # A large batch's points come from a sample, and a GPU rounds its moments otherwise, so only its bytes repeat.
        return _replacing(layer, profile, f"baseline {rows.digest('').hexdigest()}", {})
    profile = merge_shards(layer.config, rows)
    return _replacing(layer, profile, "baseline", _arguments(profile))


def taking_window(core: Core, layer: Layer, seconds: int) -> Change:
    """The same statistics, with the recorded traffic as the baseline. It reads the store."""
    if whole_number("window", seconds, least=1) > LONGEST_WINDOW:
        raise InvalidInput("invalid_value", f"traffic is kept for {LONGEST_WINDOW} seconds, not {seconds}")
    profile = core.reports.profile(layer, seconds)
    return _replacing(layer, profile, f"baseline window {seconds}", {}, f"the last {seconds} s of traffic")


def extending(learn: Change, profile: Profile) -> Change:
    """Learn from some rows, and merge them into the baseline."""

    def change(draft: Draft) -> Layer:
        layer = learn(draft)
        if (earlier := layer.baseline) is None:
            return with_baseline(layer, profile, layer.yardstick, "the shards")
        merger = Merger()
        merger.add(earlier.profile, earlier.strata)
        merger.add(profile)
        merged = merger.profile(min(earlier.profile.resolution, profile.resolution))
        # Statistics that a bad batch has spoilt must not become the standard, only because good rows followed.
        with np.errstate(all="ignore"):
            values = np.array([merged.moments.mean, divisor(layer.config, merged.moments)])
            were_better = misfit(values, earlier.statistics) < misfit(values, layer.yardstick)
        statistics = np.where(were_better, earlier.statistics, layer.yardstick)
        return with_baseline(layer, merged, statistics, "the shards", merger.strata())

    return Described(change, "moments and baseline", _arguments(profile))


def _drop(draft: Draft) -> Layer:
    of(draft.layer)
    return replace(draft.layer.next(draft.layer.state), baseline=None)


dropping: Change = Described(_drop, "baseline dropped", {}, despite_frozen=True)


def _replacing(
    measured_on: Layer, profile: Profile, kind: str, arguments: dict[str, ArrayLike], origin: str = "the data"
) -> Change:
    def change(
        draft: Draft,
    ) -> Layer:  # it checks only now, so that a repeat is recognized after its window has emptied
        require_same_channels(draft.layer, measured_on.config)
        return with_baseline(draft.layer.next(draft.layer.state), profile, draft.layer.yardstick, origin)

    return Described(change, kind, arguments, despite_frozen=True)


def with_baseline(
    layer: Layer, profile: Profile, statistics: Floats, origin: str, strata: Sequence[Quantiles] = ()
) -> Layer:
    if not profile.moments.count.any():
        raise InvalidInput("empty_batch", f"a baseline needs values, and there are none in {origin}")
    if profile.rows < FEWEST_ROWS:
        raise InvalidInput(
            "batch_too_small", f"a baseline needs {FEWEST_ROWS} rows, and got {profile.rows} from {origin}"
        )
    require_finite_result(layer.config, "the baseline's mean", profile.moments.mean)
    require_finite_result(layer.config, "the baseline's variance", profile.moments.var)
    return replace(layer, baseline=Baseline(layer.version, profile, statistics, layer.config.eps, strata).shelved())


def _arguments(profile: Profile) -> dict[str, ArrayLike]:
    points = profile.quantiles.points if profile.quantiles else 0
    return {"samples": profile.rows, "moments": profile.moments.table, "missing": profile.missing, "points": points}
