"""The simulator's outcomes in time: deterioration against discharge, with known hazards and independent censoring."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data import Cohort

KINDS = ["deterioration", "discharge"]


def hazards(severity: NDArray, frailty: NDArray) -> NDArray[np.float64]:
    """[stay, hour, kind] the chance of each event in an hour, from the severity [stay, hour] as that hour begins.

    `frailty` is each stay's risk from its covariates alone.
    """
    severity, hour = severity.astype(float), np.arange(severity.shape[1])
    deterioration = -3.3 + 1.3 * severity + np.log(frailty / (1 - frailty))[:, None]
    # Few patients leave on their first day.
    discharge = -3.4 - 0.8 * severity - 2 * np.exp(-hour / 12)
    odds = np.exp(np.stack([deterioration, discharge], -1))
    return odds / (1 + odds.sum(-1, keepdims=True))


def with_events(cohort: Cohort, hazard: NDArray[np.float64], censoring: float, rng: np.random.Generator) -> Cohort:
    """End the whole records of `cohort` at events drawn from `hazard`, or at a loss to follow-up before them."""
    stays, hours, _ = hazard.shape
    outcome = (rng.random((stays, hours, 1)) >= hazard.cumsum(-1)).sum(-1)
    hour = (outcome < len(KINDS)).argmax(1)
    kind = outcome[np.arange(stays), hour]
    first_event = np.array([*KINDS, ""])[kind]
    first_time = np.where(kind < len(KINDS), hour + rng.uniform(1e-6, 1, stays), np.inf)

    lost = rng.exponential(size=stays) * _mean_hours_to_loss(np.minimum(first_time, hours), censoring)
    followed = np.minimum(lost, hours)
    seen = {name: np.where((first_event == name) & (first_time <= followed), first_time, np.nan) for name in KINDS}
    assert cohort.truth is not None
    truth = cohort.truth.assign_coords(event=KINDS).assign(
        hazard=(("stay", "time", "event"), hazard), first_event=("stay", first_event), first_time=("stay", first_time)
    )
    censored = replace(cohort, truth=truth, lengths=pd.Series(followed, cohort.stays, name="length"))
    return censored.with_onsets(seen)


def _mean_hours_to_loss(at_risk: NDArray[np.float64], share: float) -> float:
    """The mean of the exponential time that cuts short `share` of these hours at risk."""
    if share == 0:
        return np.inf
    means = np.geomspace(1e-3, 1e7, 400)
    spans = np.quantile(at_risk, (np.arange(200) + 0.5) / 200)
    spared = np.exp(-spans / means[:, None]).mean(1)
    return float(np.interp(1 - share, spared, means))
