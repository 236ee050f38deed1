"""Models: all the layers under one name, read at one moment and written in one transaction."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Body, Query
from pydantic import BaseModel, Field, ValidationError, ValidatorFunctionWrapHandler, model_validator

from bn_core.errors import excerpt
from bn_engine.catalog.writer import Write
from bn_engine.errors import explain
from bn_engine.layers.config import LayerConfig, StrictSchema
from bn_engine.layers.layer import Layer
from bn_engine.operations import model_writes, models, publishing
from bn_engine.operations.model_writes import ModelOutcome
from service.async_engine import AsyncEngine, CurrentEngine
from service.http.access import tagging
from service.http.call import REPLAYED, Call, CurrentCall
from service.http.keys import Access
from service.http.preconditions import names_etag
from service.http.routing import serves
from service.openapi import IDEMPOTENT, json_request
from service.reply import Reply
from service.routes.layers.settings import ListQuery
from service.routes.layers.state import StateChanges
from service.schemas.layers import LINE_BYTES, LayerDocument, document_bytes, layer_document, moment, read_document
from service.schemas.queries import ModelName, TagName
from service.schemas.shards import Shards

router = APIRouter(prefix="/v1/models", tags=["models"])

_LONGEST_FINGERPRINT = 1 << 16  # room for the 300 tensors of a transformer that ends in one BatchNorm
_EXAMPLE = {"layers": [{"name": "bn1", "config": {"num_features": 2}, "state": {"running_mean": [0.5, 2.0]}}]}


class ModelLayer(StrictSchema):
    name: str = Field(description="Relative to the model. Empty for the layer that has the model's own name.")
    config: LayerConfig
    state: StateChanges = StateChanges()
    baseline: Shards | None = None
    fingerprint: str | None = Field(
        default=None,
        min_length=1,
        max_length=_LONGEST_FINGERPRINT,
        pattern=r"^[ -~]+$",
        description="Any printable ASCII that identifies the weights before this layer. Later versions inherit it.",
    )

    @model_validator(mode="wrap")
    @classmethod
    def _naming_the_layer(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(given)
        except ValidationError as error:
            if not isinstance(given, dict):
                raise
            raise ValueError(f"layer {excerpt(given.get('name'), 220)}: {explain(error)}") from None

    def part(self) -> publishing.PublishedLayer:
        state = {field: value for field, value in self.state if field in self.state.model_fields_set}
        baseline = self.baseline.parts() if self.baseline else None
        return publishing.PublishedLayer(self.name, self.config, state, baseline, self.fingerprint)


class WholeModel(StrictSchema):
    layers: list[ModelLayer] = Field(min_length=1, max_length=10_000, fail_fast=True, description="In forward order.")
    snapshot: str | None = Field(default=None, description="Tag the result.")
    ordered: bool = Field(default=True, strict=True, description="False writes the layers, but gives them no order.")


class ModelSource(StrictSchema):
    snapshot: str | None = Field(default=None, description="By default, the current versions.")


class ModelTarget(StrictSchema):
    snapshot: str


class ReadQuery(StrictSchema):
    snapshot: str | None = Field(default=None, description="Use the versions that this tag holds.")
    partial: bool = Field(default=False, description="Leave out any layer that lacks the tag, not only later ones.")


class ReplaceQuery(StrictSchema):
    replace: bool = Field(default=False, description="Move the tag if it holds other versions. That needs `admin`.")


class ForceQuery(StrictSchema):
    force: bool = Field(default=False, description="Delete the model's snapshots with it.")


class ModelSummary(BaseModel):
    name: str
    layers: int
    whole: bool = Field(description="Whether it was put whole, and so has an order and a verdict of its own.")


class ModelPage(BaseModel):
    models: list[ModelSummary]
    next: str | None = Field(description="Pass it as `after` for the next page; null on the last.")


class ModelDocument(BaseModel):
    name: str
    layers: list[LayerDocument]


class ModelSnapshot(BaseModel):
    tag: str
    layers: int = Field(description="How many layers it holds.")
    tagged_at: datetime


class ModelSnapshotList(BaseModel):
    snapshots: list[ModelSnapshot]


@router.get("", response_model=ModelPage)
@serves(Access.READ, heeds_prefix=True)
async def list_models(call: CurrentCall, engine: CurrentEngine, query: Annotated[ListQuery, Query()]) -> Reply:
    """Those that were put whole, and the first segment of any other dotted name."""
    everything = await engine.report(engine.cache.layer_count, models.summaries, engine, call.grant.prefix)
    found = [each for each in everything if each.name > query.after and each.name.startswith(query.prefix)]
    call.reserve(min(len(found), query.limit) * LINE_BYTES)
    page = [each._asdict() for each in found[: query.limit]]
    return Reply.json({"models": page, "next": page[-1]["name"] if len(found) > query.limit else None})


@router.put(
    "/{model}",
    status_code=201,
    response_model=ModelDocument,
    responses={200: {"model": ModelDocument, "description": "It existed, and was overwritten."}},
    openapi_extra=json_request(WholeModel, _EXAMPLE) | IDEMPOTENT,
)
@serves(Access.WRITE, direct=True, audited=True)
async def put_model(
    call: CurrentCall, engine: CurrentEngine, model: ModelName, query: Annotated[ReplaceQuery, Query()]
) -> Reply:
    """Create or overwrite these layers. Changing a layer's settings, or moving a tag, needs `admin`."""

    def prepare() -> Write[ModelOutcome]:
        body = read_document(call, WholeModel)
        call.reserve(sum(2 * document_bytes(layer.config) for layer in body.layers))  # the versions, and the answer
        return publishing.put(
            model,
            [layer.part() for layer in body.layers],
            call.model_conditions(),
            tag=body.snapshot,
            replace=query.replace,
            ordered=body.ordered,
            as_admin=call.grant.scope is Access.ADMIN,
        )

    call.heavy = True
    outcome = await _commit(call, engine, await call.compute(prepare))
    return await call.compute(_model_reply, model, outcome.layers, 201 if outcome.created else 200)


