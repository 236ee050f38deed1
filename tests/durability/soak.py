"""`make soak`: retrying writers while servers, workers and the database are killed or frozen, then the exact check."""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack

import psutil

from tests.durability.forked import ForkedServer
from tests.durability.watched_feed import WatchedFeed
from tests.durability.writers import RetryingWriters
from tests.support.postgres import Postgres
from tests.support.programs import eventually
from tests.support.server import Server

KILLS_A_HANG = 26


def restart_database(database):
    database.kill()
    database.start()


def kill_a_worker(server):
    random.choice(eventually(server.workers)).kill()


def freeze(what, seconds):
    with what.frozen():
        time.sleep(seconds)


def soak(title, survivor, others, faults, hangs, kills, writes):
    """The survivor is never killed, so that its memory shows a leak. The longest hang outlasts every timeout."""
    start, memory, done = time.monotonic(), [], Counter()
    with WatchedFeed(survivor) as feed, RetryingWriters([survivor, *others], trainers=96, allowed=0) as writers:

        def amid_writes(count):
            """Half of them come before the fault, and the rest are left to run into it."""
            writers.allowed = max(writers.allowed, len(writers.versions)) + count
            writers.wait_for(writers.allowed - count // 2 - len(writers.versions))

        for kill in range(kills):
            name, fault = faults[kill % len(faults)]
            amid_writes(writes // kills)
            fault()
            done[f"{name} killed"] += 1
            if kill % KILLS_A_HANG == 0:
                turn = kill // KILLS_A_HANG
                name = [*hangs][turn % len(hangs)]
                amid_writes(writes // kills)
                freeze(hangs[name], (12, 1, 7)[turn % 3])
                done[f"{name} frozen"] += 1
                print(f"{title}: {kill + 1} kills, {len(writers.versions):,} writes", file=sys.stderr)
            memory.append(psutil.Process(survivor.process.pid).memory_info().rss >> 20)
        writers.finish_and_check()
        strays = feed.finish_and_check()
    quarters = [memory[len(memory) * quarter // 4 - 1] for quarter in (1, 2, 3, 4)]
    print(
        f"{title}: {len(writers.versions):,} writes, {writers.replays} of them answered by a replay; {writers.done}; "
        f"{dict(done)}; none lost, doubled or torn; the survivor's MiB after each quarter {quarters}; "
        f"{len(feed.faults)} faults in a feed, each with one incident; other incidents: {strays}; "
        f"{time.monotonic() - start:.0f} s",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="in all, half of them on each database")
    parser.add_argument("--writes", type=int, default=100_000)
    parser.add_argument("--only", choices=["sqlite", "postgres"], help="run that half alone")
    arguments = parser.parse_args()
    share = arguments.kills // 2, arguments.writes // 2
    random.seed(0)
    with tempfile.TemporaryDirectory() as home:
        if arguments.only != "postgres":
            with Server(home) as survivor, ForkedServer(home) as victim, Server(home, workers=2) as pair:
                faults = [("worker", lambda: kill_a_worker(pair)), *[("server", victim.restart)] * 9]
                soak("SQLite", survivor, [victim, pair], faults, {"server": victim}, *share)
        if arguments.only != "sqlite":
            with ExitStack() as stack:
                database = stack.enter_context(Postgres())
                survivor, victim = (stack.enter_context(x(home, store=database.url())) for x in (Server, ForkedServer))
                faults = [("database", lambda: restart_database(database)), *[("replica", victim.restart)] * 4]
                soak("PostgreSQL", survivor, [victim], faults, {"replica": victim, "database": database}, *share)


if __name__ == "__main__":
    main()
