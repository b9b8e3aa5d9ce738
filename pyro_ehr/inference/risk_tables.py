"""Risks and their intervals as datasets, under the user's stay ids, hours and kinds of event."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from scipy.special import expit

from pyro_ehr.arguments import tails
from pyro_ehr.data import Cohort
from pyro_ehr.data.batch import Query
from pyro_ehr.data.schema import Schema
from pyro_ehr.data.time import TOLERANCE, Duration, step_index, to_hours
from pyro_ehr.errors import SettingError
from pyro_ehr.inference import incidence, risk
from pyro_ehr.inference.calibration import Calibration
from pyro_ehr.inference.pair import Pair
from pyro_ehr.models import Model

HAPPENED = "no longer at risk, as an event has happened"


class Stays(NamedTuple):
    """A conformed cohort, with each stay's caution and whether the model was trained on it."""

    cohort: Cohort
    cautions: pd.Series
    seen: pd.Series


def risks(
    pair: Pair,
    calibrations: Mapping[str, Calibration],
    stays: Stays,
    query: Query,
    interval: float,
    hours: NDArray | None,
) -> xr.Dataset:
    """As `Posterior.predict` or `trajectory`. Outcomes in time are also over (horizon, event), for `hours`."""
    tails(interval)
    (cohort, cautions, seen), schema, grid = stays, pair.core.schema, pair.core.grid(stays.cohort)
    coords: dict = {}
    if hours is None:
        found = expit(calibrations[query].band(risk.log_odds(pair, grid, query, interval), interval))
    else:
        coords = {"horizon": np.atleast_1d(hours), "event": list(schema.onsets)}
        found = incidence.risks(pair, grid, query, calibrations, interval, coords["horizon"])
        over = _event_has_happened(cohort, schema)
        found[:, over, grid.lengths[over] - 1 if query == "trajectory" else 0] = np.nan
        cautions = cautions.mask(over & (query == "risk"), HAPPENED)
    coords = {"stay": cohort.stays, "time": schema.times(found.shape[2])} | coords
    variables = {name: (tuple(coords), values) for name, values in zip(("risk", "low", "high"), found, strict=True)}
    by_stay = {"hour": ("stay", cohort.lengths.to_numpy()), "caution": ("stay", cautions.to_numpy(object))}
    result = xr.Dataset(variables | by_stay, coords, {"interval": interval})
    if seen.any():
        # So that the scores know of them when they are given `result["risk"]` alone.
        result["risk"].attrs["seen"] = list(cohort.stays[seen].astype(str))
    return result.isel(time=0, drop=True) if query == "risk" else result


def narrowed(result: xr.Dataset, hours: NDArray | None) -> xr.Dataset:
    """With a single horizon and an only kind of event as plain coordinates."""
    if hours is None:
        return result
    single = {"horizon": not hours.ndim, "event": result.sizes["event"] == 1}
    return result.isel({dim: 0 for dim, is_single in single.items() if is_single})


def origin_hour(model: Model, at: Duration) -> float:
    """An hour from which the model's hazards start."""
    hours, schema = to_hours(at, "at", allow_zero=True), model.schema
    if abs((step_index(hours, schema.step) + 1) * schema.step - hours) > TOLERANCE:
        raise SettingError(f"at={at!r} must be the end of a step: {schema.step:g} h, or a multiple of that")
    if schema.window and hours > schema.window + TOLERANCE:
        raise SettingError(f"at={at!r} is past the {schema.window:g} h of record that the model learned from")
    return hours


def curves(
    pair: Pair, calibrations: Mapping[str, Calibration], stays: Stays, interval: float, at: float | None
) -> xr.Dataset:
    """What `Posterior.incidence` describes, for stays that are cut at `at`."""
    result = risks(pair, calibrations, stays, "risk", interval, every_horizon(pair.core)).rename(horizon="ahead")
    ended = (result["hour"] < (at or 0) - TOLERANCE).to_numpy()
    for name in ("risk", "low", "high"):
        result[name].values[ended] = np.nan
    ended &= ~_event_has_happened(stays.cohort, pair.core.schema)
    return result.assign(
        caution=("stay", np.where(ended, f"the record ends before hour {at or 0:g}", result["caution"]))
    )


def every_horizon(model: Model) -> NDArray[np.float64]:
    return model.schema.times(round(float(incidence.horizons_of(model, None)) / model.schema.step))


def assessed_horizons(longest: float, schema: Schema) -> list[float]:
    """A quarter, a half and the whole of `longest`, in whole steps."""
    every = schema.times(round(longest / schema.step))
    return [every[-(-len(every) // part) - 1] for part in (4, 2, 1)]


def _event_has_happened(cohort: Cohort, schema: Schema) -> NDArray[np.bool_]:
    """By the end of each record's last step. Of a record that a window has cut, nothing later is known."""
    if cohort.onsets is None:
        return np.zeros(len(cohort), bool)
    is_cut = cohort.lengths > (cohort.window or np.inf) - TOLERANCE
    ends = cohort.lengths.where(is_cut, (step_index(cohort.lengths, schema.step) + 1) * schema.step)
    return (cohort.onsets["event"].notna() & (cohort.onsets["time"] <= ends + TOLERANCE)).to_numpy()
