import asyncio
import random
import threading
import time
from email.utils import formatdate
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from bn_client import (
    AsyncClient,
    BatchNormError,
    Client,
    Conflict,
    InvalidInput,
    Shard,
    Unavailable,
    Unreachable,
    clients,
)
from tests.client.proxy import Proxy, answer, drop_answer, drop_request
from tests.support.api import ok
from tests.support.oracle import assert_close, train_output
from tests.support.programs import free_port

X = np.array([[1.0], [3.0]])
SHARDS = [Shard(2, [2.0], [1.0])]
OVERLOADED = {"code": "overloaded", "detail": "too much at once"}


@pytest.fixture
def pauses(monkeypatch):
    """The blocking client's pauses, noted and not slept."""
    noted = []
    monkeypatch.setattr(clients, "time", SimpleNamespace(sleep=noted.append))
    return noted


@pytest.fixture
def proxy(server):
    with Proxy(server.url) as running:
        yield running


@pytest.fixture
def client(proxy, pauses):
    with Client(proxy.url) as client:
        yield client


@pytest.fixture
def layer(new_layer):
    return new_layer(1)


@pytest.mark.parametrize(
    "write",
    [
        lambda client, name: client.train(name, X),
        lambda client, name: client.observe(name, X, if_version=0),
        lambda client, name: client.observe_and_infer(name, X),
        lambda client, name: client.moments(name, iter(SHARDS)),
        lambda client, name: client.model_moments({name: SHARDS}),
        lambda client, name: client.step(name, [1.0], [1.0], 0.1),
        lambda client, name: client.put_state(name, weight=[2.0]),
        lambda client, name: client.reset(name),
        lambda client, name: client.rollback(name, 0),
        lambda client, name: client.patch(name, eps=0.5),
        lambda client, name: client.patch(name, eps=0.5, if_version=0),
    ],
)
def test_a_write_whose_answers_are_lost_counts_once(client, proxy, layer, write):
    proxy.faults += [drop_answer(), drop_request, drop_answer()]
    write(client, layer.name)
    assert not proxy.faults
    assert layer.document()["version"] == 1


def test_a_replay_gives_the_first_attempts_output_and_version(client, proxy, layer):
    x = X.copy()

    def meanwhile():
        ok(layer.put("state", {"weight": [9.0]}))
        x[:] = 0

    proxy.faults.append(drop_answer(meanwhile))
    output, version = client.forward(layer.name, x, training=True)
    assert version == 1
    assert_close(output, train_output(X), 1e-12)


def test_half_an_answer_and_a_gateways_error_are_retried(client, proxy, layer):
    def cut_short(forward):
        whole = forward()
        return httpx.Response(200, headers=whole.headers, content=whole.content[:-4])

    proxy.faults += [cut_short, answer(502, text="<h1>Bad Gateway</h1>")]
    assert_close(client.train(layer.name, X), train_output(X), 1e-12)
    assert (len(proxy.requests), layer.document()["version"]) == (3, 1)


def test_the_async_client_retries_too(proxy, layer):
    async def run():
        async with AsyncClient(proxy.url) as client:
            return await asyncio.gather(*(client.observe(layer.name, X) for _ in range(4)))

    proxy.faults += [drop_answer()] * 3
    assert sorted(asyncio.run(run())) == [1, 2, 3, 4]
    assert (len(proxy.requests), layer.document()["version"]) == (7, 4)


def test_a_timeout_is_an_error_of_its_own(proxy, layer):
    given_up = threading.Event()
    proxy.faults.append(drop_answer(given_up.wait))
    with Client(proxy.url, timeout=0.1, retries=0) as client, pytest.raises(Unreachable) as raised:
        client.observe(layer.name, X)
    given_up.set()
    assert (raised.value.code, raised.value.maybe_applied) == ("timeout", True)


def test_the_callers_key_outlives_the_retries_and_the_client(client, proxy, layer):
    client.observe(layer.name, X)
    proxy.faults += [drop_answer()] * 6
    with pytest.raises(Unreachable) as raised:
        client.observe(layer.name, X, idempotency_key="batch 7")
    assert raised.value.maybe_applied
    with Client(proxy.url) as restarted:
        assert restarted.observe(layer.name, X, idempotency_key="batch 7") == 2
    assert layer.document()["version"] == 2


def test_a_delete_whose_answer_is_lost_succeeds(client, proxy, layer):
    client.snapshot(layer.name, "prod")
    proxy.faults.append(drop_answer())
    client.delete_snapshot(layer.name, "prod")
    proxy.faults.append(drop_answer())
    client.delete(layer.name)
    assert layer.get().status_code == 404


