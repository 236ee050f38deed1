"""The BatchNormalization layers of a `.keras` file, which is a zip of JSON and HDF5. Keras itself is not needed."""

import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch

from bn_cli.checkpoints.torch_files import check_vector, checked_archive, reading
from bn_cli.extras import optional
from bn_cli.failure import Failure
from bn_client.torch.state_dicts import Upload
from bn_core.arrays import MAX_FEATURES
from bn_core.names import dotted

_CONFIG, _WEIGHTS = "config.json", "model.weights.h5"


def is_keras(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return _CONFIG in archive.namelist()
    except Exception:  # the reader of checkpoints says what is wrong with it
        return False


def keras_uploads(path: Path, prefix: str) -> list[Upload]:
    h5py = optional("h5py", "keras")
    with checked_archive(path) as archive, reading(path, "is damaged, or not a Keras 3 model with its weights"):
        layers = [*_batchnorms(json.loads(archive.read(_CONFIG)), "", "")]
        # HDF5 seeks a lot, and each seek backwards in a zip member would read it again from its start.
        with h5py.File(io.BytesIO(archive.read(_WEIGHTS))) as weights:
            hidden = next(_unlisted(weights, {group for _, group, _ in layers}), None)
            if hidden:
                raise Failure(
                    f"{path} has a BatchNormalization within a custom layer ({hidden}), and does not record its "
                    "epsilon and axis. Gather all the model's BatchNormalization layers in a list, save them with "
                    "keras.Sequential(layers).save(FILE), and import that file"
                )
            uploads = [_upload(path, prefix, name, weights[group]["vars"], config) for name, group, config in layers]
    if not uploads:
        raise Failure(f"{path} has no BatchNormalization layer")
    return uploads


def _batchnorms(entry: dict[str, Any], name: str, group: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each one's name, its place among the weights, and its config. Weights go by class, numbered within a model."""
    config = entry["config"]
    if entry["class_name"] == "BatchNormalization":
        yield name, group, config
    elif isinstance(config.get("layer"), dict):  # a wrapper, such as TimeDistributed
        for inner, place, settings in _batchnorms(config["layer"], name, f"{group}/layer"):
            yield inner, place, settings | {"axis": settings["axis"] + (settings["axis"] > 0)}
    counts: Counter[str] = Counter()
    for layer in config.get("layers") or ():
        kind = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", layer["class_name"]).lower()
        place = f"{group}/layers/{kind}_{counts[kind]}".removesuffix("_0")
        counts[kind] += 1
        yield from _batchnorms(layer, dotted(name, re.sub(r"[^\w.-]", "_", layer["config"]["name"], flags=re.A)), place)


def _unlisted(weights: Any, listed: set[str]) -> Iterator[str]:
    """Yield the groups that hold what a BatchNormalization does, and that the config does not list as one."""
    paths: list[str] = []
    weights.visit(paths.append)
    for path in paths:
        if path.endswith("/vars") and f"/{path}".removesuffix("/vars") not in listed and "optimizer" not in path:
            name = weights[path].attrs.get("name", "")
            if _holds_statistics(f"{path} {name}", list(weights[path].values())):
                yield f"{name!r} at {path.removesuffix('/vars')}" if name else path.removesuffix("/vars")


def _holds_statistics(names: str, variables: list[Any]) -> bool:
    """A BatchNormalization has equally long vectors: its mean and variance, after whichever of γ and β it has.

    Other normalizations have two as well. Their second is β, which unlike a variance is hardly ever all positive.
    """
    shapes: set[tuple[int, ...]] = {getattr(each, "shape", ()) for each in variables}
    if len(variables) < 2 or len(shapes) != 1 or len(min(shapes)) != 1:
        return False
    if len(variables) > 2 or "batch_norm" in names:
        return True
    is_other_norm = re.search("(layer|group|instance)_?norm", names) or min(shapes)[0] > MAX_FEATURES
    return not is_other_norm and not variables[1].external and bool((_values(variables[1]) > 0).all())


def _upload(path: Path, prefix: str, name: str, variables: Any, config: dict[str, Any]) -> Upload:
    fields = ["weight"] * bool(config["scale"]) + ["bias"] * bool(config["center"]) + ["running_mean", "running_var"]
    # Only their order says which is which. Renormalization keeps more of them, after these.
    if len(variables) != len(fields) and not config.get("renorm"):
        raise ValueError(f"{name!r} has {len(variables)} variables, and its settings call for {len(fields)}")
    if type(config["axis"]) is not int:
        raise ValueError(f"the axis of {name!r} is {config['axis']!r}")
    keys = [dotted(name, field) for field in fields]
    entries = {key: _vector(path, key, variables[str(place)]) for place, key in enumerate(keys)}
    momentum = round(1 - config["momentum"], 12)  # Keras's weights the old state
    return Upload.of(entries, prefix, name, float(config["epsilon"]), momentum, axis=config["axis"], variance="biased")


def _vector(path: Path, key: str, dataset: Any) -> torch.Tensor:
    check_vector(path, key, dataset.shape, floats=dataset.dtype.kind == "f" or _is_bfloat16(dataset))
    # HDF5 would make up zeros for them, or read them from any other file that this one names.
    if dataset.external or not dataset.id.get_storage_size():
        raise ValueError(f"the values of {key!r} are not in the file")
    return torch.tensor(_values(dataset))


def _values(dataset: Any) -> np.typing.NDArray[np.float64]:
    values = np.asarray(dataset)
    return (values.view(ml_dtypes.bfloat16) if _is_bfloat16(dataset) else values).astype(np.float64)


def _is_bfloat16(dataset: Any) -> bool:
    """HDF5 has no such type, so Keras stores pairs of bytes and names it in an attribute."""
    return bool(dataset.dtype == np.dtype("V2") and dataset.attrs.get("dtype") == "bfloat16")
