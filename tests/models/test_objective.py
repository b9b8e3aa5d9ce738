"""The loss that Pyro computes is the one that the papers write down, and every shortcut gives the same."""

from dataclasses import replace

import pyro
import pytest
import torch
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from torch.testing import assert_close

from pyro_ehr.models import VRNN
from pyro_ehr.nn.gru_u import GRUCell

from . import textbook
from .small import NO_DROPOUT, batch_for, build, cohort, gradients, noise_of, parameters, traces

VRNNS = ["vrnn", "vrnn-paper"]
# The paper's ELBO weight is so small that a mistake under it would pass any tolerance.
EVERY_TERM = {"weights": {"elbo": 0.3, "consistency": 0.7, "imputation": 0.2, "weights": 0.5}}


def in_double(kind, stays=None, **changes):
    model, guide = build(kind, stays, **changes)
    return model.double(), guide.double(), batch_for(model, stays)


@pytest.mark.parametrize(
    ("kind", "elbo", "changes"),
    [
        *((kind, elbo, {}) for kind in [*VRNNS, "mgpms", "mgpms-paper"] for elbo in (Trace_ELBO, TraceMeanField_ELBO)),
        ("vrnn-paper", Trace_ELBO, EVERY_TERM),
        ("vrnn-paper", TraceMeanField_ELBO, EVERY_TERM | {"latent": "vae", "uncertainty_gate": False}),
        ("vrnn", TraceMeanField_ELBO, EVERY_TERM | {"directions": 2, "members": 2, "attention": "full"}),
        ("mgpms", Trace_ELBO, {"joint": True, "class_weights": True, "weights": {"measurements": 0.3, "outcome": 2.0}}),
        ("mgpms", Trace_ELBO, {"draws": 2, "kernel": "matern32"}),
    ],
)
def test_loss_and_gradients_match_a_hand_written_elbo(kind, elbo, changes):
    # Sixteen steps put the default head's tokens more than one step apart.
    model, guide, batch = in_double(kind, cohort(16 if kind == "mgpms" else 6), **NO_DROPOUT, **changes)
    is_vrnn, traced = isinstance(model, VRNN), pyro.poutine.trace(guide)
    # In training the VRNN normalises over the batch, which is wanted here, and MGP-MS picks its tokens at random.
    model.train(is_vrnn)
    found = elbo().differentiable_loss(model, traced, batch)
    by_hand = textbook.vrnn_loss if is_vrnn else textbook.mgpms_loss
    expected = by_hand(model, guide, batch, noise_of(traced.trace), analytic=elbo is TraceMeanField_ELBO)
    assert_close(found, expected, atol=1e-5, rtol=1e-7)
    assert_close(gradients(found, model, guide), gradients(expected, model, guide), atol=1e-5, rtol=1e-5)


def seeded_loss(elbo, model, guide, batch, program=None):
    torch.manual_seed(1)
    loss = elbo().differentiable_loss(program or model, guide, batch)
    return loss, gradients(loss, model, guide)


@pytest.mark.parametrize("kind", VRNNS)
def test_reusing_the_guides_steps_equals_recomputing_them(kind):
    model, guide, batch = in_double(kind, dropout=0.3, batch_norm=True, directions=2, **EVERY_TERM)
    calls = []
    model.cell.register_forward_hook(lambda *_: calls.append(1))
    reused = seeded_loss(Trace_ELBO, model, guide, batch)
    assert len(calls) == batch.steps
    recomputed = seeded_loss(Trace_ELBO, model, guide, batch, lambda given: model(replace(given)))
    assert len(calls) == 3 * batch.steps
    assert_close(reused, recomputed)


@pytest.mark.parametrize("kind", VRNNS)
def test_infer_gives_a_users_guide_the_stock_guides_loss(kind):
    model, guide, batch = in_double(kind)
    stock = seeded_loss(TraceMeanField_ELBO, model, guide, batch)
    guide.sample_latents = lambda given: model.infer(given, guide.propose)
    assert_close(seeded_loss(TraceMeanField_ELBO, model, guide, batch), stock)


def test_a_hook_on_all_modules_acts_like_one_on_the_part():
    model, guide, batch = in_double("vrnn")

    def halve(part, _, output):
        return output / 2 if isinstance(part, type(model.cell)) else None

    with torch.nn.modules.module.register_module_forward_hook(halve):
        everywhere = seeded_loss(Trace_ELBO, model, guide, batch)
    model.cell.register_forward_hook(halve)
    assert_close(everywhere, seeded_loss(Trace_ELBO, model, guide, batch))


class ReluCell(GRUCell):
    def forward(self, inputs, prepared, hidden):
        gates, candidate = (prepared + inputs @ self.input).split(self.sizes, -1)
        reset, update = (gates + hidden @ self.gates).sigmoid().chunk(2, -1)
        return torch.lerp(hidden, (candidate + (reset * hidden) @ self.candidate).relu(), update)


def assert_slopes_match(loss, tensors):
    """Along one random direction in each of `tensors`, which `loss()` reads."""
    found = torch.autograd.grad(loss(), list(tensors.values()), materialize_grads=True)
    generator = torch.Generator().manual_seed(0)
    for (name, tensor), gradient in zip(tensors.items(), found, strict=True):
        start, direction = tensor.data, torch.randn(tensor.shape, generator=generator).double()
        ends = []
        for shift in (1e-6, -1e-6):
            tensor.data = start + shift * direction
            with torch.no_grad():
                ends.append(loss().item())
        tensor.data = start
        assert (gradient * direction).sum().item() == pytest.approx((ends[0] - ends[1]) / 2e-6, 1e-4, 1e-5), name


