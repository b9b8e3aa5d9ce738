"""Signs that a cohort's onsets can be read off its inputs. A record's length is none: it is the time at risk."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.events import as_numbers
from pyro_ehr.data.evidence import CHECK, MIN_Z, VALUE_AUROC, Evidence, Flag, last_values
from pyro_ehr.data.outcome_names import is_outcome, names_event
from pyro_ehr.data.time import TOLERANCE

if TYPE_CHECKING:
    from pyro_ehr.data.cohort import Cohort

# Just before an event even honest signs are strong, so a series that is on or off needs more than elsewhere.
SWITCH_AUROC = 0.9
# Low enough for a length of stay in whole days.
TIME_CORRELATION = 0.85
# Fewer patients than these fall in one order too easily.
MIN_PATIENTS = 10


def onset_flags(cohort: Cohort, onsets: pd.DataFrame) -> list[Flag]:
    """One for each suspect input."""
    flags = list(_by_name(cohort))
    for kind in cohort.kinds:
        flags += _static_telling_event(cohort, onsets, kind) + _series_telling_event(cohort, onsets, kind)
    flags += _static_telling_time(cohort, onsets)
    first: dict[str, Flag] = {}
    for flag in flags:
        first.setdefault(flag.name, flag)
    return list(first.values())


def _by_name(cohort: Cohort) -> Iterator[Flag]:
    names = [name for name, column in cohort.static.items() if column.count()]
    for events in (cohort.measurements, cohort.treatments):
        # What was recorded only from the onset on is gone, and can tell nothing.
        names += [events.names[series] for series in np.flatnonzero(np.bincount(events.series))]
    for name in names:
        if kinds := [kind for kind in cohort.kinds if names_event(name, kind)]:
            yield Flag(name, f"{name!r} is named like the event {kinds[0]!r}; {CHECK}.")
        elif is_outcome(name):
            yield Flag(name, f"{name!r} is named like an outcome; {CHECK}.")


def _static_telling_event(cohort: Cohort, onsets: pd.DataFrame, kind: str) -> list[Flag]:
    had = (onsets["event"] == kind).to_numpy(float)
    censored = (onsets["event"].isna() & np.isfinite(onsets["time"])).to_numpy()
    flags = []
    # A covariate may tell what was seen, or also what became of the censored.
    for labels in [had] + [np.where(censored, np.nan, had)] * bool(censored.any()):
        if (labels == 0).any() and (labels == 1).any():
            # That all of some group had the usual end, such as discharge, is no surprise.
            is_rare = bool(np.nanmean(labels) <= 0.5)
            flags += Evidence(cohort, labels, f"the event {kind!r}", by_groups=is_rare).of_static()
    return flags


def _static_telling_time(cohort: Cohort, onsets: pd.DataFrame) -> Iterator[Flag]:
    uncut = onsets["event"].isna() & (cohort.lengths < (cohort.window or np.inf) - TOLERANCE)
    ends = {f"the hour of {kind!r}": onsets["time"].where(onsets["event"] == kind) for kind in cohort.kinds}
    ends["how long a stay without an event goes on"] = cohort.lengths.where(uncut)
    for name, column in cohort.static.select_dtypes("number").items():
        for what, hours in ends.items():
            pairs = pd.DataFrame({"value": as_numbers(column, str(name)), "hours": hours}).dropna()
            pairs = pairs[~cohort.patients[pairs.index].duplicated()]
            if len(pairs) < MIN_PATIENTS or pairs.nunique().min() < 2:
                continue
            correlation = abs(np.corrcoef(pairs.rank().to_numpy().T)[0, 1])
            # Fisher's transformation of a correlation has the standard error 1 / sqrt(n - 3).
            if correlation >= max(TIME_CORRELATION, np.tanh((MIN_Z + 1) / np.sqrt(len(pairs) - 3))):
                text = f"The static covariate {name!r} all but gives away {what} (rank correlation {correlation:.2f})"
                yield Flag(str(name), f"{text}; {CHECK}.")


def _series_telling_event(cohort: Cohort, onsets: pd.DataFrame, kind: str) -> list[Flag]:
    """Compare each record that runs up to the event with as many hours of a stay without it.

    Whole records would differ by their lengths alone: a stay with an early event has had no labs yet.
    """
    lengths, had = cohort.lengths.to_numpy(), (onsets["event"] == kind).to_numpy()
    on_record = onsets["time"].to_numpy() <= lengths + (cohort.step or 1.0)
    cases, controls = _matched(lengths, np.flatnonzero(had & on_record), np.flatnonzero(~had))
    if not len(cases):
        return []
    labels, ends = np.full((2, len(cohort)), np.nan)
    labels[cases], labels[controls] = 1, 0
    ends[cases] = ends[controls] = lengths[cases]
    evidence, flags = Evidence(cohort, labels, f"the event {kind!r}", by_groups=False), []
    for whole in (cohort.measurements, cohort.treatments):
        events = whole.take(whole.time < ends[whole.stay] - TOLERANCE)
        for name, last in zip(events.names, last_values(events, len(cohort)), strict=True):
            present = ~np.isnan(last)
            # Patients who are about to go home honestly lack many tests.
            if present[cases].sum() > present[controls].sum():
                flags += evidence.flag(name, f"The mere presence of {name!r}", present, SWITCH_AUROC)
            threshold = SWITCH_AUROC if len(np.unique(last[present])) <= 2 else VALUE_AUROC
            flags += evidence.flag(name, f"The last value of {name!r}", last, threshold)
    return flags


def _matched(lengths: NDArray, cases: NDArray, controls: NDArray) -> tuple[list[int], list[int]]:
    """As many pairs as there can be of a case and a control that is at least as long."""
    cases, controls = (stays[np.argsort(-lengths[stays], kind="stable")] for stays in (cases, controls))
    paired: list[int] = []
    for case in cases:
        if len(paired) < len(controls) and lengths[controls[len(paired)]] >= lengths[case]:
            paired.append(case)
    return paired, controls[: len(paired)].tolist()
