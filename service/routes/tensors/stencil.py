"""Answering a small inference without decoding or encoding it, when it differs from the last only in its values."""

import weakref
from typing import NamedTuple

import numpy as np

from bn_engine.layers.alarm_settings import AlarmSettings
from bn_engine.layers.batch import Batch
from bn_engine.layers.layer import Layer, Pin
from bn_engine.operations import inference
from service.async_engine import AsyncEngine
from service.codecs.frames import LONGEST_BODY, Frame
from service.http.call import Call
from service.reply import Reply

_MOST_VALUE_BYTES = 4 << 10  # the largest batch that a stencil keeps. Each remembered head may have one


class InferOptions(NamedTuple):
    """What a request asks of `inference.infer`, besides the layer and the batch."""

    pin: Pin
    clip: float
    source: str | None
    record: bool
    alarm: AlarmSettings  # whose categories the body was decoded with


class Stencil:
    """A request and its answer, with the values cut out. It runs on the event loop, so all can share its memory."""

    __slots__ = ("_answer", "_batches", "_engine", "_frame", "_headers", "_layer", "_memory", "_options")

    def __init__(
        self, engine: AsyncEngine, layer: Layer, options: InferOptions, batch: Batch, frame: Frame, reply: Reply
    ) -> None:
        """`reply.parts` has the bytes before the output, the output's pieces, and any bytes after it."""
        self._engine = engine
        self._options = options
        self._frame = frame
        self._answer = frame.of_answer(bytes(reply.parts[0]), bytes(reply.parts[-1]) if len(reply.parts) > 2 else b"")
        self._headers = [header for header in reply.raw_headers if header[0] != b"content-length"]
        self._memory = bytearray(batch.values.nbytes)
        values = np.ndarray(batch.values.shape, batch.values.dtype, self._memory)
        # A stencil keeps no version alive, nor its config, which the batch refers to.
        self._batches = batches = [batch.over(values)]
        self._layer = weakref.ref(layer, lambda _: batches.clear())

    def answer(self, call: Call) -> Reply | None:
        """Answer as the route would. Returns None if the body has another form, or the layer has changed."""
        pin, clip, source, record, alarm = self._options
        layer, cache = self._layer(), self._engine.cache
        if layer is None or layer is not cache.peek(layer.name, pin) or cache.heads[layer.name].alarm is not alarm:
            return None
        reading = self._frame.read(call.body) if len(call.body) <= LONGEST_BODY else None
        if reading is None or len(reading[0]) != len(self._memory):
            return None
        self._memory[:], echo, categories = reading
        call.version = layer.version
        output = inference.infer(self._engine, layer, pin, self._batches[0], clip, source, record, categories)
        call.note_unfitted(layer.unfitted)
        reply = Reply([self._answer.around(output, echo)])
        reply.raw_headers += self._headers
        return reply


def suits_stencil(call: Call, batch: Batch) -> bool:
    return not call.heavy and 0 < batch.values.nbytes <= _MOST_VALUE_BYTES
