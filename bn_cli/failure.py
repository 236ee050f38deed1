"""How a command fails."""


class Failure(Exception):
    """Printed as one line, with exit status 1, as are the engine's errors."""
