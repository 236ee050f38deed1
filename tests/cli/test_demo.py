import subprocess
import time

import pytest

from tests.support.api import HttpLayer, ok, scrape, series, unique_name
from tests.support.programs import free_port
from tests.support.server import BNSERVE, Server, bnserve, environment


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server of its own, since other tests' layers would use up the metrics' label budgets."""
    with Server(tmp_path_factory.mktemp("demo")) as server:
        yield server


@pytest.fixture
def http(server):
    return server.http


def demo(server, prefix, shift_after, duration):
    return bnserve("demo", "--prefix", prefix, "--shift-after", shift_after, "--duration", duration, url=server.url)


@pytest.mark.slow
def test_a_unit_a_column_and_a_camera_go_wrong_and_a_second_run_starts_afresh(server, http):
    prefix = unique_name("demo")
    deliveries = HttpLayer(http, f"{prefix}.deliveries")
    first = demo(server, prefix, 0.5, 2)
    assert first.returncode == 0, first.stderr
    assert f"{deliveries.name} has drifted: courier_speed_kmh is" in first.stdout
    assert f"{prefix}.hidden: steady" in first.stdout
    assert f"{prefix}.kitchens: steady" in first.stdout
    channels = ok(deliveries.get("drift")).json()["channels"]
    assert [channel["name"] for channel in channels if channel["drifted"]] == ["courier_speed_kmh"]
    assert scrape(http)[series("bn_drifted", layer=deliveries.name)] == 1
    assert f"{prefix}.orders has drifted: customer_rating is" in first.stdout
    channels = HttpLayer(http, f"{prefix}.orders").drift()["channels"]
    assert {x["name"]: x["reasons"] for x in channels if x["drifted"]} == {"customer_rating": ["missing"]}
    assert f"{prefix}.doorcam: drifted in 1 of 6 sources: cam4 (input)" in first.stdout
    assert scrape(http)[series("bn_model_source_drifted", model=f"{prefix}.doorcam", source="cam4")] == 1

    second = demo(server, prefix, 60, 1)
    assert second.returncode == 0, second.stderr
    assert f"{deliveries.name}: steady over 256 rows" in second.stdout
    assert "drifted" not in second.stdout


@pytest.mark.slow
def test_the_bad_import_is_blamed_on_the_statistics(server):
    prefix = unique_name("demo")
    done = demo(server, prefix, 0, 14)
    assert "the statistics of channel" in done.stdout, done.stdout + done.stderr
    assert f"bnserve rollback {prefix}.doorcam prod --model" in done.stdout


@pytest.mark.slow
def test_a_write_key_is_enough_for_the_first_run(tmp_path):
    with Server(tmp_path, api_keys="writer:write") as server:
        done = bnserve("demo", "--shift-after", 0.5, "--duration", 2, url=server.url, api_key="writer")
    assert done.returncode == 0, done.stderr
    assert "needs a key with the scope admin" in done.stderr
    assert "demo.deliveries has drifted" in done.stdout


@pytest.mark.parametrize("name", ["kitchens", "doorcam.head"])
def test_a_layer_that_only_shares_the_name_is_left_alone(server, http, name):
    prefix = unique_name("demo")
    layer = HttpLayer.create(http, 3, f"{prefix}.{name}")
    before = layer.document()
    result = demo(server, prefix, 0, 0)
    assert result.returncode == 1
    assert f"{layer.name} exists and is not the demo's" in result.stderr
    assert layer.document() == before
    assert len(ok(http.get("/v1/layers", params={"prefix": prefix})).json()["layers"]) == 1


def test_without_a_server_it_says_so_in_one_line():
    result = bnserve("demo", url=f"http://127.0.0.1:{free_port()}")
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert "cannot reach" in line


@pytest.mark.parametrize("seconds", ["-1", "nan", "soon"])
def test_a_duration_must_be_seconds(seconds):
    result = bnserve("demo", f"--duration={seconds}")
    assert result.returncode == 2
    assert f"expected seconds, from 0 up, got '{seconds}'" in result.stderr


@pytest.mark.slow
def test_sigterm_pauses_the_alarms_as_sigint_does(server, http):
    prefix = unique_name("demo")
    command = [*BNSERVE, "demo", "--prefix", prefix, "--url", server.url, "--link", "https://shown.example"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as running:
        assert "Watch them at https://shown.example/\n" in running.stdout
        time.sleep(1)
        running.terminate()
        assert running.wait(60) == 130
    assert ok(http.get(f"/v1/layers/{prefix}.orders/alarm")).json()["paused_until"]
