"""Durations, and the rule that puts a time in a step."""

import math
import re
from datetime import timedelta

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from pyro_ehr.errors import LimitError, SettingError

Duration = str | float | timedelta | np.timedelta64

# Times come from divisions such as 6 / 60, so one on a step's edge can land a rounding error past it.
TOLERANCE = 1e-9
YEAR_HOURS = 365.25 * 24
MAX_HOURS = 5 * YEAR_HOURS

_UNIT_SECONDS = {
    spelling: seconds
    for spellings, seconds in [
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 604800),
        ("mo month months", YEAR_HOURS / 12 * 3600),
        ("y yr yrs year years", YEAR_HOURS * 3600),
    ]
    for spelling in spellings.split()
}
_TERM = r"(\d+(?:\.\d+)?|\.\d+) ?([a-z]+),? ?"
_DURATION = re.compile(
    rf"(?P<sign>-?)(?P<terms>(?:{_TERM})*)(?P<plus>\+?)(?P<clock>\d+:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?)?"
)
_ISO_DURATION = re.compile(r"(-?)p(\d+[dwy])?(?:t(.+))?")


def parse_hours(text: str) -> float:
    """The hours in '1h 30min', '26:15', '1 days 02:15:00' or 'PT90M'; NaN for anything else.

    `pandas.Timedelta` is too lenient for this: it reads '1,5h' as 15 hours.
    """
    text = text.strip().lower()
    if iso := _ISO_DURATION.fullmatch(text):
        text = "".join(iso.groups(""))
    found = _DURATION.fullmatch(text)
    if not found or not (found["terms"] or found["clock"]):
        return math.nan
    terms = sum(float(count) * _UNIT_SECONDS.get(unit, math.nan) for count, unit in re.findall(_TERM, found["terms"]))
    clock = sum(float(part) * 60 ** (2 - place) for place, part in enumerate((found["clock"] or "0").split(":")))
    sign = -1 if found["sign"] else 1
    # pandas prints minus one hour as '-1 days +23:00:00'.
    return (sign * terms + (clock if found["plus"] else sign * clock)) / 3600


def to_hours(duration: Duration, name: str = "duration", *, allow_zero: bool = False) -> float:
    """Read "90min", "2d", a timedelta or a plain number of hours. `name` is the argument to blame."""
    try:
        if isinstance(duration, timedelta | np.timedelta64):
            hours = pd.Timedelta(duration) / pd.Timedelta(hours=1)
        else:
            hours = math.nan if isinstance(duration, bool) else float(duration)
    except ValueError, TypeError:
        hours = parse_hours(str(duration))
    if not math.isfinite(hours) or hours < 0 or (hours == 0 and not allow_zero):
        raise SettingError(
            f"{name}={duration!r} is not a positive duration such as '30min', '12h' or a number of hours"
        )
    return hours


def step_index(hours: ArrayLike, step: float) -> NDArray[np.int64]:
    """Step i covers (i * step, (i + 1) * step]; time 0 falls in the first."""
    return np.maximum(np.ceil(np.asarray(hours) / step - TOLERANCE).astype(np.int64) - 1, 0)


def require_plausible_lengths(
    hours: NDArray[np.float64], stay: NDArray, stays: pd.Index, advice: str = "look for a mistyped date"
) -> None:
    """Refuse a stay that lasts for years. `stay` gives the position in `stays` of each of `hours`."""
    if (hours > MAX_HOURS).any():
        longest = np.nanargmax(hours)
        raise LimitError(
            f"stay {stays[stay[longest]]} is {hours[longest] / 24 / 365:,.1f} years long and the limit is "
            f"{MAX_HOURS / YEAR_HOURS:g}; {advice}"
        )
