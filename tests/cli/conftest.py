import pytest

from bn_cli import main
from tests.support.api import unique_name


@pytest.fixture
def prefix():
    return unique_name("model")


@pytest.fixture
def run(server, prefix, capsys):
    """A command's output or, if it has to fail, its one line. `notes` has a part of each line beside the output."""

    def run(*arguments, fails=False, notes=()):
        status = main([*map(str, arguments), "--prefix", prefix, "--url", server.url])
        out, err = capsys.readouterr()
        assert (status, len(err.splitlines())) == (fails, fails + len(notes)), err
        assert all(note in err for note in notes), err
        return err if fails else out

    return run


@pytest.fixture
def stored(http, prefix):
    return lambda: [layer["name"] for layer in http.get("/v1/layers", params={"prefix": prefix}).json()["layers"]]
