"""Libraries that only some commands need."""

from importlib import import_module
from typing import Any

from bn_cli.failure import Failure


def optional(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise Failure(
            f"this needs {module}: pip install 'batchnorm-service[{extra}]', or pip install {module}"
        ) from None
