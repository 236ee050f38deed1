"""HTTP/1.1 itself, on raw sockets."""

import asyncio
import json
import socket
import time

import numpy as np
import pytest

from service.http.scheduler import Scheduler
from tests.support.api import ok, to_npy
from tests.support.wire import answer, post, send


@pytest.fixture
def wire(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as sock, sock.makefile("rwb") as stream:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield stream


def test_pipelined_requests_of_any_size_are_answered_in_order(wire, new_layer, rng):
    layer, npy = new_layer(), "Content-Type: application/x-npy"
    large = to_npy(rng.normal(size=(9000, 1)))
    send(
        wire,
        post(f"{layer.path}/observe", large, npy)
        + post("/nowhere", large, npy)
        + post(f"{layer.path}/observe", b'{"data": [[1], [3]]}')
        + post(f"{layer.path}/observe", large, npy)
        + b"HEAD /healthz HTTP/1.1\r\nHost: x\r\n\r\nGET /healthz HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n",
    )
    assert answer(wire) == (200, b'{"version":1}')
    assert answer(wire)[0] == 404
    assert [answer(wire), answer(wire)] == [(200, b'{"version":2}'), (200, b'{"version":3}')]
    assert answer(wire, has_body=False)[0] == 200
    assert answer(wire) == (200, b'{"status":"ok"}')
    assert wire.read() == b""


def test_a_request_that_arrives_byte_by_byte(wire, new_layer):
    layer = new_layer(eps=3)
    for _ in range(2):
        for byte in post(f"{layer.path}/infer", b'{"data": [4]}'):
            send(wire, bytes([byte]))
        assert json.loads(answer(wire)[1])["data"] == [2]


def test_expect_continue_is_invited_only_if_the_body_is_wanted(wire, new_layer):
    layer, body = new_layer(), b'{"data": [4]}'
    send(wire, post(f"{layer.path}/infer", body, "Expect: 100-continue").removesuffix(body))
    assert answer(wire)[0] == 100
    send(wire, body)
    assert answer(wire)[0] == 200
    send(wire, post("/nowhere", body, "Expect: 100-continue").removesuffix(body))
    assert answer(wire)[0] == 404
    assert wire.read() == b""


def test_an_offer_of_http2_is_declined_and_its_body_kept(wire, new_layer):
    layer, body = new_layer(), to_npy(np.ones((9000, 1)))
    offer = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "Content-Type: application/x-npy"]
    for _ in range(2):
        send(wire, post(f"{layer.path}/infer", body, *offer))
        assert answer(wire) == (200, ok(layer.post("infer", np.ones((9000, 1)))).content)


def test_http_1_0_closes_after_its_answer(wire):
    send(wire, b"GET /healthz HTTP/1.0\r\n\r\n")
    assert answer(wire)[0] == 200
    assert wire.read() == b""


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"\x16\x03\x01 not http", 400),
        (b"GET /\xff HTTP/1.1\r\n\r\n", 400),
        (b"POST /v1/moments HTTP/1.1\r\nHost: x\r\nContent-Length: 3\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        (b"POST /v1/moments HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", 400),
        (b"GET / HTTP/1.1\r\nX: " + b"a" * 100_000, 431),
    ],
    ids=["tls", "url", "two lengths", "chunk", "endless head"],
)
def test_what_is_not_http_is_refused(wire, request_bytes, status):
    send(wire, request_bytes)
    assert answer(wire)[0] == status


def test_endless_trailers_are_refused(wire):
    send(wire, b"POST /v1/moments HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: " + b"a" * 100_000)
    assert answer(wire)[0] == 431


def test_a_refusal_reaches_a_client_that_sends_all_before_it_reads(wire):
    send(wire, post("/nowhere", bytes(20 << 20), "Connection: close"))
    assert answer(wire)[0] == 404


def test_a_client_that_closes_its_side_still_gets_its_answer(server, new_layer):
    request = post(f"{new_layer().path}/observe", b'{"data": [[1], [3]]}').replace(b"h: ", b"h: " + b"0" * 5000)
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as sock, sock.makefile("rb") as stream:
        sock.sendall(request)
        sock.shutdown(socket.SHUT_WR)
        assert answer(stream) == (200, b'{"version":1}')
        assert stream.read() == b""


def test_repeated_lines_of_a_list_all_count(wire, new_layer):
    layer = new_layer()
    send(wire, post(f"{layer.path}/infer", b'{"data": [4]}', "Accept: application/x-npy", "Accept: */*;q=0.1"))
    assert answer(wire)[1].startswith(b"\x93NUMPY")
    lines = ['If-None-Match: "0"', 'If-None-Match: "9"', "Connection: close", "Connection: TE"]
    send(wire, "\r\n".join([f"GET {layer.path} HTTP/1.1", "Host: x", *lines, "", ""]).encode())
    assert (answer(wire)[0], wire.read()) == (304, b"")


@pytest.mark.parametrize(
    "lines", [b"Host: a\r\nHost: b\r\n", b"Host: a b\r\n", b"Host: a\r\nAuthorization: x\r\nAuthorization: y\r\n", b""]
)
def test_a_request_has_one_host_and_one_key(wire, lines):
    send(wire, b"GET /healthz HTTP/1.1\r\n%b\r\n" % lines)
    assert answer(wire)[0] == 400


def test_http_1_0_is_not_invited_to_continue(wire, new_layer):
    request = post(f"{new_layer().path}/infer", b'{"data": [4]}', "Expect: 100-continue").replace(b"/1.1", b"/1.0")
    send(wire, request[:-1])
    time.sleep(0.1)
    send(wire, request[-1:])
    assert answer(wire)[0] == 200


def test_head_answers_as_get_does_without_the_body(http, new_layer):
    layer = new_layer()
    for path in (
        layer.path,
        f"{layer.path}/state",
        f"{layer.path}/versions",
        f"/v2/models/{layer.name}",
        "/v1/layers/-",
    ):
        got, head = http.get(path), http.head(path)
        assert (head.status_code, head.headers["content-length"]) == (got.status_code, str(len(got.content)))


def test_a_request_is_in_a_task_of_its_own_before_it_first_waits():
    async def request(outcomes):
        try:
            async with asyncio.timeout(0.01 * len(outcomes)):
                outcomes.append(asyncio.current_task())
                await asyncio.wait_for(asyncio.sleep(10), 5)
        except TimeoutError:
            timed_out.release()

    async def serve():
        turns, tasks = Scheduler(set()), []
        for _ in range(3):
            turns.start(request(tasks))
        for _ in range(3):
            await asyncio.wait_for(timed_out.acquire(), 5)
        return tasks

    timed_out = asyncio.Semaphore(0)
    assert len(set(asyncio.run(serve()))) == 3
