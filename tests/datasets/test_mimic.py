"""Tiny made-up databases whose right answer is plain, and the open demos against plain pandas."""

import numpy as np
import pandas as pd
import pytest

from pyro_ehr.datasets import mimic3, mimic4
from pyro_ehr.datasets.mimic import ITEMS, database
from pyro_ehr.errors import DataError, SettingError

ICU_ADMISSION = pd.Timestamp("2150-03-01 10:00")
TIMES = {"intime", "outtime", "admittime", "dischtime", "deathtime", "charttime", "storetime", "starttime", "endtime"}
TIMES |= {"stoptime", "startdate", "enddate"}
ORDER = "subject_id itemid starttime endtime storetime statusdescription"
CHART = "subject_id itemid charttime storetime valuenum value valueuom"


class Hospital:
    """Writes tables whose times are given in hours since ICU admission."""

    def __init__(self, folder, version):
        self.folder, self.version = folder, version
        self.read = lambda *args, **options: {3: mimic3, 4: mimic4}[version](folder, *args, **options)
        items = pd.read_csv(ITEMS, dtype=str).query("table != 'prescriptions'")
        items["linksto"] = [self.file(table) for table in items["table"]]
        for name in ("d_items", "d_labitems"):
            self.write(name, "itemid label linksto", *items[["item", "label", "linksto"]].to_numpy())
        stay_id = "icustay_id" if version == 3 else "stay_id"
        stays = [(11, 1, 0, 100), (12, 1, 120, 200), (21, 2, 0, 100), (31, 3, 0, 100), (41, 4, 0, 30), (51, 5, 0, 100)]
        self.write(
            "icustays",
            f"{stay_id} subject_id hadm_id intime outtime first_careunit",
            *[(stay, subject, subject, begin, end, "MICU") for stay, subject, begin, end in stays],
        )
        self.write(
            "admissions",
            "hadm_id admittime dischtime deathtime hospital_expire_flag admission_type",
            (1, -6, 300, None, 0, "URGENT"),
            (2, -6, 90, 90, 1, "URGENT"),
            (3, -6, 300, None, 0, "URGENT"),
            (4, -6, 300, None, 0, "URGENT"),
            (5, -80, 250, None, 1, "URGENT"),
        )
        self.write(
            "patients",
            "subject_id gender dob anchor_age anchor_year",
            *[
                (subject, "F", f"{2150 - age}-01-01 00:00:00", min(age, 91) - 2, 2148)
                for subject, age in {1: 60, 2: 300, 3: 17, 4: 50, 5: 18}.items()
            ],
        )
        self.write("procedureevents", ORDER + " cancelreason")
        self.chart()

    def file(self, table):
        return f"{table}_mv" if self.version == 3 and table in ("inputevents", "procedureevents") else table

    def write(self, table, columns, *rows):
        frame = pd.DataFrame([dict(zip(columns.split(), row, strict=False)) for row in rows], columns=columns.split())
        for name in TIMES & set(frame):
            times = ICU_ADMISSION + pd.to_timedelta(frame[name].astype(float), unit="h")
            frame[name] = times.dt.strftime("%Y-%m-%d %H:%M:%S")
        if self.version == 3:
            frame.rename(columns=str.upper).to_csv(self.folder / f"{self.file(table).upper()}.csv", index=False)
        else:
            module = self.folder / ("hosp" if table in ("admissions", "patients", "labevents") else "icu")
            module.mkdir(exist_ok=True)
            frame.to_csv(module / f"{table}.csv.gz", index=False)

    def chart(self, *rows):
        pulses = [(subject, 220045, 0, 0, 70, "70") for subject in (1, 2, 4, 5)]
        self.write("chartevents", CHART + " error", *pulses, (1, 220045, 121, 121, 75, "75"), *rows)


@pytest.fixture(params=[3, 4], ids=["III", "IV"])
def hospital(request, tmp_path):
    return Hospital(tmp_path, request.param)


def series(cohort, feature, stay=11):
    frame = cohort.to_frame().query("stay == @stay and feature == @feature")
    return frame[["time", "value"]].round(6).to_numpy().tolist()


def given(cohort, treatment, stay=11):
    return cohort.select([stay]).treatments.renamed_to([treatment]).time.tolist()


