"""Risk scores for many weightings of the same stays at once.

scikit-learn sorts and validates on every call, which is most of a bootstrap's time. Here the stays are sorted once,
and each score is a matrix product or a cumulative sum of the weights [resample, stay]. The tests hold these to
scikit-learn's values under `sample_weight`.
"""

import numpy as np
from scipy.special import expit, logit

SCORES = (
    "auroc",
    "auprc",
    "brier",
    "log_loss",
    "calibration_slope",
    "calibration_intercept",
    "calibration_error",
    "sensitivity",
    "specificity",
    "precision",
    "net_benefit",
)
CALIBRATION_BINS = 10
# Models compute in float32, where a risk nearer than this to 1 is 1.
EPSILON = 1e-7


class WeightedScores:
    """Maps weights [resample, stay] to `SCORES` [resample, score], with NaN where a score is undefined."""

    def __init__(self, risk: np.ndarray, label: np.ndarray, threshold: float) -> None:
        clipped = risk.clip(EPSILON, 1 - EPSILON)
        log_odds, flagged = log_odds_of(risk), risk >= threshold
        self._ranking = Ranking(risk, label)
        self._terms = np.column_stack(
            [
                label,
                1 - label,
                (risk - label) ** 2,
                -np.log(np.where(label == 1, clipped, 1 - clipped)),
                flagged * label,
                flagged * (1 - label),
                benefit(risk, label, np.array([threshold])),
            ]
        )
        self._residual_by_bin = np.eye(CALIBRATION_BINS)[bin_numbers(risk, CALIBRATION_BINS)] * (label - risk)[:, None]
        each_once = np.ones(len(risk))
        self._slope = CalibrationSlope(log_odds, label, each_once)
        self._intercept = _LogisticFit(each_once[:, None], log_odds, label, each_once)

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        shares = weights / weights.sum(1, keepdims=True)
        events, others, brier, log_loss, hits, false_alarms, net_benefit = (shares @ self._terms).T
        auroc, auprc = self._ranking(weights)
        scores = {
            "auroc": auroc,
            "auprc": auprc,
            "brier": brier,
            "log_loss": log_loss,
            "calibration_slope": self._slope(weights),
            "calibration_intercept": self._intercept(weights)[:, 0],
            "calibration_error": np.abs(self.calibration_gaps(weights)).sum(1),
            "sensitivity": ratio(hits, events),
            "specificity": 1 - ratio(false_alarms, others),
            "precision": ratio(hits, hits + false_alarms),
            "net_benefit": net_benefit,
        }
        return np.column_stack([scores[name] for name in SCORES])

    def calibration_gaps(self, weights: np.ndarray) -> np.ndarray:
        """[resample, bin]: the event rate less the risk, times the bin's share of the stays."""
        return weights @ self._residual_by_bin / weights.sum(1, keepdims=True)


def benefit(risk: np.ndarray, label: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Each stay's part in the net benefit [stay, threshold]: 1 for a flagged event, -t / (1 - t) for a false alarm."""
    return (risk[:, None] >= thresholds) * np.where(label[:, None] == 1, 1, -thresholds / (1 - thresholds))


def bin_numbers(values: np.ndarray, bins: int) -> np.ndarray:
    """Each value's bin, from 0, among at most `bins` rising bins of about equal count. Equal values share a bin."""
    index = np.searchsorted(np.quantile(values, np.arange(1, bins) / bins), values)
    # Ties leave some bins empty, and those get no number.
    return (np.cumsum(np.bincount(index) > 0) - 1)[index]


def log_odds_of(risk: np.ndarray) -> np.ndarray:
    return logit(risk.clip(EPSILON, 1 - EPSILON))


def ratio(top: np.ndarray, bottom: np.ndarray, undefined: float = np.nan) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(top.shape, undefined), where=bottom > 0)


