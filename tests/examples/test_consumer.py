import json
import random
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from bn_client import Client, Offsets
from tests.support.api import HttpLayer
from tests.support.programs import eventually
from tests.support.server import Server


@pytest.mark.slow
def test_every_record_counts_once_through_kills_of_consumer_and_server(store, tmp_path, rng):
    values, chance, log = rng.normal(size=6000), random.Random(0), tmp_path / "log.jsonl"
    log.write_text("".join(json.dumps({"id": "x", "value": value}) + "\n" for value in values))
    with ExitStack() as stack:
        servers = [stack.enter_context(Server(tmp_path, store=store)) for _ in range(2)]
        layer = HttpLayer.create(servers[0].http, feature_names=["value"], averaging="exact")

        def consumer(server, batch_size):
            command = [sys.executable, "-m", "examples.consumer", layer.name, log, "--url", server.url]
            process = subprocess.Popen([*command, "--batch-size", str(batch_size)])
            stack.callback(process.kill)
            return process

        for kill in range(4):
            running = [consumer(server, chance.randint(1, 5)) for server in servers]  # they race for the stream
            goal = layer.document()["count"][0] + chance.randint(20, 100)
            eventually(lambda goal=goal: layer.document()["count"][0] >= goal)
            if kill % 2:
                servers[kill // 2].restart()
            for process in running:
                process.kill()
        assert consumer(servers[0], 777).wait(60) == 0
        [count], [mean] = (layer.document()[field] for field in ("count", "running_mean"))
        assert (count, layer.get("streams").json()["streams"]) == (len(values), {"log": log.stat().st_size})
        np.testing.assert_allclose(mean, values.mean(), rtol=1e-9)


def test_the_kafka_recipe_passes_gaps_in_the_offsets(server, new_layer):
    layer, records = new_layer(averaging="exact"), {0: 1.0, 1: 2.0, 2: 3.0, 4: 4.0, 5: 5.0}  # a marker took offset 3
    with Client(server.url) as client:
        for _ in range(2):
            position = client.streams(layer.name).get("partition-0", 0)
            polled = [offset for offset in records if offset >= position][:3]
            offsets = Offsets("partition-0", position, polled[-1] + 1)
            client.observe(layer.name, [[records[offset]] for offset in polled], offsets=offsets)
        assert (client.streams(layer.name), layer.document()["count"]) == ({"partition-0": 6}, [5])
