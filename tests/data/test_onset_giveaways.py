from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from pyro_ehr.data import Cohort
from pyro_ehr.data.giveaways import flags_of, require_no_giveaways
from pyro_ehr.datasets import simulate
from pyro_ehr.errors import DataError

HOURS = np.arange(1, 61)


def flagged(cohort):
    return {flag.name: flag.text for flag in flags_of(cohort)}


@pytest.fixture(scope="module")
def simulated():
    return simulate(600, timed=True, censoring=0.4)


def with_series(make, name="X", stays=200, treatment=False):
    """A fifth of the stays have sepsis. `make` turns the hours that are left until then into a series."""
    rng = np.random.default_rng(0)
    onset = np.where(np.arange(stays) % 5, np.inf, rng.integers(3, 60, stays))
    series, noise = make(onset[:, None] - HOURS, rng), rng.normal(size=(stays, 60))
    if treatment:
        cohort = Cohort.from_arrays(noise[..., None], ["HR"], treatments={name: series})
    else:
        cohort = Cohort.from_arrays(np.stack([noise, series], -1), ["HR", name])
    return cohort.with_onsets({"sepsis": onset})


@pytest.mark.parametrize("stays", [20, 60, 600])
def test_honest_cohorts_pass_though_their_lengths_are_their_onsets(stays):
    for seed in range(4):
        cohort = simulate(stays, timed=True, seed=seed, censoring=0.4 * (seed % 2))
        assert not flags_of(cohort) and not flags_of(cohort.until(12))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda cohort: cohort.lengths, "the hour of 'deterioration'"),
        (lambda cohort: np.ceil(cohort.lengths / 12), "the hour of"),
        (lambda cohort: cohort.truth["first_event"].values, "the event 'deterioration'"),
        (lambda cohort: (cohort.truth["first_event"].values == "discharge") * 1.0, "the event"),
        (lambda cohort: cohort.static["Age"].where(cohort.strata == 1), "mere presence"),
    ],
)
def test_a_covariate_that_tells_the_event_or_its_hour_stops_training(simulated, make, message):
    cohort = replace(simulated, static=simulated.static.assign(X=make(simulated)))
    assert list(flagged(cohort)) == ["X"]
    with pytest.raises(DataError, match=rf"{message}.*cohort\.drop\(\['X'\]\)"):
        require_no_giveaways(cohort)
    require_no_giveaways(cohort.accept("X"))


def test_a_length_of_stay_is_caught_where_it_runs_on_long_after_the_onset():
    rng = np.random.default_rng(0)
    lengths = rng.integers(20, 61, 100)
    cohort = Cohort.from_arrays(np.ones((100, 60, 1)), lengths=lengths, window="all", static={"X": lengths / 24})
    cohort = cohort.with_onsets({"sepsis": np.where(np.arange(100) % 5, np.nan, rng.uniform(1, 20, 100))}, np.inf)
    assert "how long a stay without an event goes on" in flagged(cohort)["X"]


def test_a_group_that_all_go_home_is_no_leak():
    rng = np.random.default_rng(0)
    died, hours = np.arange(1000) % 5 == 0, pd.Series(rng.uniform(1, 5, 1000))
    cohort = Cohort.from_arrays(
        np.ones((1000, 5, 1)), static={"Ward": np.where(np.arange(1000) % 5 == 1, "day", "ICU")}
    )
    assert not flags_of(cohort.with_onsets({"death": hours.where(died), "discharge": hours.where(~died)}))


@pytest.mark.parametrize("name", ["ICU_LOS", "DischargeWard", "DeteriorationFlag", "time of deterioration"])
def test_a_covariates_name_is_enough(simulated, name):
    assert "named like" in flagged(replace(simulated, static=simulated.static.rename(columns={"Age": name})))[name]


def test_a_series_name_counts_unless_nothing_is_left_of_it():
    named = with_series(lambda left, rng: rng.random(left.shape), "SepsisLabel")
    assert "named like the event 'sepsis'" in flagged(named)["SepsisLabel"]
    assert not flags_of(with_series(lambda left, _: left <= 0, "Sepsis", treatment=True))
    assert not flags_of(with_series(lambda left, rng: rng.random(left.shape), "Antisepsis"))


@pytest.mark.parametrize(
    ("make", "treatment"),
    [
        (lambda left, _: left <= 6, False),
        (lambda left, _: left <= 1, False),
        (lambda left, _: left <= 6, True),
        (lambda left, _: np.where(left <= 6, 1, np.nan), False),
        (lambda left, rng: np.minimum(left, rng.uniform(50, 99, left.shape)), False),
    ],
)
def test_a_series_that_announces_the_onset(make, treatment):
    cohort = with_series(make, treatment=treatment)
    assert list(flagged(cohort)) == ["X"] and "the event 'sepsis'" in flagged(cohort)["X"]


@pytest.mark.parametrize(
    "make",
    [
        lambda left, rng: rng.normal(size=left.shape) + 2 * (left <= 6),
        lambda left, _: np.broadcast_to(HOURS, left.shape),
        lambda left, _: np.broadcast_to(np.where(HOURS >= 55, 1, np.nan), left.shape),
    ],
    ids=["a strong sign", "a clock", "a test that only long stays get"],
)
def test_a_series_that_does_not(make):
    assert not flags_of(with_series(make))
