"""`predict` and `impute`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from pyro_ehr import datasets
from pyro_ehr.cli import impute
from pyro_ehr.inference import Posterior, load

INPUTS = "model.zip events.csv @columns.txt"


def table(path, *index):
    return pd.read_csv(path, dtype={"stay": str, "time": float}).set_index(["stay", *index])


def same(found, expected):
    found, expected = (rows.drop(columns="caution", errors="ignore") for rows in (found, expected))
    pd.testing.assert_frame_equal(found, expected, atol=1e-5, rtol=1e-5, check_index_type=False, check_like=True)


def edit(path, change):
    change(pd.read_csv(path)).to_csv(path, index=False)


@pytest.fixture
def risks(cohort):
    return load("model.zip").predict(cohort).to_dataframe()


def test_predict_uses_the_models_window(succeeds, risks):
    assert pd.read_csv("events.csv")["time"].max() > 6
    succeeds(f"predict {INPUTS} --out new/risk.csv")
    same(table("new/risk.csv"), risks)


def test_a_longer_window_is_scored_with_a_caution(succeeds):
    succeeds(f"predict {INPUTS} --window 8h --out risk.csv")
    found = table("risk.csv")
    assert found["hour"].tolist() == pd.read_csv("stays.csv")["left"].tolist()
    assert found["caution"].str.contains("only up to hour 6", na=False).equals(found["hour"] > 6)


def test_a_trajectory_ends_with_its_stay(succeeds, cohort):
    succeeds(f"predict {INPUTS} --trajectory --window 5h --interval 0.5 --out risk.csv")
    found = table("risk.csv", "time")
    assert len(found) == np.ceil(cohort.lengths.clip(upper=5)).sum()
    same(found, load("model.zip").trajectory(cohort.until(5), 0.5).drop_vars("hour").to_dataframe().loc[found.index])


@pytest.mark.parametrize("labels", ["stays.csv", "absent.csv"])
def test_the_options_of_training_serve_for_stays_with_no_outcome_yet(succeeds, fails, risks, labels):
    edit("stays.csv", lambda rows: rows.drop(columns="flag").iloc[:-1])
    assert "--no-labels" in fails(f"evaluate {INPUTS}")
    options = f"@columns.txt --labels {labels}"
    succeeds(f"predict model.zip events.csv {options} --out risk.csv")
    same(table("risk.csv").iloc[:-1], risks.iloc[:-1])
    succeeds(f"impute model.zip events.csv {options} --out filled.csv")
    assert "No labels" in succeeds(f"describe events.csv {options} --no-labels")


def test_an_unnamed_label_column_is_not_an_input(succeeds, risks):
    out = succeeds("predict model.zip events.csv --static stays.csv --end left --out risk.csv")
    same(table("risk.csv"), risks)
    assert "does not know ('flag')" in out


def test_a_short_wide_file_keeps_its_steady_feature_and_not_its_label(succeeds):
    rows = pd.DataFrame({"stay": ["=1+1"] * 2 + ["b"] * 2, "time": [1, 2, 1, 2], "HR": [80, 80, 120, 120]})
    rows = rows.assign(MAP=[70, 75, 60, 55], Lactate=[1, 2, 3, 4], Age=70, Ward="North")
    rows.assign(flag=[0, 0, 0, 1]).to_csv("wide.csv", index=False)
    succeeds("predict model.zip wide.csv --static Age Ward --out risk.csv")
    cohort = datasets.read_table(rows, features=["HR", "MAP", "Lactate"], static=["Age", "Ward"], window=6)
    same(table("risk.csv"), load("model.zip").predict(cohort).to_dataframe().rename({"=1+1": "'=1+1"}))


def test_names_and_levels_match_in_any_letter_case(succeeds, risks):
    edit("events.csv", lambda rows: rows.assign(feature=rows["feature"].str.lower()))
    edit("stays.csv", lambda rows: rows.assign(Ward=rows["Ward"].str.upper()).rename(columns=str.upper))
    succeeds(f"predict {INPUTS} --out risk.csv")
    same(table("risk.csv"), risks)


def test_a_feature_under_another_name(fails, succeeds, risks):
    edit("events.csv", lambda rows: rows.replace({"feature": {"HR": "Pulse"}}))
    assert "'Pulse' and lacks the model's 'HR'" in fails(f"predict {INPUTS} --out risk.csv")
    assert "stays without 'HR'" in succeeds(f"predict {INPUTS} --out risk.csv --ignore-unknown")
    assert table("risk.csv")["caution"].str.contains("no stay has 'HR'").all()
    succeeds(f"predict {INPUTS} --out risk.csv --rename Pulse=HR")
    same(table("risk.csv"), risks)


def test_covariates_that_were_forgotten(cli, fails):
    assert "no stay has 'Age', 'Ward': 48" in cli("predict model.zip events.csv --out risk.csv").out
    Path("wide.csv").write_text("stay,time,HR,MAP,Lactate,age\n1,1,80,70,1,65\n")
    assert "'age' among its --static" in fails("predict model.zip wide.csv --out risk.csv")


def test_data_that_shares_no_feature_is_refused(fails):
    Path("other.csv").write_text("stay,time,Na,K\n1,1,140,4\n")
    assert "none of the model's features" in fails("predict model.zip other.csv --out risk.csv --ignore-unknown")


def test_meds_predictions(cli, succeeds):
    origin, events = pd.Timestamp("2020-01-01"), pd.read_csv("events.csv")
    events = events.set_axis(["subject_id", "time", "code", "numeric_value"], axis="columns")
    events["time"] = (origin + pd.to_timedelta(events["time"], unit="h")).dt.floor("s")
    events.to_parquet("meds.parquet")
    stays = pd.read_csv("stays.csv")
    labels = {"subject_id": stays["stay"], "prediction_time": origin + pd.Timedelta("6h")}
    pd.DataFrame(labels | {"boolean_value": stays["flag"] == 1}).to_parquet("labels.parquet")
    data = "meds.parquet --source meds --labels labels.parquet --treatments Gas=Lactate"
    succeeds(f"fit {data} --features 2 --window 6h --step 3h --epochs 1 --out meds.zip")
    # Here the two commonest codes are not the model's.
    pd.concat([events, events.assign(code="Other")]).to_parquet("meds.parquet")
    succeeds(f"predict meds.zip {data} --out risk.parquet")

    options = {"features": ["HR", "MAP"], "treatments": {"Gas": "Lactate"}}
    cohort = datasets.read_meds("meds.parquet", "labels.parquet", "6h", **options)
    found = pd.read_parquet("risk.parquet")
    assert found["subject_id"].tolist() == stays["stay"].tolist()
    np.testing.assert_allclose(found["predicted_boolean_probability"], load("meds.zip").predict(cohort)["risk"], 1e-5)
    assert "the model is for: The 6 hours" in cli(f"predict meds.zip {data} --window 3h --out risk.csv").err


@pytest.fixture
def chunks(monkeypatch):
    """The number of stays in each chunk, which is made small. The first ones end before the last step."""
    edit("stays.csv", lambda rows: rows.assign(left=rows["left"].mask(rows["stay"] < 20, 3)))
    sizes, whole = [], Posterior.impute
    monkeypatch.setattr(impute, "NUMBERS_IN_A_CHUNK", 800)
    monkeypatch.setattr(Posterior, "impute", lambda self, part, *a: sizes.append(len(part)) or whole(self, part, *a))
    return sizes


def test_netcdf_in_chunks_is_the_imputation_of_the_whole(succeeds, chunks, cohort):
    succeeds(f"impute {INPUTS} --draws 4 --interval 0.8 --seed 5 --out filled.nc")
    assert chunks == [5] * 9 + [3]
    found, expected = xr.load_dataset("filled.nc"), load("model.zip").impute(cohort, 4, 0.8, 5)
    xr.testing.assert_allclose(found, expected, rtol=1e-4)
    assert (found["observed"].dtype, found.attrs) == (bool, {"interval": 0.8})


def test_csv_in_chunks_is_the_imputation_of_the_whole(succeeds, chunks, cohort):
    succeeds(f"impute {INPUTS} --out filled.csv")
    assert len(chunks) > 1
    found = table("filled.csv", "time", "feature")
    assert len(found) == 3 * np.ceil(cohort.lengths).sum()
    same(found, load("model.zip").impute(cohort).to_dataframe().loc[found.index])


def test_units_are_checked_although_each_chunk_is_too_small_for_it(fails, succeeds, chunks):
    edit("events.csv", lambda rows: rows.assign(value=rows["value"] + 1000 * (rows["feature"] == "HR")))
    assert "keep them with --accept HR" in fails(f"impute {INPUTS} --out filled.nc")
    succeeds(f"impute {INPUTS} --out filled.nc --accept HR")


@pytest.mark.parametrize(("name", "room"), [("a.csv", 9_000), ("a.nc", 100), ("a.nc", 15_000), ("a.nc", 35_000)])
def test_running_out_of_room_leaves_the_earlier_file(fails, chunks, name, room):
    resource = pytest.importorskip("resource")
    Path(name).write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        assert "File too large" in fails(f"impute {INPUTS} --out {name}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
