"""Cohorts as dense arrays, for xarray and PyPOTS."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyro_ehr.data.episodes import treatments_by_step
from pyro_ehr.data.events import Events, as_numbers, cell_means
from pyro_ehr.data.onset_hours import follow_up_hours
from pyro_ehr.data.onsets import just_before
from pyro_ehr.data.per_stay import hours_by_stay, level_names, stay_index
from pyro_ehr.data.time import Duration, step_index, to_hours
from pyro_ehr.errors import DataError, LimitError

if TYPE_CHECKING:
    import xarray as xr

    from pyro_ehr.data.cohort import Cohort

MAX_CELLS = 250_000_000
_BY_STAY = {"length": "lengths", "label": "labels", "patient": "patients"}
_ATTRIBUTES = ("step", "window", "population", "origin", "lengths_by_design")
_STATIC = "static_"


def to_xarray(cohort: Cohort, step: Duration | None) -> xr.Dataset:
    import xarray as xr

    hours = _step(cohort, step)
    values = _step_means(cohort, cohort.measurements, hours)
    variables: dict[str, Any] = {"value": (("stay", "time", "feature"), values)}
    coords = {
        "stay": cohort.stays.to_numpy(),
        "time": ("time", np.arange(1, values.shape[1] + 1) * hours, {"long_name": "end of the step, in hours"}),
        "feature": cohort.features,
    }
    if cohort.units:
        coords["unit"] = "feature", [cohort.units.get(name, "") for name in cohort.features]
    if cohort.treatments.names:
        given = _step_means(cohort, treatments_by_step(cohort, hours), hours) == 1
        variables["given"] = ("stay", "time", "treatment"), given
        coords["treatment"] = list(cohort.treatments.names)
    variables["length"] = "stay", cohort.lengths.to_numpy()
    if cohort.onsets is None:
        variables["label"] = "stay", cohort.labels.to_numpy()
    else:
        ends, is_kind = cohort.onsets["time"].to_numpy(), pd.get_dummies(cohort.onsets["event"]).to_numpy()
        variables["onset"] = ("stay", "event"), np.where(is_kind, ends[:, None], np.nan)
        variables["follow_up"], coords["event"] = ("stay", ends), cohort.kinds
    variables["patient"] = "stay", cohort.patients.to_numpy(str)
    for name, column in cohort.static.items():
        numeric = pd.api.types.is_numeric_dtype(column.dtype)
        # netCDF has no missing text.
        cells = as_numbers(column, name) if numeric else level_names(column).to_numpy(str, na_value="")
        variables[_STATIC + name] = "stay", cells
    attrs = {"step": hours, "window": cohort.window, "population": cohort.population, "origin": cohort.origin}
    attrs["lengths_by_design"] = int(cohort.lengths_by_design)
    return xr.Dataset(variables, coords, {name: value for name, value in attrs.items() if value})


def from_xarray(data: xr.Dataset | xr.DataArray) -> tuple[pd.Index, Events, Events | None, dict[str, Any]]:
    """The arguments of `Cohort.from_events`."""
    if not hasattr(data, "data_vars"):
        data = data.to_dataset(name="value")
    if "value" not in data.data_vars:
        names = [name for name, array in data.data_vars.items() if set(array.dims) == {"stay", "time"}]
        if not names or {"label", "outcome"} & set(names):
            raise DataError(
                "the dataset needs `value` over (stay, time, feature), or a variable over (stay, time) for each "
                "feature; `label` is over stay alone"
            )
        data = data.drop_vars(names).assign(value=data[names].to_dataarray("feature"))
    values = _ordered(data["value"], "feature")
    if "time" not in data.coords:
        raise DataError("the data needs a `time` coordinate in hours; for evenly spaced rows, use `from_arrays`")
    time = data["time"].to_numpy()
    times = time / np.timedelta64(1, "h") if time.dtype.kind == "m" else as_numbers(time, "times")
    stays = stay_index(data["stay"].to_numpy().tolist())
    details: dict[str, Any] = {name: data.attrs[name] for name in _ATTRIBUTES if name in data.attrs}
    if "unit" in data.coords and data["unit"].dims == ("feature",):
        details["units"] = dict(zip(map(str, data["feature"].values), data["unit"].values.tolist(), strict=True))
    details |= {argument: data[name].to_numpy() for name, argument in _BY_STAY.items() if name in data}
    details.setdefault("lengths", np.full(len(stays), times.max(initial=0)))
    if "length" not in data and times.max(initial=0) > 0:
        details.setdefault("window", times.max())
    static = {str(name): array.to_numpy() for name, array in data.data_vars.items() if str(name).startswith(_STATIC)}
    frame = pd.DataFrame(static, stays).rename(columns=lambda name: name.removeprefix(_STATIC))
    details["static"] = frame.mask(frame.eq(""))
    unused = set(data.data_vars) - {"value", "given", *_BY_STAY, *static}
    unused -= {"onset", "follow_up"} if "onset" in data else set()
    details["notes"] = {f"the variable {name!r} was not used": 1 for name in sorted(map(str, unused))}

    def timed(events: Events) -> Events:
        # A last step that a stay only partly fills is still that stay's.
        if "step" not in data.attrs or "length" not in data:
            return events
        ends = as_numbers(data["length"].to_numpy(), "lengths")[events.stay]
        last = step_index(events.time, data.attrs["step"]) == step_index(np.nan_to_num(ends), data.attrs["step"])
        if "onset" in data:
            # The last step of a record that was cut at its onset holds only what came before that.
            ends = np.where(onsets_of(data)[0].min(axis=1).to_numpy()[events.stay] == ends, just_before(ends), ends)
        time = np.where(last, np.fmin(events.time, ends), events.time)
        return Events(events.names, events.stay, time, events.series, events.value)

    measurements = timed(Events.from_grid(data["feature"].to_numpy().tolist(), stays, times, values))
    if "given" not in data:
        return stays, measurements, None, details
    flags = _ordered(data["given"], "treatment")
    return (
        stays,
        measurements,
        timed(Events.from_flags(data["treatment"].values.tolist(), stays, times, flags)),
        details,
    )


def onsets_of(data: xr.Dataset | xr.DataArray) -> tuple[pd.DataFrame, NDArray[np.float64]]:
    """The arguments of `ended_at`."""
    if set(data["onset"].dims) != {"stay", "event"} or "label" in data:
        raise DataError("`onset` must be hours over (stay, event), and cannot go with `label`")
    onsets = data["onset"].transpose("stay", "event")
    hours = {
        str(kind): hours_by_stay(pd.Series(column), "onset")
        for kind, column in zip(onsets["event"].to_numpy(), onsets.to_numpy().T, strict=True)
    }
    follow_up = data["follow_up"].to_numpy() if "follow_up" in data else None
    return pd.DataFrame(hours), follow_up_hours(follow_up, data["stay"].to_index())


def to_pypots(cohort: Cohort, step: Duration | None) -> dict[str, np.ndarray]:
    labelled = cohort.labels.count()
    if 0 < labelled < len(cohort):
        raise DataError(
            f"PyPOTS needs a label for every stay or for none, and {len(cohort) - labelled:,} have none; "
            "use `cohort.select(cohort.labels.notna())` or `cohort.with_labels(None)`"
        )
    values = _step_means(cohort, cohort.measurements, _step(cohort, step)).astype(np.float32)
    return {"X": values, "y": cohort.labels.to_numpy(np.int64)} if labelled else {"X": values}


def _step(cohort: Cohort, step: Duration | None) -> float:
    return (cohort.step or 1.0) if step is None else to_hours(step, "step")


def _step_means(cohort: Cohort, events: Events, step: float) -> NDArray[np.float64]:
    """[stay, time, name], with NaN where there is no event."""
    last = step_index(cohort.lengths, step)
    shape = len(cohort), int(last.max()) + 1, len(events.names)
    if shape[0] * shape[1] * shape[2] > MAX_CELLS:
        raise LimitError(
            f"an array of the shape {list(shape)} is past the limit of {MAX_CELLS:,} cells; "
            "use a longer `step`, `cohort.until` or `cohort.select`"
        )
    row = np.minimum(step_index(events.time, step), last[events.stay])
    cells, means, _ = cell_means((events.stay * np.int64(shape[1]) + row) * shape[2] + events.series, events.value)
    grid = np.full(shape, np.nan)
    grid.flat[cells] = means
    return grid


def _ordered(array: xr.DataArray, last: str) -> NDArray[np.float64]:
    if set(array.dims) != {"stay", "time", last}:
        raise DataError(f"{array.name} must be over (stay, time, {last}), not {array.dims}; rename its dimensions")
    return as_numbers(array.transpose("stay", "time", last).to_numpy(), "values")
