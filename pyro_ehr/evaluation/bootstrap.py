"""Percentile intervals from resampling patients."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from pyro_ehr.arguments import whole_number
from pyro_ehr.evaluation.cases import require_fraction

# Weights in one block of resamples: few enough to stay in the processor's cache, whatever the cohort's size.
BLOCK = 100_000
# A score that fewer resamples than this define rests on a few stays, and an interval from the rest would mislead.
LEAST_DEFINED = 0.9


def bootstrap(
    statistic: Callable[[np.ndarray], np.ndarray], patients: pd.Series, resamples: int, confidence: float, seed: int
) -> pd.DataFrame:
    """Columns estimate, low and high, with a row for each value of the statistic.

    A resample draws patients with replacement, each with all of their stays. It is handed over as the number of times
    that each stay was drawn, so `statistic` maps weights [resample, stay] to values [resample, value].
    """
    require_fraction(confidence, "confidence")
    resamples = whole_number("resamples", resamples, 0)
    patient, distinct = pd.factorize(patients)
    count = len(distinct)
    table = pd.DataFrame({"estimate": statistic(np.ones((1, len(patient))))[0], "low": np.nan, "high": np.nan})
    if resamples == 0 or count == 1:
        return table

    rng, rows, blocks = np.random.default_rng(seed), max(1, BLOCK // len(patient)), []
    for start in range(0, resamples, rows):
        size = min(rows, resamples - start)
        drawn = rng.integers(count, size=(size, count)) + count * np.arange(size)[:, None]
        times_drawn = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)
        blocks.append(statistic(times_drawn.take(patient, axis=1).astype(float)))
    values = np.concatenate(blocks)
    if (defined := np.isfinite(values).mean(0) >= LEAST_DEFINED).any():
        tails = [(1 - confidence) / 2, (1 + confidence) / 2]
        table.loc[defined, ["low", "high"]] = np.nanquantile(values[:, defined], tails, axis=0).T
        # With few resamples, or a low confidence, both percentiles may fall on one side of the estimate.
        table["low"], table["high"] = (
            np.minimum(table["low"], table["estimate"]),
            np.maximum(table["high"], table["estimate"]),
        )
    return table
