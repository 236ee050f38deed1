import json
import os
import subprocess

import numpy as np
import pytest

from bn_cli import main
from tests.support.api import ok, unique_name
from tests.support.programs import eventually, free_port
from tests.support.server import BNSERVE, bnserve, environment

X = np.array([[1.0, 10.0], [3.0, 30.0], [5.0, 50.0]])


@pytest.fixture
def run(server, capsys):
    """A command's output or, if it has to fail, its one line."""

    def run(*arguments, fails=False):
        status = main([*map(str, arguments), "--url", server.url])
        out, err = capsys.readouterr()
        assert (status, len(err.splitlines())) == (fails, fails), err
        return err if fails else out

    return run


@pytest.fixture
def layer(new_layer):
    layer = new_layer(feature_names=["age", "income"], averaging="exact")
    ok(layer.post("observe", X))
    return layer


def rows(output):
    return [line.split() for line in output.splitlines()]


def test_layers_lists_whole_names(run, new_layer):
    prefix = unique_name()
    names = [new_layer(2, f"{prefix}.{end}").name for end in ("a", "b" * 150)]
    table = rows(run("layers", "--prefix", prefix))
    assert [row[:4] for row in table] == [["name", "version", "channels", "averaging"]] + [
        [name, "0", "2", "ema"] for name in names
    ]
    assert [summary["name"] for summary in json.loads(run("layers", "--prefix", prefix, "--json"))] == names
    assert "No layer" in run("layers", "--prefix", prefix + "x")


def test_show_gives_statistics_snapshots_and_drift(run, layer):
    ok(layer.put("snapshots/prod"), 201)
    output = run("show", layer.name)
    assert rows(output)[-2:] == [["age", "3", "2", "1", "0", "3"], ["income", "30", "20", "1", "0", "3"]]
    assert "prod (version 1)" in output and "averaging=exact" in output and "no inference" in output
    ok(layer.post("infer", np.tile(X + np.array([0, 500]), (50, 1))))
    eventually(lambda: "DRIFTED: score 25 at channel income" in run("show", layer.name))
    assert json.loads(run("show", layer.name, "--json")) == layer.document()
    assert json.loads(run("show", layer.name, "--version", 0, "--json"))["running_mean"] == [0, 0]


def test_show_shortens_a_wide_layer(run, new_layer):
    name = new_layer(40, affine=False).name
    assert "and 8 more" in run("show", name)
    assert rows(run("show", name, "--all"))[-1] == ["39", "0", "1", "0"]


def test_names_stay_text(run, new_layer):
    names = ["[bold red]x[/]", "[/oops]", ":smile:", "\x1b[2J\x9b\u202e", "two\nlines", "größe"]
    layer = new_layer(feature_names=names)
    output = run("show", layer.name)
    for shown in [*names[:3], r"\x1b[2J\x9b\u202e", r"two\nlines", "größe"]:
        assert f"\n{shown} " in output
    assert run("show", layer.name, "--json").isascii()
    assert "\x1b" not in run("show", "\x1b[2J", fails=True)


def test_promote_and_roll_back(run, layer):
    assert "holds version 1" in run("snapshot", layer.name, "prod")
    ok(layer.post("observe", X + 1000))
    assert run("snapshot", layer.name, "prod", fails=True).endswith("; --replace moves it\n")
    assert "now at version 3" in run("rollback", layer.name, "prod")
    assert layer.document()["running_mean"] == [3, 30]
    assert json.loads(run("rollback", layer.name, 2, "--json"))["running_mean"] == [503, 530]
    assert json.loads(run("snapshot", layer.name, "previous", "--from", "prod", "--json"))["version"] == 1
    run("snapshot", layer.name, "prod", "--version", 3, "--replace")
    assert "version 3, 2 channels" in run("show", layer.name, "--snapshot", "prod")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["rollback", "absent"], "no snapshot 'absent'"),
        (["rollback", 99], "not yet 99"),
        (["rollback", 0, "--if-version", 0], "is at version 1"),
        (["snapshot", "123"], "digits alone"),
        (["snapshot", "a/b"], "'/'"),
        (["show", "--version", -1], "version"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(run, layer, arguments, cause):
    assert cause in run(arguments[0], layer.name, *arguments[1:], fails=True)
    assert layer.document()["version"] == 1


def test_a_server_that_is_down():
    url = f"http://127.0.0.1:{free_port()}"
    result = bnserve("layers", url=url)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith(f"bnserve: cannot reach {url}") and result.stderr.count("\n") == 1


def test_a_reader_that_has_left_is_no_error(server, layer):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*BNSERVE, "show", layer.name]
    result = subprocess.run(command, env=environment(url=server.url), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


def test_delete_spares_snapshots_unless_forced(run, layer):
    run("snapshot", layer.name, "prod")
    assert run("delete", layer.name, fails=True).endswith("or use --force\n")
    assert run("delete", layer.name, "--force") == f"Deleted {layer.name}.\n"
    assert layer.get().status_code == 404


def test_a_layer_alone_names_the_rest_of_its_model(run, server, layer, new_layer, capsys):
    key, commands = (
        new_layer(1, f"{layer.name}.north"),
        [["snapshot", "prod"], ["rollback", "0"], ["delete", "--force"]],
    )
    for command, argument in commands:
        assert main([command, layer.name, argument, "--url", server.url]) == 0
        assert f"{key.name}. `bnserve {command} --model`" in capsys.readouterr().err
    for command, argument in [*commands, ["show", "--all"]]:
        assert "a model of 1 layer; give --model" in run(command, layer.name, argument, fails=True)
    assert key.get().status_code == 200
