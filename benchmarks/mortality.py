"""Default settings against LightGBM on PhysioNet 2012.

python benchmarks/mortality.py [folds | sets | small | few | forecast] [MODEL]
"""

import sys

import numpy as np
import pandas as pd
import tabular
from harness import MODELS, RISK_ONLY, by_svi, cached, challenge, ranking, show, trained
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from pyro_ehr import Cohort, evaluation
from pyro_ehr.data.splits import fold_numbers

DRAWS, HOURS, FOLDS = range(5), (4, 12, 24, 48), 5


def scores(labels, risk):
    slope = LogisticRegression(alpha=0).fit(logit(np.asarray(risk))[:, None], labels).coef_.item()
    return ranking(labels, risk) | {"slope": slope, "mean risk less the rate": risk.mean() - labels.mean()}


def fold(number, for_trees=False):
    cohort, plain = challenge("ab", for_trees=for_trees), challenge("ab")
    numbers = fold_numbers(plain.patients, plain.labels, FOLDS, seed=0)
    return cohort.select(numbers != number), cohort.select(numbers == number)


def fold_risks(kind, number):
    """By hour and expert, for one fold's held-out stays."""
    if kind == "LightGBM":
        return {(kind, hour): tabular.risks(tabular.lightgbm(), *fold(number, True), hour) for hour in HOURS}
    train, test = fold(number)
    posterior = trained(f"fold{number}", kind, train, settings=RISK_ONLY)
    running, alone = posterior.trajectory(test)["risk"], posterior.by_expert(test)["risk"]
    risks = {(kind, hour): running.sel(time=hour).to_numpy() for hour in HOURS}
    return risks | {(f"{kind}, {name} alone", 48): alone.sel(expert=name).to_numpy() for name in alone["expert"].values}


def folds(kinds):
    cohort = challenge("ab")
    parts = [
        pd.concat(
            [
                pd.DataFrame(
                    cached(f"fold{number}-{kind}", lambda a=(kind, number): fold_risks(*a)), fold(number)[1].stays
                )
                for kind in ["LightGBM", *kinds]
            ],
            axis=1,
        )
        for number in range(FOLDS)
    ]
    by_fold = [{name: scores(cohort.labels[part.index], risk) for name, risk in part.items()} for part in parts]
    show("Five folds of sets A and B, mean over the folds", sum(pd.DataFrame(one).T for one in by_fold) / FOLDS, 4)
    risks = pd.concat(parts).loc[cohort.stays]
    for kind in kinds:
        differences = evaluation.compare_risks(risks[kind, 48].to_numpy(), risks["LightGBM", 48].to_numpy(), cohort)
        show(f"{kind} less LightGBM at 48 h over all folds' stays, with the paired 95% interval", differences, 4)


def sets(kinds):
    def compute(kind, how):
        train = challenge("a")
        posterior = by_svi(kind, train, **RISK_ONLY) if how == "SVI" else trained("a", kind, train, 0, RISK_ONLY)
        return posterior.predict(challenge("b"))["risk"].to_numpy()

    cases = [(kind, how) for kind in kinds for how in ("fit", "SVI")]
    risks = {case: cached("-".join(["sets", *case]), lambda case=case: compute(*case)) for case in cases}
    show("Train on set A, score set B", {case: scores(challenge("b").labels, risk) for case, risk in risks.items()}, 4)


def small_cohorts(kinds):
    def compute(name, stays, seed):
        train, test = (challenge(letter, for_trees=name not in MODELS) for letter in "ab")
        train = train.split(stays / len(train), seed)[1]
        if name not in MODELS:
            return tabular.risks(getattr(tabular, name)(seed), train, test, 48)
        return trained(f"small{stays}", name, train, seed, RISK_ONLY).predict(test)["risk"].to_numpy()

    rows = {}
    for stays in (200, 500):
        for name in ("lightgbm", "logistic_regression", *kinds):
            risks = [cached(f"small-{name}-{stays}-{s}", lambda a=(name, stays, s): compute(*a)) for s in DRAWS]
            rows[stays, name] = pd.DataFrame([scores(challenge("b").labels, risk) for risk in risks]).mean()
    show("Small training sets from set A, scored on set B; mean of five draws", rows)


def few_inputs(kinds):
    """400 stays of two features that are noise. One covariate sets the risk, at 12% or 60%."""

    def compute(kind, seed):
        rng, shape = np.random.default_rng([seed, 1]), (10_400, 12, 2)
        frail, values = rng.random(shape[0]) < 0.5, np.where(rng.random(shape) < 0.5, np.nan, rng.normal(size=shape))
        labels = rng.random(shape[0]) < expit(np.where(frail, 0.4, -2.0))
        cohort = Cohort.from_arrays(values, labels=labels, static={"frail": frail * 1.0})
        train, test = cohort.select(range(400)), cohort.select(range(400, shape[0]))
        risk = trained("few", kind, train, seed, RISK_ONLY).predict(test)["risk"].to_numpy()
        return scores(test.labels, risk) | {"risk of the 12% group": risk[~frail[400:]].mean()}

    runs = {kind: [cached(f"few-{kind}-{s}", lambda a=(kind, s): compute(*a)) for s in DRAWS] for kind in kinds}
    show("One covariate; mean of five draws", {kind: pd.DataFrame(found).mean() for kind, found in runs.items()})


def forecast(kinds):
    test = challenge("b")
    hourly = tabular.hourly(test, 48)[..., : len(test.features)]
    truth, spread = hourly[:, 24:36], np.nanstd(hourly, (0, 1))
    last = (
        pd.DataFrame(hourly[:, :24].transpose(1, 0, 2).reshape(24, -1)).ffill().to_numpy()[-1].reshape(len(test), 1, -1)
    )
    # Only cells that have a value to carry forward, which spares that peer its worst cases.
    cells = ~np.isnan(truth - last)
    rows = {"last value": {"MAE": (np.abs(last - truth) / spread)[cells].mean()}}
    for kind in kinds:
        result = trained("whole", kind, challenge("a")).forecast(test.until("24h"), "12h")
        inside = (result["low"].to_numpy() <= truth) & (truth <= result["high"].to_numpy())
        error = np.abs(result["value"].to_numpy() - truth) / spread
        rows[kind] = {"MAE": error[cells].mean(), "90% coverage": inside[~np.isnan(truth)].mean()}
    show("Hours 24 to 36 from the first 24", rows)


if __name__ == "__main__":
    tables = {"folds": folds, "sets": sets, "small": small_cohorts, "few": few_inputs, "forecast": forecast}
    for table in sys.argv[1:2] or tables:
        tables[table](sys.argv[2:] or list(MODELS))
