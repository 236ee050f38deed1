"""Where a command writes: all of its output, or none of it."""

import os
import shutil
import signal
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from bn_cli.failure import Failure


@contextmanager
def whole_output(path: Path | None) -> Iterator[BinaryIO]:
    """A draft, which becomes `path`, or is copied to standard output, once the block has ended well."""
    with writing(path):
        in_place = path is None or (path.exists() and not path.is_file())  # a rename would remove a device or a pipe
    with _copied_to(path) if path is None or in_place else _renamed_to(path) as draft:
        yield draft


@contextmanager
def writing(path: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure(f"cannot write {path or 'the output'}: {error.strerror or error}") from None


@contextmanager
def _renamed_to(path: Path) -> Iterator[BinaryIO]:
    target = path.resolve()
    name = target.with_name(f".bnserve-{uuid.uuid4().hex}.partial")
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the draft is removed
    with writing(path):
        draft = name.open("x+b")
    try:
        with suppress(FileNotFoundError):
            shutil.copymode(target, name)
        yield draft
        with writing(path):
            draft.flush()
            os.fsync(draft.fileno())
            name.replace(target)
    finally:
        name.unlink(missing_ok=True)
        with suppress(OSError):
            draft.close()
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def _copied_to(path: Path | None) -> Iterator[BinaryIO]:
    with tempfile.TemporaryFile() as draft:
        yield draft
        with writing(path), suppress(BrokenPipeError):  # `| head` has seen enough
            draft.seek(0)
            with path.open("wb") if path else os.fdopen(sys.stdout.fileno(), "wb", closefd=False) as output:
                shutil.copyfileobj(draft, output)
