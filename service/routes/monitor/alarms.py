"""The alarm of a layer or of a whole model: its settings and its feeds."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Query
from pydantic import BaseModel, Field, StrictInt, StrictStr

from bn_core.arrays import MAX_FEATURES
from bn_core.names import NAME_PATTERN
from bn_core.profile.categories import MOST_CATEGORIES
from bn_core.steps import LONGEST_STEP, SHORTEST_STEP
from bn_engine.layers.alarm_settings import LONGEST_LEARNING, AlarmSettings
from bn_engine.layers.config import StrictSchema
from bn_engine.monitor.alarm.documents import feed_fields
from bn_engine.monitor.blindness import TASKS, Task
from bn_engine.operations import alarm_list, alarms
from bn_engine.operations.alarm_list import AlarmLine, State, Watched
from bn_engine.store.layers import Head
from service.async_engine import AsyncEngine, CurrentEngine
from service.http.call import CurrentCall
from service.http.keys import Access
from service.http.routing import serves
from service.reply import Reply
from service.schemas.layers import LINE_BYTES, moment
from service.schemas.queries import LayerName, LayerQuery, ModelName, Time
from service.schemas.table_parts import CategoryName

router = APIRouter(prefix="/v1", tags=["incidents"])

_FEEDS_A_PAGE = 1000

Seconds = Annotated[float, Field(strict=True, multiple_of=1, json_schema_extra={"type": "integer"})]


class PageQuery(StrictSchema):
    limit: int = Field(default=_FEEDS_A_PAGE, ge=1, le=10_000)
    after: str = Field(default="", description="The `next` of the page before.")


class LayerPageQuery(PageQuery, LayerQuery):
    pass


class AlarmListQuery(StrictSchema):
    of: str | None = Field(
        default=None, pattern=f"^{NAME_PATTERN}$", description="Only those that have this name, or this layer."
    )


class AlarmPatch(StrictSchema):
    """Absent fields stay as they are."""

    step: Seconds = Field(  # type: ignore[assignment]
        default=None, ge=SHORTEST_STEP, le=LONGEST_STEP, description="In seconds. A new one starts the learning again."
    )
    learning: Seconds = Field(  # type: ignore[assignment]
        default=None, ge=0, le=LONGEST_LEARNING, description="The seconds for which a new feed is observed."
    )
    # Null, because a generated Java client would otherwise send an empty list, and so unmute every channel.
    muted: tuple[StrictStr | StrictInt, ...] | None = Field(
        default=None, max_length=MAX_FEATURES, description="The names or indices of channels that open no incident."
    )
    categories: tuple[CategoryName, ...] | None = Field(
        default=None, max_length=MOST_CATEGORIES, description="The columns that are watched and not scaled."
    )
    paused_until: Time | None = Field(default=None, description="Nothing is judged or learnt before then.")

    def changes(self) -> dict[str, Any]:
        changes = {field: getattr(self, field) for field in self.model_fields_set}
        changes |= {field: int(changes[field]) for field in changes.keys() & {"step", "learning"}}
        for field in ("muted", "categories"):
            if (given := changes.pop(field, None)) is not None:
                changes[field] = tuple(dict.fromkeys(given))
        if self.paused_until:
            changes["paused_until"] = self.paused_until.timestamp()
        return changes


class Feed(BaseModel):
    """All three are null for the whole feed."""

    source: str | None
    snapshot: str | None
    key: str | None


class FeedState(Feed):
    state: Literal["learning", "watching"]


class AlarmSettingsDocument(BaseModel):
    step: int
    learning: int
    muted: list[str | int]
    categories: list[str]
    paused_until: datetime | None


class AlarmDocument(AlarmSettingsDocument):
    common_values: dict[str, list[str] | None] = Field(description="Of each category. Null for a private one.")
    feeds: list[FeedState] = Field(description="The whole feed first, then the tags, the sources and the keys.")
    full: list[str] = Field(description="`source` or `key`, if further ones get no feed of their own.")
    next: str | None = Field(description="Pass it as `after` for the next page of feeds; null on the last.")


class FeedCounts(BaseModel):
    learning: int
    watching: int


class AlarmSummary(AlarmSettingsDocument):
    name: str
    watches: Watched = Field(description="A layer, a keyed table or a whole model.")
    layers: list[str] = Field(description="A whole model's layers in their order, or those of a table's keys.")
    state: State = Field(description="`paused`, or else that of the whole feed.")
    feeds: FeedCounts = Field(description="Those whose first step has been judged.")
    open: int = Field(description="How many of its incidents are open.")


class AlarmList(BaseModel):
    alarms: list[AlarmSummary] = Field(description="By name.")
    blind: list[Task] = Field(description="The tasks at which this server's monitor fails, so that it misses faults.")


Patch = Annotated[AlarmPatch, Body(examples=[{"step": 3600}])]


@router.get("/alarms", response_model=AlarmList)
@serves(Access.READ, heeds_prefix=True)
async def list_alarms(call: CurrentCall, engine: CurrentEngine, query: Annotated[AlarmListQuery, Query()]) -> Reply:
    """Every alarm in one line: what it watches, whether it is learning or paused, and its open incidents."""
    call.reserve(engine.cache.layer_count * LINE_BYTES)

    def answer() -> Reply:
        lines = alarm_list.lines(engine, call.grant.prefix, query.of)
        blind = [task for task in TASKS if engine.blindness.why(task)]  # the cause may name another team's layer
        return Reply.json({"alarms": [_summary(line) for line in lines], "blind": blind})

    return await engine.report(engine.cache.layer_count, answer)


@router.get("/layers/{name}/alarm", response_model=AlarmDocument)
@serves(Access.READ)
async def get_alarm(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[LayerPageQuery, Query()]
) -> Reply:
    """How the layer's traffic is watched for incidents, and its feeds. A whole model's layer has none."""
    await engine.layer(name, min_version=query.min_version)
    call.reserve(query.limit * LINE_BYTES)
    return await _reply(engine, name, await engine.look_up(alarms.heads, engine, name, as_model=False), query)


@router.patch("/layers/{name}/alarm", response_model=AlarmDocument)
@serves(Access.ADMIN)
async def patch_alarm(engine: CurrentEngine, name: LayerName, patch: Patch) -> Reply:
    """Change the alarm's settings. They belong to no version, so they hold for every pin at once."""
    watched = await engine.commit(alarms.patch(engine, name, patch.changes(), as_model=False))
    return await _reply(engine, name, watched, PageQuery())


