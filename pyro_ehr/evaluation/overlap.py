"""Keeping the stays that a model was trained on out of its scores."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from pyro_ehr.data import Cohort
from pyro_ehr.data.fingerprints import SEEN, scorable

if TYPE_CHECKING:
    from pyro_ehr.inference.results import Results


def seen_in(cohort: Cohort, *results: object) -> np.ndarray:
    """By stay: whether it has a label, and one of the results marks it as trained on."""
    names: list[str] = []
    for result in results:
        if isinstance(result, xr.Dataset) and "caution" in result:
            cautions = result["caution"].to_series()
            names += list(cautions.index[cautions.str.contains(SEEN, regex=False, na=False)].astype(str))
        elif isinstance(result, xr.DataArray):
            names += list(np.atleast_1d(result.attrs.get("seen", [])))
    return cohort.stays.astype(str).isin(names) & cohort.labels.notna().to_numpy()


def without_seen(cohort: Cohort, *results: object) -> Cohort:
    """The cohort without the labels of stays that were trained on, unless it has no others."""
    if not isinstance(cohort, Cohort) or not (seen := seen_in(cohort, *results)).any():
        return cohort
    honest, count = _masked(cohort, seen), cohort.labels.count()
    effect = "so every score flatters it" if honest.labels.count() == count else "so they are left out of the scores"
    warnings.warn(f"the model was trained on {seen.sum():,} of {count:,} labelled stays, {effect}", stacklevel=3)
    return honest


def for_report(results: Results) -> Results:
    """With the rule of `without_seen` applied once, and the marks taken off, as the report states it itself."""
    if results.risk is None or not (seen := seen_in(results.cohort, results.risk)).any():
        return results
    risk, trajectory = (
        part and part[["risk", "low", "high"]].drop_attrs() for part in (results.risk, results.trajectory)
    )
    return replace(results, cohort=_masked(results.cohort, seen), risk=risk, trajectory=trajectory)


def _masked(cohort: Cohort, seen: np.ndarray) -> Cohort:
    return replace(cohort, labels=cohort.labels.where(scorable(cohort, cohort.labels.isna() | seen)))
