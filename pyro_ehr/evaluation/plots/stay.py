"""One stay: its measurements, what the model fills in between them, and its risk."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyro_ehr.data import Cohort
from pyro_ehr.data.time import Duration
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.evaluation.cells import hidden_count
from pyro_ehr.evaluation.plots.style import (
    BAND,
    BLUE,
    GREEN,
    GREY,
    TIME,
    VERMILLION,
    as_percent,
    literal,
    prepared,
    sized_figure,
)
from pyro_ehr.evaluation.targets import chosen

MOST_FEATURES = 8


def plot_stay(
    imputation: xr.Dataset,
    stay: Hashable,
    *,
    trajectory: xr.Dataset | None = None,
    checks: xr.DataTree | None = None,
    features: Sequence[str] | None = None,
    cohort: Cohort | None = None,
    horizon: Duration | None = None,
    figure: Figure | None = None,
) -> np.ndarray:
    """A panel for each feature, and one for each event's risk if there is a trajectory; returns their axes.

    Args:
        imputation: as from `Posterior.impute` or `forecast`.
        checks: its hidden values are marked. They test the bands only if the imputation was made without them.
        features: by default, the eight that this stay has most measurements of.
        cohort: the stay's onset in it is marked.
        horizon: which of a timed trajectory's to draw; by default the shortest.
    """
    record = of_stay(imputation, stay, "imputation")
    risks = [] if trajectory is None else _risks(of_stay(trajectory, stay, "trajectory"), horizon)
    onset = _onset(cohort, stay)
    names = _chosen_features(record, features)
    hidden = _hidden_values(checks, stay)
    panels = len(names) + len(risks)
    figure = sized_figure(figure, (8.0, 1.1 + 1.2 * panels))
    axes = figure.subplots(panels, sharex=True, squeeze=False)[:, 0]

    for ax, name in zip(axes, names, strict=False):
        series = record.sel(feature=name)
        _draw_band(prepared(ax, "", ""), series, "value", BLUE, "Imputed")
        seen = series["observed"].to_numpy().astype(bool)
        ax.plot(series["time"][seen], series["value"][seen], "o", markersize=3.5, color="black", label="Measured")
        if checks is not None:
            truth = hidden[hidden["feature"] == name]
            ax.plot(truth["time"], truth["value"], "X", markersize=7, color=VERMILLION, label="Hidden from the model")
        (title,), style = literal([name])
        ax.set_title(title, loc="left", size="medium", pad=2, **style)
    for ax, risk in zip(axes[len(names) :], risks, strict=True):
        _draw_band(prepared(ax, "", ""), risk, "risk", GREEN, "Risk")
        title, style = "Predicted risk", {}
        if "horizon" in risk.coords:
            (event,), style = literal([risk["event"].item()])
            title = f"Risk of {event} within {risk['horizon'].item():g} h"
        ax.set_title(title, loc="left", size="medium", pad=2, **style)
        ax.set_ylim(bottom=0)
        as_percent(ax.yaxis)
    (event,), style = literal([onset[0] if onset else ""])
    for ax in axes if onset else []:
        ax.axvline(onset[1], color=GREY, linestyle="--", label=f"Onset of {event}")
    axes[-1].set_xlabel(TIME)
    figure.supylabel("Value, in the feature's own units", size="medium")
    legend = figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    for text in legend.texts:
        text.set(**style)
    return axes


def _risks(trajectory: xr.Dataset, horizon: Duration | None) -> list[xr.Dataset]:
    """One for each event."""
    if "horizon" not in trajectory.coords:
        return [trajectory]
    trajectory = chosen(trajectory, trajectory["horizon"].min().item() if horizon is None else horizon, None)
    return [chosen(trajectory, None, event) for event in np.atleast_1d(trajectory["event"])]


def _onset(cohort: Cohort | None, stay: Hashable) -> list:
    """The event and its hour, or nothing."""
    onsets = None if cohort is None else cohort.select([stay]).onsets
    return [] if onsets is None else onsets.dropna()[["event", "time"]].to_numpy().ravel().tolist()


def _draw_band(ax: Axes, series: xr.Dataset, centre: str, color: str, label: str) -> None:
    interval = series.attrs.get("interval")
    band = "Interval" if interval is None else f"{100 * interval:g}% interval"
    ax.plot(series["time"], series[centre], color=color, label=label)
    ax.fill_between(series["time"], series["low"], series["high"], color=color, label=band, **BAND)


def of_stay(result: xr.Dataset, stay: Hashable, what: str, along: str = "time") -> xr.Dataset:
    if not isinstance(result, xr.Dataset) or not {"stay", along, "low", "high"} <= set(result.variables):
        raise DataError(f"the {what} must be a Dataset over (stay, {along}), as a Posterior gives")
    stays = result.get_index("stay")
    if stay not in stays:
        raise DataError(f"the {what} has no stay {stay!r}; its first is {stays[:1].tolist()[0]!r}")
    return result.isel(stay=stays.get_loc(stay))


def _chosen_features(record: xr.Dataset, features: Sequence[str] | None) -> list[str]:
    counts = record["observed"].sum("time").to_series()
    if features is None:
        return list(counts.index[counts.rank(method="first", ascending=False) <= MOST_FEATURES])
    names = [features] if isinstance(features, str) else list(features)
    if not names or not set(names) <= set(counts.index):
        raise SettingError(f"features={features!r} must be among {list(counts.index)}")
    return names


def _hidden_values(checks: xr.DataTree | None, stay: Hashable) -> pd.DataFrame:
    if checks is None or hidden_count(checks) == 0:
        return pd.DataFrame(columns=["time", "feature", "value"])
    cells = checks["observed_data"]["measurement"].to_dataframe("value")
    return cells[cells["stay"] == stay]
