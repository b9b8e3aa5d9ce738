from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from pyro_ehr.data import Cohort
from pyro_ehr.data.episodes import treatments_by_step
from pyro_ehr.data.onsets import AFTER_FOLLOW_UP, AT_START, NOT_FOLLOWED, in_steps
from pyro_ehr.datasets import simulate
from pyro_ehr.errors import DataError, SettingError

STAYS = list("abcdef")
NAN, INF = np.nan, np.inf


@pytest.fixture
def whole():
    """Six stays of ten hours. The pulse is the hour; `a` gets a drug at hours 2 and 4, and `b` at hour 7."""
    pulses = pd.DataFrame(
        [(s, t, "HR", t) for s in STAYS for t in range(1, 11)], columns=["stay", "time", "feature", "value"]
    )
    drugs = pd.DataFrame({"stay": list("aab"), "time": [2, 4, 7], "treatment": "Drug"})
    return Cohort.from_frame(
        pulses,
        treatments=drugs,
        labels=[1, 0, 1, 0, 1, 0],
        static={"Age": range(6)},
        population="Adults; the outcome is death.",
    )


@pytest.fixture
def timed(whole):
    onsets = {"sepsis": {"a": 4, "b": 8, "c": 2.5}, "shock": {"b": 6, "c": 2.5}}
    return whole.with_onsets(onsets, follow_up={"d": 7.5, "e": INF})


def outcomes(cohort):
    events = cohort.onsets["event"].astype(object).fillna("")
    return {stay: (events[stay], cohort.onsets["time"][stay]) for stay in cohort.stays}


def last_pulses(cohort):
    return cohort.to_frame().groupby("stay")["value"].max().tolist()


def test_the_first_event_or_the_end_of_follow_up_ends_each_record(timed):
    assert list(outcomes(timed).values()) == [
        ("sepsis", 4),
        ("shock", 6),
        ("sepsis", 2.5),
        ("", 7.5),
        ("", INF),
        ("", 10),
    ]
    assert timed.lengths.tolist() == [4, 6, 2.5, 7.5, 10, 10] and last_pulses(timed) == [3, 5, 2, 7, 10, 10]
    assert timed.treatments.time.tolist() == [2]
    assert not timed.labels.count() and timed.strata.tolist() == [1, 2, 1, 0, 0, 0]
    assert timed.population == "Adults; the outcome is the time until sepsis or shock."


def test_steps_count_an_events_own_in_full_and_a_censored_one_in_part(timed):
    assert in_steps(timed.onsets, ["shock", "sepsis"], 2).tolist() == [
        [2, 2],
        [3, 1],
        [2, 2],
        [3.75, 0],
        [1e6, 0],
        [5, 0],
    ]


def test_stays_with_no_time_at_risk_and_events_after_follow_up_are_counted(whole):
    cohort = whole.with_onsets({"sepsis": [-3, 0, 8, NAN, 15, 5]}, follow_up=[10, 10, 5, 0, 20, 5])
    assert outcomes(cohort) == {"c": ("", 5), "e": ("sepsis", 15), "f": ("sepsis", 5)}
    assert last_pulses(cohort) == [5, 10, 4] and cohort.lengths.tolist() == [5, 10, 5]
    assert cohort.notes == {AT_START: 2, NOT_FOLLOWED: 1, AFTER_FOLLOW_UP: 1}


@pytest.mark.parametrize(
    "onsets",
    [
        {"sepsis": [NAN, 1.5, INF, NAN, NAN, NAN]},
        {"sepsis": pd.Series([1.5, NAN, 1.5, NAN], list("babc"))},
        {"sepsis": pd.Series(pd.to_timedelta(["90min", None]), list("ba"))},
        pd.DataFrame({"sepsis": pd.array([1.5, None], "Float64")}, list("bf")),
    ],
)
@pytest.mark.parametrize("follow_up", [9, "9h", pd.Timedelta("9h"), pd.Series(9, STAYS * 2)])
def test_ways_to_give_the_same_hours(whole, onsets, follow_up):
    assert outcomes(whole.with_onsets(onsets, follow_up)) == dict.fromkeys(STAYS, ("", 9)) | {"b": ("sepsis", 1.5)}


@pytest.mark.parametrize(
    ("hours", "message"),
    [
        ({"b": 600}, "after the end.*hour 600 of stay b"),
        (pd.Series([3, 2, 4], list("bab")), "two versions.*'sepsis' for stay 'b': 3 and 4"),
        (pd.Series([3, NAN], list("bb")), "two versions.*stay 'b'"),
        (pd.Series(pd.to_datetime(["2020-01-01"]), ["a"]), "hours since each stay began.*datetime"),
        ({"a": True}, "not boolean"),
        ({"a": "never"}, "must be numbers.*never"),
        ({"z": 3}, "unknown stay 'z'"),
        ([2, 3], "2 rows for 6 stays"),
        (3, "one value for each stay"),
        (None, "not None"),
        ([0, 1, 0, 0, 1, 1], "all 0 or 1"),
        ([1, 1, NAN, 1, 1, 1], "all 0 or 1"),
        ([-1, -1, 4, -1, -1, -1], "-1 for 5 stays, as a code"),
        ([-1, -2, -3, -4, -5, 0], "no stay is at risk"),
    ],
)
def test_bad_onsets_are_refused(whole, hours, message):
    with pytest.raises(DataError, match=message):
        whole.with_onsets({"sepsis": hours})


