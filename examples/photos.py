"""Pretrained image models, photos for them, and ways in which a camera spoils those."""

import io
import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torch import Tensor, nn

MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]
_SIZE = 224
_CHANCE = np.random.default_rng(0)


@cache
def allow_torchvision() -> None:
    """On Linux, PyPI's torchvision cannot be imported beside a CPU build of torch unless these operators are named."""
    if sys.platform == "linux" and "+cpu" in torch.__version__ and "+cpu" not in version("torchvision"):
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


def pretrained(name: str) -> nn.Module:
    """One of timm's models, from the Hugging Face Hub."""
    allow_torchvision()
    import timm

    model: nn.Module = timm.create_model(name.removeprefix("timm/"), pretrained=True)
    return model.eval()


def read_photos(folder: Path, size: int = _SIZE) -> list[Image.Image]:
    """By file name, each cropped to its middle."""
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpeg", ".jpg", ".png"))
    return [ImageOps.fit(Image.open(path).convert("RGB"), (size, size), bleed=1 / 16) for path in paths]


def as_batch(photos: list[Image.Image]) -> Tensor:
    pixels = torch.from_numpy(np.array(photos)).permute(0, 3, 1, 2)
    return pixels.div(255).sub(MEAN).div(STD)


def _noise(photo: Image.Image) -> Image.Image:
    noisy = np.asarray(photo) + _CHANCE.normal(0, 30, (photo.height, photo.width, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def _jpeg(photo: Image.Image) -> Image.Image:
    photo.save(file := io.BytesIO(), "JPEG", quality=7)
    return Image.open(file)


SPOILERS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "contrast": lambda photo: ImageEnhance.Contrast(photo).enhance(0.15),
    "noise": _noise,
    "blur": lambda photo: photo.filter(ImageFilter.GaussianBlur(2.5 * photo.width / _SIZE)),
    "haze": lambda photo: Image.blend(photo, Image.new("RGB", photo.size, (220, 220, 220)), 0.75),
    "darkness": lambda photo: ImageEnhance.Brightness(photo).enhance(0.12),
    "jpeg": _jpeg,
    "pixelation": lambda photo: photo.reduce(4).resize(photo.size, Image.Resampling.NEAREST),
}
