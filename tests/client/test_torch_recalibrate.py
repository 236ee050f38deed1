"""recalibrate, on networks that are trained here on scikit-learn's digits."""

import copy
import subprocess
import sys
import threading
import uuid
import warnings

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.optim.swa_utils import update_bn

from benchmarks.models import zoo
from benchmarks.models.footage import video
from bn_client import InvalidInput
from bn_client.torch import adapt, diagnose, publish, recalibrate, sample
from bn_client.torch.batches import Form
from bn_client.torch.calibration import mixing
from tests.support.photos import network, photos, scene


@pytest.fixture(scope="module")
def task():
    torch.manual_seed(0)
    return zoo.digit_classifier()


def spoilt(task, how="20 blank batches"):
    torch.manual_seed(0)
    zoo.SPOILERS[how](task, model := copy.deepcopy(task.model))
    return model.eval()


def assert_same(model, other, **tolerance):
    statistics = [{key: x for key, x in each.state_dict().items() if "running" in key} for each in (model, other)]
    torch.testing.assert_close(*statistics, **(tolerance or {"rtol": 0, "atol": 0}))


@pytest.mark.parametrize("how", ["20 blank batches", "50% pruned", "momentum 0.01, 100 steps"])
def test_the_advice_for_a_stale_model_mends_it(client, task, how):
    model, prefix, batches = spoilt(task, how), uuid.uuid4().hex, task.inputs.split(64)
    assert task.score(model) < 90
    publish(model, client, prefix)
    assert diagnose(model, batches, client, prefix).cause == "statistics"
    with pytest.warns(UserWarning, match=r"stale.*recalibrate\(model, batches\)"):
        publish(model, client, prefix, baseline=batches)
    found = diagnose(model, batches, client, prefix)
    assert (found.cause, "recalibrate" in found.explanation) == ("statistics", True)
    assert_same(model, spoilt(task, how))
    result = recalibrate(model, iter(batches))
    assert (result.changed, result.agreement < 0.9, task.score(model) > 96) == (True, True, True)
    assert [*result.layers] == sorted(result.layers, key=lambda layer: -layer.misfit) and len(result.layers) == 3
    with warnings.catch_warnings(action="error"):
        publish(model, client, prefix, baseline=batches)
    assert diagnose(model, batches, client, prefix).cause is None


def test_a_healthy_model_is_left_alone_whatever_the_inputs(task):
    for name, inputs in {"all": task.inputs, "few": task.inputs[:8], **task.narrow}.items():
        result = recalibrate(model := copy.deepcopy(task.model), inputs.split(32))
        assert (result.changed, "cannot tell" in result.reason) == (False, name not in ("all", "five groups")), name
        assert_same(model, task.model)


def test_a_pretrained_model_is_left_alone_on_one_camera_and_on_small_crops(rng):
    assert "one scene" in recalibrate(network(), video(scene(0), 32, rng)).reason
    assert not recalibrate(network(), photos(64, seed=0)).changed


def test_force_and_a_score_overrule_the_rules(task):
    model, narrow = copy.deepcopy(task.model), task.narrow["one group"]
    assert not recalibrate(model, narrow, validate=task.score).changed
    assert_same(model, task.model)
    assert recalibrate(spoilt(task), task.inputs[:16], validate=task.score).changed
    assert recalibrate(model, narrow, force=True).changed and task.score(model) < task.score(task.model)


