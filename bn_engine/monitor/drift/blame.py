"""Whether a drift is the traffic's fault or the statistics', and since when the statistics have been wrong."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from bn_engine.arrays import Floats
from bn_engine.layer import CURRENT, Layer
from bn_engine.monitor.drift.comparison import Comparison, compare
from bn_engine.monitor.drift.dating import Since
from bn_engine.monitor.drift.evidence import Evidence, Reference
from bn_engine.monitor.drift.verdicts import Drift
from bn_engine.monitor.drift.window import Window
from bn_engine.monitor.last_good import last_good_version
from bn_engine.monitor.record.bucket_rows import Stretch
from bn_engine.monitor.score import misfit
from bn_engine.tuning import TUNING

_SNAPSHOTS_TRIED = 8  # each costs a read of the store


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
    later = compare(Evidence(then, (stretch.traffic(summarized=False) for stretch in since_then)))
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
def last_good(window: Window, drift: Drift, channel: int) -> tuple[Since, Layer | None]:
    """Return since when a channel's statistics have been wrong, and the last version that fits every spoilt channel."""
    versions = window.versions
    reference = versions.reference(drift.reference)
    live = _mean_and_sigma(drift.channels, reference)
    hints = versions.tagged()[-_SNAPSHOTS_TRIED:]
    best = np.zeros(reference.channels)  # the score that good statistics have
    seen = _last_fitting(window.stored, channel, drift.channels, reference)
    if seen is not None:
        hints.append(window.stored[seen].version)
        of_their_time = (reference.serving(stretch.statistics()).statistics for stretch in window.stored)
        best = reduce(np.fmin, (misfit(live, statistics) for statistics in of_their_time))
    if drift.baseline:
        hints.append(drift.baseline.taken_at)
        best = misfit(live, drift.baseline.statistics)
    bound = best + TUNING.blame.close_fit * reference.threshold

    def last_that_fits(channels: list[int]) -> Layer | None:
        def fits(layer: Layer) -> bool:
            return bool((misfit(live, layer.yardstick) <= bound)[channels].all())

        return last_good_version(versions.kept, fits, drift.reference, hints)

    good = last_that_fits([channel])
    spoiler = good and versions.kept(good.version + 1)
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
