"""The OpenAPI document, held against the server."""

import subprocess
import sys

import jsonschema_rs
import pytest

from tests.support.api import HttpLayer, ok
from tests.support.server import Server


def test_every_example_works_and_every_answer_fits_its_schema(http, new_layer):
    document = ok(http.get("/openapi.json")).json()
    new_layer(3, name="features")
    for template, methods in document["paths"].items():
        for method, operation in methods.items():
            if "{id}" in template or template.endswith(("/fit", "/traffic", "/deliveries")):
                continue  # they need an incident or a file, and tests/alarm holds their answers against the document
            keyed = "by_key" in operation["operationId"]
            layer = new_layer(feature_names=["a", "b", "c"], missing="skip") if keyed else new_layer(3)
            if "/streams" in template:
                ok(layer.post("observe", [[1, 2, 3]] * 2, **{"stream": "s", "from": 0, "to": 2}))
            ok(layer.post("infer", [[1, 2, 3]]))
            if template.endswith("/baseline"):
                ok(layer.put_baseline({"data": [[1, 2, 3]] * 30}))
            if (method, template) not in [("delete", "/v1/layers/{name}"), ("delete", "/v1/models/{model}")]:
                ok(layer.put("snapshots/prod"), 201)
            request = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            example = request.get("example") or request.get("schema", {}).get("examples", [None])[0]
            steps = {"name": layer.name, "model": layer.name, "tag": "prod", "version": "prod", "stream": "s"}
            query = "?key=sensor" * keyed + "?source=cam" * (template == "/v1/models/{model}/moments")
            response = http.request(method, template.format(**steps) + query, json=example)
            assert response.is_success, (method, template, response.text)
            assert operation["description"]
            assert ("Scope: " in operation["description"]) == ("security" in operation)
            declared = {name.lower() for name in operation["responses"][str(response.status_code)]["headers"]}
            assert {"x-request-id", "bn-version"} & {*response.headers} <= declared, template
            if response.content:
                media_type = response.headers["Content-Type"].partition(";")[0]
                schema = operation["responses"][str(response.status_code)]["content"][media_type]["schema"]
                body = response.json() if media_type == "application/json" else response.text
                jsonschema_rs.validate({**schema, "components": document["components"]}, body)


@pytest.mark.slow
def test_schemathesis_finds_no_500_and_no_undocumented_answer(tmp_path):
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.name" = "features"\n')
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    checks += ",response_headers_conformance"
    with Server(tmp_path) as server:
        layer = HttpLayer.create(server.http, 3, "features")
        ok(layer.put("snapshots/keeps-the-layer"), 201)
        arguments = ["--checks", checks, "--phases", "examples,fuzzing", "--max-examples", "15", "--seed", "0"]
        result = subprocess.run(
            [
                sys.executable,
                "-m",
                "schemathesis.cli",
                "run",
                f"{server.url}/openapi.json",
                *arguments,
                "--exclude-operation-id",
                "delete_layer",
                *("--exclude-operation-id-regex", "^(fit|traffic|check_delivery)$"),  # it cannot write safetensors
                "--suppress-health-check",
                "all",
            ],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    assert "passed" in result.stdout
