"""The levels of a categorical covariate, whatever their spelling."""

import unicodedata
from collections.abc import Sequence

import pandas as pd

from pyro_ehr.data.per_stay import level_names

# A reader turns a column of only these words into 1 and 0, and keeps them as text among other levels.
_YES = ("yes", "y", "true", "positive", "ja", "oui", "si", "sí", "sì", "sim")
_NO = ("no", "n", "false", "negative", "nein", "nee", "nej", "non", "não")
_AS_NUMBER = dict.fromkeys(_YES, 1.0) | dict.fromkeys(_NO, 0.0)


def common_levels(column: pd.Series, patients: pd.Series, fewest: int) -> list[str]:
    """The levels that `fewest` patients have, each under its commonest spelling."""
    names = level_names(column)
    spellings: dict[str, str] = {}
    for name in names.value_counts().sort_index().sort_values(ascending=False, kind="stable").index:
        spellings.setdefault(_key(name), name)
    counts = patients.groupby(names.map(lambda name: spellings[_key(name)], na_action="ignore")).nunique()
    return sorted(counts.index[counts >= fewest])


def as_levels(column: pd.Series, levels: Sequence[str]) -> pd.Series:
    """The column as text, spelled as in `levels` wherever one of them is meant."""
    by_key = {_key(level): level for level in reversed(levels)}
    meanings = [_meaning(level) for level in levels]

    def spelled(name: str) -> str:
        if name in levels:
            return name
        meaning = _meaning(name)
        return by_key.get(_key(name)) or (levels[meanings.index(meaning)] if meanings.count(meaning) == 1 else name)

    names = level_names(column)
    return names.map({name: spelled(name) for name in names.dropna().unique()}).astype(object)


def yes_no_as_numbers(column: pd.Series) -> pd.Series:
    """For a covariate that was learned as numbers. Other text stays as it is."""
    if pd.api.types.is_numeric_dtype(column.dtype):
        return column
    return column.astype(object).map(lambda cell: _meaning(cell) if isinstance(cell, str) else cell)


def _key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")


def _meaning(name: str) -> float | str:
    """The number that a reader would make of it, if any: '01', '1.0' and 'yes' all give 1."""
    try:
        return float(name)
    except ValueError:
        return _AS_NUMBER.get(_key(name), name)
