"""Server processes in real time: kills, replicas, an outage, and advice that is pasted into a shell."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from tests.support.api import HttpLayer, ok, scrape, series
from tests.support.feeder import Feeder
from tests.support.programs import eventually
from tests.support.server import Server, bnserve, environment

pytestmark = pytest.mark.slow


def rows(rng, shift=0):
    return lambda: rng.normal([100 + shift, 5], [10, 1], (100, 2))


def watched(http, name, **config):
    layer = HttpLayer.create(http, name=name, **{"feature_names": ["x", "y"], "missing": "skip"} | config)
    layer.set_alarm(step=2, learning=12)
    return layer


def states(layer):
    return [incident["state"] for incident in layer.incidents()]


@pytest.mark.parametrize(("kind", "replicas"), [("sqlite", 1), ("postgres", 2)])
def test_through_kills_an_incident_is_neither_lost_nor_doubled_and_downtime_opens_none(
    request, tmp_path, rng, kind, replicas
):
    store = request.getfixturevalue("postgres").new_database() if kind == "postgres" else tmp_path / "store.db"
    with ExitStack() as stack:
        servers = [stack.enter_context(Server(tmp_path, store=store)) for _ in range(replicas)]
        faulty, steady = (watched(servers[0].http, name) for name in ("faulty", "steady"))
        feeder = stack.enter_context(Feeder(servers, "faulty", rows(rng)))
        other = stack.enter_context(Feeder(servers, "steady", rows(np.random.default_rng(1))))
        eventually(lambda: faulty.is_watched() and steady.is_watched(), timeout=90)
        feeder.make = rows(rng, 40)
        [opened] = eventually(faulty.incidents)
        for server in servers:
            server.kill()
            time.sleep(5)
            server.start()
        for server in servers:
            assert scrape(server.http)[series("bn_incidents_open", name="faulty")] == 1
        feeder.make = rows(rng)
        eventually(lambda: states(faulty) == ["ended"], timeout=90)
        assert "x has risen" in faulty.incidents()[0]["summary"]
        assert (faulty.incidents()[0]["id"], steady.incidents()) == (opened["id"], [])
        other.make = lambda: None
        eventually(lambda: [each["reasons"][-1] for each in steady.incidents()] == ["silent"], timeout=90)


def test_an_outage_of_the_store_opens_nothing_and_resolves_nothing(postgres, tmp_path, rng):
    with Server(tmp_path, store=postgres.new_database()) as server:
        faulty, steady = (watched(server.http, name) for name in ("faulty", "steady"))
        with (
            Feeder([server], "faulty", rows(rng)) as feeder,
            Feeder([server], "steady", rows(np.random.default_rng(1))),
        ):
            eventually(lambda: faulty.is_watched() and steady.is_watched(), timeout=90)
            feeder.make = rows(rng, 40)
            eventually(lambda: scrape(server.http)[series("bn_incidents_open", name="faulty")])
            postgres.kill()
            try:
                time.sleep(8)
                assert scrape(server.http)[series("bn_incidents_open", name="faulty")] == 1
            finally:
                postgres.start()
            feeder.make = rows(rng)
            eventually(lambda: server.http.get("/v1/incidents").is_success)
            eventually(lambda: states(faulty) == ["ended"], timeout=90)
            assert steady.incidents() == []


def test_every_command_in_the_advice_works_when_pasted(server, http, rng):
    def paste(command):
        variables = environment(url=server.url)
        variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}"
        subprocess.run(command, shell=True, env=variables, check=True, capture_output=True)

    names = ['-it\'s $(not) a "command"', "y"]
    layers = {name: watched(http, f"pasted-{name}", feature_names=names) for name in ("accept", "mute", "back", "tag")}
    for layer in layers.values():
        ok(layer.put("state", {"running_mean": [100, 5], "running_var": [100, 1]}))
        ok(layer.put("snapshots/prod"), 201)
    with ExitStack() as stack:
        feeders = {
            name: stack.enter_context(
                Feeder(
                    [server],
                    layer.name,
                    rows(np.random.default_rng(1)),
                    **({"snapshot": "prod"} if name == "tag" else {}),
                )
            )
            for name, layer in layers.items()
        }
        eventually(lambda: all(layer.is_watched() for layer in layers.values()), timeout=90)
        for name in ("accept", "mute"):
            feeders[name].make = rows(np.random.default_rng(2), 40)
        for name in ("back", "tag"):
            ok(layers[name].put("state", {"running_mean": [0, 5]}))
        ok(layers["tag"].put("snapshots/prod", replace=True))
        eventually(lambda: all(layer.incidents() for layer in layers.values()))
        time.sleep(4)  # so that a whole step of the change has been seen
        for name, layer in layers.items():
            [incident] = layer.incidents()
            commands = [advice["command"] for advice in incident["advice"] if advice["command"]]
            paste(commands[name == "mute"])
        eventually(lambda: not any(layer.incidents(open=True) for layer in layers.values()))
        time.sleep(6)
        assert [states(layer) for layer in layers.values()] == [["accepted"], *[["ended"]] * 3]


def test_the_demo_keeps_a_daily_rhythm_quiet_while_its_faults_open_incidents(server, http):
    done = bnserve("demo", "--prefix", "minute", "--duration", 46, url=server.url)
    assert "minute.streets: 0 incidents in 5 days and nights" in done.stdout
    opened = ok(http.get("/v1/incidents", params={"prefix": "minute."})).json()["incidents"]
    assert sorted((each["name"], each["source"]) for each in opened) == [
        ("minute.deliveries", None),
        ("minute.doorcam", "cam4"),
        ("minute.orders", None),
    ]
    assert all(f"Incident {each['id']}: In " in done.stdout for each in opened)
