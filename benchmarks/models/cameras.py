"""Fixed cameras behind one published model: how quiet their feeds stay, how soon a fault shows, and their disk.

The video is made, from one photo for each camera. The engine is the real one, with a clock that is moved.
"""

import math
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from benchmarks.models.footage import BUGS, normalized, pixels_of, video
from benchmarks.models.setting import Setting, parser_for, settings
from bn_client.torch.modules import batchnorm_modules
from bn_client.torch.passes import Tallies, not_traffic, run
from bn_engine import Engine, LayerConfig, Shard
from bn_engine.clock import Clock
from bn_engine.monitor.record.buckets import TIERS
from bn_engine.operations import alarms, incidents, publishing
from bn_engine.operations.model_writes import ModelConditions
from bn_engine.store.incidents import Filter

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
        run(setting.model, batchnorm_modules(setting.model), frames, tallies.add)
    return {path: Shard(**vars(tally.traffic())) for path, tally in tallies.items()}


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


class Site:
    """An engine with the model `m`, whose clock moves only by `skip`."""

    def __init__(self, engine: Engine, baseline: Report, clock: mock.Mock) -> None:
        self.engine, self._clock = engine, clock
        parts = [
            publishing.Part(
                path,
                LayerConfig.of(num_features=len(shard.mean)),  # type: ignore[arg-type]
                {"running_mean": shard.mean, "running_var": shard.var},
                [shard],
            )
            for path, shard in baseline.items()
        ]
        engine.commit(publishing.put("m", parts, ModelConditions()))

    def send(self, camera: str, report: Report) -> None:
        self.engine.watch({self.engine.layer(f"m.{path}"): [x] for path, x in report.items()}, source=camera)

    def skip(self, seconds: float) -> None:
        self._clock.return_value += seconds
        self.engine.recorder.flush_ended_steps()
        for _ in range(2):  # one round reports how far this process has flushed, and the next judges
            self.engine.evaluator.catch_up()


@contextmanager
def site_in(store: Path, baseline: Report) -> Iterator[Site]:
    midnight = (time.time() // _DAY + 1) * _DAY
    with mock.patch.object(Clock, "now", return_value=midnight + 1) as clock, Engine(str(store)) as engine:
        yield Site(engine, baseline, clock)


def judge(steps: Iterable[Step], baseline: Report, store: Path) -> None:
    with site_in(store, baseline) as site:
        engine, began, cameras = site.engine, {}, set[str]()
        engine.commit(alarms.patch(engine, "m", {"step": _STEP, "learning": _LEARNING_STEPS * _STEP}, True))
        start = engine.recorder.clock.now() - 1
        for number, step in enumerate(steps):
            for camera, report in step.reports:
                site.send(camera, report)
                cameras.add(camera)
            if step.fault:
                began[step.fault] = start + number * _STEP
            site.skip(_STEP)
        opened = incidents.search(engine, Filter(), 1000)[::-1]
        end = engine.recorder.clock.now()
    for (fault, camera), moment in began.items():
        own = [x for x in opened if x.label == camera and 0 <= x.starts_at - moment < _FAULTY_STEPS * _STEP]
        found = [f"in step {1 + (x.starts_at - moment) / _STEP:.0f}, as {x.details['reasons']}" for x in own]
        print(f"{fault} on {camera}: {'; '.join(found) or 'no incident'}")
        opened = [x for x in opened if x not in own]
    for each in opened:
        print(f"false, in step {(each.starts_at - start) / _STEP:.0f}: {each.details['summary']}")
    lost = sum((each.ends_at or end) - each.starts_at for each in opened) / _STEP
    healthy = len(cameras) * ((end - start) // _STEP - _LEARNING_STEPS) - len(began) * _FAULTY_STEPS
    print(f"{len(opened)} other incidents took {lost:.0f} of the cameras' {healthy:.0f} healthy steps.")
    with closing(sqlite3.connect(store)) as database:
        [(size,)] = database.execute(
            "SELECT SUM(pgsize) FROM dbstat WHERE name LIKE 'bn_feed%' OR name LIKE 'bn_memor%'"
        )
    print(f"A camera's feed takes {size / (len(cameras) + 1) / 1e6:.1f} MB.")


def month_of_buckets(baseline: Report, report: Report, store: Path) -> float:
    """Return the bytes of one camera's drift history. It reports just often enough to fill each bucket that is left."""
    with site_in(store, baseline) as site:
        site.engine.commit(alarms.patch(site.engine, "m", {"step": 7 * _DAY}, True))
        for younger, tier in reversed(list(zip((None, *TIERS), TIERS, strict=False))):
            for _ in range((tier.age - (younger.age if younger else 0)) // tier.width):
                site.send("cam", report)
                site.engine.recorder.flush()
                site.skip(tier.width)
            site.engine.recorder.thin(site.engine.recorder.clock.now())
    with closing(sqlite3.connect(store)) as database:
        return float(database.execute("SELECT SUM(pgsize) FROM dbstat WHERE name LIKE 'bn_buckets%'").fetchone()[0])


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--cameras", type=int, default=30)
    arguments = parser.parse_args()
    for setting in settings(arguments):
        print(f"\n{setting.name}", flush=True)
        baseline = report_on(setting, setting.batch(setting.baseline))
        with tempfile.TemporaryDirectory() as folder:
            judge(record(setting, arguments.cameras), baseline, Path(folder, "alarm.db"))
            size = month_of_buckets(baseline, report_on(setting, frames_of(setting, 0, 0)), Path(folder, "drift.db"))
        print(f"A month of its drift history takes {size / 1e6:.0f} MB.", flush=True)


if __name__ == "__main__":
    main()