@pytest.mark.parametrize(
    ("kind", "changes", "relu"),
    [
        ("vrnn", {"directions": 2, **EVERY_TERM}, False),
        ("vrnn", {}, True),
        # The probe, a head that is not joint and MGP-MS's emission are meant to leave what they read as it is.
        ("vrnn-paper", {"trajectory_probe": False, "attention": "full", **EVERY_TERM}, True),
        ("mgpms", {"joint": True, "emission": "gaussian"}, False),
        ("mgpms-paper", {"kernel": "matern32", "layers": 1}, False),
    ],
)
def test_gradients_of_parameters_match_finite_differences(kind, changes, relu):
    model, guide, _ = in_double(kind, **changes)
    batch = batch_for(model, lengths=[3, 3, 3, 2])
    if relu:
        model.cell.__class__ = ReluCell

    def loss():
        torch.manual_seed(1)
        return Trace_ELBO().differentiable_loss(model, guide, batch)

    assert_slopes_match(loss, parameters(model, guide))


@pytest.mark.parametrize("query", ["objective", "trajectory"])
def test_gradients_of_inputs_match_finite_differences(kind, query):
    model, guide, batch = in_double(kind, **({"trajectory_probe": False} if kind == "vrnn-paper" else {}))
    # Values that tie would sit on the kinks of the summaries and of the emission.
    inputs = {"values": batch.values + 0.01 * torch.randn_like(batch.values), "static": batch.static}
    inputs = {name: tensor.clone().requires_grad_() for name, tensor in inputs.items()}

    def loss():
        torch.manual_seed(1)
        given = replace(batch, values=inputs["values"] * batch.mask, static=inputs["static"])
        if query == "objective":
            return Trace_ELBO().differentiable_loss(model, guide, given)
        return traces(model, guide, given.asking(query))[0].nodes["log_odds"]["value"].sum()

    assert_slopes_match(loss, inputs)


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceMeanField_ELBO])
def test_padding_cannot_overflow_when_few_stays_set_the_batch_statistics(elbo):
    for seed in range(4):
        model, guide = build("vrnn-paper", cohort(16), seed=seed)
        batch = batch_for(model, cohort(16), lengths=[16, 16, *[1] * 10])
        loss = elbo().differentiable_loss(model, guide, batch)
        assert all(gradient.isfinite().all() for gradient in gradients(loss, model, guide).values())


@pytest.mark.parametrize("kind", VRNNS)
def test_steps_after_a_conditioned_latent_are_not_reused(kind):
    model, guide, batch = in_double(kind)
    fixed = pyro.poutine.condition(model, {"z_2": batch.values.new_ones(len(batch), model.lanes, 3)})

    def measurements(program):
        torch.manual_seed(1)
        return traces(program, guide, batch)[0].nodes["x"]["log_prob"]

    assert_close(measurements(fixed), measurements(lambda given: fixed(replace(given))))
    assert not torch.allclose(measurements(fixed), measurements(model))


@pytest.mark.parametrize(
    ("kind", "site", "parts"),
    [
        *((kind, "x", ["model.decoder", "model.cell", "guide.encoder"]) for kind in VRNNS),
        *((kind, "z_1", ["model.prior", "model.cell"]) for kind in VRNNS),
        *((kind, "imputation", ["model.filler", "model.decoder", "guide.encoder"]) for kind in VRNNS),
        *((kind, "outcome", ["model.cell", "model.attention", "model.filler", "guide.weight"]) for kind in VRNNS),
        ("vrnn-paper", "consistency", ["model.filler", "model.decoder"]),
        *((kind, "emission", ["model.emission"]) for kind in ("vrnn", "mgpms")),
        *((kind, "penalty", ["model.embedding", "model.additive"]) for kind in ("vrnn", "mgpms")),
        *((kind, "measurements", ["model.gp"]) for kind in ("mgpms", "mgpms-paper")),
        *((kind, "outcome", ["model.head", "model.embedding", "guide.weight"]) for kind in ("mgpms", "mgpms-paper")),
    ],
)
def test_each_term_has_a_real_gradient(kind, site, parts):
    model, guide = build(kind)
    found = gradients(traces(model, guide, batch_for(model))[0].nodes[site]["log_prob_sum"], model, guide)
    for part in parts:
        assert sum(gradient.abs().sum() for name, gradient in found.items() if name.startswith(part)) > 0, part


@pytest.mark.parametrize("joint", [True, False])
@pytest.mark.parametrize("kind", ["mgpms", "mgpms-paper"])
def test_the_outcome_reaches_the_kernel_only_when_joint(kind, joint):
    model, guide = build(kind, joint=joint)
    found = gradients(traces(model, guide, batch_for(model))[0].nodes["outcome"]["log_prob_sum"], model, guide)
    assert {bool(gradient.any()) for name, gradient in found.items() if name.startswith("model.gp")} == {joint}


def test_the_terms_that_stages_pick_add_up_to_the_objective(kind):
    model, guide, batch = in_double(kind)

    def observed(terms):
        torch.manual_seed(1)
        return traces(model, guide, replace(batch, terms=terms))[0].log_prob_sum(lambda _, site: site["is_observed"])

    # The prior's penalty is drawn with the read-out, and the VRNN's noise follows the read-out's.
    always = frozenset({"outcome"})
    alone = [observed(always | {term}) - observed(always) for term in model.weights]
    assert_close(observed(always) + sum(alone), observed(None))
    assert set().union(*(stage.terms for stage in model.stages())) >= {t for t, w in model.weights.items() if w}
