"""How much of each feature was measured."""

import pandas as pd

from pyro_ehr.data import Cohort
from pyro_ehr.data.description import completeness_of


def completeness(cohort: Cohort) -> pd.DataFrame:
    """By feature: the count of measurements, and the shares of stays and of observed hours that have at least one."""
    names = {"count": "measurements", "stays": "share_of_stays", "steps": "share_of_hours"}
    return completeness_of(cohort, cohort.measurements, step=1.0).rename(columns=names).rename_axis("feature")
