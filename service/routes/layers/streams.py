"""Where a layer's streams stand."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from bn_engine.operations import listing, writes
from service.async_engine import CurrentEngine
from service.http.call import CurrentCall
from service.http.keys import Access
from service.http.routing import serves
from service.reply import Reply
from service.schemas.layers import LINE_BYTES
from service.schemas.queries import LayerName, LayerQuery, StreamName, WriteQuery

router = APIRouter(prefix="/v1/layers/{name}/streams", tags=["streams"])


class StreamList(BaseModel):
    streams: dict[str, int] = Field(description="For each stream, the position to resume from.")


@router.get("", response_model=StreamList)
@serves(Access.READ)
async def list_streams(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[LayerQuery, Query()]
) -> Reply:
    """As the store has them now, so any replica gives the same answer."""
    call.uses(await engine.layer(name, min_version=query.min_version))
    positions = await engine.look_up(listing.positions, engine, name)
    call.reserve(len(positions) * LINE_BYTES)
    return Reply.json({"streams": positions})


@router.delete("/{stream}", status_code=204)
@serves(Access.ADMIN)
async def delete_stream(
    engine: CurrentEngine, name: LayerName, stream: StreamName, query: Annotated[WriteQuery, Query()]
) -> Reply:
    """Forget a stream's position, so that it may start anywhere. Makes no version."""
    await engine.commit(writes.forget_stream(name, stream, query.if_version))
    return Reply(status=204)
