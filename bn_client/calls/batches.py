"""The calls that take a batch, or its moments."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, TypeVar

from bn_client.calls.session import Plan, Session, new_key, version_of
from bn_client.data.arrays import like
from bn_client.data.tables import is_table
from bn_client.data.wire import batch_body, json_body, read_batch, read_tensors, tensors_body
from bn_client.documents import Gradients, Offsets
from bn_core.errors import InvalidInput
from bn_core.profile.shard import Shard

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
    """Normalize a batch with its own statistics, and update the running ones."""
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
    """Normalize with the stored statistics. `clip` bounds the output to ± that.

    The batch counts towards drift, also under its `source`, unless `record` is False.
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
    """`train` or `infer`, with the version that it made or used: the one to give to `backward`."""
    body = batch_body(x)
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
    """Undo `infer`."""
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
    """Update the running statistics as `train` does, and give the new version."""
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
    """`observe`, then `infer` at the new version, in one request: what reinforcement-learning normalizers do."""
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
    """The gradients of the input, γ and β for a forward pass in that mode. Changes nothing."""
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
    """Merge shards into one batch and observe that, and with `baseline` merge them into the baseline too.

    With `mode="infer"` they only feed drift.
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
) -> Plan[dict[str, int]]:
    """`moments` for several layers in one call: all, or none.

    With `mode="infer"`, `versions` are those that served, and `unmeasured` counts the rows that a sample left out.
    """
    served: dict[str, dict[str, Any]] = {name: {"version": version} for name, version in (versions or {}).items()}
    if not isinstance(baseline, bool):  # for the layers named
        served, baseline = served | {name: {"baseline": True} for name in baseline}, False
    entries = {name: shards_document(shards) | served.get(name, {}) for name, shards in layers.items()}
    body = json_body({"layers": entries, **({"unmeasured": unmeasured} if unmeasured else {})})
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
