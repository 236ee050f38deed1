"""Damaged checkpoints, through `bnserve import`: the result is an import, or one line and an unchanged server.

`python -m tests.fuzz.checkpoints FINDINGS_DIRECTORY --count 1000` is the long run, for Linux. Each file gets a process
of its own, with caps on memory and time, and those that go wrong are kept in the directory.
"""

import argparse
import io
import os
import random
import resource
import signal
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import psutil

from bn_cli import main
from tests.fuzz.checkpoint_damage import BLIND, DAMAGES
from tests.fuzz.checkpoint_samples import samples
from tests.support.api import unique_name
from tests.support.server import Server

OUTCOMES = REFUSED, SAME, DIFFERENT, WRONG = "refused", "same", "different", "wrong"
MEMORY_CAP = 2 << 30  # beyond what Python and torch hold; it protects the machine
MEMORY_ALLOWED = 600 << 20  # just over what docs/reference/file-formats.md allows a small file
SECONDS_ALLOWED = 30  # an import takes some milliseconds


def imported(server, path):
    """The layers that an import of the file stores, or None if it is refused as it should be."""
    prefix, errors = unique_name("fuzzed"), io.StringIO()
    with redirect_stdout(io.StringIO()), redirect_stderr(errors), warnings.catch_warnings(record=True) as caught:
        status = main(["import", str(path), "--prefix", prefix, "--url", server.url])
    assert not caught, caught[0]
    model = server.http.get(f"/v1/models/{prefix}")
    if status:
        assert (status, len(errors.getvalue().splitlines()), model.status_code) == (1, 1, 404), errors.getvalue()
        return None
    fields = ("config", "weight", "bias", "running_mean", "running_var", "num_batches_tracked")
    layers = {x["name"].removeprefix(prefix): [x[field] for field in fields] for x in model.json()["layers"]}
    server.http.delete(f"/v1/models/{prefix}").raise_for_status()
    return layers


def damaged_copies(content, count, seed=0):
    """Each copy, and whether a checksum covers its damage."""
    rng = random.Random(seed)
    for number in range(count):
        damage = DAMAGES[number % len(DAMAGES)]
        yield damage(content, rng), damage in BLIND and content.startswith(b"PK")


def outcome(server, path, intact, checksummed):
    """Without a checksum, a changed number is just another model."""
    layers = imported(server, path)
    if layers is None:
        return REFUSED
    assert layers == intact or not checksummed, "damage that a checksum shows was imported"
    return SAME if layers == intact else DIFFERENT


def _capped_outcome(*arguments):
    """The outcome in a child process, and that child's peak memory in bytes."""
    if not (child := os.fork()):
        try:
            cap = psutil.Process().memory_info().vms + MEMORY_CAP
            resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
            signal.alarm(SECONDS_ALLOWED)
            os._exit(OUTCOMES.index(outcome(*arguments)))
        except BaseException:
            traceback.print_exc(limit=-2)
        os._exit(OUTCOMES.index(WRONG))
    _, status, usage = os.wait4(child, 0)
    code, peak = os.waitstatus_to_exitcode(status), usage.ru_maxrss << 10
    if code < 0 or peak > psutil.Process().memory_info().rss + MEMORY_ALLOWED:
        print(f"exit code {code}, with {peak >> 20} MiB", flush=True)
        return WRONG, peak
    return OUTCOMES[code], peak


def _fuzz(server, name, content, arguments):
    """Prints one sample's line, and returns how many of its copies went wrong."""
    (path := arguments.findings / "current").write_bytes(content)
    intact = imported(server, path)
    outcomes, most_bytes, most_seconds = Counter(), 0, 0
    for number, (copy, checksummed) in enumerate(damaged_copies(content, arguments.count, arguments.seed)):
        path.write_bytes(copy)
        start = time.monotonic()
        result, peak = _capped_outcome(server, path, intact, checksummed)
        outcomes[result] += 1
        most_bytes, most_seconds = max(most_bytes, peak), max(most_seconds, time.monotonic() - start)
        if result == WRONG:
            print("kept", path.replace(path.with_name(f"{name}-{arguments.seed}-{number}")), flush=True)
    path.unlink(missing_ok=True)
    print(f"{name}: {dict(outcomes)}, at most {most_bytes >> 20} MiB and {most_seconds:.2f} s", flush=True)
    return outcomes[WRONG]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("findings", type=Path)
    parser.add_argument("--count", type=int, default=1000, help="Damaged copies of each file.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--files", type=Path, nargs="+", default=[], help="Damage these instead of the samples.")
    arguments = parser.parse_args()
    arguments.findings.mkdir(exist_ok=True)
    originals = {path.name: path.read_bytes() for path in arguments.files} or samples()
    with tempfile.TemporaryDirectory() as directory, Server(directory) as server:
        server.http.headers["Connection"] = "close"  # or a killed child leaves its answer to the next one
        wrong = sum(_fuzz(server, name, content, arguments) for name, content in originals.items())
    raise SystemExit(bool(wrong))
