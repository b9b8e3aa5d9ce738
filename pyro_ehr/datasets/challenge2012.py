"""The PhysioNet/Computing in Cardiology Challenge 2012 (Silva et al., 2012; ODC-By 1.0)."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from pyro_ehr.data import Cohort
from pyro_ehr.data.time import Duration, to_hours
from pyro_ehr.datasets.records import parse_records, read_records, set_letters
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.files import PathLike

FEATURES = (
    *("ALP", "ALT", "AST", "Albumin", "BUN", "Bilirubin", "Cholesterol", "Creatinine", "DiasABP", "FiO2", "GCS"),
    *("Glucose", "HCO3", "HCT", "HR", "K", "Lactate", "MAP", "Mg", "NIDiasABP", "NIMAP", "NISysABP", "Na", "PaCO2"),
    *("PaO2", "Platelets", "RespRate", "SaO2", "SysABP", "Temp", "TroponinI", "TroponinT", "Urine", "WBC", "pH"),
)
UNITS = {
    name: unit
    for unit, names in {
        "%": "HCT SaO2",
        "°C": "Temp",
        "mmHg": "DiasABP MAP NIDiasABP NIMAP NISysABP PaCO2 PaO2 SysABP",
        "IU/L": "ALP ALT AST",
        "mmol/L": "HCO3 K Lactate Na",
        "mg/dL": "BUN Bilirubin Cholesterol Creatinine Glucose",
        "g/dL": "Albumin",
        "mL": "Urine",
        "kg": "Weight",
    }.items()
    for name in names.split()
}
SERIES = (*FEATURES, "Weight")
DESCRIPTORS = ["Age", "Gender", "Height", "ICUType", "Weight"]
CATEGORIES = {
    "Gender": {0: "female", 1: "male"},
    "ICUType": {1: "coronary care", 2: "cardiac surgery recovery", 3: "medical", 4: "surgical"},
}
WINDOWS = {"mortality": "48h", "ventilation": "12h"}
HOURS = 48.0
UNKNOWN = -1
OUTCOMES = ("RecordID", "SAPS-I", "SOFA", "Length_of_stay", "Survival", "In-hospital_death")


def physionet2012(
    folder: PathLike,
    sets: str = "a",
    task: str = "mortality",
    window: Duration | None = None,
    *,
    features: Sequence[str] | None = None,
    timed: bool = False,
) -> Cohort:
    """Read `set-a.tar.gz` or the unpacked `set-a/`, with `Outcomes-a.txt`; likewise for sets b and c.

    `MechVent` is a treatment, and the descriptors at admission are static.

    Args:
        task: "mortality" is death in hospital; a set without its Outcomes file is unlabelled. "ventilation" is a first
            `MechVent` between the window's end and hour 48, and never has `RespRate`.
        window: by default 48 hours for mortality and 12 for ventilation.
        features: the series to keep. By default the usual 35, less `RespRate` in a window under 48 hours. Add "Weight"
            for its series.
        timed: for ventilation, make the outcome the hour of the first `MechVent`. A stay without one is censored at
            hour 48, and records are whole unless a window is given.
    """
    letters = set_letters(sets, "abc")
    if task not in WINDOWS:
        raise SettingError(f"task={task!r} must be one of {list(WINDOWS)}")
    if features is not None and (isinstance(features, str) or not len(features) or set(features) - set(SERIES)):
        raise SettingError(f"features={features!r} must be a list of some of {', '.join(SERIES)}")
    if timed and task != "ventilation":
        raise SettingError("timed=True needs task='ventilation': the challenge gives no hour for a death")
    window = window if window is not None else "all" if timed else WINDOWS[task]
    # The challenge holds no RespRate for a stay that is ever ventilated, so its presence tells of the hours to come.
    foretells = task == "ventilation" or (features is None and window != "all" and to_hours(window, "window") < HOURS)
    features = FEATURES if features is None else features
    if foretells:
        features = [name for name in features if name != "RespRate"]

    stays, rows = _read_rows(Path(folder), letters)
    rows, notes = _usable(rows)
    described = rows["feature"].isin(DESCRIPTORS) & (rows["time"] == 0)
    measured, ventilation = rows["feature"].isin(features), rows["feature"] == "MechVent"
    unused = rows.loc[~(described | measured | ventilation), "feature"].value_counts()
    notes |= {f"rows of {name}, which is not among the features": count for name, count in unused.items()}
    deaths, outcome_notes = (None, {}) if timed else _read_deaths(Path(folder), letters, stays)

    cohort = Cohort.from_frame(
        rows[measured],
        stays=stays,
        features=features,
        treatments=rows[ventilation & (rows["value"] == 1)].rename(columns={"feature": "treatment"}),
        treatment_names=["MechVent"],
        lengths=np.full(len(stays), HOURS),
        labels=deaths,
        static=_static(rows[described]),
        step="1h",
        window=HOURS,
        population="Adult ICU stays of at least 48 hours (PhysioNet Challenge 2012); the outcome is death in hospital.",
        notes=notes | outcome_notes,
        units=UNITS,
        origin="start",
    )
    if timed:
        # Every stay goes on past its record, so hour 48 censors it.
        cohort = replace(cohort, window=None).with_onsets({"ventilation": "MechVent"})
    elif task == "ventilation":
        return cohort.landmark("MechVent", window, died=deaths, name="a first mechanical ventilation")
    return cohort if window == "all" else cohort.until(window)


def _read_rows(folder: Path, letters: str) -> tuple[np.ndarray, pd.DataFrame]:
    """The stay ids, and a table of stay, time (hours), feature and value."""
    records = read_records(folder, [f"set-{letter}" for letter in letters], r"\d+\.txt")
    files, stays = list(records), np.array([int(file.removesuffix(".txt")) for file in records])
    text = pa.dictionary(pa.int32(), pa.string())
    rows = parse_records(records, {"Time": text, "Parameter": text, "Value": pa.float64()}, ",")
    record, clock = rows["record"].to_numpy(), rows["Time"].cat

    times = [re.fullmatch(r"(\d+):([0-5]\d)", time) for time in clock.categories]
    hours = np.array([int(time[1]) + int(time[2]) / 60 if time else np.nan for time in times])[clock.codes]
    if np.isnan(hours).any():
        row = np.isnan(hours).argmax()
        raise DataError(f"{files[record[row]]}: the time {rows['Time'].iloc[row]!r} is not hours:minutes")
    is_id = (rows["Parameter"] == "RecordID").to_numpy()
    if len(nameless := np.setdiff1d(np.arange(len(files)), record[is_id])):
        raise DataError(f"{files[nameless[0]]} has no RecordID row, so it is cut off or not a record")
    if (foreign := is_id & (rows["Value"].to_numpy() != stays[record])).any():
        row = foreign.argmax()
        raise DataError(f"{files[record[row]]} holds the RecordID {rows['Value'].iloc[row]:.0f}, which is not its name")
    table = pd.DataFrame({"stay": stays[record], "time": hours, "feature": rows["Parameter"], "value": rows["Value"]})
    return stays, table[~is_id]


def _usable(rows: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, int]]:
    unnamed = rows["feature"] == ""
    unknown = (rows["value"].isna() | (rows["value"] == UNKNOWN)) & ~unnamed
    notes = {"rows with no parameter name": unnamed.sum(), "values recorded as unknown": unknown.sum()}
    return rows[~(unnamed | unknown)], notes


def _static(rows: pd.DataFrame) -> pd.DataFrame:
    first = rows.drop_duplicates(["stay", "feature"]).astype({"feature": object})
    static = first.pivot(index="stay", columns="feature", values="value").reindex(columns=DESCRIPTORS)
    static = static.assign(**{name: static[name].map(levels) for name, levels in CATEGORIES.items()})
    return static.rename_axis(columns=None)


def _read_deaths(folder: Path, letters: str, stays: np.ndarray) -> tuple[pd.Series, dict[str, int]]:
    paths = [folder / f"Outcomes-{letter}.txt" for letter in letters]
    files = {str(path): path.read_bytes() for path in paths if path.is_file()}
    outcomes = parse_records(files, dict.fromkeys(OUTCOMES, pa.int64()), ",")
    deaths = outcomes.set_index("RecordID")["In-hospital_death"]
    if deaths.index.has_duplicates:
        raise DataError(f"the Outcomes files list the stay {deaths.index[deaths.index.duplicated()][0]} more than once")
    absent = " or ".join(path.name for path in paths if str(path) not in files)
    by_stay = deaths.reindex(stays)
    return by_stay, {
        "stays with no recorded outcome" + (f" (there is no {absent})" if absent else ""): by_stay.isna().sum(),
        "outcomes of stays that have no record": (~deaths.index.isin(stays)).sum(),
    }
