"""Top-1 accuracy of pretrained models on spoiled photos: as trained, with replaced statistics, and after `adapt`."""

import argparse
import copy
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from benchmarks.servers import service
from bn_client import Client
from bn_client.torch import adapt, publish
from examples.photos import SPOILERS, as_batch, pretrained, read_photos

MODELS = ["timm/resnet18.tv_in1k", "timm/resnet18.a1_in1k"]
SUBJECTS = {  # ranges of ImageNet's classes
    "dogs": [(151, 268)],
    "birds": [(7, 24), (80, 100), (127, 146)],
    "reptiles": [(25, 68)],
    "sea life": [(0, 6), (107, 125), (389, 397)],
    "wild carnivores": [(269, 299)],
    "food": [(924, 969)],
}
_BASELINE_PHOTOS = 300


def batches(photos: list[Image.Image], size: int = 16) -> list[Tensor]:
    return [*as_batch(photos).split(size)]


@torch.no_grad()
def accuracy(model: nn.Module, photos: list[Image.Image], labels: list[int]) -> float:
    guesses = torch.cat([model(batch).argmax(1) for batch in batches(photos)])
    return 100 * float((guesses == torch.tensor(labels)).float().mean())


def replaced(model: nn.Module, photos: list[Image.Image]) -> nn.Module:
    twin = copy.deepcopy(model)
    torch.optim.swa_utils.update_bn(batches(photos, 64), twin)
    return twin


def measure(name: str, photos: list[Image.Image], client: Client, arguments: argparse.Namespace) -> None:
    order = np.random.default_rng(0).permutation(len(photos)).tolist()
    baseline, rest = order[:_BASELINE_PHOTOS], order[_BASELINE_PHOTOS:]
    unlabelled, labelled = rest[: arguments.images], rest[-arguments.tests :]
    model, prefix = pretrained(name), name.rpartition("/")[2].replace(".", "-")
    publish(model, client, prefix, baseline=batches([photos[index] for index in baseline]))
    cases = {kind: (spoil, unlabelled, labelled) for kind, spoil in {**SPOILERS, "clean": Image.Image.copy}.items()}
    for subject, ranges in SUBJECTS.items():
        classes = [index for first, last in ranges for index in range(first, last + 1)]
        cases[subject] = (Image.Image.copy, classes, classes)
    print(f"\n| {name} | as trained | replaced | `adapt` | verdict | layers flagged |\n|---|--:|--:|--:|---|--:|")
    spoiled = []
    for case, (spoil, seen, tested) in cases.items():
        traffic, tests = ([spoil(photos[index]) for index in part] for part in (seen, tested))
        result = adapt(ours := copy.deepcopy(model), batches(traffic, arguments.batch_size), client, prefix)
        scores = [accuracy(each, tests, tested) for each in (model, replaced(model, traffic))]
        scores.append(accuracy(ours, tests, tested) if result.adapted else scores[0])
        spoiled += [scores] * (case in SPOILERS)
        flagged = sum(layer.drifted for layer in result.drift.layers)
        verdict = f"{result.drift.kind}{', declined' * (result.drift.kind == 'input' and not result.adapted)}"
        print(f"| {case} | {' | '.join(f'{x:.1f}' for x in scores)} | {verdict} | {flagged} |", flush=True)
    print(f"| mean of the spoiled | {' | '.join(f'{fmean(x):.1f}' for x in zip(*spoiled, strict=True))} | | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="A folder with one photo of each ImageNet class, in class order.")
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--images", type=int, default=64, help="The unlabelled photos to adapt on.")
    parser.add_argument("--tests", type=int, default=300, help="The photos to measure accuracy on.")
    parser.add_argument("--batch-size", type=int, default=16)
    arguments = parser.parse_args()
    if len(photos := read_photos(arguments.photos)) != 1000:
        parser.error(f"expected 1000 photos, one a class; found {len(photos)}")
    with service() as server, Client(f"http://127.0.0.1:{server.port}") as client:
        for name in arguments.models:
            measure(name, photos, client, arguments)


if __name__ == "__main__":
    main()
