"""Learning from, or watching, batches that never leave their owner: only their moments come."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field, model_validator

from bn_engine import Layer, Shard, writes
from bn_engine.config import Model
from bn_engine.layer import CURRENT, Pin
from bn_engine.state import MAX_COUNT
from service.http.access import Access
from service.http.call import Call, CurrentCall
from service.http.operations import serves
from service.http.reply import Reply
from service.openapi import IDEMPOTENT, json_request
from service.routes.documents import Number, Vector, VersionDocument, read_document
from service.routes.queries import LayerName, ReadQuery, WriteQuery

router = APIRouter(prefix="/v1", tags=["moments"])

_EXAMPLE = {"shards": [{"count": 2, "mean": [2.0, 20.0, 200.0], "var": [1.0, 100.0, 10000.0]}]}


class ShardBody(Model):
    count: Number | Vector = Field(description="The values behind each channel: one number, or one a channel.")
    mean: Vector
    var: Vector = Field(description="The biased variance.")
    samples: int | None = Field(
        default=None,
        ge=1,
        lt=MAX_COUNT,
        strict=True,
        description="The rows behind the values; by default, `count`.",
    )


class Shards(Model):
    shards: list[ShardBody] = Field(min_length=1, max_length=100_000, fail_fast=True)

    def parts(self) -> list[Shard]:
        return [Shard(shard.count, shard.mean, shard.var, shard.samples) for shard in self.shards]


class ModelShards(Model):
    layers: dict[str, Shards] = Field(min_length=1, max_length=10_000, fail_fast=True)


class ModelVersions(BaseModel):
    versions: dict[str, int] = Field(description="For each layer, the version made or, with `mode=infer`, used.")


class ModeQuery(Model):
    mode: Literal["train", "infer"] = Field(default="train", description="`infer` feeds drift and changes nothing.")
    snapshot: str | None = Field(default=None, description="With `mode=infer`: the tag that served this traffic.")

    @model_validator(mode="after")
    def _fits_the_mode(self) -> Self:
        foreign = {"snapshot", "version"} if self.mode == "train" else {"if_version"}
        if given := foreign & self.model_fields_set:
            raise ValueError(f"{given.pop()} does not go with mode={self.mode}")
        return self


class MomentsQuery(ModeQuery, ReadQuery, WriteQuery):
    pass


def _access(query: ModeQuery) -> Access:
    return Access.READ if query.mode == "infer" else Access.WRITE


@router.post(
    "/layers/{name}/moments",
    response_model=VersionDocument,
    openapi_extra=json_request(Shards, _EXAMPLE) | IDEMPOTENT,
)
@serves(_access, direct=True)
async def moments(call: CurrentCall, name: LayerName, query: Annotated[MomentsQuery, Query()]) -> Reply:
    """Merge shards into one batch, as SyncBatchNorm does, and observe that."""
    layer = await call.layer(name, query.pin, query.min_version)
    body = await call.compute(read_document, call, Shards)
    if query.mode == "infer":
        await call.compute(_watch, call, {layer: body}, query.pin)
        return Reply.json({"version": layer.version})
    change, samples = await call.compute(call.engine.shards_change, layer, body.parts())
    outcome = await call.update(writes.update(name, change, call.conditions(query.if_version)))
    if not outcome.replayed:
        call.runtime.counters.count_samples(layer, "train", samples)
    return Reply.json({"version": outcome.version})


@router.post(
    "/moments",
    response_model=ModelVersions,
    openapi_extra=json_request(ModelShards, {"layers": {"features": _EXAMPLE}}) | IDEMPOTENT,
)
@serves(_access, direct=True)
async def model_moments(call: CurrentCall, query: Annotated[ModeQuery, Query()]) -> Reply:
    """`moments` for several layers in one call: all, or none."""
    body = await call.compute(read_document, call, ModelShards)
    pin = Pin(query.snapshot) if query.snapshot is not None else CURRENT
    batches = {await call.layer(name, pin): shards for name, shards in body.layers.items()}
    call.version = None  # no one version stands for them all
    if query.mode == "infer":
        await call.compute(_watch, call, batches, pin)
        return Reply.json({"versions": {layer.name: layer.version for layer in batches}})
    prepared = await call.compute(
        lambda: {layer: call.engine.shards_change(layer, shards.parts()) for layer, shards in batches.items()}
    )
    changes = {layer.name: change for layer, (change, _) in prepared.items()}
    outcomes = await call.commit(writes.update_all(changes, call.conditions(None)))
    for layer, (_, samples) in prepared.items():
        if not outcomes[layer.name].replayed:
            call.runtime.counters.count_samples(layer, "train", samples)
    if all(outcome.replayed for outcome in outcomes.values()):
        call.mark_replayed()
    return Reply.json({"versions": {name: outcome.version for name, outcome in outcomes.items()}})


def _watch(call: Call, traffic: Mapping[Layer, Shards], pin: Pin) -> None:
    watched = call.engine.watch({layer: shards.parts() for layer, shards in traffic.items()}, pin)
    for layer, samples in watched.items():
        call.runtime.counters.count_samples(layer, "infer", samples)
