"""MIMIC's adult ICU stays: when each begins and ends, how it ends, and what is known at its start."""

from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa

from pyro_ehr.datasets.exclusions import passing
from pyro_ehr.datasets.mimic.database import TIME, Database
from pyro_ehr.datasets.mimic.layouts import Layout
from pyro_ehr.datasets.windows import HOURS_PER_YEAR, MICROSECONDS_PER_HOUR, microseconds, timed_by
from pyro_ehr.errors import DataError

ADULT_AGE = 18
# Both versions hide ages over 89: MIMIC-III as about 300, MIMIC-IV as 91.
OLDEST_AGE = 90


def read_stays(database: Database, layout: Layout, start: str, window: float, notes: Counter[str]) -> pd.DataFrame:
    """By ICU stay id: `subject_id`, `begin` (microseconds), the static covariates, and in hours `length`, `death` and
    `discharge` (from hospital, alive).

    From hospital admission, a stay is the whole admission, under the id of its first ICU stay.
    """
    stays = _joined(database, layout)
    from_icu = start == "icu"
    begin = microseconds(stays["intime" if from_icu else "admittime"])

    def hours(column: str) -> np.ndarray:
        return (microseconds(stays[column]) - begin) / MICROSECONDS_PER_HOUR

    if "dob" in stays:
        age = -hours("dob") / HOURS_PER_YEAR
    else:
        age = (stays["anchor_age"] + stays["intime"].dt.year - stays["anchor_year"]).to_numpy(np.float64)
    # A death, or the discharge that records it, may have only a date.
    died, left = microseconds(stays["deathtime"]), microseconds(stays["dischtime"])
    expired = (stays["hospital_expire_flag"] == 1).to_numpy()
    death = (np.fmin(timed_by(died, left), timed_by(left, died)) - begin) / MICROSECONDS_PER_HOUR
    death = np.where(expired, death, np.inf)
    length = np.minimum(hours("outtime"), death) if from_icu else np.where(expired, death, hours("dischtime"))
    rules = {
        "stays with no admission or patient record": stays["hospital_expire_flag"].isna() | np.isnan(age + begin),
        "stays of patients under 18": age < ADULT_AGE,
        "stays with no end, or one before their start": ~(length > 0),
    }
    if not from_icu:
        rules["later ICU stays of the same admission"] = stays.duplicated("hadm_id")
        # They are in MIMIC only because of what happened after the window, which their empty charts would show.
        rules["admissions that reached the ICU after the window"] = hours("intime") > window

    kept = passing(rules, notes)
    if not kept.any():
        raise DataError(f"{database.folder} holds no usable adult ICU stay; left out: {dict(+notes)}")
    result = stays[["subject_id"]].assign(
        begin=begin,
        length=length,
        death=death,
        discharge=np.where(expired, np.inf, hours("dischtime")),
        Age=np.minimum(np.floor(age), OLDEST_AGE),
        Gender=stays["gender"].map({"F": "female", "M": "male"}),
        Admission=stays["admission_type"].str.lower(),
        **({"Unit": stays["first_careunit"]} if from_icu else {}),
    )
    return result.set_axis(pd.Index(stays[layout.stay_id], name="stay"))[kept].sort_index()


def _joined(database: Database, layout: Layout) -> pd.DataFrame:
    whole, text = pa.int64(), pa.string()
    icu = dict.fromkeys([layout.stay_id, "subject_id", "hadm_id"], whole) | {"first_careunit": text}
    admission = {"hadm_id": whole, "admission_type": text, "hospital_expire_flag": whole}
    patient = {"subject_id": whole, "gender": text}
    stays = database.frame("icustays", icu | dict.fromkeys(["intime", "outtime"], TIME))
    for table, key, columns in [
        ("admissions", "hadm_id", admission | dict.fromkeys(["admittime", "dischtime", "deathtime"], TIME)),
        ("patients", "subject_id", patient | {name: TIME if name == "dob" else whole for name in layout.age_columns}),
    ]:
        rows = database.frame(table, columns)
        if (repeated := rows[key].duplicated()).any():
            raise DataError(f"the table {table} lists the {key} {rows[key][repeated].iloc[0]} more than once")
        stays = stays.merge(rows, how="left", on=key)
    return stays.sort_values("intime", ignore_index=True)
