"""How the workers of one server see each other's counts."""

import logging
import uuid
from pathlib import Path

import orjson

from service.metrics.counters import Counters, Tally

log = logging.getLogger(__name__)


class WorkerExchange:
    """Each worker keeps its tally in a file. A dead worker's file stays, so that totals never fall."""

    def __init__(self, directory: Path | None) -> None:
        self._own = directory and directory / f"{uuid.uuid4().hex}.json"

    def share(self, counters: Counters) -> None:
        if self._own:
            try:
                draft = self._own.with_suffix(".draft")
                draft.write_bytes(orjson.dumps(counters.tally()))
                draft.replace(self._own)
            except OSError as error:
                log.debug("cannot share this worker's counts: %s", error)

    def others(self) -> list[Tally]:
        if not self._own:
            return []
        return [orjson.loads(path.read_bytes()) for path in self._own.parent.glob("*.json") if path != self._own]
