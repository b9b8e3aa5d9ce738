from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from pyro_ehr import Cohort
from pyro_ehr.data.splits import fold_numbers
from pyro_ehr.data.time import step_index, to_hours
from pyro_ehr.errors import DataError, LimitError, SettingError

VALUES = np.array([[[1, np.nan], [2, 3]], [[np.nan, np.nan], [4, np.nan]], [[5, 6], [np.nan, np.nan]]])


@pytest.fixture
def cohort():
    static = {"age": [50, 60, 70]}
    treatments = {"drug": [[0, 1], [0, 0], [1, 0]]}
    return Cohort.from_arrays(VALUES, ["b", "a"], [0, 1, None], static, "2h", stays="xyz", treatments=treatments)


def frame(**columns):
    return pd.DataFrame({"stay": [1, 1], "time": [0.0, 1.0], "feature": "HR", "value": 80.0} | columns)


def test_arrays_become_timed_measurements(cohort):
    assert cohort.to_frame().to_numpy().tolist() == [
        ["x", 2, "b", 1],
        ["x", 4, "a", 3],
        ["x", 4, "b", 2],
        ["y", 4, "b", 4],
        ["z", 2, "a", 6],
        ["z", 2, "b", 5],
    ]
    assert repr(cohort) == "Cohort(3 stays, 2 features, 6 measurements, 2 labelled, 1 events)"


def test_masked_cells_are_missing():
    assert len(Cohort.from_arrays(np.ma.masked_equal([[[1, -1]]], -1)).measurements) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"values": VALUES[0]}, r"shape \[stay, time, feature\], not \[2, 2\]"),
        ({"values": VALUES[:0]}, "shape"),
        ({"values": [[["high"]]]}, "must be numbers"),
        ({"values": np.where(VALUES == 4, np.inf, VALUES)}, "stay 1: 'feature_0' is infinite"),
        ({"features": ["a"]}, "1 features are named"),
        ({"features": ["a", "a"]}, "'a' appears more than once"),
        ({"stays": [1, 1, 2]}, "1 appears more than once"),
        ({"stays": [1, None, 2]}, "has no id"),
        ({"labels": [0, 1, 2]}, "stay 2 has 2"),
        ({"labels": [0, 0.5, 1]}, "stay 1 has 0.5"),
        ({"labels": ["0", "1", "1"]}, "must be 0, 1 or missing"),
        ({"labels": [0, 1]}, "2 rows for 3 stays"),
        ({"labels": np.zeros((3, 2))}, "one value for each stay"),
        ({"labels": {9: 1}}, "unknown stay 9"),
        ({"static": {"age": [1, 2]}}, "2 rows for 3 stays"),
        ({"static": {"age": [1, 2, np.inf]}}, "'age' is infinite"),
        ({"static": {"left": pd.date_range("2021", periods=3)}}, "'left' holds times"),
        ({"treatments": {"drug": np.full((3, 2), 2)}}, "0/1"),
        ({"treatments": {"drug": np.ones((3, 3))}}, r"shape \[3, 2\]"),
        ({"lengths": [1, -1, 1]}, "stay 1 ends before it starts"),
    ],
)
def test_bad_arrays_are_named(arguments, message):
    with pytest.raises(DataError, match=message):
        Cohort.from_arrays(**{"values": VALUES} | arguments)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (frame().drop(columns="time"), r"lacks the columns \['time'\]"),
        (frame(time=[0, -1]), "negative time"),
        (frame(time=[0, np.nan]), "no finite time"),
        (frame(time=pd.to_timedelta([0, 1], "us")), "not dates or durations"),
        (frame(stay=[1, None]), "unknown stay"),
        (frame().iloc[:0], "at least one stay"),
    ],
)
def test_bad_frames_are_named(table, message):
    with pytest.raises(DataError, match=message):
        Cohort.from_frame(table)


def test_a_century_long_stay_is_refused():
    with pytest.raises(LimitError, match=r"stay B is 100\.0 years"):
        Cohort.from_frame(frame(stay=["A", "B"], time=[1, 100 * 365 * 24]))


def test_events_are_sorted_by_stay_then_time_and_ties_keep_their_order():
    rng = np.random.default_rng(0)
    table = frame(stay=rng.integers(0, 9, 500), time=rng.integers(0, 9, 500) / 7, value=np.arange(500.0))
    cohort = Cohort.from_frame(table)
    assert cohort.measurements.value.tolist() == table.sort_values(["stay", "time", "value"])["value"].tolist()
    assert cohort.digest() == Cohort.from_frame(table[::-1]).digest()
    assert cohort.digest() != Cohort.from_frame(table.assign(value=table["value"][::-1].to_numpy())).digest()


