"""A table whose cells have not been interpreted yet, whatever file it came from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pyro_ehr.datasets.tables.reading import Reading
from pyro_ehr.datasets.tables.text import cell_text, clean, key, match, quoted
from pyro_ehr.errors import DataError


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns, of text unless the source had types of its own. `source` names it in errors."""

    source: str
    names: Sequence[str]
    arrays: Sequence[pa.ChunkedArray]
    reading: Reading
    separator: str = ""

    @cached_property
    def columns(self) -> list[Column]:
        return [Column(name, array, self) for name, array in zip(self.names, self.arrays, strict=True)]

    def find(self, name: str | None) -> Column | None:
        """The column of this name in any letter case, if there is one."""
        found = None if name is None else match(name, self.names)
        if found is not None and self.names.count(found) > 1:
            raise DataError(f"{self.source} has more than one column named {found!r}")
        return None if found is None else self.columns[self.names.index(found)]

    def require(self, name: str, argument: str) -> Column:
        if (column := self.find(name)) is None:
            raise no_such_column(self.source, name, argument, self.names)
        return column

    def others(self, used: Iterable[Column | None]) -> list[Column]:
        """The named columns that are not among `used`."""
        taken = set(used)
        return [column for column in self.columns if column not in taken and column.name]

    def take(self, rows: NDArray) -> Table:
        return replace(self, arrays=[array.take(rows) for array in self.arrays])


@dataclass(frozen=True, eq=False)
class Column:
    """One column. Converters work on its distinct cells, and index the result by `codes`."""

    name: str
    array: pa.ChunkedArray
    table: Table

    @property
    def reading(self) -> Reading:
        return self.table.reading

    @property
    def is_text(self) -> bool:
        return pa.types.is_string(self.array.type) or pa.types.is_large_string(self.array.type)

    @cached_property
    def _encoded(self) -> pa.DictionaryArray:
        # Arrow cannot combine the no chunks that encoding an empty column gives.
        cells = self.array if len(self.array) else pa.array([], self.array.type)
        encoded = pc.dictionary_encode(cells, null_encoding="encode")
        return encoded.combine_chunks() if len(cells) else encoded

    @property
    def codes(self) -> NDArray[np.int32]:
        return self._encoded.indices.to_numpy()

    @cached_property
    def distinct(self) -> pa.Array:
        """The distinct cells as text, with '' for an empty one."""
        cells = self._encoded.dictionary
        return cells.fill_null("") if self.is_text else pa.array(map(cell_text, cells.to_pylist()), pa.string())

    @cached_property
    def texts(self) -> list[str]:
        """`distinct`, cleaned; two of them may then be equal."""
        return [clean(text) for text in self.distinct.to_pylist()]

    def text_at(self, row: int | np.integer) -> str:
        return self.texts[self.codes[row]]

    def first_cells(self, count: int = 200) -> list[str]:
        """A cheap sample of the cells that are not missing."""
        cells = (clean(cell_text(cell)) for cell in self.array.drop_null()[:count].to_pylist())
        return [cell for cell in cells if not self.reading.is_missing(cell)]

    def witnesses(self) -> list[Column]:
        """The table's other columns of text that are in use."""
        others = [other for other in self.table.columns if other.is_text and other.name != self.name]
        return [other for other in others if key(other.name) in self.reading.in_use]

    def leave_out(self, reason: str) -> None:
        self.reading.note(f"cells of {self.name!r} not used ({reason})", len(self.array) - self.array.null_count)

    def take(self, rows: NDArray, name: str) -> Column:
        return Column(name, self.array.take(rows), self.table)

    def only(self, rows: NDArray[np.bool_]) -> Column:
        """The same column, with its other rows empty."""
        return replace(self, array=pc.if_else(rows, self.array, None))

    def error(self, problem: str) -> DataError:
        return DataError(f"{self.table.source}, column {self.name!r}: {problem}")


def no_such_column(source: str, name: str, argument: str, names: Sequence[str]) -> DataError:
    advice = f"name the right one with {argument}=" + ", or pass label=None if there is none" * (argument == "label")
    return DataError(f"{source} has no column {name!r}; {advice}. It has {quoted(names)}")


def text_array(distinct: Iterable[str], codes: NDArray) -> pa.ChunkedArray:
    """A column from its distinct cells and each row's position among them."""
    return pa.chunked_array([pa.array([text or None for text in distinct], pa.large_string()).take(codes)])


def mask(values: pa.Array | pa.ChunkedArray, pattern: str) -> NDArray[np.bool_]:
    """Which texts match the whole of `pattern`."""
    return pc.match_substring_regex(values, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)
