import json
from typing import NamedTuple

import pytest

from bn_cli import main
from tests.support.api import HttpLayer, unique_name


class Printed(NamedTuple):
    out: str
    err: str


class Commands:
    """The table commands for one new layer, in this process."""

    def __init__(self, url, layer, capfd):
        self._url, self.layer, self._capfd = url, layer, capfd

    def __call__(self, command, *arguments, status=0):
        found = main([command, self.layer.name, *map(str, arguments), "--url", self._url])
        printed = Printed(*self._capfd.readouterr())
        assert found == status, printed
        return printed

    def means(self, *arguments):
        """Fit, and return the file's own means."""
        return {c["column"]: c["mean"] for c in json.loads(self("fit", *arguments, "--json").out)["columns"]}

    def refusal(self, *arguments):
        """The one line of a first fit that fails, and so leaves no layer."""
        [line] = self("fit", *arguments, status=1).err.splitlines()
        assert self.layer.get().status_code == 404
        return line


@pytest.fixture
def cli(server, http, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Commands(server.url, HttpLayer(http, unique_name()), capfd)
