"""Each mistake gets an error that names its cause."""

from unittest import mock

import numpy as np
import pytest
import torch
from pyro.infer import Trace_ELBO

from pyro_ehr.errors import DataError, LimitError, SettingError, TrainingError
from pyro_ehr.guides import VRNNGuide
from pyro_ehr.inference import Posterior, cross_validate

from .tiny import DEFAULTS, TEST, TRAIN, build, edited, fitted, quick_fit

METHODS = ["predict", "trajectory", "impute", "forecast", "posterior_predictive", "assess", "recalibrate"]
pytestmark = pytest.mark.parametrize("kind", DEFAULTS)


@pytest.mark.parametrize("method", METHODS)
def test_a_cohort_that_the_model_would_misread_is_refused(posterior, method):
    frame = TRAIN.to_frame()
    fahrenheit = frame["value"].mask(frame["feature"] == "Temp", frame["value"] * 1.8 + 32)
    for cohort, cause in [
        (frame, "expected a Cohort, not DataFrame"),
        (edited(TRAIN, frame.replace("HR", "Pulse"), features=None), r"unknown features \['Pulse'\]"),
        (edited(TRAIN, static=TRAIN.static.assign(Ward=1)), r"unknown static covariates \['Ward'\]"),
        (edited(TRAIN, frame.assign(value=fahrenheit)), "'Temp'.*check its unit"),
    ]:
        with pytest.raises(DataError, match=cause):
            getattr(posterior, method)(cohort)


def test_bad_arguments_are_named(posterior):
    bad = {
        "predict": {"interval": [0, 90, np.nan, "90%", None]},
        "trajectory": {"interval": [1], "max_gb": [0]},
        "impute": {"draws": [-1, 2.5, "many", True], "interval": [1.5], "seed": [-1, None], "max_gb": [np.nan, None]},
        "forecast": {"horizon": [0, "-1h", "soon"], "draws": [-1]},
        "posterior_predictive": {
            "hold_out": [0, 1e9, "half"],
            "hide": ["rows"],
            "block": ["0h"],
            "draws": [0],
            "seed": [-1],
        },
    }
    for method, arguments in bad.items():
        for name, values in arguments.items():
            for value in values:
                with pytest.raises(SettingError, match=name):
                    getattr(posterior, method)(TEST, **{name: value})
    with pytest.raises(DataError, match="unknown features"):
        posterior.posterior_predictive(TEST, features=["Pulse"])
    with pytest.raises(DataError, match="no measurement was hidden"):
        posterior.posterior_predictive(TEST, hold_out=1e-9)
    with pytest.raises(DataError, match="unknown stay 'nobody'"):
        posterior.assess(TEST, examples="nobody")


def test_a_result_too_large_is_refused_before_the_model_runs(posterior):
    mistyped = edited(TEST, lengths=[*TEST.lengths[:-1], 9000])
    with mock.patch.object(type(posterior.model), "story", side_effect=AssertionError):
        for call, cause in [
            (lambda: posterior.impute(TEST, draws=10**7), r"40.96 GB.*fewer draws"),
            (lambda: posterior.impute(mistyped, draws=2000), f"longest stay, {TEST.stays[-1]}, has 9,000 steps"),
            (lambda: posterior.trajectory(mistyped, max_gb=0.001), "max_gb=0.001"),
            (lambda: posterior.forecast(TEST, "9000h", draws=2000), "GB"),
            (lambda: posterior.forecast(TEST, "1000d"), "horizon='1000d' is past the limit"),
            (lambda: posterior.posterior_predictive(TEST, draws=10**8), "GB.*lower `draws`"),
            (lambda: posterior.predict(edited(TEST, lengths=[20_000] * 8)), f"stay {TEST.stays[0]} has 20,000 steps"),
        ]:
            with pytest.raises(LimitError, match=cause):
                call()


def test_recalibration_needs_both_outcomes(posterior):
    with pytest.raises(DataError, match="no labels"):
        posterior.recalibrate(TEST.with_labels(None))
    with pytest.raises(DataError, match="one class"):
        posterior.recalibrate(TEST.select(TEST.labels == 0))


def test_fit_refuses_bad_input_before_it_trains(kind):
    model, guide = build(kind, TRAIN)
    settings = [("epochs", 0), ("epochs", 1.5), ("batch_size", 0), ("seed", None), ("seed", -1), ("device", "abacus")]
    settings += [("elbo", Trace_ELBO), *(("validation", value) for value in ("20%", TEST.to_frame()))]
    with mock.patch.object(type(model), "story", side_effect=AssertionError):
        for name, value in settings:
            with pytest.raises(SettingError, match=name):
                quick_fit(model, guide, TRAIN, **{name: value})
        with pytest.raises(SettingError, match="between 0 and 1, not 20"):
            quick_fit(model, guide, TRAIN, validation=20)
        for cohort, validation, cause in [
            (TRAIN.select(TRAIN.labels == 1), None, "one class"),
            (TRAIN.with_labels(None), None, "with labels and this one has none"),
            (TRAIN, TEST.with_labels(None), "validation stays have no labels"),
            (TRAIN, TEST.select(TEST.labels == 0), "validation stays have labels of one class"),
            (TRAIN.with_labels({TRAIN.stays[0]: 0, TRAIN.stays[1]: 1}), 0.1, "too few stays are labelled"),
            (TRAIN.to_frame(), None, "expected a Cohort"),
        ]:
            with pytest.raises(DataError, match=cause):
                quick_fit(model, guide, cohort, validation=validation)


def test_a_model_needs_its_own_guide(kind):
    model, guide = build(kind, TRAIN)
    for pair, cause in [
        ((guide, model), "expected a model"),
        ((model, VRNNGuide), "guide must be an instance"),
        ((model, None), "guide must be an instance"),
        ((model, fitted(kind).guide), "built for another model"),
    ]:
        with pytest.raises(SettingError, match=cause):
            Posterior(*pair)


def test_a_diverged_model_gives_no_result_and_is_not_saved(kind, tmp_path):
    model, guide = build(kind, TRAIN)
    with torch.no_grad():
        model.emission_is_trained.fill_(True)
        for parameter in [*model.emission.parameters(), *guide.parameters()]:
            parameter.fill_(torch.nan)
    posterior = Posterior(model, guide)
    for call, argument in [(posterior.predict, TEST), (posterior.impute, TEST), (posterior.save, tmp_path / "model")]:
        with pytest.raises(TrainingError, match="not finite"):
            call(argument)
    assert not list(tmp_path.iterdir())


def test_cross_validation_refuses_bad_input(kind):
    for folds in (1, 2.5, 41):
        with pytest.raises(SettingError, match="folds"):
            cross_validate(lambda part: fitted(kind), TRAIN, folds)
    with pytest.raises(SettingError, match="must return a Posterior, not tuple"):
        cross_validate(lambda part: build(kind, part), TRAIN, 2)
    with pytest.raises(DataError, match="expected a Cohort"):
        cross_validate(lambda part: fitted(kind), TRAIN.to_frame())
