"""Noticing that a watched model no longer serves with the statistics that it was given."""

import logging
import warnings
from collections.abc import Callable, Iterable

from bn_client.torch.held import Held, are_alike, misfit
from bn_client.torch.modules import USUAL_EPS
from bn_client.torch.watched_pass import LayerReading, Parcel
from bn_client.watch.watcher import Altered

logger = logging.getLogger("bn_client.torch")

_LEAST_RENEWAL = 0.01  # in σ. A smaller change of the statistics leaves the later layers' inputs as usual
_WARNINGS = {
    "training": "runs in train mode, so each batch is normalized by itself, and changes the running statistics. "
    "Call eval(), and load the statistics again",
    "changed": "has running statistics that were changed behind the watcher, as train mode does. "
    "Load them again, or publish the model if the change is meant",
}


class Alterations:
    """Holds each measured pass's statistics against those that this library last gave the modules."""

    def __init__(self) -> None:
        self._known: dict[str, Held] = {}
        self._last: tuple[bytes, list[int]] = (b"", [])
        self._last_held: list[Held | None] = []  # keeps the ids in `_last` from being used again
        self._changed: str | None = None  # the first layer that has other statistics
        self._renewed: dict[str | None, str] = {}  # for each source that has yet to report it
        self._has_warned = False
        self._said: set[str] = set()

    def of(
        self, parcel: Parcel, readings: list[LayerReading], sources: Callable[[], Iterable[str | None]]
    ) -> Altered | None:
        """Return what the service has to know of this pass's statistics."""
        state = parcel.statistics.tobytes(), [*map(id, parcel.held)]
        if state != self._last:
            self._last, self._last_held = state, parcel.held
            self._changed = next(
                (x.layer for x in readings if x.held and not are_alike(x.statistics, x.held.statistics)), None
            )
            if renewed := [x.layer for x in readings if x.held and self._is_renewed(x.layer, x.held)]:
                self._renewed = dict.fromkeys(sources(), renewed[0])
            self._has_warned &= self._changed is not None
        if self._changed is not None:
            return Altered(self._changed, "changed")
        layer = self._renewed.pop(parcel.source, None)
        return None if layer is None else Altered(layer, "renewed")

    def warn(self, altered: Altered | None) -> None:
        """Warn once, until the statistics are right again."""
        if altered and altered.how in _WARNINGS and not self._has_warned:
            self._has_warned = True
            message = f"watch: the layer {altered.layer} {_WARNINGS[altered.how]}"
            if message in self._said:  # Python shows a warning only once
                logger.warning(message)
            self._said.add(message)
            warnings.warn(message, stacklevel=2)

    def _is_renewed(self, layer: str, now: Held) -> bool:
        """New statistics under the same γ and β are a routine change. The service checks the statistics themselves."""
        before, self._known[layer] = self._known.get(layer, now), now
        if before is now or not now.has_parameters_of(before):
            return False
        return misfit(before.statistics, now.statistics, USUAL_EPS) > _LEAST_RENEWAL
