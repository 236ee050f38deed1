"""What the benchmarks of whole models share: their flags, the photos, and each model published on a real server."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from benchmarks.servers import service
from bn_client import Client
from bn_client.torch import publish
from examples.photos import as_batch, pretrained, read_photos

# The thresholds were set on resnet18.tv_in1k, mobilenetv3_small_100.lamb_in1k and regnety_002.pycls_in1k, with
# spoiled photos of the even classes. So these models, and the odd classes, are what is reported. Only the test for
# "too alike" has also seen resnet18.a1_in1k.
MODELS = ["timm/resnet18.a1_in1k", "timm/mobilenetv3_large_100.ra_in1k", "timm/efficientnet_b0.ra_in1k"]
BATCH = 16
_BASELINE_PHOTOS = 256


@dataclass
class Setting:
    """One published model. A photo's index is its class."""

    name: str
    model: nn.Module
    client: Client
    prefix: str
    photos: list[Image.Image]
    baseline: list[int]
    held_out: list[int]  # the odd classes, shuffled. None is in the baseline
    chance: np.random.Generator

    def batch(self, classes: Sequence[int], spoil: Callable[[Image.Image], Image.Image] = Image.Image.copy) -> Tensor:
        return as_batch([spoil(self.photos[index]) for index in classes])

    def draw(self, count: int) -> list[int]:
        return [int(index) for index in self.chance.choice(self.held_out, count, replace=False)]


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("photos", type=Path, help="A folder with one photo of each ImageNet class, in class order.")
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--size", type=int, default=128, help="The side of the photos, in pixels.")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def settings(arguments: argparse.Namespace) -> Iterator[Setting]:
    photos = read_photos(arguments.photos, arguments.size)
    if len(photos) != 1000:
        raise SystemExit(f"expected 1000 photos, one a class; found {len(photos)}")
    with service() as server, Client(f"http://127.0.0.1:{server.port}") as client, torch.no_grad():
        chance = np.random.default_rng(arguments.seed)
        for name in arguments.models:
            baseline = (2 * chance.permutation(500)[:_BASELINE_PHOTOS]).tolist()
            held_out = (2 * chance.permutation(500) + 1).tolist()
            prefix = name.rpartition("/")[2].replace(".", "-")
            setting = Setting(name, pretrained(name), client, prefix, photos, baseline, held_out, chance)
            publish(setting.model, client, prefix, baseline=setting.batch(baseline).split(BATCH))
            yield setting


def accuracy(model: nn.Module, frames: Tensor, classes: Sequence[int]) -> float:
    guesses = torch.cat([model(batch).argmax(1) for batch in frames.split(BATCH)])
    return 100 * float((guesses == torch.tensor(classes)).float().mean())
