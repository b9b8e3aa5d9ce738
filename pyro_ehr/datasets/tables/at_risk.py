"""Each stay's time at risk: up to its first onset, or to the end of its follow-up."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data import Cohort
from pyro_ehr.data.onsets import ended_at
from pyro_ehr.data.time import TOLERANCE
from pyro_ehr.datasets.tables.observation import Observation
from pyro_ehr.datasets.tables.onsets import OnsetReader
from pyro_ehr.errors import DataError, SettingError

# If none of this many onsets lies inside its stay, they are on another clock.
_MIN_LATE = 5
_UNDER_WAY_SHARE = 0.2


def onset_columns(onsets: Any, label: str | None, two_labels: str | None) -> dict[str, str]:
    """`read_table`'s argument, checked; empty if it was not given."""
    if onsets is None:
        return {}
    if not isinstance(onsets, Mapping) or not onsets or not all(isinstance(name, str) for name in onsets.values()):
        raise SettingError("onsets= must name a column for each kind of event, as in onsets={'sepsis': 'Sepsis time'}")
    if label not in (None, "label") or two_labels is not None:
        raise labels_beside_onsets("label" if two_labels is None else "two_labels")
    return {str(kind): name for kind, name in onsets.items()}


def labels_beside_onsets(argument: str) -> SettingError:
    return SettingError(f"{argument}= is for one label for each stay, and onsets= for events in time; give only one")


class AtRisk:
    """The onsets of all kinds, on a `reader`'s timeline."""

    def __init__(self, reader: OnsetReader, columns: Mapping[str, str]) -> None:
        self._reader, self._columns, self._note = reader, columns, reader.extract.reading.note
        timeline, events = reader.timeline, reader.extract.events
        found = [reader.read(name) for name in columns.values()]
        hours, bare = np.array([part.hours for part in found]), np.array([part.bare for part in found])
        self._note("onsets known only by their day, taken as its start", (bare & ~np.isnan(hours)).sum())
        # On a day that has an onset with no time of day, nothing says which came first.
        day = np.fmin.reduce(np.where(bare, hours, np.nan))
        self._hours = np.where((day < hours) & (hours < day + 24), day, hours)
        self._first = np.fmin.reduce(self._hours)
        self._last_row = events.extremes(timeline.hours(timeline.times, events.stay))[1]
        for part in found:
            self._last_row = np.fmax(self._last_row, part.labelled_until)
        self._check_ends(timeline.lengths())
        self._check_order()

    @property
    def outcomes(self) -> list[NDArray[np.float64]]:
        """The labels that a column of the tables might restate."""
        had = [*~np.isnan(self._hours), *(self._hours <= self._first + TOLERANCE), ~np.isnan(self._first)]
        return list(np.unique(had, axis=0).astype(float))

    def cut_tables(self) -> None:
        """Take out the rows from each first onset on, so that they have no say even in how the others are read."""
        reader, extract = self._reader, self._reader.extract
        for role in [role for role in ("events", "treatments") if role in extract.tables]:
            rows = extract.tables[role]
            gone = reader.timeline.hours(extract.times(role), rows.stay) >= self._first[rows.stay] - TOLERANCE
            self._note(f"rows at or after an onset in {role}", gone.sum())
            if role == "events":
                gone |= np.any([reader.feature_rows(name) for name in self._columns.values()], axis=0)
            if gone.all() and role == "events":
                raise DataError(f"{rows.table.source} has no measurement before an onset; check the columns in onsets=")
            extract.keep_rows(role, np.flatnonzero(~gone))

    def limit(self, observation: Observation, static_in_events: bool) -> None:
        """Observe each stay up to its onset, on the timeline of the rows that are left."""
        before, after = self._reader.timeline, observation.timeline
        if after.times.dated:
            # Hour 0 may be the first measurement, and a stay with none before its onset was never at risk.
            delay = np.nan_to_num((after.date_zero - before.date_zero) / 3600, nan=np.inf)
            self._hours, self._first, self._last_row = (
                (hours - delay).clip(0) for hours in (self._hours, self._first, self._last_row)
            )
        observation.stop_at(self._first, self._last_row)
        if static_in_events:
            events = self._reader.extract.events
            opening = events.stay if events.opening is None else events.stay[events.opening]
            # Their empty covariates would give the event away.
            unknown = (np.bincount(opening, minlength=len(events.stays)) == 0) & (self._first > TOLERANCE)
            observation.leave_out(unknown, "with no row for their covariates before their onset")

    def timed(self, cohort: Cohort, observation: Observation) -> Cohort:
        """`cohort` holds the stays that are placed."""
        placed = observation.placed
        onsets = pd.DataFrame(self._hours.T[placed], cohort.stays, list(self._columns))
        return ended_at(cohort, onsets, observation.follow_up[placed])

    def _check_ends(self, ends: NDArray[np.float64]) -> None:
        """To follow stays past their last row only if they have the event would overstate its risk."""
        stays, end = self._reader.extract.events.stays, self._reader.timeline.end
        eventless = np.isnan(self._first)
        unended, beyond = np.isnan(ends) & eventless, self._first > self._last_row + TOLERANCE
        # Where discharge is an event, the few stays that are under way are all that have neither an event nor an end.
        few = end is not None and unended.mean() <= _UNDER_WAY_SHARE
        if beyond.any() and 2 * unended.sum() > eventless.sum() and not few:
            advice = f"fill in their {end.column.name!r}, which end= names" if end else "name that column with end="
            raise DataError(
                f"the onset comes after the last row in {beyond.sum():,} of {len(stays):,} stays, such as "
                f"{stays[beyond.argmax()]}, so the rows do not show how long the stays with no event were followed. "
                f"That is up to discharge, or up to the export for a stay that is under way; {advice}"
            )
        self._note("stays with no event and no end, censored at their last row", unended.sum())
        for name, hours in zip(self._columns.values(), self._hours, strict=True):
            if (late := hours > ends + TOLERANCE).sum() == np.count_nonzero(~np.isnan(hours)) >= _MIN_LATE:
                stay = late.argmax()
                raise DataError(
                    f"every {name!r} lies after its stay's end, such as hour {hours[stay]:g} of stay {stays[stay]}, "
                    f"which ends at hour {ends[stay]:g}; check its unit, and that end= is the end of follow-up"
                )

    def _check_order(self) -> None:
        """Only a stay's first event counts, and of two at one time the kind that is named first."""
        at_first = self._hours <= self._first + TOLERANCE
        counted = at_first & (at_first.cumsum(0) == 1)
        for place, kind in enumerate(self._columns):
            had = ~np.isnan(self._hours[place])
            tied = at_first[place] & ~counted[place]
            if had.any() and (tied == had).all() and (counted[:place] & ~had).any():
                raise SettingError(
                    f"each {kind!r} is at the same time as an event that is named before it in onsets=, so none "
                    f"would count; name {kind!r} first"
                )
            self._note(
                f"onsets of {kind!r} that do not count, as another event came first", (had & ~counted[place]).sum()
            )
