"""Knowing stays again by their records, under any id and however they were cut."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.util import hash_array

from pyro_ehr.data.events import ranks_within

if TYPE_CHECKING:
    from pyro_ehr.data.cohort import Cohort

OPENING_MEASUREMENTS = 32
# Two patients can share a shorter or duller start of a record, so that counts only under the same id.
TELLING_VALUES = 6
SEEN = "the model was trained on this stay or its patient"


@dataclass(frozen=True, eq=False)
class Fingerprints:
    """Hashes of how some stays' records open. They identify patients: keep them in memory, never in a saved model.

    Attributes:
        openings: one for each stay that has a measurement.
        prefixes: those of every shorter cut of the openings as well.
    """

    openings: NDArray[np.uint64]
    prefixes: NDArray[np.uint64]

    @classmethod
    def of(cls, cohort: Cohort) -> Fingerprints:
        _, hashes, is_last = _prefixes(cohort)
        return cls(hashes[is_last], hashes)

    @classmethod
    def none(cls) -> Fingerprints:
        return cls(np.zeros(0, np.uint64), np.zeros(0, np.uint64))

    def __or__(self, other: Fingerprints) -> Fingerprints:
        if not len(other.openings) or np.array_equal(self.openings, other.openings):
            return self
        if not len(self.openings):
            return other
        return Fingerprints(np.union1d(self.openings, other.openings), np.union1d(self.prefixes, other.prefixes))

    def overlap(self, cohort: Cohort) -> pd.Series:
        """By stay of `cohort`: whether it, or another stay of its patient there, is among these."""
        if not len(self.openings):
            return pd.Series(False, cohort.stays, name="seen")
        stay, hashes, is_last = _prefixes(cohort)
        found = pd.Index(hashes).isin(self.openings) | (is_last & pd.Index(hashes).isin(self.prefixes))
        return cohort.patients.isin(cohort.patients.iloc[stay[found]]).rename("seen")


def scorable(cohort: Cohort, seen: pd.Series) -> pd.Series:
    """By stay: the unseen ones, or all if this is the training cohort. A stay with no measurement cannot be told."""
    measured = np.bincount(cohort.measurements.stay, minlength=len(cohort)) > 0
    return ~seen | (not (measured & ~seen).any())


def _prefixes(cohort: Cohort) -> tuple[NDArray, NDArray[np.uint64], NDArray[np.bool_]]:
    """For each early sampling time: its stay, a hash of the record so far, and whether it is the stay's last such."""
    events = cohort.measurements
    # Whole sampling times, since the order of the values at one time is arbitrary.
    opens, counts = np.flatnonzero(events.opens_sampling_time()), np.bincount(events.stay, minlength=len(cohort))
    early = opens - (np.cumsum(counts) - counts)[events.stay[opens]] < OPENING_MEASUREMENTS
    sizes = np.diff(opens, append=len(events))[early]
    events = events.take(np.repeat(opens[early], sizes) + ranks_within(sizes))
    ends = np.cumsum(sizes)
    stay = events.stay[ends - 1]
    starts = np.searchsorted(events.stay, stay)

    def so_far(terms: NDArray) -> NDArray:
        totals = np.concatenate([np.zeros(1, terms.dtype), np.cumsum(terms)])
        return totals[ends] - totals[starts]

    # Rounded, so that a trip through a file changes nothing.
    mantissa, exponent = np.frexp(events.value + 0.0)
    rows = hash_array(np.array(events.names, object))[events.series]
    for part in (events.time.round(4) + 0.0, np.ldexp(np.round(mantissa * 2**20), exponent - 20)):
        rows = hash_array(rows ^ hash_array(part))
    is_new = ~pd.DataFrame({"stay": events.stay, "value": events.value}).duplicated().to_numpy()
    ids = hash_array(cohort.stays.astype(str).to_numpy(object))[stay]
    hashes = so_far(rows) + ids * (so_far(is_new.astype(np.int64)) < TELLING_VALUES)
    return stay, hashes, np.diff(stay, append=-1) != 0
