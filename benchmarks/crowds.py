"""How a table's false pages and its catches go with its number of keys, at 24 rows a key and step."""

import argparse
from collections.abc import Callable

import numpy as np

from benchmarks.incidents import profile_of
from bn_core.arrays import Floats
from bn_core.steps import DAY
from bn_engine.layers.alarm_settings import AlarmSettings
from bn_engine.layers.config import LayerConfig
from bn_engine.monitor.alarm.subject import layer_subject
from bn_engine.monitor.alarm.timeline import Step, Timeline
from bn_engine.monitor.parts import Arrival

COLUMNS = ("price", "items", "heat")
FAULTS: dict[str, Callable[[Floats], Floats]] = {
    "×100": lambda x: x * 100,
    "all null": lambda x: x * np.nan,
    "stuck": lambda x: x * 0 + np.sort(x)[len(x) // 2],
}
_ROWS = 24
_LEARNING_STEPS = 14
_STEPS_WITH_FAULTS = 6
_BROKEN_SHARE = 0.1  # of the keys have a fault in each of those steps


class Crowd:
    """Shops with their own levels: a skewed price, a count that is Poisson(3), and a Gaussian."""

    def __init__(self, keys: int, rng: np.random.Generator) -> None:
        settings, config = AlarmSettings(DAY, _LEARNING_STEPS * DAY), LayerConfig.of(feature_names=COLUMNS)
        self.timeline, self.now = Timeline(layer_subject("t", "", settings, config)), 0
        self._rng, self._levels = rng, rng.lognormal(3, 0.5, (keys, 1))
        for _ in range(_LEARNING_STEPS + 1):
            self.send(self.rows())

    def rows(self) -> Floats:
        """Return one step, [keys, rows, columns]."""
        rng, shape = self._rng, (len(self._levels), _ROWS)
        columns = (
            (self._levels * rng.lognormal(0, 0.3, shape)).round(2),
            rng.poisson(3, shape),
            rng.normal(20, 2, shape),
        )
        return np.stack(columns, axis=-1)

    def send(self, rows: Floats) -> None:
        by_key = [Arrival(profile_of(own), key=str(key)) for key, own in enumerate(rows)]
        self.timeline.advance(Step(self.now, [Arrival(profile_of(rows.reshape(-1, len(COLUMNS)))), *by_key]))
        self.now += DAY

    def false_pages(self, steps: int) -> int:
        for _ in range(steps):
            self.send(self.rows())
        return len(self.timeline.incidents)

    def catches(self, steps: int = _STEPS_WITH_FAULTS) -> dict[str, list[bool]]:
        """Break one column in keys that were healthy so far, and say which had an incident after that one step."""
        caught: dict[str, list[bool]] = {name: [] for name in FAULTS}
        keys = np.arange(len(self._levels))[: max(round(steps * _BROKEN_SHARE * len(self._levels)), 1)]
        for broken in np.array_split(keys, steps):
            rows, kinds = self.rows(), {key: [*FAULTS][key % len(FAULTS)] for key in broken.tolist()}
            for key, kind in kinds.items():
                column = key // len(FAULTS) % len(COLUMNS)
                rows[key, :, column] = FAULTS[kind](rows[key, :, column])
            self.send(rows)
            opened = {each.feed.label for each in self.timeline.incidents.values() if each.opened_at == self.now}
            for key, kind in kinds.items():
                caught[kind].append(str(key) in opened)
        return caught


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=75, help="of each table, after it has learnt")
    steps, rng = parser.parse_args().steps, np.random.default_rng(0)
    print(f"| keys | tables | healthy steps | pages | {' | '.join(FAULTS)} |\n" + "|--:" * 7 + "|")
    for keys, tables in ((1, 200), (200, 5), (2000, 1)):
        crowds = [Crowd(keys, rng) for _ in range(tables)]
        pages = sum(crowd.false_pages(steps) for crowd in crowds)
        tried = [crowd.catches() for crowd in crowds if keys > 1]
        caught = [[each for own in tried for each in own[kind]] for kind in FAULTS]
        cells = [f"{sum(own)} of {len(own)}" if own else "" for own in caught]
        print(f"| {keys:,} | {tables} | {tables * steps:,} | {pages} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
