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
    """By stay: whether it has an outcome, and one of the results marks it as trained on."""
    names: list[str] = []
    for result in results:
        if isinstance(result, xr.Dataset) and "caution" in result:
            cautions = result["caution"].to_series()
            names += list(cautions.index[cautions.str.contains(SEEN, regex=False, na=False)].astype(str))
        elif isinstance(risk := result.get("risk") if isinstance(result, xr.Dataset) else result, xr.DataArray):
            names += list(np.atleast_1d(risk.attrs.get("seen", [])))
    return cohort.stays.astype(str).isin(names) & cohort.strata.notna().to_numpy()


def count_seen(cohort: Cohort, result: object) -> dict[str, int]:
    """A table's column seen, if there are such stays."""
    return {"seen": count} if (count := int(seen_in(cohort, result).sum())) else {}


def without_seen(cohort: Cohort, *results: object) -> Cohort:
    """The cohort without the outcomes of stays that were trained on, unless it has no others."""
    if not isinstance(cohort, Cohort) or not (seen := seen_in(cohort, *results)).any():
        return cohort
    honest, count = _masked(cohort, seen), cohort.strata.count()
    effect = "so every score flatters it" if honest.strata.count() == count else "so they are left out of the scores"
    stays = "labelled stays" if cohort.onsets is None else "stays"
    warnings.warn(f"the model was trained on {seen.sum():,} of {count:,} {stays}, {effect}", stacklevel=3)
    return honest


def for_report(results: Results) -> Results:
    """With the rule of `without_seen` applied once, and the marks taken off, as the report states it itself."""
    if results.risk is None or not (seen := seen_in(results.cohort, results.risk)).any():
        return results
    risk, trajectory = (
        part and part[["risk", "low", "high"]].drop_attrs() for part in (results.risk, results.trajectory)
    )
    return replace(results, cohort=_masked(results.cohort, seen), risk=risk, trajectory=trajectory)


def unmarked(trajectory: xr.Dataset, cohort: Cohort) -> tuple[xr.DataArray, Cohort]:
    """As `for_report`, for outcomes in time: the risks, and the stays to score."""
    seen = seen_in(cohort, trajectory)
    return trajectory["risk"].drop_attrs(), _masked(cohort, seen) if seen.any() else cohort


def _masked(cohort: Cohort, seen: np.ndarray) -> Cohort:
    kept = scorable(cohort, cohort.strata.isna() | seen)
    return replace(cohort, labels=cohort.labels.where(kept)) if cohort.onsets is None else cohort.select(kept)
