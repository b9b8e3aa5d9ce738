"""`fit`, `evaluate` and `demo`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import pandas as pd
import pytest
import xarray as xr
from sklearn.metrics import roc_auc_score

from pyro_ehr.cli.messages import in_options
from pyro_ehr.guides import VRNNGuide
from pyro_ehr.inference import fit, load
from pyro_ehr.inference.checkpoints import Checkpoints
from pyro_ehr.models import VRNN

DATA = "events.csv @columns.txt --window 6h"


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_fit_is_the_librarys_fit(succeeds, cohort):
    out = succeeds(
        f"fit {DATA} --model vrnn --step 2h --epochs 1 --batch-size 24 --validation 0.25 --seed 3 --device cpu "
        "--checkpoints run --out model.zip --overwrite"
    )
    model = VRNN.from_cohort(cohort, step="2h", seed=3)
    expected = fit(model, VRNNGuide(model), cohort, seed=3, epochs=1, batch_size=24, validation=0.25, progress=False)
    xr.testing.assert_allclose(load("model.zip").predict(cohort), expected.predict(cohort))
    assert f"measurements after the window: {cohort.notes['measurements after the window']}" in out
    assert any(Path("run").iterdir())


def test_a_model_without_labels_gives_no_risk(succeeds, fails):
    assert "gives no risk" in succeeds("fit events.csv --step 4h --epochs 1 --out imputer.zip")
    assert "trained without labels" in fails("predict imputer.zip events.csv --out risk.csv")


def test_a_leak_stops_training_until_it_is_dropped_or_accepted(fails, succeeds):
    stays = pd.read_csv("stays.csv").assign(flag=[0, 1] * 24, left=6)
    stays.drop(columns="Ward").assign(Score=stays["Age"] + 100 * stays["flag"]).to_csv("stays.csv", index=False)
    line = f"fit {DATA} --step 3h --epochs 1 --out new.zip --overwrite"
    for refused in (line, f"evaluate {DATA} --folds 2"):
        assert re.search("leave it out with --drop Score, or, .* keep it with --accept Score$", fails(refused))
    succeeds(f"{line} --drop Score")
    assert load("new.zip").schema.covariates == ["Age"]
    succeeds(f"{line} --accept Score")
    assert "Accepted by the analyst: The static covariate 'Score'" in succeeds(f"evaluate new.zip {DATA} --resamples 0")


def test_advice_with_several_entries_becomes_one_option():
    assert in_options("pass label_values={'died': 1, 'moved': None}") == "pass --label-values died=1 moved=none"


@pytest.fixture
def ctrl_c(monkeypatch):
    """Pressed once, at the end of the VRNN's first epoch."""
    presses = [KeyboardInterrupt]

    def save(self, progress):
        if progress.epoch and presses:
            raise presses.pop()

    monkeypatch.setattr(Checkpoints, "save", save)


def test_ctrl_c_saves_the_best_model_so_far(cli, ctrl_c):
    status, _, err = cli(f"fit {DATA} --model vrnn --step 3h --out new.zip")
    assert (status, "kept the best weights" in err) == (130, True)
    assert load("new.zip").history["stage"].tolist().count("vrnn") == 1


def test_ctrl_c_ends_cross_validation(cli, ctrl_c):
    status, out, _ = cli(f"evaluate {DATA} --model vrnn --step 3h --folds 2")
    assert (status, "Fold 2" in out, Path("report").exists()) == (130, False, False)


def test_torchrun_has_one_writer(folder, cohort):
    line = f"--standalone --nproc-per-node 2 -m -- pyro_ehr fit {DATA} --model vrnn --step 3h --epochs 1 --out new.zip"
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *line.split()], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("Read 48 stays"), done.stdout.count("Saved")) == (1, 1)
    assert load("new.zip").predict(cohort)["risk"].notnull().all()


@pytest.mark.parametrize("command", ["predict --out a.csv", "impute --out a.nc", "evaluate --out a"])
def test_only_the_first_process_writes_results(succeeds, monkeypatch, command):
    monkeypatch.setenv("RANK", "1")
    assert succeeds(f"{command} model.zip {DATA}") == ""
    assert not list(Path().glob("a*"))


def test_evaluating_a_model(succeeds, cohort):
    out = succeeds("evaluate model.zip events.csv @columns.txt --out scored --resamples 0 --threshold 0.3")
    labelled = cohort.select(cohort.labels.notna())
    auroc = roc_auc_score(labelled.labels, load("model.zip").predict(labelled)["risk"])
    assert metrics("scored")["risk"]["auroc"]["estimate"] == pytest.approx(auroc)
    assert metrics("scored")["settings"]["threshold"] == 0.3
    assert f"auroc: {auroc:.3f}" in out
    assert "This is the training cohort" in out


def test_cross_validation_shows_only_the_stays_asked_for(succeeds):
    for name in ("events.csv", "stays.csv"):
        pd.read_csv(name).assign(stay=lambda rows: "case-" + rows["stay"].astype(str)).to_csv(name, index=False)
    succeeds(f"evaluate {DATA} --folds 2 --step 3h --epochs 1 --resamples 0 --checkpoints run --show-stays case-17")
    page = Path("report/report.html").read_text("utf-8")
    assert (metrics("report")["folds"], metrics("report")["risk"]["stays"]) == (2, 37)
    assert page.count("case-") == page.count("case-17") > 0
    assert sorted(path.name for path in Path("run").iterdir()) == ["fold-1", "fold-2"]


def test_demo(succeeds):
    succeeds("demo --stays 40 --hours 6 --epochs 1")
    scores = pd.read_csv("demo-output/scores.csv", index_col="model")
    assert list(scores.index) == ["vrnn", "mgp-ms", "true risk"]
    for model, name in [("vrnn", "VRNN"), ("mgp-ms", "MGPMS")]:
        folder = Path("demo-output", model)
        assert metrics(folder)["model"] == name
        assert scores.loc[model, "auroc"] == pytest.approx(metrics(folder)["risk"]["auroc"]["estimate"])
        assert matplotlib.image.imread(folder / "stay.png").std() > 0
        assert "measurement" in xr.load_datatree(folder / "checks.nc")["posterior_predictive"]