def test_adult_stays_that_outlast_the_window(hospital):
    cohort = hospital.read()
    assert cohort.labels.to_dict() == {11: 0, 12: 0, 21: 1, 51: 1}
    assert cohort.patients.tolist() == [1, 1, 2, 5] and cohort.static["Age"].tolist() == [60, 60, 90, 18]
    assert (cohort.window, cohort.step) == (48, 2)
    assert cohort.notes["stays of patients under 18"] == cohort.notes["stays that ended within the window"] == 1
    assert series(cohort, "HR", 12) == [[1, 75]]


def test_a_live_discharge_settles_any_horizon(hospital):
    assert hospital.read(horizon="100h").labels.to_dict() == {11: 0, 12: 0, 21: 1, 51: 0}


def test_the_second_papers_preset_counts_from_hospital_admission(hospital):
    cohort = hospital.read(preset="mgp-ms")
    assert (cohort.window, cohort.step, cohort.stays.tolist()) == (72, 4, [11, 21, 41])
    assert series(cohort, "HR") == [[6, 70]] and "Unit" not in cohort.static
    assert cohort.notes["admissions that reached the ICU after the window"] == 1


def test_charted_values_get_one_unit_and_the_time_they_were_stored(hospital):
    hospital.chart(
        (1, 223761, 1, 2.5, 98.6, "98.6", "?F"),
        (1, 223762, 3, 2.9, 38, "38", "°C"),
        (1, 223762, 4, 4, 101, "101", "°C"),
        (1, 223762, 47, 49, 39, "39", "°C"),
        (1, 223762, 5, 5, None, 'see "note",\nbelow'),
        (1, 999, 5, 5, 1, "1"),
    )
    cohort = hospital.read()
    assert series(cohort, "Temp") == [[2.5, 37], [3, 38]]
    for reason in ["values out of range", "rows with no number", "rows of items that are not mapped"]:
        assert cohort.notes[f"chartevents: {reason}"] == 1


def test_labs_are_found_without_an_admission_id_and_read_at_their_bound(hospital):
    hospital.write(
        "labevents",
        CHART + " comments",
        (1, 51003, 1, 2, None, "<0.01", "ng/mL"),
        (1, 51003, 3, 4, None, "GREATER THAN 25", "NG/ML"),
        (1, 51003, 5, 6, None, "___", "ng/mL", "<0.02.  REPEATED"),
        (1, 51003, 7, 8, 30, "30", "ng/L"),
        (1, 51003, 9, 9, None, ">1,000", "ng/mL"),
        (1, 51003, -1, 0.5, 0.4, "0.4", "ng/mL"),
    )
    cohort = hospital.read()
    expected = {3: [[1, 0.01], [3, 25]], 4: [[0.5, 0.4], [2, 0.01], [4, 25], [6, 0.02]]}
    assert series(cohort, "TroponinT") == expected[hospital.version]
    assert cohort.notes["labevents: rows in a unit that the item file does not list"] == 1


def test_an_infusion_is_spread_over_its_hours_and_tells_nothing_of_what_follows(hospital):
    hospital.write(
        "inputevents",
        ORDER + " amount amountuom cancelreason",
        (1, 225158, 1, 3.5, 1, "Stopped", 0.25, "L"),
        (1, 225158, 46, 56, 46, "Stopped", 500, "ml"),
        (1, 225158, 10, 10, 11, "Stopped", 30, "ml"),
        (1, 225158, 20, 21, 20, "Rewritten", 999, "ml"),
        (1, 225158, 30, 31, 30, "Stopped", -5, "ml"),
        (1, 221906, -30.5, 2, -30, "Stopped", 4, "mg"),
        (1, 221906, 10, 14, 12.5, "Stopped", 4, "mg"),
        (1, 221906, 20, 22, 20, "Stopped", 0, "mg"),
    )
    cohort = hospital.read()
    assert series(cohort, "Saline") == [[2, 100], [3, 100], [3.5, 50], [11, 30], [47, 50], [48, 50]]
    assert given(cohort, "Vasopressor") == [0.5, 1.5, 12.5, 14]


def test_prescriptions_by_class_and_a_date_is_known_when_its_day_ends(hospital):
    hospital.write(
        "prescriptions",
        "subject_id drug route drug_type starttime stoptime startdate enddate",
        (1, "CefTRIAXone", "IV", "MAIN", 3, 5, -10, -10),
        (1, "Ciprofloxacin 0.3%", "BOTH EYES", "MAIN", 20, 21, 14, 14),
        (1, "Heparin Flush (10 units/ml)", "IV", "MAIN", 3, 5, -10, -10),
        (1, "Nystatin", "PO", "MAIN", 3, 5, -10, -10),
    )
    cohort = hospital.read()
    assert given(cohort, "AntibioticOrder") == {3: [14], 4: [3, 4, 5]}[hospital.version]
    assert len(cohort.treatments) == len(given(cohort, "AntibioticOrder"))


