"""A `Posterior` keeps its answers, whatever happens to the model afterwards."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

from pyro_ehr.errors import SettingError
from pyro_ehr.inference import Posterior, load

from .tiny import DEFAULTS, TRAIN, assert_close, build, fitted, quick_fit

FEW = TRAIN.select(TRAIN.stays[:12]).until("4h")


@pytest.fixture(autouse=True)
def own_store():
    with pyro.get_param_store().scope():
        yield


def svi_step(model, guide):
    SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO()).step(next(model.batches(FEW)))


def answers(posterior):
    return posterior.impute(FEW).assign(risk=posterior.predict(FEW)["risk"].drop_attrs())


def test_training_further_changes_no_answer(kind):
    model, guide = build(kind, FEW)
    posterior = quick_fit(model, guide, FEW, epochs=1)
    before, monitors = answers(posterior), [posterior.monitor(), posterior.monitor()]
    for monitor in monitors:
        monitor.update(2, {"HR": 130})
    expected = monitors[0].update(4, {"Lactate": 4})
    svi_step(model, guide)
    later = quick_fit(model, guide, FEW, epochs=1)
    pyro.clear_param_store()
    assert answers(posterior).identical(before)
    assert monitors[1].update(4, {"Lactate": 4}) == expected
    assert not answers(later).identical(before)


def by_hand(model):
    def guide(batch):
        if model.needs_risk(batch):
            model.sample_weights(dist.Normal(pyro.param("mean", torch.zeros(model.weight_shape)), 0.1).to_event(2))

    return guide


@pytest.mark.parametrize("make_guide", [by_hand, AutoNormal])
def test_hand_written_code_outlives_the_store_and_raises_once_the_model_has_moved(make_guide):
    model, _ = build("mgp", FEW)
    guide = make_guide(model)
    svi_step(model, guide)
    posterior = Posterior(model, guide)
    before, monitor = answers(posterior), posterior.monitor()
    pyro.clear_param_store()
    assert answers(posterior).identical(before)
    with pytest.raises(SettingError, match="use `save`"):
        pickle.dumps(posterior)
    svi_step(model, guide)
    for call in (lambda: posterior.predict(FEW), lambda: posterior.impute(FEW), lambda: monitor.update(1)):
        with pytest.raises(SettingError, match="has changed since this Posterior was made"):
            call()


def test_a_hand_written_guides_own_parameters_are_kept(tmp_path):
    model = build("mgp", FEW)[0].requires_grad_(False)
    svi_step(model, guide := by_hand(model))
    posterior = Posterior(model, guide)
    before = answers(posterior)
    svi_step(model, guide)
    assert not answers(Posterior(model, guide)).identical(before)
    assert answers(posterior).identical(before)
    posterior.save(tmp_path / "model")
    assert answers(load(tmp_path / "model", rebuild=lambda fresh: (fresh, by_hand(fresh)))).identical(before)


def test_it_pickles_with_its_calibration_and_can_be_trained_further(posterior):
    copy = pickle.loads(pickle.dumps(posterior))
    expected = answers(posterior)
    assert answers(copy).identical(expected)
    assert copy.history.equals(posterior.history)
    svi_step(copy.model, copy.guide)
    assert answers(copy).identical(expected)


@pytest.mark.parametrize("kind", DEFAULTS)
def test_threads_get_the_answers_of_one(posterior):
    def work(number):
        monitor, stays = posterior.monitor({"Age": 40 + 10 * number}), FEW.select(FEW.stays[number::4])
        live = [monitor.update(hour, {"HR": 70 + 20 * number}) for hour in range(1, 5)]
        checks = posterior.posterior_predictive(stays, 0.5, draws=2, prior_draws=2)["prior_predictive"].to_dataset()
        return live, posterior.predict(stays), posterior.impute(stays, draws=2), checks

    alone, interval = list(map(work, range(3))), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(3) as pool:
            together = list(pool.map(work, range(3)))
    finally:
        sys.setswitchinterval(interval)
    for (live, *results), (expected_live, *expected) in zip(together, alone, strict=True):
        assert live == expected_live
        for pair in zip(results, expected, strict=True):
            assert_close(*pair)


def test_a_loaded_model_is_in_evaluation_mode(kind, tmp_path):
    fitted(kind).save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert not any(part.training for part in [*loaded.model.modules(), *loaded.guide.modules()])


@pytest.mark.parametrize("kind", DEFAULTS)
def test_an_emission_that_was_never_trained_is_not_used(kind, tmp_path):
    def is_used(model, guide):
        before = Posterior(model, guide).impute(FEW)
        model.emission.output.bias.data += 1
        Posterior(model, guide).save(tmp_path / "model")
        return not load(tmp_path / "model").impute(FEW).identical(before)

    model, guide = build(kind, FEW, weights={"emission": 0})
    quick_fit(model, guide, FEW, epochs=1)
    svi_step(model, guide)
    assert not is_used(model, guide)
    model.weights["emission"] = 1.0
    svi_step(model, guide)
    assert is_used(model, guide)
