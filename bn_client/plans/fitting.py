"""Fitting a layer to a whole table, in one commit."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from bn_client import names
from bn_client.documents import LayerInfo
from bn_client.errors import Conflict, InvalidInput, NotFound
from bn_client.plans import layers
from bn_client.session import Plan, Session, new_key
from bn_client.summaries.body import table_body
from bn_client.summaries.measuring import Measured, Rooms
from bn_client.summaries.summary import Options, Summary, summary_of
from bn_client.wire import Body

NEW_LAYER = {"averaging": "exact", "missing": "skip"}

_FIXED_FEATURES = "a layer's features cannot change, so for other ones fit another name"
_REASONS = {
    "number": "not in the layer",
    "boolean": "true or false, which count as 1 and 0 if columns= names the column",
    "index": "pandas' index",
    "empty": "empty",
    "other": "not numbers",
}
_CALLER = 3  # a warning's stack level, past the plan and the client's method


def fit(
    session: Session,
    /,
    name: str,
    data: Any,
    *,
    replace: bool = False,
    snapshot: str | None = None,
    time: str | None = None,
    step: int | None = None,
    by: str | None = None,
    columns: Iterable[str] | None = None,
    time_format: str | None = None,
    zone: str | None = None,
    idempotency_key: str | None = None,
    **config: Any,
) -> Plan[LayerInfo]:
    """Add a frame or a summary to a layer and its baseline, as `bnserve fit` adds a file. A new layer takes `config`.

    `replace` makes them those of this data alone, and `snapshot` tags the result. With `time` and `step` the alarm
    learns what is usual, and with `by` each key gets statistics and a baseline of its own. `time_format` and
    `zone` are as for `summarize`.
    """
    options = Options.of(time, step, by, columns, time_format, zone)
    existing = yield from _existing_config(session, name, config)
    # The server knows a repeated fit by its moments, whose last bits depend on the samples that were drawn.
    summary = data if isinstance(data, Summary) else summary_of(data, options, Rooms(), seed=0)
    for option, given, used in zip(Options._fields, options, summary._options, strict=True):
        if given not in (None, used):
            raise InvalidInput("invalid_value", f"the summary was made with {option}={used!r}; give it to summarize")
    if not summary.rows:
        raise InvalidInput("empty_batch", "there are no rows")
    config = existing or _new_config(summary, config)
    features = config.get("feature_names")
    in_order = _matched(summary, features, replace) if features and summary._has_names else _in_order(summary, config)
    table = _usable(summary, in_order, config)
    is_chosen = summary._options.columns is not None
    unchosen = [channel for channel, column in enumerate(in_order) if column is None and is_chosen]
    [whole] = table["whole"].shards(unchosen)
    body = table_body(config, whole, table, summary._options.step, unchosen)
    layer = yield from _fit(session, name, body, replace, snapshot, idempotency_key)
    for note in leftovers(layer, summary.rows, replace or snapshot is not None):
        warnings.warn(note.format(replace="replace=True", by="by="), stacklevel=_CALLER)
    return LayerInfo.read(layer.document | {"left_out": _left_out(summary, in_order)})


def _left_out(summary: Summary, features: list[str | None]) -> list[dict[str, str]]:
    """List the columns that were not fitted, as `bnserve fit --json` does."""
    reasons = {name: _REASONS[kind] if name else "no name" for name, kind in summary._kinds.items()}
    reasons |= dict.fromkeys(summary._unchosen, "not chosen")
    used = set(features)
    return [{"column": name, "reason": reason} for name, reason in reasons.items() if name not in used]


def leftovers(fitted: LayerInfo, rows: int, replaces_or_tags: bool) -> Iterator[str]:
    """Yield what a fit of so many rows has left that its caller may not expect. The caller spells the options."""
    if fitted.num_batches_tracked == 1 and fitted.document["baseline_rows"] > rows:
        yield (
            "the statistics are those of these rows alone, but the baseline also has rows from before a reset; "
            "{replace} starts both over"
        )
    if replaces_or_tags and fitted.document["keys_left_alone"]:
        yield f"the layers under {fitted.name!r} were neither replaced nor tagged; if they are its keys, give {{by}}"


def _fit(
    session: Session, name: str, table: Body, replace: bool, snapshot: str | None, key: str | None = None
) -> Plan[LayerInfo]:
    """Send a measured table."""
    response = yield from session.write(
        "POST", name, "fit", table, {"replace": replace, "snapshot": snapshot}, new_key() if key is None else key
    )
    return LayerInfo.read(response.json())


def _existing_config(session: Session, name: str, wanted: Mapping[str, Any]) -> Plan[dict[str, Any] | None]:
    try:
        layer = yield from layers.get(session, name)
    except NotFound:
        return None
    config = {"scaling": "batchnorm", "half_life": None} | layer.config
    for field, value in wanted.items():
        if field not in config:
            raise InvalidInput("invalid_value", f"{field} is no option of fit, and no setting of a layer")
        if config[field] != value:
            raise Conflict("config_conflict", f"{field} is for a new layer, and {name!r} exists with {config[field]!r}")
    return layer.config


def _new_config(summary: Summary, settings: Mapping[str, Any]) -> dict[str, Any]:
    features = _features(summary)
    if summary._spoilt and summary._options.columns is None:
        spoilt = names.listed(sorted(summary._spoilt))
        warnings.warn(f"left out {spoilt}, where numbers are text or mixed with it", stacklevel=_CALLER + 1)
    shape = {"feature_names": features} if summary._has_names else {"num_features": len(features)}
    return {**shape, **NEW_LAYER, **({} if "eps" in settings else {"scaling": "standard"}), **settings}


def _features(summary: Summary) -> list[str]:
    """Return the columns that a layer without names takes: the chosen ones, or else those of numbers."""
    is_chosen = summary._options.columns is not None
    features = [name for name, kind in summary._kinds.items() if is_chosen or (kind == "number" and name)]
    if not features:
        raise names.mismatch(f"none of the columns holds numbers to scale: {names.listed(list(summary._kinds))}")
    return features


def _usable(summary: Summary, columns: list[str | None], config: Mapping[str, Any]) -> Measured:
    """Return these columns of the summary, once it is clear that the layer can learn from them."""
    features = config.get("feature_names")
    for column in filter(None, columns):
        if summary._kinds[column] == "other":
            raise InvalidInput("unsupported_dtype", f"the column {column!r} must hold numbers or booleans")
    table = summary._of(columns)
    [moments] = table["whole"].moments
    for channel, (count, mean, squares) in enumerate(moments.T):
        label = features[channel] if features else columns[channel]
        if not np.isfinite([mean, squares]).all():
            raise InvalidInput("non_finite_input", f"{label!r} has values that are infinite, or too large to square")
        if count < summary.rows and config["missing"] != "skip":
            raise InvalidInput(
                "non_finite_input", f"{label!r} has missing values; only a layer with missing: 'skip' accepts those"
            )
    return table


def _matched(summary: Summary, features: list[str], replace: bool) -> list[str | None]:
    """Return each feature's column, or None where the summary has none."""
    for role, column in (("time", summary._options.time), ("key", summary._options.by)):
        if column is not None and names.match(features, [column]):
            raise names.mismatch(f"{column!r} is one of the layer's features, so it cannot be the {role}")
    header = list(summary._kinds)
    by_channel = {channel: header[place] for place, channel in names.match(features, header).items()}
    if not by_channel:
        raise names.mismatch(f"expected the columns {names.listed(features)}; got {names.listed(header) or 'none'}")
    unknown = [column for column in header if column not in by_channel.values()]
    if unknown and summary._options.columns is not None:
        raise names.mismatch(f"columns has {names.listed(unknown)}, which the layer does not; {_FIXED_FEATURES}")
    numeric = [column for column in unknown if summary._kinds[column] == "number"]
    if numeric and replace:
        warnings.warn(f"left out {names.listed(numeric)}; {_FIXED_FEATURES}", stacklevel=_CALLER + 1)
    absent = [feature for channel, feature in enumerate(features) if channel not in by_channel]
    if absent and summary._options.columns is None:
        warnings.warn(f"the table lacks {names.listed(absent)}, whose values count as missing", stacklevel=_CALLER + 1)
    return [by_channel.get(channel) for channel in range(len(features))]


def _in_order(summary: Summary, config: Mapping[str, Any]) -> list[str | None]:
    columns = _features(summary)
    width = config.get("num_features") or len(config["feature_names"])
    if len(columns) != width:
        raise InvalidInput("shape_mismatch", f"the layer takes {width} columns by position, and got {len(columns)}")
    return list(columns)
