"""Plots of risks against outcomes. Those with `label` and `color` can draw several models on one pair of axes."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pyro_ehr.data import Cohort
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.evaluation.cases import Risk, labelled_cases
from pyro_ehr.evaluation.curves import reliability
from pyro_ehr.evaluation.names import HORIZON_SCORES, RISK_SCORES, band_name
from pyro_ehr.evaluation.plots.style import (
    BAND,
    BLUE,
    GREY,
    REFERENCE,
    TIME,
    add_legend,
    as_percent,
    name_ticks,
    prepared,
    size_for_rows,
)
from pyro_ehr.evaluation.weighted import CALIBRATION_BINS

WHOLE_RANGE = (-0.01, 1.01)
MOST_COUNTS = 7
SCORE_NAMES = HORIZON_SCORES | RISK_SCORES


def plot_roc(risk: Risk, cohort: Cohort, *, label: str = "Model", color: str = BLUE, ax: Axes | None = None) -> Axes:
    """Sensitivity against the false alarm rate, over all thresholds."""
    hits, false_alarms = _flag_counts(risk, cohort)
    ax = prepared(ax, "Stays without the event that are flagged", "Events that are flagged (sensitivity)")
    ax.plot(false_alarms / false_alarms[-1], hits / hits[-1], color=color, label=label)
    ax.plot([0, 1], [0, 1], label="Guessing", **REFERENCE)
    return _finished(ax, WHOLE_RANGE, "lower right")


def plot_precision_recall(
    risk: Risk, cohort: Cohort, *, label: str = "Model", color: str = BLUE, ax: Axes | None = None
) -> Axes:
    """Precision against sensitivity, as the steps whose area is `auprc`."""
    hits, false_alarms = _flag_counts(risk, cohort)
    precision = np.append(1, hits[1:] / (hits + false_alarms)[1:])
    ax = prepared(ax, "Events that are flagged (sensitivity)", "Flags that are right (precision)")
    ax.step(hits / hits[-1], precision, where="pre", color=color, label=label)
    ax.axhline(precision[-1], label="Guessing", **REFERENCE)
    return _finished(ax, WHOLE_RANGE, "upper right")


def plot_reliability(
    risk: Risk,
    cohort: Cohort,
    *,
    bins: int = CALIBRATION_BINS,
    label: str = "Model",
    color: str = BLUE,
    ax: Axes | None = None,
) -> Axes:
    """The event rate against the mean risk in bins of equal count, with 95% intervals."""
    return draw_reliability(reliability(risk, cohort, bins=bins), label, color, ax)


def draw_reliability(table: pd.DataFrame, label: str, color: str, ax: Axes | None) -> Axes:
    drawn_before = ax.get_xlim()[1] if ax is not None and ax.has_data() else 0.0
    ax = prepared(ax, "Predicted risk", "Observed event rate")
    errors = table[["low", "high"]].sub(table["event_rate"], axis=0).abs().to_numpy().T
    ax.errorbar(table["risk"], table["event_rate"], errors, fmt="o-", markersize=4, color=color, label=label)
    ax.plot([0, 1], [0, 1], label="Perfect calibration", **REFERENCE)
    top = max(drawn_before, min(1.01, 1.05 * table[["risk", "event_rate", "high"]].max().max()))
    return _finished(ax, (-0.01 * top, top), "upper left")


def plot_decision_curve(
    curve: pd.DataFrame, *, label: str = "Model", color: str = BLUE, ax: Axes | None = None
) -> Axes:
    """The table from `decision_curve`, beside flagging every stay and flagging none."""
    ax = prepared(ax, "Risk at which a stay is flagged", "Net benefit (events caught per stay)")
    ax.fill_between(curve.index, curve["low"], curve["high"], color=color, **BAND)
    ax.plot(curve["net_benefit"], color=color, label=label)
    ax.plot(curve["flag_all"], label="Flag every stay", **REFERENCE)
    ax.axhline(0, color=GREY, linestyle=":", linewidth=1, label="Flag none")
    top = max(curve.max().max(), 0.01)
    ax.set_ylim(-0.25 * top, 1.1 * top)
    as_percent(ax.xaxis)
    add_legend(ax, loc="upper right")
    return ax


def plot_scores_by_hour(
    table: pd.DataFrame, score: str = "auroc", *, label: str = "Model", color: str = BLUE, ax: Axes | None = None
) -> Axes:
    """One score from `risk_scores_by_hour` or `horizon_scores_by_hour`, with its stays and events along the top.

    Bands of hours are evenly spaced, whatever their lengths.
    """
    rows = rows_of(table, score)
    ax = prepared(ax, TIME, SCORE_NAMES[score][0])
    if isinstance(rows.index, pd.IntervalIndex):
        ax.set_xticks(range(len(rows)), map(band_name, rows.index), size="small", rotation=30 * (len(rows) > 6))
        rows = rows.reset_index(drop=True)
    if score == "observed_over_expected":
        ax.axhline(1, **REFERENCE)
    ax.fill_between(rows.index, rows["low"], rows["high"], color=color, **BAND)
    ax.plot(rows["estimate"], "o-", markersize=4, color=color, label=label)
    if ax.child_axes:
        add_legend(ax)
    else:
        # Counted back from the last hour, where the counts are smallest and matter most.
        shown = rows.iloc[:: len(rows) // -MOST_COUNTS]
        counts = ax.secondary_xaxis("top")
        counts.set_xticks(shown.index, [f"{row.stays:,}\n{row.events:,}" for row in shown.itertuples()], size="small")
        counts.set_xlabel("Stays (above) and events (below)", size="small")
    return ax


def plot_scores_by_subgroup(table: pd.DataFrame, score: str = "auroc", *, ax: Axes | None = None) -> Axes:
    """One score from `risk_scores_by_subgroup`, with each group's interval."""
    rows = rows_of(table, score)
    ax = prepared(ax, RISK_SCORES[score][0], "Group", size_for_rows(len(rows)))
    ax.hlines(np.arange(len(rows)), rows["low"], rows["high"], color=BLUE)
    ax.plot(rows["estimate"].to_numpy(), np.arange(len(rows)), "o", color=BLUE)
    name_ticks(ax.yaxis, rows.index)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    return ax


