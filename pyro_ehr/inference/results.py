"""What a fitted model says about a cohort, gathered for evaluation."""

from dataclasses import dataclass

import pandas as pd
import xarray as xr

from pyro_ehr.data import Cohort


@dataclass(frozen=True, eq=False)
class Results:
    """From `Posterior.assess` or `cross_validate`; the input of `evaluation.report`.

    Attributes:
        cohort: the stays as the model saw them, with their labels, patients and static covariates.
        model: the model's name.
        window, population: those of the training cohort, which say whom the risk applies to.
        risk: as from `Posterior.predict`; None for a model that was trained without labels, or on outcomes in time.
        trajectory: as from `Posterior.trajectory`; None without an outcome. Outcomes in time have a list of horizons.
        checks: as from `Posterior.posterior_predictive`.
        history: as `Posterior.history`, with a column `fold` after cross-validation.
        diagnostics: what the model shows of its workings: `correlation` (feature, other_feature) for MGP-MS, and
            `attention` (time, feature), the mean over stays, for the VRNN.
        folds: the number of folds, for out-of-fold results.
        is_training_cohort: whether the model was trained on these very stays.
        examples: an imputation, with the checks' cells hidden, of the stays that the user asked to see.
        seen: how many of the stays the model was trained on. If there are others, only those are scored.
    """

    cohort: Cohort
    model: str
    window: float | None
    population: str
    risk: xr.Dataset | None
    trajectory: xr.Dataset | None
    checks: xr.DataTree
    history: pd.DataFrame
    diagnostics: xr.Dataset
    folds: int | None = None
    is_training_cohort: bool = False
    examples: xr.Dataset | None = None
    seen: int = 0
