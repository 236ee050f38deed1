"""How often `diagnose(source=)` names a bug in real video from a fixed camera, and how often one that is not there.

The first half of each clip is watched. Frames in a row from the second half are then spoilt, and diagnosed.
"""

import argparse
import subprocess
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import Tensor, nn

from benchmarks.models.footage import BUGS
from benchmarks.servers import service
from bn_client import Client
from bn_client.torch import diagnose, publish, watch
from examples.photos import SPOILERS, as_batch, pretrained

# The thresholds were set on resnet18.tv_in1k and mobilenetv3_small_100, with bottle-detection and car-detection of
# intel-iot-devkit/sample-videos, and highway and escalator of andrewssobral/lrslibrary.
_SIDE, _FRAMES, _WATCHED = 128, 32, 128
_PLACES = (0.5, 0.8)  # where in the clip the diagnosed frames begin

NO_BUGS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "healthy": Image.Image.copy,
    "dusk": lambda frame: ImageEnhance.Brightness(frame).enhance(0.5),
    "light haze": lambda frame: Image.blend(frame, Image.new("RGB", frame.size, (200, 200, 200)), 0.4),
    **{name: SPOILERS[name] for name in ("darkness", "haze", "blur")},
}


def read_clip(path: Path) -> list[Image.Image]:
    command = [
        "ffmpeg",
        "-v",
        "error",
        "-i",
        str(path),
        "-s",
        f"{_SIDE}x{_SIDE}",
        "-f",
        "rawvideo",
        "-pix_fmt",
        "rgb24",
    ]
    pixels = subprocess.run([*command, "-"], capture_output=True, check=True).stdout
    return [*map(Image.fromarray, np.frombuffer(pixels, np.uint8).reshape(-1, _SIDE, _SIDE, 3))]


def measure(model: nn.Module, client: Client, name: str, clip: Path) -> str:
    """Return a row of the table. Each wrong answer is printed as it comes."""
    frames, named, false = read_clip(clip), list[bool](), list[bool]()
    past = frames[: len(frames) // 2]
    with watch(model, client, name, source=clip.stem):
        for batch in as_batch(past[:: -(-len(past) // _WATCHED)]).split(16):
            model(batch)

    def cause_of(case: str, inputs: Tensor, right: set[str | None]) -> bool:
        found = diagnose(model, inputs.split(16), client, name, source=clip.stem)
        if found.cause not in right:
            print(f"took {case} for {found.cause}: {found.explanation}", flush=True)
        return found.cause in right

    for place in _PLACES:
        some = frames[int(place * len(frames)) :][:_FRAMES]
        named += [cause_of(bug, spoil(as_batch(some)), {x}) for bug, (x, spoil) in BUGS.items() if x != "frozen"]
        false += [not cause_of(case, as_batch([*map(x, some)]), {None, "unknown"}) for case, x in NO_BUGS.items()]
    return f"| {name} | {clip.stem} | {sum(named)} of {len(named)} | {sum(false)} of {len(false)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", nargs="+", type=Path, help="Video files, which ffmpeg reads.")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    arguments = parser.parse_args()
    model, name = pretrained(arguments.model), arguments.model.rpartition("/")[2].replace(".", "-")
    print("| model | clip | bugs named | named where there is none |\n|---|---|--:|--:|")
    with service() as server, Client(f"http://127.0.0.1:{server.port}") as client, torch.no_grad():
        publish(model, client, name)
        for clip in arguments.clips:
            print(measure(model, client, name, clip), flush=True)


if __name__ == "__main__":
    main()
