"""diagnose, and the inputs that adapt declines, on a pretrained network and real photos."""

import copy
import pickle
import uuid

import numpy as np
import pytest
import torch
from sklearn.datasets import load_wine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.models.footage import BUGS, FRAMINGS, normalized, pixels_of, video
from bn_client import InvalidInput, NotFound
from bn_client.torch import adapt, diagnose, publish, watch
from examples.photos import SPOILERS
from tests.support.photos import network, photos, scene

QUICK = ("BGR", "rotated by 90°", "no /255", "frozen")


def slow_unless(quick, cases):
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


@pytest.fixture(scope="module")
def published(client):
    model, prefix = network(), uuid.uuid4().hex
    publish(model, client, prefix, snapshot="prod", baseline=photos(256, seed=0).split(32))
    return model, prefix


@pytest.fixture(scope="module")
def clean():
    return photos(64, seed=1)


@pytest.mark.parametrize("bug", slow_unless(QUICK, BUGS))
def test_a_bug_is_named_and_its_repair_gives_the_clean_inputs_back(client, published, clean, bug):
    (model, prefix), (cause, spoil) = published, BUGS[bug]
    found = diagnose(model, spoil(clean).split(32), client, prefix, snapshot="prod")
    assert found.cause == cause, found.explanation
    if cause == "frozen":
        assert found.repair is None
    else:
        torch.testing.assert_close(pickle.loads(pickle.dumps(found.repair))(spoil(clean)), clean, atol=1e-3, rtol=0)


def test_two_bugs_are_mended_within_ten_passes_and_nothing_is_written(client, published, clean):
    (model, prefix), rows = published, []
    spoiled, before = 255 * pixels_of(clean).flip(1), client.get_model(prefix).etag
    loader = DataLoader(TensorDataset(spoiled, torch.arange(64)), 24)
    with model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0]))):
        found = diagnose(model, loader, client, prefix)
    assert (found.cause, "red and blue" in found.explanation) == ("scaling", True)
    mended, labels = found.repair(next(iter(loader)))
    torch.testing.assert_close((mended, labels), (clean[:24], torch.arange(24)), atol=1e-3, rtol=0)
    assert sum(rows) <= 10 * 64
    assert (client.get_model(prefix).etag, client.model_drift(prefix).samples) == (before, 0)


@pytest.mark.parametrize("fault", slow_unless(["clean"], ["clean", "contrast", "haze", "darkness"]))
def test_what_is_no_bug_is_not_called_one(client, published, fault):
    model, prefix = published
    found = diagnose(model, photos(64, 2, SPOILERS.get(fault, copy.copy)), client, prefix)
    assert (found.cause, found.repair) == (None if fault == "clean" else "unknown", None)


@pytest.mark.slow
def test_a_fixed_cameras_bug_is_named_against_its_own_past_as_advised(client, published, rng):
    (model, prefix), frames = copy.deepcopy(published), video(scene(0), 32, rng)
    found = diagnose(model, BUGS["BGR"][1](frames), client, prefix, source="door")
    assert (found.cause, "source= holds it" in found.explanation) == ("unknown", True)
    publish(model, client, own := f"{prefix}-own")
    with watch(model, client, own, source="door"):
        model(video(scene(0), 64, rng))
    for bug in ("BGR", "rotated by 180°", "0 to 1", "no /255"):
        assert diagnose(model, BUGS[bug][1](frames), client, own, source="door").cause == BUGS[bug][0]
    for light, cause in ((1, None), (0.2, "unknown")):
        assert diagnose(model, video(scene(0), 32, rng, light=light), client, own, source="door").cause == cause
    with pytest.raises(NotFound, match="no usual traffic of 'gate'"):
        diagnose(model, frames, client, own, source="gate")


HARMFUL = {
    "fixed camera": (lambda rng: video(scene(0), 64, rng), "too alike"),
    "two scenes": (lambda rng: torch.cat([video(scene(n), 32, rng, sway=0.2) for n in (0, 1)]), "too alike"),
    "black": (lambda _: normalized(torch.zeros(64, 3, 64, 64)), "frozen"),
    "dark with noise": (lambda _: normalized(0.03 + 0.01 * torch.randn(64, 3, 64, 64)), "blank"),
    "letterboxed": (lambda _: photos(64, 3, FRAMINGS["letterboxed"]), "shows nothing"),
    "half covered": (lambda _: photos(64, 3, FRAMINGS["half covered"]), "shows nothing"),
    "grey": (lambda _: photos(64, 3, FRAMINGS["grey"]), "grey"),
    "no /255": (lambda _: BUGS["no /255"][1](photos(64, 3)), "scaling"),
    "few": (lambda _: photos(8, 3, SPOILERS["haze"]), "too few"),
}


@pytest.mark.parametrize("case", slow_unless(["fixed camera", "black"], HARMFUL))
def test_adapt_declines_what_would_ruin_the_model(client, published, rng, case):
    (model, prefix), (make, cause) = published, HARMFUL[case]
    before = copy.deepcopy(model.state_dict())
    result = adapt(model, make(rng).split(32), client, prefix, snapshot="prod", save_as=f"{prefix}-ruined")
    assert (result.adapted, cause in result.reason) == (False, True), result.reason
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert client.models(f"{prefix}-ruined") == []


@pytest.mark.slow
def test_adapt_still_takes_haze(client, published):
    model, prefix = copy.deepcopy(published[0]), published[1]
    result = adapt(model, photos(64, 3, SPOILERS["haze"]), client, prefix)
    assert result.adapted, result.reason


