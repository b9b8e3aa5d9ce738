"""Simulated ICU stays whose true values and true risk are known."""

from dataclasses import replace

import numpy as np
import pandas as pd

from pyro_ehr.data import Cohort
from pyro_ehr.data.events import Events
from pyro_ehr.datasets.simulated_events import hazards, with_events
from pyro_ehr.errors import SettingError

LENGTH_SCALE = 24.0
NOISE = 0.2
TICKS_PER_HOUR = 4

# Features of one panel are drawn together. A skewed feature is log-normal: `spread` is then on the log scale.
FEATURES = pd.DataFrame(
    [
        ("HR", 85.0, 14.0, False, 0.7, "vitals"),
        ("MAP", 80.0, 11.0, False, -0.6, "vitals"),
        ("RespRate", 19.0, 3.5, False, 0.5, "vitals"),
        ("Temp", 37.1, 0.6, False, 0.3, "temperature"),
        ("Lactate", 1.7, 0.5, True, 0.8, "gas"),
        ("pH", 7.38, 0.06, False, -0.6, "gas"),
        ("Creatinine", 1.1, 0.5, True, 0.5, "chemistry"),
        ("WBC", 10.5, 0.35, True, 0.4, "chemistry"),
    ],
    columns=["name", "centre", "spread", "skewed", "loading", "panel"],
).set_index("name")
DRAWS_PER_HOUR = {"vitals": 0.8, "temperature": 0.3, "gas": 0.12, "chemistry": 0.08}
PANEL_OF_FEATURE = pd.Index(list(DRAWS_PER_HOUR)).get_indexer(FEATURES["panel"])
TREATMENTS = ["Vasopressor", "Antibiotic"]
DECAY_PER_TICK = np.exp(-1 / (LENGTH_SCALE * TICKS_PER_HOUR))
# In the log odds.
OF_MEAN_SEVERITY, OF_FINAL_SEVERITY = 1.2, 0.9