FORMS = {
    "tensors": (lambda x, y: x, None),
    "with labels": (lambda x, y: [x, y], None),
    "keywords": (lambda x, y: {"input": x}, None),
    "forward=": (lambda x, y: (y, {"pixels": x}), lambda model, batch: model(batch[1]["pixels"])),
    "objects": (lambda x, y: (x, object()), lambda model, batch: model(batch[0])),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layer_bytes", [1 << 28, 1 << 17])
def test_sorted_pairs_give_the_statistics_of_one_batch(task, monkeypatch, form, layer_bytes):
    monkeypatch.setattr(mixing, "_LAYER_BYTES", layer_bytes)
    (make, forward), (inputs, labels) = FORMS[form], (x[:128] for x in task.training)
    update_bn([inputs.double()], oracle := spoilt(task).double())
    batches = (make(inputs[rows], labels[rows]) for rows in labels.argsort().split(2))
    recalibrate(model := spoilt(task).train(), batches, force=True, forward=forward)
    assert model.training
    assert_same(model.double(), oracle, rtol=0.02, atol=0.01)


def test_a_long_sorted_stream_is_sampled_evenly_within_the_limit_on_bytes(monkeypatch):
    monkeypatch.setattr(sample, "MOST_BYTES", 40_000)
    kept = sample.Sample(Form(takes_images=False), most_inputs=10**6)
    for group in range(10):
        kept.add((torch.full((5000, 8), float(group)), torch.full((5000,), group)))
    inputs, labels = map(torch.cat, zip(*kept.batches, strict=True))
    assert 30_000 < inputs.nbytes + labels.nbytes <= 40_000 and torch.equal(inputs[:, 0].long(), labels)
    assert np.ptp(labels.bincount().numpy()) < 50


def failing_score(model):
    if model[1].running_var.min() > 0.01:
        raise KeyError("no labels")
    return 0


def test_bad_input_names_its_cause_and_changes_nothing(task):
    model, good = spoilt(task), task.inputs[:64]
    model[1].running_var.fill_(1e-3)
    before = copy.deepcopy(model)
    for batches, options, error, cause in (
        ([], {}, InvalidInput, "no batch"),
        ([good, good.where(good < 1, torch.nan)], {}, InvalidInput, "NaN"),
        ([good, good.expand(-1, 3, -1, -1)], {}, InvalidInput, r"refuses a batch.*\[64, 3, 8, 8\].*forward="),
        ([list(good)], {}, InvalidInput, "a list of 64 items.*forward="),
        ([good], {"validate": failing_score}, KeyError, "no labels"),
    ):
        with pytest.raises(error, match=cause):
            recalibrate(model, batches, **options)
        assert_same(model, before)
    with pytest.raises(InvalidInput, match="no torch BatchNorm"):
        recalibrate(nn.Linear(8, 8), [good])


def test_statistics_that_are_not_finite_are_stale_also_in_inference_tensors(task):
    with torch.inference_mode():
        (model := copy.deepcopy(task.model))[4].running_mean.fill_(torch.nan)
    result = recalibrate(model, task.inputs)
    assert (result.changed, result.agreement, result.layers[0].path, task.score(model) > 96) == (True, 0, "4", True)


def test_another_thread_serves_with_the_models_own_statistics_meanwhile(task):
    model, x, answers = spoilt(task), task.inputs[:4], []
    expected = model(x)

    def forward(model, batch):
        output = model(batch)
        thread = threading.Thread(target=lambda: answers.append(model(x)))
        thread.start(), thread.join()
        return output

    assert recalibrate(model, task.inputs, forward=forward).changed
    assert answers and all(torch.equal(answer, expected) for answer in answers)


def test_shuffled_digits_are_not_taken_for_a_fixed_camera(client, task):
    publish(task.model, client, prefix := uuid.uuid4().hex, baseline=task.inputs)
    noisy = task.tests[0][:128] * 0.4 + 0.3 + 0.05 * torch.randn(128, 1, 8, 8)
    assert "camera" not in diagnose(task.model, noisy, client, prefix, mean=0, std=1).explanation
    assert "alike" not in adapt(copy.deepcopy(task.model), noisy, client, prefix, mean=0, std=1).reason


RANK = """
import sys, torch
from bn_client.torch import recalibrate
folder, rank = sys.argv[1], int(sys.argv[2])
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=3)
torch.manual_seed(0)
layers = [[torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.ReLU()] for _ in range(3)]
model = torch.nn.Sequential(*sum(layers, []))
inputs = torch.randn(300, 8).sort(0).values * 5
wrapped, group = torch.nn.parallel.DistributedDataParallel(model), torch.distributed.group.WORLD
own = [inputs[:100].split(7), [inputs[100:]], []][rank]
try:
    recalibrate(wrapped, [*own, *[inputs * torch.nan] * (rank == 1)], group=group)
except Exception as error:
    print(error)
assert not model[1].running_mean.any()
result = recalibrate(wrapped, own, group=group)
torch.save(model.state_dict(), f"{folder}/{rank}.pt")
torch.optim.swa_utils.update_bn([inputs], model)
torch.save(model.state_dict(), f"{folder}/oracle{rank}.pt")
print(result)
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_ranks_with_unequal_shares_end_alike_and_fail_together(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    commands = ([sys.executable, "-c", RANK, str(tmp_path), str(rank)] for rank in range(3))
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        errors, results = zip(*(rank.communicate(timeout=180)[0].splitlines() for rank in ranks), strict=True)
    finally:
        for rank in ranks:
            rank.kill()
    assert ["rank 1 has failed" in error for error in errors] == [True, False, True] and "NaN" in errors[1]
    assert len(set(results)) == 1 and "changed=True" in results[0]
    first, *others, oracle = (torch.load(tmp_path / f"{x}.pt", weights_only=True) for x in (0, 1, 2, "oracle0"))
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)
    for key in (key for key in first if "running" in key):
        torch.testing.assert_close(first[key], oracle[key], rtol=0.02, atol=0.01)


def test_a_regressor_is_mended_after_a_warm_up_and_left_alone_on_a_part_of_its_table():
    torch.manual_seed(0)
    task = zoo.regressor(*(torch.tensor(x).float() for x in load_diabetes(return_X_y=True)))
    for inputs in task.narrow.values():
        assert not recalibrate(copy.deepcopy(task.model), inputs).changed
    model = spoilt(task, "5 blank batches")
    assert recalibrate(model, task.inputs).changed
    with torch.no_grad():
        assert zoo.explained_variance(model(task.inputs), task.model(task.inputs)) > 98
