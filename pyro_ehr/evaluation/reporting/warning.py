"""The report's numbers for outcomes in time."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from pyro_ehr.data.time import Duration, to_hours
from pyro_ehr.errors import SettingError
from pyro_ehr.evaluation.alarms import (
    FALSE_ALARMS_PER_DAY,
    SILENCE,
    alarm_curve,
    alarm_scores,
    alarm_threshold,
    checked_budget,
)
from pyro_ehr.evaluation.cases import require_fraction
from pyro_ehr.evaluation.horizons import horizon_reliability, horizon_scores, horizon_scores_by_hour
from pyro_ehr.evaluation.overlap import unmarked
from pyro_ehr.evaluation.risk import BREAKDOWN_RESAMPLES
from pyro_ehr.evaluation.steps import Steps
from pyro_ehr.evaluation.subgroups import SMALLEST_GROUP
from pyro_ehr.evaluation.targets import targets

if TYPE_CHECKING:
    from pyro_ehr.inference.results import Results


@dataclass(frozen=True)
class Choices:
    """What the user asked `report` for, with None for the default."""

    event: str | None
    horizon: Duration | None
    threshold: float | None
    false_alarms_per_day: float | None
    silence: Duration | None


@dataclass(frozen=True)
class Policy:
    """`budget` is None if the user gave the threshold; otherwise that was chosen on the scored stays."""

    threshold: float
    budget: float | None
    scores: pd.DataFrame


@dataclass(frozen=True)
class WarningTables:
    """`overall` has rows (event, horizon, score). The others are for `event` and `horizon`."""

    event: str
    horizon: float
    silence: float
    overall: pd.DataFrame
    by_hour: pd.DataFrame
    reliability: pd.DataFrame
    curve: pd.DataFrame
    policy: Policy | None


def is_timed(results: Results) -> bool:
    return results.trajectory is not None and "horizon" in results.trajectory.coords


def measure_warning(results: Results, choices: Choices, resamples: int, seed: int) -> WarningTables | None:
    """None if there are no onsets to score against, or no step that can be scored."""
    silence = to_hours(SILENCE if choices.silence is None else choices.silence, "silence", allow_zero=True)
    threshold, budget = choices.threshold, choices.false_alarms_per_day
    if threshold is None:
        budget = checked_budget(FALSE_ALARMS_PER_DAY if budget is None else budget)
    elif budget is None:
        require_fraction(threshold, "threshold")
    else:
        raise SettingError("give a threshold, or false_alarms_per_day to have one chosen, but not both")
    if results.trajectory is None or results.cohort.onsets is None:
        return None

    risks, cohort = unmarked(results.trajectory, results.cohort)
    candidates = targets(risks, cohort, choices.horizon, choices.event)
    rising = sorted((each for each in candidates if each.event == candidates[0].event), key=lambda each: each.horizon)
    shown = next((each for each in rising if each.horizon >= silence), rising[-1])
    steps = Steps.of(shown, cohort)
    if not len(steps.scorable()):
        return None
    full: dict[str, Any] = {"resamples": resamples, "seed": seed}
    fewer: dict[str, Any] = full | {"resamples": min(resamples, BREAKDOWN_RESAMPLES)}
    cases = shown.risk, cohort
    if threshold is None and budget is not None and steps.label.any():
        # The settings are checked, so this is a budget that no threshold meets. The rest of the page still stands.
        with suppress(SettingError):
            threshold = alarm_threshold(*cases, budget, silence)
    return WarningTables(
        shown.event,
        shown.horizon,
        silence,
        horizon_scores(
            risks.expand_dims([dim for dim in ("event", "horizon") if dim not in risks.dims]), cohort, **full
        ),
        _large_enough(horizon_scores_by_hour(*cases, **fewer)),
        _large_enough(horizon_reliability(*cases, **fewer)),
        alarm_curve(*cases, silence=silence, **fewer),
        None if threshold is None else Policy(threshold, budget, alarm_scores(*cases, threshold, silence, **full)),
    )


def warning_cautions(results: Results, tables: WarningTables | None, few: int) -> list[str]:
    if results.cohort.onsets is None:
        return ["These stays have no onsets, so the risks are not checked against outcomes."]
    if tables is None:
        return ["Hardly any stay is followed for a whole horizon, so the risks are not checked against outcomes."]
    cautions = []
    if (events := tables.curve["events"].iloc[0]) < few:
        cautions.append(
            f"Only {events:,} onsets of {tables.event} can be scored. With fewer than {few} the scores are rough: "
            "read their intervals."
        )
    if tables.silence > tables.horizon:
        cautions.append(
            "The silence is longer than the horizon, so an alarm that comes too early can hide an event altogether."
        )
    if events and tables.policy is None:
        cautions.append("No threshold keeps within the budget of false alarms, so only the alarm curve is shown.")
    if tables.policy and tables.policy.budget is not None:
        cautions.append(
            "The alarm threshold was chosen on these same stays, which flatters its scores. Choose one on other stays "
            "with `alarm_threshold`, and pass it as threshold=."
        )
    return cautions


def _large_enough(table: pd.DataFrame) -> pd.DataFrame:
    """The last hours of the few longest stays, or the few highest risks, would describe single patients."""
    return table[table["stays"] >= SMALLEST_GROUP]
