"""`bnserve serve`."""

import argparse
from typing import Any

from pydantic import SecretStr, ValidationError

from bn_cli.failure import Failure
from service.settings import Settings


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "serve",
        help="run the server",
        description="Run the server. Each flag is also a variable: --max-layers is BN_MAX_LAYERS.",
    )
    for name, field in Settings.model_fields.items():
        if not field.exclude:
            shown = field.default not in (None, "") and not isinstance(field.default, SecretStr)
            default = f" Default: {field.default}." if shown else ""
            alone: dict[str, Any] = {"nargs": "?", "const": True} if field.annotation is bool else {}
            flag = f"--{name.replace('_', '-')}"
            parser.add_argument(flag, metavar="X", help=f"{field.description}{default}", **alone)
    parser.set_defaults(run=_serve)


def read_settings(arguments: argparse.Namespace) -> Settings:
    """The flags, then the environment, then the defaults."""
    flags = {name: value for name in Settings.model_fields if (value := getattr(arguments, name, None)) is not None}
    try:
        return Settings(**flags)
    except ValidationError as error:
        finding = error.errors()[0]
        name = str(finding["loc"][0])
        raise Failure(
            f"--{name.replace('_', '-')} (BN_{name.upper()}): {finding['msg']}, got {finding['input']!r}"
        ) from None


def _serve(arguments: argparse.Namespace) -> None:
    settings = read_settings(arguments)
    from service.server import serve

    serve(settings)
