"""A small inference that repeats the last one's head and frame is answered as if it were the first."""

import gc
import itertools
import json
import random
import socket
import weakref
from functools import partial

import numpy as np
import pytest
from starlette.testclient import TestClient

from service import codecs
from service.app import create_app
from service.codecs.json_arrays import HAS_FAST_PARSER
from service.http.exchange import RequestLine
from service.http.known_head import KnownHead
from service.oip import wire as oip_wire
from service.routes.tensors import body as tensor_body
from service.settings import Settings
from tests.support.api import ok, to_npy
from tests.support.server import Server
from tests.support.wire import post, send, whole_answer

NPY = {"Content-Type": "application/x-npy"}
ODD_VALUES = [np.nan, np.inf, 3e38, -0.0]
ODD_LISTS = ["1", "1,2,3", "1,null", '1,"2"', "1,true", "1,[2]", "[1,2]", "1,2],[3,4", "1,NaN", "1,1e999", "1,2,", ""]
ODD_LISTS += ['1,2]],"shape":[[1', f"1,{10**30}", " 1 , 2 "]
ODD_IDS = ["", "two words", "a\tb", "é", "a\r\nBN: b", "a\r\nContent-Encoding: br", "-" * 12]
ODD_CELLS = [
    "null",
    "true",
    "7",
    '"7"',
    '""',
    "[1]",
    "{}",
    "1e999",
    "NaN",
    str(2**64 - 1),
    str(10**30),
    r'"a\"b"',
    "-0",
]
ODD_RECORD_FRAMES = ['{"date":[{%s}]}', '{"data":[{%s},{}]}', '{"data":1,"data":[{%s}]}', '{"data":{"x":{%s}}}']
ODD_RECORD_FRAMES += ['{"data":[{%s}],"shape":[1,2]}', "[{%s}]", '{"data":[{%s}]} x']
ODD_JSON_IDS = ['""', '"é"', r'"a\"b"', r'"\u0041"', "null", "7", '"a","id":"b"', '"data"', '"[1]"', '"\t"']
V2_FRAMES = [
    '{"id":ID,"inputs":[{"name":"x","datatype":"FP32","shape":[1,2],"data":[NUMBERS]}]}',
    '{"inputs": [{"data": [[NUMBERS]], "shape": [1, 2], "datatype": "FP64"}], "outputs": [{"name": "y"}], "id": ID}',
    '{"inputs":[{"id":ID,"datatype":"FP32","shape":[2],"data":[NUMBERS]}]}',
    '{"id":ID,"parameters":{"data":[1,2]},"inputs":[{"datatype":"FP16","shape":[1,2],"data":[NUMBERS]}]}',
]


def some_row(chance, dtype):
    row = [[chance.gauss(0, 9), chance.choice(ODD_VALUES) if chance.random() < 0.2 else chance.random()]]
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array(row).astype(dtype if chance.random() < 0.9 else chance.choice(["<i4", ">f4", "<f4"]))


def npy_body(chance, dtype="<f4"):
    body = to_npy(some_row(chance, dtype))
    return chance.choice([body] * 20 + [body[:-1], body + b"\0"]), "Content-Type: application/x-npy"


def json_body(chance, frame='{"data":[[%s]]}'):
    numbers = chance.choice(ODD_LISTS) if chance.random() < 0.3 else f"{chance.gauss(0, 9)},{chance.randrange(99)}"
    return (chance.choice([frame] * 20 + ['{"date":[[%s]]}', '{"data":[[%s]] ']) % numbers).encode(), "Accept: */*"


def v2_body(chance):
    row = some_row(chance, "<f4")
    datatype = "INT32" if row.dtype.kind == "i" else "FP32"
    tensor = {"name": "x", "datatype": datatype, "shape": [1, 2], "parameters": {"binary_data_size": 8}}
    text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": chance.random() < 0.9}}).ljust(200)
    return text.encode() + row.tobytes(), "Inference-Header-Content-Length: 200"


