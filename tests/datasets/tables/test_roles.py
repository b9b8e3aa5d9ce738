import numpy as np
import pandas as pd
import pytest

from pyro_ehr import datasets
from pyro_ehr.errors import DataError, SettingError

EVENTS = "stay,time,HR\n1,1,80\n1,30,85\n2,2,90\n2,5,95\n"


def test_labels_need_a_window(read):
    text = "stay,time,HR,label\n1,1,80,Yes\n1,30,85,\n2,2,90,0.0\n3,2,70,\n"
    with pytest.raises(SettingError, match="window="):
        read(text)
    np.testing.assert_array_equal(read(text, window="24h").labels, [1, 0, np.nan])
    assert len(read(text, window="all").measurements) == 4
    unlabelled = read(text, label=None)
    assert (unlabelled.labels.count(), unlabelled.features) == (0, ["HR"])


def test_only_the_default_label_column_may_be_absent(read):
    assert read(EVENTS).labels.count() == 0
    with pytest.raises(DataError, match=r"no column 'died'.*label=None"):
        read(EVENTS, label="died", window=24)


def test_labels_in_words(read):
    text = "stay,time,HR,label\n1,1,80,Died\n2,2,90,home\n3,2,90,2\n"
    with pytest.raises(DataError, match=r"column 'label': 'Died'.*\{'Died': 0\} for no event.*\{'Died': 1\} for the"):
        read(text, window=9)
    cohort = read(text, window=9, label_values={"died": 1, "Home": 0, 2: None})
    np.testing.assert_array_equal(cohort.labels, [1, 0, np.nan])


def test_two_labels_for_one_stay(read):
    text = "stay,time,HR,label\nA,1,80,0\nA,2,85,1\nB,2,90,0\n"
    with pytest.raises(DataError, match=r"events\.csv, column 'label': stay A has both '0' and '1'.*two_labels="):
        read(text, window=9)
    assert read(text, window=9, two_labels="any").labels.tolist() == [1, 0]
    np.testing.assert_array_equal(read(text, window=9, two_labels="unlabelled").labels, [np.nan, 0])


def test_labels_from_elsewhere_join_by_id(read, write):
    series = pd.Series([0, 1, 1], [2, 1, 9])
    file = write("Stay;Died\n2;no\n1;yes\n9;yes\n", "labels.csv")
    for labels in (file, str(file), series, series.to_dict(), series.rename_axis("stay").reset_index(name="label")):
        cohort = read(EVENTS, labels=labels, window=24)
        assert cohort.labels.to_dict() == {"1": 1, "2": 0}
        assert cohort.notes["rows for unknown stays in labels"] == 1


@pytest.mark.parametrize(("text", "message"), [("stay,label\n001,1\n", "none of its ids"), ("stay,label\n", "no rows")])
def test_labels_that_match_no_stay_are_an_error(read, write, text, message):
    with pytest.raises(DataError, match=message):
        read(EVENTS, labels=write(text, "labels.csv"), window=24)


def test_nothing_after_the_window_changes_a_labelled_cohort(read):
    options = {"window": "24h", "labels": {1: 0, 2: 1}}
    whole, cut = read(EVENTS, **options), read(EVENTS.replace("1,30,85\n", ""), **options)
    pd.testing.assert_frame_equal(whole.to_frame(), cut.to_frame())
    assert whole.lengths.tolist() == cut.lengths.tolist() == [24, 24]
    assert whole.notes == {"measurements after the window": 1}
    assert read(EVENTS).lengths.tolist() == [30, 5]


