"""Plots of what was measured, and of how well hidden measurements were recovered."""

import numpy as np
from matplotlib.axes import Axes
from scipy.special import bdtrik, ndtri

from pyro_ehr.data import Cohort
from pyro_ehr.evaluation.cells import Checks, as_cells
from pyro_ehr.evaluation.completeness import completeness
from pyro_ehr.evaluation.imputation import coverage_curve, error_and_uncertainty
from pyro_ehr.evaluation.plots.style import (
    BAND,
    BLUE,
    GREY,
    ORANGE,
    REFERENCE,
    add_legend,
    as_percent,
    literal,
    name_ticks,
    prepared,
    size_for_rows,
)
from pyro_ehr.evaluation.weighted import bin_numbers

PIT_BINS = 20
UNCERTAINTY_BINS = 10


def plot_pit(checks: Checks, *, feature: str | None = None, ax: Axes | None = None) -> Axes:
    """A histogram of where the hidden values fall among their draws; flat for a calibrated model."""
    pit = as_cells(checks, feature)["pit"]
    ax = _titled(prepared(ax, "Share of draws below the hidden value (PIT)", "Density"), feature)
    heights, *_ = ax.hist(pit, PIT_BINS, range=(0, 1), density=True, color=BLUE, alpha=0.7, rwidth=0.92)
    # Binomial quantiles of one bar's count.
    low, high = np.ceil(bdtrik([0.025, 0.975], len(pit), 1 / PIT_BINS)) * PIT_BINS / len(pit)
    ax.axhspan(low, high, color=GREY, alpha=0.3, linewidth=0, label="Range of chance (95%)")
    ax.axhline(1, label="Perfect calibration", **REFERENCE)
    ax.set(xlim=(0, 1), ylim=(0, 1.3 * max(np.max(heights), high)))
    as_percent(ax.xaxis)
    add_legend(ax, loc="upper center")
    return ax


def plot_coverage(
    checks: Checks, *, feature: str | None = None, label: str = "Model", color: str = BLUE, ax: Axes | None = None
) -> Axes:
    """The share of hidden values inside each central interval, with ties shared out."""
    coverage = coverage_curve(checks, feature=feature)
    ax = _titled(prepared(ax, "Stated interval", "Hidden values inside it"), feature)
    ax.plot(coverage, "o-", markersize=4, color=color, label=label)
    ax.plot([0, 1], [0, 1], label="Perfect calibration", **REFERENCE)
    ax.set(xlim=(0, 1), ylim=(0, 1.01))
    as_percent(ax.xaxis, ax.yaxis)
    add_legend(ax, loc="upper left")
    return ax


def plot_error_against_uncertainty(checks: Checks, *, feature: str | None = None, ax: Axes | None = None) -> Axes:
    """The median and middle half of the absolute error, in ten groups of rising uncertainty."""
    pairs = error_and_uncertainty(as_cells(checks, feature))
    groups = pairs.groupby(bin_numbers(pairs["uncertainty"].to_numpy(), UNCERTAINTY_BINS))
    stated, error = groups["uncertainty"].median(), groups["error"]
    ax = prepared(ax, "Stated uncertainty (feature's standard deviations)", "Absolute error (standard deviations)")
    ax.fill_between(stated, error.quantile(0.25), error.quantile(0.75), color=BLUE, label="Middle half", **BAND)
    ax.plot(stated, error.median(), "o-", markersize=4, color=BLUE, label="Median error")
    ends = np.array([0, stated.max()])
    ax.plot(ends, ndtri(0.75) * ends, label="Median if errors are normal as stated", **REFERENCE)
    ax.set_xlim(left=0)
    ax.set_ylim(bottom=0)
    add_legend(ax, loc="upper left")
    return _titled(ax, feature)


def plot_completeness(cohort: Cohort, *, ax: Axes | None = None) -> Axes:
    """For each feature, the share of stays and the share of hours with a measurement."""
    table = completeness(cohort).sort_values("share_of_hours", ascending=False)
    ax = prepared(ax, "Share with at least one measurement", "Feature", size_for_rows(len(table)))
    rows = np.arange(len(table))
    ax.barh(rows, table["share_of_stays"], 0.8, color=ORANGE, alpha=0.6, label="Stays")
    ax.barh(rows, table["share_of_hours"], 0.45, color=BLUE, label="Hours")
    name_ticks(ax.yaxis, table.index)
    ax.set(xlim=(0, 1), ylim=(len(table) - 0.4, -0.6))
    as_percent(ax.xaxis)
    add_legend(ax, loc="lower right", bbox_to_anchor=(1, 1), ncols=2)
    return ax


def _titled(ax: Axes, feature: str | None) -> Axes:
    if feature is not None:
        (title,), style = literal([feature])
        ax.set_title(title, **style)
    return ax
