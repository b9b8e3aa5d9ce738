"""The tables of one call, and which of their columns have been given a role."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyro_ehr.datasets.tables.plausibility import refuse_times_of_day
from pyro_ehr.datasets.tables.reading import Reading, require_choice
from pyro_ehr.datasets.tables.rows import Rows, identify
from pyro_ehr.datasets.tables.sources import load
from pyro_ehr.datasets.tables.table import Column, no_such_column
from pyro_ehr.datasets.tables.text import quoted
from pyro_ehr.datasets.tables.timeline import Times, joined, read_times
from pyro_ehr.errors import DataError, SettingError

ROLES = ("events", "labels", "static", "treatments")


class Extract:
    """The table of events and those beside it. A column can take one role, so a label is never also an input."""

    def __init__(
        self,
        events: Any,
        stay: str,
        time: str | Sequence[str],
        treatment_start: str | None,
        patient: str | None,
        sheet: str | Mapping[str, str] | None,
        reading: Reading,
    ) -> None:
        self.reading, self._stay, self._patient = reading, stay, patient
        if len(as_names(time)) not in (1, 2):
            raise SettingError(f"time={time!r} must name one column, or a column of dates and one of times of day")
        # For each timed table, the argument that names its times, and their columns.
        self._times = {
            "events": ("time", as_names(time)),
            "treatments": ("treatment_start", as_names(treatment_start or time)),
        }
        self._read_times: dict[str, Times] = {}
        self._sheets = dict(sheet) if isinstance(sheet, Mapping) else {"events": sheet}
        for role in self._sheets:
            require_choice("a key of sheet", role, ROLES)
        self._claimed: dict[Column, str] = {}
        self.tables: dict[str, Rows] = {}
        self._load("events", events)

    @property
    def events(self) -> Rows:
        return self.tables["events"]

    def put(self, role: str, rows: Rows) -> None:
        self.tables[role] = rows
        self._claimed[rows.ids] = "stay"

    def keep_rows(self, role: str, kept: NDArray[np.intp]) -> None:
        """Go on with these rows of a timed table. Its columns keep their roles."""
        whole, self._read_times[role] = self.tables[role], self.times(role).take(kept)
        self.tables[role] = part = whole.take(kept)
        for old, new in zip(whole.table.columns, part.table.columns, strict=True):
            if old in self._claimed:
                self._claimed[new] = self._claimed.pop(old)

    def _load(self, role: str, source: Any) -> None:
        needed = {"stay": self._stay}
        if role in self._times:
            argument, names = self._times[role]
            needed[argument] = names[0]
        table = load(source, role, needed, self.reading, self._sheets.get(role))
        rows = identify(table, self._stay, role, self._patient, self.events.stays if self.tables else None)
        if role != "treatments" and not len(rows.stay):
            raise DataError(f"{table.source} has no rows with a stay id")
        self.put(role, rows)

    def names_or_table(self, role: str, argument: Any) -> list[str]:
        """The names that `labels=`, `static=` or `treatments=` lists; none if it is a table, which is then added."""
        if argument is None:
            return []
        if isinstance(argument, str) and (self.events.table.find(argument) or not _is_path(argument)):
            return [argument]
        if isinstance(argument, list | tuple) or (getattr(argument, "ndim", 0) == 1 and not hasattr(argument, "index")):
            names = as_names(argument)
            if any(os.path.isfile(name) and os.path.splitext(name)[1] for name in names):
                raise SettingError(f"{role}= takes names, or one table on its own, not the list {quoted(names)}")
            return names
        self._load(role, argument)
        return []

    def is_long(self, feature: str, value: str) -> bool:
        """A user who names either column has a long table."""
        table = self.events.table
        return (feature, value) != ("feature", "value") or bool(table.find(feature) and table.find(value))

    def times(self, role: str) -> Times:
        """A table of hourly labels has the events' columns of times."""
        if role not in self._read_times:
            rows, (argument, names) = self.tables[role], self._times.get(role, self._times["events"])
            columns = [self.claim(rows, name, argument) for name in names]
            self._read_times[role] = self.read_times(rows, columns[0] if len(columns) == 1 else joined(*columns))
        return self._read_times[role]

    def read_times(self, rows: Rows, column: Column) -> Times:
        times = read_times(column)
        refuse_times_of_day(times, rows, self.unclaimed(rows))
        return times

    def claim(self, rows: Rows, name: str, argument: str) -> Column:
        column = rows.table.require(name, argument)
        if self._claimed.setdefault(column, argument) != argument:
            raise SettingError(f"{column.name!r} is named by both {self._claimed[column]}= and {argument}=")
        return column

    def role_of(self, column: Column) -> str | None:
        """The argument that has claimed it."""
        return self._claimed.get(column)

    def locate(self, name: str, argument: str, *, required: bool = True) -> tuple[Rows, Column] | None:
        """A column that describes stays, from the first table that has it. Its copies in the others are claimed too."""
        tables = [self.tables[role] for role in ("labels", "static", "events") if role in self.tables]
        found = [(rows, self.claim(rows, name, argument)) for rows in tables if rows.table.find(name)]
        if required and not found:
            raise no_such_column(tables[0].table.source, name, argument, tables[0].table.names)
        return found[0] if found else None

    def unclaimed(self, rows: Rows) -> list[Column]:
        return rows.table.others(self._claimed)

    def claim_rest(self, rows: Rows, argument: str) -> list[Column]:
        """The columns that have no role yet, sorted, so that their order in the file does not matter."""
        return [self.claim(rows, name, argument) for name in sorted(column.name for column in self.unclaimed(rows))]

    def note_unused(self) -> None:
        # One file may be passed for two roles, and then each uses columns that the other does not.
        used = {(column.table.source, column.name) for column in self._claimed}
        for role, rows in self.tables.items():
            unused = sorted(c.name for c in self.unclaimed(rows) if (rows.table.source, c.name) not in used)
            self.reading.note(f"unused columns in {role} ({quoted(unused, 5)})", len(unused))
            nameless = [column for column in rows.table.columns if not column.name and column.first_cells()]
            self.reading.note(f"columns with no name in {role}", len(nameless))


def as_names(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, names))


def _is_path(text: str) -> bool:
    return os.path.isfile(text) or bool(os.path.splitext(text)[1])
