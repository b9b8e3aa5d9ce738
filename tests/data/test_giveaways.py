import numpy as np
import pytest
from scipy.special import expit

from pyro_ehr import Cohort, datasets
from pyro_ehr.data.giveaways import flags_of, require_no_giveaways
from pyro_ehr.data.schema import Schema
from pyro_ehr.errors import DataError, SettingError

RNG = np.random.default_rng(0)
LABELS = RNG.random(400) < 0.25
SOME_EVENTS = LABELS & (RNG.random(400) < 0.3)


def cohort_of(static, labels=LABELS, **details):
    return Cohort.from_arrays(np.ones((len(labels), 2, 2)), ["HR", "K"], labels, static, **details)


def test_a_flag_stops_training_until_it_is_dropped_or_accepted():
    cohort = cohort_of({"went": LABELS * 3.0, "age": RNG.normal(60, 9, 400)})
    with pytest.raises(DataError, match=r"AUROC 1.00.*drop\(\['went'\]\).*accept\(\['went'\]\)"):
        require_no_giveaways(cohort)
    require_no_giveaways(cohort.drop(["went"]))
    train = cohort.accept(["went"]).split()[0].until("1h")
    require_no_giveaways(train)
    schema = Schema.learn(train)
    assert schema.accepted == {"went": cohort.describe().flags[0]}
    assert schema.conform(cohort)[0].accepted == schema.accepted


def test_a_telling_length_can_be_accepted():
    cohort = cohort_of(None, lengths=2 - LABELS, window="all")
    with pytest.raises(DataError, match=r"cohort.until.*accept\(\['length'\]\)"):
        require_no_giveaways(cohort)
    require_no_giveaways(cohort.accept("length"))


def test_any_kind_of_input_can_be_dropped():
    whole = datasets.simulate(10, 4)
    cohort = whole.drop(["HR", "Antibiotic", "Age"])
    assert cohort.inputs == [*whole.features[1:], "Vasopressor", "Admission"]
    assert cohort.to_frame().equals(whole.to_frame().query("feature != 'HR'").reset_index(drop=True))
    assert cohort.truth["feature"].values.tolist() == cohort.features
    for method in (cohort.drop, cohort.accept):
        with pytest.raises(SettingError, match="no input named 'HR'"):
            method(["HR"])


@pytest.mark.parametrize(
    "column",
    [
        np.where(SOME_EVENTS, "morgue", RNG.choice(["home", "ward"], 400)),
        np.where(SOME_EVENTS, 2, RNG.choice([1, 3], 400)),
        RNG.random(400) + 5 * SOME_EVENTS,
        RNG.random(400) - 5 * SOME_EVENTS,
        np.where(SOME_EVENTS, RNG.random(400), np.nan),
    ],
)
def test_a_level_or_range_that_only_events_have(column):
    [flag] = flags_of(cohort_of({"x": column}))
    assert flag.name == "x"
    assert "patients had the event" in flag.text


def test_a_measurement_whose_worst_values_are_all_events_is_a_leak_only_if_the_rest_say_nothing():
    value = np.linspace(0, 1, 400)
    worst, chance = value > 0.8, np.random.default_rng(1).random(400)
    for risk, flagged in [(0.7 * value**3, []), (0.2, ["neutrophils"])]:
        cohort = Cohort.from_arrays(value[:, None, None], ["neutrophils"], worst | (chance < risk))
        assert [flag.name for flag in flags_of(cohort)] == flagged


def test_a_treatment_that_only_events_get():
    [flag] = flags_of(cohort_of(None, treatments={"comfort care": SOME_EVENTS[:, None].repeat(2, 1)}))
    assert f"all {SOME_EVENTS.sum()} patients" in flag.text


def test_one_patients_many_stays_are_no_evidence():
    patients = np.where(SOME_EVENTS, -1, np.arange(400))
    assert flags_of(cohort_of({"x": SOME_EVENTS * 1.0}, patients=patients)) == []


@pytest.mark.parametrize("stays", [20, 60, 400, 3000])
def test_strong_honest_covariates_raise_no_flag(stays):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        group, site, score = rng.integers(2, size=stays), rng.integers(8, size=stays), rng.normal(size=stays)
        for column, risk in [
            (group, np.where(group, 0.6, 0.12)),
            (site.astype(str), expit(np.linspace(-2, 2, 8))[site]),
            (score, expit(2 * score - 1)),
        ]:
            assert flags_of(cohort_of({"x": column}, rng.random(stays) < risk)) == []


def test_a_lone_event_that_alone_had_a_test_is_chance():
    labels = np.arange(30) == 0
    assert flags_of(cohort_of({"x": np.where(labels, 1, np.nan)}, labels)) == []
