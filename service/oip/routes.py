"""`/v2`: a layer is a model, and a model's version is a snapshot's tag or a version's number."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request

from bn_core.errors import InvalidInput, NotFound
from bn_engine.layers.layer import CURRENT, Layer, Pin
from bn_engine.operations import inference, listing
from service.async_engine import AsyncEngine, CurrentEngine
from service.codecs.base import extent
from service.codecs.json_arrays import ANSWER_BYTES_PER_VALUE
from service.http.call import Call, CurrentCall
from service.http.keys import Access
from service.http.routing import no_route, serves
from service.oip import schemas, wire
from service.openapi import json_request
from service.reply import Reply
from service.routes.health import require_ready
from service.routes.tensors.body import as_batch
from service.routes.tensors.stencil import InferOptions, Stencil, suits_stencil
from service.schemas.layers import LINE_BYTES
from service.schemas.queries import ClipQuery, LayerName, LayerQuery, RecordQuery

router = APIRouter(prefix="/v2", tags=["open inference protocol"])

ModelVersion = Annotated[str, Path(description="A snapshot's tag, or a version's number.", examples=["prod"])]

_INFERENCE: dict[str, Any] = {
    "response_model": schemas.InferenceResponse,
    "responses": {200: {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}},
    "openapi_extra": json_request(
        schemas.InferenceRequest,
        {"inputs": [{"name": "input", "datatype": "FP32", "shape": [1, 3], "data": [2.0, 20.0, 200.0]}]},
    ),
}


class InferQuery(LayerQuery, ClipQuery, RecordQuery):
    pass


@router.get("/", include_in_schema=False)
@router.get("", response_model=schemas.ServerMetadata)
@serves(Access.READ, heeds_prefix=True)
async def v2_server(request: Request) -> Reply:
    """The server's name, version and protocol extensions."""
    return Reply.json(
        {
            "name": request.app.title,
            "version": request.app.version,
            "extensions": ["binary_tensor_data", "model_configuration"],
        }
    )


@router.get("/health/live", response_model=schemas.Live)
@serves(Access.OPEN, budgeted=False)
async def v2_live() -> Reply:
    """As `/healthz`."""
    return Reply.json({"live": True})


@router.get("/health/ready", response_model=schemas.Ready)
@serves(Access.OPEN, budgeted=False)
async def v2_ready(request: Request) -> Reply:
    """As `/readyz`."""
    require_ready(request.app.state.runtime)
    return Reply.json({"ready": True})


@router.post("/repository/index", response_model=list[schemas.IndexEntry])
@serves(Access.READ, heeds_prefix=True)
async def v2_index(call: CurrentCall, engine: CurrentEngine) -> Reply:
    """Every layer. All are always ready."""

    def index() -> Reply:
        layers = listing.layers(engine, len(engine.cache.heads), visible=call.grant.prefix)
        call.reserve(len(layers) * LINE_BYTES)
        return Reply.json([{"name": layer.name, "version": str(layer.version), "state": "READY"} for layer in layers])

    return await engine.report(engine.cache.layer_count, index)


@router.get("/models/{name}", response_model=schemas.ModelMetadata)
@serves(Access.READ)
async def v2_model(call: CurrentCall, engine: CurrentEngine, name: LayerName) -> Reply:
    """A layer as a model. Its shape and type are the simplest that it takes; any rank and numeric type will do."""
    try:
        return _metadata(engine, call.uses(await engine.layer(name)))
    except NotFound:
        if name == "stats":  # in Triton, this path has the statistics of all models
            raise no_route(call.line.path) from None
        raise


@router.get("/models/{name}/versions/{version}", response_model=schemas.ModelMetadata)
@serves(Access.READ)
async def v2_version(call: CurrentCall, engine: CurrentEngine, name: LayerName, version: ModelVersion) -> Reply:
    """The same, if this version exists."""
    return _metadata(engine, call.uses(await engine.layer(name, _pin(version))))


@router.get("/models/{name}/config", response_model=schemas.ModelConfig)
@serves(Access.READ)
async def v2_config(call: CurrentCall, engine: CurrentEngine, name: LayerName) -> Reply:
    """The model as Triton describes one, for its client's `get_model_config`."""
    return _config(call.uses(await engine.layer(name)))


