"""A whole model's feeds, judged by the moments that a real network's layers report."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from bn_engine import Conflict, LayerConfig, Pin, Shard
from bn_engine.monitor.advice.remedies import advice
from bn_engine.operations import model_writes, publishing
from bn_engine.operations.conditions import Conditions
from bn_engine.operations.inference import Notes
from bn_engine.operations.source_moments import usual_periods
from tests.alarm.test_live import brief

CAMERAS = ("cam1", "cam2", "cam3")


class Site:
    """Three fixed cameras, each with its own scene, behind one network."""

    def __init__(self, world):
        self.world, self.random = world, torch.Generator().manual_seed(0)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            blocks = [
                [nn.Conv2d(a, b, 3), nn.BatchNorm2d(b, momentum=1), nn.ReLU()] for a, b in ((3, 16), (16, 48), (48, 16))
            ]
            self.network = nn.Sequential(*(module for block in blocks for module in block))
            self.network(torch.rand(64, 3, 1, 1) + 0.3 * torch.randn(64, 3, 12, 12))
            self.scenes = {camera: torch.rand(3, 1, 1) + 0.3 * torch.randn(3, 12, 12) for camera in CAMERAS}
        self.layers = {
            f"m.{name}": x for name, x in self.network.eval().named_modules() if isinstance(x, nn.BatchNorm2d)
        }
        self.publish("good")
        world.engine.commit(model_writes.snapshot("m", "prod", "good", False, Conditions()))
        world.patch("m", model=True, step=world.step, learning=12 * world.step)

    def publish(self, tag):
        parts = [
            publishing.PublishedLayer(
                name[2:],
                LayerConfig.of(num_features=layer.num_features),
                {"running_mean": layer.running_mean.numpy(), "running_var": layer.running_var.numpy()},
            )
            for name, layer in self.layers.items()
        ]
        self.world.engine.commit(publishing.put("m", parts, Conditions(), tag=tag, replace=True))

    def send(self, frames_measured=16, altered=None, **faults):
        for camera in CAMERAS * 2:
            frames = self.scenes[camera] + 0.05 * torch.randn(16, 3, 12, 12, generator=self.random)
            x = faults.get(camera, lambda x: x)(frames * (1 + 0.02 * torch.randn(16, 1, 1, 1, generator=self.random)))
            x = x[:frames_measured]
            shards = {}
            for name, module in self.network.named_children():
                if f"m.{name}" in self.layers:
                    shards[self.world.engine.layer(f"m.{name}", Pin("prod"))] = [shard_of(x)]
                x = module(x).detach()
            self.world.engine.watch(shards, Pin("prod"), camera, notes=Notes(16 - len(x), altered=altered or {}))

    def run(self, steps, **faults):
        return self.world.run(steps, lambda: self.send(**faults))


def shard_of(x):
    values, channels = x[:, 0].numel(), x.shape[1]
    if not x.isfinite().all():
        return Shard(0, np.zeros(channels), np.zeros(channels), len(x), values)
    return Shard(values, x.mean((0, 2, 3)).numpy(), x.var((0, 2, 3), correction=0).numpy(), len(x))


@pytest.fixture
def site(world):
    site = Site(world)
    site.run(20)
    assert world.incidents() == []
    return site


@pytest.mark.parametrize("fault", ["fog", "channel order", "covered", "frozen", "NaN"])
def test_one_cameras_fault_opens_one_incident_that_names_it(site, world, fault):
    frame = site.scenes["cam2"].expand(16, -1, -1, -1)
    spoil, reason = {
        "fog": (lambda x: 0.4 * x + 0.6, "mean"),
        "channel order": (lambda x: x.flip(1), "mean"),
        "covered": (lambda x: 0.01 * torch.randn(x.shape, generator=site.random), "mean"),
        "frozen": (lambda _: frame, "stuck"),
        "NaN": (lambda x: x * torch.nan, "missing"),
    }[fault]
    start = site.run(2, cam2=spoil)
    text = " ".join(each.text for each in advice(world.engine.cache, *world.incidents()))
    assert 'diagnose(model, batches, client, "m", source="cam2") on 64 inputs from cam2' in text and "adapt" not in text
    end = site.run(3)
    [incident] = world.incidents()
    assert (incident.name, incident.label, incident.starts_at, incident.ends_at) == ("m", "cam2", start, end)
    assert (incident.details["kind"], incident.details["channels"][0]["layer"]) == ("input", "m.1")
    assert reason in incident.details["reasons"]


def test_bad_statistics_are_not_blamed_on_the_cameras_whose_later_layers_they_shift(site, world):
    site.layers["m.1"].running_mean += 2
    site.publish("prod")
    site.run(3)
    [incident] = world.incidents()
    assert (brief(world), incident.details["kind"]) == ([("prod", "open", ["statistics"])], "statistics")
    assert {channel["layer"] for channel in incident.details["channels"]} == {"m.1"}
    assert [each.command for each in advice(world.engine.cache, incident)] == [
        "bnserve snapshot m prod --from good --replace --model"
    ]


def test_rows_that_a_sample_leaves_out_still_count_as_volume(site, world):
    site.run(8, frames_measured=4)
    assert not any("volume" in each.details["reasons"] for each in world.incidents())


def test_the_layers_have_no_alarm_of_their_own_and_the_model_keeps_its_settings(site, world):
    site.publish("later")
    assert world.feeds("m", model=True) == dict.fromkeys(["whole", "prod", *CAMERAS], "watching")
    assert world.count("bn_alarms") == 1
    with pytest.raises(Conflict, match="no alarm of its own"):
        world.patch("m.1", step=10)
    site.run(1, cam1=lambda x: x * 9)
    world.engine.commit(model_writes.delete("m", True, Conditions()))
    assert ([each.state for each in world.incidents()], world.count("bn_feeds")) == (["ended"], 0)


def test_spoilt_statistics_have_their_own_incident_beside_a_cameras_fog(site, world):
    def fog(x):
        return 0.4 * x + 0.6

    site.run(4, cam2=fog)
    site.layers["m.4"].running_mean += 2
    site.publish("prod")
    site.run(3, cam2=fog)
    assert [(x.label, x.state, x.details["kind"]) for x in world.incidents()] == [
        ("cam2", "open", "input"),
        ("prod", "open", "statistics"),
    ]


def test_one_finite_batch_among_others_is_no_frozen_camera(site, world):
    site.run(2, cam2=lambda x: x * torch.nan)
    factors = iter([torch.nan, 1])
    site.run(1, cam2=lambda x: x * next(factors))
    site.run(4)
    assert brief(world) == [("cam2", "ended", ["missing"])]


def test_statistics_that_change_behind_the_watcher_are_the_models_fault_and_hide_no_cameras(site, world):
    site.layers["m.4"].running_mean += 2
    site.run(3, altered={"m.4": "changed"})
    [incident] = world.incidents()
    assert (incident.kind, incident.details["kind"], incident.what) == ("whole", "statistics", "wrong statistics")
    assert "of layer m.4 were changed" in incident.details["summary"]
    site.run(2, altered={"m.4": "changed"}, cam2=lambda x: 0.4 * x + 0.6)
    site.layers["m.4"].running_mean -= 2
    site.run(4)
    assert [(x.label, x.state, x.details["kind"]) for x in world.incidents()] == [
        ("", "ended", "statistics"),
        ("cam2", "ended", "input"),
    ]


def test_statistics_that_are_renewed_on_purpose_page_nobody_and_the_cameras_stay_watched(site, world):
    for change in (0.5, -0.5):
        site.send()
        site.layers["m.1"].running_mean += change
        site.run(1, altered={"m.1": "renewed"})
        site.run(8)
    assert world.incidents() == []
    site.run(2, cam2=lambda x: x.flip(1))
    assert [each.label for each in world.incidents()] == ["cam2"]


@pytest.mark.slow
def test_a_sources_past_leaves_its_incident_out_and_has_the_same_hour_of_an_earlier_day(site, world):
    def first_means():
        return [own["m.1"].moments.mean for own in usual_periods(world.engine, "m", "cam2").values()]

    [usual] = first_means()
    site.run(3, cam2=lambda x: 255 * x)
    np.testing.assert_allclose(first_means(), [usual], atol=0.02)
    world.skip(86_400)
    np.testing.assert_allclose(first_means()[-1], usual, atol=0.02)
    assert usual_periods(world.engine, "m", "nobody") == {}


def test_a_sources_past_is_that_under_the_statistics_that_serve_it_now(site, world):
    site.layers["m.1"].running_mean += 0.1
    site.publish("prod")
    changed_at = world.engine.clock.now()
    site.run(1, altered={"m.1": "renewed"})
    site.run(8)
    assert [period.start >= changed_at - world.step for period in usual_periods(world.engine, "m", "cam2")] == [True]


def test_a_promotion_within_a_step_and_its_undoing_page_nobody(site, world):
    old = copy.deepcopy(site.network.state_dict())
    site.layers["m.1"].running_var *= 1.3
    site.network[3:].train()(site.network[:3](torch.stack([*site.scenes.values()]).repeat(8, 1, 1, 1)))
    new = copy.deepcopy(site.network.eval().state_dict())
    site.network.load_state_dict(old)
    for state in (new, old):
        site.send()
        site.network.load_state_dict(state)
        site.publish("prod")
        site.run(1, altered={"m.1": "renewed"})
        site.run(6)
    assert world.incidents() == []
