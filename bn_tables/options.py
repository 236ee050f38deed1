"""What a caller can say about a file, to settle what it leaves open. Most of it concerns a CSV."""

import codecs
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from bn_core.arrays import Floats
from bn_core.errors import InvalidInput
from bn_core.options import Caller

SEPARATORS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
DECIMAL_MARKS = {"point": ".", "comma": ","}

# Python's other codecs are not character sets, and some take quadratic time.
_CHARACTER_SET = re.compile(r"utf-(8|16|32).*|ascii|(cp|iso|mac|koi8|gb|big5|euc|shift_jis|tis).*")
_PLAIN_NUMBER = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity)", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True, slots=True)
class CsvOptions:
    separator: str | None = None
    decimal: str | None = None
    header_row: int | None = None  # from 1; 0 says that there is none
    skip_rows: int = 0  # under the header
    footer_rows: int | None = None  # 0 says that the last row is data
    empty_rows: Literal["skip", "keep"] | None = None  # None skips them too, but the caller has not said so
    na: str | Sequence[str] = ()
    encoding: str = "utf-8"
    short_rows: Literal["error", "pad"] = "error"
    comment: str | None = None  # what the lines to leave out start with
    caller: Caller = Caller.HTTP

    @property
    def separator_character(self) -> str | None:
        return self.separator and SEPARATORS[self.separator]

    @property
    def decimal_mark(self) -> str | None:
        return self.decimal and DECIMAL_MARKS[self.decimal]

    @property
    def na_words(self) -> list[str]:
        return [self.na] if isinstance(self.na, str) else [*self.na]

    @property
    def na_numbers(self) -> list[float]:
        """The numbers that words for missing stand for, however a file writes them: -999 is also -999.0."""
        return [float(word) for word in self.na_words if _PLAIN_NUMBER.fullmatch(word)]

    def spell(self, option: str, value: object) -> str:
        return self.caller.spell(option, value)


@dataclass(frozen=True, slots=True)
class Dialect:
    separator: str = ","
    decimal: str = "."
    newline: str = "\n"
    byte_order_mark: bool = False
    separator_line: bool = False  # Excel's sep=;
    decimal_is_assumed: bool = False  # neither a number nor the caller has shown it


def mark_missing(values: Floats, numbers: Sequence[float], stored_as: np.dtype[Any]) -> None:
    """Write NaN over these numbers, as the file's own type rounds them."""
    for number in numbers:
        with np.errstate(over="ignore"):
            rounded = float(stored_as.type(number))
        if math.isinf(rounded) == math.isinf(number):  # a number beyond the type's range is not its infinity
            values[values == rounded] = np.nan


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
