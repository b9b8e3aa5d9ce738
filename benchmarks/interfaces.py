"""Time and peak memory of all that users call, beside a peer or a floor. Run it on an idle Linux machine.

The stays are the first 48 hours of PhysioNet 2019's, which are of unequal length; no setting was chosen on them.
python benchmarks/interfaces.py [start | readers | peers | python | shell] [STAYS ...]
"""

import gzip
import lzma
import sys
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import peers
import speed
import torch
from harness import MODELS, build, cached, data, show
from measuring import command, in_new_python, in_process, products_alone
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

from pyro_ehr import datasets, evaluation
from pyro_ehr.inference import Results, fit, load

SIZES = (1, 200, 20_000)
# 100 draws of more stays would be past the limit on a result's size.
MOST_DRAWN = 200
SCRATCH = TemporaryDirectory()
FOLDER = Path(SCRATCH.name)


@cache
def stays(count=None):
    if count is None:
        return datasets.physionet2019(data("physionet2019"), window="all").until("48h")
    return speed.stays(count, stays())


def one_epoch(kind, cohort):
    return fit(*build(kind, cohort), cohort, epochs=1, validation=0, progress=False)


@cache
def saved(kind):
    """A model's speed does not depend on how well it was trained."""
    one_epoch(kind, stays(200)).save(FOLDER / f"{kind}.zip")
    return FOLDER / f"{kind}.zip"


def start():
    libraries = "import torch, pyro, gpytorch, pandas, xarray"
    return {
        "pyro-ehr --help": command("--help"),
        "import pyro_ehr": in_new_python("import pyro_ehr"),
        "  floor: Python alone": in_new_python("pass"),
        "import pyro_ehr.datasets": in_new_python("from pyro_ehr import datasets"),
        "import pyro_ehr.evaluation": in_new_python("from pyro_ehr import evaluation"),
        "  floor: import pandas, xarray": in_new_python("import pandas, xarray"),
        "import pyro_ehr.inference": in_new_python("from pyro_ehr import inference"),
        f"  floor: {libraries}": in_new_python(libraries),
        "  peer: import pypots": in_new_python("from pypots import classification, imputation"),
    }


def readers():
    def read_csvs(folder):
        return lambda: [pd.read_csv(path, low_memory=False) for path in data(folder).rglob("*.csv.gz")]

    meds = data("mimic-iv-demo") / "mimic_iv_demo_meds_events.parquet"
    works = {
        "physionet2012": lambda: datasets.physionet2012(data("physionet2012")),
        "  floor: gunzip": lambda: gzip.decompress((data("physionet2012") / "set-a.tar.gz").read_bytes()),
        "physionet2019": lambda: datasets.physionet2019(data("physionet2019")),
        "  floor: unxz": lambda: lzma.decompress((data("physionet2019") / "training_setA.tar.xz").read_bytes()),
        "mimic3": lambda: datasets.mimic3(data("mimic-iii-demo")),
        "  floor: read_csv of MIMIC-III": read_csvs("mimic-iii-demo"),
        "mimic4": lambda: datasets.mimic4(data("mimic-iv-demo")),
        "  floor: read_csv of MIMIC-IV": read_csvs("mimic-iv-demo"),
        "read_meds": lambda: datasets.read_meds(meds, window="48h"),
        "  floor: read_parquet": lambda: pd.read_parquet(meds),
    }
    return {name: in_process(work) for name, work in works.items()}


def bootstrap_by_sklearn(labels, risk, resamples):
    for rows in np.random.default_rng(0).integers(len(labels), size=(resamples, len(labels))):
        for score in (roc_auc_score, average_precision_score, brier_score_loss):
            score(labels[rows], risk[rows])


def peers_at(count):
    cohort, path = stays(count), as_table(count)
    inputs = {name: part[:count] for name, part in peers.arrays(stays(max(count, 200)))[0].items()}
    brits = partial(peers.brits, inputs["X"].shape[-1], epochs=1)
    peer, risk = brits(batch_size=peers.PREDICTION_BATCH), np.random.default_rng(0).random(count)
    works = {
        "read_table": lambda: datasets.read_table(path, end="end", window="48h"),
        "read_csv": lambda: pd.read_csv(path),
        "BRITS predict": lambda: peer.predict({"X": inputs["X"]}),
    }
    if count <= 200:
        works["BRITS step"] = peers.brits_step(inputs, batch_size=count)
    if count > 1:
        works["BRITS, one epoch"] = lambda: brits().fit(inputs)
        works["risk_scores, 200 resamples"] = lambda: evaluation.risk_scores(risk, cohort, resamples=200)
        works["scikit-learn, 200 resamples"] = lambda: bootstrap_by_sklearn(inputs["y"], risk, 200)
    return {name: in_process(work) for name, work in works.items()}


