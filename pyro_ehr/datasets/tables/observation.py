"""Which entries fall inside their stay and the window."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.events import Events
from pyro_ehr.data.time import TOLERANCE, require_plausible_lengths
from pyro_ehr.datasets.tables.plausibility import require_plausible_ends, require_plausible_times
from pyro_ehr.datasets.tables.rows import Rows
from pyro_ehr.datasets.tables.series import Entries
from pyro_ehr.datasets.tables.timeline import Timeline, Times


class Observation:
    """The hours for which each stay is observed. `window` is infinite for whole records.

    Attributes:
        placed: the stays that have a start, and do not end before it. Nothing is observed of the others.
    """

    def __init__(self, timeline: Timeline, stays: pd.Index, window: float, labelled: NDArray[np.bool_]) -> None:
        self.timeline, self._stays, self.window, self._labelled = timeline, stays, window, labelled
        self._ends, self._last = timeline.lengths(), np.zeros(len(stays))
        self._onsets = np.full(len(stays), np.nan)
        self.placed = np.ones(len(stays), bool)
        if timeline.start is not None:
            self._leave_out_slips(timeline.unstarted, timeline.start, "with no start")
        if timeline.end is not None:
            self._leave_out_slips(self._ends < 0, timeline.end, "that end before they start")
            require_plausible_ends(timeline.end, self._ends, stays)

    @property
    def lengths(self) -> NDArray[np.float64]:
        """Where no end is known, a label shows that the stay is over, and it is taken to have filled the window.

        A stay with neither may be under way, so it lasts up to the last of the entries that have been timed so far.
        """
        unended = np.where(self._labelled & np.isfinite(self.window), self.window, self._last)
        lengths = np.fmin(np.where(np.isnan(self._ends), unended, self._ends), self._onsets).clip(0, self.window)
        advice = "look for a mistyped date, or keep its first years with window="
        require_plausible_lengths(lengths, np.arange(len(lengths)), self._stays, advice)
        return lengths

    @property
    def last_seen(self) -> NDArray[np.float64]:
        """The last hour at which each stay is known to go on; NaN if it is known to end inside the window."""
        ended = np.where(self._ends < self.window - TOLERANCE, np.nan, self._ends)
        return np.where(self.placed, np.where(np.isnan(self._ends), self._last, ended), np.nan)

    @property
    def follow_up(self) -> NDArray[np.float64]:
        """The hour up to which an event would have been seen, whatever the window."""
        return np.where(np.isnan(self._ends), self._last, self._ends)

    def stop_at(self, onsets: NDArray[np.float64], last_rows: NDArray[np.float64]) -> None:
        """Observe no stay past its onset. One with no end lasts up to that, or else at least up to its last row."""
        self._onsets, self._last = onsets, np.fmax(self._last, np.where(np.isnan(onsets), last_rows, onsets))

    def leave_out(self, stays: NDArray[np.bool_], reason: str) -> None:
        self._note(f"stays {reason}, left out", stays & self.placed)
        self.placed &= ~stays

    def measurements(self, entries: Entries, rows: Rows) -> Events:
        times, stay = self.timeline.times, rows.stay[entries.row]
        hours = self.timeline.hours(times, stay, entries.row)
        require_plausible_times(times, hours, stay, self._stays, self.window)
        return self._events("measurements", entries, stay, hours)

    def treatments(self, entries: Entries, rows: Rows, times: Times) -> Events:
        stay = rows.stay[entries.row]
        return self._events("treatments", entries, stay, self.timeline.hours(times, stay, entries.row))

    def _events(self, what: str, entries: Entries, stay: NDArray, hours: NDArray[np.float64]) -> Events:
        """Keep one of each entry that is observed."""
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
        np.fmax.at(self._last, stay, hours)
        kept = np.ones(len(hours), bool)
        for reason, wrong in [
            ("of stays that are left out", ~self.placed[stay]),
            ("with no time", np.isnan(hours)),
            ("before the start of their stay", hours < 0),
            ("after the end of their stay", hours > (self._ends + TOLERANCE)[stay]),
            ("after the window", hours > self.window + TOLERANCE),
        ]:
            self._note(f"{what} {reason}", wrong & kept)
            kept &= ~wrong
        return kept

    def _leave_out_slips(self, wrong: NDArray[np.bool_], times: Times, reason: str) -> None:
        """A few such stays are slips. If most are so, the column is not the one that was meant."""
        if wrong.mean() > 0.5:
            argument = "start" if times is self.timeline.start else "end"
            raise times.column.error(
                f"{wrong.sum():,} of {len(wrong):,} are stays {reason}, such as {self._stays[wrong.argmax()]}; "
                f"name the right column with {argument}="
            )
        self.leave_out(wrong, reason)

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