def test_ventilation_comes_from_procedures_and_the_chart_and_is_then_no_input(hospital):
    hospital.write("procedureevents", ORDER + " cancelreason", (5, 225792, -20, 3, 4), (1, 225792, 140, 150, 151))
    hospital.chart(
        (1, 223849, 5, 5, 30, "Standby"),
        (1, 223835, 5, 5, 40, "40"),
        (4, 223849, 13, 14, 11, "CPAP/PSV"),
    )
    cohort = hospital.read("ventilation", "12h")
    assert cohort.labels.to_dict() == {11: 0, 12: 1, 21: 0, 41: 1}
    assert "FiO2" not in cohort.features and "Ventilation" not in cohort.treatments.names
    assert cohort.notes["deaths without the event, labelled 0"] == 1
    assert hospital.read("ventilation", "12h", horizon="95h").labels.tolist() == [0, 1, 0, 1]
    mortality = hospital.read()
    assert series(mortality, "FiO2") == [[5, 40]] and given(mortality, "Ventilation", 51) == [4]


@pytest.mark.parametrize(
    ("rows", "marked"),
    [
        *[([(229314, 20, mode), (220339, 20, "5"), (224684, 21.5, "450")], []) for mode in ("NIV", "NIV-ST", "DuoPaP")],
        ([(223849, 20, "PCV+Assist"), (226732, 20, "Bipap mask "), (220339, 20, "5")], []),
        ([(225949, 20, "Full"), (223849, 22, "CPAP/PSV")], []),
        ([(225949, 20, "Not applicable"), (223849, 20, "CPAP/PSV")], [20]),
        ([(229314, 20, "NIV"), (229314, 22, "(S) CMV"), (220339, 23, "5")], [22, 23]),
        ([(229314, 20, "DuoPaP"), (226732, 20, "Endotracheal tube")], [20]),
        ([(229314, 20, "NIV"), (220339, 30, "5")], [30]),
        ([(226732, 20, "Tracheostomy tube"), (226732, 22, "Nasal cannula")], []),
    ],
)
def test_a_mask_is_not_invasive_ventilation(tmp_path, rows, marked):
    hospital = Hospital(tmp_path, 4)
    hospital.write("chartevents", CHART, *[(1, item, hour, hour, None, text) for item, hour, text in rows])
    hospital.write("procedureevents", ORDER)
    assert given(hospital.read(), "Ventilation") == marked
    assert hospital.read("ventilation", "12h").labels[11] == bool(marked)


def test_settings_during_a_masks_procedure_are_not_invasive(hospital):
    hospital.write("procedureevents", ORDER + " cancelreason", (1, 225794, 14, 40, 41))
    hospital.chart((1, 225949, 15, 15, None, "Full"), (1, 220339, 30, 30, 5, "5"), (2, 220339, 30, 30, 5, "5"))
    assert hospital.read("ventilation", "12h").labels[[11, 21]].tolist() == [0, 1]


def test_blood_gases_are_arterial(hospital):
    specimen, dot = {3: (50800, ""), 4: (52033, ".")}[hospital.version]
    kinds = {1: "ART", 2: "VEN", 3: "MIX", 4: "CENTRAL VENOUS"}
    hospital.write(
        "labevents",
        CHART + " comments",
        *[(1, item, hour, hour, 7 + hour / 10) for item in (50818, 50820, 50821, 50813) for hour in range(1, 6)],
        *[(1, specimen, hour, hour, None, kind + dot) for hour, kind in kinds.items()],
    )
    cohort = hospital.read()
    assert [series(cohort, name) for name in ("PO2", "PCO2", "pH")] == [[[1, 7.1]]] * 3
    assert len(series(cohort, "Lactate")) == 5 and "Specimen" not in cohort.treatments.names
    assert cohort.notes["labevents: blood gases of a venous sample"] == 9
    assert cohort.notes["labevents: blood gases with no specimen type"] == 3
    assert (cohort.units["PO2"], cohort.units["Lactate"], cohort.origin) == ("mm Hg", "mmol/L", "start")


