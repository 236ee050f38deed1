"""What the server says about layers, as typed values. Each keeps the server's JSON as `document`."""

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
        **dict.fromkeys(("start", "end", "until", "opened_at", "last_rows_at", "paused_until"), datetime.fromisoformat),
        "quantiles": _vector,
    }

    _lists: ClassVar[Mapping[str, type["_Document"]]] = {}

    @classmethod
    def read(cls, document: dict[str, Any]) -> Self:
        """Make a result from the server's JSON.

        Args:
            document: The parsed JSON.
        >>> LayerInfo.read(client.get("sensors").document).name
        'sensors'
        """
        values = {each.name: document[each.name] for each in fields(cls)[1:] if each.name in document}
        for name in values.keys() & cls._lists.keys():
            values[name] = [cls._lists[name].read(item) for item in values[name]]
        for name in values.keys() & cls._readers.keys():
            if isinstance(values[name], list | str):
                values[name] = cls._readers[name](values[name])
        return cls(document, **values)


@dataclass(frozen=True, eq=False)
class LayerInfo(_Document):
    """One version of a layer.

    Attributes:
        name, version, config: The layer's name, this version's number, and the settings.
        running_mean, running_var: Each channel's statistics.
        weight, bias: γ and β, or None without `affine`.
        num_batches_tracked: The batches that the layer has learnt from.
        count, batches: The values and the batches that each channel has learnt from.
        created_at, updated_at: When the layer was made, and when this version was.
        sigma: What each channel is divided by, under `scaling="standard"`.
        fingerprint: Identifies the weights that the statistics were published with.
        left_out: From `fit`, each `column` that is not a feature, with its `reason`.
        categories: From `fit`, the columns that are watched as categories.
    >>> client.get("sensors").sigma
    array([ 1., 10.])
    """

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
    sigma: Vector | None = None
    fingerprint: str | None = None
    left_out: Sequence[Mapping[str, str]] = ()
    categories: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class LayerSummary(_Document):
    """A layer in brief.

    Attributes:
        name, version, updated_at: The layer's name, and its current version's number and time.
        num_features, averaging, frozen: The main settings.
        num_batches_tracked, snapshots: How many batches it has learnt from, and how many tags it has.
    >>> client.layers("sensors")[0].averaging
    'exact'
    """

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
    """A version that is kept under a tag.

    Attributes:
        tag, version, tagged_at: The tag, the version's number, and when the tag was set.
    >>> client.snapshots("sensors")[0].tag
    'prod'
    """

    tag: str
    version: int
    tagged_at: datetime


@dataclass(frozen=True, eq=False)
class VersionSummary(_Document):
    """A version in brief.

    Attributes:
        version, updated_at, num_batches_tracked: Its number, its time, and the batches learnt from until then.
        batch_shift: The last batch's drift score against the statistics before it.
        kind, by: The operation that made the version, such as "train", and the label of the caller's API key.
        restored: The version that a rollback brought back.
    >>> layer = client.reset("sensors")
    >>> client.versions("sensors")[0].kind
    'reset'
    """

    version: int
    updated_at: datetime
    num_batches_tracked: int
    batch_shift: float | None
    kind: str | None
    by: str | None
    restored: int | None


@dataclass(frozen=True, eq=False)
class ChannelDrift(_Document):
    """One channel's drift. The numbers are None if the channel had no values.

    Attributes:
        index, name: The channel.
        mean, var, missing_rate: The traffic's mean, variance and share of missing values.
        mean_shift, std_ratio: How far the mean has moved, in σ, and the traffic's σ divided by the reference's.
        score: Both changes as one distance, in σ.
        distance: Kuiper's distance between the two distributions, from 0 to 1.
        drifted, reasons: The verdict, and any of "missing", "shape", "mean", "spread" and "statistics".
        unusual: From `compare`, once the feed has learnt: the reasons for which the alarm finds the channel unusual.
    >>> round(client.compare("sensors", rows + 5).channels[0].mean_shift, 2)
    5.0
    """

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
    unusual: list[str] | None = None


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
    """A layer's drift report.

    Attributes:
        window, samples: The seconds and the rows of traffic that it covers.
        against, reference_version: Whether the reference is the "baseline" or the "statistics", and of which version.
        score, threshold: The worst channel's score, and the layer's `drift_threshold`.
        drifted, since: Whether any channel has drifted, and when the worst one most likely changed.
        channels, pins, sources: A verdict for each channel, for each tag or version that served, and for each sender.
        unusual: From `compare`, once the feed has learnt: whether the alarm finds the batch unusual.
    >>> report = client.compare("sensors", rows)
    >>> report.against, report.drifted
    ('baseline', False)
    """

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
    unusual: bool | None = None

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
    """A description of a layer's normal traffic.

    Attributes:
        version, samples: The layer's version, and the rows behind the baseline.
        channels: Each channel's `index`, `name`, `count`, `missing_rate`, `mean`, `var` and `quantiles`.
    >>> client.baseline("sensors").channels[1].mean
    20.0
    """

    version: int
    samples: int
    channels: list[ChannelBaseline]

    _lists: ClassVar = {"channels": ChannelBaseline}


