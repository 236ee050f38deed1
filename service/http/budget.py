"""The bytes that a process has in flight."""

import threading

from service.errors import RequestError


class Budget:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._lock = threading.Lock()  # decoders reserve from worker threads

    def check(self, size: int, held: int) -> None:
        """Refuse a request that holds `held` bytes and wants `size` more, unless they are free."""
        if self.used + size <= self.capacity:
            return
        if held + size > self.capacity:
            raise RequestError(
                "body_too_large",
                f"this request needs {held + size} bytes to decode and answer, and the server allows "
                f"{self.capacity} in flight; send smaller batches, or a binary format",
            )
        raise RequestError("overloaded", "the server has no memory free for this request now; try again")

    def take(self, size: int, held: int) -> None:
        with self._lock:
            if self.used + size > self.capacity:
                self.check(size, held)
            self.used += size

    def give_back(self, size: int) -> None:
        with self._lock:
            self.used -= size
