"""The rows of one MIMIC table that the item file asks for, cleaned and in the features' units."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pyro_ehr.datasets.exclusions import passing
from pyro_ehr.datasets.mimic.database import TIME, Database
from pyro_ehr.datasets.mimic.items import FEATURE_ROLES
from pyro_ehr.datasets.mimic.layouts import Source
from pyro_ehr.datasets.windows import MICROSECONDS_PER_DAY, microseconds

TYPES = dict.fromkeys(["time", "end", "stored"], TIME) | dict.fromkeys(["number", "rate", "error"], pa.float64())
BOUND = r"(?i)^\s*(?:[<>]=?|less than|greater than)\s*(\d*\.?\d+)(?![\d,]|\.\d)"
NOT_GIVEN = ("0", "Standby", "Other/Remarks", "Not applicable")
LOCAL_ROUTE = r"(?i)eye|\bear|^(?:TP|OU|OD|OS|AU|AD|AS|NU|NAS|IH|NEB|VG|IRR|DWELL|LOCK)$"
LINE_CARE = r"(?i)flush|dwell|\block\b|catheter|priming"


def clean_rows(database: Database, source: Source, items: pd.DataFrame, notes: Counter[str]) -> Iterator[pd.DataFrame]:
    """Blocks of `subject_id`, `item` (a label of `items`), `value`, `text`, `sample` (an id, or 0), and `time`, `end`
    and `stored` in microseconds.
    """
    by_id = source.dictionary is not None
    types = {column: TYPES.get(name, pa.string()) for name, column in source.columns.items()}
    types |= {"subject_id": pa.int64()} | ({"itemid": pa.int64()} if by_id else {})
    # MIMIC-III has no such column, and extracts of MIMIC-IV often lack it.
    types |= {"specimen_id": pa.int64()} if "specimen_id" in database.header(source.file) else {}
    ids = pa.array(items["item"].map(int), pa.int64()) if by_id else None
    for block in database.blocks(source.file, types):
        # Most rows are of other items, and are cheaper to drop before they become pandas objects.
        wanted = block.filter(pc.is_in(block["itemid"], ids)) if by_id else block
        rows = wanted.to_pandas().rename(columns={column: name for name, column in source.columns.items()})
        rows["item"] = pc.index_in(wanted["itemid"], ids).to_numpy() if by_id else _drug_classes(rows, items)
        rows = rows[rows["item"] >= 0]
        notes[f"{source.file}: rows of items that are not mapped"] += len(block) - len(rows)
        if len(rows):
            yield _cleaned(rows.reset_index(drop=True), source, items, notes)


def _cleaned(rows: pd.DataFrame, source: Source, items: pd.DataFrame, notes: Counter[str]) -> pd.DataFrame:
    item = rows["item"].to_numpy()
    is_feature = items["role"].isin(FEATURE_ROLES).to_numpy()[item]
    offset, scale, low, high = items[["offset", "scale", "low", "high"]].to_numpy()[item].T
    number, factor = _numbers(rows), _unit_factors(rows, items)
    value = (number * factor + offset) * scale

    # A row that has only a date is not known until that day is over.
    delay = MICROSECONDS_PER_DAY * source.dated
    time = microseconds(rows["time"]) + delay
    end, stored = (microseconds(rows[name]) + delay if name in rows else time for name in ("end", "stored"))
    rules = {
        "rows flagged as errors": rows["error"] > 0 if "error" in rows else False,
        "rewritten rows": rows["status"] == "Rewritten" if "status" in rows else False,
        "rows with no time, or that end before they begin": np.isnan(time) | (end < time),
        "rows with no number": is_feature & np.isnan(number),
        "rows in a unit that the item file does not list": is_feature & np.isnan(factor),
        "values out of range": is_feature & ((value < low) | (value > high)),
        "rows that show nothing given": ~is_feature & ~_shows_given(rows),
    }
    kept = passing(rules, notes, prefix=f"{source.file}: ")
    times = {"time": time, "end": np.fmax(end, time), "stored": np.fmax(stored, time)}
    context = rows.reindex(columns=["text", "specimen_id"])
    text, sample = context["text"].astype("string").fillna(""), context["specimen_id"].fillna(0)
    return rows[["subject_id"]].assign(item=items.index[item], value=value, text=text, sample=sample, **times)[kept]


def _numbers(rows: pd.DataFrame) -> np.ndarray:
    """The result, with one such as "<0.01" at its bound. MIMIC-IV moves those into the comment."""
    number = rows["number"].to_numpy(copy=True) if "number" in rows else np.full(len(rows), np.nan)
    for column in ("text", "comment"):
        if column in rows:
            unread = np.isnan(number) & rows[column].notna().to_numpy()
            number[unread] = rows[column][unread].astype(object).str.extract(BOUND)[0].astype(float)
    return number


def _unit_factors(rows: pd.DataFrame, items: pd.DataFrame) -> np.ndarray:
    """NaN for a unit that the item does not list. A row that names no unit is taken to be in the item's own."""
    if "unit" not in rows:
        return np.ones(len(rows))
    codes, written = pd.factorize(rows["unit"].fillna(""))
    spellings = [unit.strip().lower() for unit in written]
    factors = [[known.get(unit, np.nan) if known and unit else 1.0 for unit in spellings] for known in items["units"]]
    return np.array(factors)[rows["item"], codes]


def _shows_given(rows: pd.DataFrame) -> np.ndarray:
    if "text" in rows:
        return (rows["text"].notna() & ~rows["text"].isin(NOT_GIVEN)).to_numpy()
    doses = rows.columns.intersection(["number", "rate"])
    return (rows[doses] > 0).any(axis=1).to_numpy() if len(doses) else np.ones(len(rows), bool)


def _drug_classes(rows: pd.DataFrame, items: pd.DataFrame) -> np.ndarray:
    """The first item that matches each prescription, or -1. Diluents, line flushes and local routes match none."""
    patterns = [
        re.compile("|".join(rf"\b{re.escape(beginning.strip())}" for beginning in item.split("|")), re.IGNORECASE)
        for item in items["item"]
    ]

    def first_match(drug: str) -> int:
        matches = (position for position, pattern in enumerate(patterns) if pattern.search(drug))
        return -1 if re.search(LINE_CARE, drug) else next(matches, -1)

    codes, drugs = pd.factorize(rows["item"].fillna(""))
    local = rows["route"].isin([route for route in rows["route"].dropna().unique() if re.search(LOCAL_ROUTE, route)])
    return np.where(local | (rows["kind"] == "BASE"), -1, np.array([first_match(drug) for drug in drugs], int)[codes])
