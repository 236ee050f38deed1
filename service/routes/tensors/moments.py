"""Learning from, or watching, batches that never leave their owner: only their moments come."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field, model_validator

from bn_core.errors import InvalidInput, NotFound
from bn_core.profile.quantiles import MOST_CHANNELS, MOST_POINTS
from bn_core.profile.shard import Alteration, Shard
from bn_engine.layers.config import StrictSchema
from bn_engine.layers.layer import Layer, Pin
from bn_engine.operations import inference
from bn_engine.operations.learning import ShardsUpdate
from service.async_engine import AsyncEngine, CurrentEngine
from service.http.call import REPLAYED, Call, CurrentCall
from service.http.keys import Access
from service.http.routing import serves
from service.openapi import IDEMPOTENT, json_request
from service.reply import Reply
from service.schemas.layers import VersionDocument, read_document
from service.schemas.queries import LayerName, ReadQuery, SourceQuery, StreamQuery, Version, WriteQuery
from service.schemas.shards import MOST_SHARDS, SHARDS_EXAMPLE, ShardBody, Shards

router = APIRouter(prefix="/v1", tags=["moments"])

_MOST_UNMEASURED = 1 << 40  # so that a step's sum of them stays exact as a float


class LayerShards(Shards):
    shards: list[ShardBody] = Field(max_length=MOST_SHARDS, fail_fast=True, description="Empty only with `unmeasured`.")
    altered: Alteration | None = Field(
        default=None, description="With `mode=infer`: how the statistics that served differ from the version's."
    )
    baseline: bool = Field(default=False, strict=True, description="As `?baseline=true`, for this layer alone.")
    version: Annotated[Version, Field(strict=True)] | None = Field(
        default=None,
        description="With `mode=infer`: the version that served, unless it has expired.",
    )


class ModelShards(StrictSchema):
    layers: dict[str, LayerShards] = Field(min_length=1, max_length=10_000, fail_fast=True)
    unmeasured: int = Field(
        default=0,
        ge=0,
        le=_MOST_UNMEASURED,
        strict=True,
        description="With `mode=infer`: further rows that were served but not measured. They count for `volume` alone.",
    )
    blank: int = Field(
        default=0,
        ge=0,
        le=_MOST_UNMEASURED,
        strict=True,
        description="With `mode=infer`: how many of the measured rows showed nothing, as under a cover.",
    )


class ModelVersions(BaseModel):
    versions: dict[str, int] = Field(description="For each layer, the version made or, with `mode=infer`, used.")


class ModeQuery(SourceQuery):
    mode: Literal["train", "infer"] = Field(default="train", description="`infer` feeds drift and changes nothing.")
    snapshot: str | None = Field(default=None, description="With `mode=infer`: the tag that served this traffic.")
    baseline: bool = Field(default=False, description="With `mode=train`: also merge the shards into the baseline.")

    @model_validator(mode="after")
    def _fits_the_mode(self) -> Self:
        foreign = {"snapshot", "version", "source"} if self.mode == "train" else {"if_version", "baseline", "stream"}
        if given := {field for field in foreign & self.model_fields_set if getattr(self, field) is not False}:
            raise ValueError(f"{given.pop()} does not go with mode={self.mode}")
        return self


class MomentsQuery(ModeQuery, ReadQuery, WriteQuery, StreamQuery):
    pass


def _access(query: ModeQuery) -> Access:
    """`write`, or `read` with `mode=infer`."""
    return Access.READ if query.mode == "infer" else Access.WRITE


@router.post(
    "/layers/{name}/moments",
    response_model=VersionDocument,
    openapi_extra=json_request(Shards, SHARDS_EXAMPLE) | IDEMPOTENT,
)
@serves(_access, direct=True)
async def moments(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[MomentsQuery, Query()]
) -> Reply:
    """Merge shards into one batch, as SyncBatchNorm does, and observe that."""
    layer = call.uses(await engine.layer(name, query.pin, query.min_version))
    shards = {layer: (await call.compute(read_document, call, Shards)).parts()}
    weigh(call, shards)
    if query.mode == "infer":
        await call.compute(inference.watch, engine, shards, query.pin, query.source)
        return Reply.json({"version": layer.version})
    conditions = call.conditions(query.if_version, query.offsets)
    update = await call.compute(ShardsUpdate, engine, shards, conditions, [name] if query.baseline else [])
    outcomes = await engine.commit(update.write)
    call.made(outcomes[name])
    return Reply.json({"version": update.finish(outcomes)[name]})


@router.post(
    "/moments",
    response_model=ModelVersions,
    openapi_extra=json_request(ModelShards, {"layers": {"features": SHARDS_EXAMPLE}}) | IDEMPOTENT,
)
@serves(_access, direct=True, heeds_prefix=True)
async def model_moments(call: CurrentCall, engine: CurrentEngine, query: Annotated[ModeQuery, Query()]) -> Reply:
    """`moments` for several layers in one call: all, or none."""
    body = await call.compute(read_document, call, ModelShards)
    for name in body.layers:
        call.grant.require(name)
    if (body.unmeasured or body.blank) and query.mode == "train":
        raise InvalidInput("invalid_value", f"{'blank' if body.blank else 'unmeasured'} does not go with mode=train")
    pin, shards, own_pins = Pin(query.snapshot), {}, {}
    for name, entry in body.layers.items():
        layer = None
        of_infer = {"version": entry.version is not None, "altered": entry.altered}
        foreign = {"baseline": entry.baseline} if query.mode == "infer" else of_infer
        if wrong := next((field for field, is_given in foreign.items() if is_given), None):
            raise InvalidInput("invalid_value", f"layer {name!r}: {wrong} does not go with mode={query.mode}")
        if entry.version is not None and (layer := await unless_expired(engine, name, entry.version)):
            own_pins[name] = Pin(query.snapshot, entry.version)
        shards[layer or await engine.layer(name, pin)] = entry.parts()
    call.layers = tuple(shards)
    weigh(call, shards)
    if query.mode == "infer":
        altered = {name: entry.altered for name, entry in body.layers.items() if entry.altered}
        await call.compute(
            inference.watch,
            engine,
            shards,
            pin,
            query.source,
            own_pins,
            inference.Notes(body.unmeasured, body.blank, altered),
        )
        return Reply.json({"versions": {layer.name: layer.version for layer in shards}})
    into_baseline = {name for name, entry in body.layers.items() if query.baseline or entry.baseline}
    update = await call.compute(ShardsUpdate, engine, shards, call.conditions(None), into_baseline)
    outcomes = await engine.commit(update.write)
    if all(outcome.replayed for outcome in outcomes.values()):
        call.answer_headers.append(REPLAYED)
    return Reply.json({"versions": update.finish(outcomes)})


async def unless_expired(engine: AsyncEngine, name: str, version: int) -> Layer | None:
    try:
        return await engine.layer(name, engine.cache.lasting(name, Pin(version=version)))
    except NotFound as error:
        if error.code != "version_gone":
            raise
        return None


def weigh(call: Call, shards: Mapping[Layer, list[Shard]]) -> None:
    """Points are sorted, in arrays that can be far larger than the body."""
    for layer, parts in shards.items():
        if any(shard.points is not None for shard in parts):
            call.heavy = True
            call.reserve(min(layer.config.num_features, MOST_CHANNELS) * MOST_POINTS * 32 * min(len(parts), 8))
