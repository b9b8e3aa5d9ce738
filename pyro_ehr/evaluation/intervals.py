"""Intervals for the risk scores that resampling alone gets wrong."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from pyro_ehr.evaluation.bootstrap import bootstrap

Gaps = Callable[[np.ndarray], np.ndarray]
ENDS = ["low", "high"]


def calibration_error_interval(
    first: Gaps, second: Gaps | None, patients: pd.Series, resamples: int, confidence: float, seed: int
) -> tuple[float, float]:
    """For the sum of the absolute gaps [resample, bin], or for the first model's sum less the second's.

    Noise adds to every absolute gap, and resampling adds as much again, so percentiles of the sum lie too high. What is
    resampled here is the noise in the signed gaps. It raises the sum by at most the sum of its own absolute values, and
    by at least its part along the gaps' signs.
    """

    def gaps(weights: np.ndarray) -> np.ndarray:
        one = first(weights)
        return np.stack([one, np.zeros_like(one) if second is None else second(weights)])

    found = gaps(np.ones((1, len(patients))))

    def inflation(weights: np.ndarray) -> np.ndarray:
        noise = gaps(weights) - found
        most, least = np.abs(noise).sum(2), (np.sign(found) * noise).sum(2)
        return np.column_stack([most[0] - least[1], least[0] - most[1], np.abs(noise[0] - noise[1]).sum(1)])

    most, least, apart = bootstrap(inflation, patients, resamples, confidence, seed).itertuples()
    estimate = np.subtract(*np.abs(found).sum((1, 2)))
    # Two models' errors differ by no more than their gaps do, which is little for two that are alike.
    limit = np.abs(found[0] - found[1]).sum() + apart.high
    return np.maximum(estimate - most.high, 0 if second is None else -limit), np.minimum(estimate - least.low, limit)


def widen_certain_shares(table: pd.DataFrame, counted: Mapping[Any, pd.Series], confidence: float) -> bool:
    """A share of 0 or 1 is the same in every resample, however few it rests on, so give it Wilson's interval.

    `counted` has, for each row that is a share, the patients that it is a share of. Returns whether any was widened.
    """
    certain = [row for row in counted if _is_certain(table, row)]
    for row in certain:
        table.loc[row, ENDS] = wilson_interval(table.loc[row, "estimate"], counted[row].nunique(), confidence)
    return bool(certain)


def withdraw_certain_ranking(table: pd.DataFrame) -> None:
    """An AUROC of 0 or 1 is the same in every resample too, and has no such remedy."""
    if _is_certain(table, "auroc") and round(table.loc["auroc", "estimate"], 9) in (0, 1):
        table.loc[["auroc", "auprc"], ENDS] = np.nan


def _is_certain(table: pd.DataFrame, row: Any) -> bool:
    return table.loc[row, "high"] - table.loc[row, "low"] < 1e-9


def wilson_interval(rate: np.ndarray, count: np.ndarray, confidence: float) -> tuple[np.ndarray, np.ndarray]:
    """For a proportion. Unlike a bootstrap's, it has a width when the rate is 0 or 1."""
    pull = ndtri((1 + confidence) / 2) ** 2 / count
    centre, half = (rate + pull / 2) / (1 + pull), np.sqrt(pull * rate * (1 - rate) + pull**2 / 4) / (1 + pull)
    return np.clip(centre - half, 0, rate), np.clip(centre + half, rate, 1)
