"""Discrimination and calibration of the risk of an event within a horizon, over the steps at risk.

Tables are laid out as those of `risk_scores`, with a count of steps too. Where the trajectory has several events or
horizons, they lead the rows. A competing event is a control, and censoring is met by `censoring_weights`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from pyro_ehr.arguments import whole_number
from pyro_ehr.data import Cohort
from pyro_ehr.data.time import TOLERANCE, Duration, to_hours
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.evaluation.bootstrap import bootstrap
from pyro_ehr.evaluation.intervals import widen_certain_shares, withdraw_certain_ranking
from pyro_ehr.evaluation.overlap import count_seen, without_seen
from pyro_ehr.evaluation.pooled import SCORES, PooledScores
from pyro_ehr.evaluation.risk import BREAKDOWN_RESAMPLES, CONFIDENCE, RESAMPLES, chosen_times
from pyro_ehr.evaluation.steps import Steps, require_steps
from pyro_ehr.evaluation.targets import Target, Trajectory, one_target, stacked, targets
from pyro_ehr.evaluation.weighted import CALIBRATION_BINS, ratio

type Hours = Sequence[Duration | tuple[Duration, Duration]] | Literal["all"] | None
FIRST_BAND_STEPS = 3
_ROWS = pd.Index(SCORES, name="score")


def horizon_scores(
    trajectory: Trajectory,
    cohort: Cohort,
    *,
    horizon: Duration | None = None,
    event: str | None = None,
    resamples: int = RESAMPLES,
    confidence: float = CONFIDENCE,
    seed: int = 0,
) -> pd.DataFrame:
    """Score each step's risk against whether the event came first within the horizon; one row for each score.

    Args:
        trajectory: as from `Posterior.trajectory`, or any model's risks over (stay, time), with NaN for none.
        horizon, event: choose among the trajectory's, or say what a plain array's risks are for.
        resamples: 0 gives no intervals.

    `observed` is the share of steps that the event follows, and `expected` the mean risk.
    """
    scored, tables = without_seen(cohort, trajectory), {}
    for target in targets(trajectory, scored, horizon, event):
        tables[target] = _scores(Steps.of(target, scored).scorable(), resamples, confidence, seed)
    table = stacked(tables)
    require_steps(table["steps"].sum())
    return table.assign(**count_seen(cohort, trajectory))


def horizon_scores_by_hour(
    trajectory: Trajectory,
    cohort: Cohort,
    hours: Hours = None,
    *,
    horizon: Duration | None = None,
    event: str | None = None,
    resamples: int = BREAKDOWN_RESAMPLES,
    confidence: float = CONFIDENCE,
    seed: int = 0,
) -> pd.DataFrame:
    """`horizon_scores` for parts of the stay; rows (time, score).

    Args:
        hours: the ends of single steps, "all" for each step, or bands such as `[(0, "24h"), ("24h", None)]`, which
            hold their upper end. By default, bands that double in length.
    """
    cohort, tables = without_seen(cohort, trajectory), {}
    for target in targets(trajectory, cohort, horizon, event):
        at_risk = Steps.of(target, cohort)
        require_steps(len(at_risk))
        steps, rows = at_risk.scorable(), {}
        # An hour that was asked for gets its row even if it cannot be scored.
        times = np.unique(steps.time if hours is None and len(steps) else at_risk.time)
        for part in _parts(times, at_risk.length, hours):
            if isinstance(part, pd.Interval):
                inside = (steps.time > part.left + TOLERANCE) & (steps.time <= part.right + TOLERANCE)
            else:
                inside = steps.time == part
            rows[part] = _scores(steps.where(inside), resamples, confidence, seed)
        tables[target] = pd.concat(rows, names=["time"])
    table = stacked(tables)
    require_steps(table["steps"].sum())
    return table


def compare_horizon_risks(
    first: Trajectory,
    second: Trajectory,
    cohort: Cohort,
    *,
    horizon: Duration | None = None,
    event: str | None = None,
    resamples: int = RESAMPLES,
    confidence: float = CONFIDENCE,
    seed: int = 0,
) -> pd.DataFrame:
    """Two models at the steps where both give a risk: columns first, second, difference (first - second), low, high.

    Both are scored on each resample, as in `compare_risks`. A plain array as `second` is for the first's event and
    horizon.
    """
    cohort, tables = without_seen(cohort, first, second), {}
    for target in (found := targets(first, cohort, horizon, event)):
        if len(found) > 1 and not set(target.key) <= set(getattr(second, "dims", ())):
            raise SettingError(
                f"only the first model has several of {list(target.key)}; choose with horizon= or event="
            )
        rival = one_target(second, cohort, target.horizon, target.event)
        steps, others = (Steps.of(each, cohort).scorable() for each in _on_shared_steps(target, rival))
        table = pd.DataFrame(np.nan, _ROWS, ["first", "second", "difference", "low", "high"])
        if len(steps):
            table[:] = _compared(steps, others, resamples, confidence, seed)
        tables[target] = table.assign(**steps.counts())
    table = stacked(tables)
    require_steps(table["steps"].sum())
    return table


def horizon_reliability(
    trajectory: Trajectory,
    cohort: Cohort,
    *,
    horizon: Duration | None = None,
    event: str | None = None,
    bins: int = CALIBRATION_BINS,
    resamples: int = BREAKDOWN_RESAMPLES,
    confidence: float = CONFIDENCE,
    seed: int = 0,
) -> pd.DataFrame:
    """Steps in bins of rising risk: columns risk (the mean), event_rate, low, high, stays, steps and events.

    The bins expect equal numbers of events. With equal counts, most would lie far below any risk that is acted on.
    """
    bins, cohort = whole_number("bins", bins, 1), without_seen(cohort, trajectory)
    steps = Steps.of(one_target(trajectory, cohort, horizon, event), cohort).scorable()
    require_steps(len(steps))
    rising = np.sort(steps.risk)
    edges = rising[np.searchsorted(rising.cumsum(), rising.sum() * np.arange(1, bins) / bins)]
    number = np.unique(np.searchsorted(edges, steps.risk), return_inverse=True)[1]
    events, known = (steps.by_stay_and(number, values) for values in (steps.weight * steps.label, steps.weight))
    table = bootstrap(
        lambda weights: ratio(weights @ events, weights @ known), steps.patients, resamples, confidence, seed
    )
    parts = [steps.where(number == each) for each in table.index]
    widen_certain_shares(table, {each: part.patients for each, part in enumerate(parts)}, confidence)
    table.insert(0, "risk", [part.risk.mean() for part in parts])
    table = table.join(pd.DataFrame([part.counts() for part in parts]))
    return table.rename(columns={"estimate": "event_rate"}).rename_axis("bin")


def _scores(steps: Steps, resamples: int, confidence: float, seed: int) -> pd.DataFrame:
    if not len(steps):
        return pd.DataFrame(np.nan, _ROWS, ["estimate", "low", "high"]).assign(**steps.counts())
    table = bootstrap(PooledScores(steps), steps.patients, resamples, confidence, seed).set_axis(_ROWS)
    withdraw_certain_ranking(table)
    if widen_certain_shares(table, {"observed": steps.patients}, confidence):
        ends = table.loc["observed", ["low", "high"]].to_numpy()
        table.loc["observed_over_expected", ["low", "high"]] = ratio(ends, np.full(2, steps.risk.mean()))
    return table.assign(**steps.counts())


def _compared(steps: Steps, others: Steps, resamples: int, confidence: float, seed: int) -> np.ndarray:
    one, other, each_once = PooledScores(steps), PooledScores(others), np.ones((1, len(steps.patients)))
    gaps = bootstrap(lambda weights: one(weights) - other(weights), steps.patients, resamples, confidence, seed)
    return np.column_stack([one(each_once)[0], other(each_once)[0], gaps])


def _on_shared_steps(first: Target, second: Target) -> tuple[Target, Target]:
    # Rounded, since two programs need not compute the end of a 20-minute step alike.
    one, other = (each.risk.assign_coords(time=each.risk["time"].round(10)) for each in (first, second))
    if not one.get_index("time").isin(other.get_index("time")).any():
        raise DataError("the two models' steps never end at the same hour, so they cannot be compared")
    one, other = xr.align(one, other, join="inner")
    both = pd.notna(one.to_numpy()) & pd.notna(other.to_numpy())
    return replace(first, risk=one.where(both)), replace(second, risk=other.where(both))


def _parts(times: np.ndarray, step: float, hours: Any) -> list[float] | list[pd.Interval]:
    """The ends of single steps, or bands."""
    if hours is None:
        edges = FIRST_BAND_STEPS * step * 2.0 ** np.arange(32)
        edges = edges[(edges > times[0] - TOLERANCE) & (edges < times[-1] - TOLERANCE)]
        return list(pd.IntervalIndex.from_breaks([0, *edges, times[-1]]))
    paired = [isinstance(part, tuple | list) for part in hours] if isinstance(hours, list | tuple) else []
    if not any(paired):
        return list(chosen_times(times, hours))
    if not all(paired) or any(len(band) != 2 for band in hours):
        raise SettingError(f"hours must hold single hours or pairs (from, to), but not both: {hours!r}")
    bands = []
    for start, end in hours:
        left, right = (
            to_hours(start, "hours", allow_zero=True),
            np.inf if end in (None, np.inf) else to_hours(end, "hours"),
        )
        if left >= right:
            raise SettingError(f"the band of hours {(start, end)!r} must end after it starts")
        bands.append(pd.Interval(left, right))
    return bands
