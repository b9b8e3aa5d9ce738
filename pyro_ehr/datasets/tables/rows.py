"""Which stay each row belongs to."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from pyro_ehr.datasets.tables.table import Column, Table
from pyro_ehr.datasets.tables.text import MISSING, key
from pyro_ehr.errors import DataError

_TOTALS = re.compile(r"((grand|sub) ?)?totals?:?|sum:?")
_ROUNDED = re.compile(r"\d[.,]\d+[eE]\+\d\d")


@dataclass(frozen=True)
class Rows:
    """The rows of a table that belong to a stay.

    Attributes:
        stay: for each row, a position in `stays`.
        opening: the rows that hold a merged cell's value, in a table that has lost its merges.
    """

    table: Table
    ids: Column
    stays: pd.Index
    stay: NDArray[np.int32]
    opening: NDArray[np.bool_] | None = None

    def per_stay(self, column: Column, values: NDArray[np.float64], advice: str) -> NDArray[np.float64]:
        """The one value, given by row, that each stay has; NaN if it has none."""
        low, high = self.extremes(values)
        if (differ := low < high).any():
            own = np.where(self.stay == differ.argmax(), values, np.nan)
            first, second = column.text_at(np.nanargmin(own)), column.text_at(np.nanargmax(own))
            raise column.error(f"stay {self.stays[differ.argmax()]} has both {first!r} and {second!r}; {advice}")
        return low

    def extremes(self, values: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        low, high = np.full((2, len(self.stays)), np.nan)
        np.fmin.at(low, self.stay, values)
        np.fmax.at(high, self.stay, values)
        return low, high

    def earliest(self, times: NDArray[np.float64], rows: NDArray[np.intp]) -> NDArray[np.float64]:
        """By stay, the first time on these rows."""
        first = np.full(len(self.stays), np.nan)
        np.fmin.at(first, self.stay[rows], times[rows])
        return first


def identify(table: Table, stay: str, role: str, known: pd.Index | None = None) -> Rows:
    """Number the rows by stay. Without `known` stays they are the table's own, sorted, so row order does not matter."""
    column, note = table.require(stay, "stay"), table.reading.note
    texts = id_texts(column)
    summary = np.array([key(text) == key(column.name) or bool(_TOTALS.fullmatch(text.lower())) for text in texts], bool)
    ids = np.where(summary, "", np.array(texts, object))
    if known is None:
        stays = pd.Index(sorted(set(ids) - {""}, key=_natural_order), dtype=object)
        if stays.empty:
            raise DataError(f"{table.source} has no rows with a stay id")
    else:
        stays = known
    positions = pd.Index(list(map(str, stays)), dtype=object).get_indexer(ids).astype(np.int32)[column.codes]
    if known is None:
        whole = not column.is_text and all(re.fullmatch(r"-?\d+", text) for text in stays)
        stays = pd.Index([int(text) if whole else text for text in stays], name="stay")
    if (positions >= 0).all():
        return Rows(table, column, stays, positions)

    named, blank = (ids != "")[column.codes], np.array([not text for text in texts])[column.codes]
    if named.any() and (positions < 0).all():
        raise column.error(f"none of its ids, such as {ids[ids != ''][0]!r}, is a measured stay, such as {stays[0]!r}")
    note(f"rows of totals or repeated headers in {role}", summary[column.codes].sum())
    orphans = _filled(table, blank)
    opening = None
    if known is None and _was_merged(positions[named], orphans, named):
        above = np.maximum.accumulate(np.where(named, np.arange(len(named)), 0))
        merged = orphans & named[above]
        note("rows with no stay id, given the one above as merged cells", merged.sum())
        positions, orphans, opening = np.where(merged, positions[above], positions), orphans & ~merged, named
    note(f"rows with no stay id in {role}", orphans.sum())
    note(f"rows for unknown stays in {role}", (named & (positions < 0)).sum())
    kept = np.flatnonzero(positions >= 0)
    table = table.take(kept)
    return Rows(table, table.require(stay, "stay"), stays, positions[kept], None if opening is None else opening[kept])


def id_texts(column: Column) -> list[str]:
    """The distinct ids as text, with '' for a missing one."""
    if pa.types.is_floating(column.array.type) or column.is_text:
        for text in filter(_ROUNDED.fullmatch, column.texts):
            raise column.error(f"the id {text!r} has been rounded, which can join two stays; export ids as text")
    return ["" if text.casefold() in MISSING else text for text in column.texts]


def _natural_order(text: str) -> tuple[bool, int, str]:
    return not text.isdigit(), len(text.lstrip("0")) if text.isdigit() else 0, text.lstrip("0") + "\0" + text


def _filled(table: Table, rows: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Those of `rows` that are not blank."""
    filled = np.zeros(len(rows), bool)
    for column in table.take(np.flatnonzero(rows)).columns:
        filled[rows] |= np.array(list(map(bool, column.texts)), bool)[column.codes]
    return filled


def _was_merged(named_stays: NDArray, orphans: NDArray[np.bool_], named: NDArray[np.bool_]) -> bool:
    """Merged cells, once exported, leave each id on one row, with most rows bare. A few lost ids do not look so."""
    return len(np.unique(named_stays)) == len(named_stays) and 2 * orphans.sum() >= named.sum()
