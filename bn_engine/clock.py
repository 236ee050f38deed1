"""The time of day, except that it never steps back, and that it follows a jump ahead only if that lasts."""

import logging
import time

log = logging.getLogger(__name__)

_CATCHING_UP = 0.9  # its speed while the system's clock is behind
_WORTH_A_WARNING_SECONDS = 5
_JUMP_SECONDS = 60  # a smaller step ahead is followed at once,
_DOUBT_SECONDS = 30  # and a larger one once it has lasted this long


class Clock:
    """After a step back, new traffic would be filed under old, and keys would expire early once the step is undone."""

    def __init__(self) -> None:
        self.jumps = 0  # ahead, that it has followed
        self._last = time.time(), time.monotonic()
        self._ahead_since: float | None = None
        self._warned = False

    def now(self) -> float:
        (then, ticks_then), ticks, system = self._last, time.monotonic(), time.time()
        least = then + (ticks - ticks_then) * _CATCHING_UP
        if system > then + (ticks - ticks_then) + _JUMP_SECONDS:
            self._ahead_since = self._ahead_since or ticks
            if ticks - self._ahead_since < _DOUBT_SECONDS:
                return then + (ticks - ticks_then)
            self.jumps += 1
        self._ahead_since = None
        if system >= least:
            self._last, self._warned = (system, ticks), False
            return system
        if least - system > _WORTH_A_WARNING_SECONDS and not self._warned:
            self._warned = True
            log.warning("the clock stepped back by %.0f s; time here runs slow until the two agree", least - system)
        return least