def python_at(count, kind):
    cohort, posterior, found = stays(count), load(saved(kind)), {}
    works = {
        "predict": lambda: found.update(risk=posterior.predict(cohort)),
        "trajectory": lambda: found.update(trajectory=posterior.trajectory(cohort)),
        "impute": lambda: posterior.impute(cohort),
        "posterior_predictive": lambda: found.update(checks=posterior.posterior_predictive(cohort)),
        "forecast": lambda: posterior.forecast(cohort.until("24h")),
    }
    if count <= MOST_DRAWN:
        works["impute, 100 draws"] = lambda: posterior.impute(cohort, draws=100)
        works["SVI.step"] = speed.svi_step(*build(kind, stays(200)), cohort, count)
    if count > 1:
        works["fit, one epoch"] = lambda: one_epoch(kind, cohort)
    rows = {name: in_process(work) for name, work in works.items()}
    if count == 200:
        rows = {name: row | {"products alone, s": products_alone(works[name])} for name, row in rows.items()}
    details = {"history": posterior.history, "diagnostics": posterior.diagnostics(cohort)}
    results = Results(cohort, kind, cohort.window, cohort.population, **found, **details)
    works = {
        "imputation_scores": lambda: evaluation.imputation_scores(results.checks),
        "report": lambda: evaluation.report(results, FOLDER / "report"),
    }
    if count == 1:
        weights, live = posterior.model.state_dict(), posterior.monitor()
        works["monitor.update"] = lambda: live.update(live.time + 1, {"HR": 90, "MAP": 70, "Resp": 20})
        works["save"] = lambda: posterior.save(FOLDER / "copy.zip")
        works["  floor: torch.save"] = lambda: torch.save(weights, FOLDER / "weights")
        works["load"] = lambda: load(FOLDER / "copy.zip")
        works["  floor: torch.load"] = lambda: torch.load(FOLDER / "weights")
    return rows | {name: in_process(work) for name, work in works.items()}


@cache
def as_table(count):
    cohort, path = stays(count), FOLDER / f"stays-{count}.csv"
    by_stay = pd.DataFrame({"label": cohort.labels.astype(int), "end": cohort.lengths})
    cohort.to_frame().join(by_stay, on="stay").to_csv(path, index=False)
    return path


def shell_at(count, kind):
    source, model = [as_table(count), "--end", "end", "--window", "48h"], FOLDER / f"shell-{kind}.zip"
    training = ["--model", kind.lower(), "--epochs", 1, "--validation", 0, "--out", model, "--overwrite"]
    rows = {"describe": command("describe", *source)}
    fitted = command("fit", as_table(max(count, 200)), *source[1:], *training)
    if count > 1:
        rows["fit, one epoch"] = fitted
    for name, out in [("predict", "risks.csv"), ("impute", "imputed.nc"), ("evaluate", "report")]:
        rows[name] = command(name, model, *source, "--out", FOLDER / out)
    return rows


def table(name, measure, cases):
    found = {
        case: pd.DataFrame(cached("-".join(map(str, ["interfaces", name, *case])), partial(measure, *case))).T
        for case in cases
    }
    show(name, pd.concat({" ".join(map(str, case)): rows for case, rows in found.items()}, axis=1), 4)


if __name__ == "__main__":
    print(f"{torch.get_num_threads()} threads")
    sizes = [(int(count),) for count in sys.argv[2:] or SIZES]
    each_model = [(*size, kind) for kind in MODELS for size in sizes]
    tables = {"start": (start, [()]), "readers": (readers, [()]), "peers": (peers_at, sizes)}
    tables |= {"python": (python_at, each_model), "shell": (shell_at, each_model)}
    for name in sys.argv[1:2] or tables:
        table(name, *tables[name])
