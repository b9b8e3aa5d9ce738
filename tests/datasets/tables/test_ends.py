"""How long each stay lasts, and records whose end tells their label."""

import tarfile

import numpy as np
import pandas as pd
import pytest

from pyro_ehr import datasets
from pyro_ehr.errors import DataError, LimitError

STAYS = 400
DIED = np.arange(STAYS) % 4 == 0


def records(ends, every=4.0, until=48):
    every = np.broadcast_to(every, STAYS)
    rows = [(stay, time, 80.0) for stay in range(STAYS) for time in np.arange(1, min(ends[stay], until), every[stay])]
    return pd.DataFrame(rows, columns=["stay", "time", "HR"]), pd.DataFrame({"stay": range(STAYS), "label": DIED})


def ending_early(deaths, survivors):
    rng = np.random.default_rng(0)
    return np.where(rng.random(STAYS) < np.where(DIED, deaths, survivors), rng.uniform(6, 30, STAYS), 100)


@pytest.mark.parametrize(("deaths", "survivors"), [(0.5, 0), (0.15, 0), (0, 0.3), (0.6, 0.15), (0.2, 0.9)])
def test_silence_that_tells_the_label_asks_for_the_end(deaths, survivors):
    ends = ending_early(deaths, survivors)
    events, stays = records(ends)
    with pytest.raises(DataError, match=r"fall silent before hour 48.*end="):
        datasets.read_table(events, labels=stays, window=48)
    cohort = datasets.read_table(events, labels=stays.assign(out=ends), end="out", window=48)
    np.testing.assert_array_equal(cohort.lengths, ends.clip(max=48))


def test_ends_that_are_empty_for_the_dead_are_no_way_round():
    ends = ending_early(0.5, 0)
    events, stays = records(ends)
    with pytest.raises(DataError, match="fill in their 'out'"):
        datasets.read_table(events, labels=stays.assign(out=np.where(DIED, np.nan, ends)), end="out", window=48)


def test_other_silence_is_no_alarm():
    resumed, stays = records(ending_early(0.5, 0))
    resumed = pd.concat([resumed, stays.assign(time=60, HR=80.0).drop(columns="label")])
    sparser_if_well = records(np.full(STAYS, 100), np.where(DIED, 2, 24))[0]
    for events in (records(ending_early(0.3, 0.3))[0], sparser_if_well, resumed):
        assert (datasets.read_table(events, labels=stays, window=48).lengths == 48).all()


def members(path, suffix):
    with tarfile.open(path) as archive:
        for member in archive:
            if member.name.endswith(suffix):
                yield member.name[-10:-4], archive.extractfile(member).read().decode().splitlines()


def test_physionet_2012_as_a_plain_table_is_no_alarm(data_folder, read):
    files = members(data_folder / "physionet2012" / "set-a.tar.gz", ".txt")
    text = "stay,time,feature,value\n" + "".join(f"{stay},{line}\n" for stay, lines in files for line in lines[1:])
    labels = {"labels": data_folder / "physionet2012" / "Outcomes-a.txt", "label": "In-hospital_death"}
    cohort = read(text, **labels, rename={"RecordID": "stay"}, drop="stay", window=48)
    assert (cohort.labels.count(), cohort.labels.sum()) == (4000, 554)


def test_physionet_2019_as_a_plain_table_is_no_alarm(data_folder):
    files = members(data_folder / "physionet2019" / "training_setB.tar.xz", ".psv")
    rows = [(stay, line.partition("|")[0], *line.rsplit("|", 2)[1:]) for stay, lines in files for line in lines[1:]]
    table = pd.DataFrame(rows, columns=["stay", "HR", "time", "label"])
    for window in (12, 24, 48):
        assert datasets.read_table(table, two_labels="any", window=window).labels.count() == 10_000


def test_a_stay_with_no_label_and_no_end_lasts_up_to_its_last_record(read, write):
    text = "stay,time,HR,label,out\n1,8,80,,\n2,8,80,0,\n3,8,80,,\n3,70,80,,\n4,8,80,,20\n5,8,80,,\n"
    drugs = write("stay,time,stop,treatment\n1,7.5,,vent\n5,9,9,heparin\n", "drugs.csv")
    cohort = read(text, end="out", window=48, treatments=drugs, treatment_stop="stop")
    assert cohort.lengths.tolist() == [8, 48, 48, 20, 9]
    assert cohort.treatments.time.tolist() == [7.5, 7.75, 8, 9]
    assert read(text, label=None, drop="out", window=48).lengths.tolist() == [8, 8, 48, 8, 8]


def test_a_stay_that_cannot_be_timed_is_left_out(read):
    text = "stay,time,HR,in,out,label\n1,12,80,10,9,1\n2,12,70,10,40,0\n3,12,60,,40,1\n4,12,50,11,40,1\n"
    cohort = read(text, start="in", end="out", window=24)
    assert cohort.to_frame()[["stay", "time"]].to_numpy().tolist() == [["2", 2], ["4", 1]]
    assert cohort.labels.to_dict() == {"2": 0, "4": 1}
    assert cohort.notes["stays that end before they start, left out"] == 1
    assert cohort.notes["stays with no start, left out"] == 1
    with pytest.raises(DataError, match=r"column 'in': 3 of 4 are stays that end before they start.*end="):
        read(text.replace(",10,9,", ",8,9,"), start="out", end="in", window=24)


@pytest.mark.parametrize(("times", "unit"), [([0, 180, 2500], "d"), ([0, 0.5, 12], "years")])
def test_a_window_cuts_years_of_follow_up(times, unit):
    visits = {"stay": [1] * 3, "time": times, "bili": [1, 2, 3], "seen": [times[-1]] * 3}
    cohort = datasets.read_table(visits, time_unit=unit, end="seen", window="1y")
    assert (cohort.measurements.value.tolist(), cohort.lengths.tolist()) == ([1, 2], [8766])
    with pytest.raises(LimitError, match="window="):
        datasets.read_table(visits, time_unit=unit, end="seen")


def test_dated_follow_up_is_told_from_a_mistyped_year():
    def read(*days):
        return datasets.read_table({"stay": [1] * 3, "time": days, "bili": [1, 2, 3]}, window="30d")

    assert read("2012-03-01", "2012-03-03", "2021-03-01").measurements.time.tolist() == [0, 48]
    with pytest.raises(LimitError, match=r"column 'time': stay 1 is 9\.0 years long; mend the mistyped date"):
        read("2012-03-01", "2021-03-02", "2021-03-03")


def test_a_date_that_stands_for_no_end_can_be_listed_as_missing(read):
    text = "stay,time,HR,out\n1,2021-03-01 10:00,80,9999-12-31\n1,2021-03-01 12:00,80,9999-12-31\n"
    with pytest.raises(LimitError, match=r"column 'out'.*missing="):
        read(text, end="out", window=48)
    assert read(text, end="out", window=48, missing="9999-12-31").lengths.tolist() == [2]
