"""A pretrained network under `follow` and `watch`, against a server in real time."""

import os
import re
import subprocess
import sys
import threading
import time
import uuid
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import bn_client.torch
from benchmarks.models.footage import BUGS, normalized, video
from bn_client import Client
from bn_client.torch import follow, load, publish, recalibrate, watch
from tests.support.photos import network, photos, scene
from tests.support.programs import eventually
from tests.support.server import bnserve, environment

pytestmark = pytest.mark.slow


@contextmanager
def serving(model, frames):
    def serve():
        while not done.wait(0.2):
            model(frames[torch.randperm(len(frames))[:16]])

    done, thread = threading.Event(), threading.Thread(target=serve)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_a_bad_import_is_blamed_on_the_statistics_and_its_pasted_advice_ends_the_incident(server, tmp_path):
    torch.manual_seed(0)
    model, frames, name = network(), photos(256, seed=0), "served-model"
    good = {key: x.clone() for key, x in model.state_dict().items()}
    bad = good | {"blocks.1.0.bn1.running_var": good["blocks.1.0.bn1.running_var"] / 100}
    bad["blocks.3.0.bn2.running_var"] = 1.5 * good["blocks.3.0.bn2.running_var"]  # too slight to open an incident
    torch.save(bad, tmp_path / "bad.pt")
    variables = environment(url=server.url)
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}"
    with Client(server.url) as client:
        publish(model, client, name, baseline=frames.split(32))
        client.patch_alarm(name, model=True, step=2, learning=600)  # wrong statistics need no learning
        with follow(model, client, name), watch(model, client, name, source="cam7"), serving(model, frames):
            eventually(lambda: client.alarm(name, model=True).feeds)
            assert bnserve("import", tmp_path / "bad.pt", "--prefix", name, url=server.url).returncode == 0
            [incident] = eventually(lambda: client.incidents(name))
            assert (incident.kind, incident.source, incident.reasons) == ("statistics", None, ["statistics"])
            assert incident.channels[0].layer == f"{name}.blocks.1.0.bn1"
            subprocess.run(incident.advice[0].command, shell=True, env=variables, check=True, capture_output=True)
            eventually(lambda: [each.state for each in client.incidents(name)] == ["ended"], timeout=60)
    torch.testing.assert_close(model.state_dict(), good, rtol=0, atol=0)


@pytest.fixture
def site(server):
    """A published model, and a function that serves each camera's frames until something has happened."""
    model, name = network(), uuid.uuid4().hex

    def serve_until(condition, **cameras):
        def serve():
            for camera, frames in cameras.items():
                with watcher.source(camera):
                    model(frames())
            return condition()

        return eventually(serve, timeout=120)

    with Client(server.url) as client:
        publish(model, client, name, baseline=photos(256, seed=0).split(32))
        client.patch_alarm(name, model=True, step=2, learning=3600)
        with watch(model, client, name, interval=0.2) as watcher:
            yield client, model, name, serve_until


def follow_advice(incident, **given):
    [call] = re.findall(r"bn_client\.torch\.diagnose\(.*?\)", " ".join(each.text for each in incident.advice))
    return eval(call, {"bn_client": bn_client, **given})


def steps_pass(count):
    deadline = time.monotonic() + 2 * count
    return lambda: time.monotonic() > deadline


@pytest.mark.parametrize("bug", ["BGR", "no /255"])
def test_the_advice_for_a_lone_cameras_incident_ends_at_the_bugs_name(site, rng, bug):
    (client, model, name, serve_until), (cause, spoil) = site, BUGS[bug]
    client.patch_alarm(name, model=True, learning=20)

    def frames():
        return video(scene(0), 16, rng, sway=0.02)

    def of_the_input():
        return [each for each in client.incidents(name=name, open=True) if each.kind]

    serve_until(lambda: {x.state for x in client.alarm(name, model=True).feeds} == {"watching"}, cam7=frames)
    incident = serve_until(of_the_input, cam7=lambda: spoil(frames()))[0]
    found = follow_advice(incident, model=model, client=client, batches=[spoil(frames()) for _ in range(4)])
    assert (found.cause, "the past of cam7" in found.explanation) == (cause, True)


def test_new_cameras_are_watched_for_what_needs_no_history(site, rng):
    client, model, name, serve_until = site
    frozen = video(scene(0), 1, rng).expand(16, -1, -1, -1)
    cameras = {f"good{n}": lambda n=n: video(scene(n % 2), 16, rng, light=0.3 + n / 4) for n in range(4)} | {
        "frozen": lambda: frozen,
        "covered": lambda: normalized(0.05 + torch.randn(16, 3, 64, 64) / 255),
        "nan": lambda: frozen * torch.nan,
        "raw": lambda: BUGS["no /255"][1](video(scene(1), 16, rng)),
    }
    serve_until(lambda: len(client.incidents(name=name)) >= 4, **cameras)
    serve_until(steps_pass(2), **cameras)
    incidents = {each.source: each for each in client.incidents(name=name)}
    reasons = {"frozen": ["stuck"], "covered": ["stuck"], "nan": ["missing"], "raw": ["mean"]}
    assert {source: each.reasons for source, each in incidents.items()} == reasons
    batches = [cameras["raw"]() for _ in range(2)]
    assert follow_advice(incidents["raw"], model=model, client=client, batches=batches).cause == "scaling"


def test_train_mode_warns_and_is_the_models_fault_until_its_advice_is_followed(site, rng):
    client, model, name, serve_until = site
    cameras = {"cam1": lambda: photos(16, seed=rng.integers(1000))}
    model.train()
    with pytest.warns(UserWarning, match="train mode"):
        [incident] = serve_until(lambda: client.incidents(name=name), **cameras)
    assert (incident.kind, incident.source, "train mode" in incident.summary) == ("statistics", None, True)
    assert "model.eval(), and then bn_client.torch.load" in incident.advice[0].text
    model.eval()
    serve_until(steps_pass(5), **cameras)
    assert [each.state for each in client.incidents(name=name)] == ["open"]
    load(model, client, name)
    serve_until(lambda: not client.incidents(name=name, open=True), **cameras)
    with warnings.catch_warnings(action="error"):
        recalibrate(model, photos(64, seed=1), force=True)
        serve_until(steps_pass(3), **cameras)
    assert len(client.incidents(name=name)) == 1


@pytest.mark.parametrize("tag", [None, "prod"])
def test_promoting_recalibrated_statistics_and_undoing_that_open_nothing(server, tag):
    torch.manual_seed(0)
    model, candidate, frames, name = network(), network(), photos(256, seed=0), uuid.uuid4().hex
    recalibrate(candidate, frames, force=True)
    with Client(server.url) as client:
        publish(model, client, name, snapshot="previous", baseline=frames.split(32))
        client.snapshot_model(name, "prod")
        client.patch_alarm(name, model=True, step=2, learning=20)
        watched = {"snapshot": tag, "interval": 0.2}
        with (
            follow(model, client, name, **watched) as follower,
            watch(model, client, name, **watched),
            serving(model, frames),
        ):
            eventually(lambda: {x.state for x in client.alarm(name, model=True).feeds} == {"watching"}, timeout=90)
            publish(candidate, client, name, snapshot="prod", baseline=frames.split(32))
            eventually(steps_pass(6), timeout=60)
            assert [each.summary for each in client.incidents(name)] == []
            if tag:
                client.snapshot_model(name, tag, source="previous", replace=True)
            else:
                client.rollback_model(name, "previous")
            eventually(steps_pass(6), timeout=60)
        assert (follower.updates, [each.summary for each in client.incidents(name)]) == (2, [])
