"""No route that takes a body outgrows the in-flight budget."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.api import SAFETENSORS, HttpLayer, ok
from tests.support.large_bodies import BODIES, NESTED, measured_table, whole_model
from tests.support.server import Server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they read /proc")

MIB = 1 << 20
BUDGET = 128 * MIB
BESIDE = 64 * MIB  # each socket's next read, the allocator's reserve, and the layers that the writes leave
AT_ONCE = 16
SHRINKING = 0.8  # from a body that is refused for its size to the next that is tried


def operations(http):
    """The method and the path of each operation that takes a body."""
    return {
        entry["operationId"]: (method, path)
        for path, entries in ok(http.get("/openapi.json")).json()["paths"].items()
        for method, entry in entries.items()
        if "requestBody" in entry
    }


def memory(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) << 10


def growth(server, operation, body):
    """How far the server's memory rises under the largest such body that it accepts, alone and then 16 at once."""
    method, path = operations(server.http)[operation]
    url = path.format(name="m", model="m", tag="t", version=0, id=1) + f"?{body.query}"
    if operation != "create_layer":
        names = {"feature_names": [f"c{at}" for at in range(body.width)]} if "key=" in body.query else {}
        ok(server.http.put("/v1/layers/m", json={"num_features": body.width, "averaging": "exact"} | names), 201)
    if body.members:
        ok(server.http.put("/v1/models/m", content=whole_model(body.members, body.width)))

    def send(content):
        pieces = (content[start : start + MIB] for start in range(0, len(content), MIB))  # httpx is slow with one
        headers = {"Content-Type": body.media_type, "Content-Length": str(len(content))}
        return server.http.request(method, url, content=pieces, headers=headers)

    send(body.make(1))  # it may load a library
    if operation == "create_layer":
        server.http.delete("/v1/layers/m")
    idle, size = memory(server, "VmRSS"), body.most
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
    while (alone := send(content := body.make(size))).status_code in (409, 413):
        size = int(size * SHRINKING)
    assert alone.is_success or (body is NESTED and alone.is_client_error), alone.text
    with ThreadPoolExecutor(AT_ONCE) as callers:
        statuses = {answer.status_code for answer in callers.map(send, [content] * AT_ONCE)}
    assert statuses <= {alone.status_code, 200, 503}
    return memory(server, "VmHWM") - idle


def test_every_route_that_takes_a_body_is_tried(http):
    assert operations(http).keys() == BODIES.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operation", "body"),
    [pytest.param(name, body, id=f"{name}, {body.label}") for name, own in BODIES.items() for body in own]
    + [pytest.param(name, NESTED, id=f"{name}, nested") for name in ["reset", "moments", "infer", "v2_infer"]],
)
def test_a_route_stays_within_the_budget(tmp_path, operation, body):
    with Server(tmp_path, max_inflight_bytes=BUDGET) as server:
        assert growth(server, operation, body) < BUDGET + BESIDE


@pytest.mark.slow
@pytest.mark.parametrize(("width", "sampled"), [(256, 1), (8, 32)])
def test_reports_of_ever_new_keys_do_not_pile_up(tmp_path, width, sampled):
    with Server(tmp_path, max_inflight_bytes=2 * BUDGET) as server:
        layer, idle = HttpLayer.create(server.http, width), memory(server, "VmRSS")
        for report in range(AT_ONCE):
            ok(layer.post("traffic", measured_table(width, 2500, sampled=sampled, label=f"{report}-"), SAFETENSORS))
        assert memory(server, "VmHWM") - idle < 2 * BUDGET
