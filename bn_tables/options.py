"""What a caller can say about a CSV, to settle what the text leaves open."""

import codecs
import re
import shlex
from dataclasses import dataclass
from typing import Literal
from urllib.parse import quote

from bn_engine.errors import InvalidInput

SEPARATORS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
DECIMAL_MARKS = {"point": ".", "comma": ","}

# Python's other codecs are not character sets, and some take quadratic time.
_CHARACTER_SET = re.compile(r"utf-(8|16|32).*|ascii|(cp|iso|mac|koi8|gb|big5|euc|shift_jis|tis).*")


@dataclass(frozen=True, slots=True)
class CsvOptions:
    separator: str | None = None
    decimal: str | None = None
    header_row: int | None = None  # from 1; 0 says that there is none
    skip_rows: int = 0  # under the header
    footer_rows: int | None = None  # 0 says that the last row is data
    empty_rows: Literal["skip", "keep"] = "skip"
    na: str | None = None
    encoding: str = "utf-8"
    short_rows: Literal["error", "pad"] = "error"
    comment: str | None = None  # what the lines to leave out start with
    as_flags: bool = False  # whether the caller is a command line

    @property
    def separator_character(self) -> str | None:
        return self.separator and SEPARATORS[self.separator]

    @property
    def decimal_mark(self) -> str | None:
        return self.decimal and DECIMAL_MARKS[self.decimal]

    def spell(self, option: str, value: object) -> str:
        """An option as the caller would write it."""
        flag = f"--{option.replace('_', '-')} {shlex.quote(str(value))}"
        return flag if self.as_flags else f"?{option}={quote(str(value))}"


def separator_name(text: str) -> str:
    return _named(SEPARATORS, "\t" if text == "\\t" else text)


def decimal_name(text: str) -> str:
    return _named(DECIMAL_MARKS, text)


def character_set(name: str) -> str:
    try:
        known = codecs.lookup(name).name
    except (LookupError, ValueError):
        known = ""
    if not _CHARACTER_SET.fullmatch(known):
        raise ValueError("expected a character set, such as utf-8, utf-16 or cp1252")
    return known


def ambiguous(detail: str) -> InvalidInput:
    return InvalidInput("ambiguous_table", detail)


def malformed(detail: str) -> InvalidInput:
    return InvalidInput("malformed_body", detail)


def _named(characters: dict[str, str], text: str) -> str:
    for name, character in characters.items():
        if text in (name, character):
            return name
    raise ValueError(f"expected {', '.join(characters)}")
