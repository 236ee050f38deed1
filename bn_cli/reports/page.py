"""A report as one HTML file that loads nothing. It holds its data, and the dashboard's own scripts and styles."""

import base64
import hashlib
import html
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from bn_cli.display import print_note
from bn_cli.output_file import whole_output, writing

_STYLES = ("static/page.css", "static/tables.css", "static/charts/charts.css", "report/report.css")
_IMPORT = re.compile(r'(?<=from ")\.[\w./-]+(?=";)')


class Report(NamedTuple):
    script: str  # that draws it, under the dashboard's folder
    verdict: str
    is_alarming: bool
    facts: Sequence[str]  # under the verdict
    findings: Sequence[str]  # for a reader whose viewer runs no scripts, as many ticket systems' do
    data: Mapping[str, Any]


@contextmanager
def report_to(path: Path | None) -> Iterator[Callable[[Report], None] | None]:
    """Give a function that writes the report, or None without a path. A path that cannot be written fails at once."""
    if path is None:
        yield None
        return
    with whole_output(path) as draft:

        def write(report: Report) -> None:
            with writing(path):
                draft.write(_page(report).encode(errors="replace"))

        yield write
    print_note(f"the report is in {path}")


def _page(report: Report) -> str:
    modules = {name: _data_url(source) for name, source in _modules(report.script).items()}
    import_map = orjson.dumps({"imports": modules}).decode()
    style = "\n".join(_read(name) for name in _STYLES)
    policy = f"default-src 'none'; script-src data: {_digest(import_map)}; style-src {_digest(style)}; base-uri 'none'"
    data = orjson.dumps(report.data, option=orjson.OPT_SERIALIZE_NUMPY).decode()
    inert_data = data.replace("<", "\\u003c")  # so that no name can end the element
    return f"""<!doctype html>
<html lang="en" data-zone="UTC">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{html.escape(report.verdict)}</title>
<style>{style}</style>
</head>
<body>
<main>
<header>
<h1 class="{"bad" if report.is_alarming else ""}">{html.escape(report.verdict)}</h1>
{_paragraphs(report.facts)}
</header>
<div id="pictures">{_paragraphs([*report.findings, "Open this file in a browser to see its pictures."])}</div>
</main>
<script type="application/json" id="report">{inert_data}</script>
<script type="importmap">{import_map}</script>
<script type="module" src="{_data_url(f'import "{report.script}";')}"></script>
</body>
</html>
"""


def _paragraphs(texts: Sequence[str]) -> str:
    return "".join(f"<p>{html.escape(text)}</p>" for text in texts)


def _modules(entry: str) -> dict[str, str]:
    """Return a script and all that it imports. A data URL has no folder, so their imports become full names."""
    sources: dict[str, str] = {}
    waiting = [entry]
    while waiting:
        name = waiting.pop()
        if name in sources:
            continue
        source = _read(name)
        for relative in set(_IMPORT.findall(source)):
            imported = posixpath.normpath(posixpath.join(posixpath.dirname(name), relative))
            source = source.replace(f'from "{relative}";', f'from "{imported}";')
            waiting.append(imported)
        sources[name] = source
    return dict(sorted(sources.items()))


def _read(name: str) -> str:
    return files("service.dashboard").joinpath(name).read_text("utf-8")


def _data_url(script: str) -> str:
    return f"data:text/javascript;base64,{base64.b64encode(script.encode()).decode()}"


def _digest(inline: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"
