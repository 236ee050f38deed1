"""The Python client. It loads neither the server nor torch; `bn_client.torch` has what needs torch.

The examples in the docstrings take these as given, besides `np` and the package's own names:

    client     a `Client`. BN_URL has its URL
    rows       an array that repeats [1.0, 10.0] and [3.0, 30.0] 50 times
    frame      those rows as the pandas columns "heat" and "load", with a column "site" that repeats "a" and "b"
    "sensors"  a layer, from `client.fit("sensors", frame, variance="biased", snapshot="prod")`
    "cnn"      a model with one layer of 2 channels, "cnn.1", and with a baseline and the snapshot "prod"
    incident   an `Incident` of another layer, whose column "heat" has gone missing
"""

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
    Verdict,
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
    "Verdict",
    "VersionSummary",
    "summarize",
]