def record_body(chance):
    """Its fields come in any order. The layer has the features `a` and `b`, and at times the category `shop`."""
    numbers = [chance.choice(ODD_CELLS) if chance.random() < 0.1 else repr(chance.gauss(0, 9)) for _ in "ab"]
    shop = chance.choice(ODD_CELLS) if chance.random() < 0.2 else chance.choice(['"Oslo"', '"<text, not sent>"'])
    fields = [f'"A":{numbers[0]}', f'"b": {numbers[1]}', f'"shop":{shop}']
    if chance.random() < 0.15:
        fields = chance.choice([fields[1:], fields[:2], [*fields, '"A":1'], [*fields, '"a":1'], [*fields, '"c":1']])
    chance.shuffle(fields)
    frame = chance.choice(['{"data":[{%s}]}'] * 40 + ODD_RECORD_FRAMES)
    return (frame % ",".join(fields)).encode(), "Accept: */*"


def sparse_record_body(chance):
    return b'{"data":[{"b":%r}]}' % chance.choice([chance.random(), 1e308, []]), "Accept: */*"


def v2_json_body(chance, frame):
    numbers = (
        chance.choice([*ODD_LISTS, "1,1e39"])
        if chance.random() < 0.2
        else f"{chance.gauss(0, 9)},1e-{chance.randrange(50)}"
    )
    identifier = chance.choice(ODD_JSON_IDS) if chance.random() < 0.2 else f'"r{chance.randrange(2000)}"'
    return frame.replace("ID", identifier).replace("NUMBERS", numbers).encode(), "Accept: */*"


CALLERS = [
    ("/v1/layers/{}/infer", npy_body),
    ("/v1/layers/{}/infer?snapshot=prod&clip=1", npy_body),
    ("/v1/layers/{}/infer?source=shop", lambda chance: npy_body(chance, "<f2")),
    ("/v1/layers/{}/infer?record=false", lambda chance: (*npy_body(chance, "<f8"), "Accept: application/json")),
    ("/v1/layers/{}/infer", json_body),
    ("/v1/layers/{}/infer?snapshot=prod", lambda chance: json_body(chance, '{ "data": [%s] }\n')),
    ("/v1/layers/{}/infer?clip=9", lambda chance: json_body(chance, '{"data":[%s],"shape":[1,2]}')),
    ("/v1/layers/{}/infer?extra=ignore", record_body),
    ("/v1/layers/{}/infer?snapshot=prod&extra=ignore&clip=2", record_body),
    ("/v1/layers/{}/infer", record_body),
    ("/v1/layers/{}/infer", sparse_record_body),
    *(("/v2/models/{}/infer", partial(v2_json_body, frame=frame)) for frame in V2_FRAMES),
    ("/v2/models/{}/infer", v2_body),
    ("/v2/models/{}/versions/prod/infer", v2_body),
]


def change(http, name, chance):
    path = f"/v1/layers/{name}"
    if chance.random() < 0.3:
        http.delete(f"{path}?force=true")
    if chance.random() < 0.9:
        http.put(path, json={"feature_names": ["a", "b"], "missing": chance.choice(["skip", "error"])})
        ok(http.patch(f"{path}/alarm", json={"categories": chance.choice([[], *[["shop"]] * 3])}))
        if chance.random() < 0.8:
            ok(http.post(f"{path}/observe", json={"data": [[0, 0], [chance.random(), 0.1]]}))
        if chance.random() < 0.7:
            http.put(f"{path}/snapshots/prod?replace=true").raise_for_status()


def comparable(answer, identifier):
    status, headers, body = answer
    echoed = headers.pop("x-request-id") == identifier
    return status, {name: value for name, value in headers.items() if name != "date"}, echoed, body


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("repeats")) as server:
        yield server


