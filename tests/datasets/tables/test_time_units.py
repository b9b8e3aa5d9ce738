"""What plain numbers count, and from when."""

import numpy as np
import pytest

from pyro_ehr import datasets
from pyro_ehr.errors import DataError


@pytest.mark.parametrize(
    ("header", "hours"),
    [("minutes", 0.5), ("time_min", 0.5), ("Day", 720), ("t (s)", 1 / 120), ("min_time", 30), ("time_y", 30)],
)
def test_a_name_gives_the_unit_unless_the_argument_does(read, header, hours):
    text = f"stay,{header},x\n1,30,1\n"
    assert read(text, time=header).measurements.time.tolist() == [pytest.approx(hours)]
    assert read(text, time=header, time_unit="h").measurements.time.tolist() == [30]


def test_an_end_has_its_own_unit_or_else_that_of_the_times(read):
    assert read("stay,time,x,LOS_days\n1,30,1,2\n", end="LOS_days", time_unit="min").lengths.tolist() == [48]
    assert read("stay,minutes,x,out\n1,30,1,120\n", time="minutes", end="out").lengths.tolist() == [2]


@pytest.mark.parametrize(("unit", "per_hour"), [("min", 60), ("d", 1 / 24)])
def test_numbers_that_cannot_be_hours_ask_for_their_unit(unit, per_hour):
    events = {"stay": [1] * 48, "time": np.arange(48) * per_hour, "x": range(48)}
    with pytest.raises(DataError, match=f"time_unit='{unit}'"):
        datasets.read_table(events, window=48)
    np.testing.assert_allclose(datasets.read_table(events, window=48, time_unit=unit).measurements.time, range(48))
    assert datasets.read_table(events, time_unit="h").measurements.time[1] == per_hour


def test_a_cohort_says_what_its_hour_0_is(read):
    dated, hours = "stay,time,x,in\n1,2021-03-14 08:00,1,2021-03-14 06:00\n", "stay,time,x,in\n1,8,1,6\n"
    assert (read(dated).origin, read(dated, start="in").origin) == ("first record", "start")
    assert (read(hours).origin, read(hours, start="in").origin) == ("", "start")
