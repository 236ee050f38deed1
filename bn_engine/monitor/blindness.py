"""Whether traffic is going unwatched, and why. Silence from a blind monitor must not pass for health."""

import logging
import math
import threading
import time
from typing import Literal, NamedTuple

from bn_core.errors import Unavailable

log = logging.getLogger(__name__)

Task = Literal["storing", "judging"]
TASKS: tuple[Task, ...] = ("storing", "judging")


class _Trouble(NamedTuple):
    task: Task
    why: str
    counts_from: float  # on the monotonic clock
    expires_at: float


class Blindness:
    """The troubles that keep traffic from being stored or judged. The log gets one line when they begin and end."""

    def __init__(self) -> None:
        self._troubles: dict[str, _Trouble] = {}  # by the part of the monitor that has it
        self._was_blind = False
        self._lock = threading.Lock()

    def note(self, part: str, task: Task, why: object, *, after: float = 0, lasts: float = math.inf) -> None:
        """Note a trouble. It counts once it is `after` seconds old, and ends when cleared or after `lasts` seconds."""
        now = time.monotonic()
        with self._lock:
            known = self._troubles.get(part)
            counts_from = min(known.counts_from, now + after) if known else now + after
            self._troubles[part] = _Trouble(task, str(why), counts_from, now + lasts)
        self._current()

    def clear(self, part: str) -> None:
        if self._troubles:
            with self._lock:
                self._troubles.pop(part, None)
            self._current()

    def why(self, task: Task) -> str | None:
        """Return why this task is not being done, or None if it is."""
        return next((trouble.why for trouble in self._current() if trouble.task == task), None)

    def require_sight(self, drifted: bool = False) -> None:
        """Refuse to say "not drifted" while recent traffic may be missing from the store."""
        why = self.why("storing")
        if why and not drifted:
            raise Unavailable("monitor_blind", f"recent traffic is not in the store, so there is no verdict: {why}")

    def _current(self) -> list[_Trouble]:
        now = time.monotonic()
        with self._lock:
            self._troubles = {part: each for part, each in self._troubles.items() if each.expires_at > now}
            current = [each for each in self._troubles.values() if each.counts_from <= now]
            was_blind, self._was_blind = self._was_blind, bool(current)
        if current and not was_blind:
            log.error("the monitor is blind, since %s traffic fails: %s", current[0].task, current[0].why)
        elif was_blind and not current:
            log.info("the monitor sees again")
        return current
