"""Reading and writing checkpoints: safetensors, and PyTorch's format with nothing in it but weights.

The readers of ONNX and Keras files share its checks on damage and size.
"""

import argparse
import dataclasses
import io
import re
import stat
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import IO, Any, cast

import numpy as np
import safetensors.torch
import torch

from bn_cli.checkpoints.manifest import MANIFEST, Manifest
from bn_cli.failure import Failure
from bn_client import BatchNormError, LayerInfo
from bn_client.torch.entries import batchnorm_paths
from bn_core.arrays import MAX_FEATURES

StateDict = Mapping[str, Any]

_BASE_MEMORY = 512 << 20  # for a reader's libraries, and for a small file's objects
_MEMORY_PER_BYTE = 32  # weights seldom deflate to a tenth, and a float32 passed on as text takes some 20 times its size
_CHUNK_BYTES = 1 << 20  # a checksum needs no more of a member in memory
_LONGEST_CAUSE = 200  # a library's message may quote any amount of the file
_UNREADABLE_PROTOCOLS = (b"\x80\x04", b"\x80\x05")  # how pickles start that torch's weights-only reader cannot take
_TORCH_EPS = 1e-5  # the default of its BatchNorm modules
_USUAL_KEY = "state_dict"
_DEEPEST_NESTING = 3
_ONE_WAY = "the JSON and npz exports cannot be imported again, and .safetensors can"
_WRAPPERS = ("module.", "_orig_mod.")  # DataParallel's and torch.compile's
_AVERAGED = "n_averaged"  # the one key of SWA's AveragedModel that is not under `module.`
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


@contextmanager
def reading(path: Path, fault: str) -> Iterator[None]:
    """Turn whatever a library raises into "PATH FAULT: cause", since a damaged file fails in any way at all."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Failure:
        raise
    except BatchNormError as error:
        raise Failure(error.detail) from None
    except MemoryError:
        raise Failure(f"{path} {fault}: it asks for more memory than a file of its size may take") from None
    except Exception as error:
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise Failure(f"{path} {fault}: {cause[:_LONGEST_CAUSE]}") from None


def memory_allowance(path: Path) -> int:
    """How many bytes it may take to read this file."""
    return _BASE_MEMORY + _MEMORY_PER_BYTE * path.stat().st_size


def check_vector(path: Path, name: str, shape: Sequence[int], *, floats: bool) -> None:
    """Refuses a layer's tensor by what the file declares, before its values are read."""
    if len(shape) != 1 or not 1 <= shape[0] <= MAX_FEATURES:
        raise Failure(f"{path}: {name!r} needs shape [C], with C from 1 to {MAX_FEATURES:,}; got {[*shape]}")
    if not floats:
        raise Failure(f"{path}: {name!r} must be a tensor of floats")


@contextmanager
def checked_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """A zip archive whose members fit the allowance and match their checksums, which torch and h5py do not verify."""
    with reading(path, "is a truncated or damaged zip archive"), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        unpacked, allowed = sum(member.file_size for member in members), memory_allowance(path)
        if unpacked > allowed:
            raise Failure(f"{path} would unpack to {unpacked:,} bytes, and a file of its size may take {allowed:,}")
        has_checksums = any(member.CRC for member in members)  # torch can be told to write none
        for member in members:
            # torch would skip such a member, and leave whatever was in memory in its tensor.
            if member.file_size and member.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY:
                raise Failure(f"{path} is damaged: {member.filename!r} is marked as a directory")
            with archive.open(member) as file:
                if has_checksums and not _matches_checksum(file):
                    raise Failure(f"{path} is damaged: the checksum of {member.filename!r} is wrong")
        yield archive


def _matches_checksum(member: IO[bytes]) -> bool:
    try:
        while member.read(_CHUNK_BYTES):
            pass
    except zipfile.BadZipFile:
        return False
    return True


def find_state_dict(path: Path, checkpoint: object, key: str | None) -> tuple[str, StateDict]:
    """The model's state dict, and the key that it is nested under, which is empty at the top."""
    found = dict(_state_dicts(checkpoint))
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


def with_room_for_eps(layer: LayerInfo) -> LayerInfo:
    """Return a layer with the same output, whose every σ a torch module can divide by. γ makes up for a small one."""
    if layer.sigma is None or layer.weight is None:
        return layer
    sigma = np.where(layer.sigma**2 < _TORCH_EPS, np.sqrt(layer.sigma**2 + 2 * _TORCH_EPS), layer.sigma)
    return dataclasses.replace(layer, sigma=sigma, weight=layer.weight * (sigma / layer.sigma))


