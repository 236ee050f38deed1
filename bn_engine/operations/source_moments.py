"""What one source's inputs looked like while they were usual. `diagnose` holds a fixed camera to that."""

import math
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from bn_core.names import check_source
from bn_core.profile.profile import Merger, Profile
from bn_core.steps import DAY, HOUR
from bn_engine.core import Core
from bn_engine.layers.layer import Layer
from bn_engine.monitor.record import bucket_rows
from bn_engine.monitor.record.bucket_rows import Stretch
from bn_engine.monitor.record.buckets import LONGEST_WINDOW
from bn_engine.operations import models
from bn_engine.store import incidents
from bn_engine.store.database import Session

_ENOUGH_ROWS = 256  # fewer may hold only one passer-by, and many more reach into other light
_MOST_INCIDENTS = 1000


class Period(NamedTuple):
    start: float
    end: float


def usual_periods(core: Core, model: str, source: str) -> dict[Period, dict[str, Profile]]:
    """Return each layer's moments in the source's last rows before its incident, and at this time of an earlier day.

    Without an incident, a fault may have gone unnoticed in its last rows. So its first rows stand in for those.
    """
    check_source(source)
    layers, now = [head.layer for head in models.heads(core, model) if head.layer], core.clock.now()
    core.reports.flush(layers)
    with core.database.reading() as session:
        troubled = _troubled_periods(session, model, source, now)
        has_incident = any(period.end == math.inf for period in troubled)
        every = _usual(session, layers[0], source, Period(now - LONGEST_WINDOW, math.inf), [])
        troubled += _under_other_statistics(every)
        usual = _outside(every, troubled)
        same_hour = [x for x in usual if x.ends_at < now - DAY / 2 and _has_hour_of(x, now)]
        chosen = [_enough(usual[::-1] if has_incident else usual), _enough(same_hour[::-1])]
        return {
            period: {
                layer.name: _merged(own)
                for layer in layers
                if (own := _usual(session, layer, source, period, troubled))
            }
            for period in filter(None, chosen)
        }


def _troubled_periods(session: Session, model: str, source: str, now: float) -> list[Period]:
    found = incidents.search(session, incidents.Filter(name=model, since=now - LONGEST_WINDOW), _MOST_INCIDENTS)
    return [
        Period(each.starts_at, math.inf if each.ends_at is None else each.ends_at)
        for each in found
        if each.state != "accepted" and (each.kind != "source" or each.label == source)
        if not {"silent", "volume"} >= {*each.details["reasons"]}
    ]


def _usual(session: Session, layer: Layer, source: str, within: Period, troubled: Sequence[Period]) -> list[Stretch]:
    """Return the source's buckets that no incident touches, the oldest first."""
    stored = bucket_rows.read(session, layer, within.start, None if within.end == math.inf else within.end)
    return _outside([each for each in stored if each.samples and each.series.source == source], troubled)


def _outside(buckets: Sequence[Stretch], periods: Sequence[Period]) -> list[Stretch]:
    return [x for x in buckets if not any(x.starts_at < end and start < x.ends_at for start, end in periods)]


def _under_other_statistics(buckets: Sequence[Stretch]) -> list[Period]:
    """Return when other statistics served than the latest. They gave the later layers other inputs."""
    latest = max(buckets, key=lambda each: each.served_at).statistics().tobytes() if buckets else b""
    by_statistics = groupby(buckets, lambda each: each.statistics().tobytes())
    runs = ([*run] for statistics, run in by_statistics if statistics != latest)
    return [Period(run[0].starts_at, max(each.ends_at for each in run)) for run in runs]


def _has_hour_of(bucket: Stretch, moment: float) -> bool:
    return bool((moment + HOUR / 2 - bucket.starts_at) % DAY < bucket.ends_at - bucket.starts_at + HOUR)


def _enough(buckets: Sequence[Stretch]) -> Period | None:
    """Return the time that the first of these buckets cover, up to enough rows."""
    rows = accumulate((each.rows for each in buckets), initial=0)
    some = [each for each, before in zip(buckets, rows, strict=False) if before < _ENOUGH_ROWS]
    return Period(min(x.starts_at for x in some), max(x.ends_at for x in some)) if some else None


def _merged(buckets: Sequence[Stretch]) -> Profile:
    merger = Merger()
    for each in buckets:
        merger.add(each.traffic(with_quantiles=False))
    return merger.profile(most=0)
