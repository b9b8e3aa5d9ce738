"""Recalibrating risks, and sharing them between the experts, on stays that they did not learn from."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit, ndtri, softmax

from pyro_ehr.data import Cohort
from pyro_ehr.errors import DataError

# The scales of Student-t priors on the log slope and on the shift. A few events leave the risks nearly as they are,
# and the heavy tails still let clear evidence move them far.
FOR_NEW_STAYS = np.array([0.15, 0.15])
# The training stays are all that is known of the event rate, so nothing holds the shift back.
FOR_TRAINING_STAYS = np.array([0.25, 2.0])
# The prior standard deviation of the log odds of the network's share.
SHARE_SPREAD = 0.5
CENTRING_ROUNDS = 8


class Cases(NamedTuple):
    """What some log odds are judged by, each [case]. They add to `baseline`. An outcome should weigh about 1 in all."""

    labels: NDArray
    weights: NDArray
    baseline: NDArray

    @classmethod
    def of(cls, labels: NDArray, weight: float = 1.0) -> Cases:
        return cls(labels, np.full(len(labels), weight), np.zeros(len(labels)))

    def take(self, chosen: NDArray) -> Cases:
        return Cases(*(part[chosen] for part in self))


def can_calibrate(validation: Cohort) -> bool:
    return validation.labels.nunique() == 2 or (validation.onsets is not None and validation.strata.any())


def require_both_outcomes(validation: Cohort) -> None:
    if not can_calibrate(validation):
        found = (
            "no event" if validation.kinds else "labels of one class only" if validation.labels.count() else "no labels"
        )
        raise DataError(f"the validation stays have {found}; judging and recalibrating a risk needs both outcomes")


@dataclass(frozen=True)
class Calibration:
    """A rising linear map of the log odds. Its slope and its shift at `centre` have these posterior spreads."""

    slope: float = 1.0
    intercept: float = 0.0
    centre: float = 0.0
    slope_spread: float = 0.0
    shift_spread: float = 0.0

    def __call__(self, log_odds: NDArray) -> NDArray:
        return self.slope * log_odds + self.intercept

    def band(self, band: NDArray, interval: float) -> NDArray:
        """Map the log odds [3, ...] of a risk and its interval's ends, and widen that by the map's own uncertainty."""
        risk, low, high = self(band)
        doubt = ndtri((1 + interval) / 2) * np.hypot(self.shift_spread, self.slope_spread * (band[0] - self.centre))
        return np.array([risk, risk - np.hypot(risk - low, doubt), risk + np.hypot(high - risk, doubt)])

    def drawn(
        self, log_odds: NDArray, risk: NDArray, rng: np.random.Generator, baseline: NDArray | float = 0.0
    ) -> NDArray:
        """Map each draw of `log_odds` [..., draw] by a draw of the map. Both add to `baseline` [..., 1].

        The map is learned for the log odds `risk` [...] of the mean risk, so the draws are moved to keep that mean.
        """
        shift, tilt = rng.standard_normal((2, log_odds.shape[-1]))
        drawn = (
            baseline + self(log_odds) + self.shift_spread * shift + self.slope_spread * tilt * (log_odds - self.centre)
        )
        for _ in range(CENTRING_ROUNDS):
            mean = expit(drawn).mean(-1, keepdims=True).clip(1e-15, 1 - 1e-15)
            drawn += baseline + self(risk)[..., None] - logit(mean)
        return drawn

    @classmethod
    def learn(cls, log_odds: NDArray, cases: Cases, prior: NDArray = FOR_NEW_STAYS) -> Calibration:
        """The most probable map."""
        return _most_probable(log_odds, cases, prior)[0]


def learn_share(additive: NDArray, network: NDArray, cases: Cases, expected: float) -> float:
    """The posterior mean of the network's share of the log odds, given each expert's for stays that it never saw."""
    shares = expit(logit(expected) + SHARE_SPREAD * (scores := np.linspace(-4, 4, 17)))
    costs = [_most_probable(additive + share * (network - additive), cases, FOR_TRAINING_STAYS)[1] for share in shares]
    return float(softmax(-np.array(costs) - scores**2 / 2) @ shares)


def _most_probable(log_odds: NDArray, cases: Cases, prior: NDArray) -> tuple[Calibration, float]:
    """The map, and minus its log posterior density."""
    labels, weights, baseline = cases
    # Around the information-weighted centre, slope and shift are nearly independent.
    centre = np.average(log_odds, weights=weights * expit(baseline + log_odds) * expit(-baseline - log_odds) + 1e-12)

    def mapped(parameters: NDArray) -> NDArray:
        return baseline + np.exp(parameters[0]) * (log_odds - centre) + centre + parameters[1]

    def cost(parameters: NDArray) -> float:
        penalty = 2 * np.log1p((parameters / prior) ** 2 / 3).sum()
        return penalty - weights @ log_expit(mapped(parameters) * (2 * labels - 1))

    best = minimize(cost, np.zeros(2), method="L-BFGS-B", bounds=[(-4, 4), (-20, 20)])
    slope, information = np.exp(best.x[0]), weights * expit(mapped(best.x)) * expit(-mapped(best.x))
    of_data = np.array([information @ (slope * (log_odds - centre)) ** 2, information.sum()])
    spreads = (of_data + 4 / (3 * prior**2 + best.x**2)) ** -0.5 * [slope, 1]
    return Calibration(*map(float, (slope, centre * (1 - slope) + best.x[1], centre, *spreads))), best.fun
