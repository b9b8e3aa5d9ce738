"""Scoring each hidden measurement against its predictive draws."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.evaluation.cases import require_fraction

# The tree from `Posterior.posterior_predictive`, or the table that `cell_scores` made of it.
type Checks = xr.DataTree | pd.DataFrame

INTERVALS = (0.5, 0.9)
CRPS_QUANTILES = np.arange(1, 20) / 20
# A draw in float32 that stands for the recorded value differs from it by a rounding error.
TIE_TOLERANCE = 1e-6
# A wild value lies this many standard deviations out, and this many times as far as its feature's next value.
WILD_DEVIATIONS, WILD_RATIO = 8, 3
# Few enough for their draws to stay in the processor's cache.
CELLS_AT_ONCE = 2000


def cell_scores(
    checks: xr.DataTree,
    *,
    intervals: Sequence[float] = INTERVALS,
    resolution: Mapping[str, float] | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """One row for each hidden measurement, in the user's units.

    Args:
        intervals: the central intervals to score; 0.9 gives the columns coverage_90, adjusted_coverage_90 and width_90.
        resolution: for features recorded in whole steps, the step, such as {"GCS": 1}. A draw that would be recorded as
            the observed value then ties with it. Without it, only equal values tie.

    Beside stay, time, feature, hours_since_last, feature_mean, feature_sd and observed, the columns are:
        wild: whether the value is too far from all others to be a measurement. Scores and plots leave those out.
        error: the median draw less the observed value.
        uncertainty: half the width of the central 68% interval; for a normal distribution, its standard deviation.
        crps: twice the pinball loss, averaged over the quantiles 0.05, 0.10 ... 0.95.
        log_score: the log of the mean predictive density; NaN for a tree with no `log_likelihood`.
        pit_low, pit_high, pit: the span of the observed value's rank among the draws, as a fraction, and a uniform draw
            from it. `pit` is exactly uniform for a calibrated model, whatever the ties and the number of draws.
    """
    require_fraction(intervals, "intervals")
    if hidden_count(checks) == 0:
        raise DataError("the checks hold no hidden measurements; raise hold_out, or use more stays")
    observed = checks["observed_data"]["measurement"]
    cells = pd.DataFrame(
        {name: observed[name].to_numpy() for name in ("stay", "time", "feature")}
        | {
            name: checks["constant_data"][name].to_numpy()
            for name in ("hours_since_last", "feature_mean", "feature_sd")
        }
        | {"observed": observed.to_numpy().astype(float)}
    ).rename_axis("cell")
    truth, cells["wild"] = cells["observed"].to_numpy(), _wild(cells)
    slack = np.maximum(_half_steps(cells["feature"], resolution or {}), TIE_TOLERANCE * np.abs(truth))

    draws, densities = _draws(checks, "posterior_predictive"), _draws(checks, "log_likelihood")
    if draws is None:
        raise DataError("the checks have no posterior_predictive draws of the measurements")
    if (wrong := ~np.isfinite(draws).all(1) | ~np.isfinite(truth)).any():
        raise DataError(f"a hidden value of {cells['feature'][wrong].iloc[0]!r}, or a draw for it, is not finite")
    blocks = []
    for start in range(0, len(cells), CELLS_AT_ONCE):
        rows = slice(start, start + CELLS_AT_ONCE)
        block = _against_draws(draws[rows], truth[rows], slack[rows], intervals)
        log_score = np.full(len(truth[rows]), np.nan) if densities is None else _log_mean_exp(densities[rows])
        blocks.append(block | {"log_score": log_score})
    cells = cells.assign(**{name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]})
    return cells.assign(pit=np.random.default_rng(seed).uniform(cells["pit_low"], cells["pit_high"]))


def all_cells(checks: Checks) -> pd.DataFrame:
    return checks if isinstance(checks, pd.DataFrame) else cell_scores(checks)


def as_cells(checks: Checks, feature: str | None = None) -> pd.DataFrame:
    """The scored cells that are not wild, of all features or of one."""
    cells = all_cells(checks)
    cells = cells[~cells["wild"]]
    if feature is None:
        return cells
    if not (chosen := cells["feature"] == feature).any():
        raise SettingError(f"no measurement of {feature!r} is hidden; those hidden are {sorted(set(cells['feature']))}")
    return cells[chosen]


def hidden_count(checks: xr.DataTree) -> int:
    if not isinstance(checks, xr.DataTree) or "observed_data" not in checks.children:
        raise DataError("expected the checks that Posterior.posterior_predictive gives")
    return checks["observed_data"].sizes.get("cell", 0)


def scale_of(cells: pd.DataFrame) -> pd.Series:
    """What each cell's errors are divided by: its feature's standard deviation, or 1 for a constant feature."""
    return cells["feature_sd"].astype(float).where(cells["feature_sd"] > 0, 1.0)


def share_inside(cells: pd.DataFrame | Mapping[str, np.ndarray], interval: float) -> np.ndarray:
    """The chance that each cell's `pit` falls in the central interval: coverage with ties shared out."""
    low, high = np.asarray(cells["pit_low"]), np.asarray(cells["pit_high"])
    ends = (1 - interval) / 2, (1 + interval) / 2
    return (high.clip(*ends) - low.clip(*ends)) / (high - low)


