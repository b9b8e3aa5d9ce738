"""The hour of one kind of event in each stay, from a column of times or from a label that turns on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.time import TOLERANCE
from pyro_ehr.datasets.tables.extract import Extract
from pyro_ehr.datasets.tables.labels import read_flags
from pyro_ehr.datasets.tables.numbers import read_numbers, read_values
from pyro_ehr.datasets.tables.rows import Rows
from pyro_ehr.datasets.tables.table import Column, no_such_column
from pyro_ehr.datasets.tables.text import match
from pyro_ehr.datasets.tables.timeline import Timeline, Times
from pyro_ehr.errors import DataError

# A label that turns on in fewer than this share of the stays that have it is the stay's own, give or take a slip.
_MIN_TURNING = 0.05
# This many stays that share this few single digits hold codes, such as 1 for death and 2 for discharge.
_MIN_CODED, _MAX_CODES = 10, 4
# Where no cell is empty, one time by hour 0 in this share of the stays stands for no event.
_PLACEHOLDER_SHARE = 0.25


class NoSuchOnsetsError(DataError):
    """No table has a column that `onsets=` names, as is usual in a file of new stays."""


@dataclass(frozen=True)
class Onsets:
    """By stay: the hour of the event, NaN for none, and whether only its day is known.

    Attributes:
        labelled_until: for a label that turns on, the hour of its last row.
    """

    hours: NDArray[np.float64]
    bare: NDArray[np.bool_]
    labelled_until: NDArray[np.float64] | float = np.nan


@dataclass(frozen=True)
class OnsetReader:
    """`long` are the columns of features and values, if the events are a long table."""

    extract: Extract
    timeline: Timeline
    long: tuple[Column, Column] | None
    label_values: Mapping[Any, int | None] | None

    def read(self, name: str) -> Onsets:
        """Every table that has the column is read, so that two versions cannot pass unseen."""
        found = [(self._onsets(role, column), column) for role, column in self._columns(name)]
        first = found[0][0]
        for other, column in found[1:]:
            if (differ := ~np.isclose(first.hours, other.hours, 0, TOLERANCE, equal_nan=True)).any():
                stay = self.extract.events.stays[differ.argmax()]
                raise column.error(f"stay {stay} has another onset in {found[0][1].table.source}; keep one of the two")
        return first

    def feature_rows(self, name: str) -> NDArray[np.bool_]:
        """The rows of a long table whose feature is `name`."""
        if self.long is None:
            return np.zeros(len(self.extract.events.stay), bool)
        names = self.long[0]
        return np.array([bool(match(names.reading.renamed(text), [name])) for text in names.texts], bool)[names.codes]

    def _columns(self, name: str) -> list[tuple[str, Column]]:
        extract, found = self.extract, []
        for role, rows in extract.tables.items():
            if role != "treatments" and (column := rows.table.find(name)):
                # Discharge ends follow-up, and may also be an event that rules the others out.
                if extract.role_of(column) != "end":
                    extract.claim(rows, name, "onsets")
                found.append((role, column))
        if not found and self.long is not None and (own := self.feature_rows(name)).any():
            found.append(("events", replace(self.long[1].only(own), name=name)))
        if not found:
            table = next(
                extract.tables[role].table for role in ("labels", "static", "events") if role in extract.tables
            )
            raise NoSuchOnsetsError(*no_such_column(table.source, name, "onsets", table.names).args)
        return found

    def _onsets(self, role: str, column: Column) -> Onsets:
        rows, reading = self.extract.tables[role], column.reading
        unlisted = np.bincount(rows.stay, minlength=len(rows.stays)) == 0
        reading.note(f"stays with no row in {role}, taken as having no {column.name!r}", unlisted.sum())
        # Most cells may say "NA", and the first few decide whether a column holds dates.
        filled = ~np.array(list(map(reading.is_missing, column.texts)), bool)[column.codes]
        filled &= np.isnan(read_values(column).value) == np.isnan(read_numbers(column).value)
        column = column.only(filled)
        flags, other = read_flags(column, self.label_values)
        if other.any():
            numbers = read_numbers(column)
            steady = not (numbers.text.any() or np.less(*rows.extremes(numbers.value)).any())
            if 2 * other.sum() < filled.sum() and not steady:
                raise column.error(
                    f"it has {column.text_at(other.argmax())!r} among 0 and 1, or yes and no. Onsets are times, with "
                    "empty cells for none, or a label that turns on; say what a label means with label_values="
                )
            return self._from_times(rows, column)
        if not (flags == 1).any() and role != "events":
            return Onsets(np.full(len(rows.stays), np.nan), np.zeros(len(rows.stays), bool))
        if _vouched(column) and not read_numbers(column).text.any() and not np.less(*rows.extremes(flags)).any():
            return self._from_times(rows, column)
        if role == "static" or not rows.table.find(reading.time_names[0]):
            raise _whether_not_when(column)
        return self._from_label(rows, column, flags, self.extract.times(role))

    def _from_times(self, rows: Rows, column: Column) -> Onsets:
        timeline, times = self.timeline, self.extract.read_times(rows, column)
        if timeline.times.dated and not times.dated and (times.unit_assumed or timeline.start is None):
            raise column.error(
                f"it holds numbers, but {timeline.times.column.name!r} holds dates; give dates, or say what the "
                "numbers count from with start= and what they count with time_unit="
            )
        times = times.per_stay(rows, "a stay has one onset of each kind, so keep its first")
        hours, bare = timeline.earliest_hours(times, np.arange(len(rows.stays)))
        if not _vouched(column):
            _refuse_codes(column, times, hours, rows)
        return Onsets(hours, bare)

    def _from_label(self, rows: Rows, column: Column, flags: NDArray[np.float64], times: Times) -> Onsets:
        hours, bare = self.timeline.earliest_hours(times, rows.stay)
        on, untimed = flags == 1, np.isnan(times.values)
        if (lost := (rows.extremes(flags)[1] == 1) & np.isnan(rows.earliest(times.values, np.flatnonzero(on)))).any():
            raise column.error(f"stay {rows.stays[lost.argmax()]} has it only on a row with no time; give its time")
        first = rows.earliest(hours, np.flatnonzero(on))
        # A label that is never written as 0 is off on every other row.
        off = flags == 0 if (flags == 0).any() else ~on
        happened, turned = ~np.isnan(first), rows.earliest(hours, np.flatnonzero(off)) < first
        if turned.sum() < _MIN_TURNING * happened.sum():
            raise _whether_not_when(column)
        note = column.reading.note
        note(
            f"stays whose {column.name!r} is on from its first row, and may have begun earlier",
            (happened & ~turned).sum(),
        )
        note(f"rows with no time on which {column.name!r} is on", (on & untimed).sum())
        day_only = np.bincount(rows.stay[on & bare & (hours == first[rows.stay])], minlength=len(first)) > 0
        return Onsets(first, day_only, rows.extremes(self.timeline.hours(times, rows.stay))[1])


def _vouched(column: Column) -> bool:
    return match(column.name, column.reading.keep) is not None


def _if_times(column: Column) -> str:
    return f"If its numbers are all times, pass keep={[column.name]}"


def _whether_not_when(column: Column) -> DataError:
    return column.error(
        "it says whether a stay had the event, but not when. Name a column with the event's time, empty for none, or "
        f"a label that turns on from one row to the next. {_if_times(column)}"
    )


def _refuse_codes(column: Column, times: Times, hours: NDArray[np.float64], rows: Rows) -> None:
    """Numbers that can be read as times, but more likely stand for kinds of event or for none."""
    numbers = pd.Series(rows.extremes(read_numbers(column).value)[0]).dropna()
    if len(numbers) >= _MIN_CODED and numbers.nunique() <= _MAX_CODES and numbers.isin(range(10)).all():
        codes = ", ".join(f"{code:g}" for code in sorted(numbers.unique()))
        raise column.error(
            f"it holds only {codes}, which look like codes; give each kind of event a column of its times. "
            + _if_times(column)
        )
    early = pd.Series(times.values[hours <= 0]).value_counts()
    if not np.isnan(times.values).any() and len(early) and early.iloc[0] > max(1, _PLACEHOLDER_SHARE * len(hours)):
        row = np.flatnonzero((times.values[rows.stay] == early.index[0]) & column.array.is_valid().to_numpy())[0]
        raise column.error(
            f"{early.iloc[0]:,} of {len(hours):,} stays have {column.text_at(row)!r}, which is not after their start; "
            f"if it means no event, leave such cells empty. {_if_times(column)}"
        )
