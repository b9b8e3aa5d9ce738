"""Events in time with default settings, beside LightGBM at every hour.

python benchmarks/early_warning.py [time | sepsis | ventilation | simulated] [MODEL]
"""

import sys
from functools import cache

import hourly
import numpy as np
import pandas as pd
import xarray as xr
from harness import CACHE, MODELS, RISK_ONLY, build, cached, data, show, trained
from measuring import in_process

from pyro_ehr import datasets, evaluation
from pyro_ehr.data.splits import fold_numbers
from pyro_ehr.inference import fit

FOLDS, HORIZONS, PEER = 5, [6.0, 12.0, 24.0], "LightGBM"


@cache
def sepsis(letter):
    return datasets.physionet2019(data("physionet2019"), letter, timed=True)


@cache
def records():
    return hourly.challenge_records(data("physionet2019"), "ab")


def risks(name, kind, train, test, first=None):
    """Over (stay, time, horizon). The peer has a model for one horizon, 6 hours."""

    def compute():
        if kind == PEER:
            return hourly.risks(train, [test], first=first)[0].expand_dims("horizon", -1)
        return trained(name, kind, train, settings=RISK_ONLY).trajectory(test, horizon=HORIZONS)["risk"].astype("f4")

    return cached(f"{name}-{kind}", compute)


def sepsis_risks(kind, fold=None):
    """Of one fold of set A, or of set B from all of A."""
    train, test = sepsis("a"), sepsis("b")
    if fold is not None:
        held = fold_numbers(train.patients, train.strata, FOLDS, seed=0) == fold
        train, test = train.select(~held), train.select(held)
    return hourly.recorded(risks(f"hourly-sepsis{fold}", kind, train, test, records()["first"]), records())


def scores(risk, cohort, names=("auroc", "auprc", "observed_over_expected")):
    return evaluation.horizon_scores(risk, cohort, horizon=6, resamples=0).loc[list(names), "estimate"].to_dict()


def calibration(title, found, cohort, bands):
    tables = {
        (kind, horizon): evaluation.horizon_scores_by_hour(risk, cohort, bands, horizon=horizon, resamples=0)
        for kind, risk in found.items()
        for horizon in risk["horizon"].to_numpy()
    }
    ratios = {case: table["estimate"].xs("observed_over_expected", level=-1) for case, table in tables.items()}
    show(f"{title}: observed over expected, by horizon and hours into the stay", ratios, 2)


def sepsis_tables(kinds):
    home, away, rows, joined = sepsis("a"), sepsis("b"), {}, {}
    for kind in [PEER, *kinds]:
        folds, other = [sepsis_risks(kind, fold) for fold in range(FOLDS)], sepsis_risks(kind)
        joined[kind] = xr.concat(folds, "stay", join="outer")
        near = joined[kind].sel(horizon=6)
        # Each fold's alarms take their threshold from the other folds.
        alarms = []
        for part in folds:
            rest = home.select(~home.stays.isin(part["stay"].to_numpy()))
            alarms.append(part.sel(horizon=6) / hourly.best_threshold(near, rest, records()))
        utility = hourly.utility(xr.concat(alarms, "stay", join="outer"), 1.0, home, records())
        rows["five folds of A", kind] = scores(near, home) | {"utility": utility}
        threshold = hourly.best_threshold(near, home, records())
        utility = hourly.utility(other.sel(horizon=6), threshold, away, records())
        rows["A to B", kind] = scores(other, away) | {"utility": utility}
    show("Sepsis within 6 h, over all hours at risk", dict(sorted(rows.items())), 4)
    calibration("Five folds of A", joined, home, [(0, 12), (12, 48), (48, None)])


def ventilation(kinds):
    train, test = (datasets.physionet2012(data("physionet2012"), letter, "ventilation", timed=True) for letter in "ab")
    found = {kind: risks("hourly-ventilation", kind, train, test) for kind in [PEER, *kinds]}
    # Most ventilation is charted in the first hours, and knowing that alone gives a high AUROC.
    rows = {
        (f"from hour {start}", kind): scores(risk.sel(time=slice(start, None)), test)
        for start in (1, 6)
        for kind, risk in found.items()
    }
    show("Ventilation within 6 h: train on set A, score set B", rows, 4)
    calibration("Set B", found, test, [(0, 4), (4, 12), (12, None)])


def simulated(kinds):
    """The mean over new stays at risk at hour 6, against what befell them whatever the censoring."""
    train, test = datasets.simulate(2000, timed=True, censoring=0.4), datasets.simulate(10_000, seed=1, timed=True)
    truth = test.truth.isel(stay=(test.truth["first_time"] > 6).to_numpy())
    ahead, event = xr.DataArray(HORIZONS, {"ahead": HORIZONS}), truth["event"]
    rows = {"truth": ((truth["first_event"] == event) & (truth["first_time"] <= 6 + ahead)).mean("stay")}
    for kind in kinds:
        found = trained("hourly-simulated", kind, train, settings=RISK_ONLY).incidence(test, at=6)
        rows[kind] = found["risk"].sel(ahead=HORIZONS).mean("stay")
    rows = {name: mean.transpose("event", "ahead").to_series() for name, mean in rows.items()}
    show(f"Cumulative incidence from hour 6; {np.mean(train.strata == 0):.0%} of training stays are censored", rows)


def time(kinds):
    """From the cohort to a model, with the peer's features. Run it on an idle machine."""
    train = sepsis("a")

    def ours(kind):
        fit(*build(kind, train, **RISK_ONLY), train, progress=False).save(CACHE / f"hourly-sepsisNone-{kind}-0.zip")

    CACHE.mkdir(parents=True, exist_ok=True)
    first = records()["first"]
    rows = {PEER: in_process(lambda: hourly.risks(train, [], first=first))}
    table = pd.DataFrame(rows | {kind: in_process(lambda kind=kind: ours(kind)) for kind in kinds}).T
    show("A risk-only fit on all of set A", table.assign(**{"x peer": table["s"] / table.loc[PEER, "s"]}), 1)


if __name__ == "__main__":
    tables = {"time": time, "sepsis": sepsis_tables, "ventilation": ventilation, "simulated": simulated}
    for table in sys.argv[1:2] or tables:
        tables[table](sys.argv[2:] or list(MODELS))