@router.get("/{model}", response_model=ModelDocument, responses={304: {"description": "It has that ETag."}})
@serves(Access.READ)
async def get_model(
    call: CurrentCall, engine: CurrentEngine, model: ModelName, query: Annotated[ReadQuery, Query()]
) -> Reply:
    """The layers in their order, as they were at one moment. Takes `If-None-Match`."""
    layers = await engine.look_up(models.read, engine, model, query.snapshot, query.partial)
    if names_etag(call.headers.get(b"if-none-match", b""), etag := models.etag(layers)):
        return Reply(status=304).with_etag(etag)
    call.reserve(sum(document_bytes(layer.config) for layer in layers))
    call.heavy = True
    return await call.compute(_model_reply, model, layers)


@router.delete("/{model}", status_code=204, openapi_extra=IDEMPOTENT)
@serves(Access.ADMIN)
async def delete_model(
    call: CurrentCall, engine: CurrentEngine, model: ModelName, query: Annotated[ForceQuery, Query()]
) -> Reply:
    """Delete all its layers, with their versions and history."""
    await _commit(call, engine, model_writes.delete(model, query.force, call.model_conditions()))
    return Reply(status=204)


@router.get("/{model}/snapshots", response_model=ModelSnapshotList)
@serves(Access.READ)
async def list_model_snapshots(engine: CurrentEngine, model: ModelName) -> Reply:
    """The tags that any of its layers has."""
    tags = models.tags(await engine.look_up(models.heads, engine, model))
    return Reply.json({"snapshots": [*map(_snapshot_document, tags)]})


@router.put(
    "/{model}/snapshots/{tag}",
    status_code=201,
    response_model=ModelSnapshot,
    responses={200: {"model": ModelSnapshot, "description": "The tag held these versions, or was moved to them."}},
    openapi_extra=IDEMPOTENT,
)
@serves(tagging)
async def put_model_snapshot(
    call: CurrentCall,
    engine: CurrentEngine,
    model: ModelName,
    tag: TagName,
    query: Annotated[ReplaceQuery, Query()],
    source: Annotated[ModelSource, Body(default_factory=ModelSource, examples=[{"snapshot": "prod"}])],
) -> Reply:
    """Keep every layer's current version, or that of another tag, under this tag."""
    write = model_writes.snapshot(model, tag, source.snapshot, query.replace, call.model_conditions())
    outcome = await _commit(call, engine, write)
    [held] = [each for each in models.tags(models.holding(model, outcome.heads, tag, True)) if each.tag == tag]
    return Reply.json(_snapshot_document(held), 201 if outcome.created else 200)


@router.delete("/{model}/snapshots/{tag}", status_code=204, openapi_extra=IDEMPOTENT)
@serves(Access.ADMIN)
async def delete_model_snapshot(call: CurrentCall, engine: CurrentEngine, model: ModelName, tag: TagName) -> Reply:
    """Delete the snapshot from every layer."""
    await _commit(call, engine, model_writes.delete_snapshot(model, tag, call.model_conditions()))
    return Reply(status=204)


@router.post("/{model}/rollback", response_model=ModelDocument, openapi_extra=IDEMPOTENT)
@serves(Access.ADMIN)
async def rollback_model(
    call: CurrentCall,
    engine: CurrentEngine,
    model: ModelName,
    target: Annotated[ModelTarget, Body(examples=[{"snapshot": "prod"}])],
) -> Reply:
    """Make the snapshot every layer's next version. Tags stay where they are."""
    call.reserve(sum(document_bytes(head.layer.config) for head in engine.cache.members(model) if head.layer))
    outcome = await _commit(call, engine, model_writes.rollback(model, target.snapshot, call.model_conditions()))
    call.heavy = True
    return await call.compute(_model_reply, model, outcome.layers)


async def _commit(call: Call, engine: AsyncEngine, write: Write[ModelOutcome]) -> ModelOutcome:
    outcome = await engine.commit(write)
    if outcome.replayed:
        call.answer_headers.append(REPLAYED)
    return outcome


def _model_reply(model: str, layers: Sequence[Layer], status: int = 200) -> Reply:
    reply = Reply.json({"name": model, "layers": [*map(layer_document, layers)]}, status)
    return reply.with_etag(models.etag(layers))


def _snapshot_document(held: models.ModelTag) -> dict[str, Any]:
    return {**held._asdict(), "tagged_at": moment(held.tagged_at)}
