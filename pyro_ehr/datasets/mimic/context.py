"""Rows whose meaning depends on other rows: a blood gas on its specimen, a ventilator's settings on the airway."""

from collections import Counter

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.datasets.exclusions import passing
from pyro_ehr.datasets.windows import MICROSECONDS_PER_HOUR

ARTERIAL = r"ART"
ENDOTRACHEAL = r"Endotracheal|Ventilator$"
TRACHEOSTOMY = r"Tracheostomy"
MASK = r"(?:Bipap|CPAP) mask"
MASK_MODE = r"NIV|DuoPaP|nCPAP|HiFlow"
# These support the patient's own breaths, through a mask as well as a tube.
SUPPORT_MODE = r"CPAP|PSV|SPONT|Pressure Support"
# The airway is charted about every four hours, and settings in between.
MASK_HOURS = 4


def needs_context(items: pd.DataFrame) -> NDArray[np.bool_]:
    """Which items' rows must wait for the functions below."""
    charted = (items["role"] == "ventilation") & (items["table"] == "chartevents")
    return (charted | items["role"].isin(["arterial", "specimen", "airway", "mask"])).to_numpy()


def arterial_gases(rows: pd.DataFrame, items: pd.DataFrame, notes: Counter[str]) -> pd.DataFrame:
    """The results whose sample is known to be arterial. Without a sample id, it is the patient's at that time."""
    role = items["role"].to_numpy()[rows["item"]]
    gases, specimens = rows[role == "arterial"], rows[role == "specimen"]
    sample = ["subject_id", "time", "sample"]
    arterial = specimens.assign(arterial=_says(specimens, ARTERIAL)).groupby(sample)["arterial"].all()
    found = arterial.astype(float).reindex(pd.MultiIndex.from_frame(gases[sample])).to_numpy()
    rules = {"blood gases of a venous sample": found == 0, "blood gases with no specimen type": np.isnan(found)}
    return gases[passing(rules, notes, prefix="labevents: ")]


def invasive_ventilation(rows: pd.DataFrame, items: pd.DataFrame, notes: Counter[str]) -> pd.DataFrame:
    """The chart rows that show an endotracheal tube, or a ventilator while the latest sign is not that of a mask."""
    role = items["role"].to_numpy()[rows["item"]]
    ventilator, airway = role == "ventilation", role == "airway"
    is_mode = ventilator & _says(rows, r"\(?[a-z]")
    intubated = airway & _says(rows, ENDOTRACHEAL)
    tube = intubated | (airway & _says(rows, TRACHEOSTOMY))
    mask = (role == "mask") | (airway & _says(rows, MASK)) | (is_mode & _says(rows, MASK_MODE))
    controlled = is_mode & ~_says(rows, SUPPORT_MODE)

    # Of the signs at one time, the last in this order counts: a mode, a mask, a tube.
    signs = rows[["subject_id", "time"]].assign(
        masked_until=np.where(
            mask, np.maximum(rows["end"], rows["time"] + MASK_HOURS * MICROSECONDS_PER_HOUR), -np.inf
        ),
        rank=np.select([tube, mask], [2, 1]),
    )
    signs = signs[tube | mask | controlled].sort_values(["time", "rank", "masked_until"])
    # A mask's procedure may outlast the chart rows that follow its start.
    spell = (signs["rank"] != 1).groupby(signs["subject_id"]).cumsum()
    signs["masked_until"] = signs.groupby(["subject_id", spell])["masked_until"].cummax()
    latest = pd.merge_asof(rows[ventilator | intubated].sort_values("time"), signs, on="time", by="subject_id")
    masked = (latest["time"] <= latest["masked_until"]).to_numpy()
    return latest[passing({"rows of non-invasive ventilation": masked}, notes, prefix="chartevents: ")]


def _says(rows: pd.DataFrame, pattern: str) -> NDArray[np.bool_]:
    """Whether each row's text begins so, in either letter case."""
    codes, texts = pd.factorize(rows["text"])
    return pd.Series(texts, dtype=object).str.strip().str.match(pattern, case=False).to_numpy(bool)[codes]
