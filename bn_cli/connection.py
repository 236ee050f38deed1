"""How a command reaches a running server."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from bn_cli.failure import Failure

if TYPE_CHECKING:
    from bn_client import Client

_RETRIES = 3  # someone is waiting: a server that is down shows in about a second
_ADVICE = {
    "unreachable": "is the server running? --url or BN_URL says where",
    "unauthenticated": "commands read the key from BN_API_KEY",
}
_FLAGS = {"has_snapshots": ("force=True", "--force"), "snapshot_conflict": ("replace=True", "--replace")}


def add_connection_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", help="The server. Default: BN_URL, or http://127.0.0.1:8000. A key is read from BN_API_KEY."
    )


@contextmanager
def connect(arguments: argparse.Namespace) -> Iterator["Client"]:
    """A client whose errors end the command with one line."""
    from bn_client import BatchNormError, Client

    try:
        with Client(arguments.url, retries=_RETRIES) as client:
            yield client
    except BatchNormError as error:
        advice = "the change may have been made" if error.maybe_applied else _ADVICE.get(error.code)
        detail = error.detail.replace(*_FLAGS[error.code]) if error.code in _FLAGS else error.detail
        raise Failure(f"{detail}; {advice}" if advice else detail) from None
