"""Outcomes in time: each stay is at risk until its first event, or until its follow-up ends."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.events import require_unique
from pyro_ehr.data.landmark import OUTCOME_CLAUSE, first_given, who_of
from pyro_ehr.data.onset_hours import follow_up_hours, onset_hours
from pyro_ehr.data.time import TOLERANCE, step_index
from pyro_ehr.errors import DataError, SettingError

if TYPE_CHECKING:
    from pyro_ehr.data.cohort import Cohort

AT_START = "stays left out, as an event had happened by hour 0"
NOT_FOLLOWED = "stays left out, as their follow-up ends at hour 0"
AFTER_FOLLOW_UP = "events after the end of follow-up, which count as not seen"
# What the simulator knows of the outcome that it drew.
_TRUE_OUTCOME = ["risk", "hazard", "event", "first_event", "first_time"]


def with_onsets(cohort: Cohort, onsets: Mapping[str, Any] | pd.DataFrame, follow_up: Any) -> Cohort:
    """See `Cohort.with_onsets`."""
    if not isinstance(onsets, Mapping | pd.DataFrame) or not len(onsets.keys()):
        raise DataError("onsets must name each kind of event with its hours by stay, as in {'sepsis': hours}")
    if cohort.onsets is not None:
        raise DataError("these records are already cut at their onsets; give all kinds of event in one call")
    require_unique(pd.Index([str(kind) for kind in onsets]), "kind of event")
    hours = {
        str(kind): first_given(cohort, given) if isinstance(given, str) else onset_hours(given, cohort.stays, str(kind))
        for kind, given in onsets.items()
    }
    treatments = [given for _, given in onsets.items() if isinstance(given, str)]
    timed = ended_at(cohort, pd.DataFrame(hours), follow_up_hours(follow_up, cohort.stays))
    if not treatments:
        return timed
    assert timed.onsets is not None
    cut = (cohort.window or np.inf) - TOLERANCE
    if ((timed.lengths > cut) & (timed.onsets["time"] > timed.lengths + TOLERANCE)).any():
        raise SettingError(
            f"the records stop at hour {cohort.window:g}, so a later {treatments[0]} would go unseen; follow_up cannot "
            "be longer than that"
        )
    return timed.drop(treatments)


def ended_at(cohort: Cohort, onsets: pd.DataFrame, stated: NDArray[np.float64]) -> Cohort:
    """From hours in the order of the stays: a column for each kind, and the follow-up with NaN for the record's end."""
    kinds, stays, lengths = list(onsets.columns), cohort.stays, cohort.lengths.to_numpy()
    hours = onsets.fillna(np.inf).to_numpy()
    first, followed = hours.min(1), np.where(np.isnan(stated), lengths, stated)
    late = np.isfinite(first) & (first > followed + TOLERANCE)
    if len(unexplained := np.flatnonzero(late & np.isnan(stated))):
        stay = unexplained[0]
        raise DataError(
            f"{len(unexplained):,} onsets lie after the end of their record, such as hour {first[stay]:g} of stay "
            f"{stays[stay]}, which ends at hour {lengths[stay]:g}. Check their unit and their hour 0, or give "
            "follow_up=, the hour up to which an event would have been recorded for each stay"
        )
    seen, prevalent = np.isfinite(first) & ~late, first <= TOLERANCE
    time = np.where(seen, first, followed)
    at_risk = ~prevalent & (time > TOLERANCE)
    if not at_risk.any():
        raise DataError("no stay is at risk: by hour 0, each has had an event or come to the end of its follow-up")

    kind = np.where(seen, (hours <= first[:, None] + TOLERANCE).argmax(1), -1)
    table = pd.DataFrame({"event": pd.Categorical.from_codes(kind, pd.Index(kinds)), "time": time}, stays)
    population = f"{who_of(cohort)}{OUTCOME_CLAUSE}the time until {' or '.join(kinds)}."
    timed = replace(without_outcome(cohort), onsets=table, population=population)
    counts = {AT_START: prevalent, NOT_FOLLOWED: ~at_risk & ~prevalent, AFTER_FOLLOW_UP: late & at_risk}
    timed = _cut(timed, time, np.where(seen, just_before(time), time + TOLERANCE))
    return (timed if at_risk.all() else timed.select(at_risk)).noting({why: n.sum() for why, n in counts.items()})


def just_before(onsets: NDArray[np.float64]) -> NDArray[np.float64]:
    """The latest hours that inputs may have. One within rounding of an onset counts as at it."""
    return onsets - 2 * TOLERANCE


def without_outcome(cohort: Cohort) -> Cohort:
    """With no labels or onsets, nor what `population` and `truth` say of them."""
    who, clause, _ = cohort.population.partition(OUTCOME_CLAUSE)
    truth = None if cohort.truth is None else cohort.truth.drop_vars(_TRUE_OUTCOME, errors="ignore")
    bare = replace(cohort, onsets=None, population=who + "." * bool(clause), truth=truth)
    return bare._labelled(cohort.labels * np.nan)


def _cut(cohort: Cohort, ends: NDArray[np.float64], last: NDArray[np.float64]) -> Cohort:
    """End the records at `ends`, with nothing in them that is later than `last`."""
    truth, episodes = cohort.truth, cohort.episodes
    parts = cohort.measurements, cohort.treatments
    measurements, treatments = (part.take(part.time <= last[part.stay]) for part in parts)
    if truth is not None:
        truth = truth.assign(value=truth["value"].where((truth["time"].to_numpy() <= last[:, None])[..., None]))
    if episodes is not None:
        limit = pd.Series(last, cohort.stays).reindex(episodes["stay"]).to_numpy()
        episodes = episodes.assign(stop=np.minimum(episodes["stop"], limit))[episodes["start"] <= limit]
    lengths = cohort.lengths.clip(upper=ends)
    return replace(
        cohort, measurements=measurements, treatments=treatments, lengths=lengths, truth=truth, episodes=episodes
    )


def in_steps(onsets: pd.DataFrame, kinds: list[str], step: float) -> NDArray[np.float64]:
    """[stay, 2] the steps that each stay was followed for, and the place from 1 of its event among `kinds`, or 0.

    An event's step counts in full. The step in which follow-up ends counts as far as it was seen.
    """
    kind, hours = pd.Index(kinds).get_indexer(onsets["event"].astype(object)) + 1, onsets["time"].to_numpy()
    steps = np.where(kind > 0, step_index(np.where(kind > 0, hours, 0), step) + 1, np.round(hours / step, 6))
    return np.c_[np.minimum(steps, 1e6), kind]
