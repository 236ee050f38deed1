"""How the workers of one server see each other's counts."""

import fcntl
import itertools
import logging
import os
from pathlib import Path

import orjson

from service.metrics.counters import Counters, Tally

log = logging.getLogger(__name__)


class WorkerExchange:
    """Each worker keeps its tally in a file. A dead worker's successor goes on from it, so that totals never fall."""

    def __init__(self, directory: Path | None, counters: Counters) -> None:
        self._counters = counters
        self._own = directory and _claim_file(directory)
        if self._own and self._own.exists():
            counters.resume(orjson.loads(self._own.read_bytes()))

    def share(self) -> None:
        if self._own:
            try:
                draft = self._own.with_suffix(".draft")
                draft.write_bytes(orjson.dumps(self._counters.tally()))
                draft.replace(self._own)
            except OSError as error:
                log.debug("cannot share this worker's counts: %s", error)

    def others(self) -> list[Tally]:
        if not self._own:
            return []
        return [orjson.loads(path.read_bytes()) for path in self._own.parent.glob("*.json") if path != self._own]


def _claim_file(directory: Path) -> Path:
    """Return the first tally file that no living worker holds. Its lock lasts as long as this process."""
    for number in itertools.count():
        descriptor = os.open(directory / f"{number}.lock", os.O_CREAT | os.O_RDWR)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            os.close(descriptor)
    return directory / f"{number}.json"
