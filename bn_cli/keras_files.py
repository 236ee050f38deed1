"""The BatchNormalization layers of a `.keras` file, which is a zip of JSON and HDF5. Keras itself is not needed."""

import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bn_cli.checkpoint_files import check_vector, checked_archive, reading
from bn_cli.extras import optional
from bn_cli.failure import Failure
from bn_client.layer_names import dotted
from bn_client.torch.state_dicts import Upload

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
            if hidden := [*_unlisted(weights, {group for _, group, _ in layers})]:
                raise Failure(
                    f"{path} has a BatchNormalization within a custom layer ({hidden[0]}), "
                    "and does not record its epsilon and axis; export the model to ONNX"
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
    """The groups that hold four equally long vectors, as a BatchNormalization does."""
    paths: list[str] = []
    weights.visit(paths.append)
    for path in paths:
        if path.endswith("/vars") and f"/{path}".removesuffix("/vars") not in listed and "optimizer" not in path:
            shapes = [getattr(each, "shape", ()) for each in weights[path].values()]
            if len(shapes) == 4 and len(set(shapes)) == 1 and len(shapes[0]) == 1:
                yield path.removesuffix("/vars")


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
    check_vector(path, key, dataset.shape, floats=dataset.dtype.kind == "f")
    # HDF5 would make up zeros for them, or read them from any other file that this one names.
    if dataset.external or not dataset.id.get_storage_size():
        raise ValueError(f"the values of {key!r} are not in the file")
    return torch.tensor(np.asarray(dataset, np.float64))
