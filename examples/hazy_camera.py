"""Publish a pretrained model, watch two cameras, see one flagged, adapt it, and see its process recover."""

import argparse
import copy
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from bn_client import Client
from bn_client.torch import adapt, follow, publish, watch
from examples.photos import SPOILERS, as_batch, pretrained, read_photos

_BATCH = 20


@torch.no_grad()
def serve(model: nn.Module, frames: Tensor, labels: Tensor) -> str:
    """The labels are only for this printout. The service never sees them, nor the frames."""
    guesses = torch.cat([model(batch).argmax(1) for batch in frames.split(_BATCH)])
    return f"{(guesses == labels).float().mean():.0%} right"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="A folder with one photo of each ImageNet class, in class order.")
    parser.add_argument("--url")
    arguments = parser.parse_args()
    if not arguments.photos.is_dir() or len(photos := read_photos(arguments.photos)) != 1000:
        parser.error(f"expected 1000 photos, one a class, in {arguments.photos}")
    normal, live, later = np.split(np.random.default_rng(0).permutation(1000)[:564], [300, 500])
    clean, labels = as_batch([photos[index] for index in live]), torch.from_numpy(live)
    hazy, more_hazy = (as_batch([SPOILERS["haze"](photos[index]) for index in part]) for part in (live, later))

    with Client(arguments.url) as client:
        model = pretrained("timm/resnet18.tv_in1k")
        baseline = as_batch([photos[index] for index in normal]).split(_BATCH)
        print(f"Published {len(publish(model, client, 'resnet', snapshot='prod', baseline=baseline))} layers.")
        publish(model, client, "resnet-cam7", snapshot="prod")  # the statistics that this camera's process follows

        cam7 = copy.deepcopy(model)
        with follow(cam7, client, "resnet-cam7", snapshot="prod") as follower:
            for source, process, frames in (("cam1", model, clean), ("cam7", cam7, hazy)):
                with watch(process, client, "resnet", snapshot="prod", source=source):
                    score = serve(process, frames, labels)
                print(f"{source}: {score}, drift: {client.model_drift('resnet', source=source).kind}")

            result = adapt(model, more_hazy.split(_BATCH), client, "resnet", snapshot="prod", save_as="resnet-cam7")
            print(f"Adapted: {result.adapted}; {result.reason}.")
            while result.adapted and not follower.updates:
                time.sleep(0.1)
            with watch(cam7, client, "resnet-cam7", snapshot="prod"):
                score = serve(cam7, hazy, labels)
            print(f"cam7, without a restart: {score}, drift: {client.model_drift('resnet-cam7').kind}")


if __name__ == "__main__":
    main()