def state_dict_bytes(tensors: dict[str, torch.Tensor], manifest: Manifest, suffix: str) -> bytes:
    if suffix == ".safetensors":
        return safetensors.torch.save(tensors, {"format": "pt", MANIFEST: manifest.model_dump_json()})
    torch.save(_with_manifest(tensors, manifest.model_dump_json()), buffer := io.BytesIO())
    return buffer.getvalue()


def manifest_text(checkpoint: object) -> str | None:
    text: str | None = getattr(checkpoint, "_metadata", {}).get(MANIFEST, {}).get("manifest")
    return text


def _with_manifest(tensors: Mapping[str, torch.Tensor], text: str | None) -> StateDict:
    """torch keeps notes on a state dict's modules in `_metadata`, and passes over those of modules that it lacks."""
    state_dict: Any = OrderedDict(tensors)
    state_dict._metadata = {MANIFEST: {"manifest": text}}
    return cast(StateDict, state_dict)


def load_checkpoint(path: Path) -> object:
    """By content, since names mislead: a hub's cache has no suffixes, and `.bin` is either format."""
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise Failure(f"{path} is a Git LFS pointer, not the checkpoint; run `git lfs pull`")
    if head[8:9] == b"{":
        with reading(path, "is a truncated or damaged safetensors file"), safetensors.safe_open(path, "pt") as stored:
            return _with_manifest(safetensors.torch.load_file(path), (stored.metadata() or {}).get(MANIFEST))
    if head.startswith(b"\x89HDF"):
        raise Failure(f"{path} is an HDF5 file, such as Keras's older format; save the model as .keras")
    if head.startswith(b'{"'):
        raise Failure(f"{path} is JSON, not a checkpoint; {_ONE_WAY}")
    if not head.startswith((b"PK", b"\x80")):
        kinds = "neither safetensors nor a PyTorch, ONNX or Keras file"
        raise Failure(f"{path} is {kinds if head else 'empty'}")
    zipped = head.startswith(b"PK")
    if (start := _start_of_pickle(path) if zipped else head[:2]) in _UNREADABLE_PROTOCOLS:
        raise Failure(
            f"{path} was saved with pickle_protocol={start[1]}, which torch cannot load without running its code; "
            "save it with the default protocol, or as safetensors"
        )
    with reading(path, "is truncated, damaged or not a PyTorch checkpoint"):
        return _load_torch(path, zipped=zipped)


def _load_torch(path: Path, *, zipped: bool) -> object:
    def blank(storage: Any, _: str) -> Any:
        """The legacy format fills its storages last, and one that it leaves out must read as NaN."""
        if storage.nbytes() > path.stat().st_size:
            raise ValueError(f"it declares a tensor of {storage.nbytes():,} bytes")
        storage.fill_(0xFF)
        return storage

    # Training scripts save their flags beside the weights, and a Namespace is only data.
    allowed: list[Any] = [argparse.Namespace, _Ignored, *((_Ignored, name) for name in _BYSTANDERS)]
    with (
        path.open("rb") as file,
        torch.serialization.safe_globals(allowed),
        torch.sparse.check_sparse_tensor_invariants(),
    ):
        try:
            return torch.load(file, map_location="cpu" if zipped else blank, weights_only=True)
        except UnpicklingError as error:
            if foreign := re.search(r"GLOBAL (\S+)", str(error)):
                raise Failure(
                    f"{path} holds a {foreign[1][:100]!r}, and loading that could run code; "
                    "save the weights alone, with torch.save(model.state_dict(), FILE)"
                ) from None
            # torch wraps the cause in advice to load the file unsafely.
            raise error.__context__ or error from None


def _start_of_pickle(path: Path) -> bytes:
    """The first two bytes of the pickle in a sound PyTorch archive. Any other archive is refused."""
    with checked_archive(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise Failure(f"{path} is a TorchScript program; save its state_dict() instead")
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        if not pickles:
            raise Failure(
                f"{path} is a zip archive, such as an .npz, but neither a PyTorch checkpoint nor a Keras model; "
                f"{_ONE_WAY}"
            )
        # zipfile will not read a short member that was saved without its checksum.
        with suppress(zipfile.BadZipFile), archive.open(pickles[0]) as file:
            return file.read(2)
    return b""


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
    state_dict = {key: value for key, value in state_dict.items() if isinstance(key, str) and key != _AVERAGED}
    while wrapper := next((w for w in _WRAPPERS if all(key.startswith(w) for key in state_dict)), None):
        state_dict = {key.removeprefix(wrapper): value for key, value in state_dict.items()}
    return state_dict
