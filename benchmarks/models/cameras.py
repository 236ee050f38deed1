"""Fixed cameras behind one published model: how quiet their feeds stay, how soon a fault shows, and their disk.

The video is made, from one photo for each camera. Its steps go through the timeline that judges live traffic.
"""

import math
import sqlite3
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from benchmarks.models.footage import BUGS, normalized, pixels_of, video
from benchmarks.models.setting import Setting, parser_for, settings
from bn_client.torch.moments import moments_of
from bn_client.torch.passes import Runner, not_traffic
from bn_client.watch.tally import Tallies
from bn_core.profile.profile import Profile
from bn_engine import Engine, LayerConfig, Shard
from bn_engine.clock import Clock
from bn_engine.layers.alarm_settings import AlarmSettings
from bn_engine.layers.shards import merge_shards
from bn_engine.monitor.alarm import timeline
from bn_engine.monitor.alarm.documents import stored
from bn_engine.monitor.alarm.feed import Feed
from bn_engine.monitor.alarm.subject import ModelSubject
from bn_engine.monitor.alarm.trail import trail_length
from bn_engine.monitor.judging.subject import FeedId, Subject
from bn_engine.monitor.judging.values import Values
from bn_engine.monitor.live.saving import FOOTPRINTS, MEMORIES, STATES
from bn_engine.monitor.parts import Arrival, Served, of_model
from bn_engine.monitor.record.buckets import TIERS
from bn_engine.operations import alarms, publishing
from bn_engine.operations.conditions import Conditions

_DAY = 86_400
_STEPS_A_DAY = 16
_STEP = _DAY // _STEPS_A_DAY
_LEARNING_STEPS, _HEALTHY_STEPS = 3 * _STEPS_A_DAY, 2 * _STEPS_A_DAY
_FAULTY_STEPS, _CALM_STEPS = 2, 3
_FRAMES, _REPORTS = 20, 2  # of each camera in each step
_NIGHT = 0.25  # the light at midnight
_SWAY = 0.03
_PASSERS_BY = 0.3  # the share of the frames in which something crosses the scene

FAULTS: dict[str, Callable[[Tensor], Tensor]] = {
    "fog": lambda x: normalized(0.5 * pixels_of(x) + 0.5 * pixels_of(x).amax()),
    "BGR": BUGS["BGR"][1],
    "covered": lambda x: normalized(0.03 + 0.01 * torch.randn_like(x)),
    "NaN": lambda x: x * torch.nan,
    "frozen": BUGS["frozen"][1],
}

Report = dict[str, Shard]  # by the layer's path


class Step(NamedTuple):
    reports: list[tuple[str, Report]]  # each with its camera
    fault: tuple[str, str] | None  # that begins in it, and its camera


def frames_of(setting: Setting, camera: int, step: int) -> Tensor:
    """Return one step of a camera. Each has its own dawn, and each step its own clouds."""
    daylight = math.sin(2 * math.pi * (step / _STEPS_A_DAY + camera / 300))
    light = (_NIGHT + (1 - _NIGHT) * min(max(0.5 + daylight, 0), 1)) * setting.chance.uniform(0.9, 1.1)
    frames = video(setting.photos[setting.held_out[camera]], _FRAMES, setting.chance, sway=_SWAY, light=light)
    side = frames.shape[-1] // 3
    for frame in frames:
        if setting.chance.random() < _PASSERS_BY:
            top, left = setting.chance.integers(2 * side, size=2)
            passer_by = setting.batch(setting.draw(1), lambda photo: photo.resize((side, side)))[0]
            frame[:, top : top + side, left : left + side] = normalized(light * pixels_of(passer_by))
    return frames


def report_on(setting: Setting, frames: Tensor) -> Report:
    """Return what `watch` would send."""
    tallies = Tallies()
    with not_traffic(setting.model):
        Runner(setting.model).run(frames, lambda path, x: tallies[path].add(moments_of(x)))
    return {path: tally.shard() for path, tally in tallies.items()}


def record(setting: Setting, cameras: int) -> Iterator[Step]:
    """Yield the steps of learning, the healthy ones, and then each fault in turn on another camera."""
    plan: list[str | None] = [None] * (_LEARNING_STEPS + _HEALTHY_STEPS)
    for name in FAULTS:
        plan += [name] * _FAULTY_STEPS + [None] * _CALM_STEPS
    for step, fault in enumerate(plan):
        faulty = list(FAULTS).index(fault) if fault else None
        reports = []
        for camera in range(cameras):
            frames = frames_of(setting, camera, step)
            frames = FAULTS[fault](frames) if fault and camera == faulty else frames
            reports += [(f"cam{camera}", report_on(setting, part)) for part in frames.chunk(_REPORTS)]
        yield Step(reports, (fault, f"cam{faulty}") if fault and plan[step - 1] is None else None)


