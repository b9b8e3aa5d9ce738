"""A GPU gives what the CPU gives."""

import numpy as np
import pyro
import pytest
import torch
import xarray as xr
from pyro.infer import Predictive, Trace_ELBO, TraceMeanField_ELBO
from torch.testing import assert_close

from pyro_ehr import datasets
from pyro_ehr.inference import Posterior, fit, load

from .models.small import (
    KINDS,
    NO_DROPOUT,
    FixedNoise,
    batch_for,
    build,
    cohort,
    gradients,
    noise_of,
    snapshot,
    traces,
    train_by_svi,
    unchanged,
)

GPU = "cuda"
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")]
every_kind = pytest.mark.parametrize("kind", KINDS)


def on(device, kind, dtype=torch.float32, **changes):
    model, guide = build(kind, **changes)
    # Otherwise results would go round the emission.
    model.emission_is_trained.fill_(True)
    return model.to(device, dtype), guide.to(device, dtype)


def assert_same(found, expected):
    xr.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceMeanField_ELBO])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        *((kind, {}) for kind in KINDS),
        ("mgpms", {"kernel": "matern52+ou", "own_times": True, "head": "gru", "draws": 2, "joint": True}),
        ("mgpms", {"kernel": "ou+se", "head": "tcn"}),
    ],
)
def test_loss_and_gradients(kind, changes, elbo):
    """The devices have different generators, so the CPU is given the GPU's noise, and there is no dropout."""
    results, noise = [], {}
    for device in (GPU, "cpu"):
        model, guide = on(device, kind, torch.float64, **NO_DROPOUT, **changes)
        traced = pyro.poutine.trace(FixedNoise(noise)(guide))
        loss = elbo().differentiable_loss(model, traced, batch_for(model))
        results.append((loss, gradients(loss, model, guide)))
        noise = noise_of(traced.trace)
    assert_close(*results, check_device=False, atol=1e-4, rtol=1e-4)


@every_kind
def test_stock_svi_trains_every_parameter(kind):
    model, guide = on(GPU, kind)
    before = snapshot(model, guide)
    assert np.isfinite(train_by_svi(model, guide, next(model.batches(cohort())))).all()
    assert unchanged(before, model, guide) == []


@every_kind
def test_longer_stays_wait_for_the_gpu_no_more_often(kind, recwarn):
    model, guide = on(GPU, kind)
    waits = []
    # The first run starts the libraries.
    for batch in [batch_for(model, cohort().until(hours)) for hours in (4, 4, 6)]:
        recwarn.clear()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pyro.validation_enabled(False):
                traces(model, guide, batch)[0].log_prob_sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("synchroniz" in str(warning.message) for warning in recwarn))
    assert waits[2] <= waits[1]


def checks(posterior):
    tree = posterior.posterior_predictive(cohort(), hold_out=0.3, draws=10)
    # The prior predictive comes from the device's own generator.
    assert np.isfinite(tree["prior_predictive"]["measurement"]).all()
    return xr.Dataset({name: tree[name]["measurement"] for name in ("posterior_predictive", "log_likelihood")})


def unseen():
    return datasets.simulate(12, 6, seed=1).with_labels(np.arange(12) % 2)


def monitored(posterior):
    monitor = posterior.monitor(static={"Age": 71})
    risks = [monitor.update(hour, {"HR": 100.0 + hour, "Lactate": 3.1}) for hour in (1, 2, 5, 3)]
    return monitor.estimates().to_xarray().assign(risks=(("update", "field"), np.array(risks)))


METHODS = {
    "predict": lambda posterior: posterior.predict(cohort()),
    "trajectory": lambda posterior: posterior.trajectory(cohort()),
    "impute": lambda posterior: posterior.impute(cohort(), draws=5),
    "forecast": lambda posterior: posterior.forecast(cohort().until(4), "2h", draws=5),
    "posterior_predictive": checks,
    "diagnostics": lambda posterior: posterior.diagnostics(cohort()),
    "assess": lambda posterior: posterior.assess(cohort(), examples=[0], draws=5).examples,
    "recalibrate": lambda posterior: posterior.recalibrate(unseen()).predict(cohort()),
    "monitor": monitored,
}


@every_kind
@pytest.mark.parametrize("method", METHODS)
def test_every_result(kind, method):
    assert_same(*(METHODS[method](Posterior(*on(device, kind))) for device in (GPU, "cpu")))


@every_kind
@pytest.mark.parametrize(("trained_on", "opened_on"), [(GPU, "cpu"), ("cpu", GPU)])
def test_a_saved_model_moves_between_devices(kind, trained_on, opened_on, tmp_path):
    state = torch.cuda.get_rng_state()
    trained = fit(*build(kind), cohort(), epochs=2, validation=0.25, device=trained_on, progress=False)
    trained.save(tmp_path / "model")
    opened = load(tmp_path / "model", device=opened_on)
    assert (trained.model.device.type, opened.model.device.type) == (trained_on, opened_on)
    for method in ("trajectory", "impute"):
        assert_same(METHODS[method](opened), METHODS[method](trained))
    assert torch.equal(torch.cuda.get_rng_state(), state)


@every_kind
def test_the_gpu_as_torchs_default_device(kind):
    with torch.device(GPU):
        model_class, guide_class, settings = KINDS[kind]
        model = model_class.from_cohort(cohort(), **settings)
        guide = guide_class(model)
        assert np.isfinite(train_by_svi(model, guide, next(model.batches(cohort())))).all()
        posterior = fit(model, guide, cohort(), epochs=1, progress=False)
        found = [method(posterior) for method in METHODS.values()]
    assert model.device.type == GPU
    for result, method in zip(found, METHODS.values(), strict=True):
        assert_same(result, method(posterior))


def test_a_hand_written_guides_parameter_follows_the_model():
    model, _ = build("mgpms")

    def guide(batch):
        mean = pyro.param("mean", torch.zeros(model.weight_shape))
        model.sample_weights(pyro.distributions.Normal(mean, 0.01).to_event(2))

    with pyro.get_param_store().scope():
        posterior = fit(model, guide, cohort(), epochs=1, device=GPU, progress=False)
        assert pyro.param("mean").device.type == GPU
        assert np.isfinite(posterior.predict(cohort()).risk).all()


def timed():
    return datasets.simulate(40, 12, timed=True, censoring=0.2)


@every_kind
def test_events_in_time_train_by_svi_and_fit_and_give_what_the_cpu_gives(kind, tmp_path):
    model, guide = on(GPU, kind, stays=timed())
    batch = next(model.batches(timed()))
    assert np.isfinite(train_by_svi(model, guide, batch)).all()
    assert Predictive(model, guide=guide, num_samples=2)(batch)["outcome"].device.type == GPU

    trained = fit(*build(kind, timed()), timed(), epochs=1, device=GPU, progress=False)
    trained.save(tmp_path / "model")
    opened, new = load(tmp_path / "model"), datasets.simulate(30, 12, seed=1, timed=True)
    for ask in [
        lambda posterior: posterior.trajectory(new, horizon="4h"),
        lambda posterior: posterior.recalibrate(new).incidence(new, at="4h"),
        lambda posterior: posterior.posterior_predictive(new, draws=5)["observed_data"].to_dataset(),
        monitored,
    ]:
        assert_same(ask(opened), ask(trained))
