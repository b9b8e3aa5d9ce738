"""One stay, followed as its data arrive."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pyro.poutine.runtime import am_i_wrapped
from scipy.special import expit

from pyro_ehr.arguments import tails
from pyro_ehr.data.time import Duration, to_hours
from pyro_ehr.errors import ModelFileError, PyroEHRError
from pyro_ehr.files import PathLike, atomic_path
from pyro_ehr.inference import imputation, risk
from pyro_ehr.inference.calibration import Calibration
from pyro_ehr.inference.record import ONLY_STAY, Record
from pyro_ehr.inference.snapshot import Snapshot
from pyro_ehr.inference.storage import require_known_format
from pyro_ehr.runtime import TURN

FORMAT = 1
# A result that is later than this many steps makes the stay run again from its start.
KEPT_STEPS = 72


class Risk(NamedTuple):
    """The risk and its interval at `time`, the latest hour that the monitor has heard of."""

    time: float
    risk: float
    low: float
    high: float


class Monitor:
    """From `Posterior.monitor`. At each step's end its risk is that of `trajectory`.

    It keeps the model's state at the start of recent steps, so an update runs one step. A model that has no such state,
    or that a user has changed, runs the whole stay again instead.
    """

    def __init__(
        self, pair: Snapshot, calibration: Calibration, static: Mapping[str, Any], interval: float, stay: Any = None
    ) -> None:
        tails(interval)
        self._pair, self._calibration, self._record = pair, calibration, Record(pair.core, static, stay)
        self.interval, self.time = float(interval), 0.0
        self._states: dict[int, Any] = {0: None}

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
        hours = to_hours(time, "time", allow_zero=True)
        with TURN:
            return self._updated(hours, measurements, treatments)

    def _updated(self, hours: float, measurements: Mapping[str, Any] | None, treatments: Iterable[str] | None) -> Risk:
        record = self._record
        step, now = record.step_of(hours), max(self.time, hours)
        earlier = record.steps.get(step, {})
        record.steps[step] = record.amended(
            hours, {} if measurements is None else measurements, () if treatments is None else treatments
        )
        self._forget_after(step)
        try:
            band = self._band_at(record.step_of(now))
        except BaseException:
            record.steps[step] = earlier
            self._forget_after(step)
            raise
        self.time = now
        return Risk(now, *band)

    def estimates(self) -> pd.DataFrame:
        """value, low, high and observed for each feature in the current step, as `impute` gives them."""
        grid = self._record.grid(0, self._record.step_of(self.time) + 1)
        table = imputation.impute(self._pair, grid, pd.Index([0]), interval=self.interval)
        return table.isel(stay=0, time=-1, drop=True).to_dataframe()

    def save(self, path: PathLike) -> None:
        """Write the stay's record, from which the state follows. The file holds patient data."""
        record = [[*key, value] for step in self._record.steps.values() for key, value in step.items()]
        static = {
            name: None if pd.isna(value) else np.asarray(value).item() for name, value in self._record.static.items()
        }
        saved = {"format": FORMAT, "time": self.time, "interval": self.interval, "static": static, "record": record}
        saved["stay"] = np.asarray(self._record.stay).item()
        with atomic_path(path) as scratch:
            scratch.write_text(json.dumps(saved))

    @classmethod
    def restore(cls, pair: Snapshot, calibration: Calibration, path: PathLike) -> "Monitor":
        try:
            saved = json.loads(Path(path).read_bytes())
            require_known_format(path, saved["format"], FORMAT)
            monitor = cls(pair, calibration, saved["static"], saved["interval"], saved.get("stay"))
            record, monitor.time = monitor._record, float(saved["time"])
            for is_treatment, hours, name, value in saved["record"]:
                entry = ({}, {name: value}) if is_treatment else ({name: value}, {})
                record.steps[record.step_of(hours)] = record.amended(hours, *entry)
        except PyroEHRError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise ModelFileError(f"{path} is not a saved monitor, or is cut off ({error})") from error
        return monitor

    def _forget_after(self, changed: int) -> None:
        self._states = {step: state for step, state in self._states.items() if step <= changed}

    def _band_at(self, last: int) -> list[float]:
        if not self._pair.core.predicts_risk:
            return [math.nan] * 3
        # Handlers around this call would leave their mark on a state.
        carries = self._pair.may_carry_state and not am_i_wrapped()
        start = max(self._states) if carries else 0
        # The last step goes alone, as more may still arrive in it.
        for first, steps in [(start, last - start), (last, 1)] if carries else [(0, last + 1)]:
            if steps:
                batch = self._pair.asking(self._record.grid(first, steps).batch(ONLY_STAY), "trajectory")
                draws, state = risk.log_odds_draws(self._pair, replace(batch, start=first, state=self._states[first]))
                if carries and state is None:
                    self._pair.may_carry_state = False
                    return self._band_at(last)
                if carries:
                    self._states[first + steps] = state
        self._states = {step: state for step, state in self._states.items() if not 0 < step <= last - KEPT_STEPS}
        return expit(self._calibration.band(risk.summarise(draws[0, -1], self.interval), self.interval)).tolist()
