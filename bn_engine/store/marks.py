"""Facts about a whole store that hold for good, and that its backups carry."""

from bn_engine.store.database import Session

SERVED_WITH_KEYS = "served with keys"


def has(session: Session, mark: str) -> bool:
    return bool(session.run("SELECT 1 FROM bn_marks WHERE mark = ?", [mark]))


def add(session: Session, mark: str) -> None:
    session.run("INSERT INTO bn_marks VALUES (?) ON CONFLICT DO NOTHING", [mark])
