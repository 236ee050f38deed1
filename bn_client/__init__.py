"""The Python client. It loads neither the server nor torch; `bn_client.torch` has what needs torch."""

from bn_client.clients import AsyncClient, Client
from bn_client.documents import (
    Alarm,
    Baseline,
    ChannelDrift,
    Drift,
    Gradients,
    Incident,
    LayerInfo,
    LayerSummary,
    ModelDrift,
    ModelInfo,
    Offsets,
    Snapshot,
    VersionSummary,
)
from bn_client.errors import Unreachable
from bn_client.fit.summarizing import summarize
from bn_client.fit.summary import Summary
from bn_client.local.layer import LocalLayer
from bn_core.errors import AccessDenied, BatchNormError, Conflict, InvalidInput, NotFound, Unavailable
from bn_core.profile.shard import Shard

__all__ = [
    "AccessDenied",
    "Alarm",
    "AsyncClient",
    "Baseline",
    "BatchNormError",
    "ChannelDrift",
    "Client",
    "Conflict",
    "Drift",
    "Gradients",
    "Incident",
    "InvalidInput",
    "LayerInfo",
    "LayerSummary",
    "LocalLayer",
    "ModelDrift",
    "ModelInfo",
    "NotFound",
    "Offsets",
    "Shard",
    "Snapshot",
    "Summary",
    "Unavailable",
    "Unreachable",
    "VersionSummary",
    "summarize",
]
