"""A job's deliveries, each of which is judged at once."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from bn_engine.layers.config import StrictSchema
from bn_engine.monitor.advice.remedies import advice
from bn_engine.monitor.alarm.documents import incident_document
from bn_engine.operations import deliveries
from service.async_engine import CurrentEngine
from service.http.call import CurrentCall
from service.http.keys import Access
from service.http.routing import serves
from service.reply import Reply
from service.routes.monitor.incidents import IncidentDocument
from service.schemas.layers import moment
from service.schemas.queries import LayerName, Time
from service.schemas.tables import MEASURED_TABLE, read_table

router = APIRouter(prefix="/v1/layers/{name}", tags=["incidents"])

_BYTES_A_KEY, _BYTES_A_CHANNEL = 12 << 10, 4 << 10  # of its feed, and of its profile in two deliveries


class DeliveryQuery(StrictSchema):
    at: Time | None = Field(default=None, description="When the delivery is for. The default is now.")


class VerdictDocument(BaseModel):
    unusual: bool | None = Field(description="Null while the feed is learning, and for too few rows.")
    start: datetime = Field(description="Of the delivery's step.")
    rows: int
    incidents: list[IncidentDocument] = Field(description="Those that this delivery has opened or kept open.")


@router.post("/deliveries", response_model=VerdictDocument, openapi_extra=MEASURED_TABLE)
@serves(Access.WRITE, direct=True)
async def check_delivery(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[DeliveryQuery, Query()]
) -> Reply:
    """Judge a table with one step as a delivery. The same rows again in the same step get the first verdict."""
    call.uses(await engine.layer(name))
    call.heavy = True
    table = await call.compute(read_table, call, engine.cache, name)
    keys = len(table.history.labels) if table.history else 0
    call.reserve(keys * (_BYTES_A_KEY + table.config.num_features * _BYTES_A_CHANNEL))
    write = await call.compute(deliveries.check, engine, name, table, query.at.timestamp() if query.at else None)
    checked = await engine.commit(write)
    incidents = [incident_document(each, advice(engine.cache, each)) for each in checked.incidents]
    return Reply.json(checked._asdict() | {"start": moment(checked.start), "incidents": incidents})
