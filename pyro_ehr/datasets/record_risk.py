"""The simulator's risk given what a record shows, which is the truth that a model's interval is for."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pyro_ehr.data import Cohort
from pyro_ehr.data.time import step_index
from pyro_ehr.datasets import simulator
from pyro_ehr.datasets.simulator import DECAY_PER_TICK, FEATURES, TICKS_PER_HOUR, TREATMENTS
from pyro_ehr.errors import DataError

if TYPE_CHECKING:
    import xarray as xr

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(11)
WEIGHTS /= WEIGHTS.sum()


def risk_given_record(cohort: Cohort) -> xr.DataArray:
    """Over (stay), the mean of `truth["risk"]` among simulated patients with this very record.

    The record is the measured values, when they were and were not taken, the treatments and the covariates. A stay
    that `until` has cut gets the risk of one that ended there. The result is good to a few hundredths in the log odds.
    """
    import xarray as xr

    if cohort.onsets is not None:
        raise DataError("the risk given the record is known only for labels; for outcomes in time, see `cohort.truth`")
    is_whole = set(cohort.features) == set(FEATURES.index) and set(cohort.treatments.names) == set(TREATMENTS)
    if cohort.truth is None or not is_whole or not {"Age", "Admission"} <= set(cohort.static):
        raise DataError("the risk given the record is known only for stays from `simulate`, with all of their inputs")
    ticks = step_index(cohort.lengths.to_numpy(), 1 / TICKS_PER_HOUR) + 1
    mean, variance = _severity_part(*_by_tick(cohort, int(ticks.max())), ticks)
    age, admission = (cohort.static[name].to_numpy() for name in ("Age", "Admission"))
    risk = WEIGHTS @ simulator.true_risk(mean + np.sqrt(variance) * NODES[:, None], age, admission)
    return xr.DataArray(risk, {"stay": cohort.stays}, "stay", "risk")


def _by_tick(cohort: Cohort, ticks: int) -> tuple[NDArray, NDArray]:
    """Standardised values [tick, stay, feature], NaN for none, and [tick, stay, panel or treatment] what was done."""
    taken, given = cohort.measurements.renamed_to(list(FEATURES.index)), cohort.treatments.renamed_to(TREATMENTS)
    centre, spread, skewed = (FEATURES[column].to_numpy()[taken.series] for column in ("centre", "spread", "skewed"))
    tick, panels = step_index(taken.time, 1 / TICKS_PER_HOUR), len(simulator.DRAWS_PER_HOUR)
    values = np.full((ticks, len(cohort), len(FEATURES)), np.nan, np.float32)
    values[tick, taken.stay, taken.series] = np.log(taken.value / centre, taken.value - centre, where=skewed) / spread
    done = np.zeros((ticks, len(cohort), panels + len(TREATMENTS)), bool)
    done[tick, taken.stay, simulator.PANEL_OF_FEATURE[taken.series]] = True
    done[step_index(given.time, 1 / TICKS_PER_HOUR), given.stay, panels + given.series] = True
    return values, done


def _severity_part(values: NDArray, done: NDArray, ticks: NDArray) -> NDArray:
    """[2, stay] the mean and variance of the severity's part of the log odds, by a Kalman filter.

    The state is the severity, each feature's own process, and that part so far. The values are linear in it. What was
    done is not, and enters by matching the severity's first two moments.
    """
    loading, size = FEATURES["loading"].to_numpy(), len(FEATURES) + 2
    reads = np.c_[loading, np.diag(np.sqrt(1 - loading**2)), np.zeros(len(FEATURES))]
    decay, stationary = np.r_[np.full(size - 1, DECAY_PER_TICK), 1], np.diag(np.r_[np.ones(size - 1), 0])
    mean, covariance = np.zeros((len(ticks), size)), np.tile(stationary, (len(ticks), 1, 1))
    for tick in range(ticks.max()):
        mean, covariance = mean * decay, (covariance - stationary) * np.outer(decay, decay) + stationary
        for read, value in zip(reads, values[tick].T, strict=True):
            stays = np.flatnonzero(~np.isnan(value))
            cross = covariance[stays] @ read
            gain = cross / (cross @ read + simulator.NOISE**2)[:, None]
            mean[stays] += gain * (value[stays] - mean[stays] @ read)[:, None]
            covariance[stays] -= gain[:, None] * cross[..., None]

        cross = covariance[:, 0] / np.sqrt(covariance[:, 0, :1])
        severity = mean[:, :1] + cross[:, :1] * NODES
        chances = np.concatenate([simulator.sampling_chances(severity), simulator.treatment_chances(severity)], -1)
        likelihood = np.where(done[tick, :, None], chances, 1 - chances).clip(1e-12, 1).prod(-1)
        weights = WEIGHTS * np.where(tick < ticks[:, None], likelihood, 1)
        shift, square = (weights @ NODES**power / weights.sum(1) for power in (1, 2))
        mean += cross * shift[:, None]
        covariance += (square - shift**2 - 1)[:, None, None] * cross[:, None] * cross[..., None]

        share = simulator.OF_MEAN_SEVERITY / ticks * (tick < ticks) + simulator.OF_FINAL_SEVERITY * (tick == ticks - 1)
        mean[:, -1] += share * mean[:, 0]
        covariance[:, -1] += share[:, None] * covariance[:, 0]
        covariance[:, :, -1] += share[:, None] * covariance[:, :, 0]
    return np.array([mean[:, -1], covariance[:, -1, -1]])
