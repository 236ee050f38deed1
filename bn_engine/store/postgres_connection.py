"""A connection that gives up on a silent server. PostgreSQL's own timeouts stop when PostgreSQL does."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen

from bn_engine.store.database import Row

T = TypeVar("T")

SILENCE_SECONDS = 6.0


class Silent(psycopg.OperationalError):
    pass


class Connection(psycopg.Connection[Row]):
    patience: Callable[[], float] = staticmethod(lambda: SILENCE_SECONDS)  # the silence to bear, as of now

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        try:
            return super().wait(_until_silent(gen, self.patience), *args, **kwargs)
        except Silent:
            self.pgconn.finish()  # or the rollback would wait as long again
            raise


def _until_silent(exchange: PQGen[T], patience: Callable[[], float]) -> PQGen[T]:
    """psycopg wakes an exchange ten times a second, with nothing if the socket has not stirred."""
    try:
        waiting_for, heard_at = next(exchange), time.monotonic()
        while True:
            if ready := (yield waiting_for):
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > (seconds := patience()):
                raise Silent(f"PostgreSQL has not answered for {seconds:g} s")
            waiting_for = exchange.send(ready)
    except StopIteration as end:
        result: T = end.value
        return result


def with_host_first(options: dict[str, Any], connection: Connection) -> dict[str, Any]:
    """Return the options with this connection's host first, so that the next one waits for no silent host."""
    lists = {name: str(options.get(name, "")).split(",") for name in ("host", "hostaddr", "port")}
    count = max(map(len, lists.values()))
    answered = {"host": connection.info.host, "hostaddr": connection.info.hostaddr, "port": str(connection.info.port)}
    for_each_host = {name: values for name, values in lists.items() if len(values) == count}
    for index in range(count):
        if all(values[index] in ("", answered[name]) for name, values in for_each_host.items()) and index:
            return options | {name: ",".join(values[index:] + values[:index]) for name, values in for_each_host.items()}
    return options