def test_two_samples_at_one_time_are_told_apart_by_their_ids(tmp_path):
    hospital = Hospital(tmp_path, 4)
    rows = [(7, 52033, None, "ART."), (7, 50821, 95, "95"), (8, 52033, None, "VEN."), (8, 50821, 40, "40")]
    columns = "subject_id charttime storetime specimen_id itemid valuenum value valueuom comments"
    hospital.write("labevents", columns, *[(1, 1, 1, *row) for row in rows])
    assert series(hospital.read(), "PO2") == [[1, 95]]


def test_other_ids_of_the_same_sign_or_drug(tmp_path):
    hospital = Hospital(tmp_path, 4)
    signs = {225309: "SysBP", 225310: "DiasBP", 225312: "MAP", 224690: "RespRate"}
    hospital.chart(*[(1, item, 1, 1, 50, "50") for item in signs])
    drugs = [(1, item, hour, hour, hour, "", 1) for hour, item in enumerate([229420, 229630, 229632, 229654], 1)]
    hospital.write("inputevents", ORDER + " amount amountuom", *drugs)
    cohort = hospital.read()
    assert [series(cohort, name) for name in signs.values()] == [[[1, 50]]] * 4
    assert [given(cohort, name) for name in ("Sedative", "Vasopressor", "Antiarrhythmic")] == [[1], [2, 3], [4]]
    assert series(hospital.read("ventilation", "12h"), "RespRate") == []


def test_an_infusion_leaves_no_gap_in_steps_under_an_hour(hospital):
    rows = [(1, item, 1, 2.5, 1, "Stopped", 300, "ml") for item in (221906, 225158)]
    hospital.write("inputevents", ORDER + " amount amountuom cancelreason", *rows)
    cohort = hospital.read(step="30min")
    assert given(cohort, "Vasopressor") == [1, 1.5, 2, 2.5]
    assert series(cohort, "Saline") == [[1.5, 100], [2, 100], [2.5, 100]]


@pytest.mark.parametrize("start", ["icu", "hospital"])
@pytest.mark.parametrize(("left", "died"), [(38, 60), (60, 38)], ids=["discharge", "death"])
def test_a_bare_date_does_not_bring_a_death_into_the_window(hospital, start, left, died):
    columns = "hadm_id admittime dischtime deathtime hospital_expire_flag admission_type"
    hospital.write("admissions", columns, (2, -6, left, died, 1, "URGENT"))
    assert hospital.read(start=start).labels.to_dict() == {21: 1}


def test_a_stay_with_no_chart_is_not_taken_to_be_unventilated(hospital):
    hospital.write("chartevents", CHART + " error", (1, 220045, 0, 0, 70, "70"))
    assert hospital.read("ventilation", "12h").labels.dropna().to_dict() == {11: 0}


def test_carevue(tmp_path):
    hospital = Hospital(tmp_path, 3)
    hospital.chart((1, 720, 20, 20, None, "SIMV"), (2, 720, 20, 20, None, "SIMV", None, 1), (1, 190, 1, 1, 0.4, "0.4"))
    hospital.write(
        "inputevents_cv",
        "subject_id itemid charttime storetime amount amountuom rate",
        (1, 30120, 2, 2.5, None, None, 0.1),
        (1, 30120, 4, 4, 0, "mg", 0),
        (1, 30018, 4, 4, 80, "cc"),
    )
    cohort = hospital.read()
    assert given(cohort, "Vasopressor") == [2.5]
    assert series(cohort, "Saline") == [[4, 80]] and series(cohort, "FiO2") == [[1, 40]]
    assert hospital.read("ventilation", "12h").labels[[11, 21]].tolist() == [1, 0]
    (tmp_path / "CHARTEVENTS.csv").unlink()
    with pytest.raises(DataError, match="chartevents"):
        hospital.read("ventilation", "12h")


def item_file(folder, *rows):
    path = folder / "mine.csv"
    path.write_text("\n".join(["mimic,table,item,label,name,role,units,offset,scale,low,high", *rows]))
    return path


