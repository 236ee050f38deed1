"""Where a command's table is: a path, a glob or a URL."""

import re
from dataclasses import dataclass
from pathlib import PurePath

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


@dataclass(frozen=True, slots=True)
class Address:
    text: str

    @property
    def is_url(self) -> bool:
        return bool(_URL.match(self.text))

    @property
    def name(self) -> str:
        return PurePath(str(self)).name

    @property
    def suffix(self) -> str:
        return PurePath(str(self)).suffix

    def __str__(self) -> str:
        """Without a URL's password and query, which may hold secrets."""
        return re.sub(r"(?<=://)[^/@:]*:[^@]*@", "", self.text).partition("?")[0] if self.is_url else self.text