@router.get("/models/{model}/alarm", response_model=AlarmDocument)
@serves(Access.READ)
async def get_model_alarm(
    call: CurrentCall, engine: CurrentEngine, model: ModelName, query: Annotated[PageQuery, Query()]
) -> Reply:
    """How a whole model's traffic is watched for incidents, and its feeds."""
    call.reserve(query.limit * LINE_BYTES)
    return await _reply(engine, model, await engine.look_up(alarms.heads, engine, model, as_model=True), query)


@router.patch("/models/{model}/alarm", response_model=AlarmDocument)
@serves(Access.ADMIN)
async def patch_model_alarm(engine: CurrentEngine, model: ModelName, patch: Patch) -> Reply:
    """Change the settings of a whole model's alarm."""
    watched = await engine.commit(alarms.patch(engine, model, patch.changes(), as_model=True))
    return await _reply(engine, model, watched, PageQuery())


async def _reply(engine: AsyncEngine, name: str, watched: Sequence[Head], query: PageQuery) -> Reply:
    page = alarms.FeedPage([], None)
    if watched[0].watched_as == name:
        page = await engine.look_up(alarms.feeds, engine, watched, query.limit, query.after)
    feeds = [{**feed_fields(*feed), "state": state} for feed, state in page.feeds]
    known = {each.name: each.known for each in watched[0].alarm.categories if each.is_watched}
    more = {"common_values": known, "feeds": feeds, "full": page.full, "next": page.next}
    return Reply.json(_settings_fields(watched[0].alarm) | more)


def _summary(line: AlarmLine) -> dict[str, Any]:
    return {
        "name": line.name,
        "watches": line.watches,
        "layers": line.layers,
        "state": line.state,
        **_settings_fields(line.settings),
        "feeds": {state: line.feeds[state] for state in ("learning", "watching")},
        "open": line.open,
    }


def _settings_fields(settings: AlarmSettings) -> dict[str, Any]:
    return {
        "step": settings.step,
        "learning": settings.learning,
        "muted": settings.muted,
        "categories": list(settings.watchlist),
        "paused_until": None if settings.paused_until is None else moment(settings.paused_until),
    }