def arrivals_of(step: Step) -> Iterator[Arrival]:
    """Yield one arrival for each camera, as the server merges it from that camera's reports."""
    by_camera: defaultdict[str, list[Report]] = defaultdict(list)
    for camera, report in step.reports:
        by_camera[camera].append(report)
    for camera, reports in by_camera.items():
        widths = [np.size(shard.mean) for shard in reports[0].values()]
        profiles = []
        for report in reports:
            layers = [merge_shards(_config(np.size(shard.mean)), [shard]) for shard in report.values()]
            profiles.append(of_model(layers, widths).without(Served))
        yield Arrival(Profile.merged(profiles), camera)


@cache
def _config(channels: int) -> LayerConfig:
    return LayerConfig.of(num_features=channels)


def judge(steps: Iterable[Step], baseline: Report) -> None:
    layers = [(path, _config(np.size(shard.mean))) for path, shard in baseline.items()]
    subject = ModelSubject("m", "", AlarmSettings(step=_STEP, learning=_LEARNING_STEPS * _STEP), layers)
    alarm, began, judged = timeline.Timeline(subject), {}, list[bool]()
    faulty: dict[str, int] = {}  # until which step
    for number, step in enumerate(steps):
        if step.fault:
            began[step.fault] = number * _STEP
            faulty[step.fault[1]] = number + _FAULTY_STEPS
        verdicts = alarm.advance(timeline.Step(number * _STEP, list(arrivals_of(step))))
        for feed, verdict in verdicts.items():
            has_learnt = verdict.has_judged(Values.check)
            if feed.kind == "source" and has_learnt and number >= faulty.get(feed.label, 0):
                judged.append(bool(verdict.troubles()))
    print(f"{sum(judged)} of the cameras' {len(judged)} healthy steps were unusual.")
    opened = list(alarm.incidents.values())
    for (fault, camera), moment in began.items():
        own = [x for x in opened if x.feed.label == camera and 0 <= x.start - moment < _FAULTY_STEPS * _STEP]
        details = [stored(subject, each).details for each in own]
        found = [
            f"in step {1 + (x.start - moment) // _STEP}, as {y['reasons']} of the kind {y['kind']}"
            for x, y in zip(own, details, strict=True)
        ]
        print(f"{fault} on {camera}: {'; '.join(found) or 'no incident'}")
        opened = [x for x in opened if not any(x is each for each in own)]
    for each in opened:
        print(f"Another incident, in step {each.start // _STEP}: {stored(subject, each).details['summary']}")
    size = stored_bytes(subject, alarm.feeds[FeedId("source", "cam0")])
    print(f"A camera's feed, of {len(subject.depths)} channels, takes {size / 1e6:.1f} MB.", flush=True)


def stored_bytes(subject: Subject, feed: Feed) -> int:
    """Return the size of a feed's state, its memory and its trail, packed as the store has them."""
    footprints = feed.trail.latest(trail_length(subject, feed.id))
    packed = [
        STATES.pack([feed.state]),
        MEMORIES.pack(feed.lineages.changed_memory()),
        FOOTPRINTS.pack(footprints),
    ]
    return sum(map(len, packed))


def month_of_buckets(baseline: Report, report: Report, store: Path) -> float:
    """Return the bytes of one camera's drift history. It reports just often enough to fill each bucket that is left."""
    parts = [publishing.PublishedLayer(path, _config(np.size(x.mean)), {}, [x]) for path, x in baseline.items()]
    with mock.patch.object(Clock, "now", return_value=time.time()) as clock, Engine(str(store)) as engine:
        engine.commit(publishing.put("m", parts, Conditions()))
        engine.commit(alarms.patch(engine, "m", {"step": 7 * _DAY}, True))
        for younger, tier in reversed(list(zip((None, *TIERS), TIERS, strict=False))):
            for _ in range((tier.age - (younger.age if younger else 0)) // tier.width):
                engine.watch({engine.layer(f"m.{path}"): [shard] for path, shard in report.items()}, source="cam")
                engine.recorder.flush()
                clock.return_value += tier.width
            engine.recorder.thin(clock.return_value)
    with closing(sqlite3.connect(store)) as database:
        return float(database.execute("SELECT SUM(pgsize) FROM dbstat WHERE name LIKE 'bn_buckets%'").fetchone()[0])


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--cameras", type=int, default=30)
    arguments = parser.parse_args()
    for setting in settings(arguments):
        print(f"\n{setting.name}", flush=True)
        baseline = report_on(setting, setting.batch(setting.baseline))
        judge(record(setting, arguments.cameras), baseline)
        with tempfile.TemporaryDirectory() as folder:
            size = month_of_buckets(baseline, report_on(setting, frames_of(setting, 0, 0)), Path(folder, "drift.db"))
        print(f"A month of its drift history takes {size / 1e6:.0f} MB.", flush=True)


if __name__ == "__main__":
    main()
