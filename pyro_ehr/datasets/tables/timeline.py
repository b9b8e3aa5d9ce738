"""From a table's times, starts and ends to hours since each stay began."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pyro_ehr.data.time import parse_hours, to_hours
from pyro_ehr.datasets.tables.dates import DAY, holds_dates, read_dates
from pyro_ehr.datasets.tables.numbers import read_numbers
from pyro_ehr.datasets.tables.rows import Rows
from pyro_ehr.datasets.tables.table import Column

# Spreadsheets number the days of 1982 to 2064 so. As hours, they would be stays of three to seven years.
_SERIAL_DAYS = (30_000, 60_000)


@dataclass(frozen=True)
class Times:
    """Seconds since 1970 if `dated`, and else hours; NaN for missing.

    Attributes:
        bare: for dates, which have no time of day.
        unit_assumed: whether these are plain numbers that nothing says are hours.
    """

    column: Column
    values: NDArray[np.float64]
    bare: NDArray[np.bool_] | None = None
    zoned: bool = False
    unit_assumed: bool = False

    @property
    def dated(self) -> bool:
        return self.bare is not None

    @cached_property
    def has_clock(self) -> bool:
        return self.bare is not None and not (self.bare | np.isnan(self.values)).all()

    def take(self, rows: NDArray[np.intp]) -> Times:
        return replace(self, values=self.values[rows], bare=None if self.bare is None else self.bare[rows])

    def per_stay(self, rows: Rows, advice: str) -> Times:
        values = rows.per_stay(self.column, self.values, advice)
        bare = None if self.bare is None else np.bincount(rows.stay[self.bare], minlength=len(values)) > 0
        return replace(self, values=values, bare=bare)


def joined(day: Column, clock: Column) -> Column:
    """One column of timestamps from a column of dates and one of times of day."""
    days = pa.array([text.removesuffix(" 00:00:00") for text in day.texts], pa.string()).take(day.codes)
    clocks = pa.array(_clocks(clock.texts), pa.string()).take(clock.codes)
    stamps = pc.binary_join_element_wise(days, clocks, " ")
    absent = [np.array([c.reading.is_missing(text) for text in c.texts], bool)[c.codes] for c in (day, clock)]
    return Column(
        f"{day.name} + {clock.name}", pa.chunked_array([pc.if_else(np.any(absent, 0), None, stamps)]), day.table
    )


def _clocks(texts: list[str]) -> list[str]:
    """Whole numbers are the hours of the day, or else hours and minutes run together, as in 2230."""
    whole = {text: int(text) for text in texts if re.fullmatch("[0-9]{1,4}", text)}
    scale = 100 if all(len(text) <= 2 and number <= 24 for text, number in whole.items()) else 1
    return ["{}:{:02}".format(*divmod(whole[text] * scale, 100)) if text in whole else text for text in texts]


def read_times(column: Column) -> Times:
    reading = column.reading
    if pa.types.is_duration(column.array.type):
        return Times(column, column.array.to_numpy() / np.timedelta64(1, "h"))
    if reading.date_format is not None or holds_dates(column):
        instants = read_dates(column)
        return Times(column, instants.seconds, instants.bare, instants.zoned)
    numbers, unit = read_numbers(column), reading.unit_of(column.name)
    hours = numbers.value * to_hours(f"1{unit or 'h'}")
    if numbers.text.any():
        spelled = np.array([parse_hours(text) for text in column.texts])[column.codes]
        hours = np.where(numbers.text, spelled, hours)
    if (wrong := (numbers.text & np.isnan(hours)) | numbers.bound | np.isinf(hours)).any():
        raise column.error(
            f"{column.text_at(wrong.argmax())!r} is not a number, a duration or a date; "
            "give a date's layout with date_format=, or list it in missing="
        )
    if unit is None and len(hours) and _SERIAL_DAYS[0] < np.fmin.reduce(hours) < _SERIAL_DAYS[1]:
        raise column.error(f"{np.nanmin(hours):g} looks like a spreadsheet's day number; pass date_format='excel'")
    return Times(column, hours, unit_assumed=unit is None and not numbers.text.any())


class Timeline:
    """Each stay's start: its admission if given, else its first measurement if times are dates, else hour 0.

    Attributes:
        unstarted: the stays whose start is needed to time their rows, and is empty.
        origin: what hour 0 is, as a cohort names it.
    """

    def __init__(self, times: Times, rows: Rows, measured: NDArray, start: Times | None, end: Times | None) -> None:
        """`measured` are the rows of `times` that hold a measurement."""
        self.times, self.start, self.end = times, start, end
        first = rows.earliest(self._moments(times), measured)
        self.unstarted, self.origin = np.zeros(len(first), bool), "first record" if times.dated else ""
        self.hour_zero = np.zeros(len(first))
        self.date_zero = first if times.dated else np.full(len(first), np.nan)
        if start is None:
            if times.dated and end is not None and end.dated:
                self.date_zero = np.minimum(first, np.where(np.isnan(end.values), np.inf, self._moments(end)))
            return
        if times.dated and not start.dated and not np.isnan(start.values).all():
            raise start.column.error(f"it holds numbers, but {times.column.name!r} holds dates")
        if start.dated == times.dated or times.dated:
            self.unstarted, self.origin, zero = np.isnan(start.values), "start", start.values
            self.date_zero, self.hour_zero = (zero, self.hour_zero) if times.dated else (self.date_zero, zero)
        else:
            self.date_zero = start.values
        if start.dated and times.dated:
            _require_one_clock(times, start)

    def hours(self, times: Times, stay: NDArray, rows: NDArray | slice = slice(None)) -> NDArray[np.float64]:
        """Hours since the start of `stay` for these rows of `times`."""
        if not times.dated:
            return times.values[rows] - self.hour_zero[stay]
        anchor = self.start if self.start is not None and self.start.dated else self.times
        if not anchor.dated:
            raise times.column.error("it holds dates, but nothing dates hour 0; name the admission time with start=")
        _require_one_clock(times, anchor)
        return (self._moments(times)[rows] - self.date_zero[stay]) / 3600

    def earliest_hours(self, times: Times, stay: NDArray) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """The hours from which rows may come after these times, and whether each is the start of a bare date.

        If the rows have only dates, those of the same day may be later than any time of day.
        """
        if times.bare is None:
            return self.hours(times, stay), np.zeros(len(stay), bool)
        daily = self.times.dated and not (self.times.has_clock or (self.start is not None and self.start.has_clock))
        coarsened = daily and times.has_clock
        exact = replace(times, values=_day_starts(times) if coarsened else times.values, bare=np.zeros(len(stay), bool))
        return self.hours(exact, stay), (times.bare & (not daily)) | coarsened

    def lengths(self) -> NDArray[np.float64]:
        """Hours from start to end by stay; NaN where no end is known."""
        stays = np.arange(len(self.hour_zero))
        return np.full(len(stays), np.nan) if self.end is None else self.hours(self.end, stays)

    def _moments(self, times: Times) -> NDArray[np.float64]:
        """Among times of day, a bare date stands for the end of its day, the first moment when it is surely known."""
        if times.bare is None or not times.bare.any():
            return times.values
        timed = any(other is not None and other.has_clock for other in (times, self.start, self.times))
        return times.values + DAY * (times.bare & timed)


def _day_starts(times: Times) -> NDArray[np.float64]:
    zone, known = times.column.reading.time_zone or "UTC", ~np.isnan(times.values)
    moments = pd.DatetimeIndex(np.floor(times.values[known]).astype(np.int64).astype("datetime64[s]"), tz="UTC")
    days = moments.tz_convert(zone).tz_localize(None).normalize()
    starts = times.values.copy()
    starts[known] = days.tz_localize(zone, ambiguous=np.ones(len(days), bool), nonexistent="shift_forward").asi8
    return starts


def _require_one_clock(times: Times, other: Times) -> None:
    if times.zoned != other.zoned and not any(np.isnan(part.values).all() for part in (times, other)):
        bare, zoned = (other, times) if times.zoned else (times, other)
        raise bare.column.error(
            f"{bare.column.first_cells()[0]!r} has no offset, but {zoned.column.name!r} has; "
            "give its zone with time_zone="
        )
