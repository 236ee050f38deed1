"""A small file system of its own, to fill up or to make read-only."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import pytest


class Disk:
    def __init__(self, megabytes):
        self._size = f"size={megabytes}m"

    def __enter__(self):
        self.path = Path(tempfile.mkdtemp(prefix="bn-disk-"))
        if subprocess.run(
            ["mount", "-t", "tmpfs", "-o", self._size, "none", self.path], capture_output=True
        ).returncode:
            self.path.rmdir()
            pytest.skip("this user may not mount a tmpfs")
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self.path], check=True)
        self.path.rmdir()

    def fill(self):
        with contextlib.suppress(OSError), (self.path / "ballast").open("ab", buffering=0) as ballast:
            while True:
                ballast.write(bytes(1 << 16))

    def empty(self):
        (self.path / "ballast").unlink()

    def make_read_only(self):
        subprocess.run(["mount", "-o", "remount,ro", self.path], check=True)
