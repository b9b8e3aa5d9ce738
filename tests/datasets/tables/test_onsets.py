"""Outcomes in time from a table."""

import numpy as np
import pandas as pd
import pytest

from pyro_ehr import datasets
from pyro_ehr.datasets.challenge2019 import COLUMNS, FEATURES
from pyro_ehr.errors import DataError, SettingError

SEPSIS = {"sepsis": "Onset"}
DATED = """stay,time,HR
a,2021-03-14 08:00,80
a,2021-03-15 01:00,90
a,2021-03-15 20:00,130
b,2021-03-14 10:00,70
b,2021-03-16 10:00,75
"""


def outcomes(cohort):
    """By stay, its event or None, and the hour of that or of censoring."""
    return {stay: (None if pd.isna(event) else event, time) for stay, event, time in cohort.onsets.itertuples()}


def times(cohort, stay):
    return sorted(set(cohort.to_frame().query("stay == @stay")["time"]))


def hourly(stays=3, hours=6):
    index = pd.MultiIndex.from_product([range(stays), range(1, hours + 1)], names=["stay", "time"])
    return pd.DataFrame({"HR": 60.0 + np.arange(len(index)) % 37}, index).reset_index()


def by_stay(**columns):
    return pd.DataFrame(columns).rename_axis("stay").reset_index()


def dated(read, onset, **options):
    stays = pd.DataFrame(
        {"stay": ["a", "b"], "In": "2021-03-14 06:00", "Out": "2021-03-17 06:00", "Onset": [onset, None]}
    )
    return read(DATED, labels=stays, start="In", end="Out", onsets=SEPSIS, **options)


def test_a_time_ends_the_record_and_the_end_censors(read):
    cohort = dated(read, "2021-03-15 20:00")
    assert outcomes(cohort) == {"a": ("sepsis", 38), "b": (None, 72)}
    assert cohort.lengths.tolist() == [38, 72]
    assert times(cohort, "a") == [2, 19]
    assert (cohort.inputs, cohort.window, cohort.labels.count()) == (["HR"], None, 0)
    assert cohort.notes == {"rows at or after an onset in events": 1}


def test_a_placeholder_date_is_no_event(read):
    assert outcomes(dated(read, "9999-12-31 00:00"))["a"] == (None, 72)


def test_a_window_cuts_only_the_records(read):
    cohort = dated(read, "2021-03-15 20:00", window="12h")
    assert outcomes(cohort) == {"a": ("sepsis", 38), "b": (None, 72)}
    assert (cohort.lengths.tolist(), times(cohort, "a")) == ([12, 12], [2])


def test_a_bare_date_lets_no_row_of_its_day_in(read):
    cohort = dated(read, "2021-03-15")
    assert (outcomes(cohort)["a"], times(cohort, "a")) == (("sepsis", 18), [2])
    assert cohort.notes["onsets known only by their day, taken as its start"] == 1


@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_nor_does_a_time_of_day_among_rows_that_have_only_dates(read, zone):
    text = "stay,time,HR,Onset\n" + "".join(f"a,2021-11-0{day},8{day},2021-11-07 23:30\n" for day in (5, 6, 7, 8))
    cohort = read(text, onsets=SEPSIS, time_zone=zone)
    assert (outcomes(cohort), times(cohort, "a")) == ({"a": ("sepsis", 48)}, [0, 24])


def test_nor_does_a_label_on_a_row_with_a_bare_date(read):
    rows = ["14 08:00,80,no", "15 09:00,120,no", "15,,yes", "16 09:00,99,yes"]
    cohort = read("stay,time,HR,Onset\n" + "".join(f"a,2021-03-{row}\n" for row in rows), onsets=SEPSIS)
    assert (outcomes(cohort), times(cohort, "a")) == ({"a": ("sepsis", 16)}, [0])


def test_hour_0_is_the_first_measurement_and_a_stay_with_none_before_its_onset_is_counted(read):
    rows = ["a,14 06:00,,14 20:00", "a,14 08:00,80,", "a,14 21:00,90,", "b,14 06:00,,14 07:00", "b,14 08:00,70,"]
    cohort = read("stay,time,HR,Onset\n" + "\n".join(rows).replace(",14 ", ",2021-03-14 "), onsets=SEPSIS)
    assert outcomes(cohort) == {"a": ("sepsis", 12)}
    assert cohort.notes["stays left out, as an event had happened by hour 0"] == 1


