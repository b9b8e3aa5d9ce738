"""Plots of what a model learned, and of how its training went."""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.special import expit, logit

from pyro_ehr.arguments import tails
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.evaluation.plots.style import (
    BAND,
    BLUE,
    REFERENCE,
    SIZE,
    TIME,
    VERMILLION,
    add_legend,
    as_percent,
    literal,
    name_ticks,
    prepared,
    size_for_rows,
    sized_figure,
)
from pyro_ehr.evaluation.targets import chosen

LOSSES = {"train_loss": ("Training", BLUE, "-"), "validation_loss": ("Validation", VERMILLION, "--")}


def plot_effect(
    parameters: xr.DataTree,
    name: str,
    *,
    baseline: float | None = None,
    event: str | None = None,
    interval: float = 0.9,
    label: str = "Model",
    color: str = BLUE,
    ax: Axes | None = None,
) -> Axes:
    """The risk as a feature or a numeric covariate holds each value, from `Posterior.parameters` or the checks.

    It is for a patient whose risk at the typical value is `baseline`, by default the training stays' event rate. After
    cross-validation each fold has a line and a band. For outcomes in time it is the odds ratio of the hazard of
    `event`, by default the first kind.
    """
    group = parameters.children.get("posterior") if isinstance(parameters, xr.DataTree) else None
    if group is None or "effect_curve" not in group.data_vars:
        raise DataError(
            "expected the `parameters` or `posterior_predictive` of a model with a Bayesian additive expert"
        )
    names, ends = group.indexes["curve"].tolist(), tails(interval)
    if name not in names:
        raise SettingError(f"there is no curve for {name!r}; choose from {names}")
    constants = parameters["constant_data"].to_dataset()
    curve = constants[["held", "typical", "unit"]].assign(change=group.to_dataset()["effect_curve"]).sel(curve=name)
    if "event" in curve.dims:
        if baseline is not None:
            raise SettingError("baseline= is for a label; for outcomes in time the curve is an odds ratio")
        curve = chosen(curve, None, event or curve["event"].to_numpy()[0])
    elif event is not None:
        raise SettingError("event= is for outcomes in time, and this model has a label")
    elif not 0 < (baseline := constants["event_rate"].mean().item() if baseline is None else baseline) < 1:
        raise SettingError(f"baseline must be a risk between 0 and 1, not {baseline!r}")
    folds = [curve.sel(fold=fold) for fold in curve["fold"]] if "fold" in curve.dims else [curve]
    ax = prepared(ax, "", "Risk")
    for fold in folds:
        # At the typical value there is no change, and so no doubt of it.
        values = np.append(fold["held"], fold["typical"])
        changes = np.c_[fold["change"].quantile([0.5, *ends], ["chain", "draw"]), np.zeros(3)]
        changes = changes[:, values.argsort()]
        middle, low, high = np.exp(changes) if baseline is None else expit(logit(baseline) + changes)
        ax.plot(np.sort(values), middle, color=color, label=label)
        ax.fill_between(np.sort(values), low, high, color=color, **BAND | {"alpha": BAND["alpha"] / len(folds) ** 0.5})
    ax.axhline(baseline or 1, label="At the typical value", **REFERENCE)
    (text, unit), style = literal([name, folds[0]["unit"].item()])
    ax.set_xlabel(f"{text} ({unit})" if unit else text, **style)
    ax.update_datalim([(values[0], 0)])
    ax.autoscale(axis="y")
    ax.set_ylim(bottom=0, auto=None)
    if baseline is None:
        (kind,), style = literal([curve["event"].item()])
        ax.set_ylabel(f"Odds ratio of the hazard of {kind}", **style)
    else:
        as_percent(ax.yaxis)
    add_legend(ax)
    return ax


def plot_correlation(diagnostics: xr.Dataset | xr.DataArray, *, ax: Axes | None = None) -> Axes:
    """MGP-MS's learned correlation between features, from `Results.diagnostics`."""
    matrix = _diagnostic(diagnostics, "correlation", ("feature", "other_feature"))
    ax = prepared(ax, "Feature", "Feature", size_for_matrix(len(matrix)))
    image = ax.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
    name_ticks(ax.yaxis, matrix["feature"].to_numpy())
    name_ticks(ax.xaxis, matrix["other_feature"].to_numpy(), rotation=90)
    ax.figure.colorbar(image, ax=ax, label="Correlation", shrink=0.7)
    return ax


def plot_attention(diagnostics: xr.Dataset | xr.DataArray, *, ax: Axes | None = None) -> Axes:
    """GRU-U's attention weights (eq. 21 of the VRNN paper) by feature and hour, from `Results.diagnostics`."""
    weights = _diagnostic(diagnostics, "attention", ("feature", "time"))
    ax = prepared(ax, TIME, "Feature", size_for_rows(len(weights)))
    # A step is named by its end.
    edges = np.concatenate([[0], weights["time"].to_numpy()])
    image = ax.pcolormesh(edges, np.arange(len(weights) + 1) - 0.5, weights.to_numpy(), cmap="cividis")
    name_ticks(ax.yaxis, weights["feature"].to_numpy())
    ax.set_ylim(len(weights) - 0.5, -0.5)
    ax.figure.colorbar(image, ax=ax, label="Mean attention weight")
    return ax


def plot_history(history: pd.DataFrame, *, figure: Figure | None = None) -> np.ndarray:
    """Loss by epoch, with a line for each fold. Stages have different losses, so each gets its own axes."""
    if history.empty:
        raise DataError(
            "the history is empty: only `fit` records one, and a hand-written SVI loop keeps its own losses"
        )
    stages = history.groupby("stage", sort=False)
    figure = sized_figure(figure, (max(SIZE[0], 3.6 * len(stages)), 3.4))
    axes = figure.subplots(1, len(stages), squeeze=False)[0]
    for ax, (stage, rows) in zip(axes, stages, strict=True):
        (title,), style = literal([stage])
        prepared(ax, "Epoch", "Loss").set_title(f"Stage: {title}", size="medium", **style)
        for _, fold in rows.groupby("fold") if "fold" in rows else [(None, rows)]:
            for column, (label, color, line) in LOSSES.items():
                if fold[column].notna().any():
                    ax.plot(fold["epoch"], fold[column], color=color, linestyle=line, marker=".", label=label)
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        add_legend(ax)
    return axes


def size_for_matrix(rows: int) -> tuple[float, float]:
    side = size_for_rows(rows)[1] + 1.5
    return side + 1.2, side


def _diagnostic(diagnostics: xr.Dataset | xr.DataArray, name: str, dims: tuple[str, str]) -> xr.DataArray:
    array = diagnostics.get(name) if isinstance(diagnostics, xr.Dataset) else diagnostics
    if array is None or set(array.dims) != set(dims):
        raise DataError(f"these diagnostics have no {name} over ({', '.join(dims)}); not every model gives it")
    return array.transpose(*dims)
