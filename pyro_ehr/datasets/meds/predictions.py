"""Predictions in the form that `meds-evaluation` scores."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from pyro_ehr.data import Cohort
from pyro_ehr.datasets.meds.stays import subjects_and_times
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.files import PathLike, atomic_path

if TYPE_CHECKING:
    import xarray as xr


def write_meds_predictions(predictions: xr.Dataset, cohort: Cohort, path: PathLike, *, threshold: float = 0.5) -> None:
    """Write `Posterior.predict(cohort)` as Parquet, for a cohort from `read_meds`.

    The schema allows no other columns, so `low` and `high` are not written. `predicted_boolean_value` is whether the
    risk reaches `threshold`. A cohort with no labels gives a file with no `boolean_value`.
    """
    if not 0 <= threshold <= 1:
        raise SettingError(f"threshold={threshold!r} must lie between 0 and 1")
    if "risk" not in predictions or predictions["risk"].dims != ("stay",):
        raise DataError("predictions must hold one risk for each stay, as Posterior.predict gives")
    stays, risk = pd.Index(predictions["stay"].values), predictions["risk"].values
    if not ((risk >= 0) & (risk <= 1)).all():
        raise DataError("every risk must lie between 0 and 1")
    subjects, times = subjects_and_times(stays)
    labels = cohort.select(stays).labels
    if 0 < labels.count() < len(labels):
        raise DataError(
            f"{labels.isna().sum():,} stays have no label, which MEDS does not allow beside labelled ones; "
            "write cohort.select(cohort.labels.notna()) and the rest apart"
        )
    table = pa.table(
        {"subject_id": subjects, "prediction_time": times}
        | ({"boolean_value": labels.to_numpy(bool)} if labels.count() else {})
        | {"predicted_boolean_value": risk >= threshold, "predicted_boolean_probability": risk.astype(np.float32)}
    )
    with atomic_path(path) as scratch:
        pq.write_table(table, scratch)
