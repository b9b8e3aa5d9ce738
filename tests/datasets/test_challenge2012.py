import shutil

import numpy as np
import pytest

from pyro_ehr.datasets import physionet2012
from pyro_ehr.datasets.challenge2012 import FEATURES
from pyro_ehr.errors import DataError, SettingError

HEADER = "Time,Parameter,Value\n"
RECORDS = {
    "1.txt": "00:00,RecordID,1\n00:00,HR,80\n00:00,Age,61\n00:00,Gender,1\n00:00,Height,-1\n00:00,Weight,70\n"
    "00:00,ICUType,3\n01:30,Temp,-1\n01:30,Urine,1.1e+03\n01:30,Urine,40\n06:32,,2.7\n09:00,Weight,72\n"
    "12:01,MechVent,1\n48:00,HR,90\n",
    "2.txt": "00:00,RecordID,2\n00:00,Age,40\n00:00,Gender,-1\n03:00,RespRate,18\n",
    "3.txt": "00:00,RecordID,3\n12:00,MechVent,1\n",
}
OUTCOMES = "RecordID,SAPS-I,SOFA,Length_of_stay,Survival,In-hospital_death\n3,9,2,7,-1,0\n2,9,2,7,5,1\n1,9,2,7,-1,0\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set-c").mkdir()
    for name, body in RECORDS.items():
        (tmp_path / "set-c" / name).write_text(HEADER + body)
    (tmp_path / "Outcomes-c.txt").write_text(OUTCOMES)
    return tmp_path


def pack(folder, form):
    archive = shutil.make_archive(folder / "set-c", form, folder, "set-c")
    shutil.rmtree(folder / "set-c")
    return folder / archive


def test_values_descriptors_and_notes(folder):
    cohort = physionet2012(folder, "c")
    assert cohort.to_frame().to_numpy().tolist() == [
        [1, 0, "HR", 80],
        [1, 1.5, "Urine", 40],
        [1, 1.5, "Urine", 1100],
        [1, 48, "HR", 90],
        [2, 3, "RespRate", 18],
    ]
    assert cohort.labels.to_dict() == {1: 0, 2: 1, 3: 0}
    assert cohort.static.loc[1].dropna().to_dict() == {"Age": 61, "Gender": "male", "ICUType": "medical", "Weight": 70}
    assert cohort.notes == {
        "rows with no parameter name": 1,
        "values recorded as unknown": 3,
        "rows of Weight, which is not among the features": 1,
    }


def test_the_weight_series_on_request(folder):
    frame = physionet2012(folder, "c", features=[*FEATURES, "Weight"]).to_frame()
    assert frame[frame["feature"] == "Weight"][["time", "value"]].to_numpy().tolist() == [[0, 70], [9, 72]]


def test_ventilation(folder):
    cohort = physionet2012(folder, "c", task="ventilation")
    assert cohort.labels.to_dict() == {1: 1, 2: 0} and cohort.window == 12
    assert "RespRate" not in cohort.features and cohort.treatments.names == ()
    assert cohort.notes["deaths without the event, labelled 0"] == 1


def test_a_short_window_has_no_feature_that_tells_of_later_ventilation(folder):
    assert physionet2012(folder, "c", window="24h").features == [name for name in FEATURES if name != "RespRate"]
    assert "RespRate" in physionet2012(folder, "c").features
    assert physionet2012(folder, "c", window="24h", features=["RespRate"]).features == ["RespRate"]


@pytest.mark.parametrize(("window", "hours"), [("2h", 2), ("all", 48), ("72h", 48)])
def test_window(folder, window, hours):
    cohort = physionet2012(folder, "c", window=window)
    assert cohort.window == hours and len(cohort.measurements) == (3 if hours == 2 else 5)


def test_no_outcomes_file_leaves_the_set_unlabelled_and_says_so(folder):
    (folder / "Outcomes-c.txt").unlink()
    cohort = physionet2012(folder, "c")
    assert cohort.labels.isna().all()
    assert cohort.notes["stays with no recorded outcome (there is no Outcomes-c.txt)"] == 3
    assert physionet2012(folder, "c", task="ventilation").labels.to_dict() == {1: 1, 2: 0}


@pytest.mark.parametrize(
    "resave",
    [bytes.rstrip, lambda b: b.replace(b"\n", b"\r\n"), lambda b: b"\xef\xbb\xbf" + b.replace(b"\n", b"\n\n")],
    ids=["no final newline", "CRLF", "byte-order mark and blank lines"],
)
def test_resaved_files_read_the_same(folder, resave):
    clean = physionet2012(folder, "c")
    for path in folder.rglob("*.txt"):
        path.write_bytes(resave(path.read_bytes()))
    again = physionet2012(folder, "c")
    assert again.to_frame().equals(clean.to_frame()) and again.labels.equals(clean.labels)


