"""Numbers such as 999 and -1 that an export writes where it has no value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pyro_ehr.data.events import as_numbers

if TYPE_CHECKING:
    from pyro_ehr.data.cohort import Cohort

CODES = (99, 999, 999.9, 9999, 9999.9, 99999, 999999, 9999999, -1, -9, -99, -99.9, -999, -999.9, -9999, -99999, -999999)
# A platelet count of 999 is two or three times the highest usual one; a blood pressure of 999 is over four times.
FAR_RATIO = 3.5
# Fewer stays than this say too little of what a series can be. A model's own ranges judge their values later.
MIN_STAYS = 10
MIN_SPIKE = 10

# From a series' name, its values, their stays, and whether it is static, to the codes that mean "no value" there.
Finder = Callable[[str, NDArray, NDArray, bool], list[float]]


def impossible_codes(low: float, high: float) -> list[float]:
    """The codes that cannot be true in a series nearly all of whose values lie between `low` and `high`."""
    # -1 goes on from a short scale such as 0, 1, 2, and is the other half of a coding as 1 and -1.
    on_scale = (low == 0 and high in range(5)) or low == high == 1
    below = [code for code in CODES if code < FAR_RATIO * min(low, 0) and not (code == -1 and on_scale)]
    # One 99 is as likely to be a temperature or a creatinine in another unit.
    return below + [code for code in CODES if code > max(99, FAR_RATIO * high)]


def codes_among(values: NDArray, stays: NDArray, min_stays: int = MIN_STAYS) -> list[float]:
    """The codes in one series that its other values show to be no measurements."""
    real = ~np.isin(values, CODES)
    if len(np.unique(stays[real])) < min_stays:
        return []
    others = values[real]
    low, high = np.quantile(others, 0.002, method="lower"), np.quantile(others, 0.998, method="higher")
    impossible, found = impossible_codes(low, high), []
    for code in np.unique(values[~real]).tolist():
        count, near = int((values == code).sum()), int((abs(others - code) <= abs(code) / 10).sum())
        # A glucose can be 999, but not several times as often as all the values around it together.
        spike = abs(code) > 100 and count >= max(MIN_SPIKE, len(values) / 200, 3 * near)
        if code in impossible or spike or (code == 99 and count >= 3 and code > FAR_RATIO * high):
            found.append(code)
    return found


def without_sentinels(cohort: Cohort, find: Finder | None = None) -> Cohort:
    """Take the codes out, count them in `notes` and list them in `sentinels`. By default the cohort judges itself."""
    find = find or (lambda _, values, stays, __: codes_among(values, stays))
    events, static = cohort.measurements, cohort.static.copy()
    counts: dict[str, int] = {}
    sentinels = dict(cohort.sentinels)

    def coded(name: str, values: NDArray, stays: NDArray, is_static: bool) -> NDArray[np.bool_]:
        codes = find(name, values, stays, is_static)
        for code in codes:
            if count := np.count_nonzero(values == code):
                counts[f"values of {name!r} that are {code:.7g}, a code for no value"] = int(count)
                sentinels[name] = sorted({*sentinels.get(name, ()), float(code)})
        return np.isin(values, codes)

    wrong = np.zeros(len(events), bool)
    for series in np.unique(events.series[np.isin(events.value, CODES)]):
        rows = np.flatnonzero(events.series == series)
        wrong[rows] = coded(events.names[series], events.value[rows], events.stay[rows], False)
    for name, column in cohort.static.select_dtypes("number").items():
        values = as_numbers(column, str(name)).copy()
        if np.isin(values, CODES).any():
            known = np.flatnonzero(~np.isnan(values))
            if len(blank := known[coded(str(name), values[known], known, True)]):
                values[blank] = np.nan
                static[name] = values
    if not counts:
        return cohort
    return replace(cohort, measurements=events.take(~wrong), static=static, sentinels=sentinels).noting(counts)
