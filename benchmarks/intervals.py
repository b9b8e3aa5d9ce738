"""How often the 90% interval holds a known risk: PhysioNet 2012's records, with labels drawn from a fitted truth.

python benchmarks/intervals.py [fit | early | svi] [MODEL]
"""

import sys
import warnings
from functools import cache

import numpy as np
import tabular
from harness import MODELS, RISK_ONLY, by_svi, cached, challenge, show, trained
from scipy.special import logit
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import QuantileTransformer

TRUTHS, TERMS, SEED = ("trees", "sparse"), 30, 2


@cache
def parts():
    """Of sets A and B: 2,500 stays that fit the truth, 4,000 to train on, and 1,500 to count on."""
    rest, train = challenge("ab").split(0.5, SEED)
    first, counted = rest.split(0.375, SEED)
    return first, train, counted


def lasso(first, hours):
    """The strongest penalty that leaves about `TERMS` terms."""
    ranks = make_pipeline(QuantileTransformer(n_quantiles=100), SimpleImputer(keep_empty_features=True))
    with warnings.catch_warnings(action="ignore"):
        ranked = ranks.fit_transform(tabular.summaries(first, hours))
    for strength in np.geomspace(0.02, 1, 40):
        regression = LogisticRegression(alpha=1 / strength, l1_ratio=1, max_iter=1000, random_state=0)
        if np.count_nonzero(regression.fit(ranked, first.labels).coef_) >= TERMS:
            return make_pipeline(ranks, regression)
    raise SystemExit(f"the lasso never kept {TERMS} terms")


def true_risks(truth, hours):
    """Of the training and the counted stays. They depend on the first `hours` alone."""

    def compute():
        first, *others = parts()
        classifier = tabular.lightgbm() if truth == "trees" else lasso(first, hours)
        return np.split(tabular.risks(classifier, first, others, hours), [len(others[0])])

    return cached(f"truth-{truth}-{hours}-{SEED}", compute)


def coverage(kind, truth, stays, hours=48, svi=False):
    def compute():
        _, train, counted = parts()
        train = train.with_labels(np.random.default_rng(SEED).random(len(train)) < true_risks(truth, hours)[0])
        train = train if stays == len(train) else train.split(stays / len(train), SEED)[1]
        posterior = by_svi(kind, train, **RISK_ONLY) if svi else trained(name, kind, train, settings=RISK_ONLY)
        return posterior.predict(counted.until(hours))

    name = f"{'svi' if svi else 'fit'}-{truth}-{stays}-{hours}-{SEED}"
    result, true = cached(f"{name}-{kind}", compute), true_risks(truth, hours)[1]
    risk, low, high = (result[part].to_numpy() for part in ("risk", "low", "high"))
    error = np.sqrt(np.mean((logit(risk) - logit(true)) ** 2))
    return {
        "coverage": np.mean((low <= true) & (true <= high)),
        "width / error": np.mean(logit(high) - logit(low)) / 3.29 / error,
        "error": error,
        "mean risk less the truth's": np.mean(risk - true),
    }


if __name__ == "__main__":
    tables = {
        "fit": ("After fit", (500, 2000, 4000), {}),
        "early": ("At hour 12, under a truth of the first 12 hours", (2000,), {"hours": 12}),
        "svi": ("After the stock SVI loop", (2000,), {"svi": True}),
    }
    for title, sizes, options in map(tables.get, sys.argv[1:2] or tables):
        cases = [(kind, truth, stays) for kind in sys.argv[2:] or MODELS for truth in TRUTHS for stays in sizes]
        show(title, {case: coverage(*case, **options) for case in cases})
