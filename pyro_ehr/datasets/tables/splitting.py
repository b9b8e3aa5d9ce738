"""Rewriting the events so that a feature that holds two things becomes two features."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from pyro_ehr.datasets.tables.extract import Extract
from pyro_ehr.datasets.tables.rows import Rows
from pyro_ehr.datasets.tables.table import Column, text_array
from pyro_ehr.datasets.tables.text import clean, key, match
from pyro_ehr.datasets.tables.units import unit_column
from pyro_ehr.errors import SettingError

# A monitor adds the mean in brackets, as in 120/80 (93).
_PAIR = re.compile(r"([\d.,]+) ?/ ?([\d.,]+)(?: ?\(\d+\))?")


def split_features(
    extract: Extract, feature: str, value: str, pairs: Mapping[str, str], by_unit: Sequence[str]
) -> None:
    rows, is_long = extract.events, extract.is_long(feature, value)
    parts = {name: _part_names(name, spelled) for name, spelled in pairs.items()}
    if parts and is_long:
        rows = _long_pairs(rows, rows.table.require(feature, "feature"), rows.table.require(value, "value"), parts)
    elif parts:
        rows = _wide_pairs(rows, parts)
    if by_unit:
        if not (is_long and (units := unit_column(rows.table))):
            raise SettingError("by_unit= needs a long table with a column of units; call that 'unit' with rename=")
        rows = _by_unit(rows, rows.table.require(feature, "feature"), units, by_unit)
        extract.claim(rows, units.name, "by_unit")
    extract.put("events", rows)


def pairs_hint(column: Column) -> str:
    """What to add to the count of a feature's text, if that is mostly pairs."""
    cells = column.first_cells()
    return ", which pairs= would split" * (2 * sum(bool(_PAIR.fullmatch(cell)) for cell in cells) > len(cells))


def _part_names(name: str, spelled: str) -> list[str]:
    parts = [clean(part) for part in str(spelled).split("/")]
    if len(set(parts) - {""}) != 2 or len(parts) != 2:
        raise SettingError(f"pairs= must give {name!r} two names with a slash between them, as in 'SBP/DBP'")
    return parts


def _wide_pairs(rows: Rows, parts: Mapping[str, list[str]]) -> Rows:
    paired = {rows.table.require(name, "pairs"): part_names for name, part_names in parts.items()}
    arrays = [(column.name, column.array) for column in rows.table.columns if column not in paired]
    for column, part_names in paired.items():
        arrays += zip(part_names, (text_array(cells, column.codes) for cells in _halves(column)), strict=True)
    return _rewritten(rows, arrays)


def _long_pairs(rows: Rows, names: Column, values: Column, parts: Mapping[str, list[str]]) -> Rows:
    """Each row of a pair becomes two."""
    listed = _listed(names, parts, "pairs")
    paired = np.array(list(map(bool, listed)))[names.codes]
    source = np.repeat(np.arange(len(paired)), 1 + paired)
    # 0 for a row that stays as it is, 1 for a pair's first part and 2 for its second.
    version = paired[source].astype(int) + (np.diff(source, prepend=-1) == 0)
    part_names = [[parts[name][side] if name else "" for name in listed] for side in (0, 1)]
    arrays = {
        column.name: text_array([*column.texts, *first, *second], version * len(first) + column.codes[source])
        for column, (first, second) in [(names, part_names), (values, _halves(values))]
    }
    opening = None if rows.opening is None else rows.opening[source]
    columns = [(c.name, arrays.get(c.name, c.array)) for c in rows.table.take(source).columns]
    return _rewritten(replace(rows, stay=rows.stay[source], opening=opening), columns)


def _by_unit(rows: Rows, names: Column, units: Column, by_unit: Sequence[str]) -> Rows:
    listed, count = _listed(names, by_unit, "by_unit"), len(units.texts)
    codes, combinations = pd.factorize(names.codes.astype(np.int64) * count + units.codes)
    spelled = [
        f"{listed[name]} [{key(units.texts[unit])}]"
        if listed[name] and not units.reading.is_missing(units.texts[unit])
        else names.texts[name]
        for name, unit in zip(*np.divmod(combinations, count), strict=True)
    ]
    return _rewritten(
        rows, [(c.name, text_array(spelled, codes) if c is names else c.array) for c in rows.table.columns]
    )


def _listed(names: Column, wanted: Iterable[str], argument: str) -> list[str]:
    """For each distinct name, the user's spelling of it, or ''. Another month's file may lack a feature."""
    listed = [match(names.reading.renamed(text), wanted) or "" for text in names.texts]
    for name in sorted(set(wanted) - set(listed)):
        names.reading.note(f"{name!r} is in {argument}= but on no row")
    return listed


def _halves(column: Column) -> list[list[str]]:
    """The first and the second number of each distinct cell. A lone number may be either, so it becomes text."""
    halves = [
        found.groups() if (found := _PAIR.fullmatch(text)) else ("" if column.reading.is_missing(text) else "text",) * 2
        for text in column.texts
    ]
    return [[pair[side] for pair in halves] for side in (0, 1)]


def _rewritten(rows: Rows, columns: Sequence[tuple[str, pa.ChunkedArray]]) -> Rows:
    table = replace(rows.table, names=[name for name, _ in columns], arrays=[array for _, array in columns])
    return replace(rows, table=table, ids=table.require(rows.ids.name, "stay"))