@pytest.mark.parametrize("seed", range(len(CALLERS)))
def test_a_callers_requests_are_answered_as_a_strangers_would_be(own_server, seed):
    chance, (path, some_body), name = random.Random(seed), CALLERS[seed], f"layer{seed}"
    address, hosts, statuses = ("127.0.0.1", own_server.port), itertools.count(), []
    with socket.create_connection(address, timeout=30) as sock, sock.makefile("rwb") as kept:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for turn in range(250):
            if turn % 25 == 0:
                change(own_server.http, name, chance)
            identifier = f"id-{turn:09}" if chance.random() < 0.9 else chance.choice(ODD_IDS).ljust(12, "x")
            request = path.format(name), *some_body(chance), f"X-Request-ID: {identifier}"
            with socket.create_connection(address, timeout=30) as other, other.makefile("rwb") as new:
                send(new, post(*request, host=f"new-{next(hosts)}"))
                fresh = comparable(whole_answer(new), identifier)
            data = post(*request)
            cut = chance.randrange(len(data)) if chance.random() < 0.1 else 0
            copies = 2 if chance.random() < 0.1 else 1
            send(kept, data[:cut])
            send(kept, (data * copies)[cut:])
            assert [comparable(whole_answer(kept), identifier) for _ in range(copies)] == [fresh] * copies, request
            statuses.append(fresh[0])
    assert statuses.count(200) > 40
    assert 422 in statuses


@pytest.fixture
def counted(tmp_path, monkeypatch):
    """Yield a client, its engine, and a list that grows whenever a body is decoded."""
    decoded, decode = [], oip_wire.decode
    monkeypatch.setattr(tensor_body, "negotiate", lambda *given: decoded.append(1) or codecs.negotiate(*given))
    monkeypatch.setattr(oip_wire, "decode", lambda *given: decoded.append(1) or decode(*given))
    gateway = create_app(Settings(store=str(tmp_path / "store.db")))
    http = TestClient(gateway, base_url="http://localhost")
    ok(http.put("/v1/layers/a", json={"feature_names": ["a", "b"]}), 201)
    yield http, gateway._runtime.engine, decoded
    gateway._runtime.close()


@pytest.mark.parametrize("kind", ["npy", "json", "record", "v2", "v2 json"])
def test_repeats_are_not_decoded_and_still_count(counted, kind):
    if "json" in kind and not HAS_FAST_PARSER:
        pytest.skip("needs pysimdjson")
    http, _, decoded = counted
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "parameters": {"binary_data_size": 8}}
    text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    for value in range(10):
        row = np.array([[value, 1]], np.float32)
        if kind == "v2":
            length = {"Inference-Header-Content-Length": str(len(text))}
            http.post("/v2/models/a/infer", content=text + row.tobytes(), headers=length).raise_for_status()
        elif kind == "v2 json":
            inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [value, 1]}]
            assert (
                ok(http.post("/v2/models/a/infer", json={"id": "r" * value, "inputs": inputs})).json()["id"]
                == "r" * value
            )
        elif kind == "record":
            ok(http.post("/v1/layers/a/infer", json={"data": [dict([("a", value), ("b", 1)][:: (-1) ** value])]}))
        elif kind == "npy":
            http.post("/v1/layers/a/infer", content=to_npy(row), headers=NPY).raise_for_status()
        else:
            ok(http.post("/v1/layers/a/infer", json={"data": row.tolist()}))
    assert len(decoded) == 1
    report = ok(http.get("/v1/layers/a/drift")).json()
    assert report["samples"] == 10
    assert report["channels"][0]["mean"] == 4.5


def test_a_stencil_keeps_nothing_of_a_deleted_layer_alive(counted):
    http, engine, _ = counted
    ok(http.post("/v1/layers/a/infer?record=false", json={"data": [1, 2]}))
    remains = [weakref.ref(engine.cache.peek("a")), weakref.ref(engine.cache.peek("a").config)]
    http.delete("/v1/layers/a").raise_for_status()
    ok(http.put("/v1/layers/b", json={"num_features": 2}), 201)  # by now the writer has let go of the deletion
    gc.collect()
    assert [each() for each in remains] == [None, None]


@pytest.mark.parametrize(
    "body",
    [
        {"content": to_npy(np.zeros((600, 2), np.float32)), "headers": NPY},
        {"content": b'{"data": [1, 2]}' + b" " * 1000},
    ],
    ids=["many values", "a long frame"],
)
def test_nothing_large_is_remembered(counted, body):
    http, _, decoded = counted
    for _ in range(2):
        http.post("/v1/layers/a/infer", **body).raise_for_status()
    assert len(decoded) == 2


