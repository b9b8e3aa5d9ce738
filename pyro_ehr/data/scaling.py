"""From the user's units to the models' scale, and back."""

from dataclasses import astuple, dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

SAMPLE_SIZE = 2001
FAR = 1e30
# How far past the clipping bounds an imputation may lie, in standard deviations.
REACH = 2.0
# What fewer patients have cannot be learned from, and may name a person; it must not reach a saved model.
MIN_PATIENTS = 5


@dataclass(frozen=True)
class Scale:
    """One series' map: u = (warp(x - anchor) - centre) / spread, then clipped to [low, high].

    warp(x) is asinh(x / width), a logarithm that is defined everywhere, or x itself where `width` is 0.
    `floor` is the least value to report, and `typical_low` and `typical_high` bound nearly all training values.
    """

    anchor: float = 0.0
    width: float = 0.0
    centre: float = 0.0
    spread: float = 1.0
    low: float = 0.0
    high: float = 0.0
    floor: float = -FAR
    typical_low: float = -FAR
    typical_high: float = FAR

    @classmethod
    def learn(cls, values: NDArray, tail: float = 0.002, unskew: bool = True, patients: NDArray | None = None) -> Scale:
        """Winsorise `tail` of each end and standardise. With `unskew`, a skewed series is warped first.

        Given the patient of each value, no single patient sets either end.
        """
        if len(values) == 0:
            return cls()
        # Evenly spaced quantiles stand in for the values, so that neither their order nor their number matters.
        levels = np.linspace(0, 1, SAMPLE_SIZE).clip(tail, 1 - tail)
        sample = np.interp(levels * (len(values) - 1), np.arange(len(values)), np.sort(values))
        if patients is not None:
            sample = sample.clip(*winsor_bounds(values, patients, tail))
        anchor, width = _straightening_warp(sample) if unskew else (0.0, 0.0)
        warped = _warp(sample - anchor, width)
        centre, spread = warped.mean(), warped.std()
        if spread <= 1e-9 * abs(centre):
            spread = values.std() if values.max() > values.min() else max(abs(centre), 1.0) * 0.01
        # The margin keeps values just past the training range apart, and a rare flag's 1 apart from its 0.
        margin = 1.0 if unskew else 0.0
        low, high = (warped[[0, -1]] - centre) / spread + [-margin, margin]
        floor = 0.0 if values.min() >= 0 else -FAR
        return cls(*map(float, (anchor, width, centre, spread, low, high, floor, sample[0], sample[-1])))


@dataclass(frozen=True)
class Scaling:
    """The scales of several series. `series` indexes them for each value, and defaults to the last axis."""

    scales: tuple[Scale, ...]

    @cached_property
    def _table(self) -> NDArray:
        return np.array([astuple(scale) for scale in self.scales]).reshape(-1, 9).T

    @cached_property
    def learned(self) -> NDArray[np.bool_]:
        """False for a series that had too few patients to learn from, so that not even its units are known."""
        return np.array([scale != Scale() for scale in self.scales], bool)

    def to_model(self, values: NDArray, series: NDArray | slice = slice(None), clip: bool = True) -> NDArray:
        anchor, width, centre, spread, low, high = self._table[:6, series]
        scaled = (_warp(values - anchor, width) - centre) / spread
        return np.clip(scaled, low, high) if clip else scaled

    def to_user(self, scaled: NDArray, series: NDArray | slice = slice(None)) -> NDArray:
        """The inverse map. Far tails are cut, as sinh would blow them up, and so is anything below the floor."""
        anchor, width, centre, spread, low, high, floor = self._table[:7, series].astype(scaled.dtype)
        values = np.clip(scaled, low - REACH, high + REACH)
        # In place, as this may be all the draws of a cohort.
        values *= spread
        values += centre
        np.sinh(values, out=values, where=width > 0)
        values *= np.where(width > 0, width, 1)
        values += anchor
        return np.maximum(values, floor, out=values)

    def log_slope(self, values: NDArray, series: NDArray | slice = slice(None)) -> NDArray:
        """log du/dx, which turns a density on the model's scale into one in the user's units."""
        anchor, width, _, spread = self._table[:4, series]
        return -np.log(spread * np.where(width > 0, np.hypot(values - anchor, width), 1.0))


def winsor_bounds(values: NDArray, patients: NDArray, tail: float) -> tuple[float, float]:
    """The quantiles at `tail`, drawn in to between the extremes of two patients. `patients` numbers them from 0."""
    bounds = []
    for sign in (-1, 1):
        extremes = np.full(patients.max() + 1, -np.inf)
        np.maximum.at(extremes, patients, sign * values)
        extremes = np.sort(extremes[np.isfinite(extremes)])[::-1]
        bound = np.quantile(sign * values, 1 - tail)
        if len(extremes) >= MIN_PATIENTS:
            # Where there are patients to spare, the most extreme has no say at all: it may be a typing error.
            first = int(len(extremes) >= 2 * MIN_PATIENTS)
            bound = min(bound, extremes[first : first + 2].mean())
        bounds.append(anonymous(sign * bound + 0.0, values, patients))
    return min(bounds), max(bounds)


def anonymous(value: float, values: NDArray, patients: NDArray) -> float:
    """`value`, or if only a few patients have that very number, one between it and the next towards the middle."""
    holders = len(np.unique(patients[np.isclose(values, value, rtol=1e-12, atol=0)]))
    if not 0 < holders < MIN_PATIENTS or len(np.unique(patients)) < MIN_PATIENTS:
        return float(value)
    others = values[~np.isclose(values, value, rtol=1e-12, atol=0)]
    above, below = others[others > value], others[others < value]
    return float(value + (above.min() if len(above) > len(below) else below.max())) / 2


def _warp(offset: NDArray, width: NDArray | float) -> NDArray:
    return np.where(width > 0, np.arcsinh(offset / np.where(width > 0, width, 1.0)), offset)


def _skew(values: NDArray) -> float:
    centred = values - values.mean()
    return float((centred**3).mean() / (centred.var() ** 1.5 or np.inf))


def _straightening_warp(sample: NDArray) -> tuple[float, float]:
    """The anchor and width of the mildest warp that removes most of the skew of a sorted sample.

    A mildly skewed series stays linear, which keeps sums such as mean pressure = (2 diastolic + systolic) / 3 linear.
    """
    skew = _skew(sample)
    if abs(skew) < 1.5:
        return 0.0, 0.0
    anchor = sample[0] if skew > 0 else sample[-1]
    distances = np.abs(sample - anchor)
    narrowest = np.quantile(distances[distances > 0], 0.2)
    for width in np.geomspace(distances.max(), narrowest, 12):
        if abs(_skew(_warp(sample - anchor, width))) < 0.5:
            break
    return anchor, width
