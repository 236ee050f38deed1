"""A network of many BatchNorm layers through the client, and its pages."""

import io
import shutil
from collections.abc import Iterator
from functools import partial

import torch
from playwright.sync_api import sync_playwright
from torch import nn

from benchmarks.breadth.case import Case
from bn_client import Client
from bn_client.torch import diagnose, load, publish, recalibrate, watch

_CHANNELS, _BATCHES, _ROWS = 96, 4, 64


def _network(layers: int) -> tuple[nn.Module, list[torch.Tensor]]:
    """Return a network whose statistics fit the batches that come with it."""
    torch.manual_seed(0)
    blocks = (
        nn.Sequential(nn.Linear(_CHANNELS, _CHANNELS), nn.BatchNorm1d(_CHANNELS), nn.Tanh()) for _ in range(layers)
    )
    model, batches = nn.Sequential(*blocks), list(torch.randn(_BATCHES, _ROWS, _CHANNELS))
    torch.optim.swa_utils.update_bn(batches, model)
    return model.eval(), batches


def through_the_client(client: Client, _port: int, layers: int) -> Iterator[Case]:
    (model, batches), (plain, _), name = _network(layers), _network(layers), f"net{layers}"

    @torch.no_grad()
    def run(network: nn.Module) -> None:
        for batch in batches:
            network(batch)

    def save_and_load() -> None:
        torch.save(plain.state_dict(), file := io.BytesIO())
        plain.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))

    passing, saving = (
        ("one pass over the inputs", partial(run, plain)),
        ("a checkpoint, saved and loaded", save_and_load),
    )
    yield Case("publish, with a baseline", partial(publish, model, client, name, baseline=batches), *passing)
    yield Case("diagnose", partial(diagnose, model, batches, client, name), *passing)
    yield Case("recalibrate", partial(recalibrate, model, batches), *passing)
    yield Case("load", partial(load, model, client, name), *saving)
    yield Case("snapshot_model", partial(client.snapshot_model, name, "good", replace=True), *saving)
    yield Case("rollback_model", partial(client.rollback_model, name, "good"), *saving)
    with watch(model, client, name) as watcher:
        yield Case("a watched pass, and its report", lambda: (run(model), watcher.flush()), *passing)
    yield Case("model_drift", partial(client.model_drift, name), *saving)


def on_the_pages(client: Client, _port: int, layers: int) -> Iterator[Case]:
    (model, batches), name = _network(layers), f"shown{layers}"
    publish(model, client, name, baseline=batches)
    with watch(model, client, name), torch.no_grad():
        model(torch.cat(batches))
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()

        def open_page(address: str, awaited: str) -> None:
            page.goto("about:blank")
            page.goto(f"{client.url}/{address}")
            page.wait_for_selector(awaited)

        floor = "the page's frame, with no data", partial(open_page, "", ".brand")
        for title, address in (("the overview", ""), ("a model", f"models/{name}"), ("a layer", f"layers/{name}.0.1")):
            yield Case(title, partial(open_page, f"#/{address}", "main tbody tr"), *floor)
