"""The tensor formats, one file each, and the choice among them."""

from collections.abc import Iterable
from functools import lru_cache

from bn_core.errors import excerpt
from service.codecs.arrow import ARROW
from service.codecs.base import Codec
from service.codecs.csv import CSV
from service.codecs.json import JSON
from service.codecs.npy import NPY
from service.codecs.safetensors import SAFETENSORS
from service.errors import RequestError

__all__ = [
    "CODECS",
    "JSON",
    "NAMED_TENSOR_CODECS",
    "SAFETENSORS",
    "codec_for",
    "media_type_of",
    "negotiate",
    "unsupported_media_type",
]

CODECS = (JSON, NPY, SAFETENSORS, ARROW, CSV)
NAMED_TENSOR_CODECS = tuple(codec for codec in CODECS if codec.named_tensors)


def media_type_of(header: bytes) -> str:
    return header.partition(b";")[0].strip().lower().decode("latin-1")


@lru_cache(64)
def codec_for(content_type: bytes) -> Codec:
    """The format that a body claims; for an unknown one JSON, whose limits are the tightest."""
    return next((codec for codec in CODECS if codec.media_type == media_type_of(content_type)), JSON)


@lru_cache(256)
def negotiate(content_type: bytes, accept: bytes, named_tensors: bool = False) -> tuple[Codec, Codec]:
    """The request's format, JSON by default, and the answer's: the same, unless `Accept` prefers another."""
    offered = {codec.media_type: codec for codec in (NAMED_TENSOR_CODECS if named_tensors else CODECS)}
    request = offered.get(media_type_of(content_type) or JSON.media_type)
    if request is None:
        raise unsupported_media_type(content_type, offered)
    preferences = {media_type_of(entry): _quality(entry) for entry in accept.split(b",")}
    wanted = [offered[kind] for kind, quality in preferences.items() if kind in offered and quality > 0]
    if not wanted and preferences.keys() <= {codec.media_type for codec in CODECS} - offered.keys():
        raise RequestError("not_acceptable", f"this route answers in {' or '.join(offered)}")
    return request, max(wanted, key=lambda codec: (preferences[codec.media_type], codec is request), default=request)


def unsupported_media_type(content_type: bytes, known: Iterable[str]) -> RequestError:
    return RequestError(
        "unsupported_media_type",
        f"this route takes the Content-Type {', '.join(known)}; got {excerpt(media_type_of(content_type))}",
    )


def _quality(entry: bytes) -> float:
    try:
        return float(entry.replace(b" ", b"").partition(b";q=")[2] or 1)
    except ValueError:
        return 0.0
