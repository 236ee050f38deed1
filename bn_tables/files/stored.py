"""A file on this machine or in one of PyArrow's file systems."""

from collections.abc import Callable

import pyarrow as pa


class StoredFile:
    def __init__(self, open_file: Callable[[], pa.NativeFile]) -> None:
        self._open_file = open_file
        self._file = open_file()
        self._size: int = self._file.size()

    def rewind(self) -> pa.NativeFile:
        """The file from its start. It is opened anew, because a decompressor closes the file that it has read."""
        self._file.close()
        self._file = self._open_file()
        return self._file

    def share_read(self) -> float:
        return 1.0 if self._file.closed else int(self._file.tell()) / max(self._size, 1)

    def close(self) -> None:
        self._file.close()
