"""Random operations on layers, keyed tables and whole models. After each, every answer equals a plain reference's."""

import copy
import random
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pytest
import torch

from bn_cli import main
from bn_client import Client
from tests.support.api import refused, unique_name
from tests.support.oracle import assert_close

FEATURES = ["x", "y"]
LEVELS = {"a": 100, "b": -5, "7": 3000, "é.": 0}  # of each key's rows
SPELLINGS = {"b": ["b", "b ", " b"], "7": ["7", 7]}
TAGS = ["prod", "next"]
MIN_COUNT = 6
STEPS = 60


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


@dataclass
class Reference:
    """One layer, in torch."""

    config: dict
    starts_from_first_batch: bool
    mean: torch.Tensor = field(default_factory=lambda: tensor([0, 0]))
    var: torch.Tensor = field(default_factory=lambda: tensor([1, 1]))
    weight: torch.Tensor = field(default_factory=lambda: tensor([1, 1]))
    bias: torch.Tensor = field(default_factory=lambda: tensor([0, 0]))
    batches: list = field(default_factory=list)

    def learn(self, rows):
        self.batches.append(rows := tensor(rows))
        if self.config["averaging"] == "exact":
            self.var, self.mean = torch.var_mean(torch.cat(self.batches), 0)
        else:
            momentum = 1 if self.starts_from_first_batch and len(self.batches) == 1 else 0.1
            torch.nn.functional.batch_norm(rows, self.mean, self.var, training=True, momentum=momentum)

    def output(self, row, key=None):
        serving = key if key and sum(map(len, key.batches)) >= MIN_COUNT else self
        eps = self.config["eps"] * (self.config["scaling"] == "batchnorm")
        return (tensor(row) - serving.mean) / (serving.var + eps).sqrt() * self.weight + self.bias


class Life:
    """A plain layer. `layers` has the reference of each layer, by its name under the subject's, and `tags` copies."""

    members = ("",)
    route = "layers"

    def __init__(self, server, seed, folder):
        self.server, self.folder, self.name = server, folder, unique_name()
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.layers, self.tags, self.last_write = {}, {}, None

    def live(self):
        operations = [self.learn] * 6 + [self.set_affine, self.set_eps, self.tag, self.roll_back, self.repeat] * 2
        operations += [self.delete, self.start_over_and_repeat, self.move]
        for _ in range(STEPS):
            self.random.choice(operations)() if self.layers else self.create(self.any_config())
            for tag, layers in {None: self.layers, **self.tags}.items() if self.layers else ():
                self.check(layers, {"snapshot": tag} if tag else {})

    def call(self, method, path, body=None, once=None, **query):
        headers = {"Idempotency-Key": once} if once else {}
        answer = self.server.http.request(method, f"/v1/{path}", json=body, params=query, headers=headers)
        assert answer.is_success, answer.text
        return answer

    def layer(self, member):
        return f"layers/{self.name}.{member}".rstrip(".")

    def any_config(self):
        choose = self.random.choice
        options = {"averaging": ["ema", "exact"], "scaling": ["batchnorm", "standard"], "eps": [1e-5, 0.5]}
        return {option: choose(values) for option, values in options.items()}

    def rows(self, level=50):
        return self.rng.normal(level, 3, (self.random.randint(2, 5), 2)).tolist()

    def start(self, config):
        self.layers = {member: Reference(dict(config), config["scaling"] == "standard") for member in self.members}

    def create(self, config):
        self.call("PUT", self.layer(""), config | {"feature_names": FEATURES})
        self.start(config)

    def write(self, send, apply):
        """Send a write with a new idempotency key, and keep it for a repeat."""
        once = unique_name()
        self.last_write = (lambda: send(once)), apply
        send(once)
        apply()

    def learn(self):
        member, rows = self.random.choice(self.members), self.rows()
        path = f"{self.layer(member)}/{self.random.choice(['train', 'observe'])}"
        self.write(lambda once: self.call("POST", path, {"data": rows}, once), lambda: self.layers[member].learn(rows))

    def repeat(self):
        if self.last_write:
            self.last_write[0]()

    def start_over_and_repeat(self):
        last_write, config = self.last_write, self.layers[self.members[0]].config
        self.delete()
        self.create(config)
        for step in last_write or ():
            step()

    def set_affine(self):
        member, (weight, bias) = self.random.choice(self.members), self.rng.normal(5, 2, (2, 2)).tolist()
        self.call("PUT", f"{self.layer(member)}/state", {"weight": weight, "bias": bias})
        self.layers[member].weight, self.layers[member].bias = tensor(weight), tensor(bias)

    def set_eps(self):
        member, eps = self.random.choice(self.members), self.random.choice([1e-3, 2.0])
        self.call("PATCH", self.layer(member), {"eps": eps})
        self.layers[member].config["eps"] = eps

    def tag(self):
        tag = self.random.choice(TAGS)
        self.call("PUT", f"{self.route}/{self.name}/snapshots/{tag}", replace=True)
        self.tags[tag] = copy.deepcopy(self.layers)

    def roll_back(self):
        if self.tags:
            tag = self.random.choice([*self.tags])
            self.call("POST", f"{self.route}/{self.name}/rollback", {"snapshot": tag})
            self.layers = copy.deepcopy(self.tags[tag])

    def delete(self):
        self.call("DELETE", f"{self.route}/{self.name}", force=True)
        self.layers, self.tags, self.last_write = {}, {}, None

    def move(self):
        """Export, delete and import."""
        file, layers = self.folder / f"layers.{self.random.choice(['safetensors', 'pt'])}", self.layers
        assert main(["export", "--prefix", self.name, "-o", str(file), "--url", self.server.url]) == 0
        self.delete()
        assert main(["import", str(file), "--prefix", self.name, "--url", self.server.url]) == 0
        self.layers = layers

    def check(self, layers, pin):
        for member in self.members:
            row = self.rows()[0]
            answer = self.call("POST", f"{self.layer(member)}/infer", {"data": [row]}, **pin).json()
            assert_close(answer["data"][0], layers[member].output(row), 1e-9)


