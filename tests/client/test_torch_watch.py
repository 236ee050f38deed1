"""watch: exact moments reach the service, and nothing that goes wrong reaches the model."""

import copy
import io
import socket
import uuid
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from bn_client import Client, InvalidInput, NotFound, Unreachable
from bn_client.torch import load, moments, publish, recalibrate, watch
from tests.support.programs import eventually, free_port

NEVER = 3600  # an interval that leaves all reporting to flush and close


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)).double().eval()


@pytest.fixture
def prefix(client, model):
    publish(model, client, prefix := uuid.uuid4().hex)
    return prefix


def images(rows):
    return torch.randn(rows, 3, 4, 4, dtype=torch.float64)


def assert_saw(client, name, x, tolerance=1e-9, missing_rows=0):
    report = client.drift(name)
    assert report.samples == len(x) + missing_rows
    assert report.channels[0].missing_rate == pytest.approx(missing_rows / report.samples)
    var, mean = torch.var_mean(x.detach().double(), (0, 2, 3), correction=0)
    np.testing.assert_allclose([channel.mean for channel in report.channels], mean, rtol=tolerance)
    np.testing.assert_allclose([channel.var for channel in report.channels], var, rtol=tolerance)


def test_a_report_that_falls_within_a_pass_leaves_that_pass_whole(client, model, prefix):
    def samples():
        return [client.drift(f"{prefix}.{depth}").samples for depth in (0, 2)]

    with watch(model, client, prefix, interval=NEVER) as watcher:
        with model[1].register_forward_pre_hook(lambda *_: watcher._tick()):
            model(images(5))
            model(images(7))
        assert samples() == [5, 5]
        model[0](images(3))  # a pass that leaves a layer out is reported once it has been idle
        watcher._tick()
        assert samples() == [12, 12]
        watcher._tick()
        assert samples() == [15, 12]


def test_one_call_reports_all_batches_of_all_layers(client, model, prefix):
    batches = [images(rows) * rows + rows for rows in (1, 7, 0, 20)]
    with watch(model, client, prefix, interval=NEVER) as watcher:
        for batch in batches:
            model(batch)
    assert (watcher.reports_sent, watcher.reports_dropped, watcher.last_error) == (1, 0, None)
    assert_saw(client, f"{prefix}.0", torch.cat(batches))
    assert_saw(client, f"{prefix}.2", model[:2](torch.cat(batches)))
    assert client.get(f"{prefix}.0").version == 1


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 1e4), (torch.bfloat16, 3), (torch.float16, 300)])
def test_narrow_floats_far_from_zero_keep_their_variance(client, model, prefix, dtype, offset):
    x = (images(64) + offset).to(dtype)
    with watch(model.to(dtype), client, prefix), torch.inference_mode():
        model[0](input=x)
    assert_saw(client, f"{prefix}.0", x, tolerance=1e-4)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_every_way_of_measuring_gives_the_same_moments(client, model, prefix, monkeypatch, rows, layout):
    monkeypatch.setattr(moments, "_VALUES_AT_ONCE", 50)
    x = (images(40 * rows) + 1e4).float().contiguous(memory_format=layout)  # more batches than ever wait
    x[:, 1] = 0
    with watch(model.float(), client, prefix, interval=NEVER) as watcher, torch.inference_mode():
        for wrong in (torch.nan, torch.inf, 3e38):
            (bad := x[:rows].clone())[0, 0, 0, 0] = wrong
            model[0](bad)
        for batch in x.split(rows):
            model[0](batch)
    assert watcher.rows_skipped[f"{prefix}.0"] == 3 * rows
    assert_saw(client, f"{prefix}.0", x, tolerance=1e-3, missing_rows=3 * rows)


def test_a_shift_shows_without_a_flush_and_against_the_snapshot(client, model, prefix):
    for path in "02":
        client.snapshot(f"{prefix}.{path}", "prod")
    client.put_state(f"{prefix}.0", running_mean=[0, 2, 0])
    x = images(200)
    x[:, 1] += 2
    with watch(model, client, prefix, snapshot="prod", interval=0.02):
        model(x)
        eventually(lambda: client.drift(f"{prefix}.0").samples)
    assert [channel.drifted for channel in client.drift(f"{prefix}.0").channels] == [False, True, False]


