"""Checking what users pass, before any work is done."""

from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

from pyro_ehr.errors import LimitError, SettingError


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SettingError(f"{name} must be a whole number from {least}, not {value!r}")
    return int(value)


def tails(interval: float) -> NDArray:
    """The quantiles that bound a central `interval`."""
    if not isinstance(interval, Real) or not 0 < interval < 1:
        raise SettingError(f"interval must lie between 0 and 1, such as 0.9, not {interval!r}")
    return np.array([1 - interval, 1 + interval]) / 2


def require_room(size: float, max_gb: float, remedy: str) -> None:
    """Refuse a result of `size` bytes."""
    if not isinstance(max_gb, Real) or not max_gb > 0:
        raise SettingError(f"max_gb must be a positive number, not {max_gb!r}")
    if size > max_gb * 1e9:
        raise LimitError(f"the result would take {size / 1e9:,.4g} GB, more than max_gb={max_gb:g}; {remedy}")
