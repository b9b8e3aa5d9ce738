"""Covariates that are known at time 0."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.datasets.tables.dates import holds_dates
from pyro_ehr.datasets.tables.leaks import Screen
from pyro_ehr.datasets.tables.numbers import check_values, read_values, with_words
from pyro_ehr.datasets.tables.rows import Rows
from pyro_ehr.datasets.tables.series import Cells
from pyro_ehr.datasets.tables.table import Column
from pyro_ehr.datasets.tables.text import YES_NO, key

_CODE = re.compile(r"0\d+")
_MAX_LEVELS = 20


def covariate(rows: Rows, cells: Cells, early: NDArray[np.bool_] | None = None) -> NDArray:
    """One value by stay: floats, or text for categories. Only the `early` rows count, if given."""
    column = cells.column
    if holds_dates(column):
        raise column.error("it holds dates, which cannot be a static covariate")
    values, levels = _coded(column)
    rows = replace(rows, stay=rows.stay[cells.rows])
    known = values if early is None else np.where(early[cells.rows], values, np.nan)
    chosen = rows.per_stay(column, known, "a static covariate has one value at the start of a stay")
    later = ~np.isnan(values) & (values != chosen[rows.stay])
    column.reading.note(f"values of the static {column.name!r} that were not known at the start", later.sum())
    return chosen if levels is None else np.array([*levels, np.nan], object)[np.nan_to_num(chosen, nan=-1).astype(int)]


def screened_covariates(rows: Rows, columns: Sequence[Column], screen: Screen) -> dict[str, NDArray]:
    """Those of a static table's columns that are safe to use."""
    covariates = {}
    for column in columns:
        if screen.refuses_column(column):
            continue
        values = covariate(rows, Cells.whole(column))
        # A model saves its categories, which must not be patients' names.
        personal = values.dtype == object and pd.Series(values).nunique() > max(_MAX_LEVELS, pd.notna(values).sum() / 2)
        if personal and screen.refuses(column, "its text differs for most stays"):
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
    # 'Male' and 'male' are one level, under the commoner spelling.
    counts = np.bincount(column.codes, minlength=len(column.texts))
    spellings: dict[str, str] = {}
    for _, _, text in sorted(
        (-count, text != key(text), text) for count, text in zip(counts, column.texts, strict=True)
    ):
        spellings.setdefault(key(text), text)
    positions = pd.Index(list(spellings), dtype=object).get_indexer(list(map(key, column.texts)))
    return np.where(present | numbers.text, positions[column.codes], np.nan), list(spellings.values())
