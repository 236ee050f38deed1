"""What `bn_client.onnx.watch` costs, and whether each form of a graph gets the torch model's verdicts."""

import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import onnxruntime
from torch import Tensor

import bn_client.torch
from benchmarks.models.footage import BUGS, classes_of
from benchmarks.models.graphs import FORMS, export
from benchmarks.models.setting import BATCH, Setting, parser_for, settings
from bn_client.onnx import WatchedSession, publish, watch
from examples.photos import SPOILERS

_INPUTS = 128  # of each case
_NEVER = 3600  # each second of serving is measured and reported at its end, so that it is charged for that
_WARM_UP_RUNS = 512  # a new source's batches are all kept for a flush, which steady serving never asks for


def cases(setting: Setting) -> dict[str, Tensor]:
    classes = setting.draw(_INPUTS)
    clean = setting.batch(classes)
    return {
        "clean": clean,
        "haze": setting.batch(classes, SPOILERS["haze"]),
        "BGR": BUGS["BGR"][1](clean),
        "rotated": BUGS["rotated by 90°"][1](clean),
        "dogs": setting.batch(classes_of("dogs")),
    }


def feeds(frames: Tensor) -> list[dict[str, Any]]:
    return [{"x": batch.contiguous().numpy()} for batch in frames.split(BATCH)]


def verdicts(setting: Setting, prefix: str) -> str:
    return ", ".join(f"{each.source}: {each.kind}" for each in setting.client.model_drift(prefix, 3600).sources)


def cost(plain: Any, session: WatchedSession, feed: dict[str, Any], rounds: int) -> float:
    """Return this process's CPU time with the watcher ÷ without, for single inputs. The two take turns."""
    start = time.process_time()
    for _ in range(_WARM_UP_RUNS):
        session.run(None, feed)
    runs = round(_WARM_UP_RUNS / (time.process_time() - start))
    session.flush()
    seconds = {plain: 0.0, session: 0.0}
    for each in [plain, session] * rounds:
        start = time.process_time()
        for _ in range(runs):
            each.run(None, feed)
        session.flush()
        seconds[each] += time.process_time() - start
    return seconds[session] / seconds[plain]


def measure(setting: Setting, folder: Path, rounds: int) -> None:
    traffic, normal = cases(setting), setting.batch(setting.baseline)
    with bn_client.torch.watch(setting.model, setting.client, setting.prefix) as watcher:
        for case, frames in traffic.items():
            with watcher.source(case):
                for batch in frames.split(BATCH):
                    setting.model(batch)
    print(f"| {setting.name} | torch | | | {verdicts(setting, setting.prefix)} |", flush=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # idle threads spin, which would count as CPU time
    for form in FORMS:
        path, prefix = export(setting.model, form, normal, folder), f"{setting.prefix}-{form}"
        layers = publish(path, setting.client, prefix, baseline=feeds(normal), sess_options=options)
        with watch(path, setting.client, prefix, interval=_NEVER, sess_options=options) as session:
            for case, frames in traffic.items():
                with session.source(case):
                    for feed in feeds(frames):
                        session.run(None, feed)
                session.flush()
            found = verdicts(setting, prefix)
            ratio = cost(onnxruntime.InferenceSession(path, options), session, feeds(normal[:1])[0], rounds)
        print(f"| | {form} | {len(layers)} | {ratio:.2f} | {found} |", flush=True)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="Of a second with the watcher, and one without.")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)  # of torch's exporter that needs no further package
    print("| model | graph | layers | watched ÷ plain | verdicts |\n|---|---|--:|--:|---|")
    for setting in settings(arguments):
        with tempfile.TemporaryDirectory() as folder:
            measure(setting, Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
