"""An option as each kind of caller writes it, so that one message can name its remedy to all of them."""

import shlex
from enum import Enum
from urllib.parse import quote


class Caller(Enum):
    PYTHON = "python"
    COMMAND = "command"
    HTTP = "http"

    def spell(self, option: str, value: object = None) -> str:
        """Return an option, and perhaps its value, as a keyword, a flag or a query parameter."""
        if self is Caller.PYTHON:
            return f"{option}=" + ("" if value is None else f'"{value}"' if isinstance(value, str) else str(value))
        if self is Caller.HTTP:
            return f"?{option}=" + ("" if value is None else quote(str(value)))
        return f"--{option.replace('_', '-')}" + (
            "" if value is None or value is True else f" {shlex.quote(str(value))}"
        )
