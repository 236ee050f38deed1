"""PyTorch models and the service. This is the only part of the client that imports torch."""

from bn_client.torch.models import load, publish
from bn_client.torch.remote import RemoteBatchNorm
from bn_client.torch.state_dicts import download, upload
from bn_client.torch.watching import Watcher, watch

__all__ = ["RemoteBatchNorm", "Watcher", "download", "load", "publish", "upload", "watch"]
