"""Fitting a layer to a whole table, in one commit."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bn_client.calls import incidents, layers
from bn_client.calls.session import Plan, Session, new_key
from bn_client.documents import LayerInfo
from bn_client.fit.body import table_body
from bn_client.fit.summarizing import summary_of
from bn_client.fit.summary import LayerTable, Options, Summary
from bn_core.errors import Conflict, InvalidInput, NotFound, listed
from bn_core.options import Caller
from bn_core.profile.accumulator import WHOLE_ROOM

_FIXED_FEATURES = "a layer's features cannot change, so for other ones fit another name"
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
    categories: Iterable[str] | None = None,
    idempotency_key: str | None = None,
    **config: Any,
) -> Plan[LayerInfo]:
    """Add a table to a layer's statistics and baseline in one commit, as `bnserve fit` adds a file.

    Args:
        name: The layer's name. The layer is created if it does not exist.
        data: A pandas, Polars, Arrow or Dask frame, an array of rows, or a `Summary`.
        replace: Forget earlier data, so that the statistics and the baseline are those of this table alone.
        snapshot: A tag for the result.
        time, step: A time column, and a step in seconds. The alarm learns from these steps what is usual.
        by: A key column. Each key gets statistics and a baseline of its own.
        columns, time_format, zone, categories: As for `summarize`.
        idempotency_key: A repeat with this key is not applied again. By default each call has a new key.
        **config: A new layer's settings, as for `create`.
    >>> client.fit("features", frame, snapshot="prod").config["feature_names"]
    ['heat', 'load']
    """
    options = Options.of(time, step, by, columns, time_format, zone, categories=categories)
    try:
        existing = (yield from layers.get(session, name)).config
        require_settings(name, existing, config, Caller.PYTHON)
    except NotFound:
        existing = None
    # The server knows a repeated fit by its moments, whose last bits depend on the samples that were drawn.
    if isinstance(data, Summary):
        summary = data
    else:
        known = (yield from incidents.watchlist(session, name, is_fresh=True)) if existing and options.time else {}
        summary = summary_of(data, options._replace(known=tuple(known.items())), WHOLE_ROOM, seed=0)
    for option, given, used in zip(Options._fields, options, summary.options, strict=True):
        if given not in (None, (), used):
            raise InvalidInput("invalid_value", f"the summary was made with {option}={used!r}; give it to summarize")
    if not summary.rows:
        raise InvalidInput("empty_batch", "there are no rows")
    config = existing or summary.new_config(config)
    table = summary.for_layer(config)
    body = table_body(
        config, table.splits, summary.options.step, summary.samples, categories=table.categories.document()
    )
    query = {"replace": replace, "snapshot": snapshot}
    response = yield from session.write(
        "POST", name, "fit", body, query, new_key() if idempotency_key is None else idempotency_key
    )
    session.watchlists.pop(name, None)
    left_out = [{"column": column, "reason": reason} for column, reason in table.left_out.items()]
    layer = LayerInfo.read(response.json() | {"left_out": left_out, "categories": list(table.categories.watchlist)})
    for surprise in _surprises(summary, table, layer, replace, snapshot):
        warnings.warn(surprise, stacklevel=_CALLER)
    return layer


def require_settings(name: str, existing: Mapping[str, Any], wanted: Mapping[str, Any], caller: Caller) -> None:
    """Refuse settings for a new layer that an existing layer does not have."""
    for field, value in wanted.items():
        if field not in existing:
            raise InvalidInput("invalid_value", f"{field} is no option of fit, and no setting of a layer")
        adds_none = field == "eps" and existing["scaling"] == "standard" and "scaling" not in wanted
        if adds_none or existing[field] != value:
            has = "and adds none" if adds_none else f"with {field} {existing[field]}"
            raise Conflict("config_conflict", f"{caller.spell(field)} is for a new layer, and {name} exists {has}")


def _surprises(summary: Summary, table: LayerTable, fitted: LayerInfo, replace: bool, tag: str | None) -> Iterator[str]:
    """Yield what a fit has done or left that its caller may not expect."""
    spell, is_chosen = summary.caller.spell, summary.options.columns is not None
    if fitted.document["created"] and summary.spoilt and not is_chosen:
        yield f"left out {listed(sorted(summary.spoilt))}, where numbers are text or mixed with it"
    numeric = [column for column, reason in table.left_out.items() if reason == "not in the layer"]
    if numeric and replace and not fitted.document["created"]:
        yield f"left out {listed(numeric)}; {_FIXED_FEATURES}"
    if table.absent and not is_chosen:
        yield f"the table lacks {listed(table.absent)}, whose values count as missing"
    if fitted.num_batches_tracked == 1 and fitted.document["baseline_rows"] > summary.rows:
        yield (
            "the statistics are those of these rows alone, but the baseline also has rows from before a reset; "
            f"{spell('replace', True)} starts both over"
        )
    if (replace or tag is not None) and fitted.document["keys_left_alone"]:
        remedy = f"if they are its keys, give {spell('by')}"
        yield f"the layers under {fitted.name!r} were neither replaced nor tagged; {remedy}"
