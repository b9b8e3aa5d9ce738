"""Lining risks up with the labels and patients of their stays."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from pyro_ehr.data import Cohort
from pyro_ehr.data.events import as_numbers, require_unique
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.evaluation.overlap import without_seen

# Matched by stay id, except for a plain array, which is in the cohort's order.
type Risk = xr.Dataset | xr.DataArray | pd.Series | ArrayLike
_SCORE_BY_STEP = (
    "A stay's last step is then chosen by its event, so a score for each stay would leak. Use `horizon_scores`, "
    "`horizon_scores_by_hour`, `compare_horizon_risks`, `horizon_reliability` or `alarm_scores`"
)


def labelled_cases(risk: Risk, cohort: Cohort) -> pd.DataFrame:
    """Columns risk, label and patient, for each labelled stay that is to be scored."""
    cases = outcomes(without_seen(cohort, risk))
    cases["risk"] = _by_stay(risk, cohort.stays).reindex(cases.index)
    if (absent := cases["risk"].isna()).any():
        raise DataError(f"{absent.sum():,} labelled stays have no risk, the first being {absent.idxmax()}")
    return cases


def outcomes(cohort: Cohort) -> pd.DataFrame:
    """Columns label and patient, for each labelled stay."""
    require_untimed(cohort)
    table = pd.DataFrame({"label": cohort.labels, "patient": cohort.patients}).dropna(subset="label")
    if table.empty:
        raise DataError("the cohort has no labels, so its risks cannot be scored")
    return table


def risk_by_time(trajectory: xr.Dataset | xr.DataArray) -> pd.DataFrame:
    """A row for each stay and a column for each hour, with NaN after the stay's end."""
    risk = _risk_array(trajectory, ("stay", "time"), "Posterior.trajectory")
    return pd.DataFrame(probabilities(risk.to_numpy()), risk.get_index("stay"), risk.get_index("time"))


def require_cohort(cohort: Cohort) -> None:
    if not isinstance(cohort, Cohort):
        raise DataError(f"pass the Cohort, which knows each stay's label and patient, not a {type(cohort).__name__}")


def require_untimed(cohort: Cohort) -> None:
    require_cohort(cohort)
    if cohort.onsets is not None:
        raise DataError(f"this cohort's outcomes are events in time. {_SCORE_BY_STEP}")


def require_fraction(value: Any, name: str) -> None:
    if not np.all((np.asarray(value) > 0) & (np.asarray(value) < 1)):
        raise SettingError(f"{name} must lie between 0 and 1, not {value}")


def _by_stay(risk: Risk, stays: pd.Index) -> pd.Series:
    if isinstance(risk, xr.Dataset | xr.DataArray):
        risk = _risk_array(risk, ("stay",), "Posterior.predict").to_series()
    values = probabilities(risk)
    if isinstance(risk, pd.Series):
        require_unique(risk.index, "stay")
        return pd.Series(values, risk.index)
    if values.shape != (len(stays),):
        raise DataError(f"risk has the shape {list(values.shape)}, but the cohort has {len(stays):,} stays")
    return pd.Series(values, stays)


def _risk_array(result: xr.Dataset | xr.DataArray, dims: tuple[str, ...], source: str) -> xr.DataArray:
    risk = result.get("risk") if isinstance(result, xr.Dataset) else result
    if isinstance(risk, xr.DataArray) and "horizon" in risk.coords:
        raise DataError(f"these risks are for an event within a horizon. {_SCORE_BY_STEP}")
    if not isinstance(risk, xr.DataArray) or set(risk.dims) != set(dims):
        raise DataError(f"expected risk over ({', '.join(dims)}), as {source} gives")
    return risk.transpose(*dims)


def probabilities(risk: object) -> np.ndarray:
    values = as_numbers(risk, "risks")
    if (wrong := (values < 0) | (values > 1)).any():
        raise DataError(f"a risk is a probability from 0 to 1, not {values[wrong][0]:g}")
    return values
