"""Alarms from a running risk: what a policy catches and costs, and which threshold a budget allows.

An alarm sounds at a step whose risk reaches the threshold, unless one sounded less than `silence` before. It is true
if the event comes first within the horizon. See `horizon_scores` for the arguments that they share.
"""

from bisect import bisect_left
from numbers import Real

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pyro_ehr.data import Cohort
from pyro_ehr.data.time import Duration, to_hours
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.evaluation.bootstrap import bootstrap
from pyro_ehr.evaluation.cases import require_fraction
from pyro_ehr.evaluation.intervals import widen_certain_shares
from pyro_ehr.evaluation.overlap import count_seen, without_seen
from pyro_ehr.evaluation.policy import SCORES, AlarmScores
from pyro_ehr.evaluation.risk import BREAKDOWN_RESAMPLES, CONFIDENCE, RESAMPLES
from pyro_ehr.evaluation.steps import Steps, require_steps
from pyro_ehr.evaluation.targets import Trajectory, one_target, stacked, targets
from pyro_ehr.evaluation.weighted import EPSILON

THRESHOLD = 0.05
SILENCE = "4h"
FALSE_ALARMS_PER_DAY = 0.5
# The shares of steps at or above a curve's thresholds. They are closest where alarms are rare enough to be of use.
CURVE_SHARES = np.linspace(0.03, 1, 30) ** 2
CANDIDATES = 100


def alarm_scores(
    trajectory: Trajectory,
    test: Cohort,
    threshold: float = THRESHOLD,
    silence: Duration = SILENCE,
    *,
    horizon: Duration | None = None,
    event: str | None = None,
    resamples: int = RESAMPLES,
    confidence: float = CONFIDENCE,
    seed: int = 0,
) -> pd.DataFrame:
    """One row for each score of a policy, with columns estimate, low, high and the counts behind them.

    `sensitivity` is the share of events with a true alarm, and `lead_time` the mean hours from their first true alarm
    to the onset. `precision` is the share of alarms that are true. Days are those at risk. Events with no step in the
    horizon before them are not among `events`; the column `unreachable` counts them.
    """
    if not isinstance(threshold, Real):
        raise SettingError(f"threshold must be one risk, such as 0.05, not {threshold!r}; `alarm_curve` takes several")
    require_fraction(threshold, "threshold")
    cohort = without_seen(test, trajectory)
    table = _table(trajectory, cohort, np.array([threshold]), silence, horizon, event, resamples, confidence, seed)
    return table.droplevel("threshold").assign(**count_seen(test, trajectory))


def alarm_curve(
    trajectory: Trajectory,
    test: Cohort,
    thresholds: ArrayLike | None = None,
    silence: Duration = SILENCE,
    *,
    horizon: Duration | None = None,
    event: str | None = None,
    resamples: int = BREAKDOWN_RESAMPLES,
    confidence: float = CONFIDENCE,
    seed: int = 0,
) -> pd.DataFrame:
    """`alarm_scores` at each of `thresholds`, by default 30 that span the risks; rows (threshold, score)."""
    levels = None if thresholds is None else np.unique(np.asarray(thresholds, float))
    if levels is not None:
        if not levels.size:
            raise SettingError("thresholds is empty; leave it out for some that span the risks")
        require_fraction(levels, "thresholds")
    cohort = without_seen(test, trajectory)
    return _table(trajectory, cohort, levels, silence, horizon, event, resamples, confidence, seed)


def alarm_threshold(
    trajectory: Trajectory,
    validation: Cohort,
    false_alarms_per_day: float = FALSE_ALARMS_PER_DAY,
    silence: Duration = SILENCE,
    *,
    horizon: Duration | None = None,
    event: str | None = None,
) -> float:
    """The threshold that catches the most events within a budget of false alarms for each patient-day.

    That need not be the lowest which the budget allows, since an early false alarm can silence a true one. So up to a
    hundred are tried from there up, and the highest of the best is returned. Score it on other stays than these.
    """
    budget, quiet = checked_budget(false_alarms_per_day), to_hours(silence, "silence", allow_zero=True)
    cohort = without_seen(validation, trajectory)
    steps = Steps.of(one_target(trajectory, cohort, horizon, event), cohort)
    require_steps(len(steps.scorable()))
    if not steps.label.any():
        raise DataError(
            "no event follows any of these steps within the horizon, so no threshold is better than another"
        )
    levels = _as_thresholds(steps.risk)

    def is_affordable(level: float) -> bool:
        return AlarmScores(steps, np.array([level]), quiet).estimates()["false_alarms_per_day"][0] <= budget

    # Censoring weights can make the cost dip as the threshold falls, so each candidate is checked again.
    levels = levels[min(bisect_left(levels, True, key=is_affordable), len(levels) - 1) :]
    if len(levels) > CANDIDATES:
        levels = levels[np.unique((np.linspace(0, 1, CANDIDATES) ** 2 * (len(levels) - 1)).astype(int))]
    scores = AlarmScores(steps, levels, quiet).estimates()
    caught = np.where(scores["false_alarms_per_day"] <= budget, scores["sensitivity"], -1)
    if caught.max() < 0:
        raise SettingError(
            f"no threshold keeps within false_alarms_per_day={budget:g}: even the highest risk, {levels[-1]:.3g}, "
            f"gives {scores['false_alarms_per_day'][-1]:.3g}"
        )
    return float(levels[caught == caught.max()][-1])


def checked_budget(budget: float) -> float:
    if isinstance(budget, bool) or not isinstance(budget, Real) or not 0 <= budget < np.inf:
        raise SettingError(f"false_alarms_per_day must be a number from 0, such as 0.5, not {budget!r}")
    return float(budget)


def _table(
    trajectory: Trajectory,
    cohort: Cohort,
    thresholds: np.ndarray | None,
    silence: Duration,
    horizon: Duration | None,
    event: str | None,
    resamples: int,
    confidence: float,
    seed: int,
) -> pd.DataFrame:
    quiet, tables = to_hours(silence, "silence", allow_zero=True), {}
    for target in targets(trajectory, cohort, horizon, event):
        steps = Steps.of(target, cohort)
        require_steps(len(steps))
        levels = _as_thresholds(np.quantile(steps.risk, 1 - CURVE_SHARES)) if thresholds is None else thresholds
        table = _scores(steps, levels, quiet, resamples, confidence, seed)
        onsets = (cohort.strata == cohort.kinds.index(target.event) + 1).sum()
        tables[target] = table.assign(unreachable=onsets - table["events"])
    return stacked(tables)


def _scores(
    steps: Steps, thresholds: np.ndarray, silence: float, resamples: int, confidence: float, seed: int
) -> pd.DataFrame:
    scores, patients = AlarmScores(steps, thresholds, silence), steps.patients
    table = bootstrap(lambda weights: scores(weights).reshape(len(weights), -1), patients, resamples, confidence, seed)
    table.index = pd.MultiIndex.from_product([thresholds, SCORES], names=["threshold", "score"])
    for level, alarms in zip(thresholds, scores.alarms, strict=True):
        counted = {(level, "sensitivity"): patients[scores.has_event], (level, "precision"): patients[alarms > 0]}
        widen_certain_shares(table, counted, confidence)
    return table.assign(alarms=scores.alarms.sum(1).astype(int).repeat(len(SCORES)), **steps.counts())


def _as_thresholds(risks: np.ndarray) -> np.ndarray:
    return np.unique(risks.clip(EPSILON, 1 - EPSILON))