@router.get("/models/{name}/versions/{version}/config", response_model=schemas.ModelConfig)
@serves(Access.READ)
async def v2_version_config(call: CurrentCall, engine: CurrentEngine, name: LayerName, version: ModelVersion) -> Reply:
    """The same, if this version exists."""
    return _config(call.uses(await engine.layer(name, _pin(version))))


@router.get("/models/{name}/ready", response_model=schemas.ModelReady)
@serves(Access.READ)
async def v2_model_ready(call: CurrentCall, engine: CurrentEngine, name: LayerName) -> Reply:
    """200 if the layer exists."""
    return Reply.json({"name": call.uses(await engine.layer(name)).name, "ready": True})


@router.get("/models/{name}/versions/{version}/ready", response_model=schemas.ModelReady)
@serves(Access.READ)
async def v2_version_ready(call: CurrentCall, engine: CurrentEngine, name: LayerName, version: ModelVersion) -> Reply:
    """200 if this version exists."""
    return Reply.json({"name": call.uses(await engine.layer(name, _pin(version))).name, "ready": True})


@router.post("/models/{name}/infer", **_INFERENCE)
@serves(Access.READ, direct=True)
async def v2_infer(
    call: CurrentCall, engine: CurrentEngine, name: LayerName, query: Annotated[InferQuery, Query()]
) -> Reply:
    """Normalize with the current statistics."""
    layer = call.uses(await engine.layer(name, CURRENT, query.min_version))
    return await call.compute(_infer, call, engine, layer, CURRENT, query)


@router.post("/models/{name}/versions/{version}/infer", **_INFERENCE)
@serves(Access.READ, direct=True)
async def v2_version_infer(
    call: CurrentCall,
    engine: CurrentEngine,
    name: LayerName,
    version: ModelVersion,
    query: Annotated[InferQuery, Query()],
) -> Reply:
    """Normalize with this version's statistics."""
    pin = _pin(version)
    return await call.compute(
        _infer, call, engine, call.uses(await engine.layer(name, pin, query.min_version)), pin, query
    )


def _infer(call: Call, engine: AsyncEngine, layer: Layer, pin: Pin, query: InferQuery) -> Reply:
    json_length = wire.header_length(call.headers)
    envelope, values = wire.decode(call.body, json_length, call.reserve)
    batch = as_batch(call, values, layer.config)
    if not envelope.binary_output:
        call.reserve(extent(envelope.shape) * ANSWER_BYTES_PER_VALUE)
    if len({envelope.source, query.source} - {None}) > 1:
        raise InvalidInput("invalid_value", "the query and the parameters name different sources")
    source = query.source if envelope.source is None else envelope.source
    output = inference.infer(engine, layer, pin, batch, query.bound, source, query.record)
    call.note_unfitted(layer.unfitted)
    reply = wire.encode(envelope, layer, output)
    frame = wire.frame_of(call.body, json_length, envelope, values) if suits_stencil(call, batch) else None
    if frame:
        options = InferOptions(pin, query.bound, source, query.record, engine.cache.heads[layer.name].alarm)
        call.repeat = Stencil(engine, layer, options, batch, frame, reply).answer
    return reply


def _pin(version: str) -> Pin:
    if not (version.isascii() and version.isdigit()):
        return Pin(snapshot=version)
    if len(version) > 18:
        raise InvalidInput("invalid_value", "a version's number has 18 digits at most")
    return Pin(version=int(version))


def _shape(layer: Layer) -> list[int]:
    axis = layer.config.axis
    shape = [-1] * max(2, axis + 1, -axis)
    shape[axis] = layer.config.num_features
    return shape


def _config(layer: Layer) -> Reply:
    tensors = {end: [{"name": end, "data_type": "TYPE_FP32", "dims": _shape(layer)}] for end in ("input", "output")}
    return Reply.json({"name": layer.name, "platform": "batchnorm", "max_batch_size": 0, **tensors})


def _metadata(engine: AsyncEngine, layer: Layer) -> Reply:
    shape, head = _shape(layer), engine.cache.heads[layer.name]
    return Reply.json(
        {
            "name": layer.name,
            "versions": [str(head.version), *sorted(head.tags)],
            "platform": "batchnorm",
            "inputs": [{"name": "input", "datatype": "FP32", "shape": shape}],
            "outputs": [{"name": "output", "datatype": "FP32", "shape": shape}],
        }
    )
