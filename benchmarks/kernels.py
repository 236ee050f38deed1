"""Every type and operation on 16M values, through the library, against float32 inference on the same shape."""

import os
import tempfile
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.load import SERVER_CORE
from bn_core.arrays import BFLOAT16
from bn_engine import Engine

SHAPES = {"channels first": ((64, 64, 64, 64), 1), "channels last": ((64, 64, 64, 64), -1)}
TYPES = [np.dtype(kind) for kind in ("f4", "f2", BFLOAT16, "f8", "u1", "i2", "i4", "i8")]


def cases(engine: Engine, shape: tuple[int, ...], axis: int) -> dict[str, Callable[[], object]]:
    """Each call copies its input, as the library does, and inference is recorded against a baseline."""
    rng = np.random.default_rng(0)
    x, plain, skipping = 100 + 20 * rng.standard_normal(shape, np.float32), f"plain{axis}", f"skipping{axis}"
    for name, missing in ((plain, "error"), (skipping, "skip")):
        engine.create(name, num_features=shape[axis], axis=axis, missing=missing, init="first_batch")
        engine.observe(name, x)
        engine.put_baseline(name, x)
    found: dict[str, Callable[[], object]] = {str(t): partial(engine.infer, plain, x.astype(t)) for t in TYPES}
    gaps = np.where(rng.random(shape) < 0.1, np.float32("nan"), x)
    found["float32, a tenth missing"] = partial(engine.infer, skipping, gaps)
    for dtype in TYPES[:3]:
        grad = rng.standard_normal(shape, np.float32).astype(dtype)
        found[f"backward, {dtype}"] = partial(engine.backward, plain, x.astype(dtype), grad)
    return found


def main() -> None:
    os.sched_setaffinity(0, {int(SERVER_CORE)})
    columns = []
    with tempfile.TemporaryDirectory() as home, Engine(f"{home}/db", device="cpu") as engine:
        for shape, axis in SHAPES.values():
            runs = cases(engine, shape, axis)
            rounds = [{name: timeit.timeit(run, number=1) for name, run in runs.items()} for _ in range(7)]
            columns.append({name: min(each[name] for each in rounds) for name in runs})
    print(f"| input | {' | '.join(f'{layout}, ms | ÷ float32' for layout in SHAPES)} |\n|---{'|--:' * 4}|")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(f'{x[name] * 1e3:.0f} | {x[name] / x[str(TYPES[0])]:.2f}' for x in columns)} |")


if __name__ == "__main__":
    main()
