"""Detectors, segmenters, classifiers and signal models, as their users call them."""

import contextlib
import copy
import threading
import uuid

import pytest
import torch
from torch import nn
from torch.ao.quantization import fuse_modules

from benchmarks.models.footage import pixels_of
from bn_client import InvalidInput
from bn_client.torch import adapt, diagnose, follow, load, publish, recalibrate, watch
from examples.photos import allow_torchvision
from tests.support.photos import network, photos
from tests.support.programs import eventually

pytestmark = pytest.mark.filterwarnings("ignore:In .* the statistics are stale")


@pytest.fixture
def prefix():
    torch.manual_seed(0)
    return uuid.uuid4().hex


def detector():
    """It finds nothing, since the operator that would sort its boxes may be missing. Its backbone is pretrained."""
    allow_torchvision()
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    trained = network()
    backbone = nn.Sequential(trained.conv_stem, trained.bn1, trained.blocks[:3])
    backbone.out_channels = 40
    model = RetinaNet(backbone, 2, min_size=64, max_size=96, anchor_generator=AnchorGenerator(((32,),), ((1.0,),)))
    model.postprocess_detections = lambda _, __, sizes: [{"boxes": torch.zeros(0, 4)} for _ in sizes]
    return model.eval()


def detection_batches(x):
    return [([image[:, :, : 64 - 8 * (n % 2)] for n, image in enumerate(part)], [{}] * 8) for part in x.split(8)]


def segmenter():
    allow_torchvision()
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    return lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=3).eval()


def sensors():
    blocks = [[nn.Conv1d(width, 8, 3), nn.BatchNorm1d(8), nn.ReLU()] for width in (3, 8)]
    return nn.Sequential(*(x for block in blocks for x in block), nn.AdaptiveAvgPool1d(1), nn.Flatten()).eval()


MODELS = {
    "detector": (detector, lambda x: detection_batches(pixels_of(x))),
    "segmenter": (segmenter, lambda x: x.split(16)),
    "classifier": (network, lambda x: x.split(16)),
    "sensors": (sensors, lambda x: [(part, part) for part in x[:, :, 0].split(2)]),
}


@contextlib.contextmanager
def as_called(how, model, folder):
    if how == "DistributedDataParallel":
        torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=0, world_size=1)
        try:
            yield nn.parallel.DistributedDataParallel(model.requires_grad_()).eval()
        finally:
            torch.distributed.destroy_process_group()
    elif how == "compile":
        torch.compiler.reset()
        yield torch.compile(model, backend="aot_eager")
    elif how == "channels_last":
        yield model.to(memory_format=torch.channels_last)
    else:
        with torch.autocast("cpu", torch.bfloat16) if how == "autocast" else torch.inference_mode():
            yield copy.deepcopy(model)


WAYS = ["inference_mode", "autocast", "compile", "channels_last", "DistributedDataParallel"]
QUICK = [("detector", "inference_mode"), *(("sensors", how) for how in WAYS)]


@pytest.mark.parametrize(
    ("kind", "how"),
    [pytest.param(x, how, marks=() if (x, how) in QUICK else pytest.mark.slow) for x in MODELS for how in WAYS],
)
@pytest.mark.filterwarnings("error:watch")
def test_every_call_works(client, prefix, tmp_path, monkeypatch, kind, how):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    make, batches_of = MODELS[kind]
    batches = batches_of(photos(32, seed=0))
    inputs = batches[0][0] if isinstance(batches[0], tuple) else batches[0]
    with as_called(how, make(), tmp_path) as model, torch.no_grad():
        assert recalibrate(model, batches, force=True).changed
        first, *_ = layers = publish(model, client, prefix, baseline=batches)
        assert diagnose(model, batches, client, prefix).cause is None
        with watch(model, client, prefix) as watcher, follow(model, client, prefix, interval=0.02) as follower:
            model(inputs)
            client.put_state(first.name, running_mean=first.running_mean + 1)
            eventually(lambda: follower.updates)
            model(inputs)
        assert watcher.last_error is follower.last_error is None
        [mean, *_] = (x for key, x in model.state_dict().items() if key.endswith("running_mean"))
    assert mean.tolist() == pytest.approx(first.running_mean + 1, abs=1e-5)
    assert {client.drift(layer.name).samples for layer in layers[1:]} == {2 * len(inputs)}


def test_a_detectors_list_of_images_is_examined_whole(client, prefix):
    model, clean = detector(), pixels_of(photos(64, seed=1))
    publish(model, client, prefix, baseline=[images for images, _ in detection_batches(pixels_of(photos(128, seed=0)))])
    assert client.baseline(client.get_model(prefix).layers[0].name).samples == 128
    for spoilt, cause in ((clean.flip(1), "channel_order"), (clean * 255, "scaling")):
        found = diagnose(model, batches := detection_batches(spoilt), client, prefix)
        assert found.cause == cause, found.explanation
        torch.testing.assert_close(found.repair(batches[0]), detection_batches(clean)[0], atol=1e-4, rtol=0)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)

    def forward(self, left, right):
        return self.norm(left.sub_(right))


