"""The measurements of a long or a wide table."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.outcome_names import words
from pyro_ehr.datasets.tables.dates import holds_dates
from pyro_ehr.datasets.tables.leaks import Screen
from pyro_ehr.datasets.tables.numbers import Numbers, check_values, read_values, with_words
from pyro_ehr.datasets.tables.rows import Rows
from pyro_ehr.datasets.tables.series import Entries, Long
from pyro_ehr.datasets.tables.splitting import pairs_hint
from pyro_ehr.datasets.tables.table import Column
from pyro_ehr.datasets.tables.text import YES_NO
from pyro_ehr.datasets.tables.units import is_unit_of
from pyro_ehr.errors import DataError

_LONG_HEADERS = {"feature", "variable", "parameter", "itemid", "item id", "value", "valuenum", "numeric value"}


def long_measurements(long: Long, features: Sequence[str] | None, others: Sequence[str], screen: Screen) -> Entries:
    """`others` are the names that have another role."""
    note = long.column.reading.note
    if features is None:
        names = long.screened(screen, others)
    else:
        names = list(features)
        unlisted = [number for number, name in enumerate(long.names) if name not in {*names, *others}]
        note("rows of features that are not in features=", np.isin(long.series, unlisted).sum())
        for name in sorted(set(names) - set(long.names)):
            note(f"{name!r} is in features= but on no row")
    series = np.append(pd.Index(names, dtype=object).get_indexer(long.names), -1).astype(np.int32)[long.series]
    used = series >= 0
    # The cells of other features must not settle what a comma does.
    numbers = read_values(long.values if used.all() else long.values.only(used))
    value = numbers.value
    if (worded := np.unique(series[numbers.text & used])).size:
        value = value.copy()
        for name in (names[number] for number in worded):
            cells = long.cells(name)
            part = Numbers(numbers.value[cells.rows], numbers.text[cells.rows], numbers.bound[cells.rows])
            value[cells.rows] = _settle_text(cells.column, part)
    check_values(long.values, np.where(used, value, 0), numbers.bound & used)
    note("rows with no value", (used & np.isnan(value) & ~numbers.text).sum())
    row = np.flatnonzero(used & ~np.isnan(value))
    # A feature with no number would be imputed from nothing.
    kept = np.bincount(series[row], minlength=len(names)).astype(bool) | (features is not None)
    return Entries(list(compress(names, kept)), row, (np.cumsum(kept, dtype=np.int32) - 1)[series[row]], value[row])


def listed_measurements(columns: Mapping[str, Column]) -> Entries:
    """The columns of a wide table that the user named."""
    for column in filter(holds_dates, columns.values()):
        raise column.error("it holds dates, which cannot be a feature")
    return Entries.stacked({name: _present(_measured(column, read_values(column))) for name, column in columns.items()})


def screened_measurements(rows: Rows, columns: Sequence[Column], screen: Screen) -> Entries:
    """Those of a wide table's columns that are safe to take for measurements."""
    for column in columns:
        if words(column.name) in _LONG_HEADERS:
            raise _looks_long(column)
    parts, worded = {}, []
    for column in screen.admitted(columns):
        numbers = read_values(column)
        if numbers.text.any() and np.isnan(with_words(column, numbers, YES_NO).value).all():
            column.leave_out(f"text{pairs_hint(column)}")
            worded.append(column)
            continue
        values = _measured(column, numbers)
        if _describes_stay(rows, values) and screen.refuses(column, "one value a stay, as for static="):
            continue
        row, value = _present(values)
        if not screen.refuses_values(column, rows.stay[row], value):
            parts[column.name] = row, value
    if len(parts) == 1 and (worded := [other for other in worded if not is_unit_of(other.name, *parts)]):
        raise _looks_long(worded[0])
    return Entries.stacked(parts)


def _looks_long(column: Column) -> DataError:
    return column.error(
        "the table may be long or wide; name a long table's columns with feature= and value=, "
        "or list a wide table's with features="
    )


def _present(values: NDArray[np.float64]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    rows = np.flatnonzero(~np.isnan(values))
    return rows, values[rows]


def _measured(column: Column, numbers: Numbers) -> NDArray[np.float64]:
    check_values(column, numbers.value, numbers.bound)
    return _settle_text(column, numbers) if numbers.text.any() else numbers.value


def _settle_text(column: Column, numbers: Numbers) -> NDArray[np.float64]:
    """Read yes and no in a 0/1 feature, and count other text. Among heart rates, 'no' is not 0."""
    if np.isin(numbers.value[~np.isnan(numbers.value)], (0, 1)).all():
        numbers = with_words(column, numbers, YES_NO)
    column.reading.note(f"text values of {column.name!r}{pairs_hint(column)}", numbers.text.sum())
    return numbers.value


def _describes_stay(rows: Rows, values: NDArray[np.float64]) -> bool:
    """Whether a column repeats one value down each stay. It may be an age, but it may as well be an outcome."""
    counts = np.bincount(rows.stay, minlength=len(rows.stays))
    present = ~np.isnan(values)
    filled = np.bincount(rows.stay[present], minlength=len(rows.stays))
    repeated = (filled == counts)[filled > 0].all() or (rows.opening is not None and (present == rows.opening).all())
    if not repeated or (counts[filled > 0] > 1).sum() < 2:
        return False
    low, high = rows.extremes(values)
    return not (low < high).any() and bool(np.nanmin(low) < np.nanmax(low))
