"""Streams' positions, and tables whose rows each take their own key's statistics."""

from bn_client.calls.batches import Batch, Extra, offsets_query
from bn_client.calls.session import Plan, Session, new_key, segment, version_of
from bn_client.data import tables
from bn_client.data.records import are_records
from bn_client.data.wire import Body, batch_body, read_batch
from bn_client.documents import Offsets
from bn_core.columns import column_name
from bn_core.errors import InvalidInput, NotFound


def streams(session: Session, name: str) -> Plan[dict[str, int]]:
    """For each of a layer's streams, the position to resume from."""
    positions: dict[str, int] = (yield from session.read(name, "streams")).json()["streams"]
    return positions


def delete_stream(session: Session, name: str, stream: str) -> Plan[None]:
    """Forget a stream's position."""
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
    """Each value of the column `key` learns from its rows, and the layer `name` from all. Gives that one's version."""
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
    """Normalize each row with its key's statistics, or with those of `name` for a key that has seen too few values."""
    key = column_name(key, "key")
    query = {"key": key, "snapshot": snapshot, "min_count": min_count, "clip": clip, "extra": extra}
    query |= {"source": source, "record": record}
    response = yield from session.at_newest("POST", name, "infer", _body(table, key), query, None, "models")
    output: Batch = read_batch(response, table)
    tables.restore_keys(output, table, key)
    return output


def _body(table: object, key: str) -> Body:
    if not (tables.is_table(table) or are_records(table)):
        raise InvalidInput(
            "invalid_value", f"with a key, give a data frame, an Arrow table or records; got {type(table).__name__}"
        )
    return batch_body(table, key)
