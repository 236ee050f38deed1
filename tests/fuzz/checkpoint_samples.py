"""One small, intact file of each format that `bnserve import` recognizes, and the parts to make others from."""

import io
import json
import zipfile

import h5py
import numpy as np
import onnx
import safetensors.torch
import torch

CHANNELS = 4
VECTORS = {
    field: np.arange(CHANNELS, dtype=np.float32) / 8 + place
    for place, field in enumerate(("weight", "bias", "running_mean", "running_var"), 1)
}
STATE = {f"{name}.{field}": torch.tensor(vector) for name in "ab" for field, vector in VECTORS.items()}


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return file.getvalue()


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def torch_file(value=STATE, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def onnx_model():
    """Its statistics arrive in each way that exporters use: as initializers, by Constant and by Identity."""
    make_node, from_array = onnx.helper.make_node, onnx.numpy_helper.from_array
    nodes = [
        make_node("Constant", [], ["b.weight"], value=from_array(VECTORS["weight"])),
        make_node("Identity", ["a.bias"], ["b.bias"]),
        make_node("BatchNormalization", ["x", *[*STATE][:4]], ["h"], epsilon=1e-3),
        make_node("BatchNormalization", ["h", *[*STATE][4:]], ["y"], momentum=0.5),
    ]
    tensors = [from_array(x.numpy(), name) for name, x in STATE.items() if name not in ("b.weight", "b.bias")]
    return onnx.helper.make_model(onnx.helper.make_graph(nodes, "sample", [], [], tensors))


def write_vector(group, name, vector):
    group[name] = vector


def hdf5_file(write=write_vector):
    """The weights of `keras_file`, laid out as Keras 3 does."""
    with h5py.File(file := io.BytesIO(), "w") as weights:
        for layer in ("batch_normalization", "time_distributed/layer"):
            group = weights.create_group(f"layers/{layer}/vars")
            for place, vector in enumerate(VECTORS.values()):
                write(group, str(place), vector)
    return file.getvalue()


def keras_file(write=write_vector, compression=zipfile.ZIP_STORED, **settings):
    settings = {"name": "a", "axis": -1, "momentum": 0.99, "epsilon": 1e-3, "center": True, "scale": True} | settings
    norm = {"class_name": "BatchNormalization", "config": settings}
    wrapper = {"class_name": "TimeDistributed", "config": {"name": "b", "layer": norm}}
    config = {"class_name": "Sequential", "config": {"name": "sample", "layers": [norm, wrapper]}}
    return zipped({"config.json": json.dumps(config), "model.weights.h5": hdf5_file(write)}, compression)


def samples():
    np.savez(npz := io.BytesIO(), **VECTORS)
    return {
        "torch": torch_file(),
        "torch-deflated": zipped(unzipped(torch_file()), zipfile.ZIP_DEFLATED),
        "torch-legacy": torch_file(_use_new_zipfile_serialization=False),
        "safetensors": safetensors.torch.save(STATE),
        "onnx": onnx_model().SerializeToString(),
        "keras": keras_file(),
        "keras-deflated": keras_file(compression=zipfile.ZIP_DEFLATED),
        # These three are only recognized, to be refused by name.
        "h5": hdf5_file(),
        "npz": npz.getvalue(),
        "json": json.dumps(VECTORS, default=np.ndarray.tolist).encode(),
    }
