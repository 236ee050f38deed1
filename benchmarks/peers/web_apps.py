"""What one would write by hand: FastAPI with pydantic, FastAPI on raw bytes, and the ceiling, an echo."""

import warnings

import numpy as np
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel
from reference import SHAPES, Model
from starlette.types import Receive, Scope, Send

warnings.filterwarnings("ignore", "The given NumPy array is not writable")

MODELS = {name: Model(name) for name in SHAPES}
fastapi = FastAPI(telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False})


class Rows(BaseModel):
    data: list[list[float]]


@fastapi.post("/pydantic/{name}/infer")
async def with_pydantic(name: str, rows: Rows) -> Rows:
    return Rows(data=MODELS[name](np.array(rows.data, np.float32)).tolist())


@fastapi.post("/raw/{name}/{mode}")
async def with_raw_bytes(name: str, mode: str, request: Request) -> Response:
    x = np.frombuffer(await request.body(), np.float32).reshape(SHAPES[name])
    return Response(MODELS[name](x, mode == "train").data.cast("B"))


async def echo(scope: Scope, receive: Receive, send: Send) -> None:
    """Like any normalizer it reads the whole request before it answers, but it copies and computes nothing."""
    received = [await receive()]
    while received[-1].get("more_body"):
        received.append(await receive())
    size = sum(len(message.get("body", b"")) for message in received)
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % size)]})
    for message in received:
        await send({**message, "type": "http.response.body"})
