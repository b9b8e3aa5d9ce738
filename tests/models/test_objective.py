"""The loss that Pyro computes is the one that the papers write down, and every shortcut gives the same."""

from dataclasses import replace

import pyro
import pytest
import torch
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from torch.testing import assert_close

from pyro_ehr.models import VRNN

from . import textbook
from .small import NO_DROPOUT, FixedNoise, batch_for, build, cohort, gradients, noise_of, traces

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


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceMeanField_ELBO])
@pytest.mark.parametrize("kind", VRNNS)
def test_one_joined_site_equals_a_site_for_each_step(kind, elbo):
    model, guide, batch = in_double(kind, **EVERY_TERM)
    joined = replace(batch, is_stock=True)
    assert "z" in traces(model, guide, joined)[0]
    assert_close(seeded_loss(elbo, model, guide, joined), seeded_loss(elbo, model, guide, batch))


@pytest.mark.parametrize("kind", VRNNS)
def test_reusing_the_guides_steps_equals_recomputing_them(kind):
    model, guide, batch = in_double(kind, dropout=0.3, feature_dropout=0.3, batch_norm=True, **EVERY_TERM)
    fused = seeded_loss(Trace_ELBO, model, guide, batch)
    assert_close(fused, seeded_loss(Trace_ELBO, model, guide, batch, lambda given: model(replace(given))))

    # A hook makes the guide take its steps one by one, and counts them.
    calls = []
    model.cell.register_forward_hook(lambda *_: calls.append(1))
    reused = seeded_loss(Trace_ELBO, model, guide, batch)
    assert len(calls) == batch.steps
    recomputed = seeded_loss(Trace_ELBO, model, guide, batch, lambda given: model(replace(given)))
    assert len(calls) == 3 * batch.steps
    assert_close(reused, recomputed)


def test_a_hook_on_all_modules_acts_like_one_on_the_part():
    model, guide, batch = in_double("vrnn")

    def halve(part, _, output):
        return output / 2 if isinstance(part, type(model.cell)) else None

    with torch.nn.modules.module.register_module_forward_hook(halve):
        everywhere = seeded_loss(Trace_ELBO, model, guide, batch)
    model.cell.register_forward_hook(halve)
    assert_close(everywhere, seeded_loss(Trace_ELBO, model, guide, batch))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"latent": "vae"},
        {"uncertainty_gate": False},
        {"attention": "full"},
        {"directions": 1, "members": 3, "batch_norm": False},
        {"directions": 2, "batch_norm": True, "layers": (5, 4, 3)},
        {"layers": ()},
    ],
    ids=str,
)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", VRNNS)
def test_the_hand_written_backward_pass_equals_autograds(kind, training, changes):
    results, noise = [], None
    for fused in (True, False):
        model, guide, _ = in_double(kind, **EVERY_TERM, **changes)
        # One stay outlasts the others, so batch norm meets padding and then a lone stay.
        batch, own = batch_for(model, lengths=[2, 6, 4, 1, 4]), guide.train(training)
        if not fused:
            guide.sample_latents = lambda given, own=own: own.model.infer(given, own.propose)
        traced = pyro.poutine.trace(guide if fused else FixedNoise(noise)(guide))
        loss = Trace_ELBO().differentiable_loss(model.train(training), traced, batch)
        assert ("FusedRecurrenceBackward" in operations(loss)) == fused
        results.append((loss, gradients(loss, model, guide), model.state_dict(), guide.state_dict()))
        noise = noise_of(traced.trace)
    assert_close(*results, atol=1e-6, rtol=1e-6)


def operations(result):
    seen, waiting = set(), [result.grad_fn]
    for node in waiting:
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
    return {node.name() for node in seen}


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