@pytest.mark.parametrize("options", [{}, {"if_version": 0}, {"version": 0, "if_version": 0}])
def test_a_snapshot_whose_answer_is_lost_stands_while_training_goes_on(client, proxy, layer, options):
    proxy.faults.append(drop_answer(lambda: ok(layer.post("observe", X))))
    assert client.snapshot(layer.name, "prod", **options).version == 0
    assert layer.document(snapshot="prod")["version"] == 0


def test_a_lost_attempt_hides_no_real_conflict(client, proxy, layer):
    client.snapshot(layer.name, "prod")
    client.observe(layer.name, X)
    for write in (
        lambda: client.snapshot(layer.name, "prod"),
        lambda: client.snapshot(layer.name, "prod", version=1),
        lambda: client.patch(layer.name, eps=0.5, if_version=0),
        lambda: client.patch(layer.name, eps=0.5, if_version=7),
    ):
        proxy.faults.append(drop_answer())
        with pytest.raises(Conflict):
            write()


def test_pauses_double_with_jitter_and_leave_the_callers_random_numbers_alone(pauses):
    state = random.getstate()
    with (
        Client(f"http://me:hunter2@127.0.0.1:{free_port()}", retries=7) as client,
        pytest.raises(Unreachable) as raised,
    ):
        client.observe("layer", X)
    assert (raised.value.code, raised.value.status, raised.value.maybe_applied) == ("unreachable", None, False)
    assert "hunter2" not in str(raised.value)
    shares = np.array(pauses) / [0.2, 0.4, 0.8, 1.6, 3.2, 5, 5]
    assert ((shares >= 0.5) & (shares <= 1)).all() and len(set(shares)) == 7
    assert random.getstate() == state


def test_retry_after_is_honoured(client, proxy, layer, pauses):
    waits = ["7", formatdate(time.time() + 50, usegmt=True), "soon"]
    proxy.faults += [answer(503, json=OVERLOADED, headers={"retry-after": wait}) for wait in waits]
    assert client.observe(layer.name, X) == 1
    assert 7 < pauses[0] <= 7.2 and 20 < pauses[1] <= 50.4 and pauses[2] <= 0.8


def test_a_long_retry_after_and_a_refusal_end_the_call(client, proxy, layer, pauses):
    proxy.faults.append(answer(503, json=OVERLOADED, headers={"retry-after": "3600"}))
    with pytest.raises(Unavailable) as raised:
        client.observe(layer.name, X)
    assert (raised.value.code, raised.value.status, raised.value.maybe_applied) == ("overloaded", 503, False)
    with pytest.raises(InvalidInput):
        client.observe(layer.name, np.eye(2))
    assert (len(proxy.requests), pauses) == (2, [])


@pytest.mark.parametrize("status", [200, 302, 404])
def test_another_programs_answer_is_named_as_such(client, proxy, status):
    proxy.spare_gets = False
    for call in (client.layers, client.get):
        proxy.faults.append(answer(status, html="<h1>Sign in</h1>"))
        with pytest.raises(BatchNormError, match="not as the service does"):
            call("layer")


def test_calls_share_a_connection_and_ask_for_what_they_have_seen(client, proxy, layer):
    for _ in range(3):
        client.observe(layer.name, X)
    client.get(layer.name, version=1)
    client.infer(layer.name, X)
    assert proxy.connections == 1
    assert proxy.requests[-1].url.params["min_version"] == "3"


def test_a_store_that_went_back_in_time_is_followed(client, proxy, layer):
    client._session.saw(layer.name, 50)  # as before a backup was restored
    assert client.observe(layer.name, X) == 1
    assert client.get(layer.name).version == 1
    assert [request.url.params.get("min_version") for request in proxy.requests] == ["50", None, "1"]


def test_headers_and_cookies_are_sent_and_those_that_cannot_be_are_named(server, new_layer):
    name, options = new_layer().name, {"headers": {"X-Team": "a"}, "cookies": {"route": "b"}}

    async def infer_asynchronously(url):
        async with AsyncClient(url, **options) as client:
            return await client.infer(name, X)

    with Proxy(server.url) as proxy, Client(proxy.url, **options) as client:
        assert client.infer(name, X).max() == asyncio.run(infer_asynchronously(proxy.url)).max() > 2
        assert [(sent.headers["x-team"], sent.headers["cookie"]) for sent in proxy.requests] == [("a", "route=b")] * 2
    with pytest.warns(UserWarning, match="accept"), Client(server.url, headers={"Accept": "text/csv"}) as client:
        assert client.infer(name, X).shape == X.shape


def test_an_error_names_its_request(client, proxy, layer):
    proxy.spare_gets = False
    proxy.faults.append(answer(404, json={"code": "layer_not_found", "detail": ""}, headers={"X-Request-ID": "r1"}))
    with pytest.raises(BatchNormError) as refusal:
        client.get(layer.name)
    assert refusal.value.request_id == "r1"
