"""Print a table for each interface, with our time at each size and its ratio to the alternative's."""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from benchmarks import servers
from benchmarks.breadth import commands, networks, tables
from benchmarks.breadth.case import Case, best_seconds
from benchmarks.load import BOTH_CORES
from bn_client import Client


class Interface(NamedTuple):
    cases: Callable[[Client, int, int], Iterator[Case]]  # given a client, its port and a size
    unit: str
    small: int
    large: int


INTERFACES = {
    "HTTP": Interface(tables.over_http, "rows", 100, 30_000),
    "clients": Interface(tables.through_the_clients, "rows", 100, 30_000),
    "local layer": Interface(tables.in_a_local_layer, "rows", 100, 30_000),
    "commands": Interface(commands.on_a_file, "rows", 3_000, 200_000),
    "networks": Interface(networks.through_the_client, "layers", 3, 50),
    "pages": Interface(networks.on_the_pages, "layers", 3, 50),
}


def survey(title: str, only: str) -> None:
    cases, unit, small, large = INTERFACES[title]
    sizes, their_seconds = (small, large, 10 * large), cache(best_seconds)
    cells: defaultdict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    with servers.service(BOTH_CORES) as server, Client(f"http://127.0.0.1:{server.port}") as client:
        for size in sizes:
            for case in cases(client, server.port, size):
                if only in case.name:
                    seconds = best_seconds(case.ours)
                    milliseconds, ratio = 1000 * seconds, seconds / their_seconds(case.theirs)
                    cells[case.name, case.alternative][size] = (
                        f"{milliseconds:,.{int(milliseconds < 10)}f}; {ratio:.1f}×"
                    )
    print(f"\n| {title} | beside | {' | '.join(f'{size:,} {unit}' for size in sizes)} |\n|---|---|--:|--:|--:|")
    for names, own in cells.items():
        print(f"| {' | '.join([*names, *(own.get(size, '') for size in sizes)])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=[*INTERFACES])
    parser.add_argument("--only", default="", help="the cases whose name contains this")
    arguments = parser.parse_args()
    for title in arguments.interfaces:
        survey(title, arguments.only)


if __name__ == "__main__":
    main()
