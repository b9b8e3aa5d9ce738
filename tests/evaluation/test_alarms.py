"""Alarm policies, against cases worked by hand, a plain loop, and the same stays without censoring."""

import numpy as np
import pytest
import xarray as xr

from pyro_ehr import evaluation
from pyro_ehr.errors import DataError, SettingError

pytestmark = pytest.mark.filterwarnings("error")
SEPSIS = {"event": "sepsis", "horizon": 6}


def trajectory(rows, horizon, step=1.0):
    coords = {"stay": range(len(rows)), "time": step * np.arange(1, len(rows[0]) + 1)}
    return xr.DataArray(np.array(rows, float), coords).assign_coords(horizon=horizon, event="sepsis")


def scores_by_loop(risk, cohort, threshold, silence):
    leads, events, true, false, days = [], 0, 0, 0, 0
    for stay, kind, end in cohort.onsets.itertuples():
        last, lead, reached = -np.inf, [], False
        for hour, value in risk.sel(stay=stay).to_series().dropna().items():
            follows = kind == "sepsis" and end - hour <= 6
            days, reached = days + 1 / 24, reached or follows
            if value >= threshold and hour - last >= silence:
                last, true, false = hour, true + follows, false + (not follows)
                lead += [end - hour] * follows
        events, leads = events + reached, leads + lead[:1]
    return [len(leads) / events, np.mean(leads), true / (true + false), false / days, (true + false) / days]


@pytest.fixture(scope="module")
def noisy(competing):
    risk, cohort = competing(150)
    return risk.sel(SEPSIS) ** np.random.default_rng(0).uniform(0.6, 1.6, (150, 24)), cohort


def test_a_ward_worked_by_hand(make_timed):
    onsets = {"sepsis": [7.5, 5, np.nan, np.nan, 0.5], "death": [np.nan, np.nan, 3, np.nan, np.nan]}
    risk = [
        [0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5],  # False at 1 and 4, and true at 7.
        [0.0, 0.9, 0.9, 0.9, 0.9, 0.9, 0.9, 0.9],  # False at 2, which silences the last two hours.
        [0.0, 0.9, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0],  # False, as death comes first.
        [0.4, 0.4, 0.4, 0.4, 0.4, 0.4, 0.4, 0.4],
        [0.9, 0.9, 0.9, 0.9, 0.9, 0.9, 0.9, 0.9],  # The onset comes before any step ends.
    ]
    table = evaluation.alarm_scores(trajectory(risk, 2), make_timed(onsets, [8] * 5, np.inf), 0.5, "3h", resamples=0)
    days = (7 + 4 + 2 + 8) / 24
    expected = {"sensitivity": 1 / 2, "lead_time": 0.5, "precision": 1 / 5}
    assert table["estimate"].to_dict() == pytest.approx(
        expected | {"false_alarms_per_day": 4 / days, "alarms_per_day": 5 / days}
    )
    assert table.iloc[0, 3:].to_dict() == {"alarms": 5, "stays": 4, "steps": 21, "events": 2, "unreachable": 1}


def test_silence_and_days_are_in_hours_whatever_the_step(make_timed):
    risk, cohort = trajectory([[0.5] * 72], 1, step=1 / 3), make_timed({"sepsis": [np.nan]}, [24], np.inf)
    assert evaluation.alarm_scores(risk, cohort).loc["false_alarms_per_day", "estimate"] == pytest.approx(6)


@pytest.mark.parametrize("silence", [0, 2.5, 4, 12])
def test_the_curve_matches_the_loop(noisy, silence):
    curve = evaluation.alarm_curve(*noisy, [0.3, 0.05], silence, resamples=30)
    for threshold in (0.05, 0.3):
        assert list(curve.loc[threshold, "estimate"]) == pytest.approx(scores_by_loop(*noisy, threshold, silence))
    np.testing.assert_allclose(evaluation.alarm_scores(*noisy, 0.3, silence, resamples=30), curve.loc[0.3])
    assert curve.eval("low <= estimate <= high and low < high").all()


def test_an_alarm_with_a_censored_horizon_is_neither_true_nor_false(competing):
    scores = ["precision", "false_alarms_per_day"]
    truth, found = (
        evaluation.alarm_scores(*competing(30_000, 6, censoring=rate), 0.2, 0, resamples=0, **SEPSIS)["estimate"]
        for rate in (0, 0.1)
    )
    assert list(found[scores]) == pytest.approx(list(truth[scores]), rel=0.04)


def test_alarms_near_the_end_of_all_follow_up_catch_events_but_are_not_judged(make_timed):
    cohort = make_timed({"sepsis": [4, np.nan]}, [4, 4])
    table = evaluation.alarm_scores(trajectory([[0, 0, 1, 0], [1, 0, 1, 0]], 2), cohort, 0.5, 0, resamples=0)
    assert list(table["estimate"]) == pytest.approx([1, 1, 0, 1 / (4 / 24), 3 / (6 / 24)])


def test_catching_every_event_is_no_certainty(noisy):
    table = evaluation.alarm_scores(*noisy, 1e-6, 0, resamples=30)
    events = table["events"].iloc[0]
    assert list(table.loc["sensitivity"][:3]) == pytest.approx([1, events / (events + 1.96**2), 1], rel=1e-4)


def test_a_budget_gets_the_best_threshold_and_not_the_lowest(make_timed, noisy):
    risk, cohort = trajectory([[0.1, 0.3, 0.2, 0.6, 0.9]], 1), make_timed({"sepsis": [5]}, [5])
    assert evaluation.alarm_threshold(risk, cohort, 100, "4h") == 0.6

    risk, cohort = noisy[0].round(2).clip(0.01), noisy[1]
    every = evaluation.alarm_curve(risk, cohort, np.unique(risk.fillna(0.5)), resamples=0)["estimate"].unstack()
    for budget in (0.2, 1, 3):
        best = every[every["false_alarms_per_day"] <= budget]["sensitivity"]
        assert evaluation.alarm_threshold(risk, cohort, budget) == best[::-1].idxmax()
    spent = scores_by_loop(*noisy, evaluation.alarm_threshold(*noisy, 1), 4)[3]
    assert 0.8 < spent <= 1


def test_bad_settings_are_named(competing, noisy, make_timed):
    flat, spared = trajectory([[0.5] * 8], 1), make_timed({"sepsis": [np.nan]}, [8])
    for error, cause, call in [
        (SettingError, "between 0 and 1", lambda: evaluation.alarm_scores(*noisy, 5)),
        (SettingError, "one risk", lambda: evaluation.alarm_scores(*noisy, [0.1, 0.2])),
        (SettingError, "silence=", lambda: evaluation.alarm_scores(*noisy, silence="soon")),
        (SettingError, "empty", lambda: evaluation.alarm_curve(*noisy, [])),
        (SettingError, "number from 0", lambda: evaluation.alarm_threshold(*noisy, -1)),
        (SettingError, "choose event= from", lambda: evaluation.alarm_threshold(*competing(20))),
        (
            SettingError,
            "no threshold keeps",
            lambda: evaluation.alarm_threshold(flat, make_timed({"sepsis": [8]}, [8])),
        ),
        (DataError, "no event follows", lambda: evaluation.alarm_threshold(flat, spared)),
    ]:
        with pytest.raises(error, match=cause):
            call()
