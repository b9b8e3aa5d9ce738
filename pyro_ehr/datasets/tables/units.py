"""The unit that each feature is in, where the table says."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.outcome_names import words
from pyro_ehr.data.unit_names import same_unit
from pyro_ehr.datasets.tables.rows import Rows
from pyro_ehr.datasets.tables.series import Entries
from pyro_ehr.datasets.tables.table import Column, Table
from pyro_ehr.datasets.tables.text import commonest_spellings, match

_UNIT = r"(units?|uom)( of measure| name| source value)?"
_UNIT_HEADER = re.compile(rf"((reference|ref|result|value|lab|measurement) ?)?{_UNIT}")
_WARD = re.compile(r"icu\b|\b(ccu|hdu|ward|care|north|south|east|west)\b", re.IGNORECASE)
# Values whose medians are this close are on one scale, as sodium is in mEq/L and in mmol/L.
_SAME_SCALE = 0.1


def unit_column(table: Table) -> Column | None:
    """A long table's. Beside a RESULT_UNIT, a plain UNIT is the ward; so is one that lists wards."""
    found = [column for column in table.columns if _UNIT_HEADER.fullmatch(words(column.name))]
    found = [column for column in found if not any(map(_WARD.search, column.texts))]
    return max(found, key=lambda column: len(column.name), default=None)


def is_unit_of(header: str, feature: str) -> bool:
    """A wide table may have a 'Glucose unit' beside its 'Glucose'."""
    found = re.fullmatch(f"(.+) {_UNIT}", words(header))
    return found is not None and found[1] == words(feature)


def feature_units(rows: Rows, measured: Entries, is_long: bool, drop: Sequence[str]) -> dict[str, str]:
    """Each feature's commonest unit. Nothing is converted, so a feature on two scales is refused."""
    units, mixed = {}, {}
    for column, entries in _stated(rows, measured, is_long):
        if match(column.name, drop):
            continue
        texts = ["" if column.reading.is_missing(text) else text for text in column.texts]
        codes = column.codes[measured.row[entries]]
        spelled = commonest_spellings(texts, np.bincount(codes, minlength=len(texts)))
        positions, names = pd.factorize(np.array([text or None for text in spelled], object), sort=True)
        values = pd.DataFrame(
            {"series": measured.series[entries], "unit": positions[codes], "value": measured.value[entries]}
        )
        found = values[values["unit"] >= 0].groupby(["series", "unit"])["value"].agg(["size", "median"])
        for series, by_unit in found.sort_values("size", ascending=False, kind="stable").groupby("series"):
            feature, own = measured.names[series], names[by_unit.index.get_level_values("unit")].tolist()
            units[feature] = own[0]
            alike = np.isclose(by_unit["median"], by_unit["median"].iloc[0], rtol=_SAME_SCALE)
            if not (alike | [_synonyms(unit, own[0]) for unit in own]).all():
                mixed[feature], blamed = own, column
    if mixed:
        listed = "; ".join(f"{name!r} is in {' and '.join(map(repr, own))}" for name, own in mixed.items())
        advice = f"part them with by_unit={list(mixed)}" if is_long else "convert them to one"
        raise blamed.error(f"{listed}; {advice}. If the units do not differ, pass drop={[blamed.name]}")
    return units


def _synonyms(first: str, second: str) -> bool:
    """An equivalent is a mole of sodium but half a mole of calcium, so there the values must decide."""
    return same_unit(first, second) and ("eq" in first.lower()) == ("eq" in second.lower())


def _stated(rows: Rows, measured: Entries, is_long: bool) -> Iterator[tuple[Column, NDArray | slice]]:
    """Each column of units, and the entries that it is about."""
    if is_long:
        if column := unit_column(rows.table):
            yield column, slice(None)
        return
    for column in rows.table.others(map(rows.table.find, measured.names)):
        for series, name in enumerate(measured.names):
            if is_unit_of(column.name, name):
                yield column, measured.series == series
