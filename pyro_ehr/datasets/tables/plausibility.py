"""Times that can be read, but are surely not what was meant."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.outcome_names import words
from pyro_ehr.data.time import MAX_HOURS, YEAR_HOURS
from pyro_ehr.datasets.tables.dates import holds_dates
from pyro_ehr.datasets.tables.rows import Rows
from pyro_ehr.datasets.tables.table import Column
from pyro_ehr.datasets.tables.text import match
from pyro_ehr.datasets.tables.timeline import Times
from pyro_ehr.errors import LimitError

_LIFETIME = 90 * YEAR_HOURS
# Few cohorts' typical stay is longer than 25 days, while ten hours in minutes are.
_LONG_STAY = 600
# Fewer distinct times than these say little about their unit.
_MIN_TIMES = 20


def refuse_times_of_day(times: Times, rows: Rows, others: Iterable[Column]) -> None:
    """22:00, 22 and 2200 are hours since the start only if none of the `others` columns holds their day."""
    column = times.column
    if times.dated or column.reading.time_unit is not None or np.isnan(times.values).all():
        return
    spelled, latest = ":" in "".join(column.first_cells()), np.nanmax(times.values)
    run_together = not spelled and 100 <= latest <= 2400 and not (times.values % 100 >= 60).any()
    if column.reading.unit_of(column.name) not in (None, "h") or not (latest <= 24 or run_together):
        return
    if spelled:
        days = [other for other in others if holds_dates(other) or {"date", "day"} & set(words(other.name).split())]
    else:
        days = [other for other in others if _holds_days(other) and _changes_within_a_stay(other, rows)]
    if days:
        day = max(days, key=lambda other: _changes_within_a_stay(other, rows))
        advice = f"pass time={[day.name, column.name]}"
        if not match(column.name, column.reading.time_names):
            advice = f"join it to {day.name!r} in one column"
        raise column.error(
            f"{column.first_cells()[0]!r} looks like a time of day; {advice}, "
            "or pass time_unit='h' if it is the time since the start"
        )


def _changes_within_a_stay(column: Column, rows: Rows) -> bool:
    filled = np.array(list(map(bool, column.texts)), bool)[column.codes]
    low, high = rows.extremes(np.where(filled, column.codes, np.nan))
    return bool((low < high).any())


def _holds_days(column: Column) -> bool:
    return holds_dates(column) and not any(":" in cell.removesuffix("00:00:00") for cell in column.first_cells())


def require_plausible_ends(end: Times, lengths: NDArray[np.float64], stays: pd.Index) -> None:
    if (lengths > _LIFETIME).any():
        raise _too_long(end, stays[np.nanargmax(lengths)], np.nanmax(lengths))


def require_plausible_times(
    times: Times, hours: NDArray[np.float64], stay: NDArray, stays: pd.Index, window: float
) -> None:
    """Look at the measurements before the window cuts them: after a mistyped first date it would cut the true rows."""
    last = np.zeros(len(stays))
    np.fmax.at(last, stay, hours)
    if times.unit_assumed:
        _require_hours(times.column, hours, last, window)
    wrong = last > _LIFETIME
    if times.dated and (last > MAX_HOURS).any():
        # Follow-up thins out over the years. A wrong year instead puts most of a record after one long gap.
        early, between, late = (
            np.bincount(stay[rows], minlength=len(stays))
            for rows in (hours <= 24, (hours > 24) & (hours <= MAX_HOURS), hours > MAX_HOURS)
        )
        follow_up = np.count_nonzero(last > YEAR_HOURS) > max(1, len(stays) / 10)
        wrong |= (between == 0) & (late > early) & (not follow_up)
    if wrong.any():
        raise _too_long(times, stays[wrong.argmax()], last[wrong.argmax()])


def _require_hours(column: Column, hours: NDArray[np.float64], last: NDArray[np.float64], window: float) -> None:
    """Minutes read as hours make stays of months, and days make none reach the window's first twenty-fourth."""
    if (typical := np.median(last)) > _LONG_STAY:
        doubt, unit = f"a typical stay lasts {typical / 24:,.0f} days", "min"
    elif 24 * last.max() <= window < np.inf:
        doubt, unit = f"no stay passes hour {last.max():.2g}", "d"
    else:
        return
    if len(pd.unique(hours)) >= _MIN_TIMES:
        raise column.error(f"read as hours, {doubt}; give the unit, as in time_unit={unit!r} or time_unit='h'")


def _too_long(times: Times, stay: object, hours: float) -> LimitError:
    advice = "mend the mistyped date, or list it in missing=" if times.dated else "check the times and time_unit="
    return LimitError(str(times.column.error(f"stay {stay} is {hours / 24 / 365:,.1f} years long; {advice}")))
