"""Damaged checkpoints: a seeded part of the long run, and one file for each kind of damage that needs its own check."""

import hashlib
import io
import os
import signal
import sys
import zipfile

import numpy as np
import onnx
import pytest
import torch

from bn_cli import main
from bn_cli.checkpoints import commands, torch_files
from tests.fuzz.checkpoint_samples import (
    STATE,
    VECTORS,
    hdf5_file,
    keras_file,
    onnx_model,
    samples,
    torch_file,
    unzipped,
    zipped,
)
from tests.fuzz.checkpoints import damaged_copies, imported, outcome
from tests.support.api import unique_name

SAMPLES = samples()
REFUSED_FORMATS = ("h5", "npz", "json")
COPIES = 4  # one of each kind of damage, which keeps this file to a few seconds
MANY = 2 * 10**8

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only there is the reader a process with limits")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def refusal(server, path, capfd):
    """The one line with which a file is refused."""

    def refusal(content):
        path.write_bytes(content)
        prefix = unique_name("damaged")
        status = main(["import", str(path), "--prefix", prefix, "--url", server.url])
        (line,) = capfd.readouterr().err.splitlines()
        assert (status, server.http.get(f"/v1/models/{prefix}").status_code) == (1, 404)
        return line.replace(str(path), "FILE")

    return refusal


@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_copy_is_imported_or_refused_in_one_line(server, path, name):
    path.write_bytes(SAMPLES[name])
    intact = imported(server, path)
    assert (intact is None) == (name in REFUSED_FORMATS)
    for copy, checksummed in damaged_copies(SAMPLES[name], COPIES):
        path.write_bytes(copy)
        outcome(server, path, intact, checksummed)


def flipped(content, place, bits=1):
    return content[:place] + bytes([content[place] ^ bits]) + content[place + 1 :]


def flipped_value(content):
    return flipped(content, content.index(VECTORS["running_var"].tobytes()))


def flipped_entry(content, member, offset, bits):
    """With other bits in a member's entry in the zip directory, whose name starts at byte 46."""
    return flipped(content, content.rindex(member) - 46 + offset, bits)


def one_checksum_zeroed():
    content = flipped_value(SAMPLES["torch"])
    checksum = zipfile.ZipFile(io.BytesIO(content)).getinfo("archive/data/3").CRC
    return content.replace(checksum.to_bytes(4, "little"), bytes(4))


def edited_onnx(edit):
    edit((model := onnx_model()).graph)
    return model.SerializeToString()


def onnx_tensor(**fields):
    tensor = onnx.TensorProto(**{"name": "a.weight", "data_type": onnx.TensorProto.FLOAT, "dims": [4]} | fields)
    return edited_onnx(lambda graph: graph.initializer[0].CopyFrom(tensor))


def keras_declaring(shape, dtype="f4", **options):
    return keras_file(lambda group, name, _: group.create_dataset(name, shape, dtype, **options))


def legacy(old, new):
    """With the last `old` of its pickles replaced."""
    return new.join(SAMPLES["torch-legacy"].rsplit(old, 1))


def legacy_without_its_values():
    start = SAMPLES["torch-legacy"].rindex(b"\x80\x02]")  # of the list of the storages that follow
    return SAMPLES["torch-legacy"][:start] + b"\x80\x02]."


def sparse_out_of_range():
    mean = torch.sparse_coo_tensor([[MANY]], [1.0], [4], check_invariants=False)
    return torch_file(STATE | {"a.running_mean": mean})


