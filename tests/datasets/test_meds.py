import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xarray as xr
from sklearn.metrics import roc_auc_score

from pyro_ehr.datasets import read_meds, simulate, write_meds_predictions
from pyro_ehr.errors import DataError, SettingError

ORIGIN = pd.Timestamp("2020-01-01")
BIG = 2**62 + 1
SHARDS = {
    "train": [
        (1, None, "GENDER//F", None),
        (1, None, "SMOKER", None),
        (1, None, "HEIGHT", 160),
        (1, -50.5 * 8766, "MEDS_BIRTH", None),
        (1, 0, "HOSPITAL_ADMISSION//URGENT", None),
        *[(1, hour, "HR", 60 + hour) for hour in (1, 10, 20, 21)],
        (1, 12, "HR", None),
        (1, 13, "DRUG//heparin", None),
        (1, 14, "DRUGSTORE", None),
        (1, 30, "HOSPITAL_DISCHARGE//HOME", None),
        (1, 100, "HOSPITAL_ADMISSION//URGENT", None),
        (1, 140, "HOSPITAL_DISCHARGE//DIED", None),
        (1, 145, "MEDS_DEATH", None),
        (2, 0, "HOSPITAL_ADMISSION", None),
        (2, 2, "HR", 90),
        (2, 3, "LAB", 5),
    ],
    "held_out": [
        (BIG, None, "GENDER//M", None),
        (BIG, 0, "HOSPITAL_ADMISSION", None),
        *[(BIG, hour, "RARE", 1) for hour in range(9)],
        (BIG, 15, "HR", 100),
        (BIG, 50, "MEDS_DEATH", None),
    ],
}


def at(hours):
    return (ORIGIN + pd.to_timedelta(pd.Series(hours, dtype=float), unit="h")).astype("datetime64[us]")


def label_table(*rows):
    subjects, hours, values = zip(*rows, strict=True)
    return pd.DataFrame({"subject_id": subjects, "prediction_time": at(hours), "boolean_value": values})


LABELS = label_table((1, 20, True), (1, 12, False), (2, 6, False), (BIG, 16, True), (9, 16, True))


@pytest.fixture
def folder(tmp_path):
    for split, rows in SHARDS.items():
        events = pd.DataFrame(rows, columns=["subject_id", "time", "code", "numeric_value"])
        (tmp_path / "data" / split).mkdir(parents=True)
        events.assign(time=at(events["time"])).to_parquet(tmp_path / "data" / split / "0.parquet")
    (tmp_path / "metadata").mkdir()
    splits = pd.DataFrame({"subject_id": [1, 2, BIG], "split": ["train", "train", "held_out"]})
    splits.to_parquet(tmp_path / "metadata" / "subject_splits.parquet")
    return tmp_path


def predictions(cohort, risk):
    return xr.Dataset(dict.fromkeys(("risk", "low", "high"), ("stay", risk)), {"stay": cohort.stays})


def test_each_label_is_the_window_up_to_its_prediction_time(folder):
    cohort = read_meds(folder, LABELS, "12h", treatments={"Drug": "DRUG"})
    assert cohort.to_frame().to_numpy().tolist() == [
        ["1@2020-01-01T12:00:00", 1, "HR", 61],
        ["1@2020-01-01T12:00:00", 10, "HR", 70],
        ["1@2020-01-01T20:00:00", 2, "HR", 70],
        ["1@2020-01-01T20:00:00", 12, "HR", 80],
        ["2@2020-01-01T06:00:00", 8, "HR", 90],
        ["2@2020-01-01T06:00:00", 9, "LAB", 5],
        [f"{BIG}@2020-01-01T16:00:00", 11, "HR", 100],
    ]
    assert cohort.labels.tolist() == [0, 1, 0, 1] and cohort.patients.tolist() == [1, 1, 2, BIG]
    assert (cohort.treatments.stay.tolist(), cohort.treatments.time.tolist()) == ([1], [5])
    assert cohort.notes["labels of subjects who have no events"] == 1
    assert cohort.notes["events of a feature that have no number"] == 1


def test_static_covariates(folder):
    static = read_meds(folder, LABELS, "12h").static
    assert static.iloc[0].to_dict() == {"Age": 50, "GENDER": "F", "HEIGHT": 160, "SMOKER": 1}
    assert static.iloc[-1].dropna().to_dict() == {"GENDER": "M", "SMOKER": 0}


def test_every_split_gets_the_training_subjects_features(folder):
    train, test = (read_meds(folder, LABELS, "12h", split=split) for split in ("train", "held_out"))
    assert train.features == test.features == ["HR", "LAB"]
    assert (set(train.patients), set(test.patients)) == ({1, 2}, {BIG})
    assert read_meds(folder, LABELS, features=1).features == ["HR"]
    assert len(read_meds(folder, LABELS, features=["RARE"]).measurements) == 9


def test_labels_from_a_folder_of_shards(folder):
    (folder / "task").mkdir()
    LABELS[:2].to_parquet(folder / "task" / "0.parquet")
    LABELS[1:].to_parquet(folder / "task" / "1.parquet")
    assert read_meds(folder, folder / "task").labels.equals(read_meds(folder, LABELS).labels)


