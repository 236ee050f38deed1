"""`bnserve import` and `export`: a model's BatchNorm layers, from a checkpoint and to one."""

import argparse
import json
import os
import signal
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from bn_cli.connection import add_connection_flags, connect
from bn_cli.display import add_json_flag, counted, print_json, print_line, print_note, print_table
from bn_cli.failure import Failure
from bn_cli.output_file import whole_output, writing

if TYPE_CHECKING:
    from bn_client import LayerInfo
    from bn_client.torch.state_dicts import Upload

_TORCH_SUFFIXES = ("", ".pt", ".pth", ".bin", ".ckpt", ".tar", ".pkl")
# The processor time that reading may take: many times what a sound file needs, so that only an endless loop meets it.
_BASE_SECONDS = 60
_BYTES_PER_SECOND = 1 << 20
_MOST_NAMED = 3
_EDITED = "the tensors have changed since the export, so the exported settings, names and counts are left out"


class _Contents(NamedTuple):
    uploads: list["Upload"]
    origin: str  # words on where their settings came from
    in_order: bool = True
    note: str | None = None
    repeats: dict[str, str] | None = None  # modules' further names, each with the first
    whole: bool | None = None  # of a file that `export` wrote: whether the model was put whole


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    importing = commands.add_parser(
        "import",
        help="store a checkpoint's BatchNorm layers",
        description="Store each BatchNorm layer of a model as PREFIX.module.path: all of them, or none. "
        "A PyTorch checkpoint holds neither eps nor momentum: give them if the model does not use the defaults.",
    )
    importing.add_argument("checkpoint", metavar="CHECKPOINT", type=Path, help="safetensors, PyTorch, ONNX or .keras.")
    unset = argparse.SUPPRESS
    importing.add_argument("--eps", type=float, default=unset, metavar="X", help="Default: 1e-5.")
    importing.add_argument(
        "--momentum", type=momentum, default=unset, metavar="X", help="`none` for a cumulative average. Default: 0.1."
    )
    importing.add_argument("--key", help="Which of a file's several state dicts to read, such as `model_ema`.")
    importing.set_defaults(run=_import)

    exporting = commands.add_parser(
        "export",
        help="write layers as a checkpoint",
        description="Write the layers PREFIX.* as they are at one moment. The suffix picks the format.",
    )
    exporting.add_argument(
        "-o",
        "--output",
        required=True,
        type=Path,
        metavar="FILE",
        help="*.safetensors, *.onnx, *.json, *.npz, or else PyTorch's format.",
    )
    exporting.add_argument("--snapshot", metavar="TAG", help="Export this snapshot of every layer.")
    exporting.add_argument(
        "--into", type=Path, metavar="MODEL.onnx", help="Write this model, with the layers set in it."
    )
    exporting.add_argument("--partial", action="store_true", help="With --into: accept a model that lacks some layers.")
    exporting.set_defaults(run=_export)

    for parser in (importing, exporting):
        parser.add_argument("--prefix", required=True, help="The model's name, with which its layers' names start.")
        add_connection_flags(parser)
        add_json_flag(parser)


def momentum(text: str) -> float | None:
    """argparse puts this function's name in its message."""
    return None if text.lower() in ("none", "null") else float(text)


def _import(arguments: argparse.Namespace) -> None:
    from bn_cli.checkpoints.onnx_files import is_onnx
    from bn_cli.checkpoints.torch_files import reading
    from bn_client.torch.state_dicts import send
    from bn_core.names import relative

    with reading(arguments.checkpoint, "cannot be read"):
        contents = _read_confined(arguments) if sys.platform == "linux" else _read(arguments)
    uploads, origin, in_order, note, repeats, whole = contents
    with (
        connect(arguments) as client,
        warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught,
    ):
        names = {layer.name for layer in client.layers(arguments.prefix)}
        earlier = {name for name in names if name.startswith(f"{arguments.prefix}.")}
        has_own_layer = arguments.prefix in names
        existing = {relative(arguments.prefix, name) for name in earlier} | ({""} if has_own_layer else set())
        # A layer's variance is fixed, and one that came from a checkpoint must still take its model's ONNX file.
        flexible = existing if whole is None and is_onnx(arguments.checkpoint) else set()
        sent = [_with_any_variance(item) if item.name in flexible else item for item in uploads]
        layers = send(client, arguments.prefix, sent, in_order=in_order, repeats=repeats, whole=whole is not False)
    for text in filter(None, [note, _other_variance(uploads, layers), *(str(warning.message) for warning in caught)]):
        print_note(text)
    others = earlier - {layer.name for layer in layers} - {f"{arguments.prefix}.{path}" for path in repeats or ()}
    if others:
        print_note(f"not in the file, and so unchanged: {counted(len(others), 'layer')}, such as {min(others)}")
    if arguments.json:
        print_json([{"name": x.name, "version": x.version, "num_features": len(x.running_mean)} for x in layers])
        return
    rows = [[x.name, x.version, len(x.running_mean), x.num_batches_tracked] for x in layers]
    print_table(["name", "version", "channels", "batches"], rows, text_columns={"name"})
    print_line(f"Imported {counted(len(layers), 'layer')} from {arguments.checkpoint}{origin}.")


