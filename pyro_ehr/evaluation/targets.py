"""Which event and horizon a timed trajectory's risks are for."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pyro_ehr.data import Cohort
from pyro_ehr.data.events import require_unique
from pyro_ehr.data.time import Duration, to_hours
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.evaluation.cases import require_cohort

type Trajectory = xr.Dataset | xr.DataArray
LEVELS = ("event", "horizon")


@dataclass(frozen=True, eq=False)
class Target:
    """`risk` (stay, time) is the chance that `event` comes first, within `horizon` hours of each step's end.

    `key` holds what tells it from the other targets of the call, and so names its rows in a table.
    """

    risk: xr.DataArray
    event: str
    horizon: float
    key: Mapping[str, Any]


def targets(trajectory: Trajectory, cohort: Cohort, horizon: Duration | None, event: str | None) -> list[Target]:
    """One for each event and horizon. The arguments choose among the trajectory's own, or say what it leaves unsaid."""
    require_cohort(cohort)
    if cohort.onsets is None:
        raise DataError(
            "this cohort has no onsets; give it some with `with_onsets` or `timed=True`, "
            "or score a label for each stay with `risk_scores`"
        )
    risk = _risk_of(trajectory)
    if event is None and "event" not in risk.coords:
        if len(cohort.kinds) > 1:
            raise SettingError(f"say which of {cohort.kinds} these risks are for, with event=")
        event = cohort.kinds[0]
    if horizon is None and "horizon" not in risk.coords:
        raise SettingError("say how far ahead these risks look, as in horizon='6h'")
    risk = chosen(risk, horizon, event)
    levels, found = [level for level in LEVELS if level in risk.dims], []
    for values in product(*(risk.get_index(level) for level in levels)):
        part = risk.sel(key := dict(zip(levels, values, strict=True)))
        if (kind := str(part["event"].item())) not in cohort.kinds:
            raise DataError(f"the risks are for {kind!r}, but the cohort's kinds of event are {cohort.kinds}")
        found.append(Target(part.transpose("stay", "time"), kind, to_hours(part["horizon"].values[()], "horizon"), key))
    return found


def one_target(trajectory: Trajectory, cohort: Cohort, horizon: Duration | None, event: str | None) -> Target:
    first, *others = targets(trajectory, cohort, horizon, event)
    if others:
        choices = [f"{level}= from {trajectory.get_index(level).tolist()}" for level in first.key]
        raise SettingError(f"this takes one event and horizon; choose {' and '.join(choices)}")
    return first


def chosen(result: Any, horizon: Duration | None, event: str | None) -> Any:
    """The part of a Dataset or DataArray for this horizon and event, where they are given."""
    for level, wanted in {"event": event, "horizon": None if horizon is None else to_hours(horizon, "horizon")}.items():
        if wanted is None:
            continue
        if level not in result.coords:
            result = result.assign_coords({level: wanted})
            continue
        held = np.atleast_1d(result[level].to_numpy())
        matches = held == wanted if level == "event" else np.isclose([to_hours(h, "horizon") for h in held], wanted)
        if not matches.any():
            raise SettingError(f"{level}={wanted!r} was asked for, but these risks are for {held.tolist()}")
        result = result.isel({level: matches.argmax()}, missing_dims="ignore")
    return result


def stacked(tables: Mapping[Target, pd.DataFrame]) -> pd.DataFrame:
    """One table, with a first level of rows for each of event and horizon that the trajectory has as a dimension."""
    first = next(iter(tables))
    if not first.key:
        return tables[first]
    return pd.concat({tuple(target.key.values()): table for target, table in tables.items()}, names=list(first.key))


def _risk_of(trajectory: Trajectory) -> xr.DataArray:
    risk = trajectory.get("risk") if isinstance(trajectory, xr.Dataset) else trajectory
    if not isinstance(risk, xr.DataArray) or set(risk.dims) - set(LEVELS) != {"stay", "time"} or not risk.size:
        raise DataError("expected risk over (stay, time), and perhaps event and horizon, as Posterior.trajectory gives")
    for dim in map(str, risk.dims):
        if dim not in risk.coords:
            raise DataError(f"the risks need a coordinate that names each {dim}")
        require_unique(risk.get_index(dim), dim)
    times = risk["time"].to_numpy()
    if times.dtype.kind not in "iuf" or not (np.isfinite(times) & (times >= 0)).all():
        raise DataError("the risks' `time` must be each step's end, as a number of hours since the stay began")
    return risk if risk.get_index("time").is_monotonic_increasing else risk.sortby("time")
