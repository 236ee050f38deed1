import os
import shutil
import socket
import time

import pytest


def require_program(name, path=None):
    """The program's path. Without it a test is skipped on a laptop, and fails in CI."""
    found = shutil.which(name, path=path)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, timeout=30):
    """Wait until `condition()` is true, and return it. The timeout only ends a test that has failed."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result
