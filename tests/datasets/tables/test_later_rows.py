"""Nothing is read as known before it was."""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from pyro_ehr import datasets
from pyro_ehr.data.outcome_names import is_outcome
from pyro_ehr.errors import DataError

OUTCOMES = """unitdischargestatus hospitaldischargeoffset actualicumortality actualhospitallos expired_flag ICULOS
hospital_expire_flag PatientExpired diedinhospital dead_30d mort_icu losdays dischtime icureadmit sepsislabel dod_hosp
actualventdays duration_of_stay hospdead vitalstatus Décès Entlassdatum time_to_event 28DaySurvival"""
ORDINARY = """Dead space,deadspace,Expired CO2,Expired tidal volume,Losartan,blood_loss,Labetalol,Wound discharge
Target temperature,Pre-admission intake,Temperature admission,myocardischemia,Survivin,pre_icu_los_days,Saliva,Dodecanol
Mental status,Closure time,Time to peak,Cluster bed,studied,Amortisation,Lactulose,todays_weight,Smoking status"""


def test_names_of_outcomes_are_told_from_clinical_ones():
    assert [name for name in OUTCOMES.split() if not is_outcome(name)] == []
    assert [name for name in ORDINARY.replace("\n", ",").split(",") if is_outcome(name)] == []


def test_a_category_that_tells_who_died_is_no_covariate(read, write):
    stays = write("stay,went,sex\n1,Expired,F\n2,Home,M\n", "stays.csv")
    assert list(read("stay,time,HR\n1,1,80\n2,1,90\n", static=stays).static) == ["sex"]


def test_a_static_value_is_not_taken_from_a_late_row(read):
    sofa = read("stay,time,HR,SOFA\n1,100,80,14\n2,5,70,3\n", static="SOFA", window=48).static["SOFA"]
    np.testing.assert_array_equal(sofa, [np.nan, 3])
    changing = "stay,time,HR,SOFA\n1,30,80,14\n2,0.5,70,3\n2,20,70,9\n"
    np.testing.assert_array_equal(read(changing, static="SOFA", window=48).static["SOFA"], [np.nan, 3])
    long = "stay,time,feature,value\n1,100,SOFA,14\n2,0,SOFA,3\n2,1,HR,70\n"
    np.testing.assert_array_equal(read(long, static="SOFA", window=48).static["SOFA"], [np.nan, 3])


def test_a_value_that_every_stay_repeats_holds_whenever_its_rows_are():
    stay = np.repeat(np.arange(30), 2)
    events = pd.DataFrame({"stay": stay, "time": 3 * stay + np.tile([1, 2], 30), "HR": 80, "age": 40 + stay})
    assert datasets.read_table(events, static="age", window=48).static["age"].tolist() == list(range(40, 70))


def test_a_static_table_with_late_rows_is_refused(read, write):
    text, stays = "stay,time,HR\n1,1,80\n2,1,90\n", write("stay,time,SOFA\n1,100,14\n2,0,3\n", "stays.csv")
    with pytest.raises(DataError, match=r"stay 1 is later than its start.*drop=\['time'\]"):
        read(text, static=stays, window=48)
    assert read(text, static=stays, window=48, drop="time").static.to_dict("list") == {"SOFA": [14, 3]}


@pytest.mark.parametrize("clocks", [("22:00", "02:00"), ("22", "2"), ("2200", "0200")])
@pytest.mark.parametrize("header", ["Sample date", "Entnahme"])
def test_times_of_day_beside_any_column_of_dates(read, header, clocks):
    text = f"stay,born,{header},time,x\n1,1950-01-01,2021-03-14,{clocks[0]},1\n1,1950-01-01,2021-03-15,{clocks[1]},2\n"
    with pytest.raises(DataError, match=rf"time=\['{header}', 'time'\]"):
        read(text)
    assert read(text, time=[header, "time"]).measurements.time.tolist() == [0, 4]


def test_durations_beside_dates(read):
    assert read("stay,in,time,x\n1,2021-03-14 20:00,02:30,1\n", start="in").measurements.time.tolist() == [2.5]
    assert read("stay,date,time,x\n1,2021-03-14,02:30,1\n", time_unit="h").measurements.time.tolist() == [2.5]
    assert read("stay,date,time,x\n1,2021-03-14,2,1\n1,2021-03-15,30,2\n").measurements.time.tolist() == [2, 30]
    with pytest.raises(DataError, match=r"column 'out'.*join it to 'Left on'"):
        read("stay,time,x,Left on,out\n1,2,1,2021-03-20,11:00\n", end="out")


@pytest.mark.parametrize("bare", ["2021-03-15", "15.03.2021"])
def test_a_bare_date_among_times_is_the_end_of_its_day(read, bare):
    rows = ["1,2021-03-14 08:00,1,2021-03-20 12:00", f"1,{bare},2,2021-03-20 12:00", f"2,2021-03-15 00:00,3,{bare}"]
    cohort = read("stay,time,x,out,in\n" + "".join(f"{row},2021-03-14 06:00\n" for row in rows), start="in", end="out")
    assert (cohort.measurements.time.tolist(), cohort.lengths.tolist()) == ([2, 42, 18], [150, 42])


def hours_of(times):
    events = pd.DataFrame({"stay": 1, "time": times, "x": range(len(times)), "in": "2021-03-13 12:00"})
    return datasets.read_table(events, start="in").measurements.time.tolist()


def test_dates_that_were_filled_in_with_midnight():
    days = [datetime(2021, 3, day) for day in range(14, 19)]
    assert hours_of(days[:1]) == [36]
    assert hours_of([datetime(2021, 3, 13, 13), *days]) == [1, 36, 60, 84, 108, 132]


def test_a_true_midnight_stays_where_it_is():
    hourly = [datetime(2021, 3, 13, 12) + timedelta(hours=hour) for hour in range(100)]
    assert hours_of(hourly) == hours_of([str(time).removesuffix(" 00:00:00") for time in hourly]) == list(range(100))
