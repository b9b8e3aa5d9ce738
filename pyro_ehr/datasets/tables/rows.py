"""Which stay each row belongs to."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from pyro_ehr.datasets.tables.names import is_patient
from pyro_ehr.datasets.tables.table import Column, Table
from pyro_ehr.datasets.tables.text import MISSING, key, match
from pyro_ehr.errors import DataError

_TOTALS = re.compile(r"((grand|sub) ?)?totals?:?|sum:?")
_ROUNDED = re.compile(r"\d[.,]\d+[eE]\+\d\d")
_WHOLE = re.compile(r"^(-?\d+)[.,]00?$")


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

    def take(self, rows: NDArray[np.intp]) -> Rows:
        table = self.table.take(rows)
        opening = None if self.opening is None else self.opening[rows]
        return replace(
            self, table=table, ids=table.require(self.ids.name, "stay"), stay=self.stay[rows], opening=opening
        )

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


def identify(table: Table, stay: str, role: str, patient: str | None, known: pd.Index | None = None) -> Rows:
    """Number the rows by stay. Without `known` stays they are the table's own, sorted, so row order does not matter."""
    column, note = table.require(stay, "stay"), table.reading.note
    texts = id_texts(column)
    summary = np.array([key(text) == key(column.name) or bool(_TOTALS.fullmatch(text.lower())) for text in texts], bool)
    ids = np.where(summary, "", np.array(texts, object))
    keys = id_keys(column, ids)
    if known is None:
        stays = pd.Index(sorted(_spellings(column, ids, keys), key=_natural_order), dtype=object)
        if stays.empty:
            raise DataError(f"{table.source} has no rows with a stay id")
    else:
        stays = known
        if role != "treatments":
            _refuse_lookalikes(column, ids, keys, stays)
    positions = pd.Index(id_keys(column, stays), dtype=object).get_indexer(keys).astype(np.int32)[column.codes]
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
    above = np.maximum.accumulate(np.where(named, np.arange(len(named)), 0))
    merged = orphans & named[above]
    if known is None and _was_merged(positions[named], orphans, named) and _one_patient(table, patient, merged, above):
        note("rows with no stay id, given the one above as merged cells", merged.sum())
        positions, orphans, opening = np.where(merged, positions[above], positions), orphans & ~merged, named
    note(f"rows with no stay id in {role}", orphans.sum())
    note(f"rows for unknown stays in {role}", (named & (positions < 0)).sum())
    return Rows(table, column, stays, positions, opening).take(np.flatnonzero(positions >= 0))


def id_texts(column: Column) -> list[str]:
    """The distinct ids as text, with '' for a missing one."""
    if pa.types.is_floating(column.array.type) or column.is_text:
        for text in filter(_ROUNDED.fullmatch, column.texts):
            raise column.error(f"the id {text!r} has been rounded, which can join two stays; export ids as text")
    return ["" if text.casefold() in MISSING else text for text in column.texts]


def id_keys(column: Column, ids: Iterable[object]) -> list[str]:
    """What one id's spellings have in common. Exports write 1 as 1.0, and people type A1 as a1."""
    if match(column.name, column.reading.keep):
        return list(map(str, ids))
    return [_WHOLE.sub(r"\1", str(text)).casefold() for text in ids]


def _spellings(column: Column, ids: Iterable[str], keys: Sequence[str]) -> list[str]:
    """One for each stay: the shortest, and capitals first."""
    spellings: dict[str, str] = {}
    written = {(len(text), text, own) for text, own in zip(ids, keys, strict=True) if text}
    for _, text, own in sorted(written):
        spellings.setdefault(own, own if _WHOLE.match(text) else text)
    column.reading.note("other spellings of a stay's id, such as 1.0 for 1 or a1 for A1", len(written) - len(spellings))
    return list(spellings.values())


def _refuse_lookalikes(column: Column, ids: Iterable[str], keys: Sequence[str], stays: pd.Index) -> None:
    """Stop where a table of stays and the events may not agree on which ids are the same."""
    if match(column.name, column.reading.keep):
        return
    advice = f"write them alike if they are one stay, or else pass keep={[column.name]}"
    spellings: dict[str, str] = {}
    for text, own in zip(ids, keys, strict=True):
        # A table with a row for each stay lists two stays here.
        if spellings.setdefault(own, text) != text and len(keys) == len(column.array):
            raise column.error(f"{spellings[own]!r} and {text!r} each have a row; {advice}")
    measured = set(id_keys(column, stays))
    unlisted = {own.lstrip("0"): own for own in measured - spellings.keys()}
    for own in sorted(spellings.keys() - measured - {""}):
        if own.lstrip("0") in unlisted and measured & spellings.keys():
            raise column.error(f"it has {spellings[own]!r} and the events have {unlisted[own.lstrip('0')]!r}; {advice}")


def _one_patient(table: Table, patient: str | None, rows: NDArray[np.bool_], above: NDArray[np.intp]) -> bool:
    """Whether none of these rows names another patient than the row `above` it does."""
    for column in table.columns:
        if is_patient(column.name) or column is table.find(patient):
            who = np.array(id_keys(column, id_texts(column)), object)[column.codes]
            if (rows & (who != "") & (who != who[above])).any():
                return False
    return True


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
    return len(np.unique(named_stays)) == len(named_stays) and bool(2 * orphans.sum() >= named.sum())