def rows_of(table: pd.DataFrame, score: str) -> pd.DataFrame:
    scores = list(table.index.unique("score") if "score" in table.index.names else SCORE_NAMES)
    if score not in scores:
        raise SettingError(f"unknown score {score!r}; choose from {scores}")
    if several := [f"{level}=" for level in ("event", "horizon") if level in table.index.names]:
        raise DataError(f"a plot shows one event and horizon; make its table with {' and '.join(several)}")
    if table.index.nlevels != 2:
        raise DataError(
            "expected the table from risk_scores_by_hour, risk_scores_by_subgroup or horizon_scores_by_hour"
        )
    return table.xs(score, level="score")


def _flag_counts(risk: Risk, cohort: Cohort) -> np.ndarray:
    """The hits and the false alarms [2, threshold], as the threshold falls from above every risk to the lowest."""
    cases = labelled_cases(risk, cohort)
    if cases["label"].nunique() < 2:
        raise DataError(f"every label is {cases['label'].iloc[0]:g}; this curve needs stays with and without the event")
    tied = cases.groupby(-cases["risk"])["label"]
    return np.pad([tied.sum(), tied.size() - tied.sum()], [(0, 0), (1, 0)]).cumsum(1)


def _finished(ax: Axes, limits: tuple[float, float], legend: str) -> Axes:
    ax.set(xlim=limits, ylim=limits)
    as_percent(ax.xaxis, ax.yaxis)
    add_legend(ax, loc=legend)
    return ax
