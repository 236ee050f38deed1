"""Reading and writing checkpoints: safetensors, and PyTorch's format with nothing in it but weights."""

import argparse
import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from bn_cli.failure import Failure
from bn_client.torch.entries import batchnorm_paths

StateDict = Mapping[str, Any]

_USUAL_KEY = "state_dict"
_DEEPEST_NESTING = 3
_ONE_WAY = "the JSON and npz exports cannot be imported again, and .safetensors can"
_WRAPPERS = ("module.", "_orig_mod.")  # DataParallel's and torch.compile's
# What training scripts save beside the weights. None of it is needed, so none of it is built.
_BYSTANDERS = [
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{home}.{name}" for home in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
    *(f"datetime.{name}" for name in ("date", "datetime", "timedelta", "timezone")),
    *("numpy.dtype", "numpy.ndarray", "builtins.range", "uuid.UUID"),
]


class _Ignored:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_state_dict(path: Path, key: str | None = None) -> tuple[str, StateDict]:
    """The model's state dict, and the key that it is nested under, which is empty at the top."""
    found = dict(_state_dicts(_load(path)))
    if not found:
        raise Failure(f"{path} holds no BatchNorm layer: no key ends in running_mean or running_var")
    if key is None:
        key = next((usual for usual in ("", _USUAL_KEY) if usual in found), None)
        if key is None and len(found) > 1:
            raise Failure(f"{path} holds several models, under {[*found]}; choose one with --key")
        key = next(iter(found)) if key is None else key
    elif key not in found:
        raise Failure(f"{path} has no BatchNorm layer under {key!r}; --key can be one of {[*found]}")
    return key, _unwrapped(found[key])


def state_dict_bytes(tensors: dict[str, torch.Tensor], suffix: str) -> bytes:
    if suffix == ".safetensors":
        return safetensors.torch.save(tensors, {"format": "pt"})
    torch.save(tensors, buffer := io.BytesIO())
    return buffer.getvalue()


def _load(path: Path) -> object:
    """By content, since names mislead: a hub's cache has no suffixes, and `.bin` is either format."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    if head.startswith(b"version https://git-lfs"):
        raise Failure(f"{path} is a Git LFS pointer, not the checkpoint; run `git lfs pull`")
    if head[8:9] == b"{":
        try:
            return safetensors.torch.load_file(path)
        except (safetensors.SafetensorError, OSError) as error:
            raise Failure(f"{path} is a truncated or damaged safetensors file: {error}") from None
    if head.startswith(b"\x89HDF"):
        raise Failure(f"{path} is an HDF5 file, such as Keras's older format; save the model as .keras")
    if head.startswith(b'{"'):
        raise Failure(f"{path} is JSON, not a checkpoint; {_ONE_WAY}")
    if not head.startswith((b"PK", b"\x80")):
        kinds = "neither safetensors nor a PyTorch, ONNX or Keras file"
        raise Failure(f"{path} is {kinds if head else 'empty'}")
    return _load_torch(path, zipped=head.startswith(b"PK"))


def _load_torch(path: Path, *, zipped: bool) -> object:
    try:
        if zipped:
            _check_archive(path)
        # Training scripts save their flags beside the weights, and a Namespace is only data.
        with (
            path.open("rb") as file,
            torch.serialization.safe_globals(
                [argparse.Namespace, _Ignored, *((_Ignored, name) for name in _BYSTANDERS)]
            ),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Failure:
        raise
    except Exception as error:  # a damaged stream fails in any way at all
        if foreign := re.search(r"GLOBAL (\S+)", str(error)):
            raise Failure(
                f"{path} holds a {foreign[1][:100]!r}, and loading that could run code; "
                "save the weights alone, with torch.save(model.state_dict(), FILE)"
            ) from None
        if (protocol := _pickle_protocol(path, zipped)) > 3:
            raise Failure(
                f"{path} was saved with pickle_protocol={protocol}, which torch cannot load without running its code; "
                "save it with the default protocol, or as safetensors"
            ) from None
        raise Failure(f"{path} is truncated, damaged or not a PyTorch checkpoint") from None


def _pickle_protocol(path: Path, zipped: bool) -> int:
    with suppress(zipfile.BadZipFile, StopIteration, OSError), ExitStack() as stack:
        if zipped:
            archive = stack.enter_context(zipfile.ZipFile(path))
            file = stack.enter_context(archive.open(next(x for x in archive.namelist() if x.endswith("/data.pkl"))))
        else:
            file = stack.enter_context(path.open("rb"))
        return int.from_bytes(file.read(2)[1:])
    return 0


def _check_archive(path: Path) -> None:
    """torch does not verify the checksums that it writes, and would read a flipped bit as another number."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if any(member.filename.endswith("/constants.pkl") for member in members):
            raise Failure(f"{path} is a TorchScript program; save its state_dict() instead")
        if not any(member.filename.endswith("/data.pkl") for member in members):
            raise Failure(
                f"{path} is a zip archive, such as an .npz, but neither a PyTorch checkpoint nor a Keras model; "
                f"{_ONE_WAY}"
            )
        if all(member.CRC for member in members if member.file_size) and (damaged := archive.testzip()):
            raise Failure(f"{path} is damaged: the checksum of {damaged!r} is wrong")


def _state_dicts(value: object, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, StateDict]]:
    if not isinstance(value, Mapping):
        return
    if batchnorm_paths(value):
        yield "/".join(keys), value
    elif len(keys) < _DEEPEST_NESTING:
        for key, nested in value.items():
            yield from _state_dicts(nested, (*keys, str(key)))


def _unwrapped(state_dict: StateDict) -> StateDict:
    """A wrapper's prefix is on every key. On only some, it is the name of one of the model's own modules."""
    state_dict = {key: value for key, value in state_dict.items() if isinstance(key, str)}
    while wrapper := next((w for w in _WRAPPERS if all(key.startswith(w) for key in state_dict)), None):
        state_dict = {key.removeprefix(wrapper): value for key, value in state_dict.items()}
    return state_dict