def test_start_end_and_patient_from_a_table_of_stays(read, write):
    events = "stay,time,HR\n" + "".join(f"{s},2021-03-01 {h}:00,{h}\n" for s in (1, 2) for h in (10, 12, 20))
    stays = write(
        "stay,who,in,out,label,age\n1,A,2021-03-01 11:00,2021-03-01 15:00,1,70\n2,A,2021-03-01 09:00,,0,71\n", "s.csv"
    )
    cohort = read(events, labels=stays, static=stays, start="in", end="out", patient="who", window=24)
    assert cohort.to_frame()["time"].tolist() == [1, 1, 3, 11]
    assert (cohort.lengths.tolist(), cohort.patients.tolist()) == ([4, 24], ["A", "A"])
    assert cohort.static.to_dict("list") == {"age": [70, 71]}
    assert cohort.notes["measurements before the start of their stay"] == 1
    assert cohort.notes["measurements after the end of their stay"] == 1


def test_a_patient_column_is_used_unasked(read):
    cohort = read("stay,Patient_ID,time,HR\n1,7,1,80\n2,7,1,90\n")
    assert (cohort.patients.tolist(), cohort.features) == (["7", "7"], ["HR"])


@pytest.fixture
def wide():
    rng = np.random.default_rng(0)
    stay = np.repeat(np.arange(30), 3)
    time, label = np.tile([1, 2, 3], 30), stay % 2
    return pd.DataFrame({"stay": stay, "time": time, "label": label, "HR": rng.normal(80, 9, 90), "FiO2": 21})


def test_a_wide_table_lets_in_nothing_that_is_known_later(wide):
    later = {
        "InHospitalDeath": wide["label"],
        "hours_to_discharge": 50 - wide["time"],
        "left": pd.Timestamp("2021-03-01") + pd.to_timedelta(wide["stay"], "D"),
        "bill": wide["stay"] * 10,
        "result": (wide["label"] + 1).where(wide["time"] == 3),
        "row_id": range(90),
        "went": "home",
    }
    table = wide.assign(**later, **{"Dead space": wide["HR"]})
    cohort = datasets.read_table(table, window=3)
    assert cohort.features == ["Dead space", "FiO2", "HR"]
    assert all(any(repr(name) in reason for reason in cohort.notes) for name in later)
    assert "bill" in datasets.read_table(table, window=3, keep="bill").features


def test_a_static_table_lets_in_nothing_that_is_known_later(wide):
    stay = np.arange(30)
    safe = {"age": 40.0 + stay, "sex": np.where(stay < 15, "F", "M")}
    later = {"ICU_LOS": stay, "went": np.where(stay % 2, "morgue", "home"), "name": [f"n{s}" for s in stay]}
    cohort = datasets.read_table(wide, static=pd.DataFrame({"stay": stay} | safe | later), window=3)
    assert cohort.static.to_dict("list") == {name: column.tolist() for name, column in safe.items()}


def test_a_long_table_lets_in_no_outcome_rows(read):
    cohort = read("stay,time,feature,value\n1,1,HR,80\n1,0,In-hospital_death,1\n")
    assert cohort.features == ["HR"]


@pytest.mark.parametrize("role", ["features", "static", "treatments"])
def test_the_label_cannot_be_named_as_an_input(wide, role):
    with pytest.raises(SettingError, match=f"both label= and {role}="):
        datasets.read_table(wide, window=3, **{role: ["Label"]})


def test_static_is_what_was_known_at_the_start(read):
    text = "stay,time,HR,kg,ward,sex\n1,9,85,75,007,male\n1,1,80,70,007,Male\n2,1,90,,12,Male\n2,9,95,60,12,Male\n"
    cohort = read(text, static=["kg", "ward", "sex"])
    np.testing.assert_array_equal(cohort.static["kg"], [70, np.nan])
    assert cohort.static[["ward", "sex"]].to_numpy().tolist() == [["007", "Male"], ["12", "Male"]]
    assert cohort.notes == {"values of the static 'kg' that were not known at the start": 2}


