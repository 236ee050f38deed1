"""Tables that were measured in the caller's process: to fit a layer to, or as its traffic."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from bn_core.names import check_tag
from bn_engine.layers.config import StrictSchema
from bn_engine.layers.layer import Pin
from bn_engine.monitor.alarm.documents import lessons_document
from bn_engine.operations import local_traffic
from bn_engine.operations.conditions import Conditions
from bn_engine.operations.fitting import TableFit
from bn_engine.operations.measured_table import MeasuredTable
from service.async_engine import CurrentEngine
from service.http.call import REPLAYED, Call, CurrentCall
from service.http.keys import Access
from service.http.routing import serves
from service.openapi import IDEMPOTENT
from service.reply import Reply
from service.routes.tensors.moments import unless_expired
from service.schemas.layers import LayerDocument, VersionDocument, document_bytes, document_reply
from service.schemas.queries import LayerName, SourceQuery, Version
from service.schemas.tables import MEASURED_TABLE, read_table

router = APIRouter(prefix="/v1/layers/{name}", tags=["moments"])

# What a fit needs for each key's layer: its versions, its baseline and their rows for the store. Both are measured.
_BYTES_A_KEY, _BYTES_A_CHANNEL = 12 << 10, 700


class FitQuery(StrictSchema):
    replace: bool = Field(default=False, description="Forget the statistics and baselines of all earlier data.")
    snapshot: str | None = Field(default=None, description="Tag the result. Moving a tag needs `admin`.")


class TrafficQuery(SourceQuery):
    snapshot: str | None = Field(default=None, description="The tag by which the version was fetched.")
    version: Version | None = Field(default=None, description="The version that served.")


class SetAsideChannel(BaseModel):
    index: int
    name: str | None
    reasons: list[str]


class SetAside(BaseModel):
    start: datetime
    key: str | None
    channels: list[SetAsideChannel]


class HistoryLessons(BaseModel):
    steps: int = Field(description="Those that had rows.")
    feeds: int = Field(description="Those that have learnt: the whole feed, and each key with enough steps.")
    set_aside: list[SetAside] = Field(description="The history's own faults; 1,000 at most.")
    too_short: list[str] = Field(description="The keys that are left to learn live; 1,000 at most.")


class FittedDocument(LayerDocument):
    created: bool
    keys: int = Field(description="Those that had values.")
    keys_left_alone: int = Field(description="For a table without keys: the layers under this one that may be keys.")
    baseline_rows: int = Field(description="All the rows in the layer's baseline, earlier ones included.")
    usual: HistoryLessons | None = Field(description="What the alarm has learnt; null without a step.")


@router.post("/fit", response_model=FittedDocument, openapi_extra=MEASURED_TABLE | IDEMPOTENT)
@serves(Access.WRITE, direct=True, audited=True)
async def fit(call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[FitQuery, Query()]) -> Reply:
    """Fit a layer, its baseline, its keys and its alarm to a table, in one commit. It creates the layers it needs."""
    call.heavy = True
    table = await call.compute(read_table, call, engine.cache, name)
    once, as_admin = _known_by_its_moments(call, table), call.grant.scope is Access.ADMIN
    keys = len(table.by_key.labels) if table.by_key else 0
    call.reserve(document_bytes(table.config) + keys * (_BYTES_A_KEY + table.config.num_features * _BYTES_A_CHANNEL))
    fitting = await call.compute(
        TableFit, engine, name, table, once, replace=query.replace, tag=query.snapshot, as_admin=as_admin
    )
    outcome = await engine.commit(fitting.write)
    if outcome.replayed:
        call.answer_headers.append(REPLAYED)
    layer = call.uses(fitting.finish(outcome))
    usual = fitting.lessons and lessons_document(fitting.lessons, layer.config)
    more: dict[str, Any] = {"created": outcome.created, "keys": fitting.keys, "usual": usual}
    more["keys_left_alone"] = fitting.keys_left_alone
    more["baseline_rows"] = layer.baseline.profile.rows if layer.baseline else 0
    return await document_reply(call, layer, **more)


@router.post("/traffic", response_model=VersionDocument, openapi_extra=MEASURED_TABLE)
@serves(Access.READ, direct=True)
async def traffic(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[TrafficQuery, Query()]
) -> Reply:
    """Count a table that was scaled elsewhere as traffic, even if its version has expired or its tag is gone."""
    await engine.layer(name)
    if query.snapshot is not None:
        check_tag(query.snapshot)
    tag = query.snapshot if query.snapshot in engine.cache.heads_of([name])[0].tags else None
    served = None if query.version is None else await unless_expired(engine, name, query.version)
    pin = Pin(tag, served.version if served else None)
    layer = call.uses(served or await engine.layer(name, pin))
    call.heavy = True
    table = await call.compute(read_table, call, engine.cache, name)
    await call.compute(local_traffic.record, engine, layer, pin, query.source, table)
    return Reply.json({"version": layer.version})


def _known_by_its_moments(call: Call, table: MeasuredTable) -> Conditions:
    """Return a fit's idempotency key. Two measurements of one table draw different samples, but they are one fit."""
    by_bytes = call.model_conditions()
    if by_bytes.key is None:
        return by_bytes
    query = b"&".join(sorted(call.line.query.split(b"&")))
    return Conditions(
        key=by_bytes.key, fingerprint=table.digest(query), former_fingerprint=lambda: by_bytes.fingerprint
    )
