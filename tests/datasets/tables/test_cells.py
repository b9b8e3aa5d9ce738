import pandas as pd
import pytest

from pyro_ehr import datasets
from pyro_ehr.errors import DataError, LimitError


def values(cells):
    return "stay,time,x\n" + "".join(f'1,{hour},"{cell}"\n' for hour, cell in enumerate(cells))


def times(cells):
    return "stay,time,x\n" + "".join(f'1,"{cell}",{number}\n' for number, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["<0.01", "> 500", "≤2", "1e3", "+4", "\u22123", "\uff18\uff10"], {}, [0.01, 500, 2, 1000, 4, -3, 80]),
        (["1,234", "2,5"], {}, [1.234, 2.5]),
        (["1,234", "1,234.5", "1,234,567"], {}, [1234, 1234.5, 1234567]),
        (["1.234", "1.234,5", "1\xa0234,5"], {}, [1234, 1234.5, 1234.5]),
        (["1.234", "7.385"], {}, [1.234, 7.385]),
        (["0,125", "1234,567"], {}, [0.125, 1234.567]),
        (["1,234", "2.5"], {"decimal": "."}, [1234, 2.5]),
        (["1,234", "1.234"], {"decimal": ","}, [1.234, 1234]),
        (["-1.0", "ND", "5", "NaN", "#N/A", "inf"], {"missing": [-1, "nd", "inf"]}, [5]),
        (["Yes", "no", "TRUE"], {}, [1, 0, 1]),
        (["80", "no", "10²", "120/80"], {}, [80]),
    ],
)
def test_numbers(read, cells, options, expected):
    assert read(values(cells), **options).measurements.value.tolist() == expected


def test_bounds_and_text_are_counted(read):
    cohort = read("stay,time,feature,value\n1,0,K,<2\n1,1,K,haemolysed\n1,2,K,\n1,3,,4\n,4,K,4\n1,,K,4\n1,-1,K,4\n")
    assert cohort.notes == {
        "values such as <0.01, read at their bound": 1,
        "text values of 'K'": 1,
        "rows with no value": 1,
        "rows with no 'feature'": 1,
        "rows with no stay id in events": 1,
        "measurements with no time": 1,
        "measurements before the start of their stay": 1,
    }
    assert "text values of 'K': 1" in repr(cohort)


@pytest.mark.parametrize(
    "text", [values(["1,234", "2.5"]), values(["1.234", "2,5"]), "stay;time;x\n1;1;1.234\n1;2;80\n"]
)
def test_an_ambiguous_number_names_the_way_out(read, text):
    with pytest.raises(DataError, match=r"events\.csv, column 'x': '1[.,]234'.*decimal="):
        read(text)


def test_another_column_settles_the_decimal_mark(read):
    assert read("stay;time;x\n1;0,5;1,020\n").measurements.value.tolist() == [1.02]


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["0", "26.5"], {}),
        (["0", "1590"], {"time_unit": "min"}),
        (["00:00", "26:30"], {}),
        (["0", "1d 2h 30min"], {}),
        (["0 days 00:00:00", "1 days 02:30:00"], {}),
        (["PT0S", "P1DT2H30M"], {}),
        (["2021-03-13 00:00", "2021-03-14T02:30:00"], {}),
        (["2021/3/13 0:00", " 2021/3/14 2:30 "], {}),
        (["13.03.2021 00:00", "14.03.2021 02:30"], {}),
        (["3/13/21 12:00 AM", "3/14/21 2:30 AM"], {}),
        (["13MAR2021:12:00:00", "March 14, 2021 2:30 pm"], {}),
        (["03/04/2021 00:00", "04/04/2021 02:30"], {"day_first": True}),
        (["03/04/2021 00:00", "03/05/2021 02:30"], {"day_first": False}),
        (["202103130000", "202103140230"], {"date_format": "%Y%m%d%H%M"}),
        (["44268", "44269.1041666667"], {"date_format": "excel"}),
        (["2021-03-13T00:00Z", "2021-03-14T03:30+01:00"], {}),
        (["13.03.2021 00:00 UTC", "13.03.2021 21:30 -0500"], {}),
        (["2021-03-27 12:00", "2021-03-28 15:30"], {"time_zone": "Europe/Paris"}),
        (["2021-03-27 12:00+01:00", "2021-03-28 15:30"], {"time_zone": "Europe/Paris"}),
        (["2021-10-30 00:00", "2021-10-31 02:30"], {"time_zone": "Europe/Paris", "clock_change": "earlier"}),
        (["2021-10-30 01:00", "2021-10-31 02:30"], {"time_zone": "Europe/Paris", "clock_change": "later"}),
    ],
)
def test_times(read, cells, options):
    assert read(times([*cells, "n/a"]), **options).measurements.time.tolist() == [0, 26.5]


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["03/04/2021", "04/04/2021"], {}, "'03/04/2021'.*day_first="),
        (["13/04/2021", "04/14/2021"], {}, "different orders"),
        (["2021-02-28", "2021-03-01", "2021-02-30"], {}, "'2021-02-30' is not a valid date"),
        (["21-03-14", "21-03-15"], {}, "date_format="),
        (["1", "soon"], {}, "'soon'.*missing="),
        (["1h", "1,5h"], {}, "'1,5h'"),
        (["44268.5"], {}, "date_format='excel'"),
        (["2021-03-13 00:00Z", "2021-03-14 00:00"], {}, "'2021-03-14 00:00'.*time_zone="),
        (["2021-10-31 02:30"], {"time_zone": "Europe/Paris"}, "clock_change="),
    ],
)
def test_a_doubtful_time_names_the_way_out(read, cells, options, message):
    with pytest.raises(DataError, match=rf"events\.csv, column 'time': .*{message}"):
        read(times(cells), **options)


