"""Records that show, by falling silent, that their stay ended inside the window."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.events import Events
from pyro_ehr.errors import DataError

# A record is not silent for missing the window's last tenth.
_GRACE = 0.1
# Silence tells the label if, this many standard errors from chance, it does one of three things.
_MIN_Z = 4.0
# Its hour reaches this AUROC.
_AUROC = 0.68
# It parts the stays, with at least this share on each side, into groups whose event rates lie this far apart.
_SHARE, _RATE_GAP = 0.1, 0.25
# It all but rules out one label, making it this many times rarer, in at least this many stays.
_RARER, _MIN_SILENT = 10, 10


def refuse_telling_silence(
    measurements: Events, last: NDArray[np.float64], labels: NDArray[np.float64], window: float, advice: str
) -> None:
    """`last` is the hour of each stay's last row, even after the window; NaN where the stay is known to end early.

    A stay is silent if it then goes without a row for longer than it ever did before, so sparse records are not.
    """
    gaps = np.diff(measurements.time, prepend=0)
    opens = np.diff(measurements.stay, prepend=-1) != 0
    longest = np.full(len(last), _GRACE * window)
    np.maximum.at(longest, measurements.stay, np.where(opens, measurements.time, gaps))
    known = ~np.isnan(labels) & ~np.isnan(last)
    silent, events = (window - last > longest)[known], labels[known] == 1
    if not _tells(np.where(silent, last[known], window), silent, events):
        return
    raise DataError(
        f"{silent.sum():,} labelled records fall silent before hour {window:g}, and that tells the label: "
        f"{events[silent].mean():.0%} of them are events"
        + ("" if silent.all() else f", against {events[~silent].mean():.0%} of the rest")
        + f". A risk at that hour is for stays that are still under way; {advice}"
    )


def _tells(hours: NDArray[np.float64], silent: NDArray[np.bool_], events: NDArray[np.bool_]) -> bool:
    if events.all() or not events.any() or np.ptp(hours) == 0:
        return False
    ranks = pd.Series(hours).rank().to_numpy()
    if abs(np.corrcoef(ranks, events)[0, 1]) * np.sqrt(len(ranks) - 1) < _MIN_Z:
        return False
    if 0.5 + abs(ranks[events].mean() - ranks[~events].mean()) / len(ranks) >= _AUROC:
        return True
    if not _MIN_SILENT <= silent.sum() <= (1 - _SHARE) * len(silent):
        return False
    rate, usual = events[silent].mean(), events[~silent].mean()
    parts = silent.mean() >= _SHARE and abs(rate - usual) >= _RATE_GAP
    return bool(parts or rate * _RARER <= usual or (1 - rate) * _RARER <= 1 - usual)
