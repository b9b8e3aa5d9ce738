"""Named series, whether they are the columns of a wide table or the rows of a long one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.datasets.tables.leaks import Screen
from pyro_ehr.datasets.tables.table import Column
from pyro_ehr.datasets.tables.text import commonest_spellings, key, match


@dataclass(frozen=True)
class Cells:
    """The cells of one series, and the rows of the table that they are on."""

    column: Column
    rows: NDArray[np.intp]

    @classmethod
    def whole(cls, column: Column) -> Cells:
        return cls(column, np.arange(len(column.array)))


@dataclass(frozen=True)
class Entries:
    """Values, each with its row of the table and its position in `names`."""

    names: list[str]
    row: NDArray[np.intp]
    series: NDArray[np.int32]
    value: NDArray[np.float64]

    @classmethod
    def stacked(cls, parts: Mapping[str, tuple[NDArray, NDArray]]) -> Entries:
        """Join each name's rows and values."""
        row = np.concatenate([np.zeros(0, np.intp), *(rows for rows, _ in parts.values())])
        value = np.concatenate([np.zeros(0), *(values for _, values in parts.values())])
        series = np.repeat(np.arange(len(parts), dtype=np.int32), [len(rows) for rows, _ in parts.values()])
        return cls(list(parts), row, series, value)


class Long:
    """A column of names and a column of values."""

    def __init__(self, names: Column, values: Column, listed: Sequence[str], *, any_case: bool = False) -> None:
        """Names take the spelling that the user `listed`, if any. With `any_case`, the others take their commonest."""
        self.column, self.values = names, values
        spelled = [match(name, listed) or name for name in map(names.reading.renamed, names.texts)]
        if any_case:
            spelled = commonest_spellings(spelled, np.bincount(names.codes, minlength=len(spelled)))
        self.names = sorted(set(spelled) - {""})
        self.series = pd.Index(self.names, dtype=object).get_indexer(spelled).astype(np.int32)[names.codes]
        names.reading.note(f"rows with no {names.name!r}", (self.series < 0).sum())

    def cells(self, name: str) -> Cells:
        rows = np.flatnonzero(self.series == self.names.index(name))
        return Cells(self.values.take(rows, name), rows)

    def screened(self, screen: Screen, others: Sequence[str] = ()) -> list[str]:
        """The names that are safe to use, apart from `others`."""
        names = [name for name in self.names if name not in others]
        names = [
            name for name in names if not (screen.objection(name) and screen.refuses_name(self.cells(name).column))
        ]
        seen: dict[str, str] = {}
        clashes = {name: first for name in names if (first := seen.setdefault(key(name), name)) != name}
        if clashes:
            pairs = ", ".join(f"{first!r} and {name!r}" for name, first in clashes.items())
            raise self.column.error(
                f"{pairs} may be one thing or two; join them with rename={clashes}, or list both in features="
            )
        return names
