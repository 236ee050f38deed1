"""HTTP/1.1 itself, on raw sockets."""

import json
import socket

import numpy as np
import pytest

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