def test_with_labels_they_decide_whatever_the_verdict(client, published, clean):
    model, prefix = copy.deepcopy(published[0]), published[1]
    scores = iter([1, 2])
    result = adapt(model, clean[:32], client, prefix, validate=lambda _: next(scores))
    assert (result.adapted, result.drift.kind) == (True, None)


@pytest.mark.parametrize(
    ("case", "kinds"),
    [
        ("clean", [None]),
        ("BGR", ["input"]),
        ("rotated by 90°", ["input", "content"]),
        ("grey", ["input"]),
        ("fog in a third", ["input"]),
    ],
)
@pytest.mark.slow
def test_a_bug_makes_the_model_drifted(client, published, case, kinds):
    (model, prefix), source = published, uuid.uuid4().hex
    frames = photos(256, 4, FRAMINGS.get(case, copy.copy))
    frames = BUGS[case][1](frames) if case in BUGS else frames
    if case == "fog in a third":
        frames[:85] = photos(85, 5, SPOILERS["haze"])
    with watch(model, client, prefix, source=source):
        model(frames)
    assert client.model_drift(prefix, source=source).kind in kinds


class Sensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(6, 32, 5, padding=2), nn.BatchNorm1d(32), nn.ReLU(), nn.Conv1d(32, 32, 3), nn.BatchNorm1d(32)
        )

    def forward(self, signal):
        return self.layers(signal)


def signals(count):
    phases = torch.linspace(0, 6, 40) * torch.arange(1, 7)[:, None] + 6 * torch.rand(count, 6, 1)
    return phases.sin() * torch.arange(1, 7)[:, None] * torch.rand(count, 6, 1) + torch.arange(6.0)[:, None]


@pytest.fixture(params=["table", "table, normalized first", "signals"])
def one_dimensional(request, client):
    """A published model, and inputs that its baseline has not had. The table is the UCI's wines."""
    torch.manual_seed(0)
    if request.param == "signals":
        model, normal, live = Sensors(), signals(256), signals(64)
    else:
        rows = torch.tensor(load_wine().data[np.random.default_rng(0).permutation(178)]).float()
        normal, live = (rows / rows.std(0)).split(114)
        first = nn.Linear(13, 32) if request.param == "table" else nn.Sequential(nn.BatchNorm1d(13), nn.Linear(13, 32))
        model = nn.Sequential(first, nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 16), nn.BatchNorm1d(16))
    torch.optim.swa_utils.update_bn([normal], model)
    publish(model.eval(), client, prefix := uuid.uuid4().hex, baseline=[normal])
    return model, prefix, live


def test_swapped_and_rescaled_channels_are_found_and_other_shifts_are_unknown(client, one_dimensional):
    model, prefix, live = one_dimensional
    swapped, rescaled = live.clone(), live.clone()
    swapped[:, [0, 4]] = live[:, [4, 0]]
    rescaled[:, 2] *= 1000
    for spoiled, cause in ((swapped, "channel_order"), (rescaled, "scaling")):
        found = diagnose(model, spoiled, client, prefix)
        assert found.cause == cause, found.explanation
        torch.testing.assert_close(found.repair(spoiled), live)
    assert [diagnose(model, x, client, prefix).cause for x in (live, live + 3 * torch.randn_like(live))] == [
        None,
        "unknown",
    ]


def test_a_layer_with_a_row_for_each_token_and_a_long_stream_are_sampled(client):
    model, rows = nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(4)).eval(), []
    publish(model, client, prefix := uuid.uuid4().hex, baseline=torch.randn(8, 500, 4))
    with model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0]))):
        found = diagnose(model, (torch.randn(8, 500, 4) + 5 for _ in range(100)), client, prefix)
    assert (found.cause, 64 <= sum(rows) <= 128) == ("unknown", True)


def test_a_repair_takes_arrays_and_refuses_what_it_would_not_mend(client):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8)).eval()
    clean = normalized(torch.randint(256, (256, 3, 8, 8)) / 255)
    publish(model, client, prefix := uuid.uuid4().hex, baseline=clean)
    spoiled = BUGS["no /255"][1](clean[:64])
    repair = diagnose(model, spoiled, client, prefix).repair
    mended = repair(spoiled.numpy()[::-1])
    assert (type(mended), mended.dtype) == (np.ndarray, np.float32)
    np.testing.assert_allclose(mended[::-1], clean[:64], atol=1e-3)
    for batch, cause in (
        (spoiled[0], "4 axes"),
        (spoiled.movedim(1, -1), "3 channels on axis 1"),
        ({"x": spoiled.numpy()}, "this dict has none"),
    ):
        with pytest.raises(InvalidInput, match=cause):
            repair(batch)


def test_what_cannot_be_diagnosed_says_why(client):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)).eval(), torch.randn(64, 3, 4, 4)
    publish(model, client, prefix := uuid.uuid4().hex)
    with pytest.raises(NotFound, match="baseline="):
        diagnose(model, x, client, prefix)
    publish(model, client, prefix, baseline=x)
    for batches, options, cause in (
        ([], {}, "no batch"),
        (x[:5], {}, "16 inputs"),
        (x, {"std": 0}, "above 0"),
        (x, {"mean": [0, 0]}, "2 numbers"),
    ):
        with pytest.raises(InvalidInput, match=cause):
            diagnose(model, batches, client, prefix, **options)
    x[:16] = torch.nan
    assert "16 of 64 inputs hold NaN" in diagnose(model, x, client, prefix).explanation
