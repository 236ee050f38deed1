"""The JSON documents about layers. The models describe them; the functions build them, arrays and all."""

import codecs
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError, WithJsonSchema

from bn_core.arrays import MAX_FEATURES
from bn_engine.errors import explain
from bn_engine.layers.config import LayerConfig
from bn_engine.layers.layer import Layer
from service.codecs import JSON, media_type_of, unsupported_media_type
from service.codecs.json_arrays import parsed_bytes
from service.errors import RequestError
from service.http.call import Call
from service.reply import Reply

Document = TypeVar("Document", bound=BaseModel)
Number = Annotated[float, Field(strict=True)]
Vector = Annotated[list[Number], Field(max_length=MAX_FEATURES, fail_fast=True, description="One number a channel.")]
# Generated Java clients cannot compile the union of a number and a list, so the document only describes it.
COUNTS_SCHEMA = WithJsonSchema({"description": "One whole number, or one a channel."})
_LIGHT_CHANNELS = 4096
LINE_BYTES = 1024  # for one entry of a list


class StateDocument(BaseModel):
    running_mean: list[float]
    running_var: list[float]
    weight: list[float] | None = Field(description="γ; null without `affine`.")
    bias: list[float] | None = Field(description="β; null without `affine`.")
    num_batches_tracked: int
    count: list[int] = Field(description="The values that each channel has seen.")
    batches: list[int] = Field(description="The batches that updated each channel.")


class LayerDocument(StateDocument):
    name: str
    version: int
    config: LayerConfig
    sigma: list[float] | None = Field(
        default=None, description="Only under `standard` scaling: each channel's divisor."
    )
    fingerprint: str | None = Field(
        default=None, description="Only if it was published with one: it identifies the weights before this layer."
    )
    baseline_version: int | None = Field(default=None, description="Only with a baseline: the version that took it.")
    created_at: datetime
    updated_at: datetime


class VersionDocument(BaseModel):
    version: int


def layer_document(layer: Layer) -> dict[str, Any]:
    return {
        "name": layer.name,
        "version": layer.version,
        "config": layer.config.model_dump(),
        **layer.state.fields(layer.config),
        **({"sigma": layer.yardstick[1]} if layer.config.scaling == "standard" else {}),
        **({"fingerprint": layer.fingerprint} if layer.fingerprint else {}),
        **({"baseline_version": layer.baseline.taken_at} if layer.baseline else {}),
        "created_at": moment(layer.created_at),
        "updated_at": moment(layer.updated_at),
    }


async def document_reply(call: Call, layer: Layer, status: int = 200, **more: Any) -> Reply:
    call.heavy = layer.config.num_features > _LIGHT_CHANNELS
    return await call.compute(lambda: Reply.json(more | layer_document(layer), status))


def reserve_document(call: Call, layer: Layer | None) -> None:
    """For a write this comes first, since a refusal must change nothing."""
    if layer:
        call.reserve(document_bytes(layer.config))


def document_bytes(config: LayerConfig) -> int:
    """The memory for a layer's document: its numbers as text, twice over because the buffer grows by doubling."""
    return 2048 + 2 * (150 * config.num_features + 2 * sum(map(len, config.feature_names or ())))


def moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)


def read_document(call: Call, model: type[Document]) -> Document:
    """A direct route's JSON body, as a model."""
    content_type = call.headers.get(b"content-type", b"")
    if media_type_of(content_type) not in ("", JSON.media_type):
        raise unsupported_media_type(content_type, [JSON.media_type])
    call.reserve(parsed_bytes(call.body))
    try:
        return model.model_validate_json(bytes(call.body).removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        unparsable = error.error_count() == 1 and error.errors()[0]["type"] == "json_invalid"
        raise RequestError("malformed_body" if unparsable else "invalid_value", explain(error)) from None
