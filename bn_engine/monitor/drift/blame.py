"""Whether a drift is the traffic's fault or the statistics', and since when the statistics have been wrong."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from bn_core.arrays import Floats
from bn_engine.layers.layer import CURRENT, Layer
from bn_engine.monitor.advice.last_good import kept_version, last_good
from bn_engine.monitor.drift.comparison import Comparison, compare
from bn_engine.monitor.drift.dating import Since
from bn_engine.monitor.drift.deviations import Deviations, Reference
from bn_engine.monitor.drift.verdicts import Drift
from bn_engine.monitor.drift.window import Window
from bn_engine.monitor.record.bucket_rows import Stretch
from bn_engine.monitor.score import misfit
from bn_engine.tuning import TUNING


@np.errstate(all="ignore")
def apportioned(window: Window, drift: Drift, channel: int) -> Comparison:
    """Return the report's channels, with the reason `statistics` wherever the window shows that those moved.

    Without a baseline, a gap between traffic and statistics does not say which of them moved. The statistics did if
    the ones that last fitted `channel` also fit the traffic that has come since.
    """
    channels = drift.channels
    if drift.baseline or drift.pin != CURRENT or window.served[0].version == drift.reference.version:
        return channels
    reference = window.versions.reference(drift.reference)
    served = window.held_against(drift.reference)
    good = _last_fitting(served, channel, channels, reference)
    if good is None:
        return channels
    then = reference.serving(served[good].statistics())
    since_then = served[good + 1 :] or served
    later = compare(Deviations(then, (stretch.traffic(with_quantiles=False) for stretch in since_then)))
    fitted_better = later.score < misfit(_mean_and_sigma(later, reference), reference.statistics)
    return channels.blaming_statistics(fitted_better & ~later.drifted)


def misfit_since(window: Window, drift: Drift, channel: int) -> Since:
    """Return since when a channel's traffic, which itself never changed, has been served by the wrong statistics."""
    if drift.pin != CURRENT:
        first_served = window.held_against(drift.reference)[0].starts_at
        moved_at = int(window.versions.tagged_at(drift.pin))
        return Since(max(moved_at, first_served), maybe_earlier=moved_at < first_served)
    good = _last_fitting(window.stored, channel, drift.channels, window.versions.reference(drift.reference))
    if good is None:
        return Since(window.stored[0].starts_at, maybe_earlier=True)
    later = window.stored[good + 1 :]
    return Since(later[0].starts_at if later else int(drift.reference.updated_at), maybe_earlier=False)


@np.errstate(all="ignore")
def spoilt_since(window: Window, drift: Drift, channel: int) -> tuple[Since, Layer | None]:
    """Return since when a channel's statistics have been wrong, and the last version that fits every spoilt channel."""
    versions = window.versions
    reference = versions.reference(drift.reference)
    live = good = _mean_and_sigma(drift.channels, reference)
    seen, hints = _last_fitting(window.stored, channel, drift.channels, reference), []
    if seen is not None:
        hints.append(window.stored[seen].version)
        of_their_time = (reference.serving(stretch.statistics()).statistics for stretch in window.stored)
        good = reduce(
            lambda best, other: np.where(misfit(live, other) < misfit(live, best), other, best), of_their_time
        )
    if drift.baseline:
        hints.append(drift.baseline.taken_at)
        good = drift.baseline.statistics
    last_that_fits = partial(last_good, versions.cache, drift.reference, live, good, hints)
    earlier = last_that_fits([channel])
    spoiler = earlier and kept_version(versions.cache, earlier.name, earlier.version + 1)
    if spoiler:
        since = Since(int(max(spoiler.updated_at, versions.tagged_at(drift.pin))), maybe_earlier=False)
    else:
        since = misfit_since(window, drift, channel)
    return since, last_that_fits(np.flatnonzero(drift.channels.spoilt).tolist())


def _mean_and_sigma(channels: Comparison, reference: Reference) -> Floats:
    return np.array([channels.mean, np.sqrt(channels.var + reference.eps)])


@np.errstate(all="ignore")
def _last_fitting(stretches: Sequence[Stretch], channel: int, traffic: Comparison, reference: Reference) -> int | None:
    """Return the last stretch whose statistics fit the channel's traffic clearly better than the present ones do."""
    live = _mean_and_sigma(traffic, reference)[:, channel]
    running = np.array([stretch.statistics()[:, channel].tolist() for stretch in stretches]).T
    misfits = misfit(live, reference.channel(channel).serving(running).statistics)
    now = misfit(live, reference.statistics[:, channel])
    close = TUNING.blame.close_fit * reference.threshold
    if now - misfits.min() > close:
        return int(np.flatnonzero(misfits <= misfits.min() + close)[-1])
    return None
