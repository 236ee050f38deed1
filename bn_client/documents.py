"""What the server says about layers, as typed values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Vector = NDArray[np.float64]


def _vector(values: list[float]) -> Vector:
    return np.array(values, np.float64)


def _counts(values: list[int]) -> NDArray[np.int64]:
    return np.array(values, np.int64)


@dataclass(frozen=True, eq=False)
class _Document:
    document: dict[str, Any] = field(repr=False)  # the JSON as it came, with any field newer than this client

    _readers: ClassVar[Mapping[str, Callable[[Any], Any]]] = {
        **dict.fromkeys(("running_mean", "running_var", "weight", "bias", "sigma"), _vector),
        **dict.fromkeys(("count", "batches"), _counts),
        **dict.fromkeys(("created_at", "updated_at", "tagged_at", "since"), datetime.fromisoformat),
        **dict.fromkeys(("start", "end", "paused_until"), datetime.fromisoformat),
        "quantiles": _vector,
    }

    _lists: ClassVar[Mapping[str, type["_Document"]]] = {}

    @classmethod
    def read(cls, document: dict[str, Any]) -> Self:
        values = {each.name: document[each.name] for each in fields(cls)[1:] if each.name in document}
        for name in values.keys() & cls._lists.keys():
            values[name] = [cls._lists[name].read(item) for item in values[name]]
        for name in values.keys() & cls._readers.keys():
            if isinstance(values[name], list | str):
                values[name] = cls._readers[name](values[name])
        return cls(document, **values)


@dataclass(frozen=True, eq=False)
class LayerInfo(_Document):
    """One version of a layer."""

    name: str
    version: int
    config: dict[str, Any]
    running_mean: Vector
    running_var: Vector
    weight: Vector | None
    bias: Vector | None
    num_batches_tracked: int
    count: NDArray[np.int64]
    batches: NDArray[np.int64]
    created_at: datetime
    updated_at: datetime
    sigma: Vector | None = None  # what each channel is divided by, under `scaling: "standard"`
    fingerprint: str | None = None  # of the weights that its statistics were published with
    left_out: Sequence[Mapping[str, str]] = ()  # by `fit`: each `column` that is no feature, with its `reason`


@dataclass(frozen=True, eq=False)
class LayerSummary(_Document):
    name: str
    version: int
    num_features: int
    averaging: str
    frozen: bool
    num_batches_tracked: int
    snapshots: int
    updated_at: datetime


@dataclass(frozen=True, eq=False)
class Snapshot(_Document):
    tag: str
    version: int
    tagged_at: datetime


@dataclass(frozen=True, eq=False)
class VersionSummary(_Document):
    version: int
    updated_at: datetime
    num_batches_tracked: int
    batch_shift: float | None
    kind: str | None  # the operation that made it, such as "train" or "rollback"
    by: str | None  # the label of the API key
    restored: int | None  # the version that a rollback brought back


@dataclass(frozen=True, eq=False)
class ChannelDrift(_Document):
    """The numbers are None for a channel without values in the window."""

    index: int
    name: str | None
    mean: float | None
    var: float | None
    mean_shift: float | None
    std_ratio: float | None
    score: float | None
    drifted: bool
    reasons: list[str]
    missing_rate: float | None
    distance: float | None
    unusual: list[str] | None = None  # from `compare`, once the feed has learnt


@dataclass(frozen=True, eq=False)
class PinDrift(_Document):
    snapshot: str | None
    version: int | None
    samples: int
    score: float | None
    drifted: bool


@dataclass(frozen=True, eq=False)
class SourceDrift(_Document):
    source: str
    samples: int
    score: float | None
    drifted: bool


@dataclass(frozen=True, eq=False)
class Drift(_Document):
    window: int
    reference_version: int
    samples: int
    score: float | None
    threshold: float
    drifted: bool
    since: datetime | None
    channels: list[ChannelDrift]
    against: str
    pins: list[PinDrift]
    sources: list[SourceDrift]
    unusual: bool | None = None  # from `compare`, once the feed has learnt

    _lists: ClassVar = {"channels": ChannelDrift, "pins": PinDrift, "sources": SourceDrift}


@dataclass(frozen=True, eq=False)
class ChannelBaseline(_Document):
    index: int
    name: str | None
    count: int
    missing_rate: float
    mean: float | None
    var: float | None
    quantiles: Vector | None


@dataclass(frozen=True, eq=False)
class Baseline(_Document):
    version: int
    samples: int
    channels: list[ChannelBaseline]

    _lists: ClassVar = {"channels": ChannelBaseline}


@dataclass(frozen=True, eq=False)
class ModelInfo(_Document):
    """A model's layers at one moment, in their order."""

    name: str
    layers: list[LayerInfo]
    etag: str

    _lists: ClassVar = {"layers": LayerInfo}


