"""What the readers' tasks with outcomes in time share."""

from pyro_ehr.data.time import Duration
from pyro_ehr.errors import SettingError


def refuse_horizon(horizon: Duration | None, timed: bool) -> None:
    if timed and horizon is not None:
        raise SettingError("with timed=True one model gives every horizon; give the longest to `from_cohort(horizon=)`")
