"""How the cells of one call's tables are spelled."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from zoneinfo import ZoneInfo

import numpy as np

from pyro_ehr.data.time import to_hours
from pyro_ehr.datasets.tables.names import time_unit_in
from pyro_ehr.datasets.tables.text import MISSING, clean, match
from pyro_ehr.errors import SettingError


@dataclass(frozen=True)
class Reading:
    """One call of `read_table`: the arguments that say how cells are spelled, and the counts of what was not used.

    Attributes:
        time_names: the columns of the events' times.
        keep: names that the user vouches for.
        in_use: by `key`, the columns that are read as numbers or times. Only they can settle how those are spelled.
    """

    encoding: str
    missing: Sequence[str]
    decimal: str | None
    day_first: bool | None
    date_format: str | None
    time_unit: str | None
    time_zone: str | None
    clock_change: str | None
    rename: Mapping[str, str]
    time_names: Sequence[str]
    keep: Sequence[str]
    in_use: set[str]
    notes: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        require_choice("decimal", self.decimal, (None, ".", ","))
        require_choice("day_first", self.day_first, (None, True, False))
        require_choice("clock_change", self.clock_change, (None, "earlier", "later"))
        to_hours(f"1{self.time_unit or 'h'}", "time_unit")
        try:
            ZoneInfo(self.time_zone or "UTC")
        except (KeyError, ValueError, OSError) as error:
            raise SettingError(f"time_zone={self.time_zone!r} is not a zone such as 'Europe/Paris'") from error

    @cached_property
    def _missing_words(self) -> frozenset[str]:
        return MISSING | {clean(word).casefold() for word in self.missing}

    def is_missing(self, text: str) -> bool:
        return text.casefold() in self._missing_words

    def unit_of(self, name: str) -> str | None:
        """Of a column of plain numbers. One such as 'LOS days' may have another unit than the events' times."""
        own = None if match(name, self.time_names) else time_unit_in(name)
        return own or self.time_unit or time_unit_in(self.time_names[-1])

    def renamed(self, name: str) -> str:
        return clean(name) if (old := match(name, self.rename)) is None else self.rename[old]

    def note(self, reason: str, count: int | np.integer = 1) -> None:
        self.notes[reason] += int(count)


def require_choice(argument: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise SettingError(f"{argument}={value!r} must be one of {', '.join(map(repr, choices))}")
