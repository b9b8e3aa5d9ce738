"""Finding the stays that a patient's timestamped rows fall in."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from pyro_ehr.data.events import ranks_within

MICROSECONDS_PER_HOUR = 3600e6
MICROSECONDS_PER_DAY = 24 * MICROSECONDS_PER_HOUR
HOURS_PER_YEAR = 365.2425 * 24


def microseconds(timestamps: ArrayLike) -> NDArray[np.float64]:
    """Since 1970, with NaN for none. Floats hold these exactly, and MIMIC's shifted dates overflow nanoseconds."""
    times = np.asarray(timestamps).astype("datetime64[us]")
    return np.where(np.isnat(times), np.nan, times.astype(np.int64))


def day_of(time: NDArray[np.float64]) -> NDArray[np.float64]:
    """The midnight that begins each time's day. A time that equals it may be only a date."""
    return np.floor(time / MICROSECONDS_PER_DAY) * MICROSECONDS_PER_DAY


def timed_by(time: NDArray[np.float64], other: NDArray[np.float64]) -> NDArray[np.float64]:
    """`time`, or `other` where `time` is only the date of that."""
    return np.where(time == day_of(other), other, time)


class Windows:
    """Each stay's closed interval, from `begin` (microseconds) for `hours`. A patient's stays may overlap."""

    def __init__(self, patients: ArrayLike, begin: ArrayLike, hours: ArrayLike) -> None:
        self.begin = np.asarray(begin, np.float64)
        self.end = self.begin + np.round(np.asarray(hours, np.float64) * MICROSECONDS_PER_HOUR)
        codes, self._patients = pd.factorize(pd.Index(patients))
        self._order = np.lexsort((self.begin, codes))
        codes = codes[self._order]
        # NumPy orders complex numbers by real and then imaginary part: here by patient and then time.
        self._begins = codes + 1j * self.begin[self._order]
        self._latest_ends = codes + 1j * pd.Series(self.end[self._order]).groupby(codes).cummax().to_numpy()

    def touching(
        self, patients: ArrayLike, begin: NDArray[np.float64], end: NDArray[np.float64]
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The row and the stay of every pair in which the row's interval meets the stay's. A NaN meets nothing."""
        codes = self._patients.get_indexer(patients)
        first = np.searchsorted(self._latest_ends, codes + 1j * begin)
        last = np.searchsorted(self._begins, codes + 1j * end, side="right")
        counts = np.where(np.isnan(begin + end), 0, np.maximum(last - first, 0))
        row = np.repeat(np.arange(len(codes)), counts)
        stay = self._order[first[row] + ranks_within(counts)]
        meets = self.end[stay] >= begin[row]
        return row[meets], stay[meets]

    def hours(self, stay: NDArray[np.intp], time: NDArray[np.float64]) -> NDArray[np.float64]:
        """Hours since each stay began."""
        return (time - self.begin[stay]) / MICROSECONDS_PER_HOUR
