"""Which sources and keys get a feed. Names may be junk, so one that comes once must not cost anything for long."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bn_core.steps import DAY
from bn_engine.monitor.alarm.feed import Feed
from bn_engine.monitor.judging.measures import FEWEST_ROWS_A_STEP
from bn_engine.monitor.judging.subject import FeedId, Subject

MOST_FEEDS = {"source": 1000, "key": 10_000}  # of one layer or model. Tags are bounded by its snapshots
IDLE_SECONDS = 30 * DAY  # then a source is forgotten, and so is a key that no file taught

_MOST_STRANGERS = 100  # names that have come in one step only


class Admission(NamedTuple):
    new: list[FeedId]
    forgotten: list[Feed]
    is_full: bool  # some names got no feed


def admit(subject: Subject, most: int, feeds: Sequence[Feed], rows: Mapping[FeedId, int], now: int) -> Admission:
    """Decide on the feeds of one kind, given each name's rows in this step."""
    present = {feed.id for feed in feeds}
    names = sorted(rows.keys() - present, key=lambda name: (-rows[name], name))
    known = {name: None for name in names if subject.is_known(name)}
    faint = [name for name in names if name not in known and rows[name] < FEWEST_ROWS_A_STEP]
    busy = [name for name in names if name not in known and rows[name] >= FEWEST_ROWS_A_STEP]
    wanted = [*known, *busy, *faint[:_MOST_STRANGERS]]

    absent = [feed for feed in feeds if feed.id not in rows and feed.is_disposable]
    strangers = sorted((feed for feed in absent if feed.is_stranger), key=lambda feed: feed.rows_lately)
    forgotten = dict.fromkeys([*strangers[:-_MOST_STRANGERS], *(feed for feed in absent if _is_idle(feed, now))])

    def make_room(count: int, spare: Sequence[Feed]) -> None:
        lacking = len(feeds) - len(forgotten) + count - most
        forgotten.update(dict.fromkeys([feed for feed in spare if feed not in forgotten][: max(lacking, 0)]))

    make_room(len(wanted), strangers)
    if known:
        make_room(len(known), [feed for feed in feeds if feed.is_disposable and not subject.is_known(feed.id)])
    room = max(most - len(feeds) + len(forgotten), 0)
    return Admission(wanted[:room], list(forgotten), len(wanted) > room)


def _is_idle(feed: Feed, now: int) -> bool:
    """A feed that is silent together with the whole feed is still awaited."""
    return (feed.state.last_step or now) <= now - IDLE_SECONDS and not feed.docket.unreported
