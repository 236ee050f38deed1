"""Versions: listing them, naming them, and going back to them."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Body, Query
from pydantic import BaseModel, Field

from bn_engine import Layer, Pin, writes
from bn_engine.layers.config import StrictSchema
from bn_engine.operations import listing
from bn_engine.store.layers import Tag
from service.async_engine import CurrentEngine
from service.http.access import tagging
from service.http.call import Call, CurrentCall
from service.http.keys import Access
from service.http.routing import serves
from service.openapi import IDEMPOTENT
from service.reply import Reply
from service.routes.layers.state import apply_change
from service.schemas.layers import LINE_BYTES, LayerDocument, document_reply, moment, reserve_document
from service.schemas.queries import LayerName, LayerQuery, TagName, Version, WriteQuery

router = APIRouter(prefix="/v1/layers/{name}", tags=["versions"])


class Source(StrictSchema):
    """A version, by its number or by a tag that holds it."""

    snapshot: str | None = None
    version: Annotated[Version, Field(strict=True)] | None = None

    def pin(self) -> Pin:
        return Pin(self.snapshot, self.version)


class TagQuery(WriteQuery):
    replace: bool = Field(default=False, description="Move the tag if it holds another version. Needs `admin`.")


class VersionsQuery(LayerQuery):
    limit: int = Field(default=100, ge=1, le=1000)
    before: Version | None = Field(default=None, description="Only versions below this one, for the next page.")


class SnapshotSummary(BaseModel):
    tag: str
    version: int
    tagged_at: datetime


class Origin(BaseModel):
    kind: str | None = Field(
        description="The operation that made the version: create, train, observe, moments, step, import, reset, "
        "rollback, patch or baseline. Null for one from the first release."
    )
    by: str | None = Field(description="The label of the API key behind it.")


class SnapshotDocument(SnapshotSummary, Origin, LayerDocument):
    """The layer as the snapshot holds it."""


class SnapshotList(BaseModel):
    snapshots: list[SnapshotSummary]


class VersionSummary(Origin):
    version: int
    updated_at: datetime
    num_batches_tracked: int
    batch_shift: float | None = Field(description="The drift score of the batch that made it, if one did.")
    restored: int | None = Field(description="The version that it brought back, if it is a rollback.")


class VersionList(BaseModel):
    versions: list[VersionSummary] = Field(description="Newest first.")
    oldest_version: int = Field(description="The oldest that is still retained.")


@router.get("/versions", response_model=VersionList)
@serves(Access.READ)
async def list_versions(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[VersionsQuery, Query()]
) -> Reply:
    """The newest of the retained versions."""
    call.uses(await engine.layer(name, min_version=query.min_version))
    call.reserve(query.limit * LINE_BYTES // 2)
    versions = await engine.look_up(listing.versions, engine, name, query.limit, query.before)
    summaries = [{**summary._asdict(), "updated_at": moment(summary.updated_at)} for summary in versions]
    return Reply.json({"versions": summaries, "oldest_version": engine.cache.heads[name].oldest_version})


@router.get("/snapshots", response_model=SnapshotList)
@serves(Access.READ)
async def list_snapshots(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[LayerQuery, Query()]
) -> Reply:
    """The layer's snapshots, by tag."""
    call.uses(await engine.layer(name, min_version=query.min_version))
    tags = engine.cache.heads[name].tags
    call.reserve(len(tags) * LINE_BYTES)
    return Reply.json({"snapshots": [_summary(tag, tags[tag]) for tag in sorted(tags)]})


@router.put(
    "/snapshots/{tag}",
    status_code=201,
    response_model=SnapshotDocument,
    responses={200: {"model": SnapshotDocument, "description": "The tag held this version, or was moved to it."}},
)
@serves(tagging)
async def put_snapshot(
    call: CurrentCall,
    engine: CurrentEngine,
    name: LayerName,
    tag: TagName,
    query: Annotated[TagQuery, Query()],
    source: Annotated[Source, Body(default_factory=Source, examples=[{"version": 0}])],
) -> Reply:
    """Keep a version, by default the current one, under a tag until that is deleted. Makes no version."""
    write = writes.snapshot(name, tag, source.pin(), replace=query.replace, if_version=query.if_version)
    reserve_document(call, engine.cache.peek(name))
    layer, held, created = await engine.commit(write)
    call.version = layer.version
    return await _reply(call, layer, tag, held, 201 if created else 200)


@router.get("/snapshots/{tag}", response_model=SnapshotDocument)
@serves(Access.READ)
async def get_snapshot(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, tag: TagName, query: Annotated[LayerQuery, Query()]
) -> Reply:
    """The layer as the snapshot holds it."""
    while True:  # again only if the tag moves between the two reads
        layer = call.uses(await engine.layer(name, Pin(snapshot=tag), query.min_version))
        held = engine.cache.heads[name].tags.get(tag)
        if held and held.version == layer.version:
            reserve_document(call, layer)
            return await _reply(call, layer, tag, held)


@router.delete("/snapshots/{tag}", status_code=204)
@serves(Access.ADMIN)
async def delete_snapshot(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, tag: TagName, query: Annotated[WriteQuery, Query()]
) -> Reply:
    """Delete a snapshot."""
    call.version = await engine.commit(writes.delete_snapshot(name, tag, query.if_version))
    return Reply(status=204)


@router.post("/rollback", response_model=LayerDocument, openapi_extra=IDEMPOTENT)
@serves(Access.ADMIN)
async def rollback(
    call: CurrentCall,
    engine: CurrentEngine,
    name: LayerName,
    query: Annotated[WriteQuery, Query()],
    target: Annotated[Source, Body(examples=[{"snapshot": "prod"}])],
) -> Reply:
    """Make an earlier version's state and `eps` the next version."""
    return await apply_change(call, engine, name, writes.rolling_back(target.pin()), query)


def _summary(tag: str, held: Tag) -> dict[str, Any]:
    return {"tag": tag, "version": held.version, "tagged_at": moment(held.tagged_at)}


async def _reply(call: Call, layer: Layer, tag: str, held: Tag, status: int = 200) -> Reply:
    return await document_reply(call, layer, status, **_summary(tag, held), kind=layer.kind, by=layer.by)