def test_the_item_file_can_be_replaced(hospital):
    items = item_file(hospital.folder, ",chartevents,220045,heart rate,Hz,feature,,-10,0.0166666667,,")
    cohort = hospital.read(items=items)
    assert cohort.features == ["Hz"] and series(cohort, "Hz") == [[0, 1]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (",chartevents,5,Pulse,X,feature,,,,,", "not in d_items"),
        (",chartevents,220210,Heart Rate,X,feature,,,,,", "is 'Respiratory Rate'"),
        (",chartevents,226559,Foley,X,feature,,,,,", "belongs to the table outputevents"),
        (",chartevents,220045,Heart Rate,X,feature,,,,,", "more than once"),
        (",chartevents,220210,Resp,HR,treatment,,,,,", "another role"),
        (",chartevents,220210,Resp,X,vital,,,,,", "roles"),
        (",chartevents,220210,Resp,X,feature,bpm=fast,,,,", "units"),
        (",chartevents,220210,Resp,X,feature,,,double,,", "double"),
        (",labevents,50821,pO2,X,arterial,,,,,", "role 'specimen'"),
        (",prescriptions,aspirin,,X,feature,,,,,", "cannot be a feature"),
    ],
)
def test_a_wrong_item_is_named(tmp_path, row, message):
    items = item_file(tmp_path, ",chartevents,220045,Heart Rate,HR,feature,,,,,", row)
    with pytest.raises(DataError, match=message):
        Hospital(tmp_path, 4).read(items=items)


def test_broken_tables_are_named(tmp_path):
    hospital = Hospital(tmp_path, 4)
    with pytest.raises(DataError, match="icustay_id"):
        mimic3(tmp_path)
    hospital.chart((1, 220045, 1, 1, "fast"))
    with pytest.raises(DataError, match=r"chartevents.*fast"):
        hospital.read()
    hospital.chart()
    path = tmp_path / "icu" / "chartevents.csv.gz"
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(DataError, match="chartevents"):
        hospital.read()
    with pytest.raises(DataError, match=r"icustays\.csv"):
        mimic4(tmp_path / "elsewhere")


@pytest.mark.parametrize("name", ["task", "preset", "start", "window", "step", "horizon"])
def test_a_wrong_setting_is_named_before_any_table_is_read(tmp_path, name):
    with pytest.raises(SettingError, match=name):
        mimic4(tmp_path, **{name: "other"})


def test_demo_iii_against_plain_pandas(data_folder, monkeypatch):
    folder = data_folder / "mimic-iii-demo"
    monkeypatch.setattr(database, "BLOCK_BYTES", 2 << 20)
    cohort = mimic3(folder, window="24h")
    stays = pd.read_csv(folder / "ICUSTAYS.csv.gz", parse_dates=["intime"]).set_index("icustay_id").loc[cohort.stays]
    died = pd.read_csv(folder / "ADMISSIONS.csv.gz", index_col="hadm_id")["hospital_expire_flag"]
    assert len(cohort) > 100 and cohort.labels.tolist() == died[stays["hadm_id"]].tolist()

    labs = pd.read_csv(folder / "LABEVENTS.csv.gz", parse_dates=["charttime"]).query("itemid == 50813")
    labs = labs.dropna(subset="valuenum").merge(stays.reset_index(names="stay"), on="subject_id")
    labs["time"] = (labs["charttime"] - labs["intime"]) / pd.Timedelta("1h")
    expected = labs[labs["time"].between(0, 24)][["stay", "time", "valuenum"]].sort_values(["stay", "time"])
    np.testing.assert_allclose(cohort.to_frame().query("feature == 'Lactate'")[["stay", "time", "value"]], expected)

    ventilated = cohort.stays[np.unique(cohort.treatments.renamed_to(["Ventilation"]).stay)]
    assert (stays.loc[ventilated, "dbsource"] == "carevue").sum() >= 20


@pytest.mark.parametrize(("version", "folder"), [("3", "mimic-iii-demo"), ("4", "mimic-iv-demo")])
def test_every_item_is_in_the_real_dictionaries(data_folder, version, folder):
    paths = [path for path in (data_folder / folder).rglob("*") if path.name.lower().startswith("d_")]
    labels = pd.concat(pd.read_csv(path, index_col="itemid")["label"] for path in paths).str.strip().str.lower()
    items = pd.read_csv(ITEMS, dtype=str).fillna("").query("table != 'prescriptions' and mimic in ['', @version]")
    assert [row.item for row in items.itertuples() if not labels[int(row.item)].startswith(row.label.lower())] == []


