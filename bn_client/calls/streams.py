"""Streams' positions, and tables whose rows each take their own key's statistics."""

from bn_client.calls.batches import Batch, Extra, offsets_query
from bn_client.calls.incidents import watchlist_for
from bn_client.calls.session import Plan, Session, new_key, segment, version_of
from bn_client.data import tables
from bn_client.data.records import are_records
from bn_client.data.wire import Body, batch_body, read_batch
from bn_client.documents import Offsets
from bn_core.columns import column_name
from bn_core.errors import InvalidInput, NotFound
from bn_core.profile.categories import NO_CATEGORIES, Watchlist


def streams(session: Session, name: str) -> Plan[dict[str, int]]:
    """Return the position to resume from, for each of a layer's streams.

    Args:
        name: The layer's name.
    >>> version = client.observe("sensors", rows, offsets=Offsets("partition-0", 0, 100))
    >>> client.streams("sensors")
    {'partition-0': 100}
    """
    positions: dict[str, int] = (yield from session.read(name, "streams")).json()["streams"]
    return positions


def delete_stream(session: Session, name: str, stream: str) -> Plan[None]:
    """Forget a stream's position.

    Args:
        name, stream: The names of the layer and of its stream.
    >>> version = client.observe("sensors", rows, offsets=Offsets("partition-0", 0, 100))
    >>> client.delete_stream("sensors", "partition-0")
    """
    try:
        yield from session.write("DELETE", name, f"streams/{segment(stream, 'stream')}", None, {})
    except NotFound as error:
        if not (error.maybe_applied and error.code == "stream_not_found"):
            raise


def observe_by(
    session: Session,
    name: str,
    table: object,
    key: str | int,
    *,
    extra: Extra | None = None,
    offsets: Offsets | None = None,
    idempotency_key: str | None = None,
) -> Plan[int]:
    """Update each key's statistics from its rows, and the layer from all rows. Return the layer's new version.

    Args:
        name: The layer's name. Each key gets a layer `NAME.KEY` on first use.
        table, key: A frame, an Arrow table or records, and the name of its key column.
        extra: "ignore" leaves out a table's columns that the layer lacks. By default they are an error.
        offsets: Where the batch lies in a stream. Raise `Conflict` unless the stream is new or stands at its start.
        idempotency_key: A repeat with this key is not applied again. By default each call has a new key.
    >>> version = client.observe_by("sensors", frame, "site")
    >>> client.get("sensors.b").running_mean
    array([ 3., 30.])
    """
    key = column_name(key, "key")
    query, once = {"key": key, "extra": extra, **offsets_query(offsets)}, idempotency_key or new_key()
    return version_of((yield from session.at_newest("POST", name, "observe", _body(table, key), query, once, "models")))


def infer_by(
    session: Session,
    name: str,
    table: Batch,
    key: str | int,
    *,
    snapshot: str | None = None,
    min_count: int | None = None,
    clip: float | None = None,
    extra: Extra | None = None,
    source: str | None = None,
    record: bool | None = None,
) -> Plan[Batch]:
    """Normalize each row of a table with its key's statistics.

    Args:
        name: The layer's name.
        table, key: A frame, an Arrow table or records, and the name of its key column.
        snapshot: The tag to use. The default is the current versions.
        min_count: A key that has seen fewer values (default 30) takes the statistics of the layer itself.
        clip: Limit the output to ± this value.
        extra: "ignore" leaves out a table's columns that the layer lacks. By default they are an error.
        source, record: The sender that this traffic counts under. With `record=False` it does not count.
    >>> version = client.observe_by("sensors", frame, "site")
    >>> client.infer_by("sensors", frame, "site").heat.tolist()[:2]
    [0.0, 0.0]
    """
    key = column_name(key, "key")
    query = {"key": key, "snapshot": snapshot, "min_count": min_count, "clip": clip, "extra": extra}
    query |= {"source": source, "record": record}
    body = _body(table, key, (yield from watchlist_for(session, name, table, key)))
    response = yield from session.at_newest("POST", name, "infer", body, query, None, "models")
    output: Batch = read_batch(response, table)
    tables.restore_keys(output, table, key)
    return output


def _body(table: object, key: str, watchlist: Watchlist = NO_CATEGORIES) -> Body:
    if not (tables.is_table(table) or are_records(table)):
        raise InvalidInput(
            "invalid_value", f"with a key, give a data frame, an Arrow table or records; got {type(table).__name__}"
        )
    return batch_body(table, key, watchlist)