CASES = {
    "onnx, short tensor": (lambda: onnx_tensor(raw_data=bytes(12)), "damaged tensor, 'a.weight'"),
    "onnx, many channels": (lambda: onnx_tensor(dims=[MANY]), "C from 1 to 65,536"),
    "onnx, integers": (lambda: onnx_tensor(data_type=onnx.TensorProto.INT32, raw_data=bytes(16)), "of floats"),
    "onnx, Identity without inputs": (lambda: edited_onnx(lambda x: x.node[1].ClearField("input")), "lacks its input"),
    "onnx, layer without inputs": (lambda: edited_onnx(lambda x: x.node[2].ClearField("input")), "0 inputs"),
    "keras, flipped value": (lambda: flipped_value(SAMPLES["keras"]), "checksum of 'model.weights.h5'"),
    "keras, flipped zip version": (lambda: flipped_entry(SAMPLES["keras"], b"config.json", 6, 128), "damaged zip"),
    "keras, flipped encryption": (lambda: flipped_entry(SAMPLES["keras"], b"config.json", 8, 1), "damaged zip"),
    "keras, many channels": (lambda: keras_declaring([MANY]), "C from 1 to 65,536"),
    "keras, wide values": (lambda: keras_declaring([4], f"S{MANY}"), "of floats"),
    "keras, no values": (lambda: keras_declaring([4]), "not in the file"),
    "keras, values elsewhere": (lambda: keras_declaring([4], external="other"), "not in the file"),
    "keras, shifted variables": (lambda: keras_file(scale=False), "4 variables"),
    "keras, no axis": (lambda: keras_file(axis=float("nan")), "axis"),
    "torch, flipped value": (lambda: flipped_value(SAMPLES["torch"]), "checksum of 'archive/data/3'"),
    "torch, flipped method": (lambda: flipped_entry(SAMPLES["torch"], b"archive/data.pkl", 10, 1), "damaged zip"),
    "torch, flipped to a folder": (lambda: flipped_entry(SAMPLES["torch"], b"archive/data/2", 38, 16), "directory"),
    "torch, one checksum zeroed": (one_checksum_zeroed, "checksum"),
    "torch, short member": (lambda: zipped(unzipped(SAMPLES["torch"]) | {"archive/data/2": bytes(8)}), "damaged"),
    "torch, many channels": (lambda: torch_file(STATE | {"a.bias": torch.ones(1).expand(MANY)}), "C from 1 to 65,536"),
    "torch, index out of range": (sparse_out_of_range, "damaged"),
    "legacy, large storage": (lambda: legacy(b"K\x04N", b"J" + (MANY // 4).to_bytes(4, "little") + b"N"), "declares"),
    "legacy, no values": (legacy_without_its_values, "must be finite"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_refusal_names_its_cause(refusal, case):
    make, cause = CASES[case]
    assert cause in refusal(make())


@pytest.mark.parametrize("name", ["torch", "keras", "npz"])
def test_an_archive_that_would_unpack_to_too_much_is_not_unpacked(refusal, name):
    member = next(iter(unzipped(SAMPLES[name]))).encode()
    assert "would unpack to 1,073," in refusal(flipped_entry(SAMPLES[name], member, 27, 64))  # adds 2**30 to its size


def test_a_checkpoint_saved_without_checksums_is_imported(server, path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "get_crc32_options", lambda: False)
    path.write_bytes(torch_file())
    assert imported(server, path).keys() == {".a", ".b"}


def test_external_onnx_data_is_read_checked_and_carried_into_an_export(server, path, refusal, monkeypatch):
    monkeypatch.chdir(path.parent)  # onnx refuses to write a file whose name exists in the working directory
    model, data, output = onnx_model(), path.with_name("data"), path.with_name("out.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2), "other"))
    onnx.save(model, path, save_as_external_data=True, location=data.name, size_threshold=0)
    for tensor in model.graph.initializer:
        tensor.external_data.add(key="checksum", value=hashlib.sha1(data.read_bytes()).hexdigest())
    path.write_bytes(model.SerializeToString())
    flags = ["--prefix", unique_name("external"), "--url", server.url]
    assert main(["import", str(path), *flags]) == main(["export", "--into", str(path), "-o", str(output), *flags]) == 0
    data.write_bytes(flipped_value(data.read_bytes()))
    assert "checksum of 'data'" in refusal(path.read_bytes())
    data.unlink()
    assert imported(server, output)[".a"][1] == VECTORS["weight"].tolist()
    onnx.checker.check_tensor(next(x for x in onnx.load(output).graph.initializer if x.name == "other"))


@linux_only
def test_a_pickle_that_asks_for_memory_gets_none(refusal):
    two_gibibytes = b"\x80\x02cbuiltins\nbytearray\nJ\xff\xff\xff\x7f\x85R."
    assert "more memory" in refusal(zipped(unzipped(SAMPLES["torch"]) | {"archive/data.pkl": two_gibibytes}))


@linux_only
def test_an_hdf5_heap_whose_free_list_is_a_circle_is_refused(refusal, monkeypatch):
    monkeypatch.setattr(torch_files, "_BASE_MEMORY", 32 << 20)
    weights = bytearray(hdf5_file())
    heap = weights.index(b"HEAP")
    first_free, start = np.frombuffer(bytes(weights), "<u8", 2, heap + 16).tolist()
    weights[start + first_free : start + first_free + 8] = first_free.to_bytes(8, "little")
    assert "damaged" in refusal(zipped(unzipped(SAMPLES["keras"]) | {"model.weights.h5": bytes(weights)}))


@linux_only
def test_a_reader_that_never_ends_is_stopped(refusal, monkeypatch):
    monkeypatch.setattr(commands, "_BASE_SECONDS", 1)
    circle = {}
    circle.update(dict.fromkeys(map(str, range(2000)), circle))
    assert "CPU time limit" in refusal(torch_file(circle))


@linux_only
def test_a_reader_that_crashes_leaves_one_line(refusal, monkeypatch):
    def crash(*_, **__):
        os.write(2, b"last words\n")
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(torch, "load", crash)
    assert "Killed" in refusal(SAMPLES["torch"])
