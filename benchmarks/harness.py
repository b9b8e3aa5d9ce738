"""What the benchmarks share: the data, a cache that makes them resumable, and the default fits."""

import os
import pickle
import statistics
import time
from functools import cache
from pathlib import Path

import pandas as pd
import pyro
import torch
from pyro.infer import SVI, TraceMeanField_ELBO
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

from pyro_ehr import datasets
from pyro_ehr.files import atomic_path
from pyro_ehr.guides import MGPMSGuide, VRNNGuide
from pyro_ehr.inference import Posterior, fit, load
from pyro_ehr.models import MGPMS, VRNN

CACHE = Path(os.environ.get("PYRO_EHR_CACHE", Path.home() / ".cache" / "pyro_ehr")) / "benchmarks"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODELS = {"MGP-MS": (MGPMS, MGPMSGuide), "VRNN": (VRNN, VRNNGuide)}
# The emission trains after, or apart from, all that gives the risk; tables of risk leave it out to save time.
RISK_ONLY = {"weights": {"emission": 0.0}}


def data(name):
    if "PYRO_EHR_DATA" not in os.environ:
        raise SystemExit("set PYRO_EHR_DATA to the folder that holds physionet2012/ and physionet2019/")
    return Path(os.environ["PYRO_EHR_DATA"]) / name


@cache
def challenge(letter, task="mortality", for_trees=False):
    """PhysioNet 2012's set "a", "b" or both. The tabular peers also get the series of weights."""
    features = (*datasets.challenge2012.FEATURES, *["Weight"] * for_trees)
    return datasets.physionet2012(data("physionet2012"), letter, task, features=features)


def cached(name, compute):
    """`compute()`, unless an earlier run left its result. Delete the cache after changing the code."""
    path = CACHE / f"{name}.pickle"
    if not path.exists():
        result = compute()
        with atomic_path(path) as scratch:
            scratch.write_bytes(pickle.dumps(result))
    return pickle.loads(path.read_bytes())


def build(kind, train, **settings):
    model_class, guide_class = MODELS[kind]
    model = model_class.from_cohort(train, **settings)
    return model, guide_class(model)


def trained(name, kind, train, seed=0, settings=None, **options):
    """The posterior of a `fit`, kept in the cache."""
    path = CACHE / f"{name}-{kind}-{seed}.zip"
    if not path.exists():
        fit(*build(kind, train, seed=seed, **settings or {}), train, seed=seed, progress=False, **options).save(path)
    return load(path, DEVICE)


def by_svi(kind, cohort, **settings):
    """The manual's loop: about 350 steps of 64 stays, then recalibration on the tenth that was held out."""
    train, validation = cohort.split(0.1)
    pyro.set_rng_seed(0)
    model, guide = (part.to(DEVICE) for part in build(kind, train, **settings))
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), TraceMeanField_ELBO())
    for _ in range(round(350 * 64 / len(train))):
        for batch in model.batches(train, batch_size=64):
            svi.step(batch)
    return Posterior(model, guide).recalibrate(validation)


def ranking(labels, risk):
    known = labels.notna().to_numpy()
    scores = {"AUROC": roc_auc_score, "AUPRC": average_precision_score, "Brier": brier_score_loss}
    return {name: score(labels[known], risk[known]) for name, score in scores.items()}


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def side_by_side(works, repeats):
    """The median seconds of each of `works`, which take turns after one warm-up, so that drift hits all alike."""
    rounds = [{name: seconds(work) for name, work in works.items()} for _ in range(repeats + 1)]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in works}


def show(title, table, digits=3):
    table = pd.DataFrame(table).T if isinstance(table, dict) else table
    print(f"\n{title}\n{table.astype(float).round(digits).to_string()}", flush=True)
