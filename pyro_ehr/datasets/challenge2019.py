"""The PhysioNet/Computing in Cardiology Challenge 2019 on sepsis (Reyna et al., 2020)."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from pyro_ehr.data import Cohort
from pyro_ehr.data.events import Events
from pyro_ehr.data.time import Duration, to_hours
from pyro_ehr.datasets.records import parse_records, read_records, set_letters
from pyro_ehr.datasets.timed_tasks import refuse_horizon
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.files import PathLike

FEATURES = (
    *("HR", "O2Sat", "Temp", "SBP", "MAP", "DBP", "Resp", "EtCO2", "BaseExcess", "HCO3", "FiO2", "pH", "PaCO2", "SaO2"),
    *("AST", "BUN", "Alkalinephos", "Calcium", "Chloride", "Creatinine", "Bilirubin_direct", "Glucose", "Lactate"),
    *("Magnesium", "Phosphate", "Potassium", "Bilirubin_total", "TroponinI", "Hct", "Hgb", "PTT", "WBC", "Fibrinogen"),
    "Platelets",
)
UNITS = {
    name: unit
    for unit, names in {
        "%": "O2Sat SaO2 Hct",
        "°C": "Temp",
        "mmHg": "SBP MAP DBP EtCO2 PaCO2",
        "IU/L": "AST Alkalinephos",
        "mmol/L": "BaseExcess HCO3 Chloride Lactate Potassium",
        "mg/dL": "BUN Creatinine Bilirubin_direct Bilirubin_total Glucose Magnesium Phosphate Fibrinogen",
        "g/dL": "Hgb",
    }.items()
    for name in names.split()
}
COLUMNS = (*FEATURES, "Age", "Gender", "Unit1", "Unit2", "HospAdmTime", "ICULOS", "SepsisLabel")
RECORDS_AT_ONCE = 500
# The hours by which `SepsisLabel` turns on before the onset.
LABEL_LEAD = 6


def physionet2019(
    folder: PathLike,
    sets: str = "a",
    window: Duration | None = None,
    *,
    horizon: Duration | None = None,
    timed: bool = False,
) -> Cohort:
    """Read `training_setA`, as a folder or an archive; likewise for set b.

    The label is a first `SepsisLabel` after the window (24 h by default), which the challenge turns on six hours before
    onset. `window="all"` keeps every stay whole, and a record's length is then flagged as a leak.

    With `timed`, the outcome is the hour of that onset instead, and records are whole unless a window is given.
    """
    names = [f"training_set{letter.upper()}" for letter in set_letters(sets, "ab")]
    window = window if window is not None else "all" if timed else "24h"
    refuse_horizon(horizon, timed)
    if window == "all" and horizon is not None:
        raise SettingError("a horizon counts from the end of a window, so it does not go with window='all'")
    records = read_records(Path(folder), names, r"p\d+\.psv")
    stays = pd.Index([file.removesuffix(".psv") for file in records], name="stay")
    rows, measured = _parse(records)
    record, hour = rows["record"].to_numpy(), rows["ICULOS"].to_numpy()
    for wrong, problem in [
        (np.setdiff1d(np.arange(len(stays)), record), "has no rows"),
        (record[~(hour >= 0)], "has a row whose ICULOS is missing or negative"),
        (record[~rows["SepsisLabel"].isin([0, 1])], "has a SepsisLabel that is neither 0 nor 1"),
    ]:
        if len(wrong):
            raise DataError(f"{stays[wrong[0]]}.psv {problem}")

    onset = rows["ICULOS"].where(rows["SepsisLabel"] == 1).groupby(record).min().to_numpy()
    cohort = Cohort.from_events(
        stays,
        Events.checked(FEATURES, stays, *measured),
        lengths=rows["ICULOS"].groupby(record).max().to_numpy(),
        labels=~np.isnan(onset),
        static=_static(rows.drop_duplicates("record").set_axis(stays)),
        step="1h",
        population="ICU stays (PhysioNet Challenge 2019); the outcome is sepsis at any time in the record.",
        units=UNITS,
        origin="start",
    )
    begin = rows["ICULOS"].groupby(record).min().to_numpy()
    if window != "all":
        late = begin > to_hours(window, "window")
        cohort = cohort.select(stays[~late]).noting({"stays whose record begins after the window": late.sum()})
        onset, begin = onset[~late], begin[~late]
    # The outcome is sepsis in the ICU, which leaving rules out however long the horizon.
    if timed:
        cohort = cohort.with_onsets({"sepsis": onset + LABEL_LEAD}, follow_up=np.inf)
        at_once = (onset == begin).sum()
        cohort = cohort.noting({"onsets that may be earlier, as SepsisLabel is on from the first row": at_once})
        return cohort if window == "all" else cohort.until(window)
    if window == "all":
        return cohort
    return cohort.landmark(onset, window, horizon, follow_up=np.inf, name="a first SepsisLabel in the ICU")


def _parse(records: dict[str, bytes]) -> tuple[pd.DataFrame, list[np.ndarray]]:
    """The rows without their features, and each measurement's record, hour, feature and value.

    Most cells are empty, so the features are parsed a block at a time: as one table they would take over a gigabyte.
    """
    files, others, measured = list(records.items()), [], []
    for start in range(0, len(files), RECORDS_AT_ONCE):
        rows = parse_records(dict(files[start : start + RECORDS_AT_ONCE]), dict.fromkeys(COLUMNS, pa.float64()), "|")
        rows["record"] += start
        values = rows[list(FEATURES)].to_numpy()
        row, feature = np.nonzero(~np.isnan(values))
        measured.append((rows["record"].to_numpy()[row], rows["ICULOS"].to_numpy()[row], feature, values[row, feature]))
        others.append(rows.drop(columns=list(FEATURES)))
    return pd.concat(others, ignore_index=True), [np.concatenate(column) for column in zip(*measured, strict=True)]


def _static(first: pd.DataFrame) -> pd.DataFrame:
    return first[["Age", "HospAdmTime"]].assign(
        Gender=first["Gender"].map({0: "female", 1: "male"}),
        Unit=np.select([first["Unit1"] == 1, first["Unit2"] == 1], ["medical", "surgical"], "unknown"),
    )