def test_two_spellings_of_a_feature(read):
    text = "id,time,feature,value\n1,1,HR,80\n1,2,hr,90\n1,2,K,4\n"
    with pytest.raises(DataError, match=r"rename=\{'hr': 'HR'\}"):
        read(text, stay="id")
    assert read(text, rename={"id": "stay", "hr": "HR"}).to_frame()["feature"].tolist() == ["HR", "HR", "K"]
    assert read(text, stay="id", features=["hr", "HR"]).to_frame()["feature"].tolist() == ["HR", "hr"]
    assert read(text, stay="id", features=["Hr"]).notes == {"rows of features that are not in features=": 1}


def test_all_clashing_features_are_named_at_once(read):
    text = "stay,time,feature,value\n1,1,HR,80\n1,2,hr,90\n1,2,K,4\n1,3,k,5\n"
    with pytest.raises(DataError, match=r"rename=\{'hr': 'HR', 'k': 'K'\}"):
        read(text)
    assert read(text, rename={"hr": "HR", "k": "K"}).features == ["HR", "K"]


def test_bins_made_by_pandas_are_categories(wide):
    cohort = datasets.read_table(wide.assign(age=pd.cut(wide["stay"], [-1, 0, 99])), static="age", window=3)
    assert cohort.static["age"].tolist()[:2] == ["(-1, 0]", "(0, 99]"]


def test_yes_and_no_in_other_words(read):
    cohort = read("stay,time,PCR,HR,label\n1,1,Positive,80,ja\n2,1,negative,90,Nein.\n", window=9)
    assert cohort.labels.tolist() == [1, 0]
    assert cohort.to_frame().query("feature == 'PCR'")["value"].tolist() == [1, 0]


def test_dropped_names_are_left_out_of_every_table_and_may_be_absent(read, write):
    cohort = read(
        "stay,time,feature,value\n1,1,HR,80\n1,1,K,4\n",
        static=write("stay,age,moved\n1,70,1\n", "stays.csv"),
        treatments=write("stay,time,treatment\n1,1,heparin\n1,2,morphine\n", "drugs.csv"),
        drop=["k", "moved", "Morphine", "absent"],
        keep=["K"],
    )
    assert (cohort.features, list(cohort.static), cohort.treatments.names) == (["HR"], ["age"], ("heparin",))
    assert cohort.notes["cells of 'moved' not used (left out as asked)"] == 1


def test_unused_columns_are_named(read):
    cohort = read("stay,time,feature,value,flag,by\n1,1,HR,80,H,A\n")
    assert cohort.notes == {"unused columns in events ('by', 'flag')": 2}


def test_a_list_of_tables_is_refused_as_such(read, write):
    with pytest.raises(SettingError, match="one table on its own"):
        read(EVENTS, treatments=[write("stay,time,treatment\n", name) for name in ("a.csv", "b.csv")])


def test_repeated_rows_count_once(read):
    rows = ["1,1,HR,80", "1,1,K,80", "1,1,HR,81", "1,1,HR,80.0", "1,2,HR,80", "2,2,HR,80", "1,1,HR,80"]
    cohort = read("\n".join(["stay,time,feature,value", *rows]))
    assert cohort.to_frame()["value"].tolist() == [80, 81, 80, 80, 80]
    assert cohort.notes == {"measurements that repeat another's time and value": 2}


def test_a_feature_with_no_number_is_left_out_unless_it_is_listed(read):
    text = "stay,time,feature,value\n1,1,Colour,amber\n1,1,HR,80\n"
    assert read(text).to_frame()["feature"].tolist() == read(text).features == ["HR"]
    assert read(text, features=["Colour", "HR"]).features == ["Colour", "HR"]


def test_the_population_names_the_start_and_the_outcome(read):
    text = "stay,time,in,HR,Died\n1,5,4,80,1\n2,5,3,90,0\n3,5,3,90,\n"
    assert read(text, start="in", label="died", window=9).population == (
        "Stays from a table of 3, timed from 'in'; the outcome is 'Died', in 1 of 2 labelled stays."
    )
    assert read(EVENTS).population == "Stays from a table of 2, timed from their hour 0."
