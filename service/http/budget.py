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
                f"{self.capacity} in flight; send smaller batches or a binary format, or raise BN_MAX_INFLIGHT_BYTES",
            )
        raise _overloaded()

    def take(self, size: int, held: int) -> None:
        with self._lock:
            self.check(size, held)
            self.used += size

    def give_back(self, size: int) -> None:
        with self._lock:
            self.used -= size


class Share(Budget):
    """The part of a budget that requests of one kind may hold together, so that the rest stays free for inference.

    One that is alone of its kind may take more.
    """

    def __init__(self, whole: Budget, part: float) -> None:
        super().__init__(int(whole.capacity * part))
        self._whole = whole

    def check(self, size: int, held: int) -> None:
        self._whole.check(size, held)
        if size > 0 and self.used > held and self.used + size > self.capacity:
            raise _overloaded()

    def take(self, size: int, held: int) -> None:
        with self._lock:
            self.check(size, held)
            self._whole.take(size, held)
            self.used += size

    def give_back(self, size: int) -> None:
        super().give_back(size)
        self._whole.give_back(size)


def _overloaded() -> RequestError:
    return RequestError("overloaded", "the server has no memory free for this request now; try again")
