"""Scores over all steps at risk, for many weightings of their stays at once.

A cohort has hundreds of thousands of steps, too many to go through for each resample. Steps that a score cannot tell
apart are pooled in cells, and one sparse product turns the stays' weights into the cells'.
"""

import numpy as np

from pyro_ehr.evaluation.steps import Steps
from pyro_ehr.evaluation.weighted import CalibrationSlope, Ranking, log_odds_of, ratio

SCORES = ("auroc", "auprc", "brier", "observed", "expected", "observed_over_expected", "calibration_slope")
SLOPE_CELLS = 500


class PooledScores:
    """Maps weights [resample, stay] to `SCORES` [resample, score], with NaN where a score is undefined."""

    def __init__(self, steps: Steps) -> None:
        risk, label, weight = steps.risk, steps.label, steps.weight
        terms = weight, weight * label, weight * (risk - label) ** 2, np.ones(len(steps)), risk
        self._sums = np.column_stack([steps.by_stay(term) for term in terms])

        # A ranking asks only which events' risks lie below a step's, and which equal it.
        of_events = np.unique(risk[label])
        rank = np.searchsorted(of_events, risk, "left") + np.searchsorted(of_events, risk, "right")
        ranks, labels, cell = _cells(rank, label)
        self._ranking, self._by_rank = Ranking(ranks, labels), steps.by_stay_and(cell, weight)

        # The slope itself is exact. Only how far a resample moves it comes from rounded log odds.
        log_odds = log_odds_of(risk)
        level = np.round((log_odds - log_odds.min()) / (np.ptp(log_odds) or 1) * SLOPE_CELLS).astype(int)
        _, labels, cell = _cells(level, label)
        self._by_level, totals = steps.by_stay_and(cell, weight), np.bincount(cell, weight)
        self._slope = CalibrationSlope(np.bincount(cell, log_odds) / np.bincount(cell), labels, totals)
        self._rounding = CalibrationSlope(log_odds, label, weight).estimate - self._slope.estimate

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        known, events, errors, steps, risks = (weights @ self._sums).T
        observed, expected = ratio(events, known), ratio(risks, steps)
        slope = self._slope(weights @ self._by_level) + self._rounding
        auroc, auprc = self._ranking(weights @ self._by_rank)
        return np.column_stack(
            [auroc, auprc, ratio(errors, known), observed, expected, ratio(observed, expected), slope]
        )


def _cells(level: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The level and the label of each pair of them that occurs, and each step's place among those pairs."""
    pair = 2 * level + label
    occurs = np.bincount(pair) > 0
    return *np.divmod(np.flatnonzero(occurs), 2), (occurs.cumsum() - 1)[pair]