@dataclass(frozen=True, eq=False)
class ModelSummary(_Document):
    name: str
    layers: int
    whole: bool


@dataclass(frozen=True, eq=False)
class ModelSnapshot(_Document):
    tag: str
    layers: int
    tagged_at: datetime


@dataclass(frozen=True, eq=False)
class ModelLayerDrift(_Document):
    name: str
    samples: int
    score: float | None
    drifted: bool


@dataclass(frozen=True, eq=False)
class ModelSourceDrift(SourceDrift):
    kind: str | None


@dataclass(frozen=True, eq=False)
class ModelDrift(_Document):
    name: str
    window: int
    against: str
    samples: int
    score: float | None
    drifted: bool
    kind: str | None  # "input", "content", "statistics" or None
    layers: list[ModelLayerDrift]
    sources: list[ModelSourceDrift]
    severe: bool  # for the kind "input", whether adapting is worth a try

    _lists: ClassVar = {"layers": ModelLayerDrift, "sources": ModelSourceDrift}


@dataclass(frozen=True, eq=False)
class Feed(_Document):
    """The first three are None for the whole feed."""

    source: str | None
    snapshot: str | None
    key: str | None
    state: str  # "learning" or "watching"


@dataclass(frozen=True, eq=False)
class Alarm(_Document):
    step: int  # seconds
    learning: int
    muted: list[str | int]
    paused_until: datetime | None
    feeds: list[Feed]

    _lists: ClassVar = {"feeds": Feed}


@dataclass(frozen=True, eq=False)
class IncidentChannel(_Document):
    layer: str
    index: int
    name: str | None
    reasons: list[str]
    measure: str
    seen: float | None
    usual: list[float | None]  # the least and the greatest


@dataclass(frozen=True, eq=False)
class Advice(_Document):
    text: str
    command: str | None


@dataclass(frozen=True, eq=False)
class Incident(_Document):
    id: str
    name: str
    source: str | None
    snapshot: str | None
    key: str | None
    state: str  # "open", "ended" or "accepted"
    start: datetime
    end: datetime | None
    reasons: list[str]
    kind: str | None  # for a whole model: "input", "content" or "statistics"
    channels: list[IncidentChannel]
    summary: str
    advice: list[Advice]
    accepted_by: str | None
    note: str | None

    _lists: ClassVar = {"channels": IncidentChannel, "advice": Advice}


@dataclass(frozen=True, eq=False)
class AlarmSummary(_Document):
    name: str
    watches: str  # "layer", "table" or "model"
    layers: list[str]  # a whole model's, or those of a table's keys
    state: str  # "paused", or else the whole feed's
    step: int
    learning: int
    muted: list[str | int]
    paused_until: datetime | None
    feeds: dict[str, int]  # by their state
    open: int  # incidents


class Offsets(NamedTuple):
    """Where a batch lies in a stream: from the position of its first record, to the one after its last."""

    stream: str
    start: int
    end: int


class Gradients(NamedTuple, Generic[T]):
    """Of the input's kind. A layer without γ and β has None for theirs."""

    grad_input: T
    grad_weight: T | None
    grad_bias: T | None
