import numpy as np
import pandas as pd
import pytest
from hypothesis import given as for_any
from hypothesis import settings
from hypothesis import strategies as st

from pyro_ehr import datasets
from pyro_ehr.errors import DataError, LimitError, SettingError

EVENTS = "stay,time,HR\n1,1,80\n1,30,85\n2,2,90\n2,5,95\n"
ONE_STAY = {"stay": [1], "time": [1], "HR": [80]}
quick = settings(max_examples=30, derandomize=True, deadline=None, database=None)
# Minutes: a start, and how long it runs.
episodes = st.lists(st.tuples(st.integers(-200, 700), st.integers(0, 400)), min_size=1, max_size=4)


def given(cohort):
    return cohort.treatments.to_frame("treatment", cohort.stays).iloc[:, :3].to_numpy().tolist()


def test_static_and_treatments_as_rows_of_a_long_table(read):
    text = "stay,time,feature,value\n1,,Age,>89\n1,1,HR,80\n1,2,vent,yes\n1,3,vent,no\n"
    cohort = read(text, static="Age", treatments=["Vent"])
    assert (cohort.features, cohort.static["Age"].tolist(), given(cohort)) == (["HR"], [89], [["1", 2.0, "Vent"]])


@pytest.mark.parametrize(
    "text",
    [
        "stay,time,treatment\n2,3,heparin\n",
        "stay,time,treatment,dose\n2,3,heparin,5000\n2,4,heparin,0\n",
        "stay,time,heparin\n2,3,Y\n1,1,N\n1,2,\n9,1,Y\n",
    ],
)
def test_tables_of_treatments(read, write, text):
    assert given(read(EVENTS, treatments=write(text, "drugs.csv"))) == [["2", 3.0, "heparin"]]


def test_spellings_of_a_treatment_are_one(read, write):
    drugs = write("stay,time,treatment\n1,1,Heparin\n1,2,HEPARIN\n2,1,Heparin\n2,2,insulin\n2,3,Insulin\n", "a.csv")
    assert [row[2] for row in given(read(EVENTS, treatments=drugs))] == ["Heparin"] * 3 + ["insulin"] * 2


def test_a_treatment_that_never_has_a_dose_needs_none(read, write):
    drugs = write("stay,time,treatment,dose\n1,1,vent,\n1,2,heparin,\n1,3,heparin,5\n", "drugs.csv")
    assert given(read(EVENTS, treatments=drugs)) == [["1", 1, "vent"], ["1", 3, "heparin"]]


def test_a_table_of_no_treatments(read, write):
    assert given(read(EVENTS, treatments=write("stay,time,treatment\n", "drugs.csv"))) == []


def running(minutes):
    start, stop = np.array(minutes, float).T / 60
    table = {"stay": [1] * len(start), "time": start, "stop": stop, "treatment": ["drug"] * len(start)}
    return datasets.read_table(ONE_STAY | {"out": [10]}, end="out", treatments=table, treatment_stop="stop")


@quick
@for_any(episodes, st.sampled_from([15, 20, 60, 120]))
def test_a_step_is_marked_if_an_episode_touches_it(drawn, step):
    minutes = [(start, start + length) for start, length in drawn]
    expected = [
        any(start <= end and (stop > end - step or stop == end - step == 0) for start, stop in minutes)
        for end in range(step, 601, step)
    ]
    assert (running(minutes).to_xarray(f"{step}min")["given"][0, :, 0] == 1).values.tolist() == expected


@quick
@for_any(episodes, st.integers(1, 599))
def test_nothing_before_a_stop_tells_of_it(drawn, now):
    minutes = [(start, start + length) for start, length in drawn]
    known = [(start, stop if stop <= now else np.nan) for start, stop in minutes]
    assert given(running(minutes).until(now / 60)) == given(running(known).until(now / 60))


def test_a_hospitals_table_of_orders(read, write):
    events = "stay,time,in,out,HR\n1,03/14/2021 09:00,03/14/2021 08:00,03/14/2021 10:00,80\n"
    orders = write(
        "stay,Order,Begun,Stopped,Dose\n"
        "1,from before,03/13/2021 23:00,03/14/2021 08:20,5\n"
        "1,over before,03/13/2021 22:00,03/13/2021 23:00,5\n"
        "1,no dose or stop,03/14/2021 09:40,,\n"
        "1,far stop,03/14/2021 09:45,12/31/9999 00:00,5\n"
        "1,paused,03/14/2021 09:00,03/14/2021 09:30,0\n"
        "1,backwards,03/14/2021 09:00,03/14/2021 08:00,5\n",
        "orders.csv",
    )
    columns = {"treatment": "Order", "treatment_start": "Begun", "treatment_stop": "Stopped"}
    cohort = read(events, start="in", end="out", treatments=orders, **columns)
    minutes = pd.DataFrame(given(cohort)).groupby(2)[1].agg(lambda hours: [round(60 * hour) for hour in hours])
    assert minutes.to_dict() == {
        "from before": [0, 15, 20],
        "no dose or stop": [100, 105, 120],
        "far stop": [105, 120],
        "backwards": [60],
    }
    assert cohort.notes == {
        "treatments with no stop, taken as still running": 1,
        "treatments that stop before they start, taken as given once": 1,
        "treatments before the start of their stay": 1,
    }


@pytest.mark.parametrize(("dose", "marks"), [(" ", 2), ("NULL", 2), ("n/a", 2), ("0,0", 0), ("held", 0)])
def test_an_episode_needs_no_dose(read, write, dose, marks):
    orders = write(f"stay;time;stop;treatment;dose\n1;1;1,25;vent;{dose}\n", "orders.csv")
    assert len(given(read(EVENTS, treatments=orders, treatment_stop="stop", missing="held"))) == marks


def test_a_stop_does_not_lengthen_a_stay(read, write):
    orders = write("stay,time,stop,vent\n1,29.5,1e9,yes\n2,6,,yes\n2,1,2,no\n", "orders.csv")
    cohort = read(EVENTS, treatments=orders, treatment_stop="stop")
    assert ([row[1] for row in given(cohort)], cohort.lengths.tolist()) == ([29.5, 29.75, 30, 6], [30, 6])


def test_a_mistyped_end_is_refused_before_an_open_episode_fills_it():
    orders = {"stay": [1], "time": [1], "stop": [np.nan], "treatment": ["vent"]}
    with pytest.raises(LimitError, match="stay 1 is"):
        datasets.read_table(ONE_STAY | {"out": [1e12]}, end="out", treatments=orders, treatment_stop="stop")


def test_a_table_of_no_episodes(read, write):
    assert given(read(EVENTS, treatments=write("stay,time,stop,treatment\n", "a.csv"), treatment_stop="stop")) == []


def test_errors_name_the_argument_for_a_table_of_treatments(read, write):
    orders = write("stay,begun,drug\n1,1,heparin\n", "orders.csv")
    with pytest.raises(DataError, match=r"no column 'time'.*treatment_start="):
        read(EVENTS, treatments=orders)
    with pytest.raises(DataError, match=r"'heparin' is not.*treatment="):
        read(EVENTS, treatments=orders, treatment_start="begun")
    with pytest.raises(SettingError, match="a table in treatments="):
        read(EVENTS, treatment_stop="stop")
