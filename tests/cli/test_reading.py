"""The data options."""

import inspect
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from pyro_ehr import datasets
from pyro_ehr.cli.data_options import OPTIONS, READERS, flag
from pyro_ehr.cli.parser import build_parser
from pyro_ehr.cli.reading import read
from pyro_ehr.datasets.mimic.reader import read_mimic

MANUAL = Path(__file__).parents[2] / "docs" / "command-line.md"


def described(line):
    return read(build_parser().parse_args(["describe", *shlex.split(line)]))


@pytest.mark.parametrize("source", READERS)
def test_the_options_of_a_source_are_its_readers_arguments(source):
    reader = read_mimic if source.startswith("mimic") else getattr(datasets, READERS[source])
    arguments = set(inspect.signature(reader).parameters) - {"events", "folder", "layout", "step"}
    assert {name.removeprefix("mimic_") for name, option in OPTIONS.items() if source in option.sources} == arguments


def test_the_manual_has_every_option_and_its_commands_parse(tmp_path, monkeypatch):
    text = MANUAL.read_text("utf-8")
    assert [name for name in OPTIONS if flag(name) not in text] == []
    monkeypatch.chdir(tmp_path)
    Path("columns.txt").write_text(re.search(r"```text\n(.*?)```", text, re.DOTALL)[1])
    lines = re.findall(r"^pyro-ehr (.*)", text.replace("\\\n", ""), re.MULTILINE)
    commands = {build_parser().parse_args(shlex.split(line, comments=True)).command for line in lines}
    assert commands == {"demo", "describe", "fit", "predict", "impute", "evaluate"}


def test_a_hospital_export(folder):
    Path("labs.csv").write_text(
        "Case;Day;Clock time;Test;Result;Fate\n"
        "007;03/04/2021;08:00;Hämoglobin;1,250;died\n"
        "007;04/04/2021;09:30;pulse;80;died\n"
        "007;04/04/2021;09:45;pulse;-1;died\n"
        "012;05/04/2021;10:00;pulse;ND;moved\n"
        "012;05/04/2021;11:00;pulse;70;moved\n",
        "cp1252",
    )
    cohort = described(
        "labs.csv --stay Case --time Day 'Clock time' --feature Test --value Result --label Fate --window 2d "
        "--encoding cp1252 --decimal , --day-first --missing -1 ND --rename pulse=HR --label-values died=1 moved=none"
    )
    assert cohort.to_frame().to_numpy().tolist() == [
        ["007", 0, "Hämoglobin", 1.25],
        ["007", 25.5, "HR", 80],
        ["012", 0, "HR", 70],
    ]
    assert cohort.labels.dropna().to_dict() == {"007": 1}


def test_pairs_units_and_a_file_of_infusions(folder):
    Path("labs.csv").write_text(
        "stay,time,feature,value,units\n1,1,BP,120/80,\n1,1,Glucose,5,mM\n1,1,Bed,7,\n1,2,BP,110/70,\n"
    )
    Path("meds.csv").write_text("stay,Drug,From,To\n1,insulin,1,1.5\n")
    cohort = described(
        "labs.csv --pairs BP=SBP/DBP --by-unit Glucose --drop Bed --window 6h "
        "--treatments meds.csv --treatment Drug --treatment-start From --treatment-stop To"
    )
    assert cohort.features == ["DBP", "Glucose [mm]", "SBP"]
    assert (cohort.treatments.names, cohort.treatments.time.tolist()) == (("insulin",), [1, 1.25, 1.5])


def test_sheets_and_columns_of_a_wide_workbook(folder):
    wide = pd.DataFrame(
        {"stay": [1, 1, 2], "time": [1, 2, 1], "HR": [80, 90, 70], "age": [50, 50, 60], "O2": [0, 1, 0]}
    )
    with pd.ExcelWriter("book.xlsx") as book:
        wide.assign(HR=0).to_excel(book, sheet_name="Old", index=False)
        wide.to_excel(book, sheet_name="a=b", index=False)
        pd.DataFrame({"stay": [1, 2], "label": [0, 1]}).to_excel(book, sheet_name="Fate", index=False)
    cohort = described("book.xlsx --sheet a=b labels=Fate --labels book.xlsx --static age --treatments O2 --window 5")
    assert cohort.to_frame()["value"].tolist() == [80, 90, 70]
    assert (cohort.labels.tolist(), cohort.static["age"].tolist()) == ([0, 1], [50, 60])
    assert cohort.treatments.time.tolist() == [2]


def test_stays_under_way_are_scored_up_to_their_last_record(succeeds):
    for name, rows in [("events", "time <= 3"), ("stays", "stay >= 0")]:
        pd.read_csv(f"{name}.csv").query(rows).to_csv(f"now_{name}.csv", index=False)
    succeeds("predict model.zip now_events.csv --static now_stays.csv --drop left --trajectory --out risks.csv")
    assert pd.read_csv("risks.csv")["time"].max() == 3


def test_a_forgotten_start_is_refused(succeeds, fails):
    events, zero = pd.read_csv("events.csv"), pd.Timestamp("2021-03-14 06:00")
    dates = zero + pd.to_timedelta(events["time"], "h").dt.round("min")
    events.assign(time=dates, admitted=zero).to_csv("dated.csv", index=False)
    succeeds("fit dated.csv --start admitted --window 6h --step 1h --epochs 1 --out dated.zip")
    assert "--start" in fails("impute dated.zip dated.csv --out imputed.csv")


def test_describe_prints_the_cohort(succeeds, cohort):
    assert succeeds("describe events.csv @columns.txt --window 6h") == f"{cohort.describe()}\n"


@pytest.mark.parametrize("options", ["", "--label flag --window 6h"])
def test_labels_that_are_left_out_do_not_become_a_feature(folder, options):
    column = "flag" if options else "label"
    Path("wide.csv").write_text(f"stay,time,HR,MAP,{column}\n1,1,80,70,1\n2,1,90,75,0\n")
    cohort = described(f"wide.csv --no-labels {options}")
    assert (cohort.features, cohort.labels.count()) == (["HR", "MAP"], 0)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("physionet2012 --source physionet2012 --task ventilation", "1,730 labelled; 259 events"),
        ("mimic-iv-demo --source mimic4 --mimic-preset mgp-ms", "Window: 72 h"),
        ("mimic-iv-demo/mimic_iv_demo_meds_events.parquet --source meds --features 7", "of 7 features"),
        (
            "tongji-covid19/time_series_375_prerpocess_en.xlsx --stay PATIENT_ID --time RE_DATE --label outcome "
            "--start 'Admission time' --end 'Discharge time' --static age gender --window 72h",
            "316 labelled; 127 events",
        ),
    ],
)
def test_real_sources(data_folder, succeeds, line, expected):
    assert expected in succeeds(f"describe {shlex.quote(str(data_folder))}/{line}")
