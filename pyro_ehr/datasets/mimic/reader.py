"""From MIMIC's tables to a labelled cohort."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyro_ehr.data import Cohort
from pyro_ehr.data.onsets import ended_at
from pyro_ehr.data.time import Duration, to_hours
from pyro_ehr.datasets.mimic.context import arterial_gases, invasive_ventilation, needs_context
from pyro_ehr.datasets.mimic.database import Database
from pyro_ehr.datasets.mimic.items import FEATURE_ROLES, ITEMS, VENTILATION_ROLES, read_items
from pyro_ehr.datasets.mimic.layouts import MIMIC_III, MIMIC_IV, Layout
from pyro_ehr.datasets.mimic.rows import clean_rows
from pyro_ehr.datasets.mimic.stays import read_stays
from pyro_ehr.datasets.mimic.timeline import Timeline
from pyro_ehr.datasets.timed_tasks import refuse_horizon
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.files import PathLike


class Preset(NamedTuple):
    """A paper's window, grid and origin of time."""

    window: Duration
    step: Duration
    start: str


PRESETS = {"vrnn": Preset("48h", "2h", "icu"), "mgp-ms": Preset("72h", "4h", "hospital")}
OUTCOMES = {"mortality": "death in hospital", "ventilation": "a first mechanical ventilation during the stay"}
STARTS = {"icu": "ICU admission", "hospital": "hospital admission"}


def mimic3(folder: PathLike, task: str = "mortality", window: Duration | None = None, **options: Any) -> Cohort:
    """Read the adult ICU stays of MIMIC-III from its CSV or gzip tables. The arguments are those of `read_mimic`."""
    return read_mimic(MIMIC_III, folder, task, window, **options)


def mimic4(folder: PathLike, task: str = "mortality", window: Duration | None = None, **options: Any) -> Cohort:
    """Read the adult ICU stays of MIMIC-IV from its CSV or gzip tables. The arguments are those of `read_mimic`."""
    return read_mimic(MIMIC_IV, folder, task, window, **options)


def read_mimic(
    layout: Layout,
    folder: PathLike,
    task: str,
    window: Duration | None,
    *,
    preset: str = "vrnn",
    step: Duration | None = None,
    start: str | None = None,
    horizon: Duration | None = None,
    items: PathLike = ITEMS,
    timed: bool = False,
) -> Cohort:
    """Read the stays that outlast the window without the outcome.

    Args:
        task: "mortality" (death in hospital) or "ventilation", where nothing from a ventilator is an input.
        window, step: by default the preset's. `window="all"` keeps stays whole, for mortality only.
        preset: "vrnn" is 48 h in 2 h steps from ICU admission, "mgp-ms" 72 h in 4 h steps from hospital admission.
        start: "icu" or "hospital", the admission that time counts from; by default the preset's.
        horizon: how long after the window the outcome counts; by default the rest of the stay.
        items: the file that maps items to features and treatments; start from a copy of `mimic.ITEMS`.
        timed: make the outcome the hour of "ventilation", or of "death" against "discharge" from hospital. Every stay
            counts, from ICU admission, and records are whole unless a window is given.
    """
    _require_one_of(PRESETS, preset, "preset")
    _require_one_of(OUTCOMES, task, "task")
    window = window if window is not None else "all" if timed else PRESETS[preset].window
    step = PRESETS[preset].step if step is None else step
    start = PRESETS[preset].start if start is None else start
    _require_one_of(STARTS, start, "start")
    refuse_horizon(horizon, timed)
    if timed and start != "icu":
        raise SettingError(
            "timed=True needs start='icu': MIMIC holds only admissions that went on to reach the ICU, so none could "
            "have ended in the hours before that"
        )
    if window == "all" and not timed and (task == "ventilation" or horizon is not None):
        raise SettingError("the ventilation task and a horizon both need a window, not window='all'")
    # Checked here, since the tables can take many minutes to read.
    hours, step = np.inf if window == "all" else to_hours(window, "window"), to_hours(step, "step")
    horizon = None if horizon is None else to_hours(horizon, "horizon")

    database, notes = Database(Path(folder)), Counter[str]()
    stays = read_stays(database, layout, start, hours, notes)
    mapped = _available(read_items(items, layout, database), layout, database, task, notes)
    withheld = VENTILATION_ROLES if task == "ventilation" else ()
    inputs = mapped[~mapped["role"].isin(["specimen", *withheld])]
    is_feature = inputs["role"].isin(FEATURE_ROLES)
    if not is_feature.any():
        raise DataError(f"{folder} holds none of the tables that {items} takes features from")
    features, treatments = (list(inputs["name"][kind].unique()) for kind in (is_feature, ~is_feature))
    timeline = Timeline(stays, hours, step, features, treatments)
    _fill(timeline, database, layout, mapped, notes)

    cohort = Cohort.from_events(
        stays.index,
        *timeline.events(),
        lengths=stays["length"],
        labels=np.isfinite(stays["death"]),
        static=stays.drop(columns=["subject_id", "begin", "length", "death", "discharge"]),
        patients=stays["subject_id"],
        step=step,
        population=f"Adult ICU stays ({layout.name}), timed from {STARTS[start]}; the outcome is death in hospital.",
        notes=notes,
        units=inputs[inputs["unit"] != ""].groupby("name")["unit"].first().to_dict(),
        origin="start",
    )
    uncharted = stays.index[~timeline.charted & ("chartevents" in set(mapped["table"]))]
    if timed:
        cohort = _until_ventilation(cohort, timeline, uncharted) if task == "ventilation" else _until_end(cohort, stays)
        return cohort if window == "all" else cohort.until(hours)
    if window == "all":
        return cohort
    # Neither outcome can follow a live discharge, however long the horizon.
    forever = np.full(len(stays), np.inf)
    if task == "mortality":
        return cohort.landmark(stays["death"], hours, horizon, follow_up=forever, name=OUTCOMES[task])
    died = stays["death"] <= stays["length"]
    follow_up = stays["length"].where(died, forever)
    cohort = cohort.landmark(timeline.ventilated, hours, horizon, follow_up=follow_up, died=died, name=OUTCOMES[task])
    unknown = cohort.stays.isin(uncharted) & (cohort.labels == 0)
    cohort = cohort.with_labels(cohort.labels.mask(unknown))
    return cohort.noting({"stays left unlabelled, as they have no chart to show ventilation": unknown.sum()})