HEAD = b"POST /x HTTP/1.1\r\nContent-Length: 12\r\nX-Request-ID: abcd\r\nAuthorization: Bearer k\r\n\r\n"
HEADERS = {b"content-length": b"12", b"x-request-id": b"abcd", b"authorization": b"Bearer k"}
LINE = RequestLine("POST", "/x", b"")


def test_a_known_head_takes_another_id_and_length():
    known = KnownHead.of(HEAD + bytes(12), LINE, HEADERS)
    other = HEAD.replace(b"12", b"34").replace(b"abcd", b"e-f1") + bytes(34)
    assert known.headers_in(other) == HEADERS | {b"content-length": b"34", b"x-request-id": b"e-f1"}
    assert known.headers_in(HEAD + bytes(12)) == HEADERS


@pytest.mark.parametrize(
    "data",
    [
        HEAD + bytes(11),
        HEAD + bytes(12) + b"GET",
        HEAD[:-2],
        HEAD.replace(b"Bearer k", b"Bearer j") + bytes(12),
        HEAD.replace(b"abcd", b"\r\n\r\n") + bytes(12),
        HEAD.replace(b"abcd", b"abc ") + bytes(12),
        HEAD.replace(b"12", b"-0"),
        HEAD.replace(b"12", b"0c") + bytes(12),
    ],
)
def test_a_known_head_leaves_everything_else_to_the_parser(data):
    assert KnownHead.of(HEAD + bytes(12), LINE, HEADERS).headers_in(data) is None


def test_a_chunked_or_long_head_is_not_learnt():
    chunked = b"POST /x HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"
    assert KnownHead.of(chunked, LINE, {b"transfer-encoding": b"chunked"}) is None
    assert KnownHead.of(HEAD.replace(b"/x", b"/x" * 2000) + bytes(12), LINE, HEADERS) is None


def test_repeated_records_count_their_categories_as_fresh_ones_do(counted, monkeypatch):
    http, engine, decoded = counted
    ok(http.patch("/v1/layers/a/alarm", json={"categories": ["shop"]}))
    carried, count = [], engine.recorder.count
    monkeypatch.setattr(engine.recorder, "count", lambda *given: carried.append(given[-1]) or count(*given))
    for cell in ("Oslo", 7, None, "<text, not sent>"):
        ok(http.post("/v1/layers/a/infer", json={"data": [{"a": 1, "Shop": cell, "b": 2}]}))
    assert (carried, len(decoded)) == ([{"shop": ["Oslo"]}, {"shop": [7]}, {"shop": [None]}, {}], 1)


@pytest.mark.parametrize("shop", [1234567890123456789, 2**64 - 1, -(2**63)])
def test_a_long_number_is_one_category_whichever_parser_reads_it(counted, monkeypatch, shop):
    http, engine, _ = counted
    ok(http.patch("/v1/layers/a/alarm", json={"categories": ["shop"]}))
    carried, count = [], engine.recorder.count
    monkeypatch.setattr(engine.recorder, "count", lambda *given: carried.append(given[-1]) or count(*given))
    for _ in range(3):  # the id is too long for the fast parser
        ok(http.post("/v1/layers/a/infer?extra=ignore", json={"data": [{"a": 1, "b": 2, "shop": shop, "id": 10**20}]}))
    assert [repr(each) for each in carried] == [repr({"shop": [shop]})] * 3


def test_any_text_is_an_id(counted):
    def post(identifier):
        inputs = [{"name": "x", "shape": [1, 2], "datatype": "FP64", "data": [1, 2]}]
        return counted[0].post("/v2/models/a/infer", content=json.dumps({"id": identifier, "inputs": inputs}))

    for identifier in ("a", "a\xa0b", "a\tb\n", "\u3000\u200d", "a"):
        assert ok(post(identifier)).json()["id"] == identifier
    assert "surrogate" in ok(post("\ud800"), 422).json()["error"]
