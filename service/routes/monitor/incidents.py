"""Listing, reading and accepting incidents."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Body, Path, Query
from pydantic import BaseModel, Field, model_validator

from bn_core.names import NAME_PATTERN
from bn_engine.layers.config import StrictSchema
from bn_engine.monitor.advice.remedies import advice
from bn_engine.monitor.alarm.documents import incident_document
from bn_engine.monitor.alarm.incident import EndedBy
from bn_engine.monitor.checks import listed_reasons
from bn_engine.operations import incidents
from bn_engine.store.incidents import Filter, StoredIncident
from service.async_engine import AsyncEngine, CurrentEngine
from service.http.call import CurrentCall
from service.http.keys import Access
from service.http.routing import serves
from service.reply import Reply
from service.routes.monitor.alarms import Feed
from service.schemas.drift import Distribution
from service.schemas.queries import Time

router = APIRouter(prefix="/v1/incidents", tags=["incidents"])

IncidentId = Annotated[str, Path(alias="id", examples=["5f0c2a9e41d7b683"])]

_INCIDENT_BYTES = 1 << 15  # with as many channels as one lists
_EVIDENCE_BYTES = 1 << 18  # with as many channels and steps as it keeps


class IncidentQuery(StrictSchema):
    prefix: str = ""
    name: str | None = Field(default=None, pattern=f"^{NAME_PATTERN}$", description="Only those of exactly this name.")
    key: str | None = Field(default=None, description="With `name`: only those of this key.")
    q: str = Field(default="", max_length=200, description="Only those whose name, key or source holds this text.")
    open: bool = Field(default=False, description="Only those that are open.")
    since: Time | None = Field(default=None, description="Only those that had not ended before this time.")
    until: Time | None = Field(default=None, description="Only those that had started by this time.")
    limit: int = Field(default=100, ge=1, le=10_000)
    after: str = Field(default="", pattern=r"^(-?[0-9]{1,12}\.[0-9a-f]{16})?$", description="The last page's `next`.")

    @model_validator(mode="after")
    def _a_key_needs_its_table(self) -> Self:
        if self.key is not None and self.name is None:
            raise ValueError("key needs the name of its table")
        return self

    def within(self, engine: AsyncEngine, visible: str) -> Filter:
        start, _, last = self.after.partition(".")
        since, until = (None if time is None else time.timestamp() for time in (self.since, self.until))
        after = (int(start), last) if last else None
        label = None if self.key is None else engine.cache.key_layer(self.name or "", self.key).rpartition(".")[2]
        return Filter(self.prefix, visible, self.open, since, until, after, self.name, label, self.q)


class Acceptance(StrictSchema):
    note: str | None = Field(default=None, max_length=2000)


class IncidentChannel(BaseModel):
    layer: str
    index: int = Field(description="Categories are numbered after the layer's channels.")
    name: str | None
    reasons: list[str]
    measure: str = Field(description="The measure that says most about the fault.")
    seen: float | None = Field(description="That measure, in its worst step.")
    usual: tuple[float | None, float | None] = Field(description="The range that it has kept to.")
    since: datetime = Field(description="When this channel's own trouble began.")
    until: datetime | None = Field(description="When that ended.")


class Advice(BaseModel):
    text: str
    command: str | None = Field(description="It works when pasted into a shell.")


class IncidentDocument(Feed):
    id: str
    name: str = Field(description="The layer's or the whole model's. For a key it is the table's.")
    delivery: bool = Field(description="Whether it is about a job's deliveries, and not about live traffic.")
    state: Literal["open", "ended", "accepted"]
    start: datetime
    opened_at: datetime = Field(description="When it was noticed: the end of that step.")
    end: datetime | None
    ended_by: EndedBy | None
    size: float | None = Field(description="How far beyond the usual its worst step lay, from 1 on.")
    last_rows_at: datetime | None = Field(description="For `silent`: when rows last came.")
    reasons: list[str] = Field(description=f"Any of {', '.join(listed_reasons())}.")
    kind: Literal["input", "content", "statistics"] | None = Field(description="Only for a whole model.")
    channels: list[IncidentChannel] = Field(description="The worst first; 100 at most.")
    summary: str
    advice: list[Advice] = Field(description="Empty once it has ended.")
    accepted_by: str | None = Field(description="The label of the API key.")
    note: str | None


class IncidentPage(BaseModel):
    incidents: list[IncidentDocument]
    next: str | None = Field(description="Pass it as `after` for the next page; null on the last.")


class MeasuredStep(BaseModel):
    start: datetime
    end: datetime
    value: float | None = Field(description="Null if it could not be measured.")
    usual: tuple[float | None, float | None] = Field(description="The least and the greatest, where there is one.")
    unusual: bool = Field(description="Whether the channel was, in any measure; for rows, whether they were too few.")


class ChannelEvidence(Feed):
    """Its feed is the incident's own or, for a fault that shows only in the parts, one of those."""

    layer: str
    index: int
    name: str | None
    measure: str = Field(description="The one that the incident's channel names.")
    of: str | None = Field(default=None, description="The value whose share it is, or the partner in a correlation.")
    steps: list[MeasuredStep] = Field(description="Oldest first. A long incident lacks those in its middle.")
    before: Distribution | None = Field(description="The values of the usual steps before it, if there were any.")
    during: Distribution | None = Field(description="The values of the steps in which the channel was unusual.")


class EvidenceDocument(BaseModel):
    left_out: tuple[datetime, datetime] | None = Field(default=None, description="The middle that a long one lacks.")
    rows: list[MeasuredStep] = Field(description="The feed's rows in each step. A long incident lacks its middle.")
    channels: list[ChannelEvidence] = Field(description="The worst few, in the incident's order.")


@router.get("", response_model=IncidentPage)
@serves(Access.READ, heeds_prefix=True)
async def list_incidents(call: CurrentCall, engine: CurrentEngine, query: Annotated[IncidentQuery, Query()]) -> Reply:
    """The incidents, the newest first. Ended ones are kept for 90 days."""
    call.reserve(query.limit * _INCIDENT_BYTES)

    def answer() -> Reply:
        found = incidents.search(engine, query.within(engine, call.grant.prefix), query.limit + 1)
        page = found[: query.limit]
        cursor = f"{page[-1].starts_at}.{page[-1].id}" if len(found) > query.limit else None
        return Reply.json({"incidents": [_document(engine, each) for each in page], "next": cursor})

    return await engine.look_up(answer)


@router.get("/{id}", response_model=IncidentDocument)
@serves(Access.READ, heeds_prefix=True)
async def get_incident(call: CurrentCall, engine: CurrentEngine, incident: IncidentId) -> Reply:
    """One incident."""
    return Reply.json(_document(engine, await engine.look_up(incidents.read, engine, incident, call.grant.prefix)))


@router.get("/{id}/evidence", response_model=EvidenceDocument)
@serves(Access.READ, heeds_prefix=True)
async def get_evidence(call: CurrentCall, engine: CurrentEngine, incident: IncidentId) -> Reply:
    """An incident's worst channels and its rows, step by step from before it began. It lasts as the incident does."""
    call.reserve(_EVIDENCE_BYTES)
    document = await engine.look_up(incidents.evidence, engine, incident, call.grant.prefix)
    return Reply([document.encode()], b"application/json")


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
    return incident_document(incident, advice(engine.cache, incident))