def _until_ventilation(cohort: Cohort, timeline: Timeline, uncharted: pd.Index) -> Cohort:
    # The outcome is ventilation during the stay, which its end rules out, be that a discharge or a death.
    cohort = ended_at(cohort, pd.DataFrame({"ventilation": timeline.ventilated}), np.full(len(cohort), np.inf))
    unknown = cohort.stays.isin(uncharted) & (cohort.strata == 0)
    if unknown.all():
        raise DataError("no stay has a chart to show ventilation: chartevents holds no usable row in any of them")
    return cohort.select(~unknown).noting({"stays left out, as they have no chart to show ventilation": unknown.sum()})


def _until_end(cohort: Cohort, stays: pd.DataFrame) -> Cohort:
    """The record stops with the ICU stay, but the admission's end is known beyond it."""
    ends = stays[["death", "discharge"]]
    return ended_at(cohort, ends, np.where(np.isfinite(ends).any(axis=1), np.inf, np.nan))


def _fill(timeline: Timeline, database: Database, layout: Layout, items: pd.DataFrame, notes: Counter[str]) -> None:
    waits, waiting = needs_context(items), []
    for table, wanted in items.groupby("table", sort=False):
        source = layout.sources[table]
        for rows in clean_rows(database, source, wanted, notes):
            timeline.add(rows[~waits[rows["item"]]], items, source.file, notes)
            # The rows that give the context may lie in another block, or another table.
            if len(later := rows[waits[rows["item"]]]):
                waiting.append(later)
                if table == "chartevents":
                    timeline.mark_charted(later)
    if waiting:
        rows = pd.concat(waiting, ignore_index=True)
        timeline.add(arterial_gases(rows, items, notes), items, "labevents", notes)
        timeline.add(invasive_ventilation(rows, items, notes), items, "chartevents", notes)


def _require_one_of(choices: dict[str, Any], choice: str, name: str) -> None:
    if choice not in choices:
        raise SettingError(f"{name}={choice!r} must be one of {list(choices)}")


def _available(items: pd.DataFrame, layout: Layout, database: Database, task: str, notes: Counter[str]) -> pd.DataFrame:
    """The items that the task uses and whose tables are in the folder."""
    absent = [table for table, source in layout.sources.items() if source.file not in database]
    if task == "ventilation":
        if needed := [layout.sources[table].file for table in layout.ventilation_sources if table in absent]:
            raise DataError(f"{database.folder} lacks the tables {needed}, without which ventilation would go unseen")
        if not ((items["role"] == "ventilation") & ~items["table"].isin(absent)).any():
            raise DataError("the item file gives no item of these tables the role 'ventilation'")
        items = items[items["role"] != "setting"]
    for table in absent:
        notes[f"items of the table {layout.sources[table].file}, which is absent"] += (items["table"] == table).sum()
    return items[~items["table"].isin(absent)].reset_index(drop=True)
