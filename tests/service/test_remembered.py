"""What the request path remembers never changes an answer, and stays bounded."""

import asyncio
import gzip
import itertools
import json
import random
import socket

import numpy as np
import pytest

from bn_engine import LayerConfig
from service import codecs
from service.app import create_app
from service.codecs import json_records
from service.codecs.base import Decoding
from service.codecs.options import FormatQuery
from service.gateway import admission
from service.http.exchange import RequestLine
from service.http.scheduler import Scheduler
from service.settings import Settings
from tests.support.api import ok, to_npy
from tests.support.server import Server
from tests.support.wire import post, send, whole_answer

ADMIN = {"Authorization": "Bearer boss"}
ROW = np.array([[1, 20]], np.float32)
NPY, JSON = "Content-Type: application/x-npy", "Content-Type: application/json"
V2_HEAD = json.dumps(
    {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "parameters": {"binary_data_size": 8}}]}
).encode()
BODIES = [
    (to_npy(ROW), NPY),
    (to_npy(ROW.astype(np.float16)), NPY, "Accept: application/json"),
    (to_npy(np.tile(ROW, (9000, 1))), NPY),
    (gzip.compress(to_npy(ROW)), NPY, "Content-Encoding: gzip"),
    (to_npy(ROW * np.inf), NPY),
    (to_npy(ROW)[:-1], NPY),
    (to_npy(ROW), JSON),
    (b'{"data": [[1, 20]]}', JSON),
    (b'{"data": [[1, 20, 3]]}',),
    (b'{"data": [{"b": 20, "A": 1}]}', JSON),
    (b'{"data": [{"b": 20, "c": 1}]}', JSON),
    (b'{"data": [[1, 20]]}' + b" " * 3000, JSON),
    (b"", "Content-Type: text/html"),
]
V2_BODIES = [(V2_HEAD + ROW.tobytes(), f"Inference-Header-Content-Length: {n}") for n in (len(V2_HEAD), 5, "x")]
QUERIES = ["", "", "?snapshot=prod", "?snapshot=prod&clip=1", "?extra=ignore", "?snapshoot=prod", "?version=1"]
KEYS = ["boss", "reader", "reader", "team", "wrong"]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    keys = "boss:admin, reader:read, team:write prefix=team."
    with Server(tmp_path_factory.mktemp("remembered"), api_keys=keys, max_text_bytes=2000) as server:
        yield server


def some_request(chance):
    """Return what `post` takes. A refused train changes nothing, so it can be sent twice."""
    name, key = chance.choice(["one", "team.two"]), chance.choice(KEYS)
    if chance.random() < 0.2:
        path = f"/v2/models/{name}{chance.choice(['', '/versions/prod'])}/infer"
        return path, *chance.choice(V2_BODIES), f"Authorization: Bearer {key}"
    route = chance.choice(["infer", "infer", "inverse", *["train"] * (key in ("reader", "wrong"))])
    return f"/v1/layers/{name}/{route}{chance.choice(QUERIES)}", *chance.choice(BODIES), f"Authorization: Bearer {key}"


def change_a_layer(http, chance):
    path = f"/v1/layers/{chance.choice(['one', 'team.two'])}"
    if chance.random() < 0.3:
        http.delete(f"{path}?force=true", headers=ADMIN)
    if chance.random() < 0.9:
        http.put(path, json={"feature_names": chance.choice([["a", "b"], ["b", "a"], ["c", "b"]])}, headers=ADMIN)
        ok(http.post(f"{path}/observe", json={"data": [[0, 0], [chance.random(), 9]]}, headers=ADMIN))
        http.put(f"{path}/snapshots/prod?replace=true", headers=ADMIN)


def comparable(answer):
    status, headers, body = answer
    return status, {name: value for name, value in headers.items() if name not in ("date", "x-request-id")}, body


