"""A cohort from the user's own tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data import Cohort
from pyro_ehr.data.landmark import OUTCOME_CLAUSE
from pyro_ehr.data.silence import refuse_telling_silence
from pyro_ehr.data.time import Duration, to_hours
from pyro_ehr.datasets.tables import roles
from pyro_ehr.datasets.tables.at_risk import AtRisk, labels_beside_onsets, onset_columns
from pyro_ehr.datasets.tables.extract import Extract, as_names
from pyro_ehr.datasets.tables.labels import read_labels
from pyro_ehr.datasets.tables.leaks import Screen
from pyro_ehr.datasets.tables.observation import Observation
from pyro_ehr.datasets.tables.onsets import OnsetReader
from pyro_ehr.datasets.tables.reading import Reading
from pyro_ehr.datasets.tables.splitting import split_features
from pyro_ehr.datasets.tables.text import cell_text, key
from pyro_ehr.datasets.tables.timeline import Timeline, Times
from pyro_ehr.datasets.tables.treatments import TreatmentColumns, given, read_treatments
from pyro_ehr.datasets.tables.units import feature_units
from pyro_ehr.errors import DataError, SettingError


def read_table(
    events: Any,
    stay: str = "stay",
    time: str | Sequence[str] = "time",
    feature: str = "feature",
    value: str = "value",
    label: str | None = "label",
    *,
    labels: Any = None,
    onsets: Mapping[str, str] | None = None,
    static: Any = None,
    treatments: Any = None,
    treatment: str | None = None,
    treatment_start: str | None = None,
    treatment_stop: str | None = None,
    features: Sequence[str] | None = None,
    pairs: Mapping[str, str] | None = None,
    by_unit: Sequence[str] = (),
    start: str | None = None,
    end: str | None = None,
    patient: str | None = None,
    window: Duration | None = None,
    missing: Any = (),
    encoding: str = "utf-8",
    sheet: str | Mapping[str, str] | None = None,
    rename: Mapping[str, str] | None = None,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    decimal: str | None = None,
    day_first: bool | None = None,
    date_format: str | None = None,
    time_unit: str | None = None,
    time_zone: str | None = None,
    clock_change: str | None = None,
    label_values: Mapping[Any, int | None] | None = None,
    two_labels: str | None = None,
) -> Cohort:
    """Read a long table (stay, time, feature, value) or a wide one (stay, time and a column for each feature).

    What is not used is counted in the cohort's `notes`. What could be read in two ways is an error that names the
    argument to settle it.

    Args:
        events: a CSV, TSV (either may be compressed), Parquet or Excel file, or a pandas, polars or Arrow table.
        stay, time, feature, value, label: column names, in any letter case. `time` may be a date and a clock column.
            Without a column "label", or with `label=None`, the stays are unlabelled.
        labels, static, treatments: other tables, or names in this one.
        onsets: for outcomes in time, in the place of a label: a column for each kind of event, as in
            {"sepsis": "Sepsis time"}. It holds the event's time, empty for none, or a label that turns on at it. No row
            from a stay's first onset on is used, `end` is the end of follow-up, and no window is needed.
        treatment, treatment_start, treatment_stop: columns of a table of treatments: what was given (by default
            "treatment" or `feature`), when (by default `time`), and until when. An empty stop means still running.
        features: the measurements to use. By default all that do not look like an outcome, an id or a covariate.
        pairs: features with values such as 120/80, and the names of their parts, as in {"BP": "SBP/DBP"}.
        by_unit: features of a long table that become one for each of their units, as "Glucose [mg/dl]".
        start, end, patient: columns of the events, labels or static table. Dates count from `start`, or else from
            the stay's first measurement. With no `end`, a labelled stay lasts for `window`, and any other up to its
            last row.
        window: how long each stay is observed. Labelled data needs it; "all" keeps whole records.
        missing: more spellings of a missing value, such as -1 or "ND".
        encoding: of text files.
        sheet: the events' sheet, or sheets by "events", "labels", "static" and "treatments".
        rename: new names for columns of any table and for features, applied first.
        keep: names to use although they look like an outcome, an id or a covariate. Ids in a column that is
            listed here differ if they differ in any way, as a1 and A1 do.
        drop: columns and features to leave out, if they are there.
        decimal: "." or ",", to settle numbers such as 1,234.
        day_first: to settle dates such as 03/04/2021.
        date_format: a `strptime` layout, or "excel" for a spreadsheet's day numbers.
        time_unit: the unit of times that are plain numbers: "s", "min", "h", "d", "w", "mo" or "y". By default the
            one in the column's name, or else hours.
        time_zone: the zone of dates that have no offset, so that daylight saving is accounted for.
        clock_change: "earlier" or "later", for a time that the zone's clocks repeat or skip.
        label_values: what labels other than 0, 1, yes and no mean, as in {"died": 1, "home": 0, "moved": None}.
        two_labels: "any" (1 wins) or "unlabelled", for a stay that has both labels.
    """
    span = np.inf if window is None or window == "all" else to_hours(window, "window")
    spellings = [cell_text(word) for word in (missing if pd.api.types.is_list_like(missing) else [missing])]
    times_named = as_names(time)
    listed = [names for names in (features, static, treatments) if isinstance(names, str | list | tuple)]
    onset_names = onset_columns(onsets, label, two_labels)
    in_use = [*times_named, value, start, end, treatment_start, treatment_stop, *chain(*map(as_names, listed))]
    in_use += onset_names.values()
    reading = Reading(
        encoding=encoding,
        missing=spellings,
        decimal=decimal,
        day_first=day_first,
        date_format=date_format,
        time_unit=time_unit,
        time_zone=time_zone,
        clock_change=clock_change,
        rename=rename or {},
        time_names=times_named,
        keep=as_names(keep),
        in_use={key(name) for name in in_use if name},
    )
    extract = Extract(events, stay, time, treatment_start, patient, sheet, reading)
    split_features(extract, feature, value, pairs or {}, as_names(by_unit))
    stays = extract.events.stays
    label_names = extract.names_or_table("labels", labels)
    static_names = extract.names_or_table("static", static)
    treatment_names = extract.names_or_table("treatments", treatments)
    if "treatments" not in extract.tables and (treatment or treatment_start or treatment_stop):
        raise SettingError("treatment=, treatment_start= and treatment_stop= name columns of a table in treatments=")
    features = None if features is None else list(dict.fromkeys(as_names(features)))

    starts, ends = roles.stay_times(extract, start, "start"), roles.stay_times(extract, end, "end")
    times = extract.times("events")
    patients = roles.patients(extract, patient)
    at_risk = None
    if onset_names:
        if label_names:
            raise labels_beside_onsets("labels")
        whole = Timeline(times, extract.events, np.arange(len(times.values)), starts, ends)
        reader = OnsetReader(extract, whole, roles.long_columns(extract, feature, value), label_values)
        at_risk = AtRisk(reader, onset_names)
        at_risk.cut_tables()
    rows, times = extract.events, extract.times("events")
    labelled = None if at_risk else roles.label_column(extract, label, label_names)
    outcomes = np.full(len(stays), np.nan) if labelled is None else read_labels(*labelled, label_values, two_labels)
    if window is None and not np.isnan(outcomes).all():
        raise SettingError(
            "labelled data needs window=, such as '48h': a record that runs up to death or discharge gives the label "
            "away. window='all' keeps whole records, and label=None leaves the labels out"
        )

    label_name = labelled[1].name if labelled else None
    screen = Screen(
        at_risk.outcomes if at_risk else [outcomes],
        as_names(keep),
        [*as_names(drop), *onset_names.values()],
        label_name,
    )
    others = static_names + treatment_names
    long = roles.long_layout(extract, feature, value, others + (features or []))
    static_cells = roles.named_cells(extract, long, static_names, "static")
    marked = given(roles.named_cells(extract, long, treatment_names, "treatments"))
    measured = roles.measurements(extract, long, features, others, screen)
    units = feature_units(rows, measured, long is not None, screen.drop)

    timeline = Timeline(times, rows, measured.row, starts, ends)
    observation = Observation(timeline, stays, span, ~np.isnan(outcomes))
    if at_risk:
        at_risk.limit(observation, static_in_events=bool(static_names))
    measurements = observation.measurements(measured, rows)
    if not len(measurements):
        counts = "; ".join(f"{reason}: {count:,}" for reason, count in reading.notes.items() if count)
        raise DataError(f"{rows.table.source} has no usable measurement" + f" ({counts})" * bool(counts))
    if "treatments" in extract.tables:
        columns = TreatmentColumns(treatment, treatment_stop, feature, value)
        treated, episodes = read_treatments(extract, columns, screen, observation)
    else:
        treated, episodes = observation.treatments(marked, rows, times), None
    covariates = roles.static_table(extract, static_cells, times, observation, screen)
    if np.isfinite(span):
        advice = f"fill in their {end!r}, which end= names" if end else "name the column of discharge times with end="
        refuse_telling_silence(measurements, observation.last_seen, outcomes, span, advice)
    extract.note_unused()

    cohort = Cohort.from_events(
        stays,
        measurements,
        treated,
        lengths=observation.lengths,
        labels=np.where(observation.placed, outcomes, np.nan),
        static=covariates,
        patients=patients,
        window=window,
        population=_population(outcomes[observation.placed], label_name, starts, times),
        notes=reading.notes,
        units=units,
        origin=timeline.origin,
    )
    cohort = replace(cohort, episodes=episodes)
    cohort = cohort if observation.placed.all() else cohort.select(observation.placed)
    return at_risk.timed(cohort, observation) if at_risk else cohort


def _population(outcomes: NDArray[np.float64], label_name: str | None, starts: Times | None, times: Times) -> str:
    """A saved model keeps this, so it names no file. Its counts are the table's, which a split does not change."""
    zero = repr(starts.column.name) if starts else "the first measurement" if times.dated else "their hour 0"
    who = f"Stays from a table of {len(outcomes):,}, timed from {zero}"
    if not (labelled := np.count_nonzero(~np.isnan(outcomes))):
        return f"{who}."
    counts = f"{np.nansum(outcomes):,.0f} of {labelled:,} labelled stays"
    return f"{who}{OUTCOME_CLAUSE}{label_name!r}, in {counts}."
