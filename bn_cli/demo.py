"""`bnserve demo`: a delivery-time model's traffic, in which one feature changes its unit."""

import argparse
import math
import time
from typing import TYPE_CHECKING, Any

from bn_cli.connection import add_connection_flags, connect
from bn_cli.failure import Failure

if TYPE_CHECKING:
    import numpy as np

    from bn_client import Client
    from bn_client.documents import Drift

    Batch = np.typing.NDArray[np.float64]

_TICKS_A_SECOND = 4
_ROWS = 64
_WARM_UP_BATCHES = 20
_HIDDEN_CHANNELS = 128
_SHIFTED_FEATURE = "courier_speed_kmh"
_MILES_A_KILOMETRE = 0.621371

# A feature is a method of NumPy's generator, and its parameters.
_Features = dict[str, tuple[str, float, float]]
_DELIVERIES: _Features = {
    "order_value": ("lognormal", 3.2, 0.45),
    "items": ("binomial", 12, 0.3),
    "distance_km": ("gamma", 4, 0.9),
    _SHIFTED_FEATURE: ("normal", 22, 3.5),
    "courier_load": ("beta", 2, 3),
    "prep_minutes": ("gamma", 9, 1.6),
    "temperature_c": ("normal", 14, 5),
    "hour_of_day": ("uniform", 10, 23),
}
_KITCHENS: _Features = {
    "open_orders": ("binomial", 40, 0.2),
    "cooks": ("binomial", 8, 0.5),
    "oven_celsius": ("normal", 230, 12),
    "wait_minutes": ("gamma", 3, 2),
}


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "demo",
        help="stream traffic in which one feature shifts",
        description="Stream traffic to the layers PREFIX.deliveries, PREFIX.hidden and PREFIX.kitchens, then shift "
        "one feature. Layers that an earlier demo left are replaced.",
    )
    add_connection_flags(parser)
    parser.add_argument("--prefix", default="demo", help="The start of the layers' names. Default: demo.")
    parser.add_argument("--shift-after", type=_seconds, default=20, metavar="SECONDS", help="Default: 20.")
    parser.add_argument("--duration", type=_seconds, default=600, metavar="SECONDS", help="In all. Default: 600.")
    parser.set_defaults(run=_demo)


def _seconds(text: str) -> float:
    try:
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected seconds, from 0 up, got {text!r}")


def _demo(arguments: argparse.Namespace) -> None:
    with connect(arguments) as client:
        city = _City(client, arguments.prefix)
        city.set_up()
        print(f"Trained {', '.join(city.configs)}.\nWatch them at {client.url}/", flush=True)
        print(f"Streaming for {arguments.duration:g} s; the shift comes after {arguments.shift_after:g} s.", flush=True)
        _stream(city, math.ceil(arguments.shift_after * _TICKS_A_SECOND), int(arguments.duration * _TICKS_A_SECOND))
        for name in city.configs:
            print(f"{name}: {_verdict(client.drift(name))}")


def _stream(city: "_City", shift_tick: int, ticks: int) -> None:
    start, noticed = time.monotonic(), False

    def say(news: str) -> None:
        print(f"{time.monotonic() - start:4.0f} s  {news}", flush=True)

    for tick in range(ticks):
        due = time.monotonic() + 1 / _TICKS_A_SECOND
        if tick == shift_tick:
            say(f"An app update starts to send {_SHIFTED_FEATURE} in miles an hour.")
        city.serve(in_miles=tick >= shift_tick)
        if (tick + 1) % _TICKS_A_SECOND == 0:
            city.train()
            if not noticed and (drift := city.client.drift(city.deliveries)).drifted:
                noticed = True
                say(f"{city.deliveries} has {_verdict(drift)}")
        time.sleep(max(0, due - time.monotonic()))


def _verdict(drift: "Drift") -> str:
    if not drift.drifted:
        return f"steady over {drift.samples:,} rows"
    worst = max((channel for channel in drift.channels if channel.drifted), key=lambda channel: channel.score or 0)
    return f"drifted: {worst.name or worst.index} is {worst.score or 0:.2f} σ away over {drift.samples:,} rows"


class _City:
    """Seeded data for three layers: two of raw features, and one inside a network that is still learning."""

    def __init__(self, client: "Client", prefix: str) -> None:
        import numpy as np

        self.client = client
        self.deliveries, self._hidden, self._kitchens = (f"{prefix}.{x}" for x in ("deliveries", "hidden", "kitchens"))
        self.configs: dict[str, dict[str, Any]] = {
            self.deliveries: {"feature_names": [*_DELIVERIES], "init": "first_batch"},
            self._hidden: {"num_features": _HIDDEN_CHANNELS, "init": "first_batch"},
            self._kitchens: {"feature_names": [*_KITCHENS], "averaging": "exact", "affine": False},
        }
        self._random = np.random.default_rng(0)
        self._hidden_mean = self._random.normal(0, 1, _HIDDEN_CHANNELS)
        self._hidden_sigma = self._random.uniform(0.5, 2, _HIDDEN_CHANNELS)

    def set_up(self) -> None:
        for name in self._left_behind():
            self.client.delete(name, force=True)  # or the last run's shift would still be in the drift window
        for name, config in self.configs.items():
            self.client.create(name, **config)
        for _ in range(_WARM_UP_BATCHES):
            self.train()
        for name in self.configs:
            self.client.snapshot(name, "baseline")

    def train(self) -> None:
        """Training data comes from the warehouse, which the app's bug does not reach."""
        for name, batch in self._batches(4 * _ROWS).items():
            self.client.train(name, batch)
        for name, channels in ((self.deliveries, len(_DELIVERIES)), (self._hidden, _HIDDEN_CHANNELS)):
            grad_weight, grad_bias = self._random.normal(size=(2, channels))
            self.client.step(name, grad_weight, grad_bias, lr=0.01)

    def serve(self, *, in_miles: bool) -> None:
        batches = self._batches(_ROWS)
        if in_miles:
            batches[self.deliveries][:, [*_DELIVERIES].index(_SHIFTED_FEATURE)] *= _MILES_A_KILOMETRE
        for name, batch in batches.items():
            self.client.infer(name, batch)

    def _left_behind(self) -> list[str]:
        """The layers of an earlier run. One that only shares a name is someone's data, and stops the demo."""
        found = [name for name in self.configs if any(x.name == name for x in self.client.layers(name))]
        for name in found:
            if not self.configs[name].items() <= self.client.get(name).config.items():
                raise Failure(f"the layer {name} exists and is not the demo's; choose another --prefix")
        return found

    def _batches(self, rows: int) -> dict[str, "Batch"]:
        return {
            self.deliveries: self._table(_DELIVERIES, rows),
            self._hidden: self._random.normal(self._hidden_mean, self._hidden_sigma, (rows, _HIDDEN_CHANNELS)),
            self._kitchens: self._table(_KITCHENS, rows),
        }

    def _table(self, features: _Features, rows: int) -> "Batch":
        import numpy as np

        columns = [getattr(self._random, kind)(*parameters, size=rows) for kind, *parameters in features.values()]
        return np.column_stack(columns)
