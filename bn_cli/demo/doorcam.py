"""The demo's model: a small convolutional network behind several cameras, under `follow` and `watch`."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from bn_client import Client
from bn_client.torch import Watcher, follow, publish, upload, watch

CAMERAS = [f"cam{number}" for number in range(1, 7)]

_SIDE = 12  # of a frame, in pixels
_FRAMES = 32  # that a camera sends at a time
_BASELINE_FRAMES = 2048
_FOG_CONTRAST, _FOG_GLARE = 0.3, 1.5
_MISREAD_LAYER = "block2.bn1"
_MISREAD_VARIANCE = 0.04  # as if σ had been taken on inputs a fifth as large
_NEVER = 86_400  # each round is reported as it is served, so that no report slips into the next step


class Doorcam:
    """Its weights are random and its frames are made, but each layer feeds the next, as in any network."""

    def __init__(self, client: Client, name: str, widths: Sequence[int]) -> None:
        """It has one block for each width, with the layers `blockN.bn1` and `blockN.bn2`."""
        self.name = name
        self._client = client
        self._watcher: Watcher | None = None
        torch.set_num_threads(1)  # it shares a small machine with the server
        torch.manual_seed(0)
        blocks = zip((3, *widths), widths, strict=False)
        self._network = nn.Sequential(OrderedDict((f"block{n}", _block(*x)) for n, x in enumerate(blocks, 1)))
        self._network.requires_grad_(False)

    def publish(self) -> None:
        normal = _frames(_BASELINE_FRAMES)
        torch.optim.swa_utils.update_bn([normal], self._network)
        publish(self._network.eval(), self._client, self.name, snapshot="prod", baseline=normal)

    @contextmanager
    def deployed(self) -> Iterator[None]:
        """Serve the current versions within the block, so that an import or a rollback takes effect."""
        with (
            follow(self._network, self._client, self.name),
            watch(self._network, self._client, self.name, interval=_NEVER) as self._watcher,
        ):
            yield

    def serve(self, fogged: str | None) -> None:
        """Run one batch of each camera. Call it within `deployed`."""
        assert self._watcher
        for camera in CAMERAS:
            frames = _frames(_FRAMES)
            with self._watcher.source(camera):
                self._network(_FOG_CONTRAST * frames + _FOG_GLARE if camera == fogged else frames)
        self._watcher.flush()

    def import_badly(self) -> None:
        """Import a checkpoint in which one layer's variance is wrong."""
        state, key = self._network.state_dict(), f"{_MISREAD_LAYER}.running_var"
        upload(self._client, state | {key: _MISREAD_VARIANCE * state[key]}, self.name)


def _block(inputs: int, width: int) -> nn.Sequential:
    modules = OrderedDict[str, nn.Module]()
    for number, channels in enumerate((inputs, width), 1):
        modules[f"conv{number}"] = nn.Conv2d(channels, width, 2, bias=False)
        modules[f"bn{number}"] = nn.BatchNorm2d(width)
        modules[f"relu{number}"] = nn.ReLU()
    return nn.Sequential(modules)


def _frames(count: int) -> Tensor:
    """Return normalized frames of coloured blobs, with a sensor's noise."""
    blobs = functional.interpolate(torch.randn(count, 3, 4, 4), _SIDE, mode="bicubic")
    return blobs + 0.1 * torch.randn_like(blobs)
