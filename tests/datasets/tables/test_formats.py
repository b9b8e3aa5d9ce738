import gzip
import sys
from datetime import datetime

import openpyxl
import pandas as pd
import polars as pl
import pytest

from pyro_ehr import datasets
from pyro_ehr.errors import DataError, MissingExtraError, SettingError

CLEAN = "stay,time,feature,value\n007,0.5,Hb,12.5\n007,2,Na,140\n12,1,Température,37.2\n"
ROWS = [["007", 0.5, "Hb", 12.5], ["007", 2.0, "Na", 140.0], ["12", 1.0, "Température", 37.2]]
COLUMNS = ["stay", "time", "feature", "value"]


def rows(cohort):
    return cohort.to_frame().to_numpy().tolist()


SAVED_AS = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "byte-order mark and quotes": "\ufeff" + "".join(f'"{line}"\n' for line in CLEAN.replace(",", '","').splitlines()),
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "title": 'Lab export; ward 3\n\n"Made on\ntwo lines",,\n' + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "spaces": CLEAN.replace(",", " , "),
    "header case": CLEAN.replace("stay,time,feature,value", "STAY,Time,Feature ,VALUE"),
    "unsorted": "\n".join([CLEAN.splitlines()[0], *CLEAN.splitlines()[:0:-1]]),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "two files joined": CLEAN.replace("12,1,", "stay,time,feature,value\n12,1,"),
    "totals": CLEAN + "Total,3.5,,189.7\n",
    "wide": "stay,time,Température,Na,Hb\n007,0.5,,,12.5\n007,2,n/a,140,-\n12,1,37.2,NULL,\n",
    "wide, merged cells lost": "stay,time,Température,Na,Hb\n007,0.5,,,12.5\n,2,,140,\n12,1,37.2,,\n",
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_cohort(read, form):
    assert rows(read(SAVED_AS[form])) == ROWS


def test_compressed_files_parquet_and_frames(tmp_path):
    frame = pd.DataFrame(ROWS, columns=COLUMNS)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_excel(tmp_path / "a.XLSX", index=False, engine="openpyxl")
    polars = pl.from_pandas(frame)
    frames = [frame.astype("category"), frame.astype(object), frame.convert_dtypes(), frame.set_index(COLUMNS[:2])]
    for source in [*tmp_path.iterdir(), frame, *frames, polars, polars.cast({"feature": pl.Categorical})]:
        assert rows(datasets.read_table(source)) == ROWS


def test_a_frame_with_cells_of_mixed_types():
    cohort = datasets.read_table(pd.DataFrame({"stay": 1.0, "time": [0, 1, 2], "CRP": [2.5, "<1", None]}))
    assert rows(cohort) == [[1, 0.0, "CRP", 2.5], [1, 1.0, "CRP", 1.0]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_asked_for(write, encoding):
    path = write(CLEAN, encoding=encoding)
    with pytest.raises(DataError, match="encoding="):
        datasets.read_table(path)
    assert rows(datasets.read_table(path, encoding=encoding)) == ROWS


def test_a_stray_byte_far_down_asks_for_the_encoding_too(write):
    with pytest.raises(DataError, match="encoding="):
        datasets.read_table(write("stay,time,HR,note\n" + "1,1,80,\n" * 5000 + "1,2,80,é\n", encoding="cp1252"))


def test_ids_stay_as_they_are(read):
    ids = ["007", "7", "1234567890123456788", "1234567890123456789"]
    assert read("stay,time,HR\n" + "".join(f"{stay},1,80\n" for stay in ids[::-1])).stays.tolist() == ids


def test_a_late_fraction_is_not_rounded(read):
    assert read("stay,time,HR\n" + "1,1,80\n" * 40_000 + "1,2,2.6\n").measurements.value[-1] == 2.6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + CLEAN + "\n12,2,Hb\n", "line 8: the row has 3 cells and the header has 4"),
        (CLEAN + "12,2,Hb,1,5\n", "line 5: the row has 5 cells"),
        (CLEAN.replace("12.5", '"12.5'), "line 2: a quote is misplaced or never closed"),
        ("", "is empty"),
        ("stay,time,HR\n", "no rows"),
        ("stay,time,HR", "no rows"),
        ("id,time,HR\n1,1,80\n", "no column 'stay'; name the right one with stay=. It has 'id', 'time', 'HR'"),
        ("stay,time,HR,HR\n1,1,80,90\n", "more than one column named 'HR'"),
        ("stay,time,HR\n1.23457E+18,1,80\n", "has been rounded"),
        ("stay,time,itemid,valuenum\n1,1,211,80\n", "feature= and value="),
        ("stay,time,test,result\n1,1,HR,80\n", "feature= and value="),
        ("stay,time,HR\n1,,80\n", r"no usable measurement \(measurements with no time: 1\)"),
    ],
)
def test_a_faulty_file_is_named_with_its_fault(read, text, message):
    with pytest.raises(DataError, match=rf"events\.csv.*{message}"):
        read(text)