class ModelLife(Life):
    members = ("bn1", "block.bn")
    route = "models"

    def create(self, config):
        layers = [{"name": member, "config": config | {"num_features": 2}} for member in self.members]
        self.write(
            lambda once: self.call("PUT", f"models/{self.name}", {"layers": layers}, once), lambda: self.start(config)
        )

    def start_over_and_repeat(self):
        """A repeat of the write that created the model creates it again."""
        self.delete()
        self.create(self.any_config())
        send, apply = self.last_write
        self.learn()
        self.delete()
        send()
        apply()


class TableLife(Life):
    """The reference of a key is under the key itself."""

    route = "models"

    def create(self, config):
        named = config | {"feature_names": FEATURES}
        way = self.random.choice(["layer", "model", "fit"])
        if way == "layer":
            self.call("PUT", self.layer(""), named)
        elif way == "model":
            self.call("PUT", f"models/{self.name}", {"layers": [{"name": "", "config": named}]})
        self.start(config)
        if way == "fit":
            self.learn(**config)

    def learn(self, **config):
        by_key = {key: self.rows(LEVELS[key]) for key in self.random.sample([*LEVELS], 2)}
        spelt = {key: self.random.choice(SPELLINGS.get(key, [key])) for key in by_key}
        records = [{"k": spelt[key], "x": x, "y": y} for key, rows in by_key.items() for x, y in rows]

        def observe(once):
            self.call("POST", f"models/{self.name}/observe", {"data": records}, once, key="k")

        def fit(once):
            with Client(self.server.url) as client:
                client.fit(self.name, pd.DataFrame(records), by="k", idempotency_key=once, **config)

        def apply():
            self.layers[""].learn([row for rows in by_key.values() for row in rows])
            for key, rows in by_key.items():
                self.layers.setdefault(key, Reference(self.layers[""].config, True)).learn(rows)

        self.write(fit if config or self.random.random() < 0.3 else observe, apply)
        if config:
            self.last_write = None  # it names a config, which a later change would contradict

    def tag(self):
        super().tag()
        self.learn()
        for tag in [tag for tag, layers in self.tags.items() if len(layers) > 1]:
            alone = self.server.http.put(f"/v1/{self.layer('')}/snapshots/{tag}?replace=true")
            assert f"/v1/models/{self.name}/snapshots" in refused(alone, 409, "snapshot_conflict")

    def check(self, layers, pin):
        keys = [(key, spelling) for key in [*LEVELS, "unknown"] for spelling in SPELLINGS.get(key, [key])]
        records = [{"k": spelling, "x": 1.0, "y": 200.0} for _, spelling in keys]
        path = f"models/{self.name}/infer"
        answers = self.call("POST", path, {"data": records}, key="k", min_count=MIN_COUNT, **pin).json()["data"]
        for (key, spelling), answer in zip(keys, answers, strict=True):
            assert answer["k"] == spelling
            assert_close([answer["x"], answer["y"]], layers[""].output([1, 200], layers.get(key)), 1e-9)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("life", [Life, ModelLife, TableLife])
def test_answers_equal_the_reference_after_every_operation(server, tmp_path, life, seed):
    life(server, seed, tmp_path).live()
