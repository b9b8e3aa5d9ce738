"""How well hidden measurements are recovered, and whether the stated uncertainty is honest."""

from itertools import pairwise
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pyro_ehr.errors import SettingError
from pyro_ehr.evaluation.cases import require_fraction
from pyro_ehr.evaluation.cells import Checks, all_cells, as_cells, scale_of, share_inside

GAP_EDGES = (1, 2, 4, 8, 24)
NEVER_SEEN = "none before"


def imputation_scores(
    checks: Checks, by: Literal["feature", "gap"] | None = None, *, standardise: bool = True
) -> pd.DataFrame:
    """Scores of the hidden measurements: one row "all", one for each feature, or one for each `gap`, the hours since
    the feature's last visible measurement.

    Args:
        checks: the tree from `Posterior.posterior_predictive`, or its `cell_scores` to set intervals and resolutions.
        standardise: measure each feature in its standard deviations. False, with by="feature", keeps the user's units.

    Columns:
        cells, wild: the count of the values scored, and of those left out as too far from all others.
        mae, rmse: the errors of the median draw.
        crps, log_score: means of the cells' scores.
        normalised_crps: CSDI's figure, the summed standardised CRPS over the summed absolute standardised targets.
        pit_distance: the Kolmogorov-Smirnov distance of the PIT values from uniform.
        coverage_90: the share inside the closed 90% interval, which ties push above 0.9 even for a calibrated model.
        adjusted_coverage_90: the same with ties shared out, so that 0.9 is right for discrete features too.
        width_90: the interval's mean width. The last three are given for 50% as well.
    """
    if by not in (None, "feature", "gap"):
        raise SettingError(f"by must be 'feature', 'gap' or None, not {by!r}")
    if not standardise and by != "feature":
        raise SettingError("features differ in their units, so standardise=False needs by='feature'")
    cells = all_cells(checks)
    if by is None:
        rows = {"all": _summary(cells, standardise)}
    else:
        groups = cells.groupby(cells["feature"] if by == "feature" else _gaps(cells["hours_since_last"]), observed=True)
        rows = {name: _summary(part, standardise) for name, part in groups if not part["wild"].all()}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(by)


def coverage_curve(checks: Checks, intervals: ArrayLike | None = None, *, feature: str | None = None) -> pd.Series:
    """The share of hidden measurements inside each central interval, with ties shared out."""
    levels = np.arange(1, 20) / 20 if intervals is None else np.atleast_1d(np.asarray(intervals, float))
    require_fraction(levels, "intervals")
    cells = as_cells(checks, feature)
    shares = [share_inside(cells, level).mean() for level in levels]
    return pd.Series(shares, pd.Index(levels, name="interval"), name="coverage")


def error_uncertainty_correlation(checks: Checks, per: Literal["stay", "cell"] = "stay") -> pd.Series:
    """Whether the model knows when it is wrong: pearson, spearman, and the count of stays or cells.

    Section VI-B of the VRNN paper gives Pearson's correlation between each record's mean absolute error and its mean
    uncertainty. One mistyped value can decide that, so the rank correlation stands beside it.
    """
    if per not in ("stay", "cell"):
        raise SettingError(f"per must be 'stay' or 'cell', not {per!r}")
    cells = as_cells(checks)
    pairs = error_and_uncertainty(cells)
    if per == "stay":
        pairs = pairs.groupby(cells["stay"], sort=False).mean()
    defined = len(pairs) > 2 and (pairs.std() > 1e-9 * pairs.mean()).all()
    correlations = {method: pairs.corr(method).iloc[0, 1] if defined else np.nan for method in ("pearson", "spearman")}
    return pd.Series(correlations | {"count": len(pairs)}, name=per)


def error_and_uncertainty(cells: pd.DataFrame) -> pd.DataFrame:
    """Each cell's absolute error and uncertainty, in its feature's standard deviations."""
    return cells[["error", "uncertainty"]].abs().div(scale_of(cells), axis=0)


def _summary(cells: pd.DataFrame, standardise: bool) -> dict[str, float]:
    cells, wild = as_cells(cells), int(cells["wild"].sum())
    scale = scale_of(cells)
    unit = scale if standardise else 1.0
    targets = ((cells["observed"] - cells["feature_mean"]).abs() / scale).sum()
    scores = {
        "cells": len(cells),
        "wild": wild,
        "mae": (cells["error"] / unit).abs().mean(),
        "rmse": np.sqrt(((cells["error"] / unit) ** 2).mean()),
        "crps": (cells["crps"] / unit).mean(),
        "normalised_crps": (cells["crps"] / scale).sum() / targets if targets > 0 else np.nan,
        "log_score": (cells["log_score"] + np.log(unit)).mean(skipna=False),
        "pit_distance": _distance_from_uniform(cells["pit"]),
    }
    for name in cells.filter(regex="coverage_|width_").columns:
        scores[name] = (cells[name] / unit if name.startswith("width_") else cells[name]).mean()
    return scores


def _distance_from_uniform(pit: pd.Series) -> float:
    """Kolmogorov and Smirnov's: the widest gap between the empirical distribution function and the diagonal."""
    step_middles = (np.arange(len(pit)) + 0.5) / len(pit)
    return np.abs(np.sort(pit) - step_middles).max() + 0.5 / len(pit)


def _gaps(hours: pd.Series) -> pd.Series:
    between = [f"over {low} to {high} h" for low, high in pairwise(GAP_EDGES)]
    names = [f"up to {GAP_EDGES[0]} h", *between, f"over {GAP_EDGES[-1]} h"]
    gaps = pd.cut(hours.round(4), [-np.inf, *GAP_EDGES, np.inf], labels=names)
    return gaps.cat.add_categories(NEVER_SEEN).fillna(NEVER_SEEN)