def test_unreadable_sources(tmp_path, write):
    cut = tmp_path / "cut.csv.gz"
    cut.write_bytes(gzip.compress((CLEAN * 500).encode())[:-20])
    for source in [tmp_path / "absent.csv", tmp_path, cut, write("x", "a.xlsx"), write("x", "a.parquet"), 3]:
        with pytest.raises(DataError):
            datasets.read_table(source)


@pytest.mark.parametrize(
    "option", [{"encoding": "x"}, {"decimal": ";"}, {"time_zone": "Mars"}, {"time_unit": "x"}, {"window": "soon"}]
)
def test_a_wrong_option_is_named(read, option):
    with pytest.raises(SettingError, match=next(iter(option))):
        read(CLEAN, **option)


@pytest.fixture
def workbook(tmp_path):
    book = openpyxl.Workbook()
    labs = book.active
    labs.title = "Labs"
    for row in [
        ["Ward 3"],
        ["stay", "time", "Blood"],
        [None, None, "Hb", "Na"],
        [1, datetime(2021, 3, 1), 12.5],
        [None, datetime(2021, 3, 1, 6), None, "<120"],
        [None, datetime(2021, 3, 1, 7), 99],
        [1, datetime(2021, 3, 1, 8), 11],
    ]:
        labs.append(row)
    for cells in ["A1:D1", "A2:A3", "B2:B3", "C2:D2", "A4:A5"]:
        labs.merge_cells(cells)
    outcomes = book.create_sheet("Outcomes")
    outcomes.append(["stay", "label"])
    outcomes.append([1, True])
    book.save(tmp_path / "book.xlsx")
    return tmp_path / "book.xlsx"


def test_only_merged_cells_are_filled_in_a_workbook(workbook):
    cohort = datasets.read_table(workbook)
    assert rows(cohort) == [["1", 0.0, "Hb", 12.5], ["1", 6.0, "Na", 120.0], ["1", 8.0, "Hb", 11.0]]
    assert cohort.notes["rows with no stay id in events"] == 1


def test_sheets_are_chosen_by_role(workbook):
    with pytest.raises(DataError, match=r"\['Labs', 'Outcomes'\]; choose with sheet="):
        datasets.read_table(workbook, labels=workbook, window=9)
    assert datasets.read_table(workbook, labels=workbook, sheet={"labels": "Outcomes"}, window=9).labels["1"] == 1


def test_excel_without_its_extra_says_what_to_install(workbook, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(MissingExtraError, match=r"pyro-ehr\[excel\]"):
        datasets.read_table(workbook)


def test_the_tongji_workbook_as_it_is(data_folder):
    [path] = (data_folder / "tongji-covid19").glob("*.xlsx")
    names = {"stay": "PATIENT_ID", "time": "RE_DATE", "label": "outcome"}
    stay = {"start": "Admission time", "end": "Discharge time", "static": ["age", "gender"]}
    cohort = datasets.read_table(path, **names, **stay, window="72h")
    assert (len(cohort), (cohort.lengths < 72).sum(), len(cohort.features)) == (375, 59, 74)
    assert cohort.labels[cohort.lengths == 72].sum() == 174 - 47
    assert cohort.static.notna().all().to_dict() == {"age": True, "gender": True}
    assert cohort.measurements.time.max() <= 72
    assert not cohort.describe().flags

    with pytest.raises(DataError, match=r"fall silent before hour 72.*end="):
        datasets.read_table(path, **names, start="Admission time", window="72h")

    whole = datasets.read_table(path, **names, window="all")
    assert whole.features == cohort.features
    assert any("Lactate dehydrogenase" in flag for flag in whole.describe().flags)
