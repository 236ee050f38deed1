"""Learn from a log of JSON lines, each record once, however often this program or the server is killed.

The service's position is the only one. With Kafka, it is what you pass to `seek` for each partition.
"""

import argparse
import json
import time
from itertools import islice
from pathlib import Path

import pyarrow as pa

from bn_client import Client, Conflict, Offsets, Unavailable


def read(log: Path, position: int, most: int) -> tuple[list[dict[str, float]], int]:
    """Some records from a byte offset on, and the offset after them. A line that is still being written waits."""
    with log.open("rb") as file:
        file.seek(position)
        lines = [line for line in islice(file, most) if line.endswith(b"\n")]
    return [json.loads(line) for line in lines], position + sum(map(len, lines))


def consume(client: Client, layer: str, log: Path, stream: str, batch_size: int) -> None:
    """Until the log's end."""
    position = client.streams(layer).get(stream, 0)
    while True:
        records, end = read(log, position, batch_size)
        if not records:
            return
        table = pa.Table.from_struct_array(pa.array(records))
        try:
            client.observe(layer, table, extra="ignore", offsets=Offsets(stream, position, end))
            position = end
        except Conflict as conflict:  # an earlier run, or another consumer, got further
            if conflict.position is None:
                raise
            position = conflict.position


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layer", help="It has feature_names, and the averaging exact or decay.")
    parser.add_argument("log", type=Path)
    parser.add_argument("--stream", default="log")
    parser.add_argument("--batch-size", type=int, default=500)
    parser.add_argument("--url")
    arguments = parser.parse_args()
    with Client(arguments.url) as client:
        while True:
            try:
                return consume(client, arguments.layer, arguments.log, arguments.stream, arguments.batch_size)
            except Unavailable as error:
                print(f"waiting for the service: {error}")
                time.sleep(1)


if __name__ == "__main__":
    main()