def _with_any_variance(item: "Upload") -> "Upload":
    return item._replace(config={field: value for field, value in item.config.items() if field != "variance"})


def _other_variance(uploads: list["Upload"], layers: list["LayerInfo"]) -> str | None:
    """Return a note on the layers that would train otherwise than their file's framework does."""
    pairs = zip(uploads, layers, strict=True)
    names = [x.name for item, x in pairs if item.config.get("variance") not in (None, x.config["variance"])]
    if not names:
        return None
    return (
        f"ONNX trains with the biased variance, which {counted(len(names), 'existing layer')}, such as {names[0]}, "
        "will not. Inference is the same; to train alike, import under a new prefix"
    )


def _read_confined(arguments: argparse.Namespace) -> _Contents:
    """Reads in a child process with limits, since a damaged file can make a library loop, crash or fill the memory."""
    from bn_cli.checkpoints.torch_files import reading
    from bn_client.torch.state_dicts import Upload

    path, (source, sink) = arguments.checkpoint, os.pipe()
    if not (child := os.fork()):
        try:
            os.close(source)
            try:
                with reading(path, "cannot be read"):
                    _confine(path)
                    answer = json.dumps(_read(arguments), default=lambda array: array.tolist())
            except Failure as failure:
                answer = json.dumps(str(failure))
            with os.fdopen(sink, "w") as pipe:
                pipe.write(answer)
            os._exit(0)
        finally:
            os._exit(1)
    os.close(sink)
    with os.fdopen(source) as pipe:
        answer = pipe.read()
    if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        cause = signal.strsignal(-code) if code < 0 else f"status {code}"
        raise Failure(f"{path} is probably damaged: its reader was stopped ({cause})")
    if isinstance(result := json.loads(answer), str):
        raise Failure(result)
    uploads, *rest = result
    return _Contents([Upload(*fields) for fields in uploads], *rest)


