"""Top-1 accuracy of pretrained models: as trained, adapted without any guard, and after `adapt`."""

import argparse
import copy
from collections.abc import Iterator
from itertools import count
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.models.footage import BUGS, FRAMINGS, SUBJECTS, classes_of, video
from benchmarks.models.setting import BATCH, Setting, accuracy, parser_for, settings
from bn_client.torch import adapt
from examples.photos import SPOILERS

_SCENES = (1, 4, 16)
_MOST_OF_A_SUBJECT = 64


class Case(NamedTuple):
    name: str
    unlabelled: Tensor
    tests: Tensor
    classes: list[int]


def cases(setting: Setting, inputs: int, tests: int) -> Iterator[Case]:
    seen, tested = setting.held_out[:inputs], setting.held_out[-tests:]
    for name, spoil in (SPOILERS | FRAMINGS).items():
        yield Case(name, setting.batch(seen, spoil), setting.batch(tested, spoil), tested)
    clean = setting.batch(tested)
    yield Case("clean", setting.batch(seen), clean, tested)
    for name in ("black", "frozen"):  # tested once the camera is mended
        yield Case(name, BUGS[name][1](setting.batch(seen)), clean, tested)
    known = [index for index, guess in zip(tested, setting.model(clean).argmax(1), strict=True) if guess == index]
    for scenes in _SCENES:
        each = inputs // scenes
        footage = [
            torch.cat([video(setting.photos[index], each, setting.chance) for index in known[:scenes]])
            for _ in range(2)
        ]
        yield Case(f"scenes: {scenes}", footage[0], footage[1], np.repeat(known[:scenes], each).tolist())
    for subject in SUBJECTS:
        classes = classes_of(subject)[:_MOST_OF_A_SUBJECT]
        yield Case(subject, setting.batch(classes), setting.batch(classes), classes)


def measure(setting: Setting, arguments: argparse.Namespace) -> None:
    print(f"\n| {setting.name} | as trained | unguarded | `adapt` | verdict | declined because |")
    print("|---|--:|--:|--:|---|---|")
    spoiled, rising = [], count()
    for case in cases(setting, arguments.images, arguments.tests):
        batches, ours = case.unlabelled.split(arguments.batch_size), copy.deepcopy(setting.model)
        result = adapt(ours, batches, setting.client, setting.prefix)
        verdict = f"{result.drift.kind}{', severe' * result.drift.severe}"
        reason = "" if result.adapted else result.reason[:60]
        if not (result.adapted or case.name in SPOILERS or arguments.unguarded):
            print(f"| {case.name} | | | unchanged | {verdict} | {reason} |", flush=True)
            continue
        if not result.adapted:  # a score that always rises overrules every guard
            adapt(ours, batches, setting.client, setting.prefix, validate=lambda _: next(rising))
        before, unguarded = (accuracy(each, case.tests, case.classes) for each in (setting.model, ours))
        scores = [before, unguarded, unguarded if result.adapted else before]
        spoiled += [scores] * (case.name in SPOILERS)
        print(f"| {case.name} | {' | '.join(f'{x:.1f}' for x in scores)} | {verdict} | {reason} |", flush=True)
    print(f"| mean of the corruptions | {' | '.join(f'{fmean(x):.1f}' for x in zip(*spoiled, strict=True))} | | |")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--images", type=int, default=64, help="The unlabelled photos to adapt on.")
    parser.add_argument("--tests", type=int, default=128, help="The photos to measure accuracy on.")
    parser.add_argument("--batch-size", type=int, default=BATCH)
    parser.add_argument("--unguarded", action="store_true", help="Also show what each refusal has saved.")
    arguments = parser.parse_args()
    for setting in settings(arguments):
        measure(setting, arguments)


if __name__ == "__main__":
    main()