def test_numbers_share_the_clock_and_unit_of_the_rows():
    events = hourly().assign(time=lambda rows: 600 + 60 * rows["time"])
    stays = by_stay(In=[600] * 3, Onset=[810, -1, 500])
    cohort = datasets.read_table(events, static=stays, start="In", onsets=SEPSIS, time_unit="min", missing=[-1])
    assert outcomes(cohort) == {0: ("sepsis", 3.5), 1: (None, 6)}
    assert cohort.inputs == ["HR"]


def test_dates_after_many_cells_that_say_there_is_none(read):
    rows = [f"s{stay},2021-03-14 08:00,80,NA" for stay in range(300)]
    rows += [f"z,2021-03-14 {hour}:00,90,14.03.2021 11:30" for hour in (10, 12)]
    assert outcomes(read("\n".join(["stay,time,HR,Onset", *rows]), onsets=SEPSIS))["z"] == ("sepsis", 1.5)


@pytest.mark.parametrize(
    ("off", "on", "options"),
    [(0, 1, {}), ("no", "Yes", {}), (False, True, {}), (None, 1, {}), ("-", "x", {"label_values": {"x": 1}})],
)
@pytest.mark.parametrize("layout", ["wide", "long", "labels"])
def test_a_label_that_turns_on(off, on, options, layout):
    events = hourly()
    events["Onset"] = [on if (stay, time) in [(0, 4), (0, 5), (2, 6)] else off for stay, time, _ in events.to_numpy()]
    events = events.sample(frac=1, random_state=0)
    if layout == "long":
        events = events.melt(["stay", "time"], var_name="feature")
    elif layout == "labels":
        events, options = events.drop(columns="Onset"), options | {"labels": events.drop(columns="HR")}
    cohort = datasets.read_table(events, onsets=SEPSIS, **options)
    assert outcomes(cohort) == {0: ("sepsis", 4), 1: (None, 6), 2: ("sepsis", 6)}
    assert (cohort.inputs, times(cohort, 0)) == (["HR"], [1, 2, 3])


def test_a_label_shows_follow_up_after_the_last_measurement(read):
    cohort = read("stay,time,HR,Onset\na,1,80,0\na,9,,0\nb,1,70,0\nb,7,,1\n", onsets=SEPSIS)
    assert outcomes(cohort) == {"a": (None, 9), "b": ("sepsis", 7)}
    assert cohort.lengths.tolist() == [9, 7]


@pytest.mark.parametrize("values", [[1, 0, 0], [1, None, None], ["yes", "no", "no"]])
@pytest.mark.parametrize("where", ["labels", "static", "every row", "first row"])
def test_a_label_of_the_whole_stay_is_refused(values, where):
    events, stays, options = hourly(), by_stay(Onset=values), {}
    if where in ("labels", "static"):
        options = {where: stays}
    else:
        events = events.merge(stays.assign(time=1) if where == "first row" else stays, how="left")
    with pytest.raises(DataError, match=r"'Onset': it says whether a stay had the event, but not when"):
        datasets.read_table(events, onsets=SEPSIS, **options)


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ([1, 2] * 6, "only 1, 2, which look like codes"),
        ([0] * 9 + [2.5, 3, 4], "9 of 12 stays have '0', which is not after their start"),
        ([-1] * 9 + [2.5, 3, 4], "9 of 12 stays have '-1'"),
        ([None] * 11 + [1], "but not when"),
    ],
)
def test_numbers_that_may_be_no_times_need_vouching_for(values, problem):
    options = {"labels": by_stay(Onset=values), "onsets": SEPSIS}
    with pytest.raises(DataError, match=rf"{problem}.*keep=\['Onset'\]"):
        datasets.read_table(hourly(12), **options)
    assert outcomes(datasets.read_table(hourly(12), keep=["Onset"], **options))[11] == ("sepsis", values[11])


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ("a,1,80,3\na,2,81,4", "stay a has both '3' and '4'; a stay has one onset"),
        ("a,1,80,0\na,2,81,1\na,3,82,2", "it has '2' among 0 and 1"),
        ("a,1,80,no\na,2,81,no\na,3,82,maybe", "it has 'maybe' among"),
        ("a,1,80,1\na,2,81,0", "but not when"),
        ("a,1,80,0\na,,81,1", "stay a has it only on a row with no time"),
        ("a,2021-03-14 08:00,80,5", "it holds numbers, but 'time' holds dates"),
        ("a,1,80,2021-03-14 08:00", "nothing dates hour 0"),
        ("a,5,80,3", "no measurement before an onset"),
    ],
)
def test_columns_that_are_refused(read, rows, problem):
    with pytest.raises(DataError, match=problem):
        read(f"stay,time,HR,Onset\n{rows}\n", onsets=SEPSIS)


