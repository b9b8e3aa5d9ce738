"""Following `read_table`'s arguments to the columns that hold each part of a cohort."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.time import TOLERANCE
from pyro_ehr.datasets.tables.extract import Extract
from pyro_ehr.datasets.tables.leaks import Screen
from pyro_ehr.datasets.tables.measurements import listed_measurements, long_measurements, screened_measurements
from pyro_ehr.datasets.tables.names import is_patient
from pyro_ehr.datasets.tables.observation import Observation
from pyro_ehr.datasets.tables.rows import Rows, id_keys, id_texts
from pyro_ehr.datasets.tables.series import Cells, Entries, Long
from pyro_ehr.datasets.tables.static import FIRST_HOURS, Timing, covariate, screened_covariates
from pyro_ehr.datasets.tables.table import Column
from pyro_ehr.datasets.tables.text import match
from pyro_ehr.datasets.tables.timeline import Times
from pyro_ehr.datasets.tables.units import unit_column
from pyro_ehr.errors import SettingError


def label_column(extract: Extract, label: str | None, listed: Sequence[str]) -> tuple[Rows, Column] | None:
    """Only the default name may be absent, as it is from a file for prediction."""
    if len(listed) > 1:
        raise SettingError("labels= must be one column, or a table or Series that gives each label's stay")
    if listed:
        return extract.locate(listed[0], "label")
    if label is None:
        return None
    rows = extract.tables.get("labels")
    if rows is not None and label == "label" and not rows.table.find(label) and len(extract.unclaimed(rows)) == 1:
        label = extract.unclaimed(rows)[0].name
    return extract.locate(label, "label", required=label != "label" or rows is not None)


def stay_times(extract: Extract, name: str | None, argument: str) -> Times | None:
    if name is None or (found := extract.locate(name, argument)) is None:
        return None
    return extract.read_times(*found).per_stay(found[0], "stay= must name a column whose id is new for each admission")


def patients(extract: Extract, name: str | None) -> NDArray[np.object_] | None:
    """A column that is plainly the patient's id is used unasked: without it, splits would part a patient's stays."""
    tables = [rows.table for role, rows in extract.tables.items() if role != "treatments"]
    headers = {other for table in tables for other in table.names if is_patient(other)}
    names = sorted(headers, key=lambda other: (other.lower() == "mrn", other.lower())) if name is None else [name]
    names = [other for other in names if extract.events.table.find(other) is not extract.events.ids]
    found = next(filter(None, (extract.locate(other, "patient", required=name is not None) for other in names)), None)
    if found is None:
        return None
    rows, column = found
    texts = id_texts(column)
    keys = id_keys(column, texts)
    spellings = {own: text for text, own in sorted(zip(texts, keys, strict=True), reverse=True) if text}
    codes, ids = pd.factorize(np.array([spellings.get(own) for own in keys], object))
    chosen = rows.per_stay(column, np.where(codes < 0, np.nan, codes)[column.codes], "a stay has one patient")
    return np.array([*ids, None], object)[np.nan_to_num(chosen, nan=-1).astype(int)]


def long_columns(extract: Extract, feature: str, value: str) -> tuple[Column, Column] | None:
    """None if the table is wide."""
    if not extract.is_long(feature, value):
        return None
    return extract.claim(extract.events, feature, "feature"), extract.claim(extract.events, value, "value")


def long_layout(extract: Extract, feature: str, value: str, listed: Sequence[str]) -> Long | None:
    """None if the table is wide."""
    events = extract.events
    if (columns := long_columns(extract, feature, value)) is None:
        return None
    long = Long(*columns, listed)
    if (units := unit_column(events.table)) and not match(units.name, listed):
        extract.claim(events, units.name, "by_unit")
    return long


def named_cells(extract: Extract, long: Long | None, names: Sequence[str], argument: str) -> dict[str, Cells]:
    """Each name is a column of the events, or a feature of a long table."""
    return {
        name: long.cells(name)
        if long is not None and name in long.names and not extract.events.table.find(name)
        else Cells.whole(extract.claim(extract.events, name, argument))
        for name in names
    }


def measurements(
    extract: Extract, long: Long | None, features: Sequence[str] | None, others: Sequence[str], screen: Screen
) -> Entries:
    events = extract.events
    if long is not None:
        return long_measurements(long, features, others, screen)
    if features is not None:
        return listed_measurements({name: extract.claim(events, name, "features") for name in features})
    return screened_measurements(events, extract.claim_rest(events, "features"), screen)


def static_table(
    extract: Extract, listed: dict[str, Cells], times: Times, observation: Observation, screen: Screen
) -> pd.DataFrame:
    """What first appears after a stay's opening row was not known at time 0."""
    events = extract.events
    if rows := extract.tables.get("static"):
        _refuse_late_rows(extract, rows, observation, screen)
        return pd.DataFrame(screened_covariates(rows, extract.claim_rest(rows, "static"), screen), events.stays)
    if not listed:
        return pd.DataFrame(index=events.stays)
    hours = observation.timeline.hours(times, events.stay)
    first = hours == events.extremes(hours)[0][events.stay]
    timing = Timing(hours, first, hours <= observation.lengths[events.stay] + TOLERANCE)
    return pd.DataFrame({name: covariate(events, cells, timing) for name, cells in listed.items()}, events.stays)


def _refuse_late_rows(extract: Extract, rows: Rows, observation: Observation, screen: Screen) -> None:
    """A static table with the events' column of times may date its rows by it, or hold the time of the outcome."""
    name = extract.reading.time_names[0]
    column = rows.table.find(name)
    if column is None or column not in extract.unclaimed(rows) or match(name, screen.drop):
        return
    hours = observation.timeline.hours(extract.read_times(rows, extract.claim(rows, name, "time")), rows.stay)
    if (late := hours > FIRST_HOURS).any():
        raise column.error(
            f"the row of stay {rows.stays[rows.stay[late.argmax()]]} is later than its start; leave such rows out, "
            f"or pass drop={[column.name]} if the other columns are known at admission"
        )
