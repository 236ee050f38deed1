"""Against a second server, which has keys and shares the first one's store."""

import numpy as np
import pytest
import torch

from bn_cli import main
from bn_client import AccessDenied, Client, InvalidInput, NotFound
from tests.client.proxy import Proxy
from tests.support.api import unique_name
from tests.support.server import Server

X = np.array([[1.0], [3.0]])


@pytest.fixture(scope="module")
def keyed(server, tmp_path_factory):
    keys = "reader:read,writer:write,boss:admin"
    with Server(tmp_path_factory.mktemp("keyed"), store=server.settings["store"], api_keys=keys) as running:
        yield running


def test_each_scope_does_what_it_may(keyed, monkeypatch):
    monkeypatch.setenv("BN_API_KEY", "reader\n")  # as read from a file
    name = unique_name()
    with Client(keyed.url) as reader, Client(keyed.url, "writer") as writer, Client(keyed.url, "") as stranger:
        writer.create(name, 1)
        writer.train(name, X)
        writer.snapshot(name, "prod")
        assert reader.forward(name, X, training=False, snapshot="prod")[1] == 1
        for call, code in [
            (lambda: stranger.get(name), "unauthenticated"),
            (lambda: reader.train(name, X), "insufficient_scope"),
            (lambda: writer.rollback(name, 0), "insufficient_scope"),
        ]:
            with pytest.raises(AccessDenied) as raised:
                call()
            assert raised.value.code == code


def test_a_malformed_key_is_not_quoted():
    with pytest.raises(InvalidInput) as raised:
        Client(api_key="hunter2\nmore")
    assert "hunter2" not in str(raised.value)


def test_commands_take_the_key_from_the_environment(keyed, tmp_path, monkeypatch, capsys):
    def run(key, *arguments):
        monkeypatch.setenv("BN_API_KEY", key)
        return main([*map(str, arguments), "--url", keyed.url]), capsys.readouterr().err

    name = unique_name()
    torch.save(torch.nn.BatchNorm1d(2).state_dict(), tmp_path / "in.pt")
    assert run("writer", "import", tmp_path / "in.pt", "--prefix", name) == (0, "")
    assert run("writer", "snapshot", name, "prod") == (0, "")
    assert run("boss", "rollback", name, "prod") == (0, "")
    for command in (["layers"], ["show", name], ["export", "--prefix", name, "-o", tmp_path / "out.pt"]):
        assert run("reader", *command) == (0, "")
    status, message = run("hunter2", "layers")
    assert status == 1 and "BN_API_KEY" in message and "hunter2" not in message
    status, message = run("writer", "rollback", name, "prod")
    assert status == 1 and "scope admin" in message


def test_a_client_reads_its_own_writes_on_another_replica(server, keyed):
    with Proxy(server.url) as balancer, Client(balancer.url, "boss") as client:
        name = client.create(unique_name(), 1).name
        for _ in range(10):
            balancer.upstream = server.url
            made = client.observe(name, X)
            balancer.upstream = keyed.url
            assert client.forward(name, X, training=False)[1] == made
        client.delete(name)
        balancer.upstream = server.url
        with pytest.raises(NotFound, match="no layer"):
            client.get(name)
