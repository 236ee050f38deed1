"""Asking whether a job's delivery is usual."""

from collections.abc import Iterable
from datetime import UTC, date, datetime
from typing import Any

from bn_client.calls import incidents, layers
from bn_client.calls.session import Plan, Session, segment
from bn_client.data.wire import time_parameter
from bn_client.documents import Verdict
from bn_client.fit.body import delivery_body
from bn_client.fit.summarizing import summary_of
from bn_client.fit.summary import Options, Summary
from bn_core.errors import InvalidInput
from bn_core.profile.accumulator import GROUP_ROOM


def check(
    session: Session,
    name: str,
    data: Any,
    *,
    at: datetime | date | float | str | None = None,
    by: str | None = None,
    columns: Iterable[str] | None = None,
) -> Plan[Verdict]:
    """Judge a table as one step of a layer's deliveries, and learn from it if it is usual.

    The same rows again in the same step get the first verdict. Other rows in the same step replace the delivery.
    Args:
        name: The layer's name. Its alarm's `step` is the job's period.
        data: A pandas, Polars, Arrow or Dask frame, or an array of rows.
        at: When the delivery is for. The default is now, and a time without a zone is in UTC.
        by: A key column. Each key is also judged by itself.
        columns: The features to judge, if the table is not meant to have them all.
    >>> client.check("sensors", frame).unusual is None  # the feed is still learning
    True
    """
    config = (yield from layers.get(session, name)).config
    watchlist = yield from incidents.watchlist(session, name, is_fresh=True)
    options = Options.of(None, None, by, columns, None, None)._replace(known=tuple(watchlist.items()))
    summary = data if isinstance(data, Summary) else summary_of(data, options, GROUP_ROOM, seed=0)
    if summary.options.time or (watchlist and not summary.options.known):
        raise InvalidInput(
            "invalid_value", "check needs the table itself, since a summary lacks the alarm's categories"
        )
    if not summary.rows:
        raise InvalidInput("empty_batch", "there are no rows")
    body = delivery_body(config, summary.for_layer(config))
    path = f"/v1/layers/{segment(name, 'layer name')}/deliveries"
    response = yield from session.send("POST", path, body, {"at": time_parameter(_moment(at))}, writes=True)
    return Verdict.read(response.json())


def _moment(at: datetime | date | float | str | None) -> datetime | float | None:
    if at is None or isinstance(at, int | float):
        return at
    try:
        moment = at if isinstance(at, datetime) else datetime.fromisoformat(str(at))
    except ValueError:
        raise InvalidInput("invalid_value", f"at must be a time such as 2025-03-14T02:00Z, got {at!r:.60}") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
