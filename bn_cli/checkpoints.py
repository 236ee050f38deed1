"""`bnserve import` and `export`: a model's BatchNorm layers, from a checkpoint and to one."""

import argparse
from pathlib import Path

from bn_cli.connection import add_connection_flags, connect
from bn_cli.display import add_json_flag, counted, print_json, print_line, print_table


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    importing = commands.add_parser(
        "import",
        help="store a checkpoint's BatchNorm layers",
        description="Store each BatchNorm layer of a checkpoint as PREFIX.module.path. "
        "A checkpoint holds neither eps nor momentum: give them if the model does not use PyTorch's defaults.",
    )
    importing.add_argument("checkpoint", metavar="CHECKPOINT", type=Path, help="A safetensors or PyTorch file.")
    importing.add_argument("--eps", type=float, default=1e-5, metavar="X", help="Default: 1e-5.")
    importing.add_argument(
        "--momentum", type=momentum, default=0.1, metavar="X", help="`none` for a cumulative average. Default: 0.1."
    )
    importing.add_argument("--key", help="Which of a file's several state dicts to read, such as `model_ema`.")
    importing.set_defaults(run=_import)

    exporting = commands.add_parser(
        "export",
        help="write layers as a checkpoint",
        description="Write the layers PREFIX.* as a state dict, for load_state_dict(strict=False).",
    )
    exporting.add_argument(
        "-o", "--output", required=True, type=Path, metavar="FILE", help="*.safetensors, or else PyTorch's format."
    )
    exporting.add_argument("--snapshot", metavar="TAG", help="Export this snapshot of every layer.")
    exporting.set_defaults(run=_export)

    for parser in (importing, exporting):
        parser.add_argument("--prefix", required=True, help="The model's name, with which its layers' names start.")
        add_connection_flags(parser)
        add_json_flag(parser)


def momentum(text: str) -> float | None:
    """argparse puts this function's name in its message."""
    return None if text.lower() in ("none", "null") else float(text)


def _import(arguments: argparse.Namespace) -> None:
    from bn_cli.checkpoint_files import read_state_dict
    from bn_client.torch.state_dicts import upload

    key, state_dict = read_state_dict(arguments.checkpoint, arguments.key)
    with connect(arguments) as client:
        layers = upload(client, state_dict, arguments.prefix, eps=arguments.eps, momentum=arguments.momentum)
    if arguments.json:
        print_json([{"name": x.name, "version": x.version, "num_features": len(x.running_mean)} for x in layers])
        return
    rows = [[x.name, x.version, len(x.running_mean), x.num_batches_tracked] for x in layers]
    print_table(["name", "version", "channels", "batches"], rows, text_columns={"name"})
    print_line(
        f"Imported {counted(len(layers), 'layer')} from {arguments.checkpoint}{f' (under {key!r})' if key else ''}, "
        f"with eps {arguments.eps} and momentum {arguments.momentum}."
    )


def _export(arguments: argparse.Namespace) -> None:
    from bn_cli.checkpoint_files import write_state_dict
    from bn_client.torch.entries import batchnorm_paths
    from bn_client.torch.state_dicts import download

    with connect(arguments) as client:
        tensors = download(client, arguments.prefix, snapshot=arguments.snapshot)
    write_state_dict(tensors, arguments.output)
    modules = batchnorm_paths(tensors)
    if arguments.json:
        print_json({"file": str(arguments.output), "modules": modules})
    else:
        print_line(f"Exported {counted(len(modules), 'layer')} to {arguments.output}.")
