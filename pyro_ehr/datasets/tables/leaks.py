"""Keeping what is only known afterwards out of the inputs, when the user has not listed them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.outcome_names import is_outcome
from pyro_ehr.datasets.tables.dates import holds_dates
from pyro_ehr.datasets.tables.names import is_identifier
from pyro_ehr.datasets.tables.table import Column
from pyro_ehr.datasets.tables.text import key, match

_DROPPED = "left out as asked"
# Fewer stays than these can agree with their labels by chance.
_MIN_STAYS, _MIN_EVENTS, _MAX_LEVELS = 20, 5, 6


@dataclass(frozen=True)
class Screen:
    """Decides on the columns and features that nobody named, and counts those that it turns away.

    Attributes:
        outcomes: the label by stay, or one for each kind of event.
    """

    outcomes: Sequence[NDArray[np.float64]]
    keep: Sequence[str]
    drop: Sequence[str]
    label_name: str | None

    def refuses(self, column: Column, reason: str) -> bool:
        """Turn `column` away, unless the user listed it in `keep=`."""
        if match(column.name, self.keep) is not None:
            return False
        column.leave_out(f"{reason}; see keep=")
        return True

    def objection(self, name: str) -> str | None:
        if match(name, self.drop):
            return _DROPPED
        if is_outcome(name) or match(name, [self.label_name or ""]):
            return "named like an outcome"
        return "named like an id" if is_identifier(name) else None

    def refuses_name(self, column: Column) -> bool:
        if (reason := self.objection(column.name)) == _DROPPED:
            column.leave_out(_DROPPED)
            return True
        return reason is not None and self.refuses(column, reason)

    def refuses_column(self, column: Column) -> bool:
        """Refuse it for its name, or for holding dates, which are never inputs."""
        if holds_dates(column):
            column.leave_out("dates")
            return True
        return self.refuses_name(column)

    def admitted(self, columns: Sequence[Column]) -> list[Column]:
        """The columns that are not refused, which from now on are in use."""
        columns = [column for column in columns if not self.refuses_column(column)]
        for column in columns:
            column.reading.in_use.add(key(column.name))
        return columns

    def refuses_values(self, column: Column, stay: NDArray, values: NDArray) -> bool:
        """Turn away a copy or a recoding of the label: a few levels, each of which occurs with one label only."""
        if len(pd.unique(values[:1000])) > _MAX_LEVELS:
            return False
        restates = any(_restates(stay, values, labels) for labels in self.outcomes)
        return restates and self.refuses(column, "it restates the label")


def _restates(stay: NDArray, values: NDArray, labels: NDArray[np.float64]) -> bool:
    seen = pd.DataFrame({"stay": stay, "level": values, "label": labels[stay]}).dropna().drop_duplicates()
    known = seen.drop_duplicates("stay")["label"]
    if len(known) < _MIN_STAYS or min(known.sum(), (1 - known).sum()) < _MIN_EVENTS:
        return False
    by_level = seen.groupby("level")["label"].nunique()
    return len(by_level) <= _MAX_LEVELS and by_level.max() == 1
