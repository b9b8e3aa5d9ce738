"""Checking values that come one to a stay, and lining them up with a cohort's stays."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.events import as_numbers, require_unique
from pyro_ehr.errors import DataError


def stay_index(stays: Iterable[Any]) -> pd.Index:
    index = pd.Index(list(stays), name="stay")
    if index.empty:
        raise DataError("a cohort needs at least one stay")
    if index.hasnans:
        raise DataError("a stay has no id")
    require_unique(index, "stay")
    return index


def _aligned(table: Any, stays: pd.Index, what: str) -> Any:
    """Index a Series or frame by stay: by id, or by position where it has only pandas's default index."""
    require_unique(table.index, f"stay in {what}")
    unknown = ~table.index.isin(stays)
    if not unknown.any():
        return table.reindex(stays)
    if not table.index.equals(pd.RangeIndex(len(table))):
        raise DataError(f"{what} names the unknown stay {table.index[unknown].tolist()[0]!r}")
    return _in_order(table, stays, what)


def _in_order(table: Any, stays: pd.Index, what: str) -> Any:
    if len(table) != len(stays):
        raise DataError(f"{what} has {len(table)} rows for {len(stays)} stays")
    return table.set_axis(stays)


def by_stay(values: Any, stays: pd.Index, what: str) -> pd.Series:
    if values is None:
        return pd.Series(np.nan, stays)
    if (
        getattr(values, "dims", None) == ("stay",)
        and values.get_index("stay").isin(stays).all()
        and "stay" in values.coords
    ):
        values = values.to_series()
    if isinstance(values, pd.Series | Mapping):
        return _aligned(pd.Series(values), stays, what)
    if np.ndim(values) != 1:
        raise DataError(f"{what} must have one value for each stay, not the shape {list(np.shape(values))}")
    return _in_order(pd.Series(np.asarray(values)), stays, what)


def hours_by_stay(times: pd.Series, what: str) -> NDArray[np.float64]:
    kind = pd.api.types.infer_dtype(times)
    if kind.startswith("timedelta"):
        times = pd.to_timedelta(times) / pd.Timedelta(hours=1)
    elif kind == "boolean" or kind.startswith("date"):
        raise DataError(f"{what} must be hours since each stay began, with NaN for none, not {kind} values")
    return as_numbers(times, what)


def checked_labels(labels: pd.Series) -> pd.Series:
    wrong = labels.notna() & ~labels.isin([0, 1, False, True])
    if wrong.any():
        raise DataError(f"labels must be 0, 1 or missing, but stay {wrong.idxmax()} has {labels[wrong].tolist()[0]!r}")
    return pd.Series(as_numbers(labels, "labels"), labels.index, name="label")


def checked_patients(patients: pd.Series) -> pd.Series:
    # A stay with no patient id counts as a patient of its own.
    own = "stay " + patients.index.astype(str).to_series(index=patients.index)
    return patients.astype(object).where(patients.notna(), own).rename("patient")


def checked_static(static: Any, stays: pd.Index) -> pd.DataFrame:
    if static is None:
        return pd.DataFrame(index=stays)
    try:
        table = pd.DataFrame(static).infer_objects().rename(columns=str)
    except ValueError as error:
        raise DataError(f"static must be a table with one row for each stay: {error}") from error
    columns = static.values() if isinstance(static, Mapping) else [static]
    indexed = any(isinstance(column, pd.DataFrame | pd.Series | Mapping) for column in columns)
    table = (_aligned if indexed else _in_order)(table, stays, "static")
    require_unique(table.columns, "static covariate")
    for name in table.select_dtypes(["datetime", "datetimetz", "timedelta"]):
        raise DataError(f"the static covariate {name!r} holds times; give numbers or categories")
    for name, column in table.select_dtypes("number").items():
        if np.isinf(as_numbers(column, str(name))).any():
            raise DataError(f"the static covariate {name!r} is infinite; use NaN for a missing value")
    return table


def level_names(column: pd.Series) -> pd.Series:
    """A categorical covariate as text, with NaN for unknown.

    True, 1 and 1.0 are all "1": one missing value makes pandas hold the same codes as another type.
    """
    codes, levels = pd.factorize(column.astype(object))
    names = [f"{level:.0f}" if _is_whole(level) else str(level) for level in levels]
    return pd.Series(np.array([*names, np.nan], object)[codes], column.index)


def _is_whole(level: object) -> bool:
    return isinstance(level, bool | np.bool_ | float | np.floating) and float(level).is_integer()
