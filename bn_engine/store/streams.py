"""Where each of a layer's streams stands."""

from bn_engine.store.database import Session


def positions(session: Session, name: str) -> dict[str, int]:
    return dict(session.run("SELECT stream, position FROM bn_streams WHERE name = ? ORDER BY stream", [name]))


def position(session: Session, name: str, stream: str) -> int | None:
    rows = session.run("SELECT position FROM bn_streams WHERE name = ? AND stream = ?", [name, stream])
    return int(rows[0][0]) if rows else None


def move(session: Session, name: str, stream: str, to: int) -> None:
    sql = (
        "INSERT INTO bn_streams VALUES (?, ?, ?) ON CONFLICT (name, stream) DO UPDATE SET position = excluded.position"
    )
    session.run(sql, [name, stream, to])


def forget(session: Session, name: str, stream: str) -> bool:
    return bool(session.run("DELETE FROM bn_streams WHERE name = ? AND stream = ? RETURNING 1", [name, stream]))
