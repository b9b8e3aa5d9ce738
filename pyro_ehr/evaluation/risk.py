"""Discrimination, calibration and usefulness of risks: overall, by hour, by subgroup, and between two models.

Every table has the columns estimate, low and high (a bootstrap interval over patients), stays and events. Unlabelled
stays are left out, and a score that the stays do not define, such as the AUROC of one class, is NaN. Stays that the
model was trained on are left out too, unless there are no others; `risk_scores` counts them in a column seen.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr

from pyro_ehr.data import Cohort
from pyro_ehr.data.time import Duration, to_hours
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.evaluation.bootstrap import bootstrap
from pyro_ehr.evaluation.cases import Risk, labelled_cases, outcomes, require_fraction, risk_by_time
from pyro_ehr.evaluation.intervals import (
    ENDS,
    calibration_error_interval,
    widen_certain_shares,
    withdraw_certain_ranking,
)
from pyro_ehr.evaluation.overlap import count_seen, without_seen
from pyro_ehr.evaluation.subgroups import subgroups
from pyro_ehr.evaluation.weighted import SCORES, WeightedScores

THRESHOLD = 0.2
CONFIDENCE = 0.95
RESAMPLES = 1000
# A breakdown repeats the bootstrap for each of its rows.
BREAKDOWN_RESAMPLES = 200
MOST_HOURS = 12


def risk_scores(
    risk: Risk,
    cohort: Cohort,
    *,
    threshold: float = THRESHOLD,
    resamples: int = RESAMPLES,
    confidence: float = CONFIDENCE,
    seed: int = 0,
) -> pd.DataFrame:
    """Score risks against the cohort's labels; one row for each score.

    Args:
        risk: as from `Posterior.predict`, a Series by stay id, or an array in the cohort's order.
        threshold: a stay is flagged at this risk or above, for sensitivity, specificity, precision and net benefit.
        resamples: 0 gives no intervals.

    `auprc` is average precision. `calibration_slope` is b in logit P(event) = a + b logit(risk), and
    `calibration_intercept` is a when b is held at 1. `calibration_error` is the mean gap between the event rate and
    the risk over ten bins of equal count.
    """
    cases = labelled_cases(risk, cohort)
    scorer, resampling = _scorer(cases, threshold), (cases["patient"], resamples, confidence, seed)
    table = _with_counts(bootstrap(scorer, *resampling), cases)
    table.loc["calibration_error", ENDS] = calibration_error_interval(scorer.calibration_gaps, None, *resampling)
    event, patients = cases["label"] == 1, cases["patient"]
    counted = {"sensitivity": event, "specificity": ~event, "precision": cases["risk"] >= threshold}
    widen_certain_shares(table, {score: patients[mask] for score, mask in counted.items()}, confidence)
    withdraw_certain_ranking(table)
    return table.assign(**count_seen(cohort, risk))


def risk_scores_by_hour(
    trajectory: xr.Dataset | xr.DataArray,
    cohort: Cohort,
    hours: Sequence[Duration] | Literal["all"] | None = None,
    *,
    threshold: float = THRESHOLD,
    resamples: int = BREAKDOWN_RESAMPLES,
    confidence: float = CONFIDENCE,
    seed: int = 0,
) -> pd.DataFrame:
    """`risk_scores` at each of `hours`, over the stays still under observation in that step; rows (time, score).

    By default the hours are the first step, the last, and about ten evenly spaced between; "all" gives every step.
    """
    stays = outcomes(without_seen(cohort, trajectory)).index
    risks = risk_by_time(trajectory)
    if not (known := stays.isin(risks.index)).all():
        raise DataError(f"the labelled stay {stays[~known][0]} has no trajectory")
    risks = risks.loc[stays].dropna(axis=1, how="all")
    tables = {}
    for time in chosen_times(risks.columns.to_numpy(float), hours):
        risk = risks[time].dropna()
        tables[time] = _scores_of(risk, cohort, threshold, resamples, confidence, seed)
    return pd.concat(tables, names=["time"])


def risk_scores_by_subgroup(
    risk: Risk,
    cohort: Cohort,
    covariate: str,
    *,
    edges: Sequence[float] | None = None,
    threshold: float = THRESHOLD,
    resamples: int = BREAKDOWN_RESAMPLES,
    confidence: float = CONFIDENCE,
    seed: int = 0,
) -> pd.DataFrame:
    """`risk_scores` within each group of a static covariate; rows (group, score).

    A numeric covariate is cut at `edges`, by default its quartiles. Categories of fewer than ten stays, and those past
    the twelve most common, are pooled as "(other)".
    """
    risks = labelled_cases(risk, cohort)["risk"]
    if covariate not in cohort.static.columns:
        raise SettingError(f"the cohort has no static covariate {covariate!r}; it has {list(cohort.static.columns)}")
    groups = risks.groupby(subgroups(cohort.static[covariate].loc[risks.index], edges), observed=True)
    tables = {name: _scores_of(part, cohort, threshold, resamples, confidence, seed) for name, part in groups}
    return pd.concat(tables, names=["group"])


def compare_risks(
    first: Risk,
    second: Risk,
    cohort: Cohort,
    *,
    threshold: float = THRESHOLD,
    resamples: int = RESAMPLES,
    confidence: float = CONFIDENCE,
    seed: int = 0,
) -> pd.DataFrame:
    """Two models on the same stays: columns first, second, difference (first - second), low, high, stays, events.

    Both are scored on each resample, so the luck of the draw that they share drops out of the difference's interval.
    """
    cohort = without_seen(cohort, first, second)
    cases = labelled_cases(first, cohort)
    one, other = _scorer(cases, threshold), _scorer(labelled_cases(second, cohort), threshold)
    resampling = cases["patient"], resamples, confidence, seed
    table = _with_counts(bootstrap(lambda weights: one(weights) - other(weights), *resampling), cases)
    gaps = one.calibration_gaps, other.calibration_gaps
    table.loc["calibration_error", ENDS] = calibration_error_interval(*gaps, *resampling)
    each_once = np.ones((1, len(cases)))
    table.insert(0, "first", one(each_once)[0])
    table.insert(1, "second", other(each_once)[0])
    return table.rename(columns={"estimate": "difference"})


def _scorer(cases: pd.DataFrame, threshold: float) -> WeightedScores:
    require_fraction(threshold, "threshold")
    return WeightedScores(cases["risk"].to_numpy(), cases["label"].to_numpy(), threshold)


def _scores_of(
    risk: pd.Series, cohort: Cohort, threshold: float, resamples: int, confidence: float, seed: int
) -> pd.DataFrame:
    """Score just the stays that `risk` names."""
    part = cohort.with_labels(cohort.labels.loc[risk.index])
    return risk_scores(risk, part, threshold=threshold, resamples=resamples, confidence=confidence, seed=seed)


def _with_counts(table: pd.DataFrame, cases: pd.DataFrame) -> pd.DataFrame:
    return table.set_axis(pd.Index(SCORES, name="score")).assign(stays=len(cases), events=int(cases["label"].sum()))


def chosen_times(times: np.ndarray, hours: Sequence[Duration] | Literal["all"] | None) -> np.ndarray:
    if isinstance(hours, str) and hours == "all":
        return times
    if hours is None:
        stride = -(-len(times) // MOST_HOURS)
        return np.unique([times[0], *times[stride - 1 :: stride], times[-1]])
    wanted = np.array([to_hours(hour, "hours") for hour in np.atleast_1d(np.asarray(hours, object))])
    if wanted.size == 0:
        raise SettingError("hours is empty; leave it out for evenly spaced hours")
    matches = np.isclose(wanted[:, None], times)
    if not matches.any(1).all():
        raise SettingError(
            f"no stay that is scored has a step that ends at hour {wanted[~matches.any(1)][0]:g}; "
            f"the {len(times)} steps end from hour {times[0]:g} to {times[-1]:g}"
        )
    return times[matches.any(0)]
