"""One stay, followed as its data arrive."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pyro.poutine.runtime import am_i_wrapped
from scipy.special import expit

from pyro_ehr.arguments import tails
from pyro_ehr.data.batch import Batch
from pyro_ehr.data.time import Duration, to_hours
from pyro_ehr.errors import ModelFileError, PyroEHRError, SettingError
from pyro_ehr.files import PathLike, atomic_path
from pyro_ehr.inference import imputation, incidence, risk
from pyro_ehr.inference.calibration import Calibration
from pyro_ehr.inference.record import ONLY_STAY, Entries, Kind, Record
from pyro_ehr.inference.risk_tables import every_horizon
from pyro_ehr.inference.snapshot import Snapshot
from pyro_ehr.inference.storage import require_known_format
from pyro_ehr.runtime import TURN

FORMAT = 2
# A result that is later than this many steps makes the stay run again from its start.
KEPT_STEPS = 72


class _Numbers(NamedTuple):
    time: float
    risk: float
    low: float
    high: float


class Risk(_Numbers):
    """The risk and its interval at `time`, the latest hour that the monitor has heard of. It unpacks as those four."""

    _record: Record | None = None

    @cached_property
    def caution(self) -> str:
        """How the record was unlike those of training; empty if it was not. It is worked out when first read."""
        return self._record.caution() if self._record else ""

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, caution={self.caution!r})"

    def __getstate__(self) -> dict[str, str]:
        return {"caution": self.caution}


class Monitor:
    """From `Posterior.monitor`. At each step's end its risk is that of `trajectory`.

    It keeps the model's state at the start of recent steps, so an update runs one step. A model that has no such state,
    or that a user has changed, runs the whole stay again instead.

    Attributes:
        horizon, event: for outcomes in time, the hours and the kind that the risk is for.
    """

    def __init__(
        self,
        pair: Snapshot,
        calibrations: Mapping[str, Calibration],
        record: Record,
        interval: float,
        horizon: Duration | None = None,
        event: str | None = None,
    ) -> None:
        tails(interval)
        self._pair, self._calibrations, self._record, self.interval = pair, calibrations, record, float(interval)
        self._states: dict[int, Any] = {0: None}
        self._kinds, self.horizon, self.event = list(pair.core.schema.onsets), None, None
        if self._kinds or horizon is not None or event is not None:
            one = None if horizon is None else to_hours(horizon, "horizon")
            self.horizon, self.event = float(incidence.horizons_of(pair.core, one)), event or self._kinds[0]
            if self.event not in self._kinds:
                raise SettingError(f"event={event!r} is not among the model's kinds, {self._kinds}")

    @property
    def time(self) -> float:
        return self._record.time

    def update(
        self,
        time: Duration,
        measurements: Mapping[str, float | None] | None = None,
        treatments: Iterable[str] | None = (),
    ) -> Risk:
        """Add what was measured and given at `time` since the stay began, and return the risk as it now stands.

        `time` may lie in the past. A value for a time and feature that already has one corrects it, and None or NaN
        withdraws it. A treatment may also come with a 1 or a 0, in either argument. A failed update changes nothing.
        """
        changes = {} if measurements is None else measurements, () if treatments is None else treatments
        return self._changed(time, lambda hours: self._record.amended(hours, *changes))

    def start(self, time: Duration, treatments: str | Iterable[str]) -> Risk:
        """Count these treatments as given in every step from `time` until their `stop`."""
        return self._changed(time, lambda hours: self._record.switched(hours, treatments, on=True))

    def stop(self, time: Duration, treatments: str | Iterable[str]) -> Risk:
        """End treatments that were started. The step that holds `time` is their last."""
        return self._changed(time, lambda hours: self._record.switched(hours, treatments, on=False))

    def retract(self, time: Duration) -> Risk:
        """Take back all that was entered at `time`. The clock goes back to the latest hour that is left."""
        return self._changed(time, lambda hours: self._record.cleared(hours))

    def _changed(self, time: Duration, entries_at: Callable[[float], Entries]) -> Risk:
        hours = to_hours(time, "time", allow_zero=True)
        with TURN:
            earlier, step = self._record, self._record.step_of(hours)
            self._record = record = earlier.replacing(step, entries_at(hours))
            now = record.time
            last = record.step_of(now)
            self._forget_after(min(step, last))
            try:
                result = Risk(now, *self._risk_at(last))
            except BaseException:
                self._record = earlier
                self._forget_after(min(step, last))
                raise
        result._record = record
        return result

    def estimates(self) -> pd.DataFrame:
        """value, low, high and observed for each feature in the current step, as `impute` gives them."""
        grid = self._record.grid(0, self._record.step_of(self.time) + 1)
        table = imputation.impute(self._pair, grid, pd.Index([0]), interval=self.interval)
        return table.isel(stay=0, time=-1, drop=True).to_dataframe()

    def incidence(self) -> pd.DataFrame:
        """risk, low and high by (ahead, event), as `Posterior.incidence` gives them from the current step's end."""
        hours = every_horizon(self._pair.core)
        with TURN:
            found = self._last_step(self._record.step_of(self.time), partial(self._within, hours))
        index = pd.MultiIndex.from_product([hours, self._kinds], names=["ahead", "event"])
        return pd.DataFrame(found.reshape(3, -1).T, index, ["risk", "low", "high"])

    def save(self, path: PathLike) -> None:
        """Write the stay's record, from which the state follows. The file holds patient data."""
        record = [[*key, value] for step in self._record.steps.values() for key, value in step.items()]
        static = {
            name: None if pd.isna(value) else np.asarray(value).item() for name, value in self._record.static.items()
        }
        saved = {"format": FORMAT, "interval": self.interval, "static": static, "record": record}
        saved["stay"] = np.asarray(self._record.stay).item()
        saved["accepted"] = list(self._record.accepted)
        saved |= {"horizon": self.horizon, "event": self.event}
        with atomic_path(path) as scratch:
            scratch.write_text(json.dumps(saved))

    @classmethod
    def restore(cls, pair: Snapshot, calibrations: Mapping[str, Calibration], path: PathLike) -> Monitor:
        try:
            saved = json.loads(Path(path).read_bytes())
            require_known_format(path, saved["format"], FORMAT)
            schema = pair.core.schema
            # A value that was taken once gets a caution at worst, or the file could never be opened to correct it.
            record = Record(pair.core, saved["static"], saved.get("stay"), [*schema.features, *schema.covariates])
            passed = [[Kind.PASSED, saved["time"], "", 1]] if saved["format"] == 1 else []
            for kind, hours, name, value in saved["record"] + passed:
                if Kind(kind) == Kind.SWITCHED:
                    entries = record.switched(hours, name, value)
                elif kind != Kind.PASSED:
                    entries = record.amended(hours, *(({}, {name: value}) if kind else ({name: value}, {})))
                else:
                    entries = record.amended(hours, {}, ())
                record = record.replacing(record.step_of(hours), entries)
            record.accepted = saved.get("accepted", ())
            monitor = cls(pair, calibrations, record, saved["interval"], saved.get("horizon"), saved.get("event"))
        except PyroEHRError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise ModelFileError(f"{path} is not a saved monitor, or is cut off ({error})") from error
        return monitor

    def _forget_after(self, changed: int) -> None:
        self._states = {step: state for step, state in self._states.items() if step <= changed}

    def _risk_at(self, last: int) -> list[float]:
        if not self._pair.core.predicts_risk:
            return [math.nan] * 3
        if self.event is not None:
            found = self._last_step(last, partial(self._within, np.array([self.horizon])))
            return found[:, 0, self._kinds.index(self.event)].tolist()
        band = self._last_step(last, lambda batch: risk.band(self._pair, batch, self.interval))
        return expit(self._calibrations["trajectory"].band(band, self.interval)).tolist()

    def _within(self, hours: NDArray, batch: Batch) -> tuple[NDArray, Any]:
        return incidence.band(self._pair, batch, self._calibrations, self.interval, hours)

    def _last_step(self, last: int, run: Callable[[Batch], tuple[NDArray, Any]]) -> NDArray:
        """[3, ...] at the step `last`, where `run` gives a band [3, stay, step, ...] and the model's state."""
        # Handlers around this call would leave their mark on a state.
        carries = self._pair.may_carry_state and not am_i_wrapped()
        start = max(step for step in self._states if step <= last) if carries else 0
        # The last step goes alone, as more may still arrive in it.
        for first, steps in [(start, last - start), (last, 1)] if carries else [(0, last + 1)]:
            if steps:
                batch = self._pair.asking(self._record.grid(first, steps).batch(ONLY_STAY), "trajectory")
                band, state = run(replace(batch, start=first, state=self._states[first]))
                if carries and state is None:
                    self._pair.may_carry_state = False
                    return self._last_step(last, run)
                if carries:
                    self._states[first + steps] = state
        self._states = {step: state for step, state in self._states.items() if not 0 < step <= last - KEPT_STEPS}
        return band[:, 0, -1]
