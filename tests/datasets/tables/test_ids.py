"""Which rows make up a stay."""

import pandas as pd
import pytest

from pyro_ehr import datasets
from pyro_ehr.errors import DataError


def by_stay(cohort):
    return cohort.to_frame().groupby("stay")["value"].agg(list).to_dict()


def test_spellings_of_an_id_are_one_stay(read, write):
    text = "stay,time,HR,mrn\n1,1,70,p1\n1.0,2,71,P1\na1,1,80,P1\nA1,2,81,p1\n"
    cohort = read(text, labels=write("stay,label\n1.00,1\na1,0\n", "labels.csv"), window=9)
    assert by_stay(cohort) == {"1": [70, 71], "A1": [80, 81]}
    assert (cohort.labels.tolist(), cohort.patients.tolist()) == ([1, 0], ["P1", "P1"])
    assert read("stay,time,HR\n7.0,1,70\n7.1,1,70\n").stays.tolist() == ["7", "7.1"]


def test_ids_that_a_table_of_stays_tells_apart(read, write):
    text, labels = "stay,time,HR\na1,1,80\nA1,2,81\n", write("stay,label\na1,0\nA1,0\n", "labels.csv")
    with pytest.raises(DataError, match=r"'a1' and 'A1' each have a row.*keep=\['stay'\]"):
        read(text, labels=labels, window=9)
    assert by_stay(read(text, labels=labels, window=9, keep="stay")) == {"A1": [81], "a1": [80]}


def test_a_table_that_lost_some_leading_zeros(read, write):
    with pytest.raises(DataError, match="it has '99' and the events have '099'"):
        read("stay,time,HR\n099,1,80\n100,1,81\n", static=write("stay,age\n99,70\n100,60\n", "stays.csv"))


@pytest.mark.parametrize(("header", "options"), [("person_id", {}), ("PatNr", {}), ("who", {"patient": "who"})])
def test_rows_with_no_stay_never_go_to_another_patient(read, header, options):
    text = f"stay,{header},time,HR\nv1,A,1,70\n,B,2,140\nv2,C,1,60\n,C,4,160\n"
    cohort = read(text, **options)
    assert (by_stay(cohort), cohort.notes) == ({"v1": [70], "v2": [60]}, {"rows with no stay id in events": 2})
    assert by_stay(read(text.replace("B", "A"), **options)) == {"v1": [70, 140], "v2": [60, 160]}


@pytest.mark.parametrize("extra", [pd.Timestamp("2020-01-01"), pd.Timestamp("2020-01-01").date(), pd.Timedelta(1)])
def test_typed_columns_beside_a_stay_with_no_measurement(extra):
    events = pd.DataFrame({"stay": [1, 2], "time": pd.Timestamp("2020-01-01 10:00"), "HR": [70, 80]})
    stays = pd.DataFrame({"stay": [1, 2, 3], "label": 0, "in": pd.Timestamp("2020-01-01 08:00"), "extra": extra})
    cohort = datasets.read_table(events, labels=stays, start="in", window=12)
    assert (cohort.measurements.time.tolist(), cohort.notes["rows for unknown stays in labels"]) == ([2, 2], 1)