@pytest.mark.parametrize("form", ["gztar", "xztar", "zip"])
def test_archives_read_the_same_and_a_cut_one_is_refused(folder, form):
    clean = physionet2012(folder, "c")
    (folder / "set-c" / "._1.txt").write_bytes(b"\x00\x05\x16\x07")
    archive = pack(folder, form)
    assert physionet2012(folder, "c").to_frame().equals(clean.to_frame())
    archive.write_bytes(archive.read_bytes()[:-6])
    with pytest.raises(DataError, match="cut off or damaged"):
        physionet2012(folder, "c")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "must begin with"),
        (HEADER, "no RecordID"),
        (HEADER + "00:10,HR", "Expected 3 columns"),
        (HEADER + "00:10,HR,high", "high"),
        (HEADER + "00:75,HR,80", "not hours:minutes"),
        (HEADER + ",HR,80", "not hours:minutes"),
        (HEADER + "00:00,RecordID,7", "RecordID 7"),
    ],
)
def test_a_broken_record_is_named(folder, content, message):
    (folder / "set-c" / "2.txt").write_text(content)
    with pytest.raises(DataError, match=rf"2\.txt.*{message}"):
        physionet2012(folder, "c")


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
@pytest.mark.parametrize("row", ["00:10,µ,1", "00:10,HR,1µ"])
def test_a_record_in_another_encoding_is_named(folder, row, encoding):
    (folder / "set-c" / "2.txt").write_text(HEADER + RECORDS["2.txt"] + row, encoding)
    with pytest.raises(DataError, match=r"2\.txt"):
        physionet2012(folder, "c")


@pytest.mark.parametrize(
    "setting", [{"sets": "d"}, {"sets": "cc"}, {"task": "sepsis"}, {"features": ["SOFA"]}, {"window": "soon"}]
)
def test_a_wrong_setting_is_named(folder, setting):
    with pytest.raises(SettingError, match=next(iter(setting))):
        physionet2012(folder, **{"sets": "c"} | setting)


def test_an_absent_set_is_named(folder):
    with pytest.raises(DataError, match="set-a"):
        physionet2012(folder)


def test_real_mortality(data_folder):
    cohort = physionet2012(data_folder / "physionet2012")
    assert (len(cohort), len(cohort.features), cohort.labels.sum()) == (4000, 35, 554)
    assert set(cohort.stays.delete(np.unique(cohort.measurements.stay))) == {140501, 140936, 141264}


def test_real_ventilation(data_folder):
    cohort = physionet2012(data_folder / "physionet2012", task="ventilation", window="12h")
    assert (len(cohort), cohort.labels.sum()) == (1730, 259)


def test_timed_ventilation_is_censored_at_the_end_of_the_record(folder):
    (folder / "set-c" / "4.txt").write_text(HEADER + "00:00,RecordID,4\n00:00,MechVent,1\n")
    (folder / "set-c" / "5.txt").write_text(HEADER + "00:00,RecordID,5\n02:59,HR,70\n03:00,FiO2,1\n03:00,MechVent,1\n")
    cohort = physionet2012(folder, "c", "ventilation", timed=True)
    assert cohort.kinds == ["ventilation"] and cohort.strata.to_dict() == {1: 1, 2: 0, 3: 1, 5: 1}
    assert cohort.onsets["time"].tolist() == pytest.approx([12 + 1 / 60, 48, 12, 3])
    assert cohort.to_frame().query("feature != 'Urine'")["value"].tolist() == [80, 70]
    assert cohort.window is None and not {"RespRate", "MechVent"} & set(cohort.inputs)
    assert cohort.notes["stays left out, as an event had happened by hour 0"] == 1
    early = physionet2012(folder, "c", "ventilation", "6h", timed=True)
    assert early.onsets.equals(cohort.onsets) and early.lengths.tolist() == [6, 6, 6, 3]
    with pytest.raises(SettingError, match="task='ventilation'"):
        physionet2012(folder, "c", timed=True)


def test_real_timed_ventilation_holds_the_landmark_task(data_folder):
    cohort = physionet2012(data_folder / "physionet2012", task="ventilation", timed=True)
    assert (len(cohort), cohort.strata.sum()) == (3988, 2517) and not cohort.describe().flags
    later = cohort.strata[cohort.onsets["time"] > 12]
    assert (len(later), later.sum()) == (1730, 259)
