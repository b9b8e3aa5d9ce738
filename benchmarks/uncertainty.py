"""Intervals against the simulator's truth: of the risk given the record, and of a stay's 12-hour mean."""

import numpy as np
from harness import MODELS, RISK_ONLY, show, trained

from pyro_ehr import datasets
from pyro_ehr.datasets.simulator import FEATURES, NOISE

HOURS = 24


def risk_intervals(test):
    rows, truth = {}, datasets.risk_given_record(test)
    for kind in MODELS:
        for stays in (200, 1000, 4000):
            result = trained(f"simulated{stays}", kind, datasets.simulate(stays, HOURS), settings=RISK_ONLY).predict(
                test
            )
            rows[kind, stays] = {
                "width": (result["high"] - result["low"]).mean().item(),
                "holds the risk given the record": ((result["low"] <= truth) & (truth <= result["high"])).mean().item(),
                "error": np.abs(result["risk"] - truth).mean().item(),
            }
    show("90% risk intervals by the number of training stays", rows)


def mean_intervals(test):
    rows, first, rng = {}, {"time": slice(12)}, np.random.default_rng(0)
    exact = test.truth["value"].isel(first)
    noise = NOISE * FEATURES["spread"].to_numpy() * rng.standard_normal(exact.shape)
    would_show = exact.copy(data=np.where(FEATURES["skewed"], exact * np.exp(noise), exact + noise))
    for kind in MODELS:
        posterior = trained("simulated-imputer", kind, datasets.simulate(600, HOURS).with_labels(None))
        result = posterior.impute(test, draws=200).isel(first)
        sample, complete = result["sample"], result["value"].where(result["observed"], would_show)
        shuffled = sample.copy(data=rng.permuted(sample.to_numpy(), axis=0))
        cases = {
            "joint": (sample, complete),
            "cell by cell": (shuffled, complete),
            "joint, noise-free": (sample, exact),
        }
        for name, (draws, truth) in cases.items():
            low, high = draws.mean("time").quantile([0.05, 0.95], "draw", method="weibull")
            # Where every hour was measured, the interval is a point, rounded to single precision.
            mean, slack = truth.mean("time"), 1e-6 * high
            rows[kind, name] = ((low - slack <= mean) & (mean <= high + slack)).mean("stay").to_series()
    show("Coverage of 90% intervals for the mean of the first 12 hours", rows)


if __name__ == "__main__":
    risk_intervals(datasets.simulate(1000, HOURS, seed=1))
    mean_intervals(datasets.simulate(400, HOURS, seed=1))
