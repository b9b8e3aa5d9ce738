"""The tabular peers: summaries of each series, for LightGBM and logistic regression."""

import warnings

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import QuantileTransformer

from pyro_ehr.data.time import step_index


def hourly(cohort, hours):
    """[stay, hour, series] means of the features, then the treatments, with NaN for none."""
    parts = []
    for events in (cohort.measurements, cohort.treatments):
        shape = (len(cohort), hours, len(events.names))
        events = events.take(events.time <= hours)
        cell = np.ravel_multi_index((events.stay, step_index(events.time, 1.0), events.series), shape)
        total, count = (np.bincount(cell, weights, np.prod(shape)) for weights in (events.value, None))
        parts.append((total / np.where(count, count, np.nan)).reshape(shape))
    return np.concatenate(parts, -1)


def summaries(cohort, hours):
    """Ten summaries of each series over the first `hours`, and the static covariates."""
    grid = hourly(cohort, hours)
    seen = ~np.isnan(grid)
    first, last = (np.take_along_axis(g, (~np.isnan(g)).argmax(1)[:, None], 1)[:, 0] for g in (grid, grid[:, ::-1]))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        columns = [statistic(grid, 1) for statistic in (np.nanmean, np.nanmin, np.nanmax, np.nanstd)]
        columns += [np.nanmean(grid[:, start:], 1) for start in (hours // 2, hours * 3 // 4)]
    static = pd.get_dummies(cohort.static).to_numpy(float)
    return np.concatenate([*columns, first, last, last - first, seen.sum(1), static], 1)


def lightgbm(seed=0):
    return LGBMClassifier(
        n_estimators=600,
        learning_rate=0.02,
        num_leaves=15,
        min_child_samples=30,
        colsample_bytree=0.2,
        subsample=0.8,
        subsample_freq=1,
        reg_lambda=10,
        random_state=seed,
        n_jobs=1,
        verbose=-1,
    )


def logistic_regression(seed=0):
    """Ridge, with its strength from cross-validation, on rank-normalised summaries."""
    return make_pipeline(
        QuantileTransformer(n_quantiles=100, random_state=seed),
        SimpleImputer(keep_empty_features=True),
        LogisticRegressionCV(alphas=1 / np.geomspace(1e-3, 3, 8), scoring="neg_log_loss", max_iter=500),
    )


def risks(classifier, train, test, hours):
    """Train on the labelled stays of `train` as they stood at `hours`, and score `test`, or a list of cohorts."""
    labelled = train.labels.notna().to_numpy()
    with warnings.catch_warnings(action="ignore"):
        classifier.fit(summaries(train, hours)[labelled], train.labels[labelled])
        cohorts = test if isinstance(test, list) else [test]
        return classifier.predict_proba(np.concatenate([summaries(cohort, hours) for cohort in cohorts]))[:, 1]
