"""Clients that are generated from the OpenAPI document create a layer, train with a retry, pin a tag and infer."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyspark
import pytest

from tests.support.api import ok, unique_name
from tests.support.programs import require_program

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PRINTED = "true 1 2.0\n"  # the retry was replayed, the tag holds version 1, and (6 - 2) / √(2 + 2)


@pytest.fixture
def run(server, tmp_path):
    shutil.copytree(Path(__file__).with_name("generated"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "openapi.json").write_bytes(ok(server.http.get("/openapi.json")).content)

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    return run


def test_typescript(server, run):
    run(require_program("npm"), "install", "--ignore-scripts", "--no-audit", "--no-fund")
    run("node_modules/.bin/openapi-typescript", "openapi.json", "-o", "api.ts")
    run("node_modules/.bin/tsc", "--strict", "--target", "es2022", "--module", "nodenext", "caller.ts")
    assert run(require_program("node"), "caller.js", server.url, unique_name()) == PRINTED

    require_program("jq")
    run("sh", "-c", re.search("^jq .*", (ROOT / "docs/guides/layers.md").read_text(), re.MULTILINE)[0])
    run("node_modules/.bin/openapi-typescript", "any-tensor.json", "-o", "any-tensor.ts")
    run("node_modules/.bin/tsc", "--strict", "--target", "es2022", "--module", "nodenext", "records.ts")


def test_java(server, run, tmp_path):
    """With these options, the client needs only libraries that come with the generator and with Spark."""
    java, options = require_program("java"), "useSingleRequestParameter=true,openApiNullable=false,useJakartaEe=true"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "tools", "openapi-generator-cli==7.26.0")
    [generator] = tmp_path.glob("tools/*/*.jar")
    run(java, "-jar", generator, "generate", "-i", "openapi.json", "-g", "java", "--library", "native", "-p", options)
    [annotations] = Path(pyspark.__file__).parent.glob("jars/jakarta.annotation-api-*.jar")
    libraries = ("-cp", os.pathsep.join(map(str, ["classes", generator, annotations])))
    run(require_program("javac"), *libraries, "-sourcepath", "src/main/java", "-d", "classes", "Caller.java")
    assert run(java, *libraries, "Caller", server.url, unique_name()) == PRINTED
