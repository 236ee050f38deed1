"""What cameras and preprocessing do to photos. The video is made, by panning, zooming and relighting one photo."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from examples.photos import MEAN, STD, as_batch

SUBJECTS = {  # ranges of ImageNet's classes
    "dogs": [(151, 268)],
    "birds": [(7, 24), (80, 100), (127, 146)],
    "reptiles": [(25, 68)],
    "sea life": [(0, 6), (107, 125), (389, 397)],
    "wild carnivores": [(269, 299)],
    "food": [(924, 969)],
}
_SENSOR_NOISE = 2 / 255


def classes_of(subject: str) -> list[int]:
    return [index for first, last in SUBJECTS[subject] for index in range(first, last + 1)]


def normalized(pixels: Tensor) -> Tensor:
    return (pixels - MEAN) / STD


def pixels_of(batch: Tensor) -> Tensor:
    return batch * STD + MEAN


def video(
    scene: Image.Image, frames: int, chance: np.random.Generator, *, sway: float = 0.1, light: float = 1
) -> Tensor:
    """Return normalized frames of one scene. Each is panned and zoomed by up to `sway`, and has its own light."""
    zoom = 1 - sway * chance.uniform(1, 2, frames)
    pan = sway * chance.uniform(-1, 1, (frames, 2))
    views = np.concatenate([zoom[:, None, None] * np.eye(2), pan[:, :, None]], axis=2)
    pixels = pixels_of(as_batch([scene])).expand(frames, -1, -1, -1)
    grid = functional.affine_grid(torch.from_numpy(views).float(), list(pixels.shape), align_corners=False)
    pixels = functional.grid_sample(pixels, grid, padding_mode="border", align_corners=False)
    lights = torch.from_numpy(light * chance.uniform(0.9, 1.1, (frames, 1, 1, 1))).float()
    noise = _SENSOR_NOISE * torch.from_numpy(chance.standard_normal(pixels.shape, np.float32))
    return normalized((pixels * lights + noise).clamp(0, 1))


def _letterboxed(photo: Image.Image) -> Image.Image:
    return ImageOps.pad(photo.resize((photo.width, photo.height * 9 // 16)), photo.size)


def _half_covered(photo: Image.Image) -> Image.Image:
    """A cover lets a little light through, and the sensor's noise stays."""
    pixels = np.array(photo)
    covered = pixels[:, : photo.width // 2]
    covered[:] = np.random.default_rng(int(covered.sum())).normal(12, 2, covered.shape).clip(0, 255)
    return Image.fromarray(pixels)


FRAMINGS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "letterboxed": _letterboxed,
    "half covered": _half_covered,
    "grey": lambda photo: photo.convert("L").convert("RGB"),
}

# Each turns a well-made batch into the one that a buggy pipeline would have made, under the cause that it should get.
BUGS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "BGR": ("channel_order", lambda x: normalized(pixels_of(x).flip(1))),
    "BGR after normalizing": ("channel_order", lambda x: x.flip(1)),
    "rotated by 90°": ("rotation", lambda x: x.rot90(1, (2, 3))),
    "rotated by 180°": ("rotation", lambda x: x.rot90(2, (2, 3))),
    "rotated by 270°": ("rotation", lambda x: x.rot90(3, (2, 3))),
    "no /255": ("scaling", lambda x: normalized(255 * pixels_of(x))),
    "/255 twice": ("scaling", lambda x: normalized(pixels_of(x) / 255)),
    "0 to 255": ("scaling", lambda x: 255 * pixels_of(x)),
    "0 to 1": ("scaling", pixels_of),
    "-1 to 1": ("scaling", lambda x: 2 * pixels_of(x) - 1),
    "no mean": ("scaling", lambda x: pixels_of(x) / STD),
    "no σ": ("scaling", lambda x: pixels_of(x) - MEAN),
    "normalized twice": ("scaling", normalized),
    "frozen": ("frozen", lambda x: x[:1].expand_as(x)),
    "black": ("frozen", lambda x: normalized(torch.zeros_like(x))),
}
