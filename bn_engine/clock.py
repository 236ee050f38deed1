"""The time of day, except that it never steps back."""

import logging
import time

log = logging.getLogger(__name__)

_CATCHING_UP = 0.9  # its speed while the system's clock is behind
_WORTH_A_WARNING_SECONDS = 5


class Clock:
    """After a step back, new traffic would be filed under old, and keys would expire early once the step is undone."""

    def __init__(self) -> None:
        self._last = 0.0, time.monotonic()
        self._warned = False

    def now(self) -> float:
        (then, ticks_then), ticks, system = self._last, time.monotonic(), time.time()
        least = then + (ticks - ticks_then) * _CATCHING_UP
        if system >= least:
            self._last, self._warned = (system, ticks), False
            return system
        if least - system > _WORTH_A_WARNING_SECONDS and not self._warned:
            self._warned = True
            log.warning("the clock stepped back by %.0f s; time here runs slow until the two agree", least - system)
        return least
