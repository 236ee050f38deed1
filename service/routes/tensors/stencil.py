"""Answering a small inference without decoding or encoding it, when it differs from the last only in its values."""

import weakref
from typing import NamedTuple

import numpy as np

from bn_engine.layers.batch import Batch
from bn_engine.layers.layer import Layer, Pin
from bn_engine.operations import inference
from service.async_engine import AsyncEngine
from service.codecs.frames import LONGEST_BODY, BinaryFrame, Frame, JsonFrame
from service.http.call import Call
from service.reply import Reply

_MOST_VALUE_BYTES = 4 << 10  # the largest batch that a stencil keeps. Each remembered head may have one


class InferOptions(NamedTuple):
    """What a request asks of `inference.infer`, besides the layer and the batch."""

    pin: Pin
    clip: float
    source: str | None
    record: bool


class Stencil:
    """A request and its answer, with the values cut out. It runs on the event loop, so all can share its memory."""

    __slots__ = ("_answer_frame", "_batches", "_engine", "_frame", "_headers", "_layer", "_memory", "_name", "_options")

    def __init__(
        self, engine: AsyncEngine, layer: Layer, options: InferOptions, batch: Batch, frame: Frame, reply: Reply
    ) -> None:
        """`reply.parts[1]` is the output, in the same format as `frame`."""
        self._engine = engine
        self._name = layer.name
        self._options = options
        self._frame = frame
        before, _, *after = map(bytes, reply.parts)
        self._answer_frame = BinaryFrame(before) if isinstance(frame, BinaryFrame) else JsonFrame(before, *after)
        self._headers = [header for header in reply.raw_headers if header[0] != b"content-length"]
        self._memory = bytearray(batch.values.nbytes)
        values = np.ndarray(batch.values.shape, batch.values.dtype, self._memory)
        # A stencil keeps no version alive, nor its config, which the batch refers to.
        self._batches = batches = [Batch(values, layer.config, overwrite=True)]
        self._layer = weakref.ref(layer, lambda _: batches.clear())

    def answer(self, call: Call) -> Reply | None:
        """Answer as the route would. Returns None if the body has another form, or the pin leads elsewhere by now."""
        pin, clip, source, record = self._options
        layer = self._engine.cache.peek(self._name, pin)
        if layer is None or layer is not self._layer() or len(call.body) > LONGEST_BODY:
            return None
        values = self._frame.values_in(call.body)
        if values is None or len(values) != len(self._memory):
            return None
        self._memory[:] = values
        call.version = layer.version
        output = inference.infer(self._engine, layer, pin, self._batches[0], clip, source, record)
        call.note_unfitted(layer.unfitted)
        reply = Reply([self._answer_frame.around(output)])
        reply.raw_headers += self._headers
        return reply


def suits_stencil(call: Call, batch: Batch) -> bool:
    return not call.heavy and 0 < batch.values.nbytes <= _MOST_VALUE_BYTES