def test_demo_iv_gases_against_plain_pandas(data_folder):
    folder = data_folder / "mimic-iv-demo"
    labs = pd.read_csv(folder / "hosp/labevents.csv.gz", parse_dates=["storetime"])
    arterial = labs["specimen_id"].isin(labs.query("itemid == 52033 and value == 'ART.'")["specimen_id"])
    stays = pd.read_csv(folder / "icu/icustays.csv.gz", parse_dates=["intime", "outtime"])
    expected = labs[arterial].query("itemid == 50821").merge(stays, on="subject_id")
    expected = expected.query("intime <= storetime <= outtime")["valuenum"]
    assert sorted(mimic4(folder, window="all").to_frame().query("feature == 'PO2'")["value"]) == sorted(expected)


def test_demo_iv_ventilation_against_plain_pandas(data_folder):
    folder = data_folder / "mimic-iv-demo"
    stays = pd.read_csv(folder / "icu/icustays.csv.gz", parse_dates=["intime", "outtime"], index_col="stay_id")
    procedures = pd.read_csv(folder / "icu/procedureevents.csv.gz", parse_dates=["starttime"])
    onset = procedures.query("itemid in (224385, 225792)").groupby("stay_id")["starttime"].min().reindex(stays.index)
    landmark = stays["intime"] + pd.Timedelta("12h")
    expected = onset[(stays["outtime"] > landmark) & ~(onset <= landmark)].notna()
    assert mimic4(folder, "ventilation", "12h").labels.to_dict() == expected.to_dict()


def ends(cohort):
    return {stay: ["" if pd.isna(event) else event, time] for stay, event, time in cohort.onsets.itertuples()}


def test_timed_death_competes_with_discharge_from_hospital(hospital):
    hospital.chart((2, 220045, 89, 89, 40, "40"), (2, 220045, 88, 90, 30, "30"), (2, 220045, 90, 90, 20, "20"))
    cohort = hospital.read(timed=True)
    expected = {11: 300, 12: 180, 21: 90, 41: 300, 51: 250}
    assert ends(cohort) == {stay: ["death" if stay in (21, 51) else "discharge", at] for stay, at in expected.items()}
    assert cohort.lengths.tolist() == [100, 80, 90, 30, 100] and cohort.window is None
    assert series(cohort, "HR", 21) == [[0, 70], [89, 40]] and set(cohort.static) == set(hospital.read().static)
    early = hospital.read(window="48h", timed=True)
    assert ends(early) == ends(cohort) and early.lengths.tolist() == [48, 48, 48, 30, 48]


@pytest.mark.parametrize("window", [None, "12h"])
def test_timed_ventilation_begins_when_it_happened_and_not_when_it_was_stored(hospital, window):
    hospital.write("procedureevents", ORDER + " cancelreason", (5, 225792, -20, 3, 4), (1, 225792, 140, 150, 151))
    pulses = [(1, 220045, hour, hour, 70, "70") for hour in (1, 121, 140, 145)]
    hospital.write("chartevents", CHART + " error", *pulses, (4, 223849, 13, 14, 11, "CPAP/PSV"))
    cohort = hospital.read("ventilation", window, timed=True)
    assert ends(cohort) == {11: ["", np.inf], 12: ["ventilation", 20], 41: ["ventilation", 13]}
    assert series(cohort, "HR", 12) == [[1, 70]] and not {"FiO2", "Ventilation"} & set(cohort.inputs)
    assert cohort.notes["stays left out, as an event had happened by hour 0"] == 1
    assert cohort.notes["stays left out, as they have no chart to show ventilation"] == 1


@pytest.mark.parametrize("setting", [{"horizon": "6h"}, {"start": "hospital"}, {"preset": "mgp-ms"}])
def test_settings_that_do_not_go_with_timed(tmp_path, setting):
    with pytest.raises(SettingError, match="timed=True"):
        mimic4(tmp_path, timed=True, **setting)


@pytest.mark.parametrize(("read", "folder"), [(mimic3, "mimic-iii-demo"), (mimic4, "mimic-iv-demo")])
@pytest.mark.parametrize("task", ["mortality", "ventilation"])
def test_the_demos_timed_tasks_hold_their_landmark_tasks(data_folder, read, folder, task):
    cohort, labels = read(data_folder / folder, task, timed=True), read(data_folder / folder, task, "12h").labels
    assert (cohort.strata[cohort.lengths > 12] == 1).to_dict() == labels.dropna().to_dict()
    assert not cohort.describe().flags and not cohort.until("24h").describe().flags
