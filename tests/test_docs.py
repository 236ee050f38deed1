"""The manual's examples run, its links lead somewhere, and its lists are complete."""

import importlib
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from bn_client import Client
from service.errors import STATUS
from service.settings import Settings
from tests.support.programs import require_program
from tests.support.server import BNSERVE, Server, environment

ROOT = Path(__file__).parent.parent
MANUAL = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/*/*.md"))]
PAGES = [*MANUAL, "CHANGELOG.md", "CONTRIBUTING.md", "examples/README.md", "benchmarks/README.md"]

# A block that holds one of these texts is not run here.
NOT_RUN_HERE = (
    "make run",  # .ci/run runs it
    "docker compose",  # tests/compose/test_life.py pastes these blocks,
    "COMPOSE_FILE=",  # and this one
    "openapi.json",  # tests/service/test_generated_clients.py runs these programs
    "kubectl",  # needs a cluster
)

# The status 3 is a finding, and no failure. A line break parts one of curl's answers from the next.
SHELL = f"""
set -e
bnserve() {{ {shlex.join(BNSERVE)} "$@" || [ $? = 3 ]; }}
curl() {{ command curl --fail-with-body "$@"; echo; }}
"""


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def examples(page):
    """Each block's language and code, and the output that the page shows directly under it."""
    found = re.findall(r"```(sh|python)\n(.*?)```(?:\n\n```(?:text|json)\n(.*?)```)?", read(page), re.DOTALL)
    return [example for example in found if not any(text in example[1] for text in NOT_RUN_HERE)]


def run(examples, server, folder):
    """What each example prints, when all run in order in one new Python process."""
    require_program("curl")
    script = "import subprocess\n"
    for language, code, _ in examples:
        code = code.replace(":8000", f":{server.port}")
        script += code if language == "python" else f"subprocess.run(['bash', '-c', {SHELL + code!r}], check=True)\n"
        script += "print(end='\\f', flush=True)\n"
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=folder, env=environment(url=server.url), text=True, timeout=300
    )
    return output.split("\f")[:-1]


@pytest.mark.parametrize("page", [page for page in MANUAL if examples(page)])
def test_a_pages_examples_run_in_order_and_print_what_it_shows(tmp_path, page):
    with Server(tmp_path) as server:
        for (_, code, shown), output in zip(examples(page), run(examples(page), server, tmp_path), strict=True):
            assert output.endswith(shown), code


def test_the_readmes_answer_is_the_same_after_kill_9(tmp_path):
    with Server(tmp_path) as server:
        [output] = run(examples("README.md")[:1], server, tmp_path)
        server.restart()
        again = server.http.post("/v1/layers/features/infer", json={"data": [[3, 30, 300]]})
        assert again.json() == json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("page", [*PAGES, "benchmarks/models/README.md"])
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def unlisted(names, page):
    return [name for name in names if f"`{name}`" not in read(f"docs/reference/{page}.md")]


def test_every_code_setting_and_page_is_listed():
    assert unlisted(STATUS, "http") == []
    variables = [f"BN_{name.upper()}" for name, field in Settings.model_fields.items() if not field.exclude]
    assert unlisted(variables, "settings-and-metrics") == []
    assert [page for page in PAGES if page != "README.md" and f"({page})" not in read("README.md")] == []


def test_every_public_python_name_is_listed():
    for package in ("bn_client", "bn_client.sklearn", "bn_client.torch", "bn_client.onnx", "bn_engine"):
        assert unlisted(importlib.import_module(package).__all__, "python") == []
    assert unlisted([name for name in dir(Client) if not name.startswith("_")], "python") == []