def test_labels_join_by_id_and_late_events_are_counted():
    cohort = Cohort.from_frame(frame(stay=[7, 3]), labels=pd.Series({7: 1, 3: 0}), lengths={3: 0.5, 7: 5})
    assert cohort.labels.to_dict() == {3: 0, 7: 1}
    assert cohort.notes == {"events after the end of their stay": 1}


def test_select_keeps_each_stay_whole(cohort):
    part = cohort.select(["z", "x"])
    assert part.to_frame()["value"].tolist() == [6, 5, 1, 3, 2]
    assert (part.static["age"].tolist(), part.treatments.time.tolist()) == ([70, 50], [2, 4])
    events = cohort.labels == 1
    for choice in ("y", events, events[::-1], events.astype("boolean"), iter([False, True, False])):
        assert cohort.select(choice).stays.tolist() == ["y"]


@pytest.mark.parametrize(
    ("choice", "message"), [(["q"], "unknown stay 'q'"), ([], "at least one"), ("xx", "unknown"), ([True], "1 rows")]
)
def test_select_refuses(cohort, choice, message):
    with pytest.raises(DataError, match=message):
        cohort.select(choice)


def test_until_includes_its_edge_and_never_widens(cohort):
    early = cohort.until("120min")
    assert early.to_frame()["value"].tolist() == [1, 6, 5]
    assert (early.lengths.tolist(), len(early.treatments), early.until("9h").window) == ([2, 2, 2], 1, 2)
    assert len(cohort.measurements) == 6


@pytest.fixture
def readmitted():
    patients = np.arange(200) // 2
    return Cohort.from_arrays(np.ones((200, 1, 1)), labels=patients < 20, patients=patients)


def test_a_split_keeps_patients_together_and_the_event_rate_level(readmitted):
    rest, held = readmitted.split(0.25, seed=1)
    assert (len(rest), len(held), rest.labels.mean(), held.labels.mean()) == (150, 50, 0.2, 0.2)
    assert not set(rest.patients) & set(held.patients)
    assert set(readmitted.select(readmitted.stays[::-1]).split(0.25, seed=1)[1].stays) == set(held.stays)
    assert set(readmitted.split(0.25, seed=2)[1].stays) != set(held.stays)


def test_folds_do_too(readmitted):
    folds = pd.Series(fold_numbers(readmitted.patients, readmitted.labels, 5, 0))
    assert readmitted.labels.groupby(folds).agg(["size", "sum"]).to_numpy().tolist() == [[40, 8]] * 5
    assert folds.groupby(readmitted.patients).nunique().max() == 1


def test_impossible_splits(readmitted):
    with pytest.raises(SettingError, match="between 0 and 1"):
        readmitted.split(20)
    with pytest.raises(DataError, match="two patients"):
        readmitted.select([0, 1]).split()


@pytest.mark.parametrize("duration", [36, "36", "36 H ", "1.5d", "1 day, 12:00:00", "2160min", timedelta(hours=36)])
def test_durations(duration):
    assert to_hours(duration) == 36


@pytest.mark.parametrize("duration", ["1,5h", "1h30", "1 fortnight", "h", "", "-1h", 0, np.nan, np.inf, None, True])
def test_bad_durations(duration):
    with pytest.raises(SettingError, match="step="):
        to_hours(duration, "step")


def test_a_step_includes_its_end():
    assert step_index([0, 0.1, 0.1 + 0.2, 0.31], 0.1).tolist() == [0, 0, 2, 3]


def test_other_labels_take_the_old_outcome_out_of_the_population():
    cohort = Cohort.from_arrays(np.ones((3, 2, 1)), labels=[0, 1, 1], population="Adults; the outcome is death.")
    assert cohort.with_labels([1, 1, 0]).population == "Adults."
    for fewer in (None, [0, np.nan, 1]):
        assert cohort.with_labels(fewer).population == cohort.population


def test_labels_in_a_data_array_are_matched_by_stay():
    cohort = Cohort.from_arrays(np.ones((3, 2, 1)), stays=["a", "b", "c"])
    labels = xr.DataArray([1, 0, 0], {"stay": ["c", "b", "a"]})
    assert cohort.with_labels(labels).labels.tolist() == [0, 0, 1]
