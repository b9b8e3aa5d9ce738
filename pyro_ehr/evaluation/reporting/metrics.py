"""Every number in the report, computed once for both the page and metrics.json."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyro_ehr import __version__
from pyro_ehr.data.fingerprints import SEEN
from pyro_ehr.data.giveaways import flags_of
from pyro_ehr.errors import SettingError
from pyro_ehr.evaluation.cases import require_fraction
from pyro_ehr.evaluation.cells import cell_scores, hidden_count
from pyro_ehr.evaluation.completeness import completeness
from pyro_ehr.evaluation.curves import decision_curve
from pyro_ehr.evaluation.imputation import error_uncertainty_correlation, imputation_scores
from pyro_ehr.evaluation.reporting.warning import Choices, WarningTables, is_timed, measure_warning, warning_cautions
from pyro_ehr.evaluation.risk import (
    BREAKDOWN_RESAMPLES,
    CONFIDENCE,
    THRESHOLD,
    risk_scores,
    risk_scores_by_hour,
    risk_scores_by_subgroup,
)
from pyro_ehr.evaluation.subgroups import SMALLEST_GROUP, subgroups
from pyro_ehr.evaluation.trajectories import by_outcome, trajectory_scores

if TYPE_CHECKING:
    from pyro_ehr.inference.results import Results

# With fewer stays than this in the smaller class, the calibration intercept is uncertain by more than 0.2 either way.
FEW_EVENTS = 100


@dataclass(frozen=True)
class RiskTables:
    overall: pd.DataFrame
    decision_curve: pd.DataFrame
    by_hour: pd.DataFrame | None
    by_subgroup: dict[str, pd.DataFrame]


@dataclass(frozen=True)
class ImputationTables:
    cells: pd.DataFrame
    overall: pd.DataFrame
    by_feature: pd.DataFrame
    by_gap: pd.DataFrame
    error_uncertainty: pd.Series


@dataclass(frozen=True)
class Measured:
    """A part is None where the results cannot support it."""

    settings: dict[str, Any]
    risk: RiskTables | None
    trajectories: pd.DataFrame | None
    imputation: ImputationTables | None
    warning: WarningTables | None = None


def measure(results: Results, choices: Choices, resamples: int, seed: int) -> Measured:
    settings = {"threshold": choices.threshold, "resamples": resamples, "confidence": CONFIDENCE, "seed": seed}
    if is_timed(results):
        warning = measure_warning(results, choices, resamples, seed)
        return Measured(settings, None, None, _imputation(results, seed), warning)
    if given := [name for name, value in vars(choices).items() if value is not None and name != "threshold"]:
        raise SettingError(f"{given[0]}= is for outcomes in time, and these results have none")
    settings["threshold"] = THRESHOLD if choices.threshold is None else choices.threshold
    require_fraction(settings["threshold"], "threshold")
    return Measured(settings, _risk(results, settings), _trajectories(results), _imputation(results, seed))


def as_json(results: Results, measured: Measured) -> dict[str, Any]:
    """Plain dictionaries and lists, with None for every number that is not finite."""
    cohort = results.cohort
    return _plain(
        {
            "version": __version__,
            "model": results.model,
            "population": results.population,
            "window_hours": results.window,
            "folds": results.folds,
            "is_training_cohort": results.is_training_cohort,
            "seen_in_training": results.seen,
            "predicts_risk": results.risk is not None or is_timed(results),
            "cautions": _cautions(results, measured),
            "settings": measured.settings,
            "cohort": {
                "stays": len(cohort),
                "patients": cohort.patients.nunique(),
                "labelled": cohort.strata.count(),
                "events": (cohort.strata > 0).sum(),
                "onsets": None if cohort.onsets is None else _onset_counts(cohort.onsets),
                "left_out": cohort.notes,
            },
            "risk": measured.risk and _risk_json(measured.risk),
            "early_warning": measured.warning and _warning_json(measured.warning),
            "trajectories": measured.trajectories,
            "imputation": measured.imputation and _imputation_json(measured.imputation),
            "completeness": completeness(cohort),
        }
    )


def _risk(results: Results, settings: dict[str, Any]) -> RiskTables | None:
    cohort, risk = results.cohort, results.risk
    if risk is None or cohort.labels.count() == 0:
        return None
    overall = risk_scores(risk, cohort, **settings)
    fewer: dict[str, Any] = settings | {"resamples": min(settings["resamples"], BREAKDOWN_RESAMPLES)}
    by_hour = None
    if results.trajectory is not None:
        # The last hours of the few longest stays would describe single patients.
        trajectory = results.trajectory["risk"].sel(stay=cohort.labels.dropna().index)
        trajectory = trajectory.isel(time=(trajectory.count("stay") >= SMALLEST_GROUP).to_numpy())
        by_hour = risk_scores_by_hour(trajectory, cohort, **fewer) if trajectory.size else None
    by_subgroup = {}
    for name, covariate in cohort.static[cohort.labels.notna()].items():
        if (subgroups(covariate).value_counts() >= SMALLEST_GROUP).sum() > 1:
            table = risk_scores_by_subgroup(risk, cohort, name, **fewer)
            by_subgroup[name] = table[table["stays"] >= SMALLEST_GROUP]
    curve = decision_curve(risk, cohort, resamples=settings["resamples"], seed=settings["seed"])
    return RiskTables(overall, curve, by_hour, by_subgroup)


def _trajectories(results: Results) -> pd.DataFrame | None:
    if results.trajectory is None:
        return None
    scores = trajectory_scores(results.trajectory).dropna()
    groups = {"all": scores} | by_outcome(scores, results.cohort)
    rows = {name: {"stays": len(part), **part.mean()} for name, part in groups.items() if len(part) >= SMALLEST_GROUP}
    return pd.DataFrame.from_dict(rows, orient="index") if rows else None


def _imputation(results: Results, seed: int) -> ImputationTables | None:
    if hidden_count(results.checks) == 0:
        return None
    cells = cell_scores(results.checks, seed=seed)
    return ImputationTables(
        cells,
        imputation_scores(cells),
        imputation_scores(cells, "feature"),
        imputation_scores(cells, "gap"),
        error_uncertainty_correlation(cells),
    )


def _cautions(results: Results, measured: Measured) -> list[str]:
    cohort, cautions = results.cohort, []
    if results.is_training_cohort:
        cautions.append(
            "This is the training cohort. The model has seen these stays, so every score is likely to flatter it. "
            "Score other stays, or cross-validate."
        )
    elif results.seen:
        cautions.append(
            f"{results.seen:,} of these {len(cohort):,} stays, or their patients, are among the training stays. They "
            "are left out of the scores."
        )
    risk, method = (results.trajectory, "trajectory") if is_timed(results) else (results.risk, "predict")
    if risk is None:
        return cautions
    if "caution" in risk and (odd := np.count_nonzero(~np.isin(risk["caution"], ["", SEEN]))):
        cautions.append(f"{odd:,} of the records are unlike those of training; `{method}` gives each one's caution.")
    cautions += [f"Accepted by the analyst: {text}" for text in cohort.accepted.values()]
    cautions += [f"Possible leak: {flag.text}" for flag in flags_of(cohort) if flag.name not in cohort.accepted]
    if is_timed(results):
        return cautions + warning_cautions(results, measured.warning, FEW_EVENTS)
    if early := cohort.stays.isin(list(cohort.withheld_labels)).sum():
        cautions.append(
            f"{early:,} stays ended inside the window and are not scored. The scores hold for stays that are still "
            "under observation at its end."
        )
    if results.window is None:
        cautions.append(
            "The model was trained on whole records. A record that runs up to death or discharge can give the outcome "
            "away, so these scores may not hold while a stay is under way."
        )
    elif not math.isclose(cohort.window or 0, results.window):
        seen = "as whole records" if cohort.window is None else f"for up to {cohort.window:g} hours"
        cautions.append(
            f"The model was trained on the first {results.window:g} hours, but these stays are seen {seen}."
        )
    labelled, events = cohort.labels.count(), int(cohort.labels.sum())
    if labelled == 0:
        cautions.append("These stays have no labels, so the risk is not checked against outcomes.")
    elif events in (0, labelled):
        cautions.append("All labelled stays have the same outcome, so ranking and calibration slope cannot be scored.")
    elif min(events, labelled - events) < FEW_EVENTS:
        cautions.append(
            f"Of the labelled stays, {events:,} had the event and {labelled - events:,} did not. With fewer than "
            f"{FEW_EVENTS} of either kind the scores are rough: read their intervals."
        )
    return cautions


def _onset_counts(onsets: pd.DataFrame) -> dict[str, Any]:
    ends = onsets["time"][onsets["event"].isna()]
    by_event = onsets["event"].value_counts(sort=False).to_dict()
    return {"by_event": by_event, "censored": np.isfinite(ends).sum(), "ruled_out": np.isinf(ends).sum()}


def _scores_json(table: pd.DataFrame) -> dict[str, Any]:
    ends = ["estimate", "low", "high"]
    return table.drop(columns=ends).iloc[0].to_dict() | table[ends].to_dict("index")


def _breakdown_json(table: pd.DataFrame) -> list[dict[str, Any]]:
    levels = table.index.names[:-1]
    parts = table.groupby(table.index.droplevel("score").factorize()[0])
    return [dict(zip(levels, part.index[0], strict=False)) | _scores_json(part.droplevel(levels)) for _, part in parts]


def _risk_json(tables: RiskTables) -> dict[str, Any]:
    return _scores_json(tables.overall) | {
        "by_hour": [] if tables.by_hour is None else _breakdown_json(tables.by_hour),
        "by_subgroup": {name: _breakdown_json(table) for name, table in tables.by_subgroup.items()},
        "decision_curve": tables.decision_curve.reset_index().to_dict("records"),
    }


def _warning_json(tables: WarningTables) -> dict[str, Any]:
    policy, shown = tables.policy, tables.overall.xs((tables.event, tables.horizon), level=["event", "horizon"])
    return {
        "event": tables.event,
        "horizon": tables.horizon,
        "silence": tables.silence,
        **_scores_json(shown),
        "by_horizon": _breakdown_json(tables.overall),
        "by_hour": _breakdown_json(tables.by_hour),
        "reliability": tables.reliability.to_dict("records"),
        "alarms": policy
        and {
            "threshold": policy.threshold,
            "budget": policy.budget,
            "chosen_on_these_stays": policy.budget is not None,
            **_scores_json(policy.scores),
        },
        "alarm_curve": _breakdown_json(tables.curve),
    }


def _imputation_json(tables: ImputationTables) -> dict[str, Any]:
    return tables.overall.to_dict("index")["all"] | {
        "by_feature": tables.by_feature,
        "by_gap": tables.by_gap,
        "error_uncertainty": tables.error_uncertainty.to_dict(),
    }


def _plain(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        return _plain(value.to_dict("index"))
    if isinstance(value, pd.Interval):
        return _plain([value.left, value.right])
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        return _plain(value.item())
    return None if isinstance(value, float) and not math.isfinite(value) else value