@dataclass(frozen=True, eq=False)
class ModelInfo(_Document):
    """A model's layers at one moment.

    Attributes:
        name, layers: The model's name, and its layers in their order.
        etag: Identifies these versions, for `if_match`.
    >>> client.get_model("cnn").layers[0].name
    'cnn.1'
    """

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
    """One verdict on a model's traffic.

    Attributes:
        name, window, samples: The model, and the seconds and the inputs that the verdict covers.
        against: Whether the reference is the "baseline" or the "statistics".
        score, drifted: The mean of the layers' scores, and the verdict.
        kind: What has changed: "input", "content", "statistics" or None.
        severe: For the kind "input", whether adapting is worth a try.
        layers, sources: A verdict for each layer, and for each sender.
    >>> client.model_drift("cnn").samples
    0
    """

    name: str
    window: int
    against: str
    samples: int
    score: float | None
    drifted: bool
    kind: str | None
    layers: list[ModelLayerDrift]
    sources: list[ModelSourceDrift]
    severe: bool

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
    """The alarm of a layer or of a whole model.

    Attributes:
        step, learning, muted, categories, paused_until: The settings, as `Client.patch_alarm` explains them.
        feeds: Each part of the traffic that is judged apart, with its `source`, `snapshot`, `key` and `state`.
        full: The kinds of feed, "source" or "key", that have no room for another name.
        common_values: The values that may be named, for each category. None for a private one.
    >>> client.alarm("sensors").learning
    604800
    """

    step: int
    learning: int
    muted: list[str | int]
    categories: list[str]
    paused_until: datetime | None
    feeds: list[Feed]
    full: list[str]
    common_values: dict[str, list[str] | None]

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
    since: datetime
    until: datetime | None


@dataclass(frozen=True, eq=False)
class Advice(_Document):
    text: str
    command: str | None


@dataclass(frozen=True, eq=False)
class Incident(_Document):
    """A time in which some traffic was unusual.

    Attributes:
        id, state: The id, and "open", "ended" or "accepted".
        name, source, snapshot, key: The layer, table or model, and the part of its traffic if only a part is affected.
        delivery: Whether it is about a job's deliveries, and not about live traffic.
        start, opened_at, end: When it began, was noticed and ended. `end` is None while the incident is open.
        ended_by: Why it ended, such as "mended" or "accepted".
        size: How far beyond the usual its worst step lay, from 1 on.
        last_rows_at: For a silence, when rows last came.
        reasons, channels: What was unusual, and the worst channels.
        kind: For a whole model, "input", "content" or "statistics".
        summary, advice: One sentence on what happened, and what to do, each with a `text` and perhaps a `command`.
        accepted_by, note: The label of the API key that accepted the incident, and its remark.
    >>> incident.reasons, incident.channels[0].name
    (['missing'], 'heat')
    """

    id: str
    name: str
    source: str | None
    snapshot: str | None
    key: str | None
    delivery: bool
    state: str
    start: datetime
    opened_at: datetime
    end: datetime | None
    ended_by: str | None
    size: float | None
    last_rows_at: datetime | None
    reasons: list[str]
    kind: str | None
    channels: list[IncidentChannel]
    summary: str
    advice: list[Advice]
    accepted_by: str | None
    note: str | None

    _lists: ClassVar = {"channels": IncidentChannel, "advice": Advice}


@dataclass(frozen=True, eq=False)
class Verdict(_Document):
    """What `check` has made of a delivery.

    Attributes:
        unusual: Whether it is. None while the feed is learning, and for too few rows.
        start, rows: The start of its step, and its number of rows.
        incidents: Those that it has opened or kept open.
    >>> client.check("sensors", frame).rows
    100
    """

    unusual: bool | None
    start: datetime
    rows: int
    incidents: list[Incident]

    _lists: ClassVar = {"incidents": Incident}


@dataclass(frozen=True, eq=False)
class AlarmSummary(_Document):
    name: str
    watches: str  # "layer", "table" or "model"
    layers: list[str]  # a whole model's, or those of a table's keys
    state: str  # "paused", or else the whole feed's
    step: int
    learning: int
    muted: list[str | int]
    categories: list[str]
    paused_until: datetime | None
    feeds: dict[str, int]  # by their state
    open: int  # incidents


class Offsets(NamedTuple):
    """Where a batch lies in a stream, so that each record counts once.

    Attributes:
        stream: The stream's name.
        start, end: The position of the batch's first record, and the position after its last.
    >>> version = client.observe("sensors", rows, offsets=Offsets("partition-0", 0, len(rows)))
    """

    stream: str
    start: int
    end: int


class Gradients(NamedTuple, Generic[T]):
    """The result of `backward`, as arrays or tensors like its input.

    Attributes:
        grad_input, grad_weight, grad_bias: The gradients of the input, γ and β. The last two are None without `affine`.
    >>> client.backward("sensors", rows, np.ones_like(rows)).grad_bias
    array([100., 100.])
    """

    grad_input: T
    grad_weight: T | None
    grad_bias: T | None