def test_timedeltas_are_never_taken_for_labels(whole):
    assert len(whole.with_onsets({"sepsis": pd.to_timedelta([0, 1, 0, 0, 1, 1], "h")})) == 3


def test_bad_calls_are_refused(whole, timed):
    for onsets in ({}, pd.Series([3.0], ["a"]), "Drug"):
        with pytest.raises(DataError, match="name each kind"):
            whole.with_onsets(onsets)
    with pytest.raises(DataError, match="stay b ends before it starts"):
        whole.with_onsets({"sepsis": {}}, follow_up={"b": -1})
    with pytest.raises(DataError, match="one call"):
        timed.with_onsets({"death": {}})
    with pytest.raises(DataError, match="need no landmark"):
        timed.landmark("Drug", "1h")


def test_a_treatment_as_the_event_stops_being_an_input(whole):
    cohort = whole.with_onsets({"treated": "Drug", "death": {"b": 5}})
    assert list(outcomes(cohort).values())[:3] == [("treated", 2), ("death", 5), ("", 10)]
    assert cohort.inputs == ["HR", "Age"]
    with pytest.raises(SettingError, match="not among the treatments"):
        whole.with_onsets({"treated": "HR"})
    assert outcomes(whole.until(5).with_onsets({"treated": "Drug"}))["b"] == ("", 5)
    with pytest.raises(SettingError, match="later Drug would go unseen"):
        whole.until(5).with_onsets({"treated": "Drug"}, follow_up=10)


def test_a_running_treatment_leaves_no_mark_at_or_after_the_onset(whole):
    episodes = pd.DataFrame({"stay": list("abc"), "treatment": "Drug", "start": [2.0, 7, 9], "stop": [4.0, 8, 10]})
    cohort = replace(whole, episodes=episodes).with_onsets({"sepsis": {"a": 3, "b": 7, "c": 5}})
    marks = treatments_by_step(cohort, 0.1)
    assert set(marks.stay) == {0} and 2.9 < marks.time.max() < 3


def test_select_until_and_drop_keep_each_stays_onset(timed):
    assert list(outcomes(timed.select(["d", "b"])).items()) == [("d", ("", 7.5)), ("b", ("shock", 6))]
    assert timed.select(["d"]).kinds == ["sepsis", "shock"]
    early = timed.until("3h")
    assert outcomes(early) == outcomes(timed.drop(["Age", "Drug"])) == outcomes(timed)
    assert last_pulses(early) == [3, 3, 2, 3, 3, 3] and not early.notes


def test_a_split_shares_out_every_kind_of_event():
    cohort = simulate(400, hours=24, timed=True, censoring=0.3)
    for seed in range(3):
        rest, held = cohort.split(0.25, seed)
        assert outcomes(rest) | outcomes(held) == outcomes(cohort)
        assert (held.strata.value_counts() - cohort.strata.value_counts() / 4).abs().max() <= 1


def test_labels_and_onsets_replace_each_other(whole, timed):
    for labels, count in [(None, 0), (whole.labels, 6)]:
        cohort = timed.with_labels(labels)
        assert cohort.onsets is None and cohort.labels.count() == count and cohort.population == "Adults."
    assert set(simulate(5, timed=True).with_labels(None).truth) == {"value", "correlation"}
    unlabelled = replace(whole, lengths=whole.lengths + np.arange(6)).until(12)
    cohort = unlabelled.with_onsets({"sepsis": {"a": 3}})
    assert unlabelled.withheld_labels and not cohort.until(2).labels.count() and not cohort.notes


def test_the_summaries_count_how_the_stays_end(timed):
    assert repr(timed).endswith("37 measurements, onsets: 2 sepsis, 1 shock, 2 censored, 1 ended without an event)")
    assert timed.describe().summary[1:3] == [
        "Onsets: 2 sepsis (33.3%), 1 shock (16.7%), 2 censored (33.3%), 1 ended without an event (16.7%)",
        "40 hours on record and at risk",
    ]
    assert "label" not in str(timed.until(5).describe())


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("step", [1, 4])
def test_the_round_trip_through_netcdf(timed, tmp_path, window, step):
    cohort = timed.until(window) if window else timed
    cohort.to_xarray(step).to_netcdf(tmp_path / "cohort.nc")
    back = Cohort.from_xarray(xr.load_dataset(tmp_path / "cohort.nc"))
    assert outcomes(back) == outcomes(cohort) and back.kinds == cohort.kinds and not back.notes
    assert back.to_xarray(step).identical(cohort.to_xarray(step))
    assert (back.measurements.time < np.array([4, 6, 2.5, INF, INF, INF])[back.measurements.stay]).all()


def test_onsets_in_a_dataset_of_whole_records_cut_them(whole):
    data = whole.to_xarray().assign(onset=(("event", "stay"), [[4, *[NAN] * 5]])).assign_coords(event=["sepsis"])
    assert last_pulses(Cohort.from_xarray(data.drop_vars("label"))) == [3, *[10] * 5]
    with pytest.raises(DataError, match="cannot go with `label`"):
        Cohort.from_xarray(data)


def test_data_arrays_are_matched_by_their_stays(whole):
    hours, ends = (pd.Series(values, STAYS).rename_axis("stay") for values in ([2, 3, 4, NAN, NAN, NAN], range(4, 10)))
    turned = whole.with_onsets({"sepsis": hours[::-1].to_xarray()}, ends[::-1].to_xarray())
    pd.testing.assert_frame_equal(turned.onsets, whole.with_onsets({"sepsis": hours}, ends).onsets)
