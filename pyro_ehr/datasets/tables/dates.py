"""Cells to instants: date order, clocks, offsets and time zones."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pyro_ehr.datasets.tables.numbers import read_numbers
from pyro_ehr.datasets.tables.table import Column, mask
from pyro_ehr.datasets.tables.text import clean

DAY = 86400
_EPOCH, _EXCEL_EPOCH = date(1970, 1, 1), date(1899, 12, 30)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_YEAR_FIRST = r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)"
# With dashes and a short year, as in 21-03-14, the year could be at either end.
_YEAR_LAST = r"(\d\d?)[-/.](\d\d?)(?:[-/.](\d{4})|[/.](\d\d))"
_DAY_MONTH = rf"(\d\d?)[-/. ]*({'|'.join(_MONTHS)})[a-z]*[-/., ]*(\d{{4}}|\d\d)"
_MONTH_DAY = rf"({'|'.join(_MONTHS)})[a-z]*[-/. ]+(\d\d?)[-/., ]+(\d{{4}})"
_DATE = "|".join(re.sub(r"\((?!\?)", "(?:", form) for form in (_YEAR_FIRST, _YEAR_LAST, _DAY_MONTH, _MONTH_DAY))
_STAMP = rf"(?i)^\s*(?P<date>{_DATE})(?:[t,:\s]+(?P<clock>.*))?$"
_CLOCK = re.compile(
    r"(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?(?:([ap])\.?m\.?)? ?(z|utc|gmt)?(?:([+-])(\d\d):?(\d\d)?)?"
)


@dataclass(frozen=True)
class Instants:
    """Seconds since 1970, NaN for missing. They are in UTC if `zoned`, and else on an unknown local clock.

    Those that are `bare` had no time of day, and are at the start of their day.
    """

    seconds: NDArray[np.float64]
    zoned: bool
    bare: NDArray[np.bool_]


def holds_dates(column: Column) -> bool:
    if not column.is_text:
        return pa.types.is_timestamp(column.array.type) or pa.types.is_date(column.array.type)
    cells = column.first_cells()
    return 2 * sum(re.match(_STAMP, cell) is not None for cell in cells) > len(cells)


def read_dates(column: Column) -> Instants:
    reading = column.reading
    column = _without_missing(column)
    if reading.date_format == "excel" and not holds_dates(column):
        serial = read_numbers(column)
        _require_readable(column, column.codes[serial.text] if serial.text.any() else [])
        seconds = np.round((serial.value + (_EXCEL_EPOCH - _EPOCH).days) * DAY)
        return _localised(column, seconds, np.False_)
    if reading.date_format in (None, "excel") or not column.is_text:
        # Arrow reads ISO 8601 if every cell has an offset, or none has.
        for zone in (None, "UTC") if column.is_text else (getattr(column.array.type, "tz", None),):
            with suppress(pa.ArrowInvalid):
                ticks = column.array.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64())
                seconds = ticks.cast(pa.float64(), safe=False).to_numpy() / 1e6
                return _localised(column, seconds, np.bool_(zone is not None))
        seconds, zoned = _by_parts(column)
    else:
        seconds, zoned = _by_format(column, reading.date_format)
    unread = np.flatnonzero(np.isnan(seconds))
    _require_readable(column, [code for code in unread.tolist() if not reading.is_missing(_cell(column, code))])
    return _localised(column, seconds[column.codes], zoned[column.codes])


def _without_missing(column: Column) -> Column:
    """`missing=` may name a date, such as the 9999-12-31 of a stay that has not ended."""
    dates = [word for word in column.reading.missing if re.match(_STAMP, word)]
    if not dates:
        return column
    absent = np.array([text in dates or text.partition(" ")[0] in dates for text in column.texts], bool)
    return column.only(~absent[column.codes])


def _cell(column: Column, code: int) -> str:
    return clean(column.distinct[code].as_py())


def _require_readable(column: Column, wrong: NDArray | list[int]) -> None:
    if len(wrong):
        raise column.error(
            f"{_cell(column, wrong[0])!r} is not a valid date; "
            "give its layout with date_format=, or list it in missing="
        )


def _by_format(column: Column, layout: str) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    seconds = np.full(len(column.texts), np.nan)
    for code, text in enumerate(column.texts):
        with suppress(ValueError):
            moment = datetime.strptime(text, layout)
            seconds[code] = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return seconds, np.full(len(seconds), "%z" in layout)


def _parts(column: Column) -> list[pa.DictionaryArray]:
    """The date and the clock of each distinct cell. There are far fewer of either than of their pairs."""
    return [part.fill_null("").dictionary_encode() for part in pc.extract_regex(column.distinct, _STAMP).flatten()]


def _by_parts(column: Column) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    dates, clocks = _parts(column)
    texts = [text.lower() for text in dates.dictionary.to_pylist()]
    day_first = _day_first(column, texts)
    days = np.array([_days(text, day_first) for text in texts])[dates.indices.to_numpy()]
    seconds, zoned = np.array([_clock(clean(text).lower()) for text in clocks.dictionary.to_pylist()]).T
    return days * DAY + seconds[clocks.indices.to_numpy()], zoned[clocks.indices.to_numpy()] == 1


def _day_first(column: Column, dates: list[str]) -> bool:
    """Settle dates such as 03/04/2021 by a day past the 12th in their column, or else in another that is in use."""
    if column.reading.day_first is not None:
        return column.reading.day_first
    pairs = _leading_pairs(dates)
    doubtful = [text for text, (first, second) in pairs.items() if first != second]
    if not doubtful:
        return True
    if max(map(max, pairs.values())) <= 12:
        for other in filter(holds_dates, column.witnesses()):
            pairs |= _leading_pairs(_parts(other)[0].dictionary.to_pylist())
    day_first, month_first = ([text for text, pair in pairs.items() if pair[side] > 12] for side in (0, 1))
    if day_first and month_first:
        raise column.error(f"{day_first[0]!r} and {month_first[0]!r} put the day and the month in different orders")
    if not day_first and not month_first:
        raise column.error(f"{doubtful[0]!r} may start with the day or the month; pass day_first=True or False")
    return bool(day_first)


def _leading_pairs(dates: list[str]) -> dict[str, tuple[int, int]]:
    return {text: (int(found[1]), int(found[2])) for text in dates if (found := re.fullmatch(_YEAR_LAST, text))}


def _days(text: str, day_first: bool) -> float:
    if found := re.fullmatch(_YEAR_FIRST, text):
        year, month, day = found.groups()
    elif found := re.fullmatch(_YEAR_LAST, text):
        year, (day, month) = found[3] or found[4], found.group(1, 2) if day_first else found.group(2, 1)
    elif found := re.fullmatch(_DAY_MONTH, text):
        day, month, year = found.groups()
    elif found := re.fullmatch(_MONTH_DAY, text):
        month, day, year = found.groups()
    else:
        return np.nan
    century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000  # As POSIX has it.
    with suppress(ValueError):
        number = int(month) if month.isdigit() else _MONTHS.index(month) + 1
        return (date(century + int(year), number, int(day)) - _EPOCH).days
    return np.nan


def _clock(text: str) -> tuple[float, bool]:
    """Seconds after midnight less any offset, and whether there was one."""
    if not (found := _CLOCK.fullmatch(text)):
        return np.nan if text else 0.0, False
    hour, minute, second, half, utc, sign, offset_hours, offset_minutes = found.groups("")
    hours, seconds = int(hour), int(minute) * 60 + float(second.replace(",", ".") or 0)
    if seconds >= 3600 or hours * 3600 + seconds > DAY or (half and hours > 12):
        return np.nan, False
    if half:
        hours = hours % 12 + 12 * (half == "p")
    offset = int(f"{sign}1") * (int(offset_hours or 0) * 3600 + int(offset_minutes or 0) * 60)
    return hours * 3600 + seconds - offset, bool(utc or sign)


def _bare_dates(column: Column, seconds: NDArray[np.float64]) -> NDArray[np.bool_]:
    """The rows that have a date and no time of day, whether that is left out or filled in as midnight."""
    clock = seconds - np.floor(seconds / DAY) * DAY
    midnight = clock == 0
    if not midnight.any():
        return midnight
    minutes = np.bincount((clock[clock > 0] // 60).astype(int), minlength=24 * 60)
    clockless = np.zeros(len(seconds), bool)
    if column.is_text:
        clockless[midnight] = ~mask(column.array.filter(midnight), "(?s).*:.*")
    if not minutes.any() and (not column.is_text or clockless.any()):
        return midnight
    # Databases fill in midnight, which is then far commoner than any other time, and on day after day.
    if midnight.sum() > 2 * minutes.max() + 2 and len(np.unique(seconds[midnight])) > 2:
        return midnight
    # A layout or a day number cannot omit midnight. R does, so that hourly rows have every hour but that one.
    if column.reading.date_format is not None or (minutes[60::60].all() and (clockless == midnight).all()):
        return np.zeros(len(seconds), bool)
    return clockless


def _localised(column: Column, seconds: NDArray, zoned: NDArray | np.bool_) -> Instants:
    """Move the times that have no offset from `time_zone` to UTC."""
    reading, known = column.reading, ~np.isnan(seconds)
    local = known & ~zoned
    bare = _bare_dates(column, seconds)
    if not local.any():
        return Instants(seconds, True, bare)
    if reading.time_zone is None:
        if (known & zoned).any():
            example = _cell(column, column.codes[local.argmax()])
            raise column.error(f"some times have an offset and {example!r} has none; give its zone with time_zone=")
        return Instants(seconds, False, bare)
    wall = pd.DatetimeIndex(np.floor(seconds[local]).astype(np.int64).astype("datetime64[s]"))
    first = "NaT" if reading.clock_change is None else np.full(len(wall), reading.clock_change == "earlier")
    skipped = {None: "NaT", "earlier": "shift_backward", "later": "shift_forward"}[reading.clock_change]
    moments = wall.tz_localize(reading.time_zone, ambiguous=first, nonexistent=skipped)
    if moments.hasnans:
        raise column.error(
            f"the clocks of {reading.time_zone} skip or repeat {wall[moments.isna()][0]}; "
            "choose with clock_change='earlier' or 'later'"
        )
    seconds = seconds.copy()
    seconds[local] += (moments.tz_convert(None) - wall).total_seconds()
    return Instants(seconds, True, bare)
