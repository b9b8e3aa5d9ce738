"""Events in time."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from pyro_ehr import datasets, evaluation
from pyro_ehr.cli import main
from pyro_ehr.datasets.challenge2019 import COLUMNS
from pyro_ehr.inference import load

ONSETS = "--labels stays.csv --end Left --onset decline=Fell --onset Home"
DATA = f"events.csv {ONSETS}"
STAYS = 60
# By stay: a third decline, a third go home, and the rest are censored.
KIND, HOUR = np.arange(STAYS) % 3, 4.5 + np.arange(STAYS) % 7


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """In the place of the labelled tables and their model."""
    folder = tmp_path_factory.mktemp("timed")
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product([range(STAYS), range(1, 13)], names=["stay", "time"])
    pd.DataFrame(rng.normal([85, 75], 8, (len(index), 2)), index, ["HR", "MAP"]).to_csv(folder / "events.csv")
    stays = {"Fell": np.where(KIND == 0, HOUR, np.nan), "Home": np.where(KIND == 1, HOUR, np.nan), "Left": 12}
    pd.DataFrame(stays).to_csv(folder / "stays.csv", index_label="stay")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(shlex.split(f"fit {DATA} --horizon 4h --step 1h --epochs 1 --out model.zip")) == 0
    pd.read_csv(folder / "events.csv").eval("HR = HR + 1").to_csv(folder / "new.csv", index=False)
    return folder


def read(**options):
    return datasets.read_table("new.csv", **options)


def with_onsets():
    return read(labels="stays.csv", end="Left", onsets={"decline": "Fell", "Home": "Home"})


def written(*keys):
    return pd.read_csv("out.csv", index_col=list(keys), dtype={"stay": str})


def assert_holds(table, result):
    expected = result[["risk", "low", "high"]].to_dataframe().reset_index().set_index(table.index.names).dropna()
    table = table.dropna(subset="risk")
    assert len(table) == len(expected) > 0
    np.testing.assert_allclose(table[["risk", "low", "high"]], expected.loc[table.index, ["risk", "low", "high"]])


def early_warning():
    return json.loads(Path("report/metrics.json").read_text())["early_warning"]


def test_the_model_has_the_kinds_and_the_horizon(succeeds):
    posterior = load("model.zip")
    assert (posterior.schema.onsets, posterior.horizon) == ({"decline": 20, "Home": 20}, 4)
    assert "decline" in succeeds(f"describe {DATA}")


@pytest.mark.parametrize("options", ["", "--onset decline=Fell Home", f"{ONSETS} --no-labels"])
def test_new_stays_need_no_onsets(succeeds, options):
    out = succeeds(f"predict model.zip new.csv {options} --out out.csv")
    assert ("taken as at risk throughout" in out) == options.startswith("--onset")
    table = written("stay", "event", "horizon")
    assert (list(table), len(table)) == (["risk", "low", "high", "hour", "caution"], 2 * STAYS)
    assert_holds(table, load("model.zip").predict(read()))


def test_a_stay_whose_event_has_happened_has_no_risk(succeeds):
    out = succeeds(f"predict model.zip new.csv {ONSETS} --horizon 2h --out out.csv")
    assert "decline in 20, Home in 20, no event seen in 20" in out
    table = written("stay").query("event == 'decline' and horizon == 2")
    assert table["risk"].isna().tolist() == (KIND < 2).tolist()
    assert table["caution"][KIND < 2].str.contains("no longer at risk").all()


def test_a_trajectory_has_the_steps_at_risk(succeeds):
    succeeds(f"predict model.zip new.csv {ONSETS} --trajectory --horizon 1h --horizon 3h --out out.csv")
    table = written("stay", "time", "event", "horizon")
    last_steps = table.reset_index().groupby("stay", sort=False)["time"].max()
    assert last_steps.tolist() == np.where(KIND < 2, HOUR - 0.5, 12).tolist()
    assert_holds(table, load("model.zip").trajectory(with_onsets(), horizon=[1, 3]))


@pytest.mark.parametrize(("typed", "at"), [("6", "6h"), ("end", None)])
def test_cumulative_incidence(succeeds, typed, at):
    succeeds(f"predict model.zip new.csv --at {typed} --out out.csv")
    table = written("stay", "event", "horizon")
    assert set(table["hour"]) == {6 if at else 12}
    assert_holds(table, load("model.zip").incidence(read(), at).rename(ahead="horizon"))


def test_impute_fills_in_whole_records(succeeds):
    succeeds(f"impute model.zip new.csv {ONSETS} --out out.nc")
    assert xr.load_dataset("out.nc")["value"].notnull().sum() == STAYS * 12 * 2


def test_evaluate_follows_the_alarm_policy(succeeds):
    policy = "--event Home --horizon 2h --threshold 0.05 --silence 3h"
    out = succeeds(f"evaluate model.zip new.csv {ONSETS} {policy} --resamples 0")
    risks = load("model.zip").trajectory(with_onsets(), horizon="2h").sel(event="Home")
    expected = evaluation.alarm_scores(risks, with_onsets(), 0.05, "3h", resamples=0)["estimate"]
    assert "For Home within 2 h" in out
    assert f"false_alarms_per_day: {expected['false_alarms_per_day']:.3f}" in out
    assert [early_warning()[name] for name in ("event", "horizon", "silence")] == ["Home", 2, 3]


def test_cross_validation(succeeds):
    options = "--folds 2 --epochs 1 --step 1h --horizon 3h --horizon 1h --false-alarms-per-day 5 --resamples 0"
    assert "`" not in succeeds(f"evaluate {DATA} {options}")
    assert {row["horizon"] for row in early_warning()["by_horizon"]} == {1, 3}
    assert early_warning()["alarms"]["budget"] == 5


def test_a_public_source_is_read_in_time_for_a_timed_model(succeeds):
    Path("training_setA").mkdir()
    for stay, rows in pd.read_csv("events.csv").rename(columns={"time": "ICULOS"}).groupby("stay"):
        record = rows.assign(SepsisLabel=(rows["ICULOS"] > HOUR[stay] - 4) * int(KIND[stay] == 0))
        record.reindex(columns=COLUMNS).to_csv(f"training_setA/p{stay}.psv", sep="|", index=False, na_rep="NaN")
    out = succeeds("fit . --source physionet2019 --timed --horizon 3h --epochs 1 --out sepsis.zip")
    assert "the risk of sepsis up to 3 h ahead" in out
    assert "sepsis in 20" in succeeds("predict sepsis.zip . --source physionet2019 --horizon 2h --out out.csv")
    assert set(written("event", "horizon").index) == {("sepsis", 2)}


def test_demo(succeeds):
    succeeds("demo --timed --stays 90 --hours 12 --epochs 1")
    scores = pd.read_csv("demo-output/scores.csv", index_col="model")
    metrics = json.loads(Path("demo-output/vrnn/metrics.json").read_text())
    assert scores.loc["vrnn", "auroc"] == pytest.approx(metrics["early_warning"]["auroc"]["estimate"])


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (f"describe {DATA} --label Fell", "--label is for one label for each stay, and --onset for events in time"),
        (f"describe {DATA} --onset decline=Left", "'decline'"),
        ("describe events.csv --onset Fell", "no column 'Fell'; name the right one with --onset"),
        ("describe events.csv --timed", "--timed does not go with --source table"),
        ("describe . --source physionet2012 --timed", "--timed needs --task ventilation"),
        ("fit events.csv --horizon 6h --out other.zip", "unless the outcome is in time; see --onset"),
        ("predict model.zip new.csv --horizon 5h --out out.csv", "not within the 4 h that the model learned"),
        ("predict model.zip new.csv --at 2.5h --out out.csv", "--at 2.5h must be the end of a step"),
        ("predict model.zip new.csv --at 2h --horizon 1h --out out.csv", "--at gives every horizon"),
        ("predict model.zip new.csv --at 2h --trajectory --out out.csv", "not allowed with"),
        ("predict model.zip . --source meds --out out.parquet", "write events in time to a .csv"),
        ("evaluate model.zip new.csv --onset decline=Fell", "no column 'Fell'"),
        ("evaluate model.zip new.csv --labels stays.csv --onset Fell", "outcome is the time until decline or Home"),
        (f"evaluate {DATA} --folds 2 --event death", "--event death must be one of decline, Home"),
        (f"evaluate {DATA} --folds 2 --silence soon", "--silence soon"),
        (f"evaluate {DATA} --folds 2 --threshold 0.1 --false-alarms-per-day 1", "not allowed with"),
        ("evaluate events.csv --folds 2 --silence 2h", "--silence is for events in time"),
    ],
)
def test_refusals(fails, line, problem):
    message = fails(line)
    assert problem in message
    assert "`" not in message
