"""What `recalibrate` finds and gains on stale models, what it costs healthy ones, and how batching changes it."""

import argparse
import copy
import time
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch
from torch.optim.swa_utils import update_bn

from benchmarks.models import zoo
from bn_client.torch import recalibrate

# The rules were set on resnet18.tv_in1k and mobilenetv3_small_100, and on the small networks with the seeds 0 to 2,
# with tables of diamonds, taxi rides and a transformer's load. So these are what is reported.
_MODELS = ["timm/resnet18.a1_in1k", "timm/mobilenetv2_100.ra_in1k", "timm/efficientnet_b0.ra_in1k"]
_SEED = 7
_BIKE_COLUMNS = ["yr", "season", "hr", "workingday", "weathersit", "temp", "hum", "windspeed"]
_WORTH_FINDING = 5.0  # points


def tasks(arguments: argparse.Namespace) -> Iterator[zoo.Task]:
    for name in arguments.models or ["digits", "segmenter", "regressor", *_MODELS]:
        torch.manual_seed(_SEED)
        if name == "regressor":
            table = pd.read_csv(arguments.bikes)
            features = pd.get_dummies(table[_BIKE_COLUMNS], columns=["hr", "weathersit"])
            yield zoo.regressor(*(torch.tensor(x.to_numpy("float32")) for x in (features, table["cnt"])))
        elif name in ("digits", "segmenter"):
            yield zoo.digit_classifier() if name == "digits" else zoo.segmenter(arguments.photos)
        else:
            yield zoo.classifier(name, arguments.photos)


def measure(task: zoo.Task) -> str:
    """Return a row of the table. Each case is printed as it comes."""
    found, costs, leads = list[bool](), [0.0], list[float]()
    for case in zoo.cases(task):
        batches, ours, theirs = case.inputs.split(zoo.BATCH), copy.deepcopy(case.model), copy.deepcopy(case.model)
        result = recalibrate(ours, batches)
        if case.is_healthy and not result.changed:
            print(f"  {case.name}: unchanged", flush=True)
            continue
        update_bn(batches, theirs)
        before, plain = (task.score(model, case.tests) for model in (case.model, theirs))
        after = task.score(ours, case.tests) if result.changed else before
        print(
            f"  {case.name}: {before:.1f}, update_bn {plain:.1f}, recalibrate {after:.1f}: {result.reason[:70]}",
            flush=True,
        )
        costs.append(before - after)
        if not case.is_healthy and max(plain, after) - before >= _WORTH_FINDING:
            found.append(result.changed)
            leads += [after - plain] * result.changed
    lead = f"{sum(leads) / len(leads):+.1f} ({min(leads):+.1f} to {max(leads):+.1f})" if leads else ""
    return f"| {task.name} | {sum(found)} of {len(found)} | {lead} | {max(costs):.1f} | {batching(task)} |"


def batching(task: zoo.Task) -> str:
    """Return the scores after one batch of all the inputs, and after sorted batches of two, with the latter's time."""
    with torch.no_grad():
        start, outputs = time.process_time(), torch.cat([task.model(pair) for pair in task.inputs.split(2)])
        one_pass, flat = time.process_time() - start, outputs.flatten(1)
    pairs = task.inputs[(flat.argmax(1) if flat.shape[1] > 1 else flat[:, 0]).argsort()].split(2)
    whole, ours, theirs = (copy.deepcopy(task.model) for _ in range(3))
    update_bn([task.inputs], whole)
    update_bn(pairs, theirs)
    start = time.process_time()
    recalibrate(ours, pairs, force=True)
    passes = (time.process_time() - start) / one_pass
    return " | ".join([*(f"{task.score(model):.1f}" for model in (whole, ours, theirs)), f"{passes:.0f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="A folder with one photo of each ImageNet class, in class order.")
    parser.add_argument("bikes", type=Path, help="hour.csv of the UCI's Bike Sharing Dataset.")
    parser.add_argument("models", nargs="*", help="digits, segmenter, regressor, or names of timm's models.")
    arguments = parser.parse_args()
    print("| model | found | ahead of update_bn | worst loss | one batch | sorted pairs | update_bn on those | time |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for task in tasks(arguments):
        print(measure(task), flush=True)


if __name__ == "__main__":
    main()
