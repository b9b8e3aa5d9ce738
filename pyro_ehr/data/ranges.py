"""Where a series' training values lay, and whether new values can be in the same unit."""

import math
import re
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from pyro_ehr.data.scaling import Scale, Scaling, anonymous, winsor_bounds

# No statistic tells a lactate of 27, which is true, from a glucose of 126 where 7 was learned, which is mg/dL.
# So for these: in each usual unit, a typical value and the least and most that a living person has.
_LIMITS: dict[str, list[tuple[float, float, float]]] = {
    r"temp": [(37, 10, 47), (98.6, 55, 116)],
    r"gluc|glu\b": [(7, 0.3, 60), (125, 15, 3000)],
    r"creat|\bs?cr\b": [(1, 0.05, 30), (88, 8, 3000)],
    r"lact|lac\b": [(1.8, 0.05, 45), (16, 1.5, 400)],
    r"bili": [(0.8, 0.005, 90), (14, 1, 1500)],
    r"ha?emoglobin|\bhg?b\b": [(10.5, 1, 27), (105, 20, 270)],
    r"wbc|leu[ck]ocyte|white": [(10, 0.01, 1000), (1e4, 50, 1e6)],
    r"fio2": [(0.5, 0.001, 15), (50, 1.5, 150)],
    r"ha?ematocrit|hct": [(0.31, 0.03, 1), (31, 3, 100)],
    r"platelet|plt": [(200, 0.5, 3500), (2e5, 1000, 3.5e6)],
}
# With fewer patients, a skewed series' range is too uncertain to call a value impossible by that alone.
WELL_KNOWN = 30
# The smallest factor between two units that is looked for; Celsius to Fahrenheit is 2.7, and kg to lb 2.2.
UNIT_RATIO = 1.6
MIN_STAYS_SHIFTED = 8
# With fewer patients, a range has yet to show its tails.
FULLY_KNOWN = 1000


@dataclass(frozen=True)
class Range:
    """In the user's units. `low` and `high` bound nearly all values; `usual_low` and `usual_high`, 90% of stays.

    `strays_*` say whether training itself had impossible values, below and above: the artefacts of a loose line, say.
    """

    low: float
    usual_low: float
    middle: float
    usual_high: float
    high: float
    patients: int
    strays_below: bool = False
    strays_above: bool = False

    @classmethod
    def learn(cls, values: NDArray, stays: NDArray, patients: NDArray) -> Range:
        """`stays`, which is sorted, and `patients` number the owner of each value."""
        low, high = winsor_bounds(values, patients, 0.002)
        usual = np.quantile(_one_for_each_stay(values, stays), [0.05, 0.5, 0.95]).clip(low, high)
        usual_low, middle, usual_high = (anonymous(value, values, patients) for value in usual)
        known = cls(low, usual_low, middle, usual_high, high, len(np.unique(patients)))
        least, most = known._general_limits()
        return replace(known, strays_below=bool(values.min() < least), strays_above=bool(values.max() > most))

    @classmethod
    def of_scale(cls, scale: Scale, patients: int) -> Range:
        """The nearest that a model without ranges can tell. Any series but a narrow one may have had low artefacts."""
        low, high = scale.typical_low, scale.typical_high
        usual_low, middle, usual_high = Scaling((scale,)).to_user(np.array([-2.0, 0, 2])).clip(low, high).tolist()
        return cls(low, usual_low, middle, usual_high, high, patients, strays_below=low < middle / 1.5)

    def __str__(self) -> str:
        return f"{self.low:.4g} to {self.high:.4g}"

    def foreign(self, name: str, values: NDArray) -> NDArray[np.bool_]:
        """The values that no patient has in this unit. Zero is zero in every unit, so it is never among them."""
        least, most = self._clinical_limits(name) or self._general_limits()
        return (values > 0) & ((values < least) | (values > most))

    def foreign_alone(self, name: str, values: NDArray) -> NDArray[np.bool_]:
        """Those of them that show another unit even in a single stay, as training had no artefact like them."""
        usual_artefact = np.where(values < self.middle, self.strays_below, self.strays_above)
        return self.foreign(name, values) & (~usual_artefact | bool(self._clinical_limits(name)))

    def far(self, values: NDArray) -> NDArray[np.bool_]:
        """The values that lie as far past the range as its end does from its middle, or past a small one, further."""
        reach = max(1, FULLY_KNOWN / self.patients) ** 0.5
        # The least margin serves a series that is mostly at one end of its range.
        below, above = np.maximum([self.middle - self.low, self.high - self.middle], (self.high - self.low) / 4) * reach
        return ((values < self.low - below) | (values > self.high + above)) & (self.high > self.low)

    def other_unit(self, name: str, values: NDArray, stays: NDArray, alone: bool) -> bool:
        """Whether a cohort's values are in another unit. `alone` says that it is a single stay."""
        foreign = (self.foreign_alone if alone else self.foreign)(name, values)
        sizes = np.bincount(stays)
        wrong = np.count_nonzero(2 * np.bincount(stays, foreign) > sizes)
        # One stay among others may hold a typing error, and a small minority gets cautions.
        share = wrong / np.count_nonzero(sizes)
        if (share > 1 / 2 and (alone or wrong > 1)) or (share > 1 / 4 and wrong >= MIN_STAYS_SHIFTED):
            return True
        each = _one_for_each_stay(values, stays)
        if len(each) >= 20 and max(np.mean(each > self.high), np.mean(each < self.low)) > 0.9 and self.high > self.low:
            return True
        if len(each) < MIN_STAYS_SHIFTED or self.patients < WELL_KNOWN or self.usual_low <= 0:
            return False
        # Units that overlap, such as kg and lb, show only in that most stays lie where few did.
        ratio, enough = np.median(each) / self.middle, 0.7 * len(each) + 1.5
        if ratio > UNIT_RATIO:
            return bool(np.count_nonzero(each > self.usual_high) >= enough)
        return bool(0 < ratio < 1 / UNIT_RATIO and np.count_nonzero(each < self.usual_low) >= enough)

    def _clinical_limits(self, name: str) -> tuple[float, float] | None:
        for typical, least, most in _usual_units(name):
            if typical / 2 < self.middle < typical * 2 and least < self.usual_low and self.usual_high < most:
                return least, most
        return None

    def _general_limits(self) -> tuple[float, float]:
        """Well past the range, and in logs several times as far from the middle as the range's end."""
        low, middle, high = self.low, self.middle, self.high
        if middle <= 0 or high <= low:
            return -math.inf, math.inf
        reach = 3 if self.patients >= WELL_KNOWN else 8
        most = max(2 * high, middle * min(high / middle, 1e6) ** reach)
        if self.patients >= WELL_KNOWN:
            most = min(most, max(5 * high, 40 * middle))
        if low < middle / 6:  # What runs down towards zero has no floor but an assay's.
            return -math.inf, most
        is_narrow = low > 0.8 * middle and high < 1.2 * middle
        return low / 2 if is_narrow else min(low / reach, middle / 10), most


@cache
def _usual_units(name: str) -> list[tuple[float, float, float]]:
    spelling = name.lower().replace("_", " ")
    return [unit for pattern, units in _LIMITS.items() if re.search(pattern, spelling) for unit in units]


def _one_for_each_stay(values: NDArray, stays: NDArray) -> NDArray:
    """The value halfway through each stay's record, so that closely watched stays weigh no more than others."""
    starts = np.flatnonzero(np.diff(stays, prepend=-1))
    return values[starts + np.diff(starts, append=len(stays)) // 2]
