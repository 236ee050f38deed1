"""Tables whose rows each take their own key's statistics."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from bn_core.coefficients import DEFAULT_MIN_COUNT
from bn_core.profile.accumulator import Keys
from bn_engine.layers.layer import Layer, Pin
from bn_engine.monitor.record.series import Series
from bn_engine.operations import keyed
from bn_engine.operations.changes import require_same_channels
from bn_engine.operations.keyed import KeyedUpdate
from service.async_engine import AsyncEngine, CurrentEngine
from service.codecs.options import FormatQuery
from service.errors import RequestError
from service.http.call import Call, CurrentCall
from service.http.keys import Access
from service.http.routing import serves
from service.openapi import IDEMPOTENT
from service.reply import Reply
from service.routes.tensors.body import TensorBody
from service.schemas.queries import ClipQuery, LayerQuery, ModelName, RecordQuery, StreamQuery, WriteQuery
from service.schemas.tensors import KEYED_INFER, KEYED_OBSERVE

router = APIRouter(prefix="/v1/models/{model}", tags=["models"])

_MOST_KEYED_CHANNELS = 1 << 19  # 24 MiB of statistics; other layers' writes wait while those are stored


class KeyQuery(FormatQuery):
    key: str = Field(min_length=1, max_length=256, examples=["sensor"], description="The column that holds the keys.")


class ObserveQuery(KeyQuery, WriteQuery, StreamQuery):
    pass


class InferQuery(KeyQuery, LayerQuery, ClipQuery, RecordQuery):
    snapshot: str | None = Field(default=None, description="Use the versions that this tag holds.")
    min_count: int = Field(
        default=DEFAULT_MIN_COUNT, ge=0, lt=2**53, description="With fewer values, the model's own layer serves."
    )


class KeyedVersion(BaseModel):
    version: int = Field(description="Of the model's own layer.")
    keys: int


@router.post("/observe", response_model=KeyedVersion, openapi_extra=KEYED_OBSERVE | IDEMPOTENT)
@serves(Access.WRITE, direct=True)
async def observe_by_key(
    call: CurrentCall, engine: CurrentEngine, model: ModelName, query: Annotated[ObserveQuery, Query()]
) -> Reply:
    """Each key's layer learns from its rows, and is made if need be. The model's own layer learns from them all."""
    layer = call.uses(await engine.layer(model, min_version=query.min_version))

    def prepare() -> tuple[KeyedUpdate, int]:
        conditions = call.conditions(query.if_version, query.offsets)
        body, grouping = _read(call, engine, layer, query, answers=False)
        if len(grouping.labels) * layer.config.num_features > _MOST_KEYED_CHANNELS:
            most = _MOST_KEYED_CHANNELS // layer.config.num_features
            raise RequestError(
                "body_too_large",
                f"one call updates up to {most} keys of this width, and the table has {len(grouping.labels)}; split it",
            )
        return KeyedUpdate(engine, layer, body.batches[0], grouping, conditions), len(grouping.labels)

    call.heavy = True
    update, keys = await call.compute(prepare)
    update.finish(outcome := call.made(await engine.commit(update.write)))
    return Reply.json({"version": outcome.version, "keys": keys})


@router.post("/infer", openapi_extra=KEYED_INFER)
@serves(Access.READ, direct=True)
async def infer_by_key(
    call: CurrentCall, engine: CurrentEngine, model: ModelName, query: Annotated[InferQuery, Query()]
) -> Reply:
    """Normalize each row with its key's statistics. The answer keeps the rows' order and the key column."""
    pin = Pin(query.snapshot)
    layer = call.uses(await engine.layer(model, pin, query.min_version))
    call.heavy |= len(call.body) > 1 << 14
    body, grouping = await call.compute(_read, call, engine, layer, query, answers=True)
    heads = [] if query.snapshot is None else engine.cache.heads_of(grouping.labels)
    if all(engine.cache.peek(head.name, pin) for head in heads if query.snapshot in head.tags):
        call.heavy |= query.snapshot is not None  # should the tag move just now, it reads the store after all
        own, layers = await call.compute(keyed.layers_of, engine, model, grouping.labels, query.snapshot)
    else:
        own, layers = await engine.look_up(keyed.layers_of, engine, model, grouping.labels, query.snapshot)
    require_same_channels(own, layer.config)

    def answer() -> Reply:
        [batch], series = body.batches, Series(pin, query.source)
        output = keyed.infer(
            engine, own, layers, batch, grouping, query.min_count, series, query.bound, query.record, body.categories
        )
        call.note_unfitted(call.uses(own).unfitted)
        return body.reply({"data": output}, own.version)

    return await call.compute(answer)


def _read(call: Call, engine: AsyncEngine, layer: Layer, query: KeyQuery, answers: bool) -> tuple[TensorBody, Keys]:
    categories = engine.cache.categories_of(layer.name) if answers else ()
    body = TensorBody(call, layer.config, query, answers=answers, key=query.key, categories=categories)
    assert body.keys
    call.reserve(32 * body.batches[0].values.size + len(body.keys.distinct) * (2048 + 4 * layer.state.table.nbytes))
    return body, Keys.of((engine.cache.key_layer(layer.name, key) for key in body.keys.distinct), body.keys.codes)
