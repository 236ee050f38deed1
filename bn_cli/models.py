"""`bnserve show`, `snapshot`, `rollback` and `delete` with `--model`: all the layers under a name, at once."""

import argparse

from bn_cli.connection import connect
from bn_cli.display import counted, print_json, print_line, print_table
from bn_cli.failure import Failure

_MEANINGS = {
    "input": "DRIFTED: the input has shifted (sensor, light or preprocessing)",
    "content": "DRIFTED: only the deep layers moved (other subjects)",
    None: "DRIFTED: see the layers",
}


def run(arguments: argparse.Namespace) -> None:
    given = vars(arguments)
    numbered = [given.get("version"), given.get("if_version"), given.get("target")]
    if any(isinstance(value, int) for value in numbered):
        raise Failure("each layer of a model has its own versions, so --model takes tags and no version number")
    {"show": _show, "snapshot": _snapshot, "rollback": _rollback, "delete": _delete}[arguments.command](arguments)


def _show(arguments: argparse.Namespace) -> None:
    with connect(arguments) as client:
        model = client.get_model(arguments.name, snapshot=arguments.snapshot)
        if arguments.json:
            print_json(model.document)
            return
        tags, drift = client.model_snapshots(model.name), client.model_drift(model.name, snapshot=arguments.snapshot)
    verdict = _MEANINGS[drift.kind] if drift.drifted else "none"
    traffic = f"{counted(drift.samples, 'sample')} in {drift.window} s"
    print_line(f"{model.name}, {counted(len(model.layers), 'layer')}")
    print_line(f"snapshots  {', '.join(held.tag for held in tags) or 'none'}")
    print_line(f"drift      {f'{verdict}, from {traffic}' if drift.samples else f'no inference in {drift.window} s'}")
    for source in (each for each in drift.sources if each.drifted):
        print_line(f"source     {source.source}: {_MEANINGS[source.kind]}")
    print_line()
    scores = {layer.name: layer.score for layer in drift.layers}
    rows = [[x.name, x.version, len(x.running_mean), scores.get(x.name)] for x in model.layers]
    print_table(["name", "version", "channels", "median drift"], rows, text_columns={"name"})


def _snapshot(arguments: argparse.Namespace) -> None:
    with connect(arguments) as client:
        held = client.snapshot_model(arguments.name, arguments.tag, source=arguments.source, replace=arguments.replace)
    if arguments.json:
        print_json({"name": arguments.name, **held.document})
    else:
        print_line(f"Snapshot {held.tag} of {arguments.name} holds {counted(held.layers, 'layer')}.")


def _rollback(arguments: argparse.Namespace) -> None:
    with connect(arguments) as client:
        model = client.rollback_model(arguments.name, arguments.target)
    if arguments.json:
        print_json(model.document)
    else:
        print_line(f"The layers of {model.name} now have the state of snapshot {arguments.target}. No tag has moved.")


def _delete(arguments: argparse.Namespace) -> None:
    with connect(arguments) as client:
        client.delete_model(arguments.name, arguments.force)
    if arguments.json:
        print_json({"name": arguments.name, "deleted": True})
    else:
        print_line(f"Deleted all the layers of {arguments.name}.")
