"""Which feed answers for a fault that several show. One fault opens one incident."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from bn_engine.arrays import Array, Flags
from bn_engine.monitor.alarm.subject import WHOLE, FeedId, Kind
from bn_engine.monitor.alarm.verdict import GAPS, STATISTICS, STUCK, VALUES, VOLUME
from bn_engine.tuning import TUNING

_TUNED = TUNING.incidents
_KINDS: tuple[Kind, ...] = ("key", "source", "tag")  # of two that hold the same rows, the first answers


class Standing(NamedTuple):
    """What attribution needs to know of one feed in one step. The flags are topics."""

    unusual: Flags
    open: Flags  # in its incident
    rows: int
    judged: bool  # its values were held against limits
    lacking: float | None  # the rows that it falls short by; None if its volume is not judged


class Attribution(NamedTuple):
    own: dict[FeedId, Flags]  # the topics that each feed answers for; feeds with none are left out
    witness: FeedId | None  # the part whose numbers describe a fault that most parts show, and the whole feed does not


class _Split(NamedTuple):
    """One way to split the traffic, such as by source, with each topic's suspects among its parts."""

    suspects: dict[FeedId, Flags]
    count: Array  # type: ignore[assignment]  # of suspects, for each topic
    rows: Array  # that they hold
    is_majority: Flags
    explains: Flags  # the fault is in these suspects alone
    excuses: Flags  # their rows or values are gone, which changes the mix in the feeds that they are part of


def attribute(standings: Mapping[FeedId, Standing], still_unusual: Callable[[list[FeedId]], Flags]) -> Attribution:
    """Decide each topic. `still_unusual` gives the whole feed's topics without the rows of some parts of one kind.

    - A fault in a few parts is theirs, even where it shows in the whole feed. Of a source, a tag and a key that all
      show it, it is that of the one with the fewest rows.
    - Any other fault that the whole feed shows, or that most parts do, is the whole feed's.
    - A part keeps what its incident already has, and opens nothing that the whole feed's incident has.
    """
    whole = standings[WHOLE]
    splits = [_split(kind, standings, still_unusual) for kind in _KINDS]
    explained = np.logical_or.reduce([split.explains for split in splits])
    excused = np.logical_or.reduce([split.excuses for split in splits])
    in_most_parts = np.logical_or.reduce([split.is_majority for split in splits])
    of_whole = ((whole.unusual & ~excused) | in_most_parts) & ~explained
    of_whole[STATISTICS] = whole.unusual[STATISTICS]
    of_whole[STUCK] &= of_whole[VALUES]

    candidates = [np.where(explained, split.explains, split.count > 0) for split in splits]
    chosen = np.argmin([np.where(ok, split.rows, np.inf) for ok, split in zip(candidates, splits, strict=True)], axis=0)
    tags = [each for feed, each in standings.items() if feed.kind == "tag"]
    spoilt_table = np.logical_or.reduce([(each.unusual | each.open)[STATISTICS] for each in (whole, *tags)])
    own = {WHOLE: of_whole}
    for place, split in enumerate(splits):
        may_open = (chosen == place) & ~of_whole & ~whole.open & ~excused
        may_open[STUCK] &= (may_open | of_whole | whole.open)[VALUES]
        may_open[STATISTICS] = ~spoilt_table if _KINDS[place] == "key" else True  # a tag has statistics of its own
        for feed in split.suspects:
            own[feed] = standings[feed].unusual & (may_open | standings[feed].open)

    unseen = of_whole & ~whole.unusual
    showing = [feed for split in splits for feed in split.suspects if (standings[feed].unusual & unseen).any()]
    witness = max(showing, key=lambda feed: standings[feed].rows, default=None)
    own[WHOLE] = of_whole & (whole.unusual | (witness is not None and standings[witness].unusual))
    return Attribution({feed: topics for feed, topics in own.items() if topics.any()}, witness)


def _split(kind: Kind, standings: Mapping[FeedId, Standing], still_unusual: Callable[[list[FeedId]], Flags]) -> _Split:
    whole = standings[WHOLE]
    parts = {feed: each for feed, each in standings.items() if feed.kind == kind}
    suspects = {feed: flags for feed, each in parts.items() if (flags := _suspected(each)).any()}
    count, rows, showing = np.zeros((3, *whole.unusual.shape))
    for feed, flags in suspects.items():
        count += flags
        rows += flags * parts[feed].rows
        showing += parts[feed].unusual
    peers = np.full(whole.unusual.shape, sum(each.judged or feed in suspects for feed, each in parts.items()))
    peers[VOLUME] = sum(each.lacking is not None or feed in suspects for feed, each in parts.items())

    explains = ((count == 1) | (2 * count <= peers)) & (count > 0) & (rows < whole.rows)
    explains[STATISTICS] = False
    # Leaving out a large part changes the mix too much for this test. Its usual peers speak for the rest instead.
    needs_proof = explains & whole.unusual & ((rows < _TUNED.small_part * whole.rows) | (peers == count))
    if needs_proof[[GAPS, VALUES]].any():
        with_bad_values = [feed for feed, flags in suspects.items() if flags[[GAPS, VALUES]].any()]
        explains &= ~(needs_proof & still_unusual(with_bad_values))
    excuses = np.zeros_like(explains)
    if 2 * sum(each.rows for each in parts.values() if each.judged) >= whole.rows:  # so the parts can speak for it
        excuses[GAPS] = explains[VOLUME] & (count[GAPS] == 0)
        excuses[VALUES] = (explains[VOLUME] | explains[GAPS]) & (count[VALUES] == 0)
    lacking = sum(parts[feed].lacking or 0 for feed in suspects)
    explains[VOLUME] &= lacking >= _TUNED.explained_share * (whole.lacking or 0)
    is_majority = (2 * showing > peers) & (showing >= _TUNED.fewest_for_majority)
    return _Split(suspects, count, rows, is_majority, explains, excuses)


def _suspected(part: Standing) -> Flags:
    """Return what a part shows now, and what it has an incident for and could not show in this step."""
    unseen = np.zeros_like(part.open)
    unseen[:VOLUME] = not part.judged
    unseen[VOLUME] = not part.rows
    return part.unusual | (part.open & unseen)
