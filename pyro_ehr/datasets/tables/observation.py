"""Which entries fall inside their stay and the window."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.events import Events
from pyro_ehr.data.time import TOLERANCE, require_plausible_lengths
from pyro_ehr.datasets.tables.rows import Rows
from pyro_ehr.datasets.tables.series import Entries
from pyro_ehr.datasets.tables.timeline import Timeline, Times


class Observation:
    """The hours for which each stay is observed. `window` is infinite for whole records."""

    def __init__(self, timeline: Timeline, stays: pd.Index, window: float) -> None:
        self.timeline, self._stays, self._window, self._ends = timeline, stays, window, timeline.lengths()
        require_plausible_lengths(self._ends, np.arange(len(stays)), stays)

    @property
    def lengths(self) -> NDArray[np.float64]:
        """NaN for a stay that lasts up to its last row.

        With a window none does: whether a stay has rows after the window is itself news from after the window.
        """
        return self._ends if np.isinf(self._window) else np.fmin(self._ends, self._window)

    def events(self, what: str, entries: Entries, rows: Rows, times: Times) -> Events:
        """Time the entries, and keep one of each that is observed."""
        stay = rows.stay[entries.row]
        hours = self.timeline.hours(times, stay, entries.row)
        kept = self.covers(what, stay, hours)
        chosen = slice(None) if kept.all() else kept
        events = Events.checked(
            entries.names, self._stays, stay[chosen], hours[chosen], entries.series[chosen], entries.value[chosen]
        )
        repeated = _repeats(events)
        self._note(f"{what} that repeat another's time and value", repeated)
        return events.take(~repeated)

    def covers(self, what: str, stay: NDArray, hours: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Which of these times are observed. The others are counted as `what`."""
        # Before the window cuts them: after a mistyped first date, it would cut all the true rows.
        require_plausible_lengths(np.where(np.isnan(self._ends)[stay], hours, 0), stay, self._stays)
        kept = np.ones(len(hours), bool)
        for reason, wrong in [
            ("with no time", np.isnan(hours)),
            ("before the start of their stay", hours < 0),
            ("after the end of their stay", hours > (self._ends + TOLERANCE)[stay]),
            ("after the window", hours > self._window + TOLERANCE),
        ]:
            self._note(f"{what} {reason}", wrong & kept)
            kept &= ~wrong
        return kept

    def _note(self, reason: str, rows: NDArray[np.bool_]) -> None:
        self.timeline.times.column.reading.note(reason, np.count_nonzero(rows))


def _repeats(events: Events) -> NDArray[np.bool_]:
    """An export's joins repeat rows, and a model would take two equal values for a test that has no noise."""
    # Events are sorted, so only those at the same moment as a neighbour need comparing.
    opens = np.ones(len(events) + 1, bool)
    opens[1:-1] = (events.stay[1:] != events.stay[:-1]) | (events.time[1:] != events.time[:-1])
    shared = np.flatnonzero(~(opens[:-1] & opens[1:]))
    series_at_moment = np.cumsum(opens[shared]) * len(events.names) + events.series[shared]
    repeated = np.zeros(len(events), bool)
    repeated[shared] = pd.DataFrame({"what": series_at_moment, "value": events.value[shared]}).duplicated()
    return repeated
