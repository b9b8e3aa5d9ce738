"""The file that maps MIMIC's items to features and treatments, and its check against the dictionaries."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from pyro_ehr.datasets.mimic.database import Database
from pyro_ehr.datasets.mimic.layouts import MIMIC_III, MIMIC_IV, Layout, Source
from pyro_ehr.errors import DataError
from pyro_ehr.files import PathLike

ITEMS = Path(__file__).with_name("items.csv")
TEXT_COLUMNS = ("mimic", "table", "item", "label", "name", "role", "units")
NUMBER_DEFAULTS = {"offset": 0.0, "scale": 1.0, "low": -np.inf, "high": np.inf}
FEATURE_ROLES = ("feature", "setting", "arterial")
VENTILATION_ROLES = ("ventilation", "airway", "mask")
ROLES = (*FEATURE_ROLES, "treatment", *VENTILATION_ROLES, "specimen")


def read_items(path: PathLike, layout: Layout, database: Database) -> pd.DataFrame:
    """The rows for this version of MIMIC.

    `units` becomes a factor by spelling, and is empty where any unit will do. `unit` names that of the result.
    """
    items = _parse(path)
    _check_rows(items, path)
    items = items[items["mimic"].isin(["", layout.version]) & items["table"].isin(list(layout.sources))]
    if (repeated := items.duplicated(["table", "item"])).any():
        raise DataError(f"{path}: the item {items['item'][repeated].iloc[0]} is mapped more than once")
    if (items["role"] == "arterial").any() and not (items["role"] == "specimen").any():
        raise DataError(f"{path}: items of the role 'arterial' need one of the role 'specimen'")
    dictionaries: dict[str, pd.DataFrame] = {}
    for table, source in layout.sources.items():
        mapped = items[items["table"] == table]
        if source.dictionary and source.file in database and len(mapped):
            if source.dictionary not in dictionaries:
                dictionaries[source.dictionary] = _read_dictionary(database, source.dictionary)
            _check_against(dictionaries[source.dictionary], mapped, source, path)
    return items.assign(units=[_factors(units, path) for units in items["units"]], unit=_own_units(items))


def _parse(path: PathLike) -> pd.DataFrame:
    types = dict.fromkeys(TEXT_COLUMNS, pa.string()) | dict.fromkeys(NUMBER_DEFAULTS, pa.float64())
    try:
        items = csv.read_csv(path, convert_options=csv.ConvertOptions(column_types=types, null_values=[""])).to_pandas()
    except (ValueError, OSError) as error:
        raise DataError(f"{path} cannot be read as a comma-separated UTF-8 item file: {error}") from error
    if sorted(items.columns) != sorted(types):
        raise DataError(f"{path} must have the comma-separated columns {list(types)}, not {list(items.columns)}")
    items = items.assign(**{name: items[name].astype(object).str.strip() for name in TEXT_COLUMNS})
    return items[items[list(TEXT_COLUMNS)].ne("").any(axis=1)].fillna(NUMBER_DEFAULTS)


def _check_rows(items: pd.DataFrame, path: PathLike) -> None:
    tables = {**MIMIC_III.sources, **MIMIC_IV.sources}
    with_numbers = [table for table, source in tables.items() if "number" in source.columns]
    is_feature, is_drug = items["role"].isin(FEATURE_ROLES), items["table"] == "prescriptions"
    kind = items["role"].mask(is_feature, "feature").mask(items["role"].isin(VENTILATION_ROLES), "ventilation")
    for wrong, problem in [
        (~items["mimic"].isin(["", "3", "4"]), "needs 3, 4 or nothing (both) under mimic"),
        (~items["table"].isin(list(tables)), f"needs one of the tables {list(tables)}"),
        (~items["role"].isin(ROLES), f"needs one of the roles {list(ROLES)}"),
        (items["name"] == "", "needs a name"),
        (~is_drug & ~items["item"].str.fullmatch(r"[1-9]\d{0,17}"), "is not an item id"),
        (is_drug & ~items["item"].str.fullmatch(r"[^|]+(?:\|[^|]+)*"), "needs beginnings of drug names, joined by |"),
        (~is_drug & (items["label"] == ""), "needs its label from the dictionary"),
        (is_feature & ~items["table"].isin(with_numbers), "cannot be a feature, as its table holds no results"),
        (kind.groupby(items["name"]).transform("nunique") > 1, "shares its name with an item of another role"),
    ]:
        if wrong.any():
            raise DataError(f"{path}: the item {items['item'][wrong].iloc[0]!r} {problem}")


def _read_dictionary(database: Database, name: str) -> pd.DataFrame:
    columns = {"itemid": pa.int64(), "label": pa.string()} | ({"linksto": pa.string()} if name == "d_items" else {})
    return database.frame(name, columns).drop_duplicates("itemid").set_index("itemid").fillna("")


def _check_against(dictionary: pd.DataFrame, items: pd.DataFrame, source: Source, path: PathLike) -> None:
    for item, label in zip(items["item"].map(int), items["label"], strict=True):
        if item not in dictionary.index:
            # Our own file also has the items that later releases of the database added.
            if path == ITEMS:
                continue
            problem = f"is not in {source.dictionary}"
        elif not (listed := dictionary.loc[item])["label"].strip().lower().startswith(label.lower()):
            problem = f"is {listed['label']!r} in {source.dictionary}"
        elif listed.get("linksto", source.file) != source.file:
            problem = f"belongs to the table {listed['linksto']}, not {source.file}"
        else:
            continue
        raise DataError(f"{path}: the item {item} ({label}) {problem}; pass a corrected file as items=")


def _own_units(items: pd.DataFrame) -> pd.Series:
    """The first spelling, unless the item's values are converted away from it."""
    first = items["units"].str.replace(r"\|.*", "", regex=True).str.strip()
    return first.where(~first.str.contains("=") & (items["offset"] == 0) & (items["scale"] == 1), "")


def _factors(units: str, path: PathLike) -> Mapping[str, float]:
    """Read "ml|cc|l=1000" as a factor for each spelling."""
    spellings = [unit.partition("=") for unit in units.lower().split("|") if unit]
    try:
        return {spelling.strip(): float(factor or 1) for spelling, _, factor in spellings}
    except ValueError as error:
        raise DataError(f"{path}: the units {units!r} must be written like 'ml|cc|l=1000'") from error
