"""PyTorch models and the service. This is the only part of the client that imports torch.

The examples take as given what those of `bn_client` do, and also `torch`, `images` of the shape [64, 3, 8, 8], and
`model`: a `Conv2d(3, 2, 3)` and a `BatchNorm2d(2)` in `eval()` mode, published as "cnn" with `images` as its baseline.
"""

from bn_client.torch.adapting import Adaptation, adapt
from bn_client.torch.diagnosing import diagnose
from bn_client.torch.diagnosis.examination import Diagnosis
from bn_client.torch.following import Follower, follow
from bn_client.torch.models import load, publish
from bn_client.torch.recalibrating import Recalibration, recalibrate
from bn_client.torch.remote import RemoteBatchNorm, without_writing
from bn_client.torch.state_dicts import download, upload
from bn_client.torch.watching import Watcher, watch

__all__ = [
    "Adaptation",
    "Diagnosis",
    "Follower",
    "Recalibration",
    "RemoteBatchNorm",
    "Watcher",
    "adapt",
    "diagnose",
    "download",
    "follow",
    "load",
    "publish",
    "recalibrate",
    "upload",
    "watch",
    "without_writing",
]