def test_forward_says_how_to_call_a_model_and_what_cannot_be_examined_is_refused(client, prefix):
    model, batches = Pair().eval(), [(torch.randn(64, 4), torch.zeros(64, 4) + 0.01)]
    before = copy.deepcopy(batches)
    publish(model, client, prefix, baseline=batches, forward=lambda model, batch: model(*batch))
    for call, result in (
        (lambda **how: publish(model, client, prefix, baseline=batches, **how)[0].name, f"{prefix}.norm"),
        (lambda **how: diagnose(model, batches, client, prefix, **how).cause, None),
        (lambda **how: adapt(model, batches, client, prefix, **how).adapted, False),
        (lambda **how: recalibrate(model, batches, **how).changed, False),
    ):
        with pytest.raises(InvalidInput, match=r"'right'.*forward="):
            call()
        assert call(forward=lambda model, batch: model(*batch)) == result
    torch.testing.assert_close(batches, before)
    with pytest.raises(InvalidInput, match="no repair can be tried"):
        diagnose(model, ["a path"], client, prefix, forward=lambda model, _: model(*copy.deepcopy(batches[0])))


class TimeFirst(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class ByHand(nn.BatchNorm1d):
    def forward(self, x):
        return (x - self.running_mean) / self.running_var.sqrt()


@pytest.mark.parametrize("steps", [4, 9])
def test_a_subclass_that_transposes_is_measured_along_its_channels(client, prefix, steps):
    model, x = TimeFirst(4).eval(), torch.randn(40, steps, 4) + torch.arange(4)
    recalibrate(model, x, force=True)
    publish(model, client, prefix)
    with watch(model, client, prefix):
        model(x)
    means = pytest.approx(x.mean((0, 1)).tolist(), abs=1e-5)
    assert [channel.mean for channel in client.drift(prefix).channels] == means
    assert model.running_mean.tolist() == means


def test_an_axis_that_cannot_be_told_warns(client, prefix):
    publish(model := ByHand(4).eval(), client, prefix)
    with watch(model, client, prefix), pytest.warns(UserWarning, match="two axes"):
        model(torch.randn(8, 4, 4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("group", [["0", "1"], ["1", "2"], ["3", "4"]])
def test_a_model_that_is_fused_while_watched_serves_on(client, prefix, group, caplog):
    blocks = [[nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU()] for _ in range(2)]
    model, x = nn.Sequential(*blocks[0], *blocks[1]).eval(), torch.randn(4, 3, 2, 2)
    expected = model(x)
    publish(model, client, prefix)
    with watch(model, client, prefix), follow(model, client, prefix):
        model(x)
        fuse_modules(model, [group], inplace=True)
        torch.testing.assert_close(model(x), expected)
    torch.testing.assert_close(model(x), expected)
    assert ("has lost 1 of its layers" in caplog.text) == (group != ["1", "2"])


def test_a_promotion_reaches_all_layers_or_none_and_is_tried_again(client, prefix):
    with torch.inference_mode():
        model = sensors()
    publish(model, client, prefix, snapshot="prod")
    other, failures = sensors(), [RuntimeError("the device is busy")]
    other.load_state_dict({key: x + ("running" in key) for key, x in model.state_dict().items()})

    def fail(*_):
        if failures:
            raise failures[0]

    with follow(model, client, prefix, snapshot="prod", interval=0.02) as follower:
        model[4].register_load_state_dict_pre_hook(fail)
        publish(other, client, prefix, snapshot="prod")
        eventually(lambda: follower.last_error)
        with follower._gate._condition:
            assert not model[1].running_mean.any()
        failures.clear()
        eventually(lambda: follower.updates and follower.last_error is None)
    assert model[1].running_mean.all() and model[4].running_mean.all()


def test_a_pass_that_waits_for_its_own_threads_does_not_wait_for_a_promotion(client, prefix, monkeypatch):
    class Parallel(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = sensors()

        def forward(self, x):
            client.put_state(f"{prefix}.body.1", running_mean=[1] * 8)
            eventually(lambda: follower._gate._change)
            worker = threading.Thread(target=self.body, args=[x], daemon=True)
            worker.start(), worker.join(60)
            return worker.is_alive()

    monkeypatch.setattr("bn_client.torch.following._LONGEST_WAIT_SECONDS", 3600)
    publish(model := Parallel().eval(), client, prefix)
    with follow(model, client, prefix, interval=0.02) as follower:
        assert not model(torch.randn(2, 3, 9))
    assert follower.updates == 1
    assert load(model, client, prefix)[0].running_mean.tolist() == model.body[1].running_mean.tolist()
