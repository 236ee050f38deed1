"""The manual's commands run, its links lead somewhere, and its lists are complete."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from service.errors import STATUS
from service.settings import Settings
from tests.support.programs import require_program
from tests.support.server import Server, bnserve, environment

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_curl_lines(page, server):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines() if re.match("curl[^@]*$", line)]
    commands = [f"{line} --fail-with-body".replace(":8000", f":{server.port}") for line in lines]
    return [json.loads(subprocess.check_output(command, shell=True)) for command in commands]


def test_the_readmes_requests_give_its_answer_also_after_kill_9_and_the_manual_goes_on_from_there(tmp_path):
    require_program("curl")
    with Server(tmp_path) as server:
        *_, answer = run_curl_lines("README.md", server)
        assert answer == json.loads(blocks("README.md", "json")[0])
        server.restart()
        again = server.http.post("/v1/layers/features/infer", json={"data": [[3, 30, 300]]})
        assert again.json() == answer

        *_, pinned, rolled_back, promoted = run_curl_lines("docs/versions.md", server)
        assert (pinned, rolled_back["running_mean"], promoted["version"]) == (answer, [2, 20, 200], 3)
        for page in ("README.md", "docs/api.md", "docs/architecture.md"):
            [code] = blocks(page, "python")
            command = [sys.executable, "-c", code.replace(":8000", f":{server.port}")]
            assert subprocess.check_output(command, cwd=tmp_path, text=True).startswith("[[0. 0.")


@pytest.mark.parametrize("page", ["docs/drift.md", "docs/local.md", "docs/streams.md"])
def test_a_page_prints_what_it_shows(server, page):
    [code], [shown] = blocks(page, "python"), blocks(page, "text")
    command = [sys.executable, "-c", code.replace(":8000", f":{server.port}")]
    assert subprocess.check_output(command, text=True, env=environment(url=server.url)) == shown


def test_the_guide_to_incidents_prints_what_it_shows(tmp_path):
    page = "docs/incidents.md"
    subprocess.run([sys.executable, "-c", *blocks(page, "python")], cwd=tmp_path, check=True)
    with Server(tmp_path) as server:
        for command, shown in zip(blocks(page, "sh"), blocks(page, "text"), strict=False):
            arguments = command.replace("orders.csv", str(tmp_path / "orders.csv")).split()[1:]
            assert bnserve(*arguments, url=server.url).stdout == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_code_setting_and_page_is_listed():
    api, operations, readme = ((ROOT / p).read_text() for p in ("docs/api.md", "docs/operations.md", "README.md"))
    assert [code for code in STATUS if f"`{code}`" not in api] == []
    variables = [f"`BN_{name.upper()}`" for name, field in Settings.model_fields.items() if not field.exclude]
    assert [variable for variable in variables if variable not in operations] == []
    assert [page.name for page in PAGES if page.name != "README.md" and page.name not in readme] == []