def _confine(path: Path) -> None:
    """Limits this process to the memory and time that reading the file may take."""
    import resource

    import torch

    from bn_cli.checkpoints.torch_files import memory_allowance

    torch.set_num_threads(1)  # a thread pool does not survive a fork, and a new one would count as memory
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a library's last words would be a second line
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = {
        resource.RLIMIT_AS: mapped + memory_allowance(path),
        resource.RLIMIT_CPU: _BASE_SECONDS + path.stat().st_size // _BYTES_PER_SECOND,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        soft, hard = resource.getrlimit(kind)
        if soft == resource.RLIM_INFINITY or limit < soft:
            resource.setrlimit(kind, (limit, hard))


def _read(arguments: argparse.Namespace) -> _Contents:
    from bn_cli.checkpoints.keras_files import is_keras, keras_uploads
    from bn_cli.checkpoints.onnx_files import KEEP_BATCHNORM, OnnxModel, is_onnx
    from bn_cli.checkpoints.torch_files import find_state_dict, load_checkpoint, manifest_text
    from bn_client.torch.entries import has_own_order, second_names
    from bn_client.torch.state_dicts import uploads_of

    path, prefix, given = arguments.checkpoint, arguments.prefix, vars(arguments)
    if (keras := is_keras(path)) or is_onnx(path):
        if arguments.key is not None or given.keys() & {"eps", "momentum"}:
            raise Failure(f"{path} has each layer's own settings, so it takes no --eps, --momentum or --key")
        origin = ", each with its own eps, momentum and axis"
        if keras:
            return _Contents(keras_uploads(path, prefix), origin)
        model = OnnxModel(path)
        if (text := model.manifest_text()) and (exported := _as_exported(arguments, text, model.tensors())):
            return exported
        note = (
            f"{path} seems to have a BatchNorm folded into {counted(model.folded(), 'convolution')}, and those "
            f"statistics are gone. To get every layer, import the checkpoint, or {KEEP_BATCHNORM}"
        )
        return _Contents(model.uploads(prefix), origin, note=_EDITED if text else note if model.folded() else None)
    checkpoint = load_checkpoint(path)
    key, state_dict = find_state_dict(path, checkpoint, arguments.key)
    if (text := manifest_text(checkpoint)) and (exported := _as_exported(arguments, text, checkpoint)):
        return exported
    eps, momentum = given.get("eps", 1e-5), given.get("momentum", 0.1)
    uploads = uploads_of(state_dict, prefix, eps, momentum)
    origin = f"{f' (under {key!r})' if key else ''}, with eps {eps} and momentum {momentum}"
    repeats = second_names(state_dict)
    same = ", ".join(f"{path!r} is {first!r}" for path, first in list(repeats.items())[:_MOST_NAMED])
    note = f"a module with several names is one layer, under the first: {same}"
    return _Contents(
        uploads, origin, has_own_order(state_dict), _EDITED if text else note if repeats else None, repeats
    )


def _as_exported(arguments: argparse.Namespace, text: str, tensors: Any) -> _Contents | None:
    """Return the layers of a file that `export` wrote, unless its tensors have been edited since."""
    from bn_cli.checkpoints.manifest import Manifest

    manifest = Manifest.read(arguments.checkpoint, text)
    uploads = [*manifest.uploads(tensors)]
    for item in uploads:
        for flag in vars(arguments).keys() & {"eps", "momentum"}:
            if item.config[flag] != getattr(arguments, flag):
                own = f"{item.name or arguments.prefix!r} has {flag} {item.config[flag]}"
                raise Failure(f"{arguments.checkpoint} has each layer's own settings, and {own}; leave --{flag} out")
    return _Contents(uploads, ", each with its own settings and counts", whole=manifest.whole) if uploads else None


def _export(arguments: argparse.Namespace) -> None:
    from bn_cli.checkpoints.manifest import Manifest
    from bn_cli.checkpoints.onnx_files import OnnxModel, onnx_bytes
    from bn_cli.checkpoints.plain_files import as_keyed_table, json_bytes, npz_bytes
    from bn_cli.checkpoints.torch_files import reading, state_dict_bytes, with_room_for_eps
    from bn_client.torch.state_dicts import as_state_dict, fetch
    from bn_core.names import relative

    prefix, output, suffix = arguments.prefix, arguments.output, arguments.output.suffix.lower()
    if arguments.into and suffix != ".onnx":
        raise Failure(f"--into writes an ONNX model, so the output must end in .onnx; got {output}")
    if arguments.partial and not arguments.into:
        raise Failure("--partial goes with --into")
    with connect(arguments) as client:
        layers = fetch(client, prefix, arguments.snapshot)
        modules = [relative(prefix, layer.name) for layer in layers]
        whole = any(model.name == prefix and model.whole for model in client.models(prefix))
        if arguments.into:
            with reading(arguments.into, "cannot be read as ONNX"):
                content, modules = OnnxModel(arguments.into).with_statistics(prefix, layers, arguments.partial)
        elif suffix == ".onnx":
            content = onnx_bytes(prefix, layers, whole)
        elif encode := {".json": json_bytes, ".npz": npz_bytes}.get(suffix):
            content = encode(prefix, as_keyed_table(prefix, layers))
        else:
            tensors = as_state_dict(prefix, [*map(with_room_for_eps, layers)])
            content = state_dict_bytes(tensors, Manifest.of(prefix, layers, whole, tensors), suffix)
    with whole_output(output) as file, writing(output):
        file.write(content)
    if suffix not in (".onnx", ".json", ".npz", ".safetensors", *_TORCH_SUFFIXES):
        print_note(
            f"{output} holds a PyTorch state dict, whatever its name says: there is no export to {suffix}. "
            "For other frameworks, write .onnx, .npz or .json"
        )
    if len(modules) < len(layers):
        print_note(f"{arguments.into} has no node for {counted(len(layers) - len(modules), 'layer')}")
    if arguments.json:
        print_json({"file": str(output), "modules": modules})
        return
    print_line(f"Exported {counted(len(modules), 'layer')} to {output}.")
