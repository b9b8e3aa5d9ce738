"""The landmark design: observe a window, then predict an event that has not happened yet."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.per_stay import hours_by_stay
from pyro_ehr.data.time import TOLERANCE, Duration, to_hours
from pyro_ehr.errors import DataError, SettingError

if TYPE_CHECKING:
    from pyro_ehr.data.cohort import Cohort

OUTCOME_CLAUSE = "; the outcome is "


def at_landmark(
    cohort: Cohort,
    event: str | pd.Series,
    window: Duration,
    horizon: Duration | None,
    follow_up: pd.Series,
    died: pd.Series,
    name: str | None,
) -> Cohort:
    """See `Cohort.landmark`. Every Series is in the order of the cohort's stays, with NaN where nothing was given."""
    if cohort.onsets is not None:
        raise DataError(
            "this cohort has outcomes in time, which need no landmark; for one label at a fixed hour, call `landmark` "
            "in the place of `with_onsets`, or read the data without timed=True"
        )
    start = to_hours(window, "window")
    end = np.inf if horizon is None else start + to_hours(horizon, "horizon")
    if cohort.window is not None and start > cohort.window + TOLERANCE:
        raise SettingError(f"window={window!r} is longer than the {cohort.window:g} hours that this cohort was cut to")
    if not died.dropna().isin([0, 1]).all():
        raise DataError("died must be true, false or missing for each stay")
    period = "after that" if horizon is None else f"in the next {end - start:g} hours"
    if isinstance(event, str):
        onset, name = first_given(cohort, event), name or f"a first {event}"
        if cohort.window is not None and start > cohort.window - TOLERANCE:
            raise SettingError(
                f"the record stops at hour {cohort.window:g}, so no {event} can follow a window of {start:g} hours"
            )
        others = [treatment for treatment in cohort.treatments.names if treatment != event]
        cohort = replace(cohort, treatments=cohort.treatments.renamed_to(others))
        if horizon is None and cohort.window is not None:
            period = f"by hour {cohort.window:g}"
    else:
        onset, name = hours_by_stay(event, "event"), name or "the event"

    lengths = cohort.lengths.to_numpy()
    early = onset <= start + TOLERANCE
    # A stay that ends on the landmark has no time left at risk, unless only its record was cut there.
    cut_here = cohort.window is not None and cohort.window <= start + TOLERANCE
    ended = (lengths < start + (-TOLERANCE if cut_here else TOLERANCE)) & ~early
    kept = ~early & ~ended
    if not kept.any():
        raise DataError(
            f"no stay is left after a window of {start:g} hours: {early.sum():,} had the event within it and "
            f"{ended.sum():,} ended within it; choose a shorter window"
        )

    followed = hours_by_stay(follow_up, "follow_up")
    has_onset, unstated = np.isfinite(onset), np.isnan(followed)
    followed = np.where(unstated, lengths, followed)
    positive = has_onset & (onset <= end + TOLERANCE)
    # Death rules the event out, so it settles the label where a transfer or a discharge would not.
    competing = died.eq(1).fillna(False).to_numpy(bool) & ~has_onset & (followed <= end + TOLERANCE)
    cut_short = (horizon is not None) & (followed < end - TOLERANCE) & ~has_onset & ~competing
    if cohort.window is not None and (cut_short & unstated & kept & (lengths > cohort.window - TOLERANCE)).any():
        raise SettingError(
            f"the records stop at hour {cohort.window:g}, before the horizon at hour {end:g}; give follow_up=, the "
            "hour up to which an event would have been recorded"
        )
    # Leaving the stays that end early unlabelled, while early events keep their 1, would inflate the event rate.
    cut_short &= ~unstated

    cohort = replace(
        cohort.with_labels(np.where(cut_short, np.nan, positive)),
        population=f"{who_of(cohort)}, still under observation and without the outcome at hour {start:g}"
        f"{OUTCOME_CLAUSE}{name} {period}.",
    )
    counts = {
        "stays with the event within the window": early.sum(),
        "stays that ended within the window": ended.sum(),
        "stays left unlabelled, as follow-up ended before the horizon": (cut_short & kept).sum(),
        "deaths without the event, labelled 0": (competing & kept).sum(),
    }
    return cohort.select(cohort.stays[kept]).until(start).noting(counts)


def who_of(cohort: Cohort) -> str:
    """The part of `population` that says which stays these are."""
    return cohort.population.partition(OUTCOME_CLAUSE)[0].rstrip(".") or "Stays"


def first_given(cohort: Cohort, treatment: str) -> NDArray[np.float64]:
    """By stay, the hour at which an event that is a treatment begins; infinite for never."""
    if treatment not in cohort.treatments.names:
        raise SettingError(f"event={treatment!r} is not among the treatments {list(cohort.treatments.names)}")
    given = cohort.treatments.renamed_to([treatment])
    onset = np.full(len(cohort), np.inf)
    np.minimum.at(onset, given.stay, given.time)
    return onset