def test_only_accepted_inference_of_the_watched_model_counts_and_what_is_not_finite_is_missing(
    client, model, prefix, caplog
):
    good, bad = images(5), images(3)
    bad[0, 0, 0, 0] = torch.nan
    with watch(model, client, prefix, interval=NEVER) as watcher:
        assert model(bad).isnan().any()
        model(good)
        model(bad.nan_to_num(torch.inf))
        with pytest.raises(RuntimeError):
            model(good[:, :2])
        copy.deepcopy(model)(images(9))
        torch.save(model, io.BytesIO())
        with pytest.warns(UserWarning, match="train mode"):
            model.train()(images(9))
    model.eval()(images(9))
    assert watcher.flush()
    assert watcher.rows_skipped == {f"{prefix}.0": 6, f"{prefix}.2": 6}
    assert "not finite" in caplog.text
    assert_saw(client, f"{prefix}.0", good, missing_rows=6)


def test_no_activation_is_kept_and_gradients_are_untouched(client, model, prefix):
    x = images(4).requires_grad_()
    expected = torch.autograd.grad(model(x).square().sum(), x)
    with watch(model, client, prefix, interval=NEVER):
        torch.testing.assert_close(torch.autograd.grad(model(x).square().sum(), x), expected, rtol=0, atol=0)
        activation = weakref.ref(x)
        del x
        assert activation() is None


def test_a_service_that_is_down_costs_one_warning(model, caplog):
    x = images(4)
    expected = model(x)
    with (
        Client(f"http://127.0.0.1:{free_port()}", retries=0) as away,
        watch(model, away, "net", interval=NEVER) as watcher,
    ):
        for _ in range(3):
            assert torch.equal(model(x), expected)
            assert not watcher.flush()
    assert watcher.reports_dropped == 3
    assert isinstance(watcher.last_error, Unreachable)
    assert caplog.text.count("unreported") == 1


def test_the_model_runs_while_a_report_hangs(model):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(30)
        with Client(f"http://127.0.0.1:{silent.getsockname()[1]}", retries=0) as stuck:
            watcher = watch(model, stuck, "net", interval=0.01)
            model(images(4))
            with silent.accept()[0]:
                for _ in range(20):
                    model(images(4))
                watcher.close(timeout=0)
                assert (watcher.reports_sent, watcher.reports_dropped) == (0, 0)
                silent.close()
            watcher.close()
    assert (watcher.reports_sent, watcher.reports_dropped) == (0, 1)


def test_reports_resume_once_the_layers_exist(client, model):
    prefix, x = uuid.uuid4().hex, images(4)
    with watch(model, client, prefix, interval=NEVER) as watcher:
        model(images(9))
        assert not watcher.flush()
        assert isinstance(watcher.last_error, NotFound)
        publish(model, client, prefix)
        model(x)
    assert watcher.last_error is None
    assert_saw(client, f"{prefix}.0", x)


def test_a_compiled_model_keeps_its_layers_names(client, model, prefix):
    compiled, batches = torch.compile(model, backend="eager"), [images(4), images(4)]
    with watch(compiled, client, prefix, interval=NEVER):
        for batch in batches:
            compiled(batch)
    assert_saw(client, f"{prefix}.0", torch.cat(batches))


def test_mistakes_are_refused_at_once(client, model, prefix):
    with pytest.raises(InvalidInput, match="interval"):
        watch(model, client, prefix, interval=0)
    with pytest.raises(InvalidInput, match="layer name"):
        watch(model, client, "my model")
    with watch(model, client, prefix), pytest.raises(InvalidInput, match="already"):
        watch(model, client, prefix)


@pytest.mark.parametrize("how", ["train", "copy", "data"])
def test_statistics_that_change_behind_the_watcher_warn_once_and_ours_do_not(client, model, prefix, how, monkeypatch):
    said, send = [], client.model_moments
    monkeypatch.setattr(
        client, "model_moments", lambda *args, **query: said.append(query["altered"]) or send(*args, **query)
    )

    def serve():
        model(images(4)), model(images(4)), watcher.flush()
        return said[-1]

    with watch(model, client, prefix, interval=NEVER) as watcher:
        with warnings.catch_warnings(action="error"):
            assert serve() == {}
            recalibrate(model, 3 * images(64), force=True)
            assert (serve(), serve()) == ({f"{prefix}.0": "renewed"}, {})
            model.bfloat16().double()
            assert serve() == {}
        {"train": model[2].train, "copy": model[2].reset_running_stats, "data": model[2].running_var.data.zero_}[how]()
        with pytest.warns(UserWarning, match=f"{prefix}.2") as caught:
            assert serve() == {f"{prefix}.2": "training" if how == "train" else "changed"}
            model.eval()
            assert serve() == {f"{prefix}.2": "changed"}
        load(model, client, prefix)
        assert (serve(), len(caught), watcher.last_error) == ({f"{prefix}.0": "renewed"}, 1, None)
