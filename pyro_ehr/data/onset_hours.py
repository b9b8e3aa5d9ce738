"""Reading the hours of onsets and of follow-up as users give them, and catching what is not such hours."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.per_stay import by_stay, hours_by_stay
from pyro_ehr.data.time import to_hours
from pyro_ehr.errors import DataError

# Fewer onsets than these may share an hour by chance.
_MIN_ALIKE = 5


def onset_hours(onsets: Any, stays: pd.Index, kind: str) -> NDArray[np.float64]:
    """In the order of `stays`, with infinity for none."""
    what = f"the onsets of {kind!r}"
    if onsets is None:
        raise DataError(f"{what} must be hours by stay or the name of a treatment, not None")
    given = _once_by_stay(onsets, stays, what)
    hours = hours_by_stay(given, what)
    if not pd.api.types.infer_dtype(given).startswith("timedelta"):
        _refuse_codes(hours, what)
    return np.where(np.isnan(hours), np.inf, hours)


def follow_up_hours(follow_up: Any, stays: pd.Index) -> NDArray[np.float64]:
    """In the order of `stays`, with NaN where none is stated. One duration stands for all."""
    if isinstance(follow_up, str | timedelta | np.timedelta64):
        follow_up = to_hours(follow_up, "follow_up")
    follow_up = np.full(len(stays), follow_up) if np.isscalar(follow_up) else follow_up
    hours = hours_by_stay(_once_by_stay(follow_up, stays, "follow_up"), "follow_up")
    if (hours < 0).any():
        raise DataError(f"the follow-up of stay {stays[np.nanargmin(hours)]} ends before it starts")
    return hours


def _once_by_stay(values: Any, stays: pd.Index, what: str) -> pd.Series:
    """A column of a long table repeats each stay's value, which is fine while the repeats agree."""
    if getattr(values, "dims", None) == ("stay",) and "stay" in values.coords:
        values = values.to_series()
    if isinstance(values, pd.Series) and values.index.has_duplicates:
        values = values[~pd.DataFrame({"stay": values.index, "value": values.array}).duplicated().to_numpy()]
        if values.index.has_duplicates:
            stay = values.index[values.index.duplicated()].tolist()[0]
            first, second = values.loc[[stay]].tolist()[:2]
            raise DataError(f"there are two versions of {what} for stay {stay!r}: {first} and {second}")
    if isinstance(values, Mapping) and not values:
        values = None
    return by_stay(values, stays, what)


def _refuse_codes(hours: NDArray[np.float64], what: str) -> None:
    stated = hours[np.isfinite(hours)]
    values, counts = np.unique(stated, return_counts=True)
    is_full, is_many = len(stated) == len(hours), len(stated) >= _MIN_ALIKE
    advice = "give each event's hour, with NaN for none. If these are hours, pass them as timedeltas"
    if set(values) <= {0, 1} and (is_many or (is_full and len(values) == 2)):
        raise DataError(f"{what} are all 0 or 1, as labels are; {advice}")
    if is_full and values[0] <= 0 and counts[0] >= max(_MIN_ALIKE, len(hours) / 2):
        raise DataError(f"{what} are {values[0]:g} for {counts[0]:,} stays, as a code for no event is; {advice}")
