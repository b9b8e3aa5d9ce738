"""How steadily each stay's risk moves, by the two measures of the MGP-MS paper."""

import pandas as pd
import xarray as xr

from pyro_ehr.data import Cohort
from pyro_ehr.evaluation.cases import require_untimed, risk_by_time

# A line passes through any two points, which would make every such stay perfectly robust.
FEWEST_STEPS = 3


def trajectory_scores(trajectory: xr.Dataset | xr.DataArray) -> pd.DataFrame:
    """Fit a straight line to each stay's risk over its own hours; one row for each stay.

    Columns slope (risk per hour), consistency (its absolute value), mse (the mean squared gap between the line and the
    risk) and robustness. The paper defines robustness through that error, and 1 / (1 + mse) is our reading of it.
    All are NaN for a stay of fewer than three steps.
    """
    risk = risk_by_time(trajectory)
    risk = risk.where(risk.count(axis=1) >= FEWEST_STEPS, axis=0)
    time = risk * 0 + risk.columns.to_numpy(float)
    risk, time = (table.sub(table.mean(axis=1), axis=0) for table in (risk, time))
    slope = (risk * time).mean(axis=1) / (time**2).mean(axis=1)
    mse = ((risk - time.mul(slope, axis=0)) ** 2).mean(axis=1)
    return pd.DataFrame({"slope": slope, "consistency": slope.abs(), "mse": mse, "robustness": 1 / (1 + mse)})


def by_outcome(table: pd.DataFrame, cohort: Cohort) -> dict[str, pd.DataFrame]:
    """Split a table by stay into those of "no event", "event" and "unlabelled" that have rows."""
    require_untimed(cohort)
    labels = cohort.labels.reindex(table.index)
    unlabelled = labels.isna() & table.index.isin(cohort.stays)
    members = {"no event": labels == 0, "event": labels == 1, "unlabelled": unlabelled}
    return {name: table[member] for name, member in members.items() if member.any()}
