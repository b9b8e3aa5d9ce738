"""From MEDS events to a cohort."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_ehr.data import Cohort
from pyro_ehr.data.events import Events
from pyro_ehr.data.onsets import ended_at
from pyro_ehr.data.time import Duration, to_hours
from pyro_ehr.datasets.exclusions import passing
from pyro_ehr.datasets.meds.dated import dated_codes
from pyro_ehr.datasets.meds.files import event_blocks, event_files, read_labels, read_splits
from pyro_ehr.datasets.meds.stays import BIRTH, DEATH, admissions, before_predictions, has_code
from pyro_ehr.datasets.windows import (
    HOURS_PER_YEAR,
    MICROSECONDS_PER_DAY,
    MICROSECONDS_PER_HOUR,
    Windows,
    day_of,
    microseconds,
)
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.files import PathLike


def read_meds(
    folder: PathLike,
    labels: PathLike | pd.DataFrame | None = None,
    window: Duration | None = None,
    *,
    split: str | None = None,
    features: int | Sequence[str] = 50,
    treatments: Mapping[str, str | Sequence[str]] | None = None,
    start: str = "HOSPITAL_ADMISSION",
    end: str = "HOSPITAL_DISCHARGE",
    timed: bool = False,
) -> Cohort:
    """Read a MEDS dataset (`data/`, `metadata/`) or a flat Parquet export of its events.

    A stay's id is its subject and its prediction time, which is the end of its window: "17@2020-01-03T08:00:00".

    Args:
        labels: a MEDS label table, as a file, a folder or a frame. Each row becomes a stay: the window up to and
            including its `prediction_time`. Without one, stays run from `start` to `end`, and those that outlast the
            window are labelled by death: a `MEDS_DEATH` in the stay, or an end whose code goes on "//DIED".
        window: 48 hours by default.
        split: keep the subjects of one split in `metadata/subject_splits.parquet`, such as "train" or "held_out".
        features: numeric codes, or how many of those to take that the most subjects have. Where there are splits only
            training subjects count, so that every split gets the same features.
        treatments: each treatment's code or codes. A code covers those below it: "A" covers "A//B".
        timed: make the outcome the hour of "death" against "discharge". Records are whole unless a window is given,
            and a stay's id has the time of its start.
    """
    if timed and labels is not None:
        raise SettingError("labels= has no effect with timed=True, where the outcome is death against discharge")
    root, notes = Path(folder), Counter[str]()
    is_whole = timed and window in (None, "all")
    hours = np.inf if is_whole else to_hours("48h" if window is None else window, "window")
    if isinstance(features, str) or (features if isinstance(features, int) else len(features)) < 1:
        raise SettingError(f"features={features!r} must be a list of codes, or a number of them from 1")
    if not isinstance(treatments, Mapping | None):
        raise SettingError("treatments must map each name to its codes, such as {'Heparin': 'MEDICATION//Heparin'}")
    paths, splits = event_files(root), read_splits(root)
    if split is not None and (splits is None or split not in set(splits)):
        known = "metadata/subject_splits.parquet is absent" if splits is None else f"they are {sorted(set(splits))}"
        raise SettingError(f"split={split!r} is not among the splits of {root}: {known}")

    subjects, codes, milestones = _survey(paths, splits, [BIRTH, DEATH, start, end])
    if labels is None:
        stays = admissions(milestones, start, end, 0 if timed else hours)
        rules = {"admissions with no discharge": stays["length"].isna()}
    else:
        stays = before_predictions(read_labels(labels), hours)
        rules = {"labels of subjects who have no events": ~stays["subject_id"].isin(subjects)}
    if split is not None and splits is not None:
        rules = {f"stays outside the split {split}": stays["subject_id"].map(splits) != split} | rules
    stays = stays[passing(rules, notes)]
    if stays.empty:
        raise DataError(f"no stay is left in {root}; left out: {dict(+notes)}")

    given = {name: [code] if isinstance(code, str) else list(code) for name, code in (treatments or {}).items()}
    chosen, administered = _chosen(codes, features), _treatment_codes(codes.index, given)
    cohort = Cohort.from_events(
        stays.index,
        *_events(paths, stays, hours, chosen, administered, dated_codes(codes), notes),
        lengths=stays["length"],
        labels=stays.get("label"),
        static=_static(milestones, stays),
        patients=stays["subject_id"],
        population=f"Stays from {start} to {end} (MEDS)."
        if labels is None
        else f"The {hours:g} hours up to each prediction time (MEDS); the outcome is the label table's.",
        notes=notes,
        origin="start" if labels is None else "",
    )
    if timed:
        ends = pd.DataFrame({"death": stays["death"], "discharge": stays["length"].where(stays["death"].isna())})
        cohort = ended_at(cohort, ends, stays["length"].to_numpy())
        return cohort if is_whole else cohort.until(hours)
    return cohort.landmark(stays["death"], hours, name="death in the stay") if labels is None else cohort.until(hours)


def _survey(
    paths: Sequence[Path], splits: pd.Series | None, milestone_codes: Sequence[str]
) -> tuple[np.ndarray, pd.DataFrame, pd.DataFrame]:
    """One pass for the subjects, counts by code, and the rows that describe stays.

    `subjects` and `rows` count the training split's numbers. `timed` and `midnight` count all events.
    """
    training = None if splits is None or "train" not in set(splits) else splits.index[splits == "train"]
    subjects, milestones, clocks, totals = [], [], [], []
    for path in paths:
        # The standard keeps a subject in one file, so counts of subjects add up over files.
        pairs = []
        for block in event_blocks([path]):
            names = block["code"].cat.categories
            time = microseconds(block["time"])
            clock = pd.DataFrame({"timed": ~np.isnan(time), "midnight": time == day_of(time)})
            clocks.append(clock.groupby(block["code"].cat.codes).sum().rename(dict(enumerate(names))))
            subjects.append(block["subject_id"].unique())
            describes = has_code(names, milestone_codes)[block["code"].cat.codes] | block["time"].isna()
            milestones.append(block[describes].astype({"code": object}))
            counted = block["numeric_value"].notna() & block["time"].notna()
            counted &= True if training is None else block["subject_id"].isin(training)
            pairs.append(block[counted].groupby(["code", "subject_id"], observed=True).size().reset_index(name="rows"))
        if pairs:
            by_code = pd.concat([pair.astype({"code": object}) for pair in pairs]).groupby("code")
            totals.append(by_code.agg(subjects=("subject_id", "nunique"), rows=("rows", "sum")))
    if not any(map(len, clocks)):
        raise DataError(f"{paths[0]} holds no events")
    codes = pd.concat(clocks).groupby(level=0).sum()
    codes = codes.join(pd.concat(totals).groupby(level=0).sum().reindex(codes.index, fill_value=0))
    return np.concatenate(subjects), codes, pd.concat([rows for rows in milestones if len(rows)] or milestones[:1])


def _chosen(codes: pd.DataFrame, features: int | Sequence[str]) -> list[str]:
    if not isinstance(features, int):
        if unknown := [code for code in features if code not in codes.index]:
            raise SettingError(f"no event has the code {unknown[0]!r}, which is among features=")
        return list(features)
    ranked = codes[codes["rows"] > 0].sort_values(["subjects", "rows"], ascending=False)
    if ranked.empty:
        raise DataError("no timed event has a numeric_value, so there are no features")
    return sorted(ranked.index[:features])


def _treatment_codes(codes: pd.Index, treatments: Mapping[str, Sequence[str]]) -> dict[str, pd.Index]:
    for name, parents in treatments.items():
        if unknown := [parent for parent in parents if not has_code(codes, [parent]).any()]:
            raise SettingError(f"no event has the code {unknown[0]!r}, which is given for the treatment {name!r}")
    return {name: codes[has_code(codes, parents)] for name, parents in treatments.items()}


def _events(
    paths: Sequence[Path],
    stays: pd.DataFrame,
    window: float,
    features: Sequence[str],
    treatments: Mapping[str, pd.Index],
    dated: pd.Index,
    notes: Counter[str],
) -> tuple[Events, Events]:
    windows = Windows(stays["subject_id"], stays["begin"], np.minimum(stays["length"], window))
    measured, given = [], [(np.empty(0, np.intp), np.empty(0), np.empty(0, np.intp), np.empty(0))]
    for block in event_blocks(paths):
        time, value = microseconds(block["time"]), block["numeric_value"].to_numpy()
        names, code = block["code"].cat.categories, block["code"].cat.codes.to_numpy()
        # An event that has only a date is not known until that day is over.
        time += MICROSECONDS_PER_DAY * names.isin(dated)[code]
        row, stay = windows.touching(block["subject_id"], time, time)
        hours, value, code = windows.hours(stay, time[row]), value[row], code[row]
        feature = pd.Index(features).get_indexer(names)[code]
        used = (feature >= 0) & ~np.isnan(value)
        measured.append((stay[used], hours[used], feature[used], value[used]))
        for number, codes in enumerate(treatments.values()):
            take = names.isin(codes)[code]
            given.append((stay[take], hours[take], np.full(take.sum(), number), np.ones(take.sum())))
            used = used | take
        notes["events outside every stay's window"] += int(np.isfinite(time).sum()) - len(np.unique(row))
        notes["events of a feature that have no number"] += len(np.unique(row[~used & (feature >= 0)]))
        notes["events whose code is neither a feature nor a treatment"] += len(np.unique(row[~used & (feature < 0)]))
    return (
        Events.checked(features, stays.index, *map(np.concatenate, zip(*measured, strict=True))),
        Events.checked(list(treatments), stays.index, *map(np.concatenate, zip(*given, strict=True))),
    )


def _static(milestones: pd.DataFrame, stays: pd.DataFrame) -> pd.DataFrame:
    """Age, and the events with no time: a number under its code, "GENDER//F" as a category, a bare code as 0 or 1."""
    subjects = stays["subject_id"]
    columns = {}
    if len(births := milestones[(milestones["code"] == BIRTH) & milestones["time"].notna()]):
        born = microseconds(births.groupby("subject_id")["time"].min().reindex(subjects))
        columns["Age"] = np.floor((stays["begin"].to_numpy() - born) / MICROSECONDS_PER_HOUR / HOURS_PER_YEAR)
    # Death has no place among the inputs, even where its time was lost.
    untimed = milestones[milestones["time"].isna() & ~has_code(milestones["code"], [BIRTH, DEATH])]
    is_number = untimed["code"].isin(untimed["code"][untimed["numeric_value"].notna()])
    for code, rows in untimed[is_number].groupby("code"):
        columns[code] = rows.groupby("subject_id")["numeric_value"].mean().reindex(subjects).to_numpy()
    flags = untimed[~is_number].drop_duplicates(["subject_id", "code"]).sort_values("code")
    for name, rows in flags.groupby(flags["code"].str.replace("//.*", "", regex=True).to_numpy()):
        levels = rows["code"].str.removeprefix(f"{name}//").groupby(rows["subject_id"].to_numpy()).agg("|".join)
        bare = (rows["code"] == name).all()
        columns[name] = subjects.isin(levels.index).to_numpy(float) if bare else levels.reindex(subjects).to_numpy()
    return pd.DataFrame(columns, stays.index)
