"""Creating, listing, reading, configuring and deleting layers."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Body, Query
from pydantic import BaseModel, Field

from bn_engine import ConfigPatch, LayerConfig, writes
from bn_engine.layers.config import StrictSchema
from bn_engine.operations import listing
from service.async_engine import CurrentEngine
from service.http.call import CurrentCall
from service.http.keys import Access
from service.http.preconditions import layer_etag, names_etag
from service.http.routing import serves
from service.reply import Reply
from service.schemas.layers import (
    LINE_BYTES,
    LayerDocument,
    document_bytes,
    document_reply,
    moment,
    reserve_document,
)
from service.schemas.queries import LayerName, ReadQuery, WriteQuery

router = APIRouter(prefix="/v1/layers", tags=["layers"])


class ListQuery(StrictSchema):
    limit: int = Field(default=100, ge=1, le=10_000)
    after: str = Field(default="", description="The `next` of the page before.")
    prefix: str = ""


class DeleteQuery(WriteQuery):
    force: bool = Field(default=False, description="Delete the layer's snapshots with it.")


class LayerSummary(BaseModel):
    name: str
    version: int
    num_features: int
    averaging: str
    frozen: bool
    num_batches_tracked: int
    snapshots: int
    updated_at: datetime


class LayerPage(BaseModel):
    layers: list[LayerSummary]
    next: str | None = Field(description="Pass it as `after` for the next page; null on the last.")


@router.get("", response_model=LayerPage)
@serves(Access.READ, heeds_prefix=True)
async def list_layers(call: CurrentCall, engine: CurrentEngine, query: Annotated[ListQuery, Query()]) -> Reply:
    """The layers, by name."""
    found = listing.layers(engine, query.limit + 1, query.after, query.prefix, call.grant.prefix)
    call.reserve(len(found) * LINE_BYTES)
    summaries = [
        {
            "name": layer.name,
            "version": layer.version,
            "num_features": layer.config.num_features,
            "averaging": layer.config.averaging,
            "frozen": layer.config.frozen,
            "num_batches_tracked": layer.state.num_batches_tracked,
            "snapshots": len(engine.cache.heads[layer.name].tags),
            "updated_at": moment(layer.updated_at),
        }
        for layer in found[: query.limit]
    ]
    return Reply.json({"layers": summaries, "next": found[-2].name if len(found) > query.limit else None})


@router.put(
    "/{name}",
    status_code=201,
    response_model=LayerDocument,
    responses={200: {"model": LayerDocument, "description": "It exists with this config; nothing changed."}},
)
@serves(Access.WRITE)
async def create_layer(
    call: CurrentCall,
    engine: CurrentEngine,
    name: LayerName,
    query: Annotated[WriteQuery, Query()],
    config: Annotated[LayerConfig, Body(examples=[{"num_features": 3}])],
) -> Reply:
    """Create a layer. Repeating the call is harmless; another config under the same name is a conflict."""
    call.reserve(document_bytes(config))
    layer, created = await engine.commit(writes.create(name, config, query.if_version))
    call.version = layer.version
    return await document_reply(call, layer, 201 if created else 200)


@router.get("/{name}", response_model=LayerDocument, responses={304: {"description": "It has that ETag."}})
@serves(Access.READ)
async def get_layer(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[ReadQuery, Query()]
) -> Reply:
    """The layer's config and state. Its ETag is its version in quotes. Takes `If-None-Match`."""
    layer = call.uses(await engine.layer(name, query.pin, query.min_version))
    if names_etag(call.headers.get(b"if-none-match", b""), layer_etag(layer)):
        return Reply(status=304).with_etag(layer_etag(layer))
    reserve_document(call, layer)
    return (await document_reply(call, layer)).with_etag(layer_etag(layer))


@router.patch("/{name}", response_model=LayerDocument)
@serves(Access.ADMIN)
async def patch_layer(
    call: CurrentCall,
    engine: CurrentEngine,
    name: LayerName,
    query: Annotated[WriteQuery, Query()],
    changes: Annotated[ConfigPatch, Body(examples=[{"momentum": 0.01}])],
) -> Reply:
    """Change settings. A patch that changes nothing makes no version."""
    reserve_document(call, engine.cache.peek(name))
    layer = await engine.commit(writes.patch(name, changes, query.if_version))
    call.version = layer.version
    return await document_reply(call, layer)


@router.delete("/{name}", status_code=204)
@serves(Access.ADMIN)
async def delete_layer(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[DeleteQuery, Query()]
) -> Reply:
    """Delete the layer with its versions and history."""
    last = await engine.commit(writes.delete(name, force=query.force, if_version=query.if_version))
    call.version = last.version
    return Reply(status=204)
