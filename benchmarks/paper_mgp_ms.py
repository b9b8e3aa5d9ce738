"""The MGP-MS paper's experiments, on PhysioNet 2012 in place of its private cohort: train on set A, score set B.

python benchmarks/paper_mgp_ms.py {ventilation | mortality} [METHOD ...]
"""

import argparse
import warnings
from functools import partial

import numpy as np
import pandas as pd
import tabular
import xarray as xr
from harness import RISK_ONLY, cached, challenge, data, ranking, show
from lifelines import CoxPHFitter
from sklearn.metrics import roc_auc_score

from pyro_ehr import evaluation
from pyro_ehr.guides import MGPMSGuide
from pyro_ehr.inference import fit
from pyro_ehr.models import MGPMS

STEP = 4
# The paper's preset, with a network, draws and epochs that a CPU can afford.
ANY_HEAD = {"preset": "paper", "width": 64, "layers": 2, "draws": 8}
SMALL = ANY_HEAD | {"heads": 4, "feed_forward": 128}
EPOCHS = 30


class SeesWholeRecord(MGPMS):
    """The leak in the authors' implementation: every step's input is conditioned on the later measurements too."""

    def filtered(self, batch, gp):
        noise = self.sample_paths(batch).movedim(-3, 0)
        grid = gp.draws(noise if batch.is_training else noise[0], causal=False)
        return grid, grid


def ours(settings, task, hours, model_class=MGPMS):
    train = challenge("a", task)
    model = model_class.from_cohort(train, **settings)
    epochs = EPOCHS if model.settings.recipe == "paper" else None
    posterior = fit(model, MGPMSGuide(model), train, epochs=epochs, progress=False)
    return posterior.trajectory(challenge("b", task))["risk"].sel(time=hours).to_numpy()


def each_hour(classifier, task, hours):
    train, test = (challenge(letter, task, for_trees=True) for letter in "ab")
    return np.stack([tabular.risks(classifier(), train, test, hour) for hour in hours], 1)


def event_times(task):
    """When set A's events happened: the day of death, or the hour of the first ventilation."""
    if task == "mortality":
        return pd.read_csv(data("physionet2012") / "Outcomes-a.txt", index_col="RecordID")["Length_of_stay"].clip(2)
    whole = challenge("a")
    return whole.treatments.to_frame("treatment", whole.stays).groupby("stay")["time"].min().apply(np.ceil)


def cox(task, hours):
    """Ridge Cox models. Stays without the event stay at risk to the end, so 1 - S(end) is the chance of the event."""
    train, test = (challenge(letter, task, for_trees=True) for letter in "ab")
    train = train.select(train.labels.notna())
    event = train.labels.to_numpy(bool)
    times = event_times(task).reindex(train.stays).to_numpy()
    end = times[event].max()
    duration = np.where(event, times, end + 1)

    def risks(known, rows, new, penalty):
        scaler = tabular.logistic_regression()[:-1].fit(known[rows])
        known, new = scaler.transform(known[rows]), scaler.transform(new)
        varies = known.std(0) > 1e-6
        table = pd.DataFrame(known[:, varies]).rename(columns=str).assign(duration=duration[rows], event=event[rows])
        model = CoxPHFitter(penalizer=penalty).fit(table, "duration", "event", batch_mode=True)
        return 1 - model.predict_survival_function(new[:, varies], [end]).to_numpy()[0]

    with warnings.catch_warnings(action="ignore"):
        last, held = tabular.summaries(train, hours[-1]), np.arange(len(train)) % 4 == 0
        penalty = max((0.03, 0.1, 0.3, 1), key=lambda p: roc_auc_score(event[held], risks(last, ~held, last[held], p)))
        by_hour = [
            risks(tabular.summaries(train, hour), slice(None), tabular.summaries(test, hour), penalty) for hour in hours
        ]
    return np.stack(by_hour, 1)


METHODS = {
    "logistic": partial(each_hour, tabular.logistic_regression),
    "LightGBM": partial(each_hour, tabular.lightgbm),
    "Cox": cox,
    "paper": partial(ours, SMALL),
    "OU": partial(ours, SMALL | {"kernel": "ou"}),
    "staged": partial(ours, SMALL | {"joint": False}),
    "MGP-GRU": partial(ours, ANY_HEAD | {"head": "gru"}),
    "MGP-TCN": partial(ours, ANY_HEAD | {"head": "tcn", "layers": 3}),
    "whole-record": partial(ours, SMALL, model_class=SeesWholeRecord),
    "default": partial(ours, RISK_ONLY),
    "default-GRU": partial(ours, RISK_ONLY | {"head": "gru"}),
    "default-TCN": partial(ours, RISK_ONLY | {"head": "tcn"}),
}


def scores(method, task):
    test = challenge("b", task)
    hours = list(range(STEP, round(test.window) + 1, STEP))
    risks = cached(f"paper-{task}-{method}", partial(METHODS[method], task, hours))
    trajectory = xr.DataArray(risks, {"stay": test.stays, "time": hours}, ("stay", "time"))
    steadiness = evaluation.trajectory_scores(trajectory)[["consistency", "mse"]].mean() * 1000
    by_hour = {hour: ranking(test.labels, risks[:, hours.index(hour)]) for hour in hours}
    shown = hours if len(hours) < 4 else (4, 12, 24, 48)
    row = {f"{name} {hour} h": by_hour[hour][name] for name in ("AUROC", "AUPRC") for hour in shown}
    return row | steadiness.add_suffix(" x 1000").to_dict()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("task", choices=["ventilation", "mortality"])
    parser.add_argument("methods", nargs="*", default=METHODS)
    options = parser.parse_args()
    show(options.task, {method: scores(method, options.task) for method in options.methods})
