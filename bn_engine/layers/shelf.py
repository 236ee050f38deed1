"""Keeps the baselines' points in temporary files once there are many, so that they take no memory while unused.

Only drift reports and alarms read them, and a baseline of 64 channels has 128 KiB. A shelved array is a view of a
mapped file, so it is read like any other, also while the store is away.
"""

import logging
import mmap
import os
import tempfile
import threading
import weakref
from collections import defaultdict, deque
from typing import IO, NamedTuple

import numpy as np

from bn_core.arrays import Floats

log = logging.getLogger(__name__)

_MOST_IN_MEMORY = 64 << 20  # bytes; up to 500 baselines of 64 channels need no file
_FILE_BYTES = 256 << 20  # a file takes disk only where it is written, and always takes two descriptors


class _Slot(NamedTuple):
    file: IO[bytes]
    memory: mmap.mmap
    offset: int


class Shelf:
    """A slot is a power of two in size, and is used again once nothing refers to its array."""

    def __init__(self, most_in_memory: int = _MOST_IN_MEMORY) -> None:
        self._room = most_in_memory
        self._freed_room: deque[int] = deque()  # finalizers run at any moment, so they only append
        self._free_slots: defaultdict[int, list[_Slot]] = defaultdict(list)  # by size
        self._unused: _Slot | None = None  # where the newest file's untouched part starts
        self._mapped: list[mmap.mmap] = []
        self._kept = weakref.WeakValueDictionary[int, Floats]()  # by id; an extended baseline shares most of its strata
        self._has_warned = False
        self._lock = threading.Lock()

    def keep(self, array: Floats) -> Floats:
        """Return the array, or an equal one in a file. Nobody may alter either."""
        if not mmap.PAGESIZE <= array.nbytes <= _FILE_BYTES:
            return array
        with self._lock:
            if id(array) in self._kept:
                return array
            kept = self._place(array)
            self._kept[id(kept)] = kept
            return kept

    def follow_forks(self) -> None:
        """Keep the two sides of a fork, which share the files, from writing over each other's arrays."""
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._lock.acquire, after_in_parent=self._after_forking, after_in_child=self._start_as_child
            )

    def release_memory(self) -> None:
        """Give back the pages that have been read. The system keeps them cached for as long as it has room."""
        if hasattr(mmap, "MADV_DONTNEED"):
            for memory in list(self._mapped):
                memory.madvise(mmap.MADV_DONTNEED)

    def _after_forking(self) -> None:
        """The child may go on reading the slots that are in use, so they return to lists that nobody takes from."""
        self._free_slots = defaultdict(list, {size: [*slots] for size, slots in self._free_slots.items()})
        self._lock.release()

    def _start_as_child(self) -> None:
        self._free_slots = defaultdict(list)
        self._unused = None
        self._lock.release()

    def _place(self, array: Floats) -> Floats:
        while self._freed_room:
            self._room += self._freed_room.pop()
        if array.nbytes > self._room:
            try:
                return self._in_file(array)
            except OSError as error:
                self._warn(error)
        self._room -= array.nbytes
        weakref.finalize(array, self._freed_room.append, array.nbytes)
        return array

    def _in_file(self, array: Floats) -> Floats:
        size = 1 << (array.nbytes - 1).bit_length()
        free = self._free_slots[size]
        slot = free.pop() if free else self._new_slot(size)
        shelved = np.frombuffer(slot.memory, array.dtype, array.size, slot.offset)
        weakref.finalize(shelved, free.append, slot)
        # Not through the mapping, where a full disk would kill the process.
        slot.file.seek(slot.offset)
        if slot.file.write(array.tobytes()) != array.nbytes:
            raise OSError("the disk is full")
        return shelved.reshape(array.shape)

    def _new_slot(self, size: int) -> _Slot:
        slot = self._unused
        if slot is None or slot.offset + size > _FILE_BYTES:
            file = tempfile.TemporaryFile(buffering=0, prefix="bn-baselines-")  # noqa: SIM115
            file.truncate(_FILE_BYTES)
            slot = _Slot(file, mmap.mmap(file.fileno(), _FILE_BYTES), 0)
            self._mapped.append(slot.memory)
        self._unused = slot._replace(offset=slot.offset + size)
        return slot

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            log.warning("baselines stay in memory, since no temporary file takes them: %s; set TMPDIR", error)
        self._has_warned = True


SHELF = Shelf()
SHELF.follow_forks()