def simulate(
    stays: int = 500, hours: int = 48, seed: int = 0, *, timed: bool = False, censoring: float = 0.0
) -> Cohort:
    """Simulate stays of between half of `hours` and all of it.

    Each feature mixes the patient's severity with a process of its own. All are Ornstein-Uhlenbeck processes with one
    length scale, so the standardised features are a multitask GP. Sicker patients are measured and treated more often.
    The risk rises with mean and final severity, age and an emergency admission. A stay's length tells nothing of it:
    that is the hour at which its risk is asked for, so every stay has a label.

    `cohort.truth` holds `value` (stay, time, feature; hourly means without measurement noise), `risk` (stay),
    `correlation` (feature, other_feature) and the attribute `length_scale`. That risk knows the hidden severity;
    `risk_given_record` is the one that a model can learn.

    Args:
        timed: give outcomes in time in the place of labels. Each stay runs until "deterioration" or "discharge", whose
            hazards follow the severity hour by hour, or is censored at `hours`. In the place of `risk`, the truth holds
            `hazard` (stay, time, event), the chance of each event in the hour that ends at `time` given none before,
            and `first_event` and `first_time` (stay) whatever the censoring: "" and infinity for none by `hours`.
        censoring: with `timed`, the share of stays that are lost to follow-up at a random time before their end.
    """
    # Imported late, so that the readers do not pay for it.
    import xarray as xr

    if not all(isinstance(size, int | np.integer) and size >= 1 for size in (stays, hours)):
        raise SettingError(f"stays and hours must be integers from 1, not {stays!r} and {hours!r}")
    if not isinstance(censoring, int | float | np.floating) or not 0 <= censoring < 1:
        raise SettingError(f"censoring must be a share from 0 and below 1, not {censoring!r}")
    if censoring and not timed:
        raise SettingError("censoring= has no effect without timed=True")
    rng = np.random.default_rng(seed)
    ids = pd.Index(np.arange(stays), name="stay")
    ticks = hours * TICKS_PER_HOUR
    shortest = hours if timed else (hours + 1) // 2
    lengths = np.minimum(rng.integers(shortest, hours * 3 // 2 + 1, stays), hours)
    under_observation = np.arange(ticks) < lengths[:, None] * TICKS_PER_HOUR

    processes = _ornstein_uhlenbeck(rng, (stays, ticks, 1 + len(FEATURES)))
    severity, loading = processes[..., 0], FEATURES["loading"].to_numpy(np.float32)
    latent = severity[..., None] * loading + processes[..., 1:] * np.sqrt(1 - loading**2)

    rates = sampling_chances(severity)
    drawn = (rng.random(rates.shape, np.float32) < rates) & under_observation[..., None]
    stay, tick, feature = cells = np.nonzero(drawn[..., PANEL_OF_FEATURE])
    time = (tick + 1 - 0.9 * rng.random((stays, ticks))[stay, tick]) / TICKS_PER_HOUR
    value = _in_units(latent[cells] + NOISE * rng.standard_normal(len(stay)), feature)
    measurements = Events.checked(list(FEATURES.index), ids, stay, time, feature, value)

    chance = treatment_chances(severity)
    stay, tick, drug = np.nonzero((rng.random(chance.shape) < chance) & under_observation[..., None])
    treatments = Events.checked(TREATMENTS, ids, stay, (tick + 1) / TICKS_PER_HOUR, drug, np.ones(len(stay)))

    age = np.clip(rng.normal(64, 15, stays), 18, 95).round()
    unit = rng.choice(["emergency", "medical", "surgical"], stays)
    mean_severity = np.mean(severity, axis=1, where=under_observation)
    final_severity = severity[np.arange(stays), lengths * TICKS_PER_HOUR - 1]
    risk = true_risk(OF_MEAN_SEVERITY * mean_severity + OF_FINAL_SEVERITY * final_severity, age, unit)

    # A feature at a time, since all their ticks in double precision would be the largest array here.
    by_hour, shares = latent.reshape(stays, hours, TICKS_PER_HOUR, -1), np.full(TICKS_PER_HOUR, 1 / TICKS_PER_HOUR)
    hourly = np.stack([_in_units(by_hour[..., one], one) @ shares for one in range(len(FEATURES))], axis=-1)
    hourly[np.arange(hours) >= lengths[:, None]] = np.nan
    correlation = np.outer(loading, loading) + np.diag(1 - loading**2)
    truth = xr.Dataset(
        {
            "value": (("stay", "time", "feature"), hourly),
            "risk": ("stay", risk),
            "correlation": (("feature", "other_feature"), correlation),
        },
        {"stay": ids, "time": np.arange(1.0, hours + 1)}
        | dict.fromkeys(["feature", "other_feature"], FEATURES.index.to_numpy(str)),
        {"length_scale": LENGTH_SCALE},
    )
    cohort = Cohort.from_events(
        ids,
        measurements,
        treatments,
        lengths=lengths,
        labels=rng.random(stays) < risk,
        static={"Age": age, "Admission": unit},
        step=1.0,
        window=hours,
        lengths_by_design=True,
        population="Simulated ICU stays; the outcome is a simulated death in hospital.",
    )
    if not timed:
        return replace(cohort, truth=truth)
    hazard = hazards(severity[:, ::TICKS_PER_HOUR], true_risk(np.zeros(stays), age, unit))
    return with_events(replace(cohort, truth=truth, window=None, lengths_by_design=False), hazard, censoring, rng)


def sampling_chances(severity: np.ndarray) -> np.ndarray:
    """[..., panel] of being drawn in one tick."""
    return np.exp(0.3 * severity[..., None]) * np.array(list(DRAWS_PER_HOUR.values()), np.float32) / TICKS_PER_HOUR


def treatment_chances(severity: np.ndarray) -> np.ndarray:
    """[..., treatment] of being given in one tick."""
    return _expit(severity[..., None] * [2.0, 0.5] - [5.0, 4.0])


def true_risk(of_severity: np.ndarray, age: np.ndarray, admission: np.ndarray) -> np.ndarray:
    """From the severity's part of the log odds, and the covariates."""
    return _expit(-2.3 + of_severity + 0.03 * (age - 64) + 0.5 * (admission == "emergency"))


def _expit(log_odds: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-log_odds))


def _ornstein_uhlenbeck(rng: np.random.Generator, shape: tuple[int, int, int]) -> np.ndarray:
    """Stationary paths of unit variance along axis 1."""
    paths = rng.standard_normal(shape, np.float32)
    paths[:, 1:] *= np.sqrt(1 - DECAY_PER_TICK**2)
    for tick in range(1, shape[1]):
        paths[:, tick] += np.float32(DECAY_PER_TICK) * paths[:, tick - 1]
    return paths


def _in_units(latent: np.ndarray, feature: np.ndarray | int) -> np.ndarray:
    centre, spread, skewed = (FEATURES[column].to_numpy()[feature] for column in ("centre", "spread", "skewed"))
    return np.where(skewed, centre * np.exp(spread * skewed * latent), centre + spread * latent)
