"""Signs that a cohort's outcomes can be read off its inputs, without any model."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.evidence import (
    BOOKKEEPING_AUROC,
    MIN_Z,
    SHARED_CHANCE,
    VALUE_AUROC,
    Evidence,
    Flag,
    last_values,
    separation,
)
from pyro_ehr.data.onset_giveaways import onset_flags
from pyro_ehr.errors import DataError

if TYPE_CHECKING:
    from pyro_ehr.data.cohort import Cohort

# The name under which a flag on how long the records run is accepted.
LENGTH = "length"
# The outcome ends a whole record, so far less suffices there: these odds between its longest or shortest and the rest.
LENGTH_ODDS_RATIO = 4.0

_SHORTEN = "use a shorter window or `landmark`"


def giveaways(cohort: Cohort) -> list[str]:
    """One sentence for each input that all but gives the label away."""
    return [flag.text for flag in flags_of(cohort)]


def require_no_giveaways(cohort: Cohort) -> None:
    """Refuse to train on a cohort with a flag that the user has not accepted."""
    if not (flags := [flag for flag in flags_of(cohort) if flag.name not in cohort.accepted]):
        return
    names = list(dict.fromkeys(flag.name for flag in flags))
    inputs = [name for name in names if name != LENGTH or name in cohort.inputs]
    ways = [f"leave it out with `cohort.drop({inputs})`"] * bool(inputs)
    ways += ["cut the records with `cohort.until`"] * (inputs != names)
    raise DataError(
        f"the label may leak. {' '.join(flag.text for flag in flags)} Either {' and '.join(ways)}, or, "
        f"if it is known at the time of the prediction, keep it with `cohort.accept({names})`"
    )


def flags_of(cohort: Cohort) -> list[Flag]:
    if cohort.onsets is not None:
        return onset_flags(cohort, cohort.onsets)
    if cohort.labels.nunique() < 2:
        return []
    evidence = Evidence(cohort, cohort.labels.to_numpy())
    lengths, last_time = cohort.lengths.to_numpy(), np.zeros(len(cohort))
    np.maximum.at(last_time, cohort.measurements.stay, cohort.measurements.time)
    flags = evidence.flag(LENGTH, "The length of the record", lengths, BOOKKEEPING_AUROC, _SHORTEN)
    if not flags and cohort.window is None and not cohort.lengths_by_design:
        flags += _telling_lengths(lengths, evidence.once)
    if not np.array_equal(lengths, last_time):
        flags += evidence.flag(LENGTH, "The time of the last measurement", last_time, BOOKKEEPING_AUROC, _SHORTEN)
    for events in (cohort.measurements, cohort.treatments):
        for name, last in zip(events.names, last_values(events, len(cohort)), strict=True):
            flags += evidence.flag(name, f"The mere presence of {name!r}", ~np.isnan(last), BOOKKEEPING_AUROC)
            flags += evidence.flag(name, f"The last value of {name!r}", last, VALUE_AUROC)
    return flags + evidence.of_static()


def tells_label(scores: NDArray, labels: NDArray) -> bool:
    """Whether the scores go with the labels by more than chance, however weakly."""
    known = ~np.isnan(labels)
    ranks, events = pd.Series(scores[known]).rank().to_numpy(), labels[known]
    varied = np.ptp(ranks) > 0 and np.ptp(events) > 0
    return bool(varied and abs(np.corrcoef(ranks, events)[0, 1]) * np.sqrt(len(ranks) - 1) >= MIN_Z)


def _telling_lengths(lengths: NDArray, labels: NDArray) -> list[Flag]:
    lengths, labels = lengths[~np.isnan(labels)], labels[~np.isnan(labels)]
    for hours in np.quantile(lengths, [0.5, 0.25, 0.75, 0.1, 0.9, 0.05, 0.95]):
        longer = lengths > hours
        if separation(longer, labels, SHARED_CHANCE / 10) > 0.5:
            long, short = labels[longer].mean(), labels[~longer].mean()
            least, most = sorted([long * (1 - short), short * (1 - long)])
            if most >= LENGTH_ODDS_RATIO * least:
                rates = f"{long:.0%} of those over {hours:.3g} h had the event, and {short:.0%} of the rest"
                return [Flag(LENGTH, f"The length of a whole record gives away the label: {rates}; {_SHORTEN}.")]
    return []
