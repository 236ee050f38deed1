"""How a command fails."""

from collections.abc import Iterator
from contextlib import contextmanager


class Failure(Exception):
    """Printed as one line, with exit status 1."""


@contextmanager
def engine_errors_as_failures() -> Iterator[None]:
    from bn_engine.errors import BatchNormError  # importing the engine is slow, and most commands never do

    try:
        yield
    except BatchNormError as error:
        raise Failure(error.detail) from None
