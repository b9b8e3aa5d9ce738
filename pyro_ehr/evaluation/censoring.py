"""Weights that let the stays whose outcome is known stand in for those whose follow-up ended first."""

import numpy as np

# With a smaller chance of being followed through the horizon, one stay would stand in for more than twenty.
LEAST_FOLLOWED = 0.05
# Times are differences, so equal ones can be a rounding error apart.
DECIMALS = 8


def censoring_weights(left: np.ndarray, censored: np.ndarray, horizon: float) -> np.ndarray:
    """For the stays at risk at one hour: one over the chance of being followed until the outcome was known.

    That chance is Kaplan and Meier's estimate. A stay that is censored inside the horizon gets 0. If hardly anyone is
    followed through it, only early events are known and no weights can put that right, so all are NaN.

    Args:
        left: the hours until each stay's first event, or the end of its follow-up.
        censored: whether that is the end of follow-up. An event at the same time as another stay's end comes first.
    """
    left = left.round(DECIMALS)
    lost = censored & (left < round(horizon, DECIMALS))
    if not lost.any():
        return np.ones(len(left))
    times, losses = np.unique(left[lost], return_counts=True)
    staying = len(left) - np.searchsorted(np.sort(left), times, side="right") + losses
    followed = np.append(1, np.cumprod(1 - losses / staying))
    if followed[-1] < LEAST_FOLLOWED:
        return np.full(len(left), np.nan)
    return ~lost / followed[np.searchsorted(times, left)]
