"""The calls that take a batch, or its moments."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, TypeVar

from bn_client.calls.incidents import watchlist_for
from bn_client.calls.session import Plan, Session, new_key, version_of
from bn_client.data.arrays import like
from bn_client.data.tables import is_table
from bn_client.data.wire import batch_body, json_body, read_batch, read_tensors, tensors_body
from bn_client.documents import Gradients, Offsets
from bn_core.errors import InvalidInput
from bn_core.profile.shard import Alteration, Shard

Batch = TypeVar("Batch")  # a NumPy array, a torch tensor or a table; the output is of the same kind
Mode = Literal["train", "infer"]
Extra = Literal["error", "ignore"]  # what to do with a table's columns that the layer lacks


def train(
    session: Session,
    name: str,
    x: Batch,
    *,
    extra: Extra | None = None,
    if_version: int | None = None,
    idempotency_key: str | None = None,
    offsets: Offsets | None = None,
) -> Plan[Batch]:
    """Normalize a batch with its own statistics, and update the running statistics.

    Args:
        name: The layer's name.
        x: The batch: an array, a tensor, records or a table.
        extra: "ignore" leaves out a table's columns that the layer lacks. By default they are an error.
        if_version: Raise `Conflict` unless the layer is at this version.
        idempotency_key: A repeat with this key is not applied again. By default each call has a new key.
        offsets: Where the batch lies in a stream. Raise `Conflict` unless the stream is new or stands at its start.
    >>> client.train("sensors", [[0.0, 5.0], [8.0, 7.0]])
    array([[-1., -1.], [ 1., 1.]])
    """
    output, _ = yield from forward(
        session,
        name,
        x,
        training=True,
        extra=extra,
        if_version=if_version,
        idempotency_key=idempotency_key,
        offsets=offsets,
    )
    return output


def infer(
    session: Session,
    name: str,
    x: Batch,
    *,
    snapshot: str | None = None,
    version: int | None = None,
    clip: float | None = None,
    extra: Extra | None = None,
    source: str | None = None,
    record: bool | None = None,
) -> Plan[Batch]:
    """Normalize a batch with the stored statistics, and count it as traffic. The output is of the input's kind.

    Args:
        name: The layer's name.
        x: The batch: an array, a tensor, records or a table.
        snapshot, version: The tag or the number of the version to use. The default is the current version.
        clip: Limit the output to ± this value.
        extra: "ignore" leaves out a table's columns that the layer lacks. By default they are an error.
        source, record: The sender that this traffic counts under. With `record=False` it does not count.
    >>> client.infer("sensors", {"heat": 9.0, "load": 10.0}, snapshot="prod", clip=3)
    {'heat': 3.0, 'load': -1.0}
    """
    output, _ = yield from forward(
        session,
        name,
        x,
        training=False,
        snapshot=snapshot,
        version=version,
        clip=clip,
        extra=extra,
        source=source,
        record=record,
    )
    return output


def forward(
    session: Session,
    name: str,
    x: Batch,
    *,
    training: bool,
    snapshot: str | None = None,
    version: int | None = None,
    clip: float | None = None,
    extra: Extra | None = None,
    if_version: int | None = None,
    idempotency_key: str | None = None,
    offsets: Offsets | None = None,
    source: str | None = None,
    record: bool | None = None,
) -> Plan[tuple[Batch, int]]:
    """Run `train` or `infer`, and return the output with the version that was made or used, for `backward`.

    Args:
        name: The layer's name.
        x: The batch: an array, a tensor, records or a table.
        training: Whether to run `train`.
        snapshot, version, clip, source, record: As for `infer`.
        extra, if_version, idempotency_key, offsets: As for `train`.
    >>> client.forward("sensors", [[4.0, 10.0]], training=False)
    (array([[ 2., -1.]]), 1)
    """
    body = batch_body(x, None, {} if training else (yield from watchlist_for(session, name, x)))
    query = {"snapshot": snapshot, "version": version, "clip": clip, "extra": extra, "if_version": if_version}
    query |= {"source": source, "record": record, **offsets_query(offsets)}
    if training:
        response = yield from session.update("POST", name, "train", body, idempotency_key, **query)
    else:
        response = yield from session.read(name, "infer", body, **query)
    return read_batch(response, x), version_of(response)


def inverse(
    session: Session,
    name: str,
    x: Batch,
    *,
    snapshot: str | None = None,
    version: int | None = None,
    extra: Extra | None = None,
) -> Plan[Batch]:
    """Undo `infer`: turn normalized values back into the data's own units.

    Args:
        name: The layer's name.
        x: The batch: an array, a tensor, records or a table.
        snapshot, version: The tag or the number of the version to use. The default is the current version.
        extra: "ignore" leaves out a table's columns that the layer lacks. By default they are an error.
    >>> client.inverse("sensors", [[2.0, -1.0]])
    array([[ 4., 10.]])
    """
    response = yield from session.read(name, "inverse", batch_body(x), snapshot=snapshot, version=version, extra=extra)
    output: Batch = read_batch(response, x)
    return output


def observe(
    session: Session,
    name: str,
    x: object,
    *,
    extra: Extra | None = None,
    if_version: int | None = None,
    idempotency_key: str | None = None,
    offsets: Offsets | None = None,
) -> Plan[int]:
    """Update the running statistics as `train` does, and return the new version's number instead of an output.

    Args:
        name: The layer's name.
        x: The batch: an array, a tensor, records or a table.
        extra: "ignore" leaves out a table's columns that the layer lacks. By default they are an error.
        if_version: Raise `Conflict` unless the layer is at this version.
        idempotency_key: A repeat with this key is not applied again. By default each call has a new key.
        offsets: Where the batch lies in a stream. Raise `Conflict` unless the stream is new or stands at its start.
    >>> client.observe("sensors", frame, extra="ignore", idempotency_key="batch-7")
    2
    """
    query = {"extra": extra, "if_version": if_version, **offsets_query(offsets)}
    return version_of((yield from session.update("POST", name, "observe", batch_body(x), idempotency_key, **query)))


def observe_and_infer(
    session: Session,
    name: str,
    x: Batch,
    *,
    clip: float | None = None,
    extra: Extra | None = None,
    if_version: int | None = None,
    idempotency_key: str | None = None,
    offsets: Offsets | None = None,
    source: str | None = None,
    record: bool | None = None,
) -> Plan[Batch]:
    """Run `observe` and then `infer` at the new version, in one request, as reinforcement-learning normalizers do.

    Args:
        name: The layer's name.
        x: The batch: an array, a tensor, records or a table.
        clip: Limit the output to ± this value.
        extra: "ignore" leaves out a table's columns that the layer lacks. By default they are an error.
        if_version: Raise `Conflict` unless the layer is at this version.
        idempotency_key: A repeat with this key is not applied again. By default each call has a new key.
        offsets: Where the batch lies in a stream. Raise `Conflict` unless the stream is new or stands at its start.
        source, record: The sender that this traffic counts under. It counts only with `record=True`.
    >>> client.observe_and_infer("sensors", [[2.0, 20.0]], clip=5)
    array([[0., 0.]])
    """
    query = {
        "normalize": True,
        "clip": clip,
        "extra": extra,
        "if_version": if_version,
        "source": source,
        "record": record,
        **offsets_query(offsets),
    }
    response = yield from session.update("POST", name, "observe", batch_body(x), idempotency_key, **query)
    output: Batch = read_batch(response, x)
    return output


def backward(
    session: Session,
    name: str,
    x: Batch,
    grad_output: Batch,
    *,
    mode: Mode = "train",
    snapshot: str | None = None,
    version: int | None = None,
) -> Plan[Gradients[Batch]]:
    """Return the gradients of the input, γ and β for one forward pass. The layer does not change.

    Args:
        name: The layer's name.
        x, grad_output: The pass's input, and the gradient of its output. Both are arrays or tensors.
        mode: Whether the pass was "train" or "infer".
        snapshot, version: The tag or the number of the version to use. The default is the current version.
    >>> client.backward("sensors", rows, np.ones_like(rows), mode="infer").grad_input[0]
    array([1. , 0.1])
    """
    if is_table(x) or is_table(grad_output):  # as arrays, their columns would be matched by position
        raise InvalidInput("invalid_value", "backward takes arrays or tensors, not tables")
    body = tensors_body({"data": x, "grad_output": grad_output})
    response = yield from session.read(name, "backward", body, mode=mode, snapshot=snapshot, version=version)
    found = {field: like(x, array) for field, array in read_tensors(response.content).items()}
    return Gradients(found["grad_input"], found.get("grad_weight"), found.get("grad_bias"))


def moments(
    session: Session,
    name: str,
    shards: Iterable[Shard],
    *,
    mode: Mode = "train",
    snapshot: str | None = None,
    version: int | None = None,
    if_version: int | None = None,
    idempotency_key: str | None = None,
    offsets: Offsets | None = None,
    source: str | None = None,
    baseline: bool = False,
) -> Plan[int]:
    """Observe a batch that was measured elsewhere, and return the version that was made or used.

    Args:
        name: The layer's name.
        shards: The moments of the batch's parts.
        mode: "train" updates the statistics. "infer" only counts the batch as traffic.
        snapshot, version, source: With "infer", the tag or the version that served, and the sender.
        if_version, idempotency_key, offsets: With "train", as for `observe`.
        baseline: Also merge the shards into the baseline.
    >>> client.moments("sensors", [Shard(count=50, mean=[2.0, 20.0], var=[1.0, 100.0])])
    2
    """
    body = json_body(shards_document(shards))
    query = {"mode": mode, "snapshot": snapshot, "version": version, "if_version": if_version}
    query |= {"source": source, "baseline": baseline or None, **offsets_query(offsets)}
    if mode == "infer":
        return version_of((yield from session.read(name, "moments", body, **query)))
    return version_of((yield from session.update("POST", name, "moments", body, idempotency_key, **query)))


def model_moments(
    session: Session,
    layers: Mapping[str, Iterable[Shard]],
    *,
    mode: Mode = "train",
    snapshot: str | None = None,
    idempotency_key: str | None = None,
    source: str | None = None,
    baseline: bool | Collection[str] = False,
    versions: Mapping[str, int] | None = None,
    unmeasured: int = 0,
    blank: int = 0,
    altered: Mapping[str, Alteration] | None = None,
) -> Plan[dict[str, int]]:
    """Run `moments` for several layers in one transaction, and return each layer's version.

    Args:
        layers: The shards of each layer, by its full name.
        mode, snapshot, idempotency_key, source: As for `moments`.
        baseline: Also merge the shards into the baselines: of all the layers, or of those named.
        versions, unmeasured: With "infer", each layer's version that served, and the rows that a sample left out.
        blank: With "infer", how many of the measured rows showed nothing.
        altered: With "infer", how a layer's statistics differ from its version's: "training", "changed" or "renewed".
    >>> client.model_moments({"sensors": [Shard(50, [2.0, 20.0], [1.0, 100.0])]})
    {'sensors': 2}
    """
    served: dict[str, dict[str, Any]] = {name: {"version": version} for name, version in (versions or {}).items()}
    if not isinstance(baseline, bool):  # for the layers named
        served, baseline = served | {name: {"baseline": True} for name in baseline}, False
    for name, how in (altered or {}).items():
        served.setdefault(name, {})["altered"] = how
    entries = {name: shards_document(shards) | served.get(name, {}) for name, shards in layers.items()}
    body = json_body({"layers": entries, "unmeasured": unmeasured, "blank": blank})
    key = new_key() if idempotency_key is None else idempotency_key
    query = {"mode": mode, "snapshot": snapshot, "source": source, "baseline": baseline or None}
    response = yield from session.send("POST", "/v1/moments", body, query, key, writes=mode == "train")
    answered: dict[str, int] = response.json()["versions"]
    for name, version in answered.items():
        session.saw(name, version)
    return answered


def shards_document(shards: Iterable[Shard]) -> dict[str, Any]:
    return {"shards": [shard.document() for shard in shards]}


def offsets_query(offsets: Offsets | None) -> dict[str, Any]:
    return dict(zip(("stream", "from", "to"), offsets, strict=True)) if offsets else {}
