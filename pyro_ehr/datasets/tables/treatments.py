"""What was given: at a moment, or from a start to a stop."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from pyro_ehr.data.episodes import ticks
from pyro_ehr.data.events import Events
from pyro_ehr.datasets.tables.extract import Extract
from pyro_ehr.datasets.tables.leaks import Screen
from pyro_ehr.datasets.tables.numbers import read_values, with_words
from pyro_ehr.datasets.tables.observation import Observation
from pyro_ehr.datasets.tables.series import Cells, Entries, Long
from pyro_ehr.datasets.tables.table import Column, text_array
from pyro_ehr.datasets.tables.text import FLAGS, MISSING


class TreatmentColumns(NamedTuple):
    """`feature` and `value` are the events' columns, which a table of treatments may share."""

    name: str | None
    stop: str | None
    feature: str
    value: str


def given(treatments: Mapping[str, Cells]) -> Entries:
    """The rows on which each treatment is marked yes, or has a dose above zero."""
    parts = {}
    for name, cells in treatments.items():
        column = cells.column
        numbers = with_words(column, read_values(column), FLAGS)
        if numbers.text.any():
            raise column.error(
                f"{column.text_at(numbers.text.argmax())!r} is not yes, no or a dose; list it in missing= if it means "
                "not given, or name a column of treatments' names with treatment="
            )
        column.reading.note(f"negative doses of {name!r}", (numbers.value < 0).sum())
        rows = cells.rows[numbers.value > 0]
        parts[name] = rows, np.ones(len(rows))
    return Entries.stacked(parts)


def read_treatments(
    extract: Extract, columns: TreatmentColumns, screen: Screen, observation: Observation
) -> tuple[Events, pd.DataFrame | None]:
    """Read the table that was passed as `treatments=`: its marks, and any episodes."""
    rows, starts = extract.tables["treatments"], extract.times("treatments")
    stops = (
        None if columns.stop is None else extract.read_times(rows, extract.claim(rows, columns.stop, "treatment_stop"))
    )
    entries = given(_cells(extract, columns, screen))
    if stops is None:
        return observation.treatments(entries, rows, starts), None

    stay = rows.stay[entries.row]
    start, stop = (observation.timeline.hours(times, stay, entries.row) for times in (starts, stops))
    extract.reading.note("treatments with no stop, taken as still running", (np.isnan(stop) & ~np.isnan(start)).sum())
    extract.reading.note("treatments that stop before they start, taken as given once", (stop < start).sum())
    start = np.where((start < 0) & ~(stop < 0), 0, start)
    kept = observation.covers("treatments", stay, start)
    # A stop does not lengthen a stay; exports write the year 9999 for one that has not come.
    stop = np.fmin(stop, observation.lengths[stay])
    episodes = pd.DataFrame({"stay": stay, "series": entries.series, "start": start, "stop": np.fmax(start, stop)})
    episodes = _merged(episodes[kept])
    stay, hours, series = ticks(episodes)
    names = np.array(entries.names, object)[episodes.pop("series").to_numpy()]
    marks = Events.checked(entries.names, rows.stays, stay, hours, series, np.ones(len(hours)))
    return marks, episodes.assign(stay=rows.stays[episodes["stay"].to_numpy()], treatment=names)


def _cells(extract: Extract, columns: TreatmentColumns, screen: Screen) -> dict[str, Cells]:
    """A long table names a treatment on each row, with or without a dose; a wide one has a column for each."""
    rows = extract.tables["treatments"]
    name = columns.name or next(filter(rows.table.find, ("treatment", columns.feature)), None)
    if name is None:
        rest = extract.claim_rest(rows, "treatments")
        return {column.name: Cells.whole(column) for column in screen.admitted(rest)}
    names = extract.claim(rows, name, "treatment")
    doses = Column(name, pa.chunked_array([np.ones(len(rows.stay))]), rows.table)
    if dose := next(filter(rows.table.find, (columns.value, "dose")), None):
        doses = extract.claim(rows, dose, "value")
        empty = np.array([text.casefold() in MISSING for text in doses.texts], bool)[doses.codes]
        # Ventilation has no dose, be it an episode or a moment.
        dosed = np.isin(names.codes, names.codes[~empty]) & (columns.stop is None)
        extract.reading.note("treatments that lack their usual dose, taken as not given", (empty & dosed).sum())
        cells = np.where(empty & ~dosed, len(doses.texts), doses.codes)
        doses = replace(doses, array=text_array([*doses.texts, "yes"], cells))
    # Unlike a lab's abbreviations, two drugs' names never differ only in case.
    long = Long(names, doses, (), any_case=True)
    return {name: long.cells(name) for name in long.screened(screen)}


def _merged(episodes: pd.DataFrame) -> pd.DataFrame:
    """Join the episodes that overlap. An export may repeat an order for each change of its rate."""
    keys = ["stay", "series"]
    episodes = episodes.sort_values([*keys, "start"])
    episodes["stop"] = episodes.groupby(keys)["stop"].cummax()
    opens = ~(episodes["start"] <= episodes.groupby(keys)["stop"].shift())
    return episodes.groupby(opens.cumsum()).agg({"stay": "first", "series": "first", "start": "first", "stop": "last"})
