"""Which feed answers for a trouble that several show, so that one fault opens one incident.

A *subfeed* is a source, a tag or a key. Each topic's own rules are with its check.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from bn_core.arrays import Array, Flags
from bn_engine.monitor.judging.check import Suspects, Topic, TroubleFlags, Verdict
from bn_engine.monitor.judging.limits import VALUES
from bn_engine.monitor.judging.subject import KINDS, WHOLE, FeedId, FeedKind

_SMALL_SHARE = 0.25  # subfeeds with less of the rows answer for the whole feed only if it is usual without them
_STIRRING_SHARE = 0.1  # an incident in so many of the rows accounts for slight troubles in the feeds that share them
_FEWEST_FOR_MAJORITY = 3  # so many subfeeds with one trouble, if they are most of them, make it the whole feed's
_KINDS: tuple[FeedKind, ...] = ("key", "source", "tag")  # of two that hold the same rows, the first answers


class Standing(NamedTuple):
    """One feed in one step."""

    verdict: Verdict
    unusual: TroubleFlags
    gross: TroubleFlags  # those of them that no other mix of healthy rows could give
    open: TroubleFlags  # in its incidents


class Attribution(NamedTuple):
    own: dict[FeedId, TroubleFlags]  # what each feed answers for; feeds with nothing are left out
    witness: FeedId | None  # the subfeed whose numbers describe a trouble that most show, and the whole feed does not


class _Spread(NamedTuple):
    """How one topic's trouble is spread over one kind of subfeed. Each array has a number for each column."""

    suspects: Array
    rows: Array  # that they hold
    is_reported: Flags  # by subfeeds that hold enough rows to stir the others
    is_majority: Flags
    is_confined: Flags  # to these suspects,
    explains: Flags  # and large enough there to account for the whole feed's


def attribute(
    topics: Mapping[str, Topic], standings: Mapping[FeedId, Standing], rest: Callable[[list[FeedId]], TroubleFlags]
) -> Attribution:
    """Decide each trouble. `rest` gives the whole feed's troubles without the rows of some subfeeds of one kind.

    - A trouble in a few subfeeds is theirs, even where it shows in the whole feed. Of a source, a tag and a key that
      all show it, the one with the fewest rows answers.
    - Any other trouble that the whole feed shows, or that most subfeeds do, is the whole feed's.
    - A subfeed keeps what its incidents already have, and opens nothing that the whole feed's have.
    """
    whole = standings[WHOLE]
    troubled = {feed: each.unusual + each.open for feed, each in standings.items() if each.unusual or each.open}
    by_kind = {kind: {feed: each for feed, each in standings.items() if feed.kind == kind} for kind in _KINDS}
    spreads = {kind: _spreads(topics, whole, subfeeds, rest) for kind, subfeeds in by_kind.items()}
    may_open: dict[FeedKind, TroubleFlags] = {kind: TroubleFlags() for kind in KINDS}
    for name, topic in topics.items():
        own = [spreads[kind][name] for kind in _KINDS]
        explained = _any(spread.explains for spread in own)
        excused = _any(_excused(topics, name, spreads[kind]) for kind in _KINDS if _speak_for(whole, by_kind[kind]))
        of_whole = (whole.unusual[name] | _any(spread.is_majority for spread in own)) & ~excused & ~explained
        if topic.within:
            of_whole = of_whole & may_open["whole"][topic.within]
        if (rule := topic.own_rule("whole", troubled)) is not None:
            of_whole = whole.unusual[name] & rule
        may_open["whole"][name] = of_whole
        rows = [np.where(np.where(explained, x.explains, x.suspects > 0), x.rows, np.inf) for x in own]
        smallest = np.argmin(np.broadcast_arrays(*rows), axis=0)
        for place, kind in enumerate(_KINDS):
            common = (smallest == place) & ~of_whole & ~whole.open[name] & ~excused
            if topic.within:
                common = common & _any(x[topic.within] for x in (may_open[kind], may_open["whole"], whole.open))
            may_open[kind][name] = common if (rule := topic.own_rule(kind, troubled)) is None else rule

    stirred = {
        kind: TroubleFlags({x: _any(spreads[y][x].is_reported for y in _KINDS if y != kind) for x in topics})
        for kind in _KINDS
    }
    owned = {
        feed: each.unusual & (may_open[feed.kind] - (stirred.get(feed.kind, TroubleFlags()) - each.gross) + each.open)
        for feed, each in standings.items()
        if each.unusual
    }
    unseen = may_open["whole"] - whole.unusual
    showing = [feed for kind in _KINDS for feed, each in by_kind[kind].items() if each.unusual & unseen]
    witness = max(showing, key=lambda feed: standings[feed].verdict.rows, default=None)
    owned[WHOLE] = may_open["whole"] & (whole.unusual + standings[witness or WHOLE].unusual)
    return Attribution({feed: troubles for feed, troubles in owned.items() if troubles}, witness)