def test_two_tables_must_agree():
    events = hourly().merge(by_stay(Onset=[3, None, None]))
    assert outcomes(datasets.read_table(events, labels=by_stay(Onset=[3]), onsets=SEPSIS))[0] == ("sepsis", 3)
    with pytest.raises(DataError, match="stay 0 has another onset in the events table"):
        datasets.read_table(events, labels=by_stay(Onset=[4]), onsets=SEPSIS)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"label": "Died"}, "label= is for one label"),
        ({"labels": "Died"}, "labels= is for one label"),
        ({"features": ["HR", "Onset"]}, "named by both onsets= and features="),
        ({"static": ["Onset"]}, "named by both onsets= and static="),
        ({"onsets": "Onset"}, "must name a column for each kind"),
        ({"onsets": {}}, "must name a column for each kind"),
    ],
)
def test_arguments_that_are_refused(options, problem):
    events = hourly().merge(by_stay(Onset=[3, None, None], Died=[1, 0, 0]))
    with pytest.raises(SettingError, match=problem):
        datasets.read_table(events, **({"onsets": SEPSIS} | options))


def test_an_onset_after_the_last_row_needs_the_others_ends():
    options = {"labels": by_stay(Onset=[30, None, None], Out=[None, 50, 40]), "onsets": SEPSIS}
    with pytest.raises(DataError, match=r"after the last row in 1 of 3 stays, such as 0.*end="):
        datasets.read_table(hourly(), **options)
    with pytest.raises(DataError, match="fill in their 'Onset'"):
        datasets.read_table(hourly(), end="Onset", **options)
    cohort = datasets.read_table(hourly(), end="Out", **options)
    assert outcomes(cohort) == {0: ("sepsis", 30), 1: (None, 50), 2: (None, 40)}
    assert cohort.lengths.tolist() == [30, 50, 40]


def test_onsets_after_the_end_are_counted_unless_all_are():
    stays = by_stay(Onset=[3, *range(600, 605)], Out=[10] * 6)
    cohort = datasets.read_table(hourly(6), labels=stays, end="Out", onsets=SEPSIS)
    assert outcomes(cohort) == {0: ("sepsis", 3)} | dict.fromkeys(range(1, 6), (None, 10))
    assert cohort.notes["events after the end of follow-up, which count as not seen"] == 5
    with pytest.raises(DataError, match="every 'Onset' lies after its stay's end"):
        datasets.read_table(hourly(6), labels=stays.assign(Out=2), end="Out", onsets=SEPSIS)


@pytest.mark.parametrize("end", [None, "Out"])
def test_discharge_competes_with_death(end):
    options = {"labels": by_stay(Died=[30, None, None], Out=[30, 50, 40]), "end": end}
    cohort = datasets.read_table(hourly(), onsets={"death": "Died", "discharge": "Out"}, **options)
    assert outcomes(cohort) == {0: ("death", 30), 1: ("discharge", 50), 2: ("discharge", 40)}
    with pytest.raises(SettingError, match="name 'death' first"):
        datasets.read_table(hourly(), onsets={"discharge": "Out", "death": "Died"}, **options)


def test_a_few_stays_that_are_under_way_are_censored_and_counted():
    stays = by_stay(Out=[*range(10, 19), None])
    cohort = datasets.read_table(hourly(10), labels=stays, end="Out", onsets={"discharge": "Out"})
    assert (outcomes(cohort)[8], outcomes(cohort)[9]) == (("discharge", 18), (None, 6))
    assert cohort.notes == {"stays with no event and no end, censored at their last row": 1}


def test_a_bare_date_of_discharge_does_not_come_before_a_death_on_that_day(read):
    stays = pd.DataFrame({"stay": ["a", "b"], "Died": ["2021-03-15 22:00", None], "Out": ["2021-03-15", "2021-03-17"]})
    cohort = read(DATED, labels=stays, end="Out", onsets={"death": "Died", "discharge": "Out"})
    assert outcomes(cohort) == {"a": ("death", 16), "b": ("discharge", 62)}


