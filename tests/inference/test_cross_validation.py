import json

import numpy as np
import pandas as pd
import pytest

from pyro_ehr import evaluation
from pyro_ehr.errors import SettingError
from pyro_ehr.inference import Posterior, cross_validate

from .tiny import DEFAULTS, TRAIN, assert_close, build, edited, fitted, quick_fit, simulated

COHORT = edited(TRAIN, patients=np.arange(len(TRAIN)) // 2, labels=TRAIN.labels[2:]).until("8h")


@pytest.mark.parametrize("kind", DEFAULTS)
def test_each_stay_is_scored_by_a_model_that_never_saw_its_patient(kind, tmp_path):
    folds = []

    def train(part):
        folds.append((part, quick_fit(*build(kind, part), part, epochs=1)))
        return folds[-1][1]

    results = cross_validate(train, COHORT, folds=2, examples=COHORT.stays[:1])
    held = [COHORT.select(~COHORT.stays.isin(part.stays)) for part, _ in folds]
    assert sorted([*held[0].stays, *held[1].stays]) == sorted(COHORT.stays)
    assert list(results.risk["stay"]) == list(COHORT.stays)
    for (part, posterior), others in zip(folds, held, strict=True):
        assert not set(part.patients) & set(others.patients)
        assert_close(results.risk.sel(stay=others.stays), posterior.predict(others))
        assert_close(results.trajectory.sel(stay=others.stays), posterior.trajectory(others))
    observed = results.checks["observed_data"]
    assert observed["outcome"].to_series().to_dict() == COHORT.labels.dropna().to_dict()
    assert list(observed["cell"]) == list(range(observed.sizes["cell"]))
    assert results.checks["constant_data"].dataset["feature_sd"].groupby("feature").std().max() < 1e-9
    assert list(results.examples["stay"]) == list(COHORT.stays[:1])
    assert set(results.history["fold"]) == {1, 2}

    if kind == "mgp":
        metrics = evaluation.report(results, tmp_path, resamples=10)
        assert metrics == json.loads((tmp_path / "metrics.json").read_text())
        assert (metrics["folds"], metrics["is_training_cohort"]) == (2, False)
        assert 0 < metrics["risk"]["auroc"]["estimate"] <= 1


def test_a_held_out_stays_values_do_not_reach_its_fold_mates():
    stay, parts = COHORT.stays[5], []
    frame = COHORT.to_frame()
    frame.loc[frame["stay"] == stay, "value"] *= 1.5

    def train(part):
        parts.append(part.stays)
        return quick_fit(*build("mgp", part), part, epochs=1, validation=0.3)

    cohorts = COHORT, edited(COHORT, frame, patients=COHORT.patients, window=COHORT.window)
    before, after = (cross_validate(train, cohort, folds=2).risk["risk"].to_series() for cohort in cohorts)
    trained_on_it = next(stays for stays in parts if stay not in stays)
    mates = COHORT.stays.difference(trained_on_it).drop(stay)
    pd.testing.assert_series_equal(before[mates], after[mates], atol=1e-5)
    assert (before - after)[trained_on_it].abs().max() > 1e-4


def test_a_model_built_outside_the_fold_is_refused():
    with pytest.raises(SettingError, match="inside the function"):
        cross_validate(lambda part: fitted("mgp"), TRAIN, folds=2)
    kept = []

    def train_once(part):
        kept.append(Posterior(*build("mgp", part)))
        return kept[0]

    with pytest.raises(SettingError, match="inside the function"):
        cross_validate(train_once, COHORT, folds=2)


def test_an_imputer_with_no_diagnostics_is_cross_validated():
    cohort = edited(COHORT, labels=None, step=None)
    results = cross_validate(lambda part: Posterior(*build("vrnn", part, uncertainty_gate=False)), cohort, folds=2)
    assert results.risk is None
    assert not results.diagnostics
    assert evaluation.imputation_scores(results.checks)["mae"].min() > 0


def test_folds_with_unequal_numbers_of_prior_draws_join_without_gaps():
    cohort = simulated(201, hours=4)
    results = cross_validate(lambda part: Posterior(*build("mgp", part)), cohort, folds=2)
    prior = results.checks["prior_predictive"]
    assert prior.sizes["draw"] == 9
    assert prior["measurement"].notnull().all() & prior["outcome"].notnull().all()
