"""A whole model's drift verdict on what `watch` reports, against a baseline of varied photos."""

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.models.footage import BUGS, FRAMINGS, SUBJECTS, classes_of
from benchmarks.models.setting import BATCH, Setting, parser_for, settings
from bn_client.torch import watch
from examples.photos import SPOILERS

_CHECKS = (64, 128, 256, 496)  # the inputs after which the verdict is read
_FEW = 128


def cases(setting: Setting) -> Iterator[tuple[str, Tensor]]:
    clean = setting.batch(setting.held_out[: _CHECKS[-1]])
    yield "clean", clean
    for bug in ("BGR", "rotated by 90°", "rotated by 180°"):
        yield bug, BUGS[bug][1](clean)
    yield "grey", setting.batch(setting.draw(_FEW), FRAMINGS["grey"])
    foggy = setting.batch(setting.draw(_FEW // 3), SPOILERS["haze"])
    yield "fog in a third", torch.cat([foggy, clean[len(foggy) : _FEW]])
    for subject in SUBJECTS:
        yield subject, setting.batch(classes_of(subject))


def measure(setting: Setting) -> None:
    print(f"\n| {setting.name} | the verdict after so many inputs |\n|---|---|")
    with watch(setting.model, setting.client, setting.prefix) as watcher:
        for number, (case, frames) in enumerate(cases(setting)):
            verdicts, source = [], f"case{number}"
            for part in frames.tensor_split([check for check in _CHECKS if check < len(frames)]):
                with watcher.source(source):
                    for batch in part.split(BATCH):
                        setting.model(batch)
                watcher.flush()
                drift = setting.client.model_drift(setting.prefix, source=source)
                verdicts.append(f"{drift.samples}: {drift.kind}{', severe' * drift.severe}")
            print(f"| {case} | {'; '.join(verdicts)} |", flush=True)


def main() -> None:
    for setting in settings(parser_for(__doc__).parse_args()):
        measure(setting)


if __name__ == "__main__":
    main()
