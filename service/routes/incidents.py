"""Listing, reading and accepting incidents."""

from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Path, Query
from pydantic import BaseModel, Field

from bn_engine.config import StrictSchema
from bn_engine.monitor import blame
from bn_engine.monitor.alarm.documents import incident_document
from bn_engine.monitor.alarm.incident import ModelKind
from bn_engine.monitor.alarm.verdict import REASONS
from bn_engine.operations import incidents
from bn_engine.store.incidents import Filter, StoredIncident
from service.async_engine import AsyncEngine, CurrentEngine
from service.http.access import Access
from service.http.call import CurrentCall
from service.http.routing import serves
from service.reply import Reply
from service.routes.alarms import Feed
from service.routes.queries import Time

router = APIRouter(prefix="/v1/incidents", tags=["incidents"])

IncidentId = Annotated[str, Path(alias="id", examples=["5f0c2a9e41d7b683"])]

_INCIDENT_BYTES = 1 << 15  # with as many channels as one lists


class IncidentQuery(StrictSchema):
    prefix: str = ""
    open: bool = Field(default=False, description="Only those that are open.")
    since: Time | None = Field(default=None, description="Only those that had not ended before this time.")
    until: Time | None = Field(default=None, description="Only those that had started by this time.")
    limit: int = Field(default=100, ge=1, le=10_000)
    after: str = Field(default="", pattern=r"^(-?[0-9]{1,12}\.[0-9a-f]{16})?$", description="The last page's `next`.")

    def within(self, visible: str) -> Filter:
        start, _, last = self.after.partition(".")
        since, until = (None if time is None else time.timestamp() for time in (self.since, self.until))
        return Filter(self.prefix, visible, self.open, since, until, (int(start), last) if last else None)


class Acceptance(StrictSchema):
    note: str | None = Field(default=None, max_length=2000)


class IncidentChannel(BaseModel):
    layer: str
    index: int
    name: str | None
    reasons: list[str]
    measure: str = Field(description="The measure that says most about the fault.")
    seen: float | None = Field(description="That measure, in the middle one of the latest unusual steps.")
    usual: tuple[float | None, float | None] = Field(description="The range that it has kept to.")


class Advice(BaseModel):
    text: str
    command: str | None = Field(description="It works when pasted into a shell.")


class IncidentDocument(Feed):
    id: str
    name: str = Field(description="The layer's or the whole model's. For a key it is the table's.")
    state: Literal["open", "ended", "accepted"]
    start: datetime
    end: datetime | None
    reasons: list[str] = Field(description=f"Any of {', '.join(REASONS)}.")
    kind: ModelKind | None = Field(description="Only for a whole model.")
    channels: list[IncidentChannel] = Field(description="The worst first; 100 at most.")
    summary: str
    advice: list[Advice] = Field(description="Empty once it has ended.")
    accepted_by: str | None = Field(description="The label of the API key.")
    note: str | None


class IncidentPage(BaseModel):
    incidents: list[IncidentDocument]
    next: str | None = Field(description="Pass it as `after` for the next page; null on the last.")


@router.get("", response_model=IncidentPage)
@serves(Access.READ, heeds_prefix=True)
async def list_incidents(call: CurrentCall, engine: CurrentEngine, query: Annotated[IncidentQuery, Query()]) -> Reply:
    """The incidents, the newest first. Ended ones are kept for 90 days."""
    call.reserve(query.limit * _INCIDENT_BYTES)

    def answer() -> Reply:
        found = incidents.search(engine, query.within(call.grant.prefix), query.limit + 1)
        page = found[: query.limit]
        cursor = f"{page[-1].starts_at}.{page[-1].id}" if len(found) > query.limit else None
        return Reply.json({"incidents": [_document(engine, each) for each in page], "next": cursor})

    return await engine.look_up(answer)


@router.get("/{id}", response_model=IncidentDocument)
@serves(Access.READ, heeds_prefix=True)
async def get_incident(call: CurrentCall, engine: CurrentEngine, incident: IncidentId) -> Reply:
    """One incident."""
    return Reply.json(_document(engine, await engine.look_up(incidents.read, engine, incident, call.grant.prefix)))


@router.post("/{id}/accept", response_model=IncidentDocument)
@serves(Access.WRITE, heeds_prefix=True, audited=True)
async def accept_incident(
    call: CurrentCall,
    engine: CurrentEngine,
    incident: IncidentId,
    acceptance: Annotated[
        Acceptance, Body(default_factory=Acceptance, examples=[{"note": "Prices are in cents now."}])
    ],
) -> Reply:
    """Say that this is normal now: the incident ends, and what it showed becomes usual. If it has ended, note that."""
    found = await engine.look_up(incidents.read, engine, incident, call.grant.prefix)
    write = await engine.look_up(incidents.accept, engine, found, acceptance.note)
    return Reply.json(_document(engine, await engine.commit(write)))


def _document(engine: AsyncEngine, incident: StoredIncident) -> dict[str, Any]:
    return incident_document(incident, blame.advice(engine.cache, incident))
