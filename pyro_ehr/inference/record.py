"""The record of one stay that is followed live, and its batches."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pyro_ehr.data.events import Events
from pyro_ehr.data.grid import MAX_STEPS, Grid
from pyro_ehr.data.per_stay import checked_static
from pyro_ehr.data.time import step_index
from pyro_ehr.errors import DataError, LimitError
from pyro_ehr.models import Model

# One step's values, by whether they are of a treatment, their hour and their name.
Entries = dict[tuple[bool, float, str], float]
ONLY_STAY = np.arange(1)


class Record:
    """`steps` holds the entries of each step that has any."""

    def __init__(self, model: Model, static: Mapping[str, Any], stay: Any = None) -> None:
        self.stay = stay
        self.model, self.schema, self.static = model, model.schema, dict(static)
        self.schema.check_names([], [], list(self.static))
        self.steps: dict[int, Entries] = {}
        self._static = self.schema.encode_static(checked_static(pd.DataFrame([self.static]), pd.RangeIndex(1)))
        self._features = {name: position for position, name in enumerate(self.schema.features)}
        self._treatments = {name: position for position, name in enumerate(self.schema.treatments)}

    def step_of(self, hours: float) -> int:
        step = int(step_index(min(hours, (MAX_STEPS + 1) * self.schema.step), self.schema.step))
        if step >= MAX_STEPS:
            raise LimitError(f"hour {hours:g} is past the limit of {MAX_STEPS:,} steps of {self.schema.step:g} h")
        return step

    def amended(self, hours: float, measurements: Mapping[str, Any], treatments: Iterable[str]) -> Entries:
        """The entries of the step that holds `hours`, with these changes. The record itself stays as it is."""
        if not isinstance(treatments, Mapping | pd.Series):
            treatments = dict.fromkeys([treatments] if isinstance(treatments, str) else treatments, 1)
        if not isinstance(measurements, Mapping | pd.Series):
            raise DataError(f"measurements must map names to values, such as {{'HR': 112}}, not {measurements!r}")
        measured, given = dict(measurements.items()), dict(treatments.items())
        for name in measured.keys() & self._treatments.keys() - self._features.keys():
            given.setdefault(name, measured.pop(name))
        if measured.keys() - self._features.keys() or given.keys() - self._treatments.keys():
            self.schema.check_names(list(measured), list(given), [])
        changes = {(False, hours, name): _number(name, value) for name, value in measured.items()}
        changes |= {(True, hours, name): _flag(name, value) for name, value in given.items()}
        entries = self.steps.get(self.step_of(hours), {}) | changes
        return {key: value for key, value in entries.items() if not math.isnan(value)}

    def grid(self, first: int, steps: int) -> Grid:
        """These steps, with time counted from their start."""
        entries = sorted(item for step in range(first, first + steps) for item in self.steps.get(step, {}).items())

        def events(treatments: bool, positions: dict[str, int]) -> Events:
            rows = [(time, positions[name], value) for (kind, time, name), value in entries if kind == treatments]
            time, series, value = np.array(rows).reshape(-1, 3).T
            stay = np.zeros(len(rows), np.int32)
            return Events(tuple(positions), stay, time - first * self.schema.step, series.astype(np.int32), value)

        parts = events(False, self._features), events(True, self._treatments), np.array([steps]), self._static
        return Grid(
            self.schema, *parts, np.array([np.nan]), np.array([self.stay], object), self.model.settings.own_times
        )


def _number(name: str, value: Any) -> float:
    try:
        number = math.nan if value is None or value is pd.NA else float(value)
    except (TypeError, ValueError):
        raise DataError(f"{name!r} is {value!r}, which is not a number") from None
    if math.isinf(number):
        raise DataError(f"{name!r} is infinite; use None for a missing value")
    return number


def _flag(name: str, value: Any) -> float:
    """1 for a treatment that was given, and NaN, which is no entry, for one that was not."""
    number = _number(name, value)
    if number not in (0, 1) and not math.isnan(number):
        raise DataError(f"the treatment {name!r} must be 1 (given) or 0, not {value!r}")
    return number or math.nan
