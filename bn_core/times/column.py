"""The column that says when each row happened."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bn_core.arrays import Array
from bn_core.arrow import is_numeric
from bn_core.errors import InvalidInput
from bn_core.options import Caller
from bn_core.steps import DAY
from bn_core.times.formats import DIGIT_FORMATS, ORDERS, RESPELLINGS, Format, fault_of, format_of

RowNumber = Callable[[int], int]  # where a row of a chunk is in its table

_EPOCH, _EXCEL = "%s", "excel"  # the two formats of numbers that strptime lacks
_TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_LATEST = 7e9  # seconds since 1970: the year 2191
_FIRST_IN_TICKS = 1e8  # 1973. From then on, no count of a finer unit could be one of a coarser unit
_EXCEL_DAYS = (20_000, 80_000)  # what a spreadsheet makes of the dates from 1954 to 2119
_EXCEL_1970 = 25_569
_TRIED_FIRST = 16  # numbers, which rule out most formats before all are parsed
_NUMBER = re.compile(r"[-+]?0+([.,]0*)?(E[-+]?0+)?")
_ZEROS = bytes.maketrans(b"123456789", b"000000000")


class _Reading(NamedTuple):
    seconds: Array  # NaN where a cell has no such reading
    spelling: Callable[[int], str]  # the format that gives a cell this reading


class _Cells(NamedTuple):
    """Some of a chunk's cells, in every reading that the column can still have."""

    places: Array
    readings: list[_Reading]


