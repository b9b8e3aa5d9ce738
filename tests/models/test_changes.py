"""What a user changes takes effect under stock `SVI`, `fit` and `Posterior` alike."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch.kernels import RQKernel
from pyro.infer.autoguide import AutoNormal
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from pyro_ehr.gp import MultitaskGP
from pyro_ehr.inference import Posterior, fit
from pyro_ehr.models import VRNN
from pyro_ehr.nn.emission import GaussianEmission

from .small import KINDS, batch_for, build, cohort, snapshot, train_by_svi, unchanged


@pytest.fixture(params=["svi", "fit"])
def train(request):
    def by_svi(model, guide):
        train_by_svi(model, guide, batch_for(pyro.poutine.messenger.unwrap(model)))
        return Posterior(model, guide)

    def by_fit(model, guide):
        return fit(model, guide, cohort(), epochs=1, batch_size=6, validation=0, device="cpu", progress=False)

    return by_svi if request.param == "svi" else by_fit


def anew(posterior):
    """With the weights as they now are."""
    return Posterior(posterior.model, posterior.guide)


def risk(posterior):
    return posterior.predict(cohort()).risk.values


def test_a_subclass_with_an_added_site(kind, train):
    class Shifted(KINDS[kind][0]):
        def story(self, batch):
            self.shift = pyro.sample("shift", dist.Normal(3.0, 0.1))
            super().story(batch)

        def judge_network(self, batch, w, scores, *rest):
            return super().judge_network(batch, w, scores + self.shift[..., None, None], *rest)

    class ShiftedGuide(KINDS[kind][1]):
        def build(self):
            super().build()
            self.shift = nn.Parameter(torch.zeros(()))

        def forward(self, batch):
            pyro.sample("shift", dist.Normal(self.shift, 0.1))
            super().forward(batch)

    model, guide = build(kind, classes=(Shifted, ShiftedGuide))
    start = guide.shift.item()
    posterior = train(model, guide)
    assert guide.shift > start
    before = risk(posterior)
    guide.shift.data += 1
    assert (risk(anew(posterior)) > before).all()


def test_conditioning_on_the_weights(kind, train):
    model, guide = build(kind)
    before = snapshot(model, guide)
    fixed = pyro.poutine.condition(model, {"weights": torch.zeros(model.weight_shape)})
    posterior = train(fixed, pyro.poutine.block(guide, hide=["weights"]))
    assert "guide.weight_mean" in unchanged(before, model, guide)
    assert len(unchanged(before, model, guide)) < len(before)
    model.additive = None
    result = anew(posterior).predict(cohort())
    np.testing.assert_allclose(result.low, result.high, atol=1e-6)
    np.testing.assert_allclose(result.risk, model.schema.event_rate, atol=0.01)


class Scaled(nn.Module):
    """A part whose output is multiplied by a new parameter."""

    def __init__(self, part):
        super().__init__()
        self.part, self.gain = part, nn.Parameter(torch.ones(()))

    def prepare(self, *inputs):
        return self.part.prepare(*inputs)

    def forward(self, *inputs):
        output = self.part(*inputs)
        return (output[0] * self.gain, output[1]) if isinstance(output, tuple) else output * self.gain


def imputed(posterior):
    return posterior.impute(cohort()).high.fillna(0).values


def generated(posterior):
    tree = posterior.posterior_predictive(cohort(), hold_out=0.5, draws=2)
    return tree["prior_predictive"]["measurement"].values


@pytest.mark.parametrize(
    ("kind", "part", "result"),
    [
        ("vrnn", "cell", risk),
        ("vrnn", "prior", generated),
        ("vrnn", "emission", imputed),
        ("vrnn-paper", "decoder", imputed),
        ("mgpms", "head", risk),
        ("mgpms", "emission", imputed),
        ("mgpms-paper", "head", risk),
    ],
)
def test_a_replaced_part(kind, part, result, train):
    model, guide = build(kind)
    new = Scaled(GaussianEmission() if part == "emission" else getattr(model, part))
    setattr(model, part, new)
    posterior = train(model, guide)
    assert new.gain != 1
    before = result(posterior)
    new.gain.data *= 2
    assert not np.allclose(result(anew(posterior)), before)


@pytest.mark.parametrize("kind", ["mgpms", "mgpms-paper"])
def test_a_replaced_kernel(kind, train):
    model, guide = build(kind)
    kernel = RQKernel()
    model.gp = MultitaskGP(model.gp.features, [kernel])
    posterior = train(model, guide)
    assert kernel.raw_alpha != 0
    before = risk(posterior)
    kernel.lengthscale = 20.0
    assert not np.allclose(risk(anew(posterior)), before)


def test_a_guide_that_is_a_plain_function(kind, train):
    model, _ = build(kind)
    # With three events the network would have next to no say.
    for additive in model.additives:
        additive.expected_share = additive.share.fill_(0.5).item()

    def guide(batch):
        if model.needs_risk(batch):
            mean = pyro.param("mean", torch.full(model.weight_shape, 0.1))
            scale = pyro.param("scale", torch.full(model.weight_shape, 0.1), constraint=dist.constraints.positive)
            model.sample_weights(dist.Normal(mean, scale).to_event(2))
        if isinstance(model, VRNN):
            gain, size = pyro.param("gain", torch.tensor(0.1)), model.settings.latent_size
            model.infer(batch, lambda run: (gain * run.evidence[..., :size], torch.ones_like(run.hidden[..., :size])))
        elif model.settings.draws and model.needs_risk(batch):
            with model.stays(batch):
                model.sample_paths(batch)

    guide(batch_for(model))
    start = {name: value.clone() for name, value in pyro.get_param_store().items()}
    posterior = train(model, guide)

    def band():
        return anew(posterior).predict(cohort())[["risk", "low", "high"]].to_dataarray()

    for name in ["mean", "scale", *["gain"] * isinstance(model, VRNN)]:
        assert not torch.equal(pyro.param(name), start[name])
        before = band()
        pyro.param(name).unconstrained().data += 1
        assert not np.allclose(band(), before)


def test_an_autoguide_over_the_weights(train):
    model, _ = build("mgpms")
    guide = AutoNormal(model, init_loc_fn=pyro.infer.autoguide.init_to_mean)
    posterior = train(model, guide)
    assert guide.locs.weights.any()
    before = risk(posterior)
    guide.locs.weights.data[:, -1] += 1
    assert (risk(anew(posterior)) > before).all()


def test_a_hook_on_any_layer_is_called(kind, train):
    model, guide = build(kind)
    parts = {name: part for name, part in nn.ModuleDict({"m": model, "g": guide}).named_modules() if "gp" not in name}
    layers = {name: part for name, part in parts.items() if not any(part.children()) and list(part.parameters())}
    called = set()
    for name, layer in layers.items():
        layer.register_forward_pre_hook(lambda *_, name=name: called.add(name))
    train(model, guide)
    assert called == set(layers)


def test_pytorchs_profiler_can_watch_training(kind, train):
    with FlopCounterMode(display=False) as counter:
        posterior = train(*build(kind))
    assert counter.get_total_flops() > 0
    assert np.isfinite(risk(posterior)).all()
