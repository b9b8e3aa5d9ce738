import numpy as np
import pandas as pd
import pytest

from pyro_ehr import Cohort
from pyro_ehr.datasets import simulate
from pyro_ehr.errors import DataError, SettingError

LENGTHS = {"short": 5, "on_edge": 12, "early": 40, "at_12": 40, "soon": 40, "at_24": 40, "late": 40, "left": 20}
LENGTHS |= {"stayed": 24, "died": 18}
ONSETS = {"early": 3.0, "at_12": 12.0, "soon": 12.5, "at_24": 24.0, "late": 30.0}


@pytest.fixture
def cohort():
    rows = [(stay, time, "HR", 60.0 + time) for stay, length in LENGTHS.items() for time in range(length + 1)]
    given = [(stay, time + again, "Vent") for stay, time in ONSETS.items() for again in (5, 0)] + [("late", 2, "Drug")]
    return Cohort.from_frame(
        pd.DataFrame(rows, columns=["stay", "time", "feature", "value"]),
        treatments=pd.DataFrame(given, columns=["stay", "time", "treatment"]),
        lengths=LENGTHS,
        population="Ward stays; the outcome is death.",
    )


def labels(cohort):
    return cohort.labels.fillna(-1).to_dict()


def test_without_a_horizon_any_later_event_counts(cohort):
    task = cohort.landmark(ONSETS, "12h")
    assert labels(task) == {"soon": 1, "at_24": 1, "late": 1, "left": 0, "stayed": 0, "died": 0}
    assert task.notes == {"stays with the event within the window": 2, "stays that ended within the window": 2}


def test_follow_up_cut_short_is_unlabelled_and_death_is_counted_apart(cohort):
    task = cohort.landmark(ONSETS, "12h", horizon="12h", follow_up=cohort.lengths, died={"died": True, "soon": True})
    assert labels(task) == {"soon": 1, "at_24": 1, "late": 0, "left": -1, "stayed": 0, "died": 0}
    assert task.notes["stays left unlabelled, as follow-up ended before the horizon"] == 1
    assert task.notes["deaths without the event, labelled 0"] == 1


def test_a_stay_that_ends_before_the_horizon_has_not_had_the_event(cohort):
    task = cohort.landmark(ONSETS, "12h", horizon="12h")
    assert labels(task) == {"soon": 1, "at_24": 1, "late": 0, "left": 0, "stayed": 0, "died": 0}


def test_follow_up_can_outlast_the_stay(cohort):
    task = cohort.landmark(ONSETS, 12, 12, follow_up={"left": np.inf, "stayed": 23, "died": 18})
    assert [labels(task)[stay] for stay in ("left", "stayed", "died")] == [0, -1, -1]


def test_nothing_after_the_window_remains(cohort):
    task = cohort.landmark(ONSETS, "12h")
    assert task.window == 12 and (task.lengths == 12).all()
    assert task.to_frame().groupby("stay")["time"].max().eq(12).all()
    assert task.treatments.time.tolist() == [2]


def test_a_treatment_is_timed_by_its_first_dose_and_stops_being_an_input(cohort):
    task = cohort.landmark("Vent", "12h", "12h")
    assert labels(task) == labels(cohort.landmark(ONSETS, "12h", "12h"))
    assert task.treatments.names == ("Drug",)
    assert task.population == (
        "Ward stays, still under observation and without the outcome at hour 12; "
        "the outcome is a first Vent in the next 12 hours."
    )


def test_a_record_that_was_cut_says_how_far_the_label_reaches(cohort):
    task = cohort.until("24h").landmark("Vent", "12h")
    assert labels(task)["late"] == 0 and task.population.endswith("by hour 24.")


def test_a_record_cut_at_the_window_has_not_ended_there(cohort):
    with pytest.raises(SettingError, match="follow_up="):
        cohort.until("12h").landmark(ONSETS, "12h", "12h")
    task = cohort.until("12h").landmark(ONSETS, "12h", "12h", follow_up=np.inf)
    assert [labels(task)[stay] for stay in ("soon", "late", "stayed")] == [1, 0, 0]


@pytest.mark.parametrize("form", ["array", "reversed", "timedelta"])
def test_event_times_in_any_form(cohort, form):
    hours = pd.Series(ONSETS).reindex(cohort.stays)
    event = {"array": hours.to_numpy(), "reversed": hours[::-1], "timedelta": pd.to_timedelta(hours, unit="h")}[form]
    assert labels(cohort.landmark(event, 12, 12)) == labels(cohort.landmark(ONSETS, 12, 12))


def test_the_simulated_risk_does_not_outlive_its_labels():
    task = simulate(stays=30).landmark("Vasopressor", "4h")
    assert "risk" not in task.truth and task.truth["stay"].values.tolist() == task.stays.tolist()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: c.landmark("Dialysis", 12), SettingError, "not among the treatments"),
        (lambda c: c.until(6).landmark(ONSETS, 12), SettingError, "cut to"),
        (lambda c: c.until(12).landmark("Vent", 12), SettingError, "record stops at hour 12"),
        (lambda c: c.landmark(ONSETS, 12, horizon="-1h"), SettingError, "horizon"),
        (lambda c: c.landmark(ONSETS, 99), DataError, "no stay is left"),
        (lambda c: c.landmark({"nobody": 20}, 12), DataError, "unknown stay"),
        (lambda c: c.landmark({"soon": True}, 12), DataError, "must be hours"),
        (lambda c: c.landmark({"soon": pd.Timestamp("2020-01-01")}, 12), DataError, "must be hours"),
        (lambda c: c.landmark(ONSETS, 12, died={"died": 18.0}), DataError, "died must be"),
    ],
)
def test_mistakes_are_named(cohort, call, error, message):
    with pytest.raises(error, match=message):
        call(cohort)
