"""`bnserve layers`, `show`, `snapshot`, `rollback` and `delete`."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from bn_cli import models
from bn_cli.connection import add_connection_flags, connect
from bn_cli.display import add_json_flag, cell, counted, print_json, print_line, print_note, print_table
from bn_cli.failure import Failure

if TYPE_CHECKING:
    from bn_client import Client, Drift, LayerInfo

_CHANNELS_SHOWN = 32


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    def add(name: str, run: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        add_connection_flags(parser)
        add_json_flag(parser)
        parser.set_defaults(run=run, command=name)
        return parser

    layers = add("layers", _layers, "list the layers")
    layers.add_argument("--prefix", default="", help="Only those whose names start with this.")

    show = add("show", _show, "show a layer's settings, statistics, snapshots and drift")
    show.add_argument("name", metavar="NAME")
    pin = show.add_mutually_exclusive_group()
    pin.add_argument("--snapshot", metavar="TAG", help="As this snapshot holds it.")
    pin.add_argument("--version", type=int, metavar="N", help="As it was at this version.")
    show.add_argument("--all", action="store_true", help=f"Every channel, not only the first {_CHANNELS_SHOWN}.")

    snapshot = add("snapshot", _snapshot, "keep a version of a layer under a tag")
    snapshot.add_argument("name", metavar="NAME")
    snapshot.add_argument("tag", metavar="TAG")
    source = snapshot.add_mutually_exclusive_group()
    source.add_argument("--version", type=int, metavar="N", help="Tag this version. Default: the current one.")
    source.add_argument("--from", dest="source", metavar="TAG", help="Tag the version that another tag holds.")
    snapshot.add_argument("--replace", action="store_true", help="Move the tag if it holds another version.")

    rollback = add("rollback", _rollback, "make an earlier version's state the layer's next version")
    rollback.add_argument("name", metavar="NAME")
    rollback.add_argument("target", metavar="TAG|VERSION", type=_tag_or_version)

    delete = add("delete", _delete, "delete a layer, with its versions and history")
    delete.add_argument("name", metavar="NAME")
    delete.add_argument("--force", action="store_true", help="Delete its snapshots too.")

    for parser in (show, snapshot, rollback, delete):
        parser.add_argument(
            "--model", dest="run", action="store_const", const=models.run, help="NAME is a model: take all its layers."
        )
    for parser in (snapshot, rollback, delete):
        parser.add_argument("--if-version", type=int, metavar="N", help="Fail unless the layer is at this version.")


def _tag_or_version(text: str) -> str | int:
    return int(text) if text.isascii() and text.isdigit() else text


@contextmanager
def _one_layer(arguments: argparse.Namespace, others_are: str | None = None) -> Iterator["Client"]:
    """A client for a command without --model. It says what became of the layers under the name, such as keys."""
    from bn_client import NotFound

    name = arguments.name
    with connect(arguments) as client:
        others = client.layers(f"{name}.") if others_are else []  # first, so that a change made never ends in failure
        try:
            yield client
        except NotFound as error:
            if error.code == "layer_not_found" and (others := others or client.layers(f"{name}.")):
                size = counted(len(others), "layer")
                raise Failure(f"{name!r} is not a layer, but a model of {size}; give --model") from None
            raise
    if others:
        print_note(
            f"{others_are}: {counted(len(others), 'layer')} under {name}, such as {others[0].name}. "
            f"`bnserve {arguments.command} --model` takes them all"
        )


def _delete(arguments: argparse.Namespace) -> None:
    with _one_layer(arguments, "not deleted") as client:
        client.delete(arguments.name, force=arguments.force, if_version=arguments.if_version)
    if arguments.json:
        print_json({"name": arguments.name, "deleted": True})
    else:
        print_line(f"Deleted {arguments.name}.")


def _layers(arguments: argparse.Namespace) -> None:
    with connect(arguments) as client:
        layers = client.layers(arguments.prefix)
    if arguments.json:
        print_json([layer.document for layer in layers])
    elif not layers:
        print_line(f"No layer's name starts with {arguments.prefix!r}." if arguments.prefix else "No layers yet.")
    else:
        print_table(
            ["name", "version", "channels", "averaging", "batches", "snapshots", "frozen", "updated"],
            [
                [
                    x.name,
                    x.version,
                    x.num_features,
                    x.averaging,
                    x.num_batches_tracked,
                    x.snapshots,
                    x.frozen,
                    x.updated_at,
                ]
                for x in layers
            ],
            text_columns={"name", "averaging", "frozen", "updated"},
        )


def _show(arguments: argparse.Namespace) -> None:
    pin = {"snapshot": arguments.snapshot, "version": arguments.version}
    with _one_layer(arguments) as client:
        layer = client.get(arguments.name, **pin)
        if arguments.json:
            print_json(layer.document)
            return
        snapshots, drift = client.snapshots(layer.name), client.drift(layer.name, **pin)
    settings = [
        f"{field}={cell(value)}"
        for field, value in layer.config.items()
        if value is not None and field not in ("num_features", "feature_names")
    ]
    print_line(f"{layer.name}, version {layer.version}, {counted(len(layer.running_mean), 'channel')}")
    print_line(f"updated    {cell(layer.updated_at)}")
    print_line(f"batches    {layer.num_batches_tracked}")
    print_line(f"settings   {' '.join(settings)}")
    print_line(f"snapshots  {', '.join(f'{held.tag} (version {held.version})' for held in snapshots) or 'none'}")
    print_line(f"drift      {_describe_drift(drift)}")
    print_line()
    _print_channels(layer, None if arguments.all else _CHANNELS_SHOWN)


def _describe_drift(drift: "Drift") -> str:
    if not drift.samples:
        return f"no inference in the last {drift.window} s"
    worst = max(drift.channels, key=lambda channel: (channel.drifted, channel.score or 0.0))
    reasons = f" ({', '.join(worst.reasons)})" if worst.reasons else ""
    verdict = "DRIFTED" if drift.drifted else "not beyond chance"
    return (
        f"{verdict}: score {worst.score or 0:.3g} at channel {worst.name or worst.index}{reasons}, "
        f"from {counted(drift.samples, 'sample')} in {drift.window} s against version {drift.reference_version}"
    )


def _print_channels(layer: "LayerInfo", most: int | None) -> None:
    channels = len(layer.running_mean)
    vectors = {"mean": layer.running_mean, "std": layer.running_var**0.5, "weight": layer.weight, "bias": layer.bias}
    columns = {
        "channel": layer.config["feature_names"] or range(channels),
        **{heading: vector.tolist() for heading, vector in vectors.items() if vector is not None},
        "count": layer.count.tolist(),
    }
    rows = list(zip(*columns.values(), strict=True))[:most]
    print_table([*columns], rows, text_columns={"channel"})
    if len(rows) < channels:
        print_line(f"... and {channels - len(rows):,} more; --all shows them")


def _snapshot(arguments: argparse.Namespace) -> None:
    with _one_layer(arguments, "not in the snapshot") as client:
        held = client.snapshot(
            arguments.name,
            arguments.tag,
            version=arguments.version,
            source=arguments.source,
            replace=arguments.replace,
            if_version=arguments.if_version,
        )
    if arguments.json:
        print_json({field: held.document[field] for field in ("name", "tag", "version", "tagged_at")})
    else:
        print_line(f"Snapshot {held.tag} of {arguments.name} holds version {held.version}.")


def _rollback(arguments: argparse.Namespace) -> None:
    with _one_layer(arguments, "not rolled back") as client:
        layer = client.rollback(arguments.name, arguments.target, if_version=arguments.if_version)
    if arguments.json:
        print_json(layer.document)
    else:
        kind = "snapshot" if isinstance(arguments.target, str) else "version"
        print_line(f"{layer.name} is now at version {layer.version}, with the state of {kind} {arguments.target}.")
