"""Covariates that are known at time 0."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.datasets.tables.dates import holds_dates
from pyro_ehr.datasets.tables.leaks import Screen
from pyro_ehr.datasets.tables.names import is_death
from pyro_ehr.datasets.tables.numbers import check_values, read_values, with_words
from pyro_ehr.datasets.tables.rows import Rows
from pyro_ehr.datasets.tables.series import Cells
from pyro_ehr.datasets.tables.table import Column
from pyro_ehr.datasets.tables.text import YES_NO, commonest_spellings

_CODE = re.compile(r"0\d+")
_MAX_LEVELS = 20
# A value that changes during stays passes for the one at the start only this long.
FIRST_HOURS = 1.0
# A column changes if it does so in more than this share of the stays that repeat it.
_CHANGING = 0.1
# This many stays that each repeat their value show that a column describes the stay, as an age does.
_MIN_STEADY = 20


class Timing(NamedTuple):
    """By row of the events: its hour, whether it opens its stay, and whether it is observed."""

    hours: NDArray[np.float64]
    first: NDArray[np.bool_]
    observed: NDArray[np.bool_]


def covariate(rows: Rows, cells: Cells, timing: Timing | None = None) -> NDArray:
    """One value by stay: floats, or text for categories. With a `timing`, only the early rows count."""
    column = cells.column
    if holds_dates(column):
        raise column.error("it holds dates, which cannot be a static covariate")
    values, levels = _coded(column)
    rows = replace(rows, stay=rows.stay[cells.rows])
    known = values if timing is None else np.where(_early(rows, cells, values, timing), values, np.nan)
    chosen = rows.per_stay(column, known, "a static covariate has one value at the start of a stay")
    later = ~np.isnan(values) & (values != chosen[rows.stay])
    column.reading.note(f"values of the static {column.name!r} that were not known at the start", later.sum())
    return chosen if levels is None else np.array([*levels, np.nan], object)[np.nan_to_num(chosen, nan=-1).astype(int)]


def _early(rows: Rows, cells: Cells, values: NDArray[np.float64], timing: Timing) -> NDArray[np.bool_]:
    """The cells that were known at the start. How late a stay's first row may be depends on what the column does."""
    hours, first, observed = timing.hours[cells.rows], timing.first[cells.rows], timing.observed[cells.rows]
    repeats = np.less(*rows.extremes(np.where(np.isnan(values), np.nan, hours))).sum()
    changes = np.less(*rows.extremes(values)).sum()
    if changes > _CHANGING * repeats:
        first = first & observed & (hours <= FIRST_HOURS)
    elif repeats < _MIN_STEADY:
        first = first & observed
    merged = False if rows.opening is None else rows.opening[cells.rows] & (observed | (repeats == 0))
    return first | merged | ~(hours > 0)


def screened_covariates(rows: Rows, columns: Sequence[Column], screen: Screen) -> dict[str, NDArray]:
    """Those of a static table's columns that are safe to use."""
    covariates = {}
    for column in screen.admitted(columns):
        values = covariate(rows, Cells.whole(column))
        # A model saves its categories, which must not be patients' names.
        personal = values.dtype == object and pd.Series(values).nunique() > max(_MAX_LEVELS, pd.notna(values).sum() / 2)
        if personal and screen.refuses(column, "its text differs for most stays"):
            continue
        fatal = values.dtype == object and any(map(is_death, pd.Series(values).dropna().unique()))
        if fatal and screen.refuses(column, "it tells who died"):
            continue
        if not screen.refuses_values(column, np.arange(len(values)), values):
            covariates[column.name] = values
    return covariates


def _coded(column: Column) -> tuple[NDArray[np.float64], list[str] | None]:
    """Each row's number; or, for categories, its position in a list of levels."""
    numbers = read_values(column)
    if np.isin(numbers.value[~np.isnan(numbers.value)], (0, 1)).all() and numbers.text.any():
        numbers = with_words(column, numbers, YES_NO)
    check_values(column, numbers.value, numbers.bound)
    present = ~np.isnan(numbers.value)
    if present.sum() >= numbers.text.sum() and not (column.is_text and any(map(_CODE.fullmatch, column.texts))):
        column.reading.note(f"text values of {column.name!r}", numbers.text.sum())
        return numbers.value, None
    spelled = commonest_spellings(column.texts, np.bincount(column.codes, minlength=len(column.texts)))
    positions, levels = pd.factorize(np.array(spelled, object))
    return np.where(present | numbers.text, positions[column.codes], np.nan), levels.tolist()
