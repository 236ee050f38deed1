"""`bnserve demo`: a delivery service's traffic, in which a unit changes, a camera fogs up, and more."""

import argparse
import math
import signal
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from bn_cli.connection import add_connection_flags, connect
from bn_cli.display import counted, print_note
from bn_cli.failure import Failure

if TYPE_CHECKING:
    import numpy as np

    from bn_cli.demo.doorcam import Doorcam
    from bn_client import Client
    from bn_client.documents import ChannelDrift, Drift, Incident, ModelDrift

    Batch = np.typing.NDArray[np.float64]

_TICKS_A_SECOND = 4
_ROWS = 64
_WARM_UP_BATCHES = 20
_HIDDEN_CHANNELS = 128
_SHIFTED_FEATURE = "courier_speed_kmh"
_MILES_A_KILOMETRE = 0.621371
_LOST_COLUMN = "customer_rating"
_USUALLY_MISSING = 0.02
_BASELINE_ROWS = 4096

# Time runs fast here: a step is 2 s, a day is 10 s, and two days are enough to learn from.
_STEP_SECONDS, _DAY_SECONDS, _LEARNING_SECONDS = 2, 10, 20
_PAUSE_SECONDS = 365 * 86_400  # afterwards, or every feed would be silent

_BLOCK_WIDTHS = (8, 16, 24, 32)  # of the network
_FOGGED_CAMERA = "cam4"
_FIRST_IMPORT_SECONDS = 5  # the bad import comes no sooner, so that good statistics have served for a step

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
_ORDERS: _Features = {
    "basket_value": ("lognormal", 3.2, 0.45),
    "discount": ("beta", 1, 9),
    _LOST_COLUMN: ("normal", 4.2, 0.3),
    "earlier_orders": ("negative_binomial", 3, 0.2),
    "account_days": ("gamma", 2, 200),
}


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "demo",
        help="stream traffic that breaks in four ways",
        description="Stream traffic to the layers PREFIX.deliveries, PREFIX.hidden, PREFIX.kitchens, PREFIX.orders and "
        "PREFIX.streets, and to the model PREFIX.doorcam. The streets have days and nights, which open no incident. "
        "Then one feature changes its unit, one column goes missing and one camera fogs up, which each open one. "
        "At twice that time, a bad import spoils the model's statistics; pasting that incident's advice mends it. "
        "Layers that an earlier demo left are replaced.",
    )
    add_connection_flags(parser)
    parser.add_argument("--prefix", default="demo", help="The start of the layers' names. Default: demo.")
    parser.add_argument("--shift-after", type=_seconds, default=35, metavar="SECONDS", help="Default: 35.")
    parser.add_argument("--duration", type=_seconds, default=600, metavar="SECONDS", help="In all. Default: 600.")
    parser.add_argument("--link", metavar="URL", help="Where a browser finds the server. Default: as --url.")
    parser.set_defaults(run=_demo)


def _seconds(text: str) -> float:
    try:
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected seconds, from 0 up, got {text!r}")


def _demo(arguments: argparse.Namespace) -> None:
    with _interrupted_by_sigterm(), connect(arguments) as client:
        city = _City(client, arguments.prefix)
        city.set_up()
        print(f"Trained {', '.join(city.configs)} and the model {city.doorcam.name}.")
        print(f"Watch them at {(arguments.link or str(client.url)).rstrip('/')}/")
        print(f"Streaming for {arguments.duration:g} s; the shift comes after {arguments.shift_after:g} s.", flush=True)
        shift_tick = math.ceil(arguments.shift_after * _TICKS_A_SECOND)
        try:
            with city.doorcam.deployed():
                _stream(city, shift_tick, int(arguments.duration * _TICKS_A_SECOND))
        finally:
            city.set_alarms(paused_until=time.time() + _PAUSE_SECONDS)
        for name, verdict in city.verdicts():
            print(f"{name}: {verdict.text}")
        opened = counted(len(city.incidents(city.streets)), "incident")
        print(f"{city.streets}: {opened} in {arguments.duration / _DAY_SECONDS:.0f} days and nights")


@contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """A demo that is stopped must still pause its alarms, or all its feeds would page as silent."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _stream(city: "_City", shift_tick: int, ticks: int) -> None:
    start = due = time.monotonic()
    noticed: set[str] = set()

    def say(news: str) -> None:
        print(f"{time.monotonic() - start:4.0f} s  {news}", flush=True)

    for tick in range(ticks):
        due = max(due, time.monotonic() - 1) + 1 / _TICKS_A_SECOND  # it makes up for a slow tick, but not for a stall
        if tick == shift_tick:
            say(f"An app update starts to send {_SHIFTED_FEATURE} in miles an hour.")
            say(f"A broken join leaves {_LOST_COLUMN} empty, and {_FOGGED_CAMERA} fogs up.")
        if tick == max(2 * shift_tick, _FIRST_IMPORT_SECONDS * _TICKS_A_SECOND):
            say(f"Someone imports a bad checkpoint into {city.doorcam.name}.")
            city.doorcam.import_badly()
        city.serve(tick / _TICKS_A_SECOND, broken=tick >= shift_tick)
        if tick % 2 == 0:
            city.doorcam.serve(fogged=_FOGGED_CAMERA if tick >= shift_tick else None)
        if (tick + 1) % _TICKS_A_SECOND == 0:
            city.train()
            for name, verdict in city.verdicts(leaving_out=noticed):
                if verdict.alarming:
                    noticed.add(name)
                    say(f"{name} has {verdict.text}")
            if city.streets not in noticed and city.has_learnt():
                noticed.add(city.streets)
                say(f"The feeds have learnt what is usual, including the days and nights of {city.streets}.")
            for incident in city.incidents():
                if incident.id not in noticed:
                    noticed.add(incident.id)
                    say(f"Incident {incident.id}: {incident.summary}")
                    if incident.kind == "statistics" and incident.advice:
                        say(f"{incident.advice[0].text} {incident.advice[0].command or ''}")
        time.sleep(max(0, due - time.monotonic()))


class _Verdict(NamedTuple):
    alarming: bool
    text: str


def _of_layer(drift: "Drift") -> _Verdict:
    if not drift.drifted:
        return _Verdict(False, f"steady over {drift.samples:,} rows")
    worst = max((channel for channel in drift.channels if channel.drifted), key=lambda channel: channel.score or 0)
    return _Verdict(True, f"drifted: {worst.name or worst.index} is {_trouble(worst)} over {drift.samples:,} rows")


def _trouble(channel: "ChannelDrift") -> str:
    if "missing" in channel.reasons:
        return f"{channel.missing_rate or 0:.0%} missing"
    return f"{channel.score or 0:.2f} σ away"


def _of_model(drift: "ModelDrift") -> _Verdict:
    if bad := [f"{source.source} ({source.kind or 'other'})" for source in drift.sources if source.drifted]:
        return _Verdict(True, f"drifted in {len(bad)} of {len(drift.sources)} sources: {', '.join(bad)}")
    return _Verdict(drift.drifted, f"{'drifted' if drift.drifted else 'steady'} over {drift.samples:,} frames")


class _City:
    """Seeded data for four tables, a layer inside a network that is still learning, and a whole model."""

    def __init__(self, client: "Client", prefix: str) -> None:
        import numpy as np

        self.client = client
        self.deliveries, self._hidden, self._kitchens = (f"{prefix}.{x}" for x in ("deliveries", "hidden", "kitchens"))
        self._orders, self.streets, self._prefix = f"{prefix}.orders", f"{prefix}.streets", f"{prefix}."
        self.configs: dict[str, dict[str, Any]] = {
            self.deliveries: {"feature_names": [*_DELIVERIES], "init": "first_batch"},
            self._hidden: {"num_features": _HIDDEN_CHANNELS, "init": "first_batch"},
            self._kitchens: {"feature_names": [*_KITCHENS], "averaging": "exact", "affine": False},
            self._orders: {"feature_names": [*_ORDERS], "averaging": "exact", "missing": "skip"},
            self.streets: {"feature_names": ["traffic_kmh", "temperature_c"], "averaging": "exact"},
        }
        self._random = np.random.default_rng(0)
        self._hidden_mean = self._random.normal(0, 1, _HIDDEN_CHANNELS)
        self._hidden_sigma = self._random.uniform(0.5, 2, _HIDDEN_CHANNELS)
        self._model = f"{prefix}.doorcam"

    @cached_property
    def doorcam(self) -> "Doorcam":
        """It is made at its first use, so that a demo that cannot start says so before torch has loaded."""
        from bn_cli.demo.doorcam import Doorcam

        return Doorcam(self.client, self._model, _BLOCK_WIDTHS)

    def set_up(self) -> None:
        import numpy as np

        for name in self._left_behind():
            self.client.delete(name, force=True)  # or the last run's shift would still be in the drift window
        for name, config in self.configs.items():
            self._began = self.client.create(name, **config).created_at
        for _ in range(_WARM_UP_BATCHES):
            self.train()
        for name, batch in self._batches(_BASELINE_ROWS).items():
            self.client.put_baseline(name, batch)
            self.client.snapshot(name, "baseline")
        days = [self._street_rows(tick / _TICKS_A_SECOND) for tick in range(_DAY_SECONDS * _TICKS_A_SECOND)]
        self.client.observe(self.streets, np.concatenate(days))
        self.doorcam.publish()
        if not self.set_alarms(step=_STEP_SECONDS, learning=_LEARNING_SECONDS):
            print_note("shortening the alarms' steps needs a key with the scope admin, so only drift will show in time")

    def set_alarms(self, **settings: Any) -> bool:
        """Change every alarm's settings, and return whether the API key allows that."""
        from bn_client import AccessDenied

        try:
            for name in self.configs:
                self.client.patch_alarm(name, **settings)
            self.client.patch_alarm(self.doorcam.name, model=True, **settings)
        except AccessDenied:
            return False
        return True

    def has_learnt(self) -> bool:
        return [feed.state for feed in self.client.alarm(self.streets).feeds] == ["watching"]

    def incidents(self, prefix: str | None = None) -> list["Incident"]:
        """Those of this run. An earlier run's ended when its layers were deleted."""
        return self.client.incidents(prefix or self._prefix, since=self._began)[::-1]

    def verdicts(self, leaving_out: Collection[str] = ()) -> list[tuple[str, _Verdict]]:
        """The drift of all but the streets, whose every hour differs from their whole day."""
        names = [name for name in self.configs if name not in leaving_out and name != self.streets]
        found = [(name, _of_layer(self.client.drift(name))) for name in names]
        if self.doorcam.name not in leaving_out:
            found.append((self.doorcam.name, _of_model(self.client.model_drift(self.doorcam.name))))
        return found

    def train(self) -> None:
        """Training data comes from the warehouse, which the bugs do not reach."""
        for name, batch in self._batches(4 * _ROWS).items():
            self.client.train(name, batch)
        for name, channels in ((self.deliveries, len(_DELIVERIES)), (self._hidden, _HIDDEN_CHANNELS)):
            grad_weight, grad_bias = self._random.normal(size=(2, channels))
            self.client.step(name, grad_weight, grad_bias, lr=0.01)

    def serve(self, seconds: float, *, broken: bool) -> None:
        batches = self._batches(_ROWS) | {self.streets: self._street_rows(seconds)}
        if broken:
            batches[self.deliveries][:, [*_DELIVERIES].index(_SHIFTED_FEATURE)] *= _MILES_A_KILOMETRE
            batches[self._orders][:, [*_ORDERS].index(_LOST_COLUMN)] = math.nan
        for name, batch in batches.items():
            self.client.infer(name, batch)

    def _left_behind(self) -> list[str]:
        """The layers of an earlier run. One that only shares a name is someone's data, and stops the demo."""
        own, model = dict(self.configs), self._model
        for block, width in enumerate(_BLOCK_WIDTHS, 1):
            own |= {f"{model}.block{block}.{norm}": {"num_features": width} for norm in ("bn1", "bn2")}
        found = [name for name in self.configs if any(x.name == name for x in self.client.layers(name))]
        found += [x.name for x in self.client.layers(model) if f"{x.name}.".startswith(f"{model}.")]
        for name in found:
            if name not in own or not own[name].items() <= self.client.get(name).config.items():
                raise Failure(f"the layer {name} exists and is not the demo's; choose another --prefix")
        return found

    def _batches(self, rows: int) -> dict[str, "Batch"]:
        orders = self._table(_ORDERS, rows)
        orders[self._random.random(rows) < _USUALLY_MISSING, [*_ORDERS].index(_LOST_COLUMN)] = math.nan
        return {
            self.deliveries: self._table(_DELIVERIES, rows),
            self._hidden: self._random.normal(self._hidden_mean, self._hidden_sigma, (rows, _HIDDEN_CHANNELS)),
            self._kitchens: self._table(_KITCHENS, rows),
            self._orders: orders,
        }

    def _street_rows(self, seconds: float) -> "Batch":
        """By day the streets are slower, warmer and busier."""
        daylight = math.sin(2 * math.pi * seconds / _DAY_SECONDS)
        rows = round(_ROWS * (1 + daylight / 2))
        return self._random.normal([30 - 12 * daylight, 14 + 6 * daylight], [4, 1.5], (rows, 2))

    def _table(self, features: _Features, rows: int) -> "Batch":
        import numpy as np

        columns = [getattr(self._random, kind)(*parameters, size=rows) for kind, *parameters in features.values()]
        return np.column_stack(columns)
