"""The strptime formats that a written time may have. pandas does the parsing, but guesses too few formats itself.

A cell's *shape* is the cell in upper case, with 0 for each digit.
"""

import calendar
import re
from collections.abc import Mapping
from typing import NamedTuple

ORDERS = ("ymd", "dmy", "mdy")  # of a date's year, month and day
DIGIT_FORMATS = [
    date + clock
    for date in ("%Y%m%d", "%d%m%Y", "%m%d%Y", "%y%m%d", "%d%m%y", "%m%d%y")
    for clock in ("", "%H", "%H%M", "%H%M%S")
] + ["%Y%j", "%Y%m", "%Y"]
RESPELLINGS = {  # of what strptime has no directive for, as RE2's patterns
    r"[\x{a0}\x{202f}]": " ",
    r"SEPT\b": "SEP",
    r"([AP])\.M\.": r"\1M",
    r"([.,]\d{9})\d+": r"\1",
    r"(:\d\d(?:[.,]\d+)? ?[+-]\d\d)$": r"\100",
    r"(GMT|UTC)([+-])(\d)$": r"\1\20\300",
    r"(GMT|UTC)([+-]\d\d)$": r"\1\200",
    r"(-W\d\d)$": r"\1-1",
}

_MONTHS = {name.upper(): "%B" for name in calendar.month_name[1:]} | {x.upper(): "%b" for x in calendar.month_abbr[1:]}
_WORDS = {name.upper(): "%A" for name in calendar.day_name} | {name.upper(): "%a" for name in calendar.day_abbr}
_WORDS |= {word: word for word in ("T", "AT", "OF", "ST", "ND", "RD", "TH")}
_WEEK_DATES = {"0000-W00-0": "%G-W%V-%u", "0000W000": "%GW%V%u"}
_AFTER_A_CLOCK = (
    r"(?P<half> ?[AP]M)?(?P<gap> ?)"
    r"(?:(?P<prefix>GMT|UTC)?(?P<offset>[+-]00:?00)(?P<remark> [A-Z]{2,5}| ?[(\[].*)?|(?P<zone>[A-Z]+))?"
)
_CLOCK_WITH_COLONS = re.compile(rf"(?<!0)(?P<clock>00?:00(?::00(?:[.,:]0+)?)?){_AFTER_A_CLOCK}")
_CLOCK_AFTER_A_DATE = re.compile(
    r"(?:0{8}|\D*(?:0+\D+0+\D+0+|0+\W*[A-Z]{3,}\W*0+|[A-Z]{3,}\W*0+\D+0+))\D*?[T_ -]"
    rf"(?P<clock>00?[.H-]00(?:[.-]00(?:[.,]0+)?)?|0{{6}}(?:[.,]0+)?|0000|00?){_AFTER_A_CLOCK}$"
)
_FIELD = re.compile(r"0+|[A-Z]+|%")
_WIDTHS = {"Y": 4, "j": 3} | dict.fromkeys("ymdHMS", 2)


class Format(NamedTuple):
    text: str
    date: str  # the part of the text before the clock
    has_clock: bool
    offset: int | None  # the seconds that its zone is ahead of the parsed time, or None if it has no zone

    @classmethod
    def given(cls, text: str) -> "Format":
        return cls(text, text, bool(re.search("%[HIXc]", text)), 0 if re.search("%[zZ]|(Z|UTC|GMT)$", text) else None)

    @property
    def digits(self) -> int:
        """Count the digits of a format that has nothing else. Any other has 0."""
        fields = self.text.split("%")
        return sum(_WIDTHS[x] for x in fields[1:]) if not fields[0] and _WIDTHS.keys() >= set(fields[1:]) else 0


def fault_of(given: str) -> str | None:
    """Return why a user's format cannot be right, where strptime would take it all the same."""
    if not re.search("%[YyGcx]", given):
        return "is no format with a year, such as '%d/%m/%Y %H:%M'"
    if ("%p" in given) != ("%I" in given):
        return "would lose AM and PM; %I and %p go together, and %H stands alone"
    return None


def format_of(shape: str, order: str, zones: Mapping[str, int]) -> Format | None:
    """Return a shape's format, if it can have its date in this order. `zones` has the offsets of zones' names.

    A date that starts with its year or names its month has one reading, which every order gives.
    """
    found = _CLOCK_WITH_COLONS.search(shape) or _CLOCK_AFTER_A_DATE.match(shape)
    if found is None:
        date = _date_format(shape, order)
        return None if date is None else Format(date, date, False, None)
    date = _date_format(f"{shape[: found.start('clock')]}\0{shape[found.end() :]}", order)
    if date is None or (found["zone"] and found["zone"] not in zones):
        return None
    fields = iter(["%I" if found["half"] else "%H", "%M", "%S", "%f"])
    clock = re.sub(r"(?<=[.,:])0{3,}$|00?", lambda _: next(fields), re.sub(r"(?<=0.00.00.)0+$", "0", found["clock"]))
    clock += re.sub("[AP]M", "%p", found["half"] or "") + found["gap"] + (found["zone"] or "")
    if found["offset"]:
        clock += f"{found['prefix'] or ''}%z{(found['remark'] or '').replace('%', '%%')}"
    offset = 0 if found["offset"] else zones.get(found["zone"])
    return Format(date.replace("\0", clock), date.partition("\0")[0].rstrip("T_ ,"), True, offset)


def _date_format(shape: str, order: str) -> str | None:
    for week, text in _WEEK_DATES.items():
        if shape.startswith(week):
            return text + shape.removeprefix(week)
    words = _FIELD.findall(shape)
    widths = [len(word) for word in words if word[0] == "0"]
    months = [word for word in words if word in _MONTHS]
    fields = iter(_fields(widths, order) if not months else _fields_beside_a_month(widths) if len(months) == 1 else [])
    directives = [next(fields, None) if word[0] == "0" else (_MONTHS | _WORDS).get(word) for word in words]
    if None in directives or not widths:
        return None
    return _FIELD.sub(lambda _: directives.pop(0) or "", shape)


def _fields(widths: list[int], order: str) -> list[str]:
    """Return the directive for each number of a date, or none if these widths cannot be a date in this order."""
    if widths == [8]:
        return ["".join(f"%{field}" for field in order.replace("y", "Y"))]
    if len(widths) != 3:
        return []
    order = "ymd" if widths[0] == 4 else order
    year = {4: "%Y", 2: "%y"}.get(widths[order.index("y")])
    return [year if field == "y" else f"%{field}" for field in order] if year else []


def _fields_beside_a_month(widths: list[int]) -> list[str]:
    """Spreadsheets and databases write 14-Mar-25 with the day first."""
    if len(widths) != 2:
        return []
    return ["%Y", "%d"] if widths[0] == 4 else ["%d", "%Y" if widths[1] == 4 else "%y"]