@pytest.mark.parametrize("seed", range(2))
def test_a_repeated_head_is_answered_as_a_new_one_however_it_arrives(guarded, seed):
    chance, hosts, statuses = random.Random(seed), itertools.count(), set()
    repertoire = [some_request(chance) for _ in range(120)]
    with socket.create_connection(("127.0.0.1", guarded.port), timeout=30) as sock, sock.makefile("rwb") as wire:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(30):
            change_a_layer(guarded.http, chance)
            requests, fresh = chance.sample(repertoire, 12), []
            for request in requests:
                send(wire, post(*request, host=f"new-{seed}-{next(hosts)}"))  # the host is part of what is remembered
                fresh.append(comparable(whole_answer(wire)))
            pipelined = b"".join(post(*each, f"X-Request-ID: id-{place}") for place, each in enumerate(requests))
            cuts = sorted(chance.sample(range(len(pipelined)), chance.choice([0, 20])))
            for start, end in itertools.pairwise([0, *cuts, None]):
                send(wire, pipelined[start:end])
            repeated = [whole_answer(wire) for _ in requests]
            assert [headers["x-request-id"] for _, headers, _ in repeated] == [f"id-{place}" for place in range(12)]
            assert [*map(comparable, repeated)] == fresh
            statuses |= {status for status, _, _ in fresh}
    assert statuses >= {200, 400, 401, 403, 404, 413, 422}


def test_only_so_many_short_and_admitted_heads_are_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr(admission, "MOST_REMEMBERED", 10)
    gateway = create_app(Settings(store=str(tmp_path / "store.db"), api_keys="k:read"))
    admissions, headers = gateway._admissions, {b"authorization": b"Bearer k"}

    def is_remembered(name, headers):
        line = RequestLine("POST", f"/v1/layers/{name}/infer", b"")
        return admissions.of(line, headers) is admissions.of(line, headers | {b"traceparent": b"another"})

    assert all(is_remembered(f"layer{number}", headers) for number in range(100))
    assert len(admissions._remembered) <= 10
    assert not is_remembered("layer0", {b"authorization": b"Bearer wrong"})
    assert not is_remembered("layer0", headers | {b"origin": b"x" * 1000})
    gateway._runtime.close()


@pytest.mark.parametrize(("others", "remembered"), [(1, 1), (10_000, 0)])
def test_a_records_fields_are_remembered_only_if_they_are_few(monkeypatch, others, remembered):
    monkeypatch.setattr(json_records, "_remembered", {})
    decoding = Decoding(LayerConfig.of(feature_names=["a"]), ["data"], FormatQuery(extra="ignore"), lambda _: None)
    payload = codecs.JSON.decode(b'{"data": [{"a": 7' + b', "": 0' * others + b"}]}", decoding)
    assert payload.tensors["data"].tolist() == [[7]]
    assert len(json_records._remembered) == remembered


def test_a_cancelled_request_or_a_shared_future_stops_no_other():
    async def main():
        tasks, results, shared = set(), [], asyncio.get_running_loop().create_future()

        async def cancelled():
            raise asyncio.CancelledError

        async def waiting():
            results.append(await shared)

        turns = Scheduler(tasks)
        for each in (cancelled(), waiting(), waiting()):
            turns.start(each)
        for _ in range(3):
            await asyncio.sleep(0)
        shared.set_result(5)
        await asyncio.gather(*tasks)
        return results

    assert asyncio.run(main()) == [5, 5]


def test_only_work_that_waits_gets_a_task_and_it_can_be_cancelled():
    events = []

    async def work(name, awaited=None):
        try:
            events.append((name, await awaited if awaited else None))
        except asyncio.CancelledError:
            events.append((name, "cancelled"))

    async def main():
        tasks, loop = set(), asyncio.get_running_loop()
        turns, answered, never = Scheduler(tasks), loop.create_future(), loop.create_future()
        for each in (work("at once"), work("later", answered), work("never", never)):
            turns.start(each)
        while len(tasks) < 2:
            await asyncio.sleep(0)
        assert events == [("at once", None)]
        answered.set_result(5)
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert not tasks

    asyncio.run(main())
    assert events[1:] == [("later", 5), ("never", "cancelled")]


def test_work_has_a_task_of_its_own_before_it_first_waits():
    events = []

    async def with_timeout(seconds, awaited):
        try:
            async with asyncio.timeout(seconds):
                events.append(await asyncio.wait_for(awaited, 30))
        except TimeoutError:
            events.append("timed out")

    async def main():
        tasks, loop = set(), asyncio.get_running_loop()
        turns, never, later = Scheduler(tasks), loop.create_future(), loop.create_future()
        turns.start(with_timeout(0.01, never))
        turns.start(with_timeout(30, later))
        while not events:
            await asyncio.sleep(0.01)
        later.set_result("answered")
        await asyncio.wait(tasks)

    asyncio.run(main())
    assert events == ["timed out", "answered"]