def _spreads(
    topics: Mapping[str, Topic],
    whole: Standing,
    subfeeds: Mapping[FeedId, Standing],
    rest: Callable[[list[FeedId]], TroubleFlags],
) -> dict[str, _Spread]:
    suspected = {feed: own for feed, each in subfeeds.items() if (own := _suspected(topics, each))}
    verdicts = [subfeeds[feed].verdict for feed in suspected]
    spreads, nothing = {}, np.zeros(1)
    for name, topic in topics.items():
        shown = [(own[name], subfeeds[feed]) for feed, own in suspected.items() if name in own]
        count = sum((flags for flags, _ in shown), nothing)
        rows = sum((flags * each.verdict.rows for flags, each in shown), nothing)
        known = sum((flags & each.open[name] for flags, each in shown), nothing)  # each has its incident already
        showing = sum((each.unusual[name] & ~each.open[name] for _, each in shown), nothing)
        peers = sum(feed in suspected or each.verdict.judged_columns(topic.check) for feed, each in subfeeds.items())
        are_few = (count - known <= 1) | (2 * (count - known) <= peers - known)
        are_few &= (count > 0) & ((rows < whole.verdict.rows) | (known > 0))
        # Leaving out a large subfeed changes the mix too much for a test. Its usual peers speak for the rest instead.
        is_doubtful = are_few & whole.unusual[name] & ((rows < _SMALL_SHARE * whole.verdict.rows) | (peers == count))
        # So they do for a single subfeed with a gross trouble, whose values may have been all of one tail.
        is_plain = (count == 1) & (peers > 1) & _any(flags & each.gross[name] for flags, each in shown)
        is_doubtful &= (rows < whole.verdict.rows) & ~is_plain
        causes = {name, *(x.name for x in topics.values() if x.is_in_rows and name in x.disturbs)}
        in_doubt = TroubleFlags(dict.fromkeys(causes, is_doubtful))
        without_them = partial(rest, [feed for feed, own in suspected.items() if own & in_doubt])
        suspects = Suspects(are_few, verdicts, whole.verdict, is_doubtful, without_them)
        is_confined, is_majority = (
            topic.is_confined_to(suspects),
            (2 * showing > peers - known) & (showing >= _FEWEST_FOR_MAJORITY) & topic.is_in_rows,
        )
        is_reported = (known > 0) & (rows >= _STIRRING_SHARE * whole.verdict.rows)
        spreads[name] = _Spread(
            count, rows, is_reported, is_majority, is_confined, is_confined & topic.is_all_of_it(suspects)
        )
    return spreads


def _suspected(topics: Mapping[str, Topic], subfeed: Standing) -> TroubleFlags:
    """Return what a subfeed shows now, and what it has an incident for and could not show in this step."""
    hidden = {name: flags for name, flags in subfeed.open.items() if topics[name].may_hide(subfeed.verdict)}
    return subfeed.unusual + TroubleFlags(hidden) if hidden else subfeed.unusual


def _speak_for(whole: Standing, subfeeds: Mapping[FeedId, Standing]) -> bool:
    """Say whether the subfeeds whose values were judged hold most of the rows."""
    return (
        2 * sum(x.verdict.rows for x in subfeeds.values() if x.verdict.has_judged(VALUES.check)) >= whole.verdict.rows
    )


def _excused(topics: Mapping[str, Topic], name: str, spreads: Mapping[str, _Spread]) -> Flags:
    """Return the columns that no subfeed shows this trouble in, and whose mix another trouble has changed."""
    causes = (spreads[other].is_confined for other, topic in topics.items() if name in topic.disturbs)
    return np.asarray(_any(causes) & (spreads[name].suspects == 0))


def _any(flags: Iterable[Flags]) -> Flags:
    return reduce(np.logical_or, flags, np.zeros(1, bool))
