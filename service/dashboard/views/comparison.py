"""How two versions of a layer or two snapshots of a model differ."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bn_core.arrays import Floats
from bn_engine.catalog.wholes import whole_around
from bn_engine.core import Core
from bn_engine.layers.layer import Layer, Pin
from bn_engine.layers.state import BIAS, WEIGHT
from bn_engine.monitor.judging.numbers import number
from bn_engine.monitor.score import misfit
from bn_engine.operations import models
from service.dashboard.views.offers import Offers, Side
from service.dashboard.views.states import counted, searched
from service.dashboard.views.subject import callout
from service.schemas.layers import moment

_SETTINGS = ("momentum", "eps", "frozen", "drift_threshold")


def of_layer(
    core: Core, name: str, first: str | None, second: str, text: str, limit: int, window: int
) -> dict[str, Any]:
    sides = [_side_of_layer(core, name, pin) for pin in (first or second, second)]
    old, new = (side.layers[name] for side in sides)
    sizes, settings = _sizes(old, new), _changed_settings(old, new)
    in_order, changed = np.argsort(-sizes, kind="stable").tolist(), int(np.count_nonzero(sizes))
    found = searched(in_order, text, lambda c: (_title(new, c), str(c)))
    title = f"{_title(new, in_order[0])} differs most: {_change(old, new, in_order[0])}"
    facts = [f"{changed:,} of {counted(len(sizes), 'channel')} differ."] * bool(changed)
    calm = "Only the baseline or the settings differ" if settings else "Nothing differs"
    return {
        "title": _name_of(sides[1], new) if first is None else title if changed else calm,
        "sides": [_origin(side, side.layers[name]) for side in sides[first is None :]],
        "facts": facts + [f"Changed: {', '.join(settings)}."] * bool(settings),
        "total": len(found),
        "rows": [_channel(old, new, c) for c in found[:limit]],
        **_offers(core, name, sides if first else sides[1:], window, as_model=False),
    }


def of_model(core: Core, name: str, pins: Sequence[str | None], text: str, limit: int, window: int) -> dict[str, Any]:
    sides = [Side(pin, {x.name: x for x in models.read(core, name, pin, partial=True)}) for pin in pins]
    rows = [_layer(each, *(side.layers.get(each) for side in sides)) for each in sides[1].layers | sides[0].layers]
    changed = sum(row["differs"] for row in rows)
    found = searched(sorted(rows, key=lambda row: not row["differs"]), text, lambda row: [row["name"]])
    return {
        "title": f"{changed:,} of {counted(len(rows), 'layer')} differ" if changed else "No layer differs",
        "sides": [],
        "facts": [
            f"From {sides[0].title} to {sides[1].title}. Open a layer for its channels, and who made each version."
        ],
        "total": len(found),
        "rows": found[:limit],
        **_offers(core, name, sides, window, as_model=True),
    }


def _side_of_layer(core: Core, name: str, pin: str) -> Side:
    """A version that has expired lives on under a tag that holds it."""
    wanted = core.cache.lasting(name, Pin(version=int(pin))) if pin.isdigit() else Pin(pin)
    return Side(wanted.snapshot or pin, {name: core.cache.get(name, wanted)})


@np.errstate(all="ignore")
def _sizes(old: Layer, new: Layer) -> Floats:
    """Return what ranks each channel's change: of its statistics in σ, or of γ or β."""
    learnt = np.abs(new.state.table - old.state.table)[[WEIGHT, BIAS]].max(axis=0)
    return np.asarray(np.nan_to_num(np.fmax(_distance(old.yardstick, new.yardstick), learnt)))


@np.errstate(all="ignore")
def _change(old: Layer, new: Layer, c: int) -> str:
    """Return one channel's change, as in "6.00 σ, γ 1 → -5"."""
    score = float(_distance(old.yardstick[:, c], new.yardstick[:, c]))
    pairs = {symbol: (old.state.table[row, c], new.state.table[row, c]) for symbol, row in (("γ", WEIGHT), ("β", BIAS))}
    learnt = [f"{x} {number(a, abs(a - b))} → {number(b, abs(a - b))}" for x, (a, b) in pairs.items() if a != b]
    return ", ".join([f"{f'{score:.2f}' if score < 100 else number(score)} σ"] * (score > 0 or not learnt) + learnt)


def _distance(one: Floats, other: Floats) -> Floats:
    """In the narrower one's σ, since a thousandfold shrinking is under 2 σ of the wider one."""
    return np.asarray(np.fmax(misfit(one, other), misfit(other, one)))


def _changed_settings(old: Layer, new: Layer) -> list[str]:
    def settings(layer: Layer) -> dict[str, object]:
        baseline = f"of version {layer.baseline.taken_at}" if layer.baseline else "none"
        return {"baseline": baseline, **{field: getattr(layer.config, field) for field in _SETTINGS}}

    before, after = settings(old), settings(new)
    return [f"{field} {before[field]} → {after[field]}" for field in before if before[field] != after[field]]


def _title(layer: Layer, c: int) -> str:
    return layer.config.feature_name(c) or f"channel {c}"


def _name_of(side: Side, layer: Layer) -> str:
    return f"Snapshot {side.tag} (version {layer.version})" if side.tag else f"Version {layer.version}"


def _origin(side: Side, layer: Layer) -> dict[str, Any]:
    made = (layer.kind or "made") + f", by {layer.by}" * bool(layer.by)
    batches = counted(layer.state.num_batches_tracked, "batch", "batches")
    return {
        "pin": side.pin,
        "text": f"{_name_of(side, layer)}: {made}, after {batches}",
        "at": moment(layer.updated_at),
    }


def _channel(old: Layer, new: Layer, c: int) -> dict[str, Any]:
    def moments(layer: Layer) -> dict[str, float]:
        return {"mean": layer.state.running_mean[c], "var": layer.state.running_var[c]}

    own = {field: getattr(new.state, field)[c] for field in ("weight", "bias", "count")}
    return {"name": _title(new, c), "change": _change(old, new, c), "from": moments(old), "to": moments(new), **own}


def _layer(name: str, old: Layer | None, new: Layer | None) -> dict[str, Any]:
    row = {"name": name, "from": old and old.version, "to": new and new.version}
    if old is None or new is None:
        return row | {"differs": True, "change": "", "settings": ""}
    sizes, settings = _sizes(old, new), _changed_settings(old, new)
    change = f"{_title(new, int(sizes.argmax()))}: {_change(old, new, int(sizes.argmax()))}" * bool(sizes.any())
    return row | {"differs": bool(change or settings), "change": change, "settings": ", ".join(settings)}


def _offers(core: Core, name: str, sides: Sequence[Side], window: int, as_model: bool) -> dict[str, Any]:
    """Return the warnings and the advice. A part of a model or of a table gets neither, but a link to the whole."""
    whole = whole_around(core.cache, name)
    if whole is not None and not (as_model and whole == name):
        link = {"text": f"The snapshots of {whole}", "page": "models/snapshots", "name": whole}
        text = f"This belongs to {whole}, which is promoted and rolled back as a whole."
        return {"notes": [callout("calm", text, link=link)], "advice": []}
    offers = Offers(core, name, window, as_model)
    offers.weigh(sides[0], sides[-1])
    return {
        "notes": [callout("warning", text) for text in offers.warnings],
        "advice": [each._asdict() for each in offers.advice],
    }