def test_rows_from_the_onset_on_have_no_say():
    before = hourly(30).melt(["stay", "time"], var_name="feature").assign(unit="bpm")
    wards = pd.DataFrame({"stay": range(30), "time": 2, "feature": "Ward", "value": "north"})
    later = [("HR", 1.5, "Hz"), ("Culture", 3, ""), ("Ward", "NORTH", ""), ("Ward", "NORTH", ""), ("Ward", "ICU", "")]
    after = pd.DataFrame([(stay, 7, *row) for stay in range(20) for row in later], columns=before.columns)
    orders = pd.DataFrame({"stay": 0, "time": [5, 7], "treatment": ["Fluids", "Antibiotic"], "Stop": [20, 9]})
    stays = by_stay(Onset=[7] * 20 + [None] * 10, Out=[24] * 30)
    options = {"labels": stays, "end": "Out", "static": ["Ward"], "treatment_stop": "Stop", "keep": ["Onset"]}
    short, whole = (
        datasets.read_table(pd.concat(parts), treatments=given, onsets=SEPSIS, **options)
        for parts, given in [([before, wards], orders[:1]), ([before, wards, after], orders)]
    )
    assert (whole.inputs, whole.units) == (["HR", "Fluids", "Ward"], {"HR": "bpm"})
    assert whole.treatments.time.max() == 6.75
    assert whole.episodes["stop"].tolist() == pytest.approx([7], abs=1e-4)
    assert whole.to_frame().equals(short.to_frame())
    assert whole.static.equals(short.static)


def test_covariates_that_only_a_later_row_has_do_not_mark_a_stay(read):
    text = "stay,time,HR,Age,Onset\na,1,80,50,\na,2,80,50,\nb,5,90,60,3\n"
    assert outcomes(read(text, features=["HR"], onsets=SEPSIS)) == {"a": (None, 2), "b": ("sepsis", 3)}
    cohort = read(text, static=["Age"], onsets=SEPSIS)
    assert cohort.static["Age"].to_dict() == {"a": 50}
    assert cohort.notes["stays with no row for their covariates before their onset, left out"] == 1


def test_a_column_that_restates_one_kind_is_left_out_and_short_records_raise_no_alarm():
    died = np.arange(200) % 4 == 0
    ends = np.where(died, 7, 40) + np.arange(200) / 100
    stays = by_stay(Died=np.where(died, ends, np.nan), Out=ends, Group=np.where(died, "a", "b"), Age=np.arange(200))
    events = hourly(200, 40).merge(stays[["stay", "Out"]]).query("time < Out").drop(columns="Out")
    cohort = datasets.read_table(events, static=stays, onsets={"death": "Died", "discharge": "Out"}, window="36h")
    assert cohort.inputs == ["HR", "Age"]
    assert cohort.onsets["event"].value_counts().to_dict() == {"discharge": 150, "death": 50}


def test_the_sepsis_challenge_as_a_plain_table(tmp_path):
    (tmp_path / "training_setA").mkdir()
    rng, records = np.random.default_rng(0), {}
    for number, (first, on) in enumerate([(1, 9), (1, 99), (3, 14), (1, 1), (2, 99)]):
        record = pd.DataFrame(np.nan, range(20), COLUMNS).assign(ICULOS=first + np.arange(20), Age=50 + number)
        record = record.assign(HR=rng.integers(60, 99, 20), SepsisLabel=(record["ICULOS"] >= on).astype(int))
        record.to_csv(tmp_path / "training_setA" / f"p{number}.psv", sep="|", index=False, na_rep="NaN")
        records[f"p{number}"] = record
    pd.concat(records, names=["stay"]).droplevel(1).to_csv(tmp_path / "all.psv", sep="|", na_rep="NaN")
    table = datasets.read_table(
        tmp_path / "all.psv", time="ICULOS", features=FEATURES, onsets={"sepsis": "SepsisLabel"}
    )
    public = datasets.physionet2019(tmp_path, timed=True)
    septic = public.onsets["event"].notna()
    assert table.onsets["event"].equals(public.onsets["event"])
    assert table.onsets["time"].tolist() == [9, 20, 14, 1, 21]
    assert table.lengths.equals(public.lengths - 6 * septic.rename("length"))
    assert table.to_frame().equals(
        public.to_frame()
        .loc[lambda rows: rows["time"] < rows["stay"].map(table.lengths + ~septic)]
        .reset_index(drop=True)
    )
