"""Where traffic's values fall among a baseline's k points.

A tally is [C, 2, k + 1]. A value's weight goes to the first point that it lies below, and to the first that it does
not lie above. Tallies add up, and their running sums are the traffic's distribution function at those points.
"""

import numpy as np

from bn_core.arrays import Floats
from bn_engine.jit import per_value
from bn_engine.tuning import TUNING

_TIE_SHARE = TUNING.values.tie_share
_TIE_SIGMAS = TUNING.values.tie_sigmas
_TIE_NOISE = TUNING.values.tie_noise


def empty_tally(marks: Floats) -> Floats:
    return np.zeros((len(marks), 2, marks.shape[1] + 1))


@per_value
def add_to_tally(tally: Floats, marks: Floats, sigma: Floats, points: Floats, weight: Floats) -> None:
    """Add the ranks of some quantiles' points among the baseline's `marks`.

    A value close to a mark counts as equal: a price of 0.1 fitted in float64 is the same price in float32.
    """
    k = marks.shape[1]
    low, high = np.empty(k), np.empty(k)
    for c in range(len(points)):
        extent, noise = marks[c, -1] - marks[c, 0], _TIE_NOISE * sigma[c]
        most = min(sigma[c], extent) * _TIE_SIGMAS if extent > 0 else sigma[c]
        for j in range(k):
            slack = min(abs(marks[c, j]) * _TIE_SHARE, most) + noise
            low[j], high[j] = marks[c, j] - slack, marks[c, j] + slack
        below, not_above, each = 0, 0, weight[c] / points.shape[1]
        for point in points[c]:
            while below < k and low[below] <= point:
                below += 1
            if below and high[below - 1] < point:  # the usual case, which spares a second walk
                not_above = below
            while not_above < below and high[not_above] < point:
                not_above += 1
            tally[c, 0, below] += each
            tally[c, 1, not_above] += each


@per_value
def kuiper_distance(tally: Floats, weight: Floats) -> Floats:
    """Return the largest gap between the two distribution functions upwards, plus the largest downwards.

    So it sees a new spike or another spread, of which Kolmogorov and Smirnov's one gap sees half.
    """
    k, distance = tally.shape[2] - 1, np.full(len(tally), np.nan)
    for c in range(len(tally)):
        if weight[c] > 0:
            each, below, not_above, upwards, downwards = weight[c] / k, 0.0, 0.0, 0.0, 0.0
            for j in range(k):
                below, not_above = below + tally[c, 0, j], not_above + tally[c, 1, j]
                upwards, downwards = max(upwards, below - j * each), max(downwards, (j + 1) * each - not_above)
            distance[c] = min((upwards + downwards) / weight[c], 1.0)
    return distance
