"""Ioffe and Szegedy's sigmoid network (2015, section 4.1), with its BatchNorm layers in the service.

Start `bnserve serve`, then run `python -m examples.paper`.
"""

import argparse
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import nn

from bn_client import BatchNormError, Client
from bn_client.torch import RemoteBatchNorm
from examples.digits import Digits, learn, train_and_test
from examples.paper_report import LOCAL, PERCENTILES, PLAIN, REMOTE, Results, Run, draw, summary

WIDTH = 100
BATCH_SIZE = 60
TEST_EVERY = 10


def sigmoid_network(normalization: Callable[[], nn.Module], seed: int) -> nn.Sequential:
    """The seed alone decides the weights, so that all variants start from the same ones."""
    generator = torch.Generator().manual_seed(seed)

    def linear(inputs: int, outputs: int) -> nn.Linear:
        layer = nn.Linear(inputs, outputs, dtype=torch.float64)
        nn.init.normal_(layer.weight, std=0.1, generator=generator)
        nn.init.zeros_(layer.bias)
        return layer

    layers: list[nn.Module] = [nn.Flatten()]
    for inputs in (64, WIDTH, WIDTH):
        layers += [linear(inputs, WIDTH), normalization(), nn.Sigmoid()]
    return nn.Sequential(*layers, linear(WIDTH, 10)).double()


@contextmanager
def remote_layers(client: Client) -> Iterator[Callable[[], nn.Module]]:
    """Makes new layers in the service, and deletes them afterwards."""
    with ExitStack() as cleanup:

        def new_layer() -> nn.Module:
            module = RemoteBatchNorm(client, f"paper.{secrets.token_hex(6)}", WIDTH)
            cleanup.callback(client.delete, module.name)
            return module

        yield new_layer


def train(model: nn.Sequential, data: tuple[Digits, Digits], rate: float, steps: int, seed: int) -> Run:
    training_set, test_set = data
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    up_to_last_sigmoid, head = model[:-2], model[-2:]
    tested, accuracy, percentiles = [], [], []
    for step, batch in zip(range(1, steps + 1), training_set.batches(BATCH_SIZE, seed), strict=False):
        learn(model, optimizer, batch)
        if step % TEST_EVERY == 0 or step == steps:
            with torch.no_grad():
                sigmoid_input = up_to_last_sigmoid.eval()(test_set.images)
                guesses = head(sigmoid_input).argmax(1)
            tested.append(step)
            accuracy.append(float((guesses == test_set.labels).double().mean()))
            percentiles.append(np.percentile(sigmoid_input[:, 0].numpy(), PERCENTILES))
    return Run(np.array(tested), np.array(accuracy), np.array(percentiles))


def experiment(client: Client, rates: list[float], seeds: int, steps: int, plain_steps: int) -> Results:
    data = train_and_test(torch.float64)
    results: Results = {rate: {PLAIN: [], LOCAL: [], REMOTE: []} for rate in rates}
    for rate, runs in results.items():
        for seed in range(seeds):
            print(f"learning rate {rate:g}, seed {seed}", file=sys.stderr)
            with remote_layers(client) as remote_layer:
                runs[REMOTE].append(train(sigmoid_network(remote_layer, seed), data, rate, steps, seed))
            runs[LOCAL].append(train(sigmoid_network(lambda: nn.BatchNorm1d(WIDTH), seed), data, rate, steps, seed))
            runs[PLAIN].append(train(sigmoid_network(nn.Identity, seed), data, rate, plain_steps, seed))
    return results


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--url", help="the service; if None, BN_URL or the local one")
    parser.add_argument("--rates", type=float, nargs="+", default=[0.5, 2.5], help="learning rates")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each variant")
    parser.add_argument("--steps", type=int, default=600, help="steps with BatchNorm")
    parser.add_argument("--plain-steps", type=int, default=3000, help="steps without, which takes more")
    parser.add_argument("--target", type=float, default=0.95, help="the test accuracy to count steps to")
    parser.add_argument("--output", type=Path, default=Path("docs/images/paper.png"), help="the figure")
    arguments = parser.parse_args(argv)
    if not all(value > 0 for value in (arguments.seeds, arguments.steps, arguments.plain_steps, *arguments.rates)):
        parser.error("--rates, --seeds, --steps and --plain-steps must be above 0")
    if not 0 < arguments.target <= 1:
        parser.error("--target is a fraction, such as 0.95")
    try:
        with Client(arguments.url) as client:
            results = experiment(client, arguments.rates, arguments.seeds, arguments.steps, arguments.plain_steps)
    except BatchNormError as error:
        sys.exit(f"error: {error}")
    print(summary(results, arguments.target))
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    draw(results, arguments.target).savefig(arguments.output)


if __name__ == "__main__":
    main()
