"""A pretrained network and real photos for it, both small. The photos are crops of scikit-learn's two samples."""

import copy
from functools import cache

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from examples.photos import as_batch, pretrained
from tests.support.hub import hub_file

MODEL = "timm/mobilenetv3_small_100.lamb_in1k"
SIDE = 64


@cache
def _network():
    hub_file(MODEL, "model.safetensors")
    return pretrained(MODEL).requires_grad_(False)


def network():
    return copy.deepcopy(_network())


@cache
def _scenes():
    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


def crops(count, seed):
    chance, found = np.random.default_rng(seed), []
    for _ in range(count):
        scene, side = _scenes()[int(chance.random() < 0.25)], int(chance.integers(SIDE, 3 * SIDE))
        left, top = (int(chance.integers(length - side)) for length in scene.size)
        found.append(scene.resize((SIDE, SIDE), Image.Resampling.BILINEAR, (left, top, left + side, top + side)))
    return found


def photos(count, seed, spoil=Image.Image.copy):
    return as_batch([spoil(crop) for crop in crops(count, seed)])


def scene(number):
    return _scenes()[number].resize((SIDE, SIDE))