def test_typed_times():
    moments = pd.to_datetime(["2021-03-27 12:00", "2021-03-28 15:30"]).tz_localize("Europe/Paris")
    for time in (moments, moments.as_unit("s"), moments - moments[0], moments.astype(object)):
        cohort = datasets.read_table(pd.DataFrame({"stay": 1, "time": time, "x": [1, 2]}))
        assert cohort.measurements.time.tolist() == [0, 26.5]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('stay,time,feature,value,tubes\n1,1,Platelets,"1,250","1,2"\n', {}),
        ('stay,time,feature,value\n1,1,Platelets,"1,250"\n1,1,tubes,"1,2"\n', {"drop": "tubes"}),
        ('stay,time,Platelets,tubes\n1,1,"1,250","1,2"\n', {"features": ["Platelets"]}),
        ('stay,time,Platelets,tube_id\n1,1,"1,250","1,2"\n', {}),
        ('stay,time,Platelets,K\n1,1,"1,250","4,2"\n1,2,2.5,\n', {}),
    ],
)
def test_only_cells_in_use_settle_the_decimal_mark(read, text, options):
    with pytest.raises(DataError, match="decimal="):
        read(text, **options)
    assert 1250 in read(text, decimal=".", **options).measurements.value


def test_an_unused_column_does_not_settle_the_date_order(read):
    with pytest.raises(DataError, match="day_first="):
        read("stay,born,time,x\n1,25/12/1950,03/04/2021 09:00,1\n")


def test_another_column_settles_the_date_order(read):
    cohort = read("stay,in,time,x\n1,12/04/2021 08:00,13/04/2021 09:00,1\n", start="in")
    assert cohort.measurements.time.tolist() == [25]


def test_a_date_column_and_a_clock_column(read):
    text = "stay,date,time,x\n1,2021-03-01,23:00,1\n1,2021-03-02,01:00,2\n1,2021-03-02,,3\n"
    with pytest.raises(DataError, match=r"time=\['date', 'time'\]"):
        read(text)
    assert read(text, time=["date", "time"]).measurements.time.tolist() == [0, 2]


def test_a_bare_date_is_known_at_the_end_of_its_day(read):
    assert read("stay,in,time,x\n1,2021-03-01 14:00,2021-03-01,1\n", start="in").measurements.time.tolist() == [10]
    text = "stay,out,time,x\n1,2021-03-01,2021-03-01 14:00,1\n"
    assert read(text, end="out").lengths.tolist() == [10]


def test_a_start_on_another_clock_is_refused(read):
    with pytest.raises(DataError, match=r"column 'in'.*time_zone="):
        read("stay,in,time,x\n1,2021-03-01 14:00,2021-03-01 15:00Z,1\n", start="in")


@pytest.mark.parametrize("year", [1921, 2121])
def test_a_mistyped_year_is_refused_even_under_a_window(read, year):
    with pytest.raises(LimitError, match=r"stay 1 is 100\.\d years"):
        read(times(["2021-03-01 10:00", f"{year}-03-01 11:00"]), window="48h")