def test_without_labels_admissions_are_labelled_by_death(folder):
    cohort = read_meds(folder, window="20h")
    expected = {"1@2020-01-01T20:00:00": 0, "1@2020-01-06T00:00:00": 1, f"{BIG}@2020-01-01T20:00:00": 1}
    assert cohort.labels.to_dict() == expected
    assert cohort.to_frame()["time"].tolist() == [1, 10, 20, 15]
    assert cohort.notes["admissions with no discharge"] == 1


def flat_export(folder, *rows):
    events = pd.DataFrame([(1, 9, "HR", 70), *rows], columns=["subject_id", "time", "code", "numeric_value"])
    events.assign(time=at(events["time"])).to_parquet(folder / "events.parquet")
    return folder / "events.parquet"


@pytest.mark.parametrize(
    ("left", "destination", "died", "label"),
    [
        (86, "//HOME", 72, 0),
        (86, "//HOSPICE", 72, 0),
        (72, "//HOME", 72, 0),
        (72, "//HOME", 90, 0),
        (86, "//DIED", 72, 1),
        (86, "//Expired//Death", 72, 1),
        (86, "//UNK", 72, 1),
        (86, "", 72, 1),
        (72, "", 90, 1),
        (86, "", 96, 0),
        (86, "", 87, 0),
        (86, "//HOME", 80, 1),
        (20, "", 0, 1),
        (20, "//DIED", 0, 1),
        (20, "//HOME", 0, 0),
    ],
)
def test_a_death_or_discharge_that_has_only_a_date(tmp_path, left, destination, died, label):
    events = [(8, "HOSPITAL_ADMISSION"), (left, f"HOSPITAL_DISCHARGE{destination}"), (died, "MEDS_DEATH")]
    path = flat_export(tmp_path, *[(1, hour, code, None) for hour, code in events])
    assert read_meds(path, window="6h").labels.tolist() == [label]
    if label and left > 70:
        # The bare date does not bring the death into a window that ends that morning.
        assert read_meds(path, window="70h").labels.tolist() == [1]


def test_a_dated_death_belongs_to_that_days_last_admission(tmp_path):
    codes = ["HOSPITAL_ADMISSION", "HOSPITAL_DISCHARGE"] * 2 + ["MEDS_DEATH"]
    path = flat_export(
        tmp_path, *[(1, hour, code, None) for hour, code in zip([8, 74, 78, 90, 72], codes, strict=True)]
    )
    assert read_meds(path, window="6h").labels.tolist() == [0, 1]


def test_a_dated_discharge_on_the_day_of_admission_ends_the_stay(tmp_path):
    events = [(1, 8, "HOSPITAL_ADMISSION"), (1, 0, "HOSPITAL_DISCHARGE"), (1, 900, "MEDS_DEATH")]
    events += [(2, 8, "HOSPITAL_ADMISSION"), (2, 30, "HOSPITAL_DISCHARGE")]
    cohort = read_meds(flat_export(tmp_path, *[(*event, None) for event in events]), window="20h")
    assert cohort.patients.tolist() == [2] and cohort.notes["stays that ended within the window"] == 1


def test_events_that_have_only_a_date_are_known_when_it_ends(tmp_path):
    path = flat_export(
        tmp_path,
        *[(1, hour, "WEIGHT", hour) for hour in (0, 24, 48)],
        *[(1, hour, f"PROCEDURE//ICD//{hour}", None) for hour in (0, 24, 48)],
        (1, 48, "HR", 80),
    )
    cohort = read_meds(path, label_table((1, 60, True)), "60h", treatments={"Procedure": "PROCEDURE"})
    rows = cohort.to_frame().set_index(["feature", "time"])["value"].to_dict()
    assert rows == {("HR", 9): 70, ("HR", 48): 80, ("WEIGHT", 24): 0, ("WEIGHT", 48): 24}
    assert cohort.treatments.time.tolist() == [24, 48]


def test_a_prediction_time_soon_after_the_first_event_keeps_its_label(folder):
    assert read_meds(folder, LABELS, "500h").labels.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"split": "test"}, SettingError, "held_out"),
        ({"features": ["hr"]}, SettingError, "'hr'"),
        ({"treatments": {"Drug": "DRU"}}, SettingError, "'DRU'"),
        ({"start": "VISIT"}, DataError, "pass labels="),
        ({"labels": "nowhere"}, DataError, "no .parquet files"),
        ({"labels": label_table((1, 20, True), (1, 20, False))}, DataError, "two different labels"),
        ({"labels": label_table((1, 20, 0.3))}, DataError, "true or false"),
        ({"labels": label_table((1, None, True))}, DataError, "no prediction_time"),
        ({"labels": LABELS.assign(prediction_time=12)}, DataError, "must be a timestamp"),
        ({"labels": LABELS.rename(columns={"boolean_value": "float_value"})}, DataError, "boolean_value"),
    ],
)
def test_mistakes_are_named(folder, options, error, message):
    with pytest.raises(error, match=message):
        read_meds(folder, **options)


