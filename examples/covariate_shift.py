"""Covariate shift inside a network: which layers of a small CNN notice noisy or dimmed images.

Start `bnserve serve`, then run `python -m examples.covariate_shift`.
"""

import argparse
import secrets
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from bn_client import BatchNormError, Client
from bn_client.torch import publish, watch
from examples.digits import Digits, learn, train_and_test

CONDITIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "clean": lambda images: images,
    "noise, σ 0.2": lambda images: images + 0.2 * torch.randn_like(images),
    "noise, σ 0.5": lambda images: images + 0.5 * torch.randn_like(images),
    "dimmed to 70%": lambda images: 0.7 * images,
    "dimmed to 30%": lambda images: 0.3 * images,
}
BLOCKS = {"bn1": (1, 16, 1), "bn2": (16, 32, 1), "bn3": (32, 32, 2), "bn4": (32, 64, 2)}  # in, out, stride


class Finding(NamedTuple):
    example: Tensor
    accuracy: float
    scores: list[float]  # one a layer
    drifted: list[bool]


def trained_network(training_set: Digits, steps: int) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for depth, (name, (inputs, outputs, stride)) in enumerate(BLOCKS.items(), 1):
        layers[f"conv{depth}"] = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        layers[name] = nn.BatchNorm2d(outputs)
        layers[f"relu{depth}"] = nn.ReLU()
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), head=nn.Linear(outputs, 10))
    model = nn.Sequential(layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)  # lets the running statistics catch up
    for _, batch in zip(range(steps), training_set.batches(64, seed=0), strict=False):
        learn(model, optimizer, batch)
        schedule.step()
    return model


def serve(model: nn.Module, client: Client, traffic: Digits) -> Finding:
    """Each kind of traffic gets layers of its own, so that their drift windows do not mix."""
    prefix = f"shift.{secrets.token_hex(6)}"
    with ExitStack() as cleanup:
        names = [layer.name for layer in publish(model, client, prefix)]
        for name in names:
            cleanup.callback(client.delete, name)
        with watch(model, client, prefix) as watcher:
            accuracy = traffic.accuracy(model)
        if watcher.last_error:
            raise watcher.last_error
        reports = [settled_drift(client, name) for name in names]
    return Finding(traffic.images[0, 0], accuracy, [score for score, _ in reports], [flag for _, flag in reports])


def settled_drift(client: Client, name: str) -> tuple[float, bool]:
    """With several workers, traffic can take two seconds to show."""
    for _ in range(50):
        report = client.drift(name)
        if report.score is not None:
            return report.score, report.drifted
        time.sleep(0.1)
    sys.exit(f"error: the service shows no traffic for {name}")


def summary(findings: dict[str, Finding]) -> str:
    lines = [f"| Images | Accuracy | {' | '.join(BLOCKS)} |", "|---" * (2 + len(BLOCKS)) + "|"]
    for condition, finding in findings.items():
        cells = (f"{score:.2f}{' drifted' * flag}" for score, flag in zip(finding.scores, finding.drifted, strict=True))
        lines.append(f"| {condition} | {finding.accuracy:.1%} | {' | '.join(cells)} |")
    return "\n".join(lines)


def draw(findings: dict[str, Finding]) -> Figure:
    figure = Figure(figsize=(11, 4.2), dpi=130, layout="constrained")
    images, bars = figure.subplots(2, len(findings), sharey="row", height_ratios=[1, 2.4])
    for image, axes, (condition, finding) in zip(images, bars, findings.items(), strict=True):
        image.imshow(finding.example.numpy(), cmap="gray", vmin=0, vmax=1)
        image.set_title(f"{condition}\n{finding.accuracy:.1%} correct", size=11)
        image.set_axis_off()
        colors = ["#d55e00" if flag else "#8fb8d8" for flag in finding.drifted]
        axes.bar_label(axes.bar(list(BLOCKS), finding.scores, color=colors), fmt="%.2f", padding=2, size=9)
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(y=0.1)
    bars[0].set_ylabel("Worst channel's drift score, in σ")
    figure.supxlabel("BatchNorm layers, from input to output. Orange: the service reports drift.", size=10)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--url", help="the service; if None, BN_URL or the local one")
    parser.add_argument("--steps", type=int, default=400, help="training steps")
    parser.add_argument("--output", type=Path, default=Path("docs/images/covariate_shift.png"), help="the figure")
    arguments = parser.parse_args(argv)
    if arguments.steps < 1:
        parser.error("--steps must be above 0")
    torch.manual_seed(0)
    training_set, test_set = train_and_test()
    model = trained_network(training_set, arguments.steps)
    try:
        with Client(arguments.url) as client:
            findings = {
                condition: serve(model, client, Digits(spoil(test_set.images), test_set.labels))
                for condition, spoil in CONDITIONS.items()
            }
    except BatchNormError as error:
        sys.exit(f"error: {error}")
    print(summary(findings))
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    draw(findings).savefig(arguments.output)


if __name__ == "__main__":
    main()
