"""Plots for outcomes in time: alarms, calibration at a horizon, and cumulative incidence."""

from collections.abc import Hashable
from itertools import cycle

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from pyro_ehr.arguments import tails
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.evaluation.names import ALARM_SCORES
from pyro_ehr.evaluation.plots.risk import draw_reliability, rows_of
from pyro_ehr.evaluation.plots.stay import of_stay
from pyro_ehr.evaluation.plots.style import (
    BAND,
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    TIME,
    VERMILLION,
    add_legend,
    as_percent,
    literal,
    prepared,
)
from pyro_ehr.evaluation.targets import chosen

EVENT_COLORS = (BLUE, VERMILLION, GREEN, ORANGE, GREY)
MOST_THRESHOLDS = 6
# Small percentages have long labels.
MOST_TICKS = 6
CURVE_GROUPS = {"posterior_predictive": "Replicated", "prior_predictive": "Prior"}


def plot_alarm_curve(
    curve: pd.DataFrame,
    score: str = "sensitivity",
    *,
    label: str = "Model",
    color: str = BLUE,
    ax: Axes | None = None,
) -> Axes:
    """One score from `alarm_curve` against the false alarms. The first model on the axes has some thresholds named."""
    if "threshold" not in curve.index.names:
        raise DataError("expected the table from alarm_curve")
    rows, cost = rows_of(curve, score), rows_of(curve, "false_alarms_per_day")["estimate"]
    is_first = ax is None or not ax.has_data()
    ax = prepared(ax, ALARM_SCORES["false_alarms_per_day"][0], ALARM_SCORES[score][0])
    ax.fill_between(cost, rows["low"], rows["high"], color=color, **BAND)
    ax.plot(cost, rows["estimate"], color=color, label=label)
    if is_first:
        points = pd.DataFrame({"x": cost, "y": rows["estimate"]}).dropna()
        points = points.iloc[:: min(-1, len(points) // -MOST_THRESHOLDS)]
        ax.plot(points["x"], points["y"], "o", markersize=4, color=color, label="Threshold")
        beside = (6, 2) if score == "precision" else (5, -9)
        for threshold, x, y in points.itertuples():
            percent = float(f"{100 * threshold:.2g}")
            ax.annotate(f"{percent:g}%", (x, y), beside, textcoords="offset points", size="small")
    ax.autoscale()
    ax.set_xlim(left=0)
    ax.set_ylim(bottom=0)
    if score in ("sensitivity", "precision"):
        as_percent(ax.yaxis)
    add_legend(ax, loc="upper right" if score == "precision" else "lower right")
    return ax


def plot_horizon_reliability(
    table: pd.DataFrame, *, label: str = "Model", color: str = BLUE, ax: Axes | None = None
) -> Axes:
    """The table from `horizon_reliability`: the event rate against the mean risk in each bin."""
    if not isinstance(table, pd.DataFrame) or "event_rate" not in table:
        raise DataError("expected the table from horizon_reliability")
    ax = draw_reliability(table, label, color, ax)
    ax.locator_params(nbins=MOST_TICKS)
    return ax


def plot_event_curves(
    checks: xr.DataTree,
    *,
    event: str | None = None,
    group: str = "posterior_predictive",
    interval: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """Each event's observed cumulative incidence, over the band of its replicates from `group` of the checks."""
    if group not in CURVE_GROUPS:
        raise SettingError(f"group must be one of {list(CURVE_GROUPS)}, not {group!r}")
    if not has_event_curves(checks, group):
        raise DataError(f"expected checks with `event_curve` in observed_data and {group}, as a timed model gives")
    observed, drawn = (_by_event(checks[name].to_dataset(), event) for name in ("observed_data", group))
    names, style = literal(observed["event"].to_numpy())
    ax = prepared(ax, TIME, "Stays that have had the event")
    for kind, name, color in zip(observed["event"].to_numpy(), names, cycle(EVENT_COLORS)):
        seen, draws = (part["event_curve"].sel(event=kind) for part in (observed, drawn))
        low, high = draws.quantile(tails(interval), [dim for dim in draws.dims if dim != "hour"], skipna=False)
        band = f"{CURVE_GROUPS[group]}, {100 * interval:g}%"
        ax.plot(seen["hour"], seen, color=color, label=f"Observed: {name}")
        ax.fill_between(draws["hour"], low, high, color=color, label=f"{band}: {name}", **BAND)
    return _finished(ax, style)


def has_event_curves(checks: xr.DataTree, group: str = "posterior_predictive") -> bool:
    groups = checks.children if isinstance(checks, xr.DataTree) else {}
    return all(name in groups and "event_curve" in groups[name].data_vars for name in ("observed_data", group))


def plot_incidence(incidence: xr.Dataset, stay: Hashable, *, event: str | None = None, ax: Axes | None = None) -> Axes:
    """One stay's chance that each event has come first, by the hours ahead, from `Posterior.incidence`."""
    curves = _by_event(of_stay(incidence, stay, "incidence", "ahead"), event)
    if curves["risk"].isnull().all():
        raise DataError(f"stay {stay!r} is not at risk at that hour, so it has no incidence")
    names, style = literal(curves["event"].to_numpy())
    ax = prepared(ax, f"Hours after hour {curves['hour'].item():g}", "Chance of having had the event")
    for place, (name, color) in enumerate(zip(names, cycle(EVENT_COLORS))):
        ahead, risk, low, high = (
            np.append(0, curves.isel(event=place)[part]) for part in ("ahead", "risk", "low", "high")
        )
        ax.plot(ahead, risk, color=color, label=f"Risk of {name}")
        ax.fill_between(ahead, low, high, color=color, **BAND)
    return _finished(ax, style)


def _by_event(result: xr.Dataset, event: str | None) -> xr.Dataset:
    result = chosen(result, None, event)
    return result if "event" in result.dims else result.expand_dims("event")


def _finished(ax: Axes, style: dict) -> Axes:
    ax.set_xlim(left=0)
    ax.set_ylim(bottom=0)
    as_percent(ax.yaxis)
    add_legend(ax, style=style)
    return ax