def _wild(cells: pd.DataFrame) -> pd.Series:
    """From the observed values alone, so that every model is scored on the same cells."""
    far = (cells["observed"] - cells["feature_mean"]).abs() / scale_of(cells)
    far = far.sort_values()
    rising = far.groupby(cells["feature"])
    outer = rising.cumcount(ascending=False) < rising.transform("size") // 50 + 2
    apart = outer & (far > WILD_DEVIATIONS) & (far > WILD_RATIO * rising.shift(fill_value=0))
    return apart.groupby(cells["feature"]).cummax().sort_index()


def _against_draws(
    draws: np.ndarray, truth: np.ndarray, slack: np.ndarray, intervals: Sequence[float]
) -> dict[str, np.ndarray]:
    """Score truth [cell] against draws [cell, draw]. A draw within `slack` [cell] of the truth ties with it."""
    ordered, count = np.sort(draws.astype(float, order="C")), draws.shape[1]

    def at(positions: np.ndarray) -> np.ndarray:
        # np.quantile would partition the draws again for every set of levels.
        positions = positions.clip(0, count - 1)
        below, above = ordered[:, np.floor(positions).astype(int)], ordered[:, np.ceil(positions).astype(int)]
        return below + (above - below) * (positions % 1)

    def central(interval: float) -> np.ndarray:
        # A new value falls below the k-th of n draws with chance k / (n + 1). NumPy's default rule would make a
        # calibrated 90% interval from 100 draws cover 88%.
        return at(np.array([1 - interval, 1 + interval]) / 2 * (count + 1) - 1).T

    miss = truth[:, None] - at(CRPS_QUANTILES * (count - 1))
    table = {
        "error": at(np.array([(count - 1) / 2]))[:, 0] - truth,
        "uncertainty": np.ptp(central(0.6827), axis=0) / 2,
        "crps": 2 * (miss * (CRPS_QUANTILES - (miss < 0))).mean(1),
        "pit_low": (ordered < (truth - slack)[:, None]).sum(1) / (count + 1),
        "pit_high": ((ordered <= (truth + slack)[:, None]).sum(1) + 1) / (count + 1),
    }
    for interval in intervals:
        (low, high), percent = central(interval), f"{100 * interval:g}"
        table[f"coverage_{percent}"] = (low <= truth + slack) & (truth - slack <= high)
        table[f"adjusted_coverage_{percent}"] = share_inside(table, interval)
        table[f"width_{percent}"] = high - low
    return table


def _log_mean_exp(logs: np.ndarray) -> np.ndarray:
    """Along the last axis. SciPy's `logsumexp` takes several times as long."""
    peak = np.nan_to_num(logs.max(-1))
    with np.errstate(divide="ignore"):
        return np.log(np.exp(logs - peak[:, None]).mean(-1), dtype=float) + peak


def _draws(checks: xr.DataTree, group: str) -> np.ndarray | None:
    """[cell, draw], with the chains joined."""
    if group not in checks.children or "measurement" not in checks[group]:
        return None
    values = checks[group]["measurement"].transpose(..., "cell").to_numpy()
    return values.reshape(-1, values.shape[-1]).T


def _half_steps(features: pd.Series, resolution: Mapping[str, float]) -> np.ndarray:
    hidden = set(features.unique())
    for name, step in resolution.items():
        if name not in hidden:
            raise SettingError(f"resolution names {name!r}, but the hidden features are {sorted(hidden)}")
        if not 0 < step < np.inf:
            raise SettingError(f"the resolution of {name!r} must be a positive number, not {step}")
    return pd.Series(resolution, dtype=float).reindex(features, fill_value=0).to_numpy() / 2
