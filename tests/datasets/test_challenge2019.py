import pandas as pd
import pytest

from pyro_ehr.datasets import challenge2019, physionet2019
from pyro_ehr.datasets.challenge2019 import COLUMNS
from pyro_ehr.errors import DataError, SettingError

# The first hour, the last hour and the first with SepsisLabel on.
STAYS = {"p000001": (3, 30, 99), "p000002": (1, 34, 25), "p000003": (1, 30, 24), "p000004": (1, 24, 99)}
STAYS |= {"p000005": (26, 40, 35), "p000006": (1, 60, 51)}


def write(path, first, last, onset):
    hours = pd.Series(range(first, last + 1))
    rows = {
        "ICULOS": hours,
        "HR": 60 + hours,
        "SepsisLabel": (hours >= onset) * 1,
        "Age": 70.5,
        "Gender": 0,
        "Unit2": 1,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).reindex(columns=COLUMNS).to_csv(path, sep="|", na_rep="NaN", index=False)


@pytest.fixture
def folder(tmp_path):
    for stay, hours in STAYS.items():
        write(tmp_path / "training_setA" / f"{stay}.psv", *hours)
    return tmp_path


def test_sepsis_after_the_window(folder):
    cohort = physionet2019(folder)
    assert cohort.labels.to_dict() == {"p000001": 0, "p000002": 1, "p000006": 1}
    assert (cohort.lengths == 24).all()
    assert cohort.notes == {
        "stays whose record begins after the window": 1,
        "stays with the event within the window": 1,
        "stays that ended within the window": 1,
    }


def test_time_is_iculos_and_no_outcome_column_is_an_input(folder):
    cohort = physionet2019(folder).select(["p000001"])
    assert cohort.to_frame()[["time", "value"]].to_numpy().tolist() == [[hour, 60 + hour] for hour in range(3, 25)]
    assert cohort.static.iloc[0].dropna().to_dict() == {"Age": 70.5, "Gender": "female", "Unit": "surgical"}
    assert not {"ICULOS", "SepsisLabel"} & {*cohort.features, *cohort.static}


def test_leaving_without_sepsis_settles_any_horizon(folder):
    assert physionet2019(folder, horizon="12h").labels.tolist() == [0, 1, 0]


def test_whole_records_must_be_asked_for(folder):
    cohort = physionet2019(folder, window="all")
    assert cohort.lengths.tolist() == [30, 34, 30, 24, 40, 60] and cohort.labels.tolist() == [0, 1, 1, 0, 1, 1]
    with pytest.raises(SettingError, match="horizon"):
        physionet2019(folder, window="all", horizon="6h")


def test_two_sets_and_the_publishers_layout(folder):
    write(folder / "training" / "training_setB" / "p100001.psv", 1, 30, 99)
    assert physionet2019(folder, "AB").stays[-1] == "p100001"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.splitlines()[0], "no rows"),
        (lambda text: text.replace("|34|1", "|NaN|1"), "ICULOS"),
        (lambda text: text.replace("|34|1", "|34|2"), "SepsisLabel"),
        (lambda text: text.replace("HR|O2Sat", "O2Sat|HR"), "must begin with"),
        (lambda text: text[:-20], "Expected 41 columns"),
    ],
)
def test_a_broken_record_is_named(folder, edit, message):
    path = folder / "training_setA" / "p000002.psv"
    path.write_text(edit(path.read_text()))
    with pytest.raises(DataError, match=rf"p000002\.psv.*{message}"):
        physionet2019(folder)


def test_blocks_of_records_join_up(folder, monkeypatch):
    whole = physionet2019(folder, window="all")
    monkeypatch.setattr(challenge2019, "RECORDS_AT_ONCE", 4)
    joined = physionet2019(folder, window="all")
    assert joined.to_frame().equals(whole.to_frame()) and joined.labels.equals(whole.labels)


def test_real_counts(data_folder):
    cohort = physionet2019(data_folder / "physionet2019")
    assert (len(cohort), cohort.labels.sum()) == (15596, 965)
    assert len(cohort) + sum(cohort.notes.values()) == 20336


def test_timed_sepsis_is_six_hours_after_the_label_turns_on(folder):
    write(folder / "training_setA" / "p000007.psv", 2, 10, 0)
    cohort = physionet2019(folder, timed=True)
    assert cohort.onsets["time"].tolist() == [float("inf"), 31, 30, float("inf"), 41, 57, 8]
    assert cohort.strata.tolist() == [0, 1, 1, 0, 1, 1, 1] and cohort.window is None
    assert cohort.to_frame().groupby("stay")["time"].max().tolist() == [30, 30, 29, 24, 40, 56, 7]
    assert cohort.notes == {"onsets that may be earlier, as SepsisLabel is on from the first row": 1}
    early = physionet2019(folder, window="24h", timed=True)
    assert early.onsets.equals(cohort.onsets.drop("p000005")) and early.lengths.max() == 24
    with pytest.raises(SettingError, match="every horizon"):
        physionet2019(folder, window="24h", horizon="6h", timed=True)


def test_real_timed_counts(data_folder):
    cohort = physionet2019(data_folder / "physionet2019", timed=True)
    assert (len(cohort), cohort.strata.sum()) == (20336, 1790) and not cohort.describe().flags
