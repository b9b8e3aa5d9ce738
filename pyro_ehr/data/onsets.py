"""Outcomes in time: each stay is at risk until its first event, or until its follow-up ends."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.events import require_unique
from pyro_ehr.data.landmark import OUTCOME_CLAUSE
from pyro_ehr.data.per_stay import by_stay, hours_by_stay
from pyro_ehr.data.time import TOLERANCE, step_index
from pyro_ehr.errors import DataError

if TYPE_CHECKING:
    from pyro_ehr.data.cohort import Cohort

AT_START = "stays left out, as an event had happened by hour 0"
AFTER_FOLLOW_UP = "events after the end of follow-up, which count as not seen"


def with_onsets(cohort: Cohort, onsets: Mapping[str, Any] | pd.DataFrame, follow_up: Any) -> Cohort:
    """See `Cohort.with_onsets`."""
    if not isinstance(onsets, Mapping | pd.DataFrame) or not len(onsets.keys()):
        raise DataError("onsets must name each kind of event with its hours by stay, as in {'sepsis': hours}")
    if cohort.onsets is not None:
        raise DataError("these records are already cut at their onsets; give all kinds of event in one call")
    kinds, stays, lengths = [str(kind) for kind in onsets], cohort.stays, cohort.lengths.to_numpy()
    require_unique(pd.Index(kinds), "kind of event")
    named = [(hours, f"the onsets of {kind!r}") for kind, hours in onsets.items()]
    hours = np.stack([hours_by_stay(by_stay(hours, stays, what), what) for hours, what in named], 1)
    hours[np.isnan(hours)] = np.inf
    first = hours.min(1)

    follow_up = np.full(len(stays), follow_up) if np.isscalar(follow_up) else follow_up
    stated = hours_by_stay(by_stay(follow_up, stays, "follow_up"), "follow_up")
    if (stated < 0).any():
        raise DataError(f"the follow-up of stay {stays[np.nanargmin(stated)]} ends before it starts")
    followed = np.where(np.isnan(stated), lengths, stated)
    late = np.isfinite(first) & (first > followed + TOLERANCE)
    if len(unexplained := np.flatnonzero(late & np.isnan(stated))):
        stay = unexplained[0]
        raise DataError(
            f"{len(unexplained):,} onsets lie after the end of their record, such as hour {first[stay]:g} of stay "
            f"{stays[stay]}, which ends at hour {lengths[stay]:g}. Check their unit and their hour 0, or give "
            "follow_up=, the hour up to which an event would have been recorded for each stay"
        )
    seen, at_risk = np.isfinite(first) & ~late, first > TOLERANCE
    if not at_risk.any():
        raise DataError("every stay's event had happened by hour 0, so none is at risk")

    kind = np.where(seen, (hours <= first[:, None] + TOLERANCE).argmax(1), -1)
    table = {"event": pd.Categorical.from_codes(kind, pd.Index(kinds)), "time": np.where(seen, first, followed)}
    who = cohort.population.partition(OUTCOME_CLAUSE)[0].rstrip(".") or "Stays"
    timed = replace(
        _cut_before(cohort.with_labels(None), np.where(seen, first, np.inf)),
        onsets=pd.DataFrame(table, stays),
        population=f"{who}{OUTCOME_CLAUSE}the time until {' or '.join(kinds)}.",
    )
    return timed.select(at_risk).noting({AT_START: (~at_risk).sum(), AFTER_FOLLOW_UP: late.sum()})


def _cut_before(cohort: Cohort, ends: NDArray[np.float64]) -> Cohort:
    lengths, truth = cohort.lengths.clip(upper=ends), cohort.truth
    last = np.minimum(ends - 2 * TOLERANCE, lengths.to_numpy() + TOLERANCE)
    parts = cohort.measurements, cohort.treatments
    measurements, treatments = (part.take(part.time <= last[part.stay]) for part in parts)
    if truth is not None:
        on_record = (truth["time"].to_numpy() <= last[:, None])[..., None]
        truth = truth.drop_vars("risk", errors="ignore").assign(value=truth["value"].where(on_record))
    return replace(cohort, measurements=measurements, treatments=treatments, lengths=lengths, truth=truth)


def in_steps(onsets: pd.DataFrame, kinds: list[str], step: float) -> NDArray[np.float64]:
    """[stay, 2] the steps that each stay was followed for, and the place from 1 of its event among `kinds`, or 0.

    An event's step counts in full. The step in which follow-up ends counts as far as it was seen.
    """
    kind, hours = pd.Index(kinds).get_indexer(onsets["event"].astype(object)) + 1, onsets["time"].to_numpy()
    steps = np.where(kind > 0, step_index(np.where(kind > 0, hours, 0), step) + 1, np.round(hours / step, 6))
    return np.c_[np.minimum(steps, 1e6), kind]
