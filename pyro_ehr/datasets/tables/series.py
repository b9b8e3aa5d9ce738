"""Named series, whether they are the columns of a wide table or the rows of a long one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.datasets.tables.leaks import Screen
from pyro_ehr.datasets.tables.table import Column
from pyro_ehr.datasets.tables.text import key, match


@dataclass(frozen=True)
class Cells:
    """The cells of one series, and the rows of the table that they are on."""

    column: Column
    rows: NDArray[np.intp]

    @classmethod
    def whole(cls, column: Column) -> "Cells":
        return cls(column, np.arange(len(column.array)))


@dataclass(frozen=True)
class Entries:
    """Values, each with its row of the table and its position in `names`."""

    names: list[str]
    row: NDArray[np.intp]
    series: NDArray[np.int32]
    value: NDArray[np.float64]

    @classmethod
    def stacked(cls, parts: Mapping[str, tuple[NDArray, NDArray]]) -> "Entries":
        """Join each name's rows and values."""
        row = np.concatenate([np.zeros(0, np.intp), *(rows for rows, _ in parts.values())])
        value = np.concatenate([np.zeros(0), *(values for _, values in parts.values())])
        series = np.repeat(np.arange(len(parts), dtype=np.int32), [len(rows) for rows, _ in parts.values()])
        return cls(list(parts), row, series, value)


class Long:
    """A column of names and a column of values."""

    def __init__(self, names: Column, values: Column, listed: Sequence[str]) -> None:
        """Names take the spelling that the user `listed`, if any."""
        self.column, self.values = names, values
        spelled = [match(name, listed) or name for name in map(names.reading.renamed, names.texts)]
        self.names = sorted(set(spelled) - {""})
        self.series = pd.Index(self.names, dtype=object).get_indexer(spelled).astype(np.int32)[names.codes]
        names.reading.note(f"rows with no {names.name!r}", (self.series < 0).sum())

    def cells(self, name: str) -> Cells:
        rows = np.flatnonzero(self.series == self.names.index(name))
        return Cells(self.values.take(rows, name), rows)

    def note_mixed_units(self, units: Column) -> None:
        """Count the rows that are not in their feature's commonest unit. Nothing is converted."""
        spellings = pd.factorize(np.array([key(text) or None for text in units.texts], object))[0][units.codes]
        stated = (spellings >= 0) & (self.series >= 0)
        counts = pd.DataFrame({"series": self.series[stated], "unit": spellings[stated]}).value_counts()
        for number, rows in counts.groupby("series"):
            reason = f"values of {self.names[number]!r} with another {units.name!r} than most"
            units.reading.note(f"{reason} (used unconverted; see by_unit=)", rows.sum() - rows.max())

    def screened(self, screen: Screen, others: Sequence[str] = ()) -> list[str]:
        """The names that are safe to use, apart from `others`."""
        names = [name for name in self.names if name not in others]
        names = [
            name for name in names if not (screen.objection(name) and screen.refuses_name(self.cells(name).column))
        ]
        seen: dict[str, str] = {}
        for name in names:
            if (other := seen.setdefault(key(name), name)) != name:
                raise self.column.error(
                    f"{other!r} and {name!r} may be one thing or two; join them with rename={{{name!r}: {other!r}}}, "
                    "or list both in features="
                )
        return names