def test_a_cut_shard_is_named(folder):
    path = folder / "data" / "train" / "0.parquet"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match=r"0\.parquet is not a whole"):
        read_meds(folder)


def test_meds_and_meds_evaluation_accept_the_predictions(folder):
    meds, polars = pytest.importorskip("meds"), pytest.importorskip("polars")
    evaluate = pytest.importorskip("meds_evaluation.evaluate")
    cohort, risk, path = read_meds(folder, LABELS), np.array([0.1, 0.9, 0.6, 0.4]), folder / "out.parquet"
    write_meds_predictions(predictions(cohort, risk).isel(stay=[1, 0, 2, 3]), cohort, path)
    table = pq.read_table(path)
    evaluate.PredictionSchema.validate(table)
    meds.LabelSchema.validate(table.select(list(LABELS)))
    assert table.select(list(LABELS)).to_pandas().equals(LABELS[:4])
    scores = evaluate.evaluate_binary_classification(polars.read_parquet(path))["samples_equally_weighted"]
    assert scores["roc_auc_score"] == roc_auc_score(cohort.labels, risk) == 0.75
    assert scores["binary_accuracy"] == 0.5


def test_times_to_predict_at_need_no_labels(folder):
    times = pd.DataFrame({"subject_id": [1], "prediction_time": [pd.Timestamp("2020-01-01 20:00:00.000007")]})
    cohort = read_meds(folder, times)
    write_meds_predictions(predictions(cohort, [0.2]), cohort, folder / "out.parquet")
    written = pd.read_parquet(folder / "out.parquet")
    assert "boolean_value" not in written and written["prediction_time"][0] == times["prediction_time"][0]


def test_predictions_that_meds_cannot_hold_are_refused(folder):
    cohort, other, path = read_meds(folder, LABELS), simulate(stays=4), folder / "out.parquet"
    for stays, risk, message in [
        (other, 0.5, "not from read_meds"),
        (cohort.with_labels([0, 1, np.nan, 1]), 0.5, "no label"),
        (cohort, np.nan, "between 0 and 1"),
    ]:
        with pytest.raises(DataError, match=message):
            write_meds_predictions(predictions(stays, np.full(4, risk)), stays, path)
    assert not path.exists()


def test_the_demo_agrees_with_mimics_own_admissions(data_folder):
    folder = data_folder / "mimic-iv-demo"
    admissions = pd.read_csv(folder / "hosp/admissions.csv.gz", parse_dates=["admittime", "dischtime", "deathtime"])
    landmark = admissions["admittime"] + pd.Timedelta("48h")
    admissions.index = admissions["subject_id"].astype(str) + landmark.dt.strftime("@%Y-%m-%dT%H:%M:%S")
    at_risk = admissions[["dischtime", "deathtime"]].min(axis=1) > landmark.to_numpy()
    assert read_meds(folder).labels.to_dict() == admissions["hospital_expire_flag"][at_risk].to_dict()


def test_timed_death_competes_with_discharge(tmp_path):
    rows = [(1, hour, "HR", hour) for hour in (1, 29, 30, 101, 140, 142)] + [(2, 2, "HR", 2)]
    rows += [row for row in SHARDS["train"] if row[2].startswith(("HOSPITAL", "MEDS"))]
    events = pd.DataFrame(rows, columns=["subject_id", "time", "code", "numeric_value"])
    events.assign(time=at(events["time"])).to_parquet(path := tmp_path / "events.parquet")
    cohort = read_meds(path, timed=True)
    assert cohort.stays.tolist() == ["1@2020-01-01T00:00:00", "1@2020-01-05T04:00:00"] and cohort.window is None
    assert cohort.onsets.to_numpy().tolist() == [["discharge", 30], ["death", 40]]
    assert cohort.to_frame()["value"].tolist() == [1, 29, 101] and cohort.notes["admissions with no discharge"] == 1
    early = read_meds(path, window="12h", timed=True)
    assert early.onsets.equals(cohort.onsets) and early.to_frame()["value"].tolist() == [1, 101]
    with pytest.raises(SettingError, match="labels= has no effect"):
        read_meds(path, LABELS, timed=True)


def test_the_demos_timed_stays_against_its_admissions_table(data_folder):
    folder = data_folder / "mimic-iv-demo"
    cohort = read_meds(folder / "mimic_iv_demo_meds_events.parquet", timed=True)
    admissions = pd.read_csv(folder / "hosp/admissions.csv.gz", parse_dates=["admittime", "dischtime"])
    admissions = admissions.sort_values(["subject_id", "admittime"])
    alive, hours = admissions["hospital_expire_flag"] == 0, admissions["dischtime"] - admissions["admittime"]
    assert (cohort.onsets["event"] == "discharge").tolist() == alive.tolist()
    np.testing.assert_allclose(cohort.onsets["time"][alive.to_numpy()], hours[alive] / pd.Timedelta("1h"))
    assert not cohort.describe().flags and not cohort.until("24h").describe().flags