class TimeColumn:
    """Reads one column, chunk by chunk, as whole seconds since 1970. Times without a zone are in `zone`, or UTC.

    Text and numbers may have several readings. Each cell rules out those that it does not fit.
    """

    def __init__(self, name: str, time_format: str | None, zone: str | None, caller: Caller = Caller.PYTHON) -> None:
        self._name, self._given, self._caller = name, time_format, caller
        self._option, self._zone_option = caller.spell("time_format"), caller.spell("zone")
        self._zone = None if zone is None else self._zone_named(zone)
        if time_format not in (None, _EPOCH, _EXCEL) and (fault := fault_of(time_format)):
            raise InvalidInput("invalid_value", f"{self._spelt(time_format)} {fault}")
        units = [*_TICKS_A_SECOND]
        guesses = {None: [*units, _EXCEL, *DIGIT_FORMATS], _EPOCH: units}
        self._of_numbers = guesses.get(time_format, [time_format or ""])
        self._of_texts = [*ORDERS] if time_format is None else [time_format]
        self.is_wall_clock = False  # whether any time of day came without a zone

    def settle(self, chunks: Iterable[tuple[pa.Array, RowNumber]]) -> None:
        """Look ahead at a column that comes in chunks, until its cells have one reading."""
        for column, row_number in chunks:
            parts = self._read(column, row_number)[0]
            if parts and all(len(part.readings) == 1 for part in parts):
                return

    def seconds(self, column: pa.Array | pa.ChunkedArray, row_number: RowNumber) -> Array:
        parts, codes, cell = self._read(column, row_number)
        values = np.empty(sum(len(part.places) for part in parts))
        for places, (first, *others) in parts:
            values[places] = first.seconds
            for other in others:
                if (differ := first.seconds != other.seconds).any():
                    at = int(differ.argmax())
                    both = " or ".join(self._offered(reading, at) for reading in (first, other))
                    raise self._refusal(f"has two readings: {cell(int(places[at]))} is {both}. Give the right one")
        return np.floor(values).astype(np.int64)[codes]

    def _read(self, column: pa.Array, row_number: RowNumber) -> tuple[list[_Cells], Array, Callable[[int], str]]:
        """Return the readings of a chunk's distinct cells, each row's place among those, and a way to cite one."""
        cells, codes = self._distinct(column)

        def row(place: int) -> int:
            return row_number(int((codes == place).argmax()))

        def cell(place: int) -> str:
            return f"{cells[place : place + 1].cast(pa.string())[0].as_py()!r:.60} in row {row(place)}"

        is_empty = pc.equal(cells, "") if cells.type == pa.large_string() else cells.is_null(nan_is_null=True)
        if pc.any(is_empty).as_py():
            first = row(pc.index(is_empty, True).as_py())
            raise self._refusal(f"is empty in row {first}; give every row its time, or remove the rows that have none")
        families = self._families(cells) if len(cells) else ()
        return [_Cells(at, self._narrowed(left, read, at, cell)) for at, left, read in families], codes, cell

    def _distinct(self, column: pa.Array) -> tuple[pa.Array, Array]:
        """Return text as its distinct cells, and each row's place among them. Other cells are quick to read anyway."""
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        kind = column.type
        if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
            if self._given:
                raise self._refusal(f"holds times and no text, so leave {self._option} out")
        elif "string" in str(kind).partition("<")[0] or pa.types.is_null(kind):
            encoded = column.cast(pa.large_string()).fill_null("").dictionary_encode()
            return pc.utf8_trim_whitespace(encoded.dictionary), encoded.indices.to_numpy()
        elif not is_numeric(kind):
            raise self._refusal(f"has the type {str(kind)!r:.60}; it must hold timestamps, dates, text or numbers")
        return column, np.arange(len(column))

    def _families(self, cells: pa.Array) -> Iterator[tuple[Array, list[str], Callable[[str], _Reading]]]:
        """Yield the places of the cells of each sort, the readings that are left for it, and a way to try one."""
        everywhere = np.arange(len(cells))
        if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
            yield everywhere, [""], lambda _: _Reading(self._of_type(cells), str)
            return
        is_number = np.ones(len(cells), bool)
        if cells.type == pa.large_string():
            texts = _Texts(cells)
            is_number = np.array([*map(self._is_a_number, texts.shapes)])[texts.codes]
            if not is_number.all():
                texts = _Texts(cells.filter(~is_number)) if is_number.any() else texts
                yield everywhere[~is_number], self._of_texts, self._text_reader(texts)
        if is_number.any():
            numbers = _as_numbers(cells.filter(is_number))
            yield everywhere[is_number], self._of_numbers, lambda reading: self._number_reading(numbers, reading)

    def _is_a_number(self, shape: str) -> bool:
        """Only a format for numbers makes one of 45,730, which could have a decimal comma or none."""
        takes_it = self._given in (_EPOCH, _EXCEL) or (self._given is None and "," not in shape)
        return takes_it and bool(_NUMBER.fullmatch(shape))

    def _narrowed(
        self, left: list[str], read: Callable[[str], _Reading], places: Array, cell: Callable[[int], str]
    ) -> list[_Reading]:
        """Strike from `left` the readings that these cells rule out, and return the distinct ones that remain."""
        readings = {each: read(each) for each in left}
        unfit = {each: ~(np.abs(reading.seconds) <= _LATEST) for each, reading in readings.items()}
        if all(flags.any() for flags in unfit.values()):
            at = max(int(flags.argmax()) for flags in unfit.values())
            fault = "is no time from 1748 to 2191, or is not written as the other rows are"
            advice = f"correct it, or give {self._option}"
            if self._given:
                fault, advice = f"does not fit {self._spelt(self._given)}", "correct one of them"
            if re.search(r"(?!in|row)\b[^\W\d]{3,}", cell(int(places[at]))):
                zones = ", ".join(_abbreviations(self._zone)) or f"those of {self._zone_option}"
                advice += f". Months are read in English, and the names of zones are UTC, GMT and {zones}"
            raise self._refusal(f"has {cell(int(places[at]))}, which {fault}; {advice}")
        left[:] = [each for each in left if not unfit[each].any()]
        return [*{id(readings[each]): readings[each] for each in left}.values()]

    def _of_type(self, cells: pa.Array) -> Array:
        if pa.types.is_date(cells.type):
            return np.asarray(cells.cast(pa.date32(), safe=False).view(pa.int32()).to_numpy() * float(DAY))
        # Dividing first keeps float64 from rounding nanoseconds across the end of a step.
        seconds = np.asarray(cells.view(pa.int64()).to_numpy() // _TICKS_A_SECOND[cells.type.unit], np.float64)
        return seconds if cells.type.tz else self._from_wall_clock(seconds)

    def _number_reading(self, numbers: Array, reading: str) -> _Reading:
        if a_second := _TICKS_A_SECOND.get(reading):
            seconds = numbers // a_second
            first = _FIRST_IN_TICKS if a_second > 1 else -_LATEST if self._given else 0
            return _Reading(np.where(seconds >= first, seconds, np.nan), lambda _: _EPOCH)
        if reading == _EXCEL:
            fits = (_EXCEL_DAYS[0] <= numbers) & (numbers <= _EXCEL_DAYS[1])
            seconds = np.where(fits, np.round((numbers - float(_EXCEL_1970)) * DAY), np.nan)
            has_clock = fits.all() and bool((numbers % 1).any())
            return _Reading(self._from_wall_clock(seconds) if has_clock else seconds, lambda _: reading)
        form = Format.given(reading)
        # As a number, a date may have lost one leading zero.
        fits = (numbers == np.floor(numbers)) & (numbers >= (0 if self._given else 10.0 ** (form.digits - 2)))
        digits = np.where(fits & (numbers < 10.0 ** (form.digits or 18)), numbers, -1).astype(np.int64)
        seconds = np.full(len(numbers), np.nan)
        for rows in (slice(_TRIED_FIRST), slice(None)):
            seconds[rows] = self._parsed(pa.array(digits[rows]).cast(pa.string()), form)
            if not (np.abs(seconds[rows]) <= _LATEST).all():
                return _Reading(seconds, lambda _: reading)
        return _Reading(self._from_wall_clock(seconds) if form.has_clock else seconds, lambda _: reading)

    def _text_reader(self, texts: "_Texts") -> Callable[[str], _Reading]:
        zones = {"Z": 0, "UTC": 0, "GMT": 0} | _abbreviations(self._zone)

        @cache
        def in_formats(forms: tuple[Format | None, ...]) -> _Reading:
            seconds, shapes = np.full(len(texts.codes), np.nan), defaultdict(list)
            for shape, form in enumerate(forms):
                shapes[form].append(shape)
            has_clock = any(form.has_clock for form in shapes if form)  # then a bare date is a midnight
            for form in filter(None, shapes):
                own = np.isin(texts.codes, shapes[form])
                parsed = self._parsed(texts.respelt.filter(own), form) + DAY * texts.ends_a_day[own]
                is_wall_clock = form.offset is None and has_clock
                seconds[own] = self._from_wall_clock(parsed) if is_wall_clock else self._from_named(parsed, form.offset)
            return _Reading(seconds, lambda place: getattr(forms[texts.codes[place]], "text", ""))

        def in_order(order: str) -> _Reading:
            return in_formats(tuple(format_of(shape, order, zones) for shape in texts.shapes))

        def as_given(text: str) -> _Reading:
            """A cell with the given date and another clock, such as none at midnight, is read too."""
            form = Format.given(text)
            seconds = np.full(len(texts.codes), np.nan) if text in (_EPOCH, _EXCEL) else self._parsed(texts.cells, form)
            seconds = self._from_wall_clock(seconds) if form.has_clock and form.offset is None else seconds
            for order in ORDERS if np.isnan(seconds).any() else ():
                forms = (format_of(shape, order, zones) for shape in texts.shapes)
                alike = in_formats(
                    tuple(each if each and text.startswith(each.date or "\0") else None for each in forms)
                )
                seconds = np.where(np.isnan(seconds), alike.seconds, seconds)
            return _Reading(seconds, lambda _: text)

        return in_order if self._given is None else as_given

    def _parsed(self, cells: pa.Array, form: Format) -> Array:
        """Return the seconds of each cell, or NaN."""
        if form.digits:  # strptime would take 1112025 for 1 November
            cells = pc.utf8_lpad(cells, form.digits, "0")
        cells = pc.if_else(pc.utf8_is_alpha(cells), None, cells)  # pandas reads "now" under any format
        try:
            times = pd.to_datetime(cells.to_numpy(zero_copy_only=False), format=form.text, utc=True, errors="coerce")
        except (ValueError, re.error) as error:
            raise InvalidInput("invalid_value", f"{self._spelt(form.text)} cannot be used: {error}") from None
        return _seconds_of(times)

    def _from_wall_clock(self, seconds: Array) -> Array:
        """Of an hour that the clocks repeat, the first is taken. One that they skip is an hour later."""
        self.is_wall_clock = True
        if self._zone is None:
            return seconds
        fits = np.abs(seconds) <= _LATEST
        times = pd.DatetimeIndex(np.where(fits, seconds, 0).astype(np.int64).view("M8[s]"))
        zoned = times.tz_localize(self._zone, ambiguous=np.ones(len(times), bool), nonexistent=pd.Timedelta(hours=1))
        return np.where(fits, _seconds_of(zoned), np.nan)

    def _from_named(self, seconds: Array, offset: int | None) -> Array:
        """Take off the offset of a name such as CEST. A time at which the zone had another offset has no reading."""
        if not offset:
            return seconds
        seconds = np.where(np.abs(seconds) <= _LATEST, seconds - offset, np.nan)
        on_the_wall = pd.to_datetime(seconds, unit="s", utc=True).tz_convert(self._zone).tz_localize(None)
        return np.where(_seconds_of(on_the_wall) == seconds + offset, seconds, np.nan)

    def _zone_named(self, zone: str) -> ZoneInfo:
        try:
            return ZoneInfo(zone)
        except (ZoneInfoNotFoundError, ValueError, OSError, TypeError):
            detail = f"{self._zone_option} must name a zone, such as Europe/Berlin or UTC; got {zone!r:.60}"
            raise InvalidInput("invalid_value", detail) from None

    def _offered(self, reading: _Reading, place: int) -> str:
        time = datetime.fromtimestamp(reading.seconds[place], self._zone or UTC)
        return f"{time:%Y-%m-%d %H:%M} with {self._spelt(reading.spelling(place))}"

    def _spelt(self, time_format: str) -> str:
        return f"{self._option}{' ' if self._caller is Caller.COMMAND else ''}{time_format!r}"

    def _refusal(self, fault: str) -> InvalidInput:
        return InvalidInput("invalid_value", f"the time column {self._name!r:.60} {fault}")


class _Texts:
    """Cells of text, with the shape of each."""

    def __init__(self, cells: pa.Array) -> None:
        self.cells, respelt = cells, pc.ascii_upper(cells)
        for pattern, replacement in RESPELLINGS.items():
            if pc.any(pc.match_substring_regex(respelt, pattern)).as_py():
                respelt = pc.replace_substring_regex(respelt, pattern, replacement)
        self.ends_a_day = pc.match_substring_regex(respelt, "[T ]24:00").to_numpy(zero_copy_only=False)
        self.respelt = (
            pc.replace_substring_regex(respelt, "([T ])24:00", r"\100:00") if self.ends_a_day.any() else respelt
        )
        _, offsets, text = self.respelt.buffers()
        zeroed = pa.py_buffer(text.to_pybytes().translate(_ZEROS))
        shapes = pa.Array.from_buffers(cells.type, len(cells), [None, offsets, zeroed]).dictionary_encode()
        self.shapes: list[str] = shapes.dictionary.to_pylist()
        self.codes: Array = shapes.indices.to_numpy()


def _as_numbers(cells: pa.Array) -> Array:
    """Whole numbers stay exact, since float64 cannot hold epoch nanoseconds. A comma is a decimal one."""
    cells = pc.replace_substring(cells, ",", ".") if cells.type == pa.large_string() else cells
    try:
        return np.asarray(cells.cast(pa.int64()).to_numpy())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy())


def _abbreviations(zone: ZoneInfo | None) -> dict[str, int]:
    """Return the offsets of a zone's names for winter and summer, such as CET and CEST."""
    seasons = [datetime.now(zone).replace(day=1, month=month) for month in (1, 7)] if zone else []
    return {
        time.tzname() or "": int(offset.total_seconds()) for time in seasons if (offset := time.utcoffset()) is not None
    }


def _seconds_of(times: pd.DatetimeIndex) -> Array:
    return np.where(times.isna(), np.nan, times.asi8 // _TICKS_A_SECOND[times.unit])
