"""What it costs to judge 10,000 busy layers with the default settings, as a share of one core.

The engine and its store are real. Its clock is moved, so that a step of five minutes passes at once.
"""

import argparse
import time
from unittest.mock import patch

import numpy as np

from benchmarks import servers
from benchmarks.monitoring import LAYERS
from bn_core.arrays import Floats
from bn_core.steps import DAY
from bn_engine import Engine
from bn_engine.clock import Clock
from bn_engine.layers.alarm_settings import DEFAULT_ALARM
from bn_engine.layers.config import LayerConfig
from bn_engine.operations import alarms, writes

STEP = DEFAULT_ALARM.step
_ROWS_A_STEP = 300
_FIRST_STEPS = 4  # of all the layers
_FEW_LAYERS = 20  # go through all of the learning, and two days more


def shares_of_a_core(layers: int, channels: int, steps: int) -> Floats:
    """Return what judging each step would take for `LAYERS` layers, from running this many."""
    rng = np.random.default_rng(0)
    names = [f"n{index}" for index in range(layers)]
    now = (time.time() // STEP + 1) * STEP + 1
    seconds = []
    with (
        patch.object(Clock, "now", lambda _: now),
        servers.scratch() as home,
        Engine(home / "store.db", device="cpu") as engine,
    ):
        config = LayerConfig.of(num_features=channels)
        for pending in [engine.writer.submit(writes.create(name, config)) for name in names]:
            pending.result()
        for _ in range(steps):
            for name in names:
                engine.infer(name, rng.standard_normal((_ROWS_A_STEP, channels), np.float32))
            now += STEP
            engine.recorder.flush_ended_steps()
            start = time.process_time()
            engine.evaluator.catch_up()
            seconds.append(time.process_time() - start)
        [(_, state)] = alarms.feeds(engine, alarms.heads(engine, names[-1], as_model=False), 1).feeds
        if state != ("watching" if steps * STEP > DEFAULT_ALARM.learning else "learning"):
            raise RuntimeError("the steps were not judged")
    return np.multiply(seconds, LAYERS / layers / STEP)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channels", type=int, nargs="+", default=[8, 64])
    learning_steps = DEFAULT_ALARM.learning // STEP
    print("| channels | the first steps | while learning | afterwards | the costliest step |\n" + "|--:" * 5 + "|")
    for channels in parser.parse_args().channels:
        first = shares_of_a_core(LAYERS, channels, _FIRST_STEPS)
        long = shares_of_a_core(_FEW_LAYERS, channels, learning_steps + 2 * DAY // STEP)
        shares = [first.mean(), long[:learning_steps].mean(), long[learning_steps:].mean(), long.max()]
        print(f"| {channels} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
