"""Choosing which of a model's batches to measure."""

import random

from bn_core.errors import InvalidInput

_COST_MEMORY = 0.9  # the weight of the earlier timings, at each new one
MOST_SOURCES = 10_000  # whose turns are remembered; ten times what the service keeps apart


class Sampler:
    """Takes a share of the batches, or else as many as cost a share of the time that serving takes.

    Each source is sampled apart, or cameras that take turns could always be passed over.
    """

    def __init__(self, share: float | None, time_share: float, first_cost: float) -> None:
        """A cost is the time of measuring a batch, divided by the time of serving it."""
        self.share, self._time_share, self._cost = share, time_share, first_cost
        self._credit: dict[str | None, float] = {}  # a source's next batch is measured once this has risen to 0
        self._chance = random.Random(0)

    def sources(self) -> set[str | None]:
        return set(self._credit)

    def takes(self, source: str | None, by_default: bool = False) -> bool:
        """Say whether to measure a source's next batch. `by_default` takes all, unless a share was asked for."""
        if len(self._credit) >= MOST_SOURCES:
            self._credit.clear()
        credit, share = self._credit.get(source, 0), self.share or (1 if by_default else self._time_share / self._cost)
        is_due = credit >= 0
        spent = self._chance.uniform(0.5, 1.5) if is_due else 0  # at even gaps, a fault in every other batch could hide
        self._credit[source] = 0 if share >= 1 else credit + share - spent
        return is_due or share >= 1

    def note_cost(self, cost: float) -> None:
        self._cost = _COST_MEMORY * self._cost + (1 - _COST_MEMORY) * cost


def check_sample(sample: float | None) -> None:
    if sample is not None and not 0 < sample <= 1:
        raise InvalidInput("invalid_value", f"sample must be above 0 and at most 1, got {sample}")
