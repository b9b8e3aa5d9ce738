"""Scores, plots and the report. They take results, never models, and do not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pyro_ehr.evaluation.alarms import alarm_curve, alarm_scores, alarm_threshold
from pyro_ehr.evaluation.cells import cell_scores
from pyro_ehr.evaluation.completeness import completeness
from pyro_ehr.evaluation.curves import decision_curve, reliability
from pyro_ehr.evaluation.horizons import (
    compare_horizon_risks,
    horizon_reliability,
    horizon_scores,
    horizon_scores_by_hour,
)
from pyro_ehr.evaluation.imputation import coverage_curve, error_uncertainty_correlation, imputation_scores
from pyro_ehr.evaluation.risk import compare_risks, risk_scores, risk_scores_by_hour, risk_scores_by_subgroup
from pyro_ehr.evaluation.trajectories import trajectory_scores

if TYPE_CHECKING:
    from pyro_ehr.evaluation.plots.imputation import (
        plot_completeness,
        plot_coverage,
        plot_error_against_uncertainty,
        plot_pit,
    )
    from pyro_ehr.evaluation.plots.model import plot_attention, plot_correlation, plot_effect, plot_history
    from pyro_ehr.evaluation.plots.onsets import (
        plot_alarm_curve,
        plot_event_curves,
        plot_horizon_reliability,
        plot_incidence,
    )
    from pyro_ehr.evaluation.plots.risk import (
        plot_decision_curve,
        plot_precision_recall,
        plot_reliability,
        plot_roc,
        plot_scores_by_hour,
        plot_scores_by_subgroup,
    )
    from pyro_ehr.evaluation.plots.stay import plot_stay
    from pyro_ehr.evaluation.plots.trajectories import plot_mean_trajectory, plot_slope_against_robustness
    from pyro_ehr.evaluation.reporting import report

__all__ = [
    "alarm_curve",
    "alarm_scores",
    "alarm_threshold",
    "cell_scores",
    "compare_horizon_risks",
    "compare_risks",
    "completeness",
    "coverage_curve",
    "decision_curve",
    "error_uncertainty_correlation",
    "horizon_reliability",
    "horizon_scores",
    "horizon_scores_by_hour",
    "imputation_scores",
    "plot_alarm_curve",
    "plot_attention",
    "plot_completeness",
    "plot_correlation",
    "plot_coverage",
    "plot_decision_curve",
    "plot_effect",
    "plot_error_against_uncertainty",
    "plot_event_curves",
    "plot_history",
    "plot_horizon_reliability",
    "plot_incidence",
    "plot_mean_trajectory",
    "plot_pit",
    "plot_precision_recall",
    "plot_reliability",
    "plot_roc",
    "plot_scores_by_hour",
    "plot_scores_by_subgroup",
    "plot_slope_against_robustness",
    "plot_stay",
    "reliability",
    "report",
    "risk_scores",
    "risk_scores_by_hour",
    "risk_scores_by_subgroup",
    "trajectory_scores",
]
_DRAWING_MODULES = (
    "plots.imputation",
    "plots.model",
    "plots.onsets",
    "plots.risk",
    "plots.stay",
    "plots.trajectories",
    "reporting",
)


def __getattr__(name: str) -> Any:
    # Lazy, so that the scores do not pay for matplotlib.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (import_module(f"{__name__}.{module}") for module in _DRAWING_MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return __all__
