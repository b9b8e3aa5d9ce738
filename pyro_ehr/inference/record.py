"""The record of one stay that is followed live, and its batches."""

import math
from collections.abc import Collection, Iterable, Mapping
from copy import copy
from enum import IntEnum
from typing import Any

import numpy as np
import pandas as pd

from pyro_ehr.data.events import Events
from pyro_ehr.data.grid import MAX_STEPS, Grid
from pyro_ehr.data.time import step_index
from pyro_ehr.errors import DataError, LimitError
from pyro_ehr.models import Model


class Kind(IntEnum):
    """Of an entry. Saved monitors hold these numbers."""

    MEASURED = 0
    GIVEN = 1
    # A treatment's start (1) or stop (0).
    SWITCHED = 2
    # An hour that has come, with nothing to record.
    PASSED = 3


# One step's values, by their kind, hour and name.
Entries = dict[tuple[Kind, float, str], float]
ONLY_STAY = np.arange(1)


class Record:
    """`steps` holds the entries of each step that has any. The values of `accepted` names are never refused."""

    def __init__(
        self, model: Model, static: Mapping[str, Any], stay: Any = None, accepted: Collection[str] = ()
    ) -> None:
        self.stay, self.accepted = stay, accepted
        self.model, self.schema, self.static = model, model.schema, dict(static)
        self.steps: dict[int, Entries] = {}
        self._switches: dict[int, list[tuple[float, str, float]]] = {}
        self._covariates = self.schema.conform_static(self.static, accepted)
        self._static = self.schema.encode_static(self._covariates)
        self._features = {name: position for position, name in enumerate(self.schema.features)}
        self._treatments = {name: position for position, name in enumerate(self.schema.treatments)}

    @property
    def time(self) -> float:
        """The latest hour of any entry."""
        return max(hours for _, hours, _ in self.steps[max(self.steps)]) if self.steps else 0.0

    def step_of(self, hours: float) -> int:
        step = int(step_index(min(hours, (MAX_STEPS + 1) * self.schema.step), self.schema.step))
        if step >= MAX_STEPS:
            raise LimitError(f"hour {hours:g} is past the limit of {MAX_STEPS:,} steps of {self.schema.step:g} h")
        return step

    def amended(self, hours: float, measurements: Mapping[str, Any], treatments: Iterable[str]) -> Entries:
        """The entries of the step that holds `hours`, with these changes. The record itself stays as it is."""
        if not isinstance(treatments, Mapping | pd.Series):
            treatments = dict.fromkeys(as_names(treatments), 1)
        if not isinstance(measurements, Mapping | pd.Series):
            raise DataError(f"measurements must map names to values, such as {{'HR': 112}}, not {measurements!r}")
        measured, given = dict(measurements.items()), dict(treatments.items())
        for name in measured.keys() & self._treatments.keys() - self._features.keys():
            given.setdefault(name, measured.pop(name))
        if measured.keys() - self._features.keys() or given.keys() - self._treatments.keys():
            self.schema.check_names(list(measured), list(given), [])
        changes = {
            (Kind.MEASURED, hours, name): self.schema.conform_value(name, _number(name, value), "", self.accepted)
            for name, value in measured.items()
        }
        changes |= {(Kind.GIVEN, hours, name): _flag(name, value) for name, value in given.items()}
        earlier = self.steps.get(self.step_of(hours), {})
        # An update that withdraws values is no sign that their hour has come: it may be the hour that was wrong.
        if all(math.isnan(value) and key not in earlier for key, value in changes.items()):
            changes[Kind.PASSED, hours, ""] = 1.0
        return {key: value for key, value in (earlier | changes).items() if not math.isnan(value)}

    def switched(self, hours: float, treatments: Iterable[str], on: bool) -> Entries:
        """As `amended`, with these treatments started or stopped."""
        self.schema.check_names([], names := as_names(treatments), [])
        return self.steps.get(self.step_of(hours), {}) | {(Kind.SWITCHED, hours, name): float(on) for name in names}

    def cleared(self, hours: float) -> Entries:
        """As `amended`, with nothing at `hours`."""
        earlier = self.steps.get(self.step_of(hours), {})
        kept = {key: value for key, value in earlier.items() if not math.isclose(key[1], hours)}
        if len(kept) == len(earlier):
            raise DataError(f"nothing was entered at hour {hours:g}; the latest entry is at hour {self.time:g}")
        return kept

    def replacing(self, step: int, entries: Entries) -> Record:
        """A record with these entries in that step."""
        twin = copy(self)
        switches = [(hours, name, on) for (kind, hours, name), on in entries.items() if kind == Kind.SWITCHED]
        twin.steps, twin._switches = _with(self.steps, step, entries), _with(self._switches, step, switches)
        return twin

    def grid(self, first: int, steps: int) -> Grid:
        """These steps, with time counted from their start."""
        entries = [item for step in range(first, first + steps) for item in self.steps.get(step, {}).items()]
        for name, begin, end in self._episodes(first + steps - 1):
            running = range(max(begin, first), min(end + 1, first + steps))
            entries += [((Kind.GIVEN, (step + 0.5) * self.schema.step, name), 1.0) for step in running]
        events = (self._events(entries, kind, first * self.schema.step) for kind in (Kind.MEASURED, Kind.GIVEN))
        parts = next(events), next(events), np.array([steps]), self._static
        return Grid(
            self.schema, *parts, np.array([np.nan]), np.array([self.stay], object), self.model.settings.own_times
        )

    def caution(self) -> str:
        entries = [item for step in self.steps.values() for item in step.items()]
        return self.schema.caution(self._events(entries, Kind.MEASURED, 0.0), self.time, self._covariates)

    def _episodes(self, last: int) -> list[tuple[str, int, int]]:
        """Each run of a treatment, with its first and last step. One with no stop runs up to `last`."""
        episodes, running = [], dict[str, int]()
        for step in sorted(self._switches):
            for _, name, on in sorted(self._switches[step]):
                if on:
                    running.setdefault(name, step)
                elif name in running:
                    episodes.append((name, running.pop(name), step))
        return episodes + [(name, begin, last) for name, begin in running.items()]

    def _events(self, entries: list[tuple[tuple[Kind, float, str], float]], wanted: Kind, zero: float) -> Events:
        positions = self._features if wanted == Kind.MEASURED else self._treatments
        rows = sorted((time, positions[name], value) for (kind, time, name), value in entries if kind == wanted)
        time, series, value = np.array(rows).reshape(-1, 3).T
        return Events(tuple(positions), np.zeros(len(rows), np.int32), time - zero, series.astype(np.int32), value)


def as_names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _with(by_step: dict[int, Any], step: int, content: Any) -> dict[int, Any]:
    changed = by_step | {step: content}
    if not content:
        del changed[step]
    return changed


def _number(name: str, value: Any) -> float:
    try:
        number = math.nan if value is None or value is pd.NA else float(value)
    except TypeError, ValueError:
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
