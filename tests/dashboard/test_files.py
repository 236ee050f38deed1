import re

import pytest

from tests.support.api import ok, refused


def test_the_page_may_load_and_call_nothing_but_its_own_server(http):
    page = ok(http.get("/"))
    directives = dict(part.strip().split(" ", 1) for part in page.headers["content-security-policy"].split(";"))
    assert directives["default-src"] == directives["frame-ancestors"] == "'none'"
    assert set(directives.values()) == {"'none'", "'self'", "'script'"}
    files = re.findall(r'"(static/[^"]+)"', page.text)
    media_types = {ok(http.get(file)).headers["content-type"].split(";")[0] for file in files}
    assert media_types == {"text/css", "text/javascript", "image/svg+xml"}


def test_an_unchanged_file_is_not_sent_again(http):
    held = {"If-None-Match": ok(http.get("/static/main.js")).headers["etag"]}
    assert ok(http.get("/static/main.js", headers=held), 304).content == b""
    assert ok(http.get("/static/api.js", headers=held)).content


@pytest.mark.parametrize("path", ["missing.js", "routes.py", "..%2Froutes.py"])
def test_only_the_dashboards_files_are_served(http, path):
    refused(http.get(f"/static/{path}"), 404, "route_not_found")
