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
    Shard,
    Snapshot,
    VersionSummary,
)
from bn_client.errors import AccessDenied, BatchNormError, Conflict, InvalidInput, NotFound, Unavailable, Unreachable
from bn_client.local.layer import LocalLayer
from bn_client.summaries.summary import Summary, summarize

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
