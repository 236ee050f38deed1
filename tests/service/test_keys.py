import asyncio
import re

import httpx
import pytest
from fastapi import APIRouter

from bn_engine import SetupError
from service import app as application
from service.http.access import Guard
from service.http.keys import Access
from service.settings import Settings
from tests.support.api import ok, refused
from tests.support.postgres import PASSWORD
from tests.support.programs import free_port
from tests.support.server import Server, bnserve

KEYS = {"read": "secret-r", "write": "secret:w", "admin": "secret-a"}
OPEN = {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"}
LAYER = "/v1/layers/{name}"
MODEL = "/v1/models/{model}"
WRITE = {
    ("put", LAYER),
    ("put", f"{LAYER}/state"),
    ("put", f"{LAYER}/baseline"),
    ("put", f"{LAYER}/snapshots/{{tag}}"),
    ("post", "/v1/moments"),
    ("post", "/v1/incidents/{id}/accept"),
    ("put", MODEL),
    ("post", f"{MODEL}/observe"),
    ("put", f"{MODEL}/snapshots/{{tag}}"),
    *(("post", f"{LAYER}/{route}") for route in ("train", "observe", "moments", "step", "fit", "deliveries")),
}
READ = {("post", f"{LAYER}/{route}") for route in ("infer", "inverse", "backward", "compare", "traffic")}
READ |= {("post", f"{MODEL}/{route}") for route in ("compare", "infer")}


@pytest.fixture(scope="module")
def keyed(tmp_path_factory, postgres):
    directory = tmp_path_factory.mktemp("keyed")
    (directory / "keys").write_text(f"\ufeff# operators\r\n{KEYS['admin']}:admin\r\n\r\n")
    with Server(
        directory,
        store=postgres.new_database(),
        api_keys=f"{KEYS['read']}:read, {KEYS['write']}:write",
        api_keys_file=directory / "keys",
        allowed_origins="https://tools.example/",
        log_level="debug",
    ) as server:
        yield server


def bearer(scope):
    return {"Authorization": f"Bearer {KEYS[scope]}"}


def weakest_key_for(http, method, path):
    url = re.sub(r"\{\w+\}", "absent", path) + "?key=k" * (path in (f"{MODEL}/observe", f"{MODEL}/infer"))
    for scope, headers in ((None, {}), *((scope, bearer(scope)) for scope in KEYS)):
        status = http.request(method, url, headers=headers).status_code
        if status not in (401, 403):
            return scope
        assert status == (403 if scope else 401)
    return "none"


def test_every_route_needs_exactly_its_scope(keyed):
    for path, methods in keyed.http.get("/openapi.json").json()["paths"].items():
        for method in methods:
            if path in OPEN:
                expected = None
            elif method == "get" or path.startswith("/v2") or (method, path) in READ:
                expected = "read"
            else:
                expected = "write" if (method, path) in WRITE else "admin"
            assert weakest_key_for(keyed.http, method, path) == expected, (method, path)


@pytest.mark.parametrize(
    ("method", "path", "scope"),
    [
        ("post", "/v1/moments?mode=infer", "read"),
        ("post", f"{LAYER}/moments?mode=infer", "read"),
        ("put", f"{LAYER}/snapshots/a?replace=true", "admin"),
        ("put", f"{LAYER}/snapshots/a?%72eplace=YES", "admin"),
        ("get", "/", None),
    ],
)
def test_a_query_can_change_the_scope(keyed, method, path, scope):
    assert weakest_key_for(keyed.http, method, path) == scope


@pytest.mark.parametrize("header", ["Bearer", "Bearer secret", "Bearer secret-r:read", "Basic secret-r", "secret-r"])
def test_a_wrong_key_learns_nothing(keyed, header):
    keyed.http.put("/v1/layers/known", json={"num_features": 1}, headers=bearer("write")).raise_for_status()
    response = keyed.http.get("/v1/layers/known", headers={"Authorization": header})
    refused(response, 401, "unauthenticated")
    assert response.headers["WWW-Authenticate"] == "Bearer"
    assert "BN-Version" not in response.headers


def test_an_allowed_origin_may_write_and_read_the_answer(keyed):
    origin = {"Origin": "https://tools.example"}
    ok(keyed.http.options("/v1/layers/page", headers=origin | {"Access-Control-Request-Method": "PUT"}))
    response = ok(keyed.http.put("/v1/layers/page", json={"num_features": 1}, headers=origin | bearer("write")), 201)
    assert response.headers["Access-Control-Allow-Origin"] == origin["Origin"]


def test_no_secret_reaches_the_log(keyed):
    for scope in KEYS:
        ok(keyed.http.get("/v1/layers", headers=bearer(scope)))
    log = keyed.log.read_text()
    assert '"path": "/v1/layers"' in log
    assert "secret" not in log
    assert PASSWORD not in log


@pytest.mark.parametrize("keys", ["secret", "secret:root", "secret:read,secret:admin", " , "])
def test_malformed_keys_stop_the_start_without_being_quoted(keys):
    with pytest.raises(SetupError) as refusal:
        Guard(Settings(api_keys=keys))
    assert "secret" not in str(refusal.value)


def test_an_empty_keys_file_does_not_open_the_server(tmp_path):
    (tmp_path / "keys").touch()
    with pytest.raises(SetupError, match="holds no key"):
        Guard(Settings(api_keys_file=tmp_path / "keys"))


def test_a_new_route_is_refused_until_it_declares_a_scope(tmp_path, monkeypatch):
    router = APIRouter()
    router.add_api_route("/v1/forgotten", lambda: "reached")
    monkeypatch.setattr(application, "ROUTERS", [*application.ROUTERS, router])
    app = application.create_app(Settings(store=str(tmp_path / "store.db"), api_keys="k:admin"))

    async def ask():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.get("http://app/v1/forgotten", headers={"Authorization": "Bearer k"})

    refused(asyncio.run(ask()), 403)


@pytest.mark.slow
def test_a_store_that_has_had_keys_is_not_served_without_them_by_accident(tmp_path, store):
    with Server(tmp_path, store=store, api_keys="root:admin"):
        assert bnserve("backup", tmp_path / "backup.db", store=store).returncode == 0
    assert bnserve("restore", tmp_path / "backup.db", store=tmp_path / "restored.db").returncode == 0
    with Server(tmp_path, store=store, allow_no_keys=True) as opened:
        ok(opened.http.get("/v1/layers"))
    for location, workers in ((store, 1), (store, 2), (tmp_path / "restored.db", 1)):
        start = bnserve("serve", store=location, workers=workers, port=free_port(), api_keys="")
        assert (start.returncode, "--allow-no-keys" in start.stderr.splitlines()[-1]) == (1, True)


def test_the_metrics_key_is_made_once_reads_only_and_turns_no_keys_on(tmp_path):
    file = tmp_path / "metrics_key"
    assert not Guard(Settings(metrics_key_file=file)).has_api_keys
    headers = {b"authorization": b"Bearer " + file.read_bytes()}
    assert Guard(Settings(metrics_key_file=file, api_keys="root:admin")).identify(headers, None).scope is Access.READ
    assert [*tmp_path.iterdir()] == [file]