class Ranking:
    """AUROC and average precision, as sums over the events of the weight that ranks above each."""

    def __init__(self, risk: np.ndarray, label: np.ndarray) -> None:
        falling = np.argsort(-risk)
        self.events, self.others = falling[label[falling] == 1], falling[label[falling] == 0]
        events, others = -risk[self.events], -risk[self.others]
        self.events_at_or_above = np.searchsorted(events, events, side="right")
        self.others_at_or_above = np.searchsorted(others, events, side="right")
        self.others_above = np.searchsorted(others, events, side="left")

    def __call__(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        event = weights.take(self.events, axis=1)
        events, others = (
            np.pad(part.cumsum(1), [(0, 0), (1, 0)]) for part in (event, weights.take(self.others, axis=1))
        )
        hits, false_alarms = events[:, self.events_at_or_above], others[:, self.others_at_or_above]
        wrong_pairs = (event * (false_alarms + others[:, self.others_above]) / 2).sum(1)
        precision = (event * ratio(hits, hits + false_alarms, undefined=0.0)).sum(1)
        auroc = 1 - ratio(wrong_pairs, events[:, -1] * others[:, -1])
        return auroc, np.where(np.isnan(auroc), np.nan, ratio(precision, events[:, -1]))


class CalibrationSlope:
    """b [resample] in logit P(label) = a + b log odds. `estimate` is its value under `weights`."""

    def __init__(self, log_odds: np.ndarray, label: np.ndarray, weights: np.ndarray) -> None:
        # Standardised, so that one step limit and one tolerance suit every model.
        self._spread = log_odds.std() if np.ptp(log_odds) > 0 else np.inf
        design = np.column_stack([np.ones(len(label)), (log_odds - log_odds.mean()) / self._spread])
        self._fit = _LogisticFit(design, np.zeros(len(label)), label, weights)
        self.estimate = self._fit.estimate[1] / self._spread

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        return self._fit(weights)[:, 1] / self._spread


class _LogisticFit:
    """Weighted maximum likelihood for logit P(label) = offset + design @ coefficients, by Newton's method.

    The result [resample, coefficient] is NaN where there is no single finite optimum: with one class, with classes
    that the risk separates, or with a constant column.
    """

    ITERATIONS = 60
    LONGEST_STEP = 2.0  # Full steps overshoot and cycle when they start far from the optimum.
    TOLERANCE = 1e-3  # The error that is left after a step is about the square of its length.
    FLAT = 1e-9

    def __init__(self, design: np.ndarray, offset: np.ndarray, label: np.ndarray, weights: np.ndarray) -> None:
        self.design, self.offset, self.label = design, offset, label
        self.products = (design[:, :, None] * design[:, None, :]).reshape(len(design), -1)
        self.start = np.zeros(design.shape[1])
        self.estimate = self(weights[None])[0]
        self.start = np.nan_to_num(self.estimate)

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        size = len(self.start)
        fitted = np.full((len(weights), size), np.nan)
        # The first step starts from one point for all resamples, so its probabilities are computed once.
        rows, coefficients = np.arange(len(weights)), self.start[None]
        for _ in range(self.ITERATIONS):
            chance = expit(coefficients @ self.design.T + self.offset)
            gradient = (weights * (self.label - chance)) @ self.design
            curvature = ((weights * (chance * (1 - chance))) @ self.products).reshape(-1, size, size)
            flat = np.linalg.eigvalsh(curvature)[:, 0] < self.FLAT
            curvature[flat] = np.eye(size)
            step = np.linalg.solve(curvature, gradient[..., None])[..., 0]
            length = np.abs(step).max(1)
            coefficients = coefficients + step / np.maximum(1, length / self.LONGEST_STEP)[:, None]
            done = ~flat & (length < self.TOLERANCE)
            fitted[rows[done]] = coefficients[done]
            going = ~flat & ~done
            if not going.any():
                break
            rows, weights, coefficients = rows[going], weights[going], coefficients[going]
        return fitted
