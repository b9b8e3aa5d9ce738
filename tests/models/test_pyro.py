"""The models are ordinary Pyro programs."""

import math
from dataclasses import replace

import pyro
import pyro.infer.autoguide
import pytest
import torch
from pyro.infer import JitTrace_ELBO, Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.inspect import get_model_relations
from torch.testing import assert_close

from pyro_ehr.errors import SettingError

from .small import KINDS, batch_for, build, cohort, snapshot, traces, train_by_svi, unchanged

PARTICLES = {"num_particles": 3, "vectorize_particles": True}


@pytest.mark.parametrize(
    "options", [{}, {"num_particles": 2}, PARTICLES, PARTICLES | {"max_plate_nesting": 1}], ids=str
)
@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceMeanField_ELBO])
def test_stock_svi_trains_every_parameter(kind, elbo, options):
    model, guide = build(kind)
    before = snapshot(model, guide)
    assert math.isfinite(*train_by_svi(model, guide, batch_for(model), 1, elbo(**options)))
    assert unchanged(before, model, guide) == []


def test_each_vectorised_particle_is_an_ordinary_run(kind):
    model, guide = build(kind)
    batch, particles = batch_for(model), pyro.plate("particles", 3, dim=-2)
    together, drawn = traces(particles(model.eval()), particles(guide.eval()), batch)
    for particle in range(3):
        latents = {name: drawn.nodes[name]["value"][particle] for name in drawn.stochastic_nodes if name != "particles"}
        latents["weights"] = latents["weights"][0]
        alone = pyro.poutine.trace(pyro.poutine.condition(model, latents)).get_trace(batch)
        alone.compute_log_prob()
        for name in alone.observation_nodes:
            found, expected = together.nodes[name]["log_prob"][particle], alone.nodes[name]["log_prob"]
            assert_close(found, expected.expand_as(found), atol=1e-4, rtol=1e-4)


def test_the_documented_loop_lowers_the_loss(kind):
    model, guide = build(kind)
    batch = next(model.batches(cohort(), batch_size=12, seed=0))

    def loss():
        # One draw of the read-out varies more than a few steps gain.
        torch.manual_seed(1)
        return TraceMeanField_ELBO(50, max_plate_nesting=1, vectorize_particles=True).loss(model, guide, batch)

    before = loss()
    train_by_svi(model, guide, batch, 36, TraceMeanField_ELBO())
    assert loss() < before


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("guided", [True, False])
def test_predictive(kind, guided, parallel):
    model, guide = build(kind)
    batch, predictive = (
        batch_for(model),
        Predictive(model, guide=guide if guided else None, num_samples=3, parallel=parallel),
    )
    replicates = predictive(batch)["replicate"].reshape(3, *batch.values.shape)
    log_odds = predictive(batch.asking("trajectory"))["log_odds"].reshape(3, len(batch), -1, batch.steps)
    for drawn in (replicates, log_odds):
        assert drawn.isfinite().all()
        assert not torch.equal(drawn[0], drawn[1])


@pytest.mark.parametrize("parallel", [False, True])
def test_without_a_guide_the_model_generates_stays(kind, parallel):
    model, _ = build(kind)
    batch, generate = batch_for(model).asking("replicate"), Predictive(model.eval(), num_samples=3, parallel=parallel)
    drawn = []
    for given in (batch, replace(batch, values=batch.values + batch.mask)):
        torch.manual_seed(1)
        drawn.append(generate(given)["replicate"].reshape(3, *batch.values.shape))
    assert_close(*drawn)
    assert 0.3 < drawn[0].std(0).mean() < 3


def test_generated_stays_have_the_gps_covariance():
    model, _ = build("mgpms")
    drawn = Predictive(model, num_samples=1000, parallel=True)(batch_for(model).asking("replicate"))["replicate"]
    expected = model.gp.feature_covariances().sum(0) + model.gp.likelihood.noise.diag()
    assert_close(drawn[..., 1, :].flatten(0, -2).T.cov(), expected, atol=0.1, rtol=0)


def test_two_instances_both_train_and_a_users_parameters_are_left_alone(kind):
    own = pyro.param("model.weight", torch.ones(2))
    pairs = [build(kind), build(kind, seed=1)]
    batch = batch_for(pairs[0][0])
    for trained, resting in (pairs, pairs[::-1], pairs):
        before = snapshot(*trained), snapshot(*resting)
        train_by_svi(*trained, batch, 1)
        assert unchanged(before[0], *trained) == []
        assert unchanged(before[1], *resting) == list(before[1])
    assert pyro.param("model.weight") is own
    assert own.tolist() == [1, 1]


def test_without_labels_it_trains_an_imputer(kind):
    stays = cohort().with_labels(None)
    model, guide = build(kind, stays)
    before = snapshot(model, guide)
    train_by_svi(model, guide, batch_for(model, stays), 1)
    assert unchanged(before, model, guide) == []


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("guided", [True, False])
def test_predictive_draws_what_training_observes(kind, guided, parallel):
    model, guide = build(kind)
    batch = next(model.batches(cohort(), shuffle=False))
    drawn = Predictive(model.eval(), guide=guide.eval() if guided else None, num_samples=4, parallel=parallel)(batch)
    assert [name for name, value in drawn.items() if not value.numel()] == []
    outcome = drawn["outcome"].reshape(4, len(batch))
    assert set(outcome.flatten().tolist()) == {0, 1}
    assert (outcome != outcome[0]).any()
    measured = drawn["x" if "vrnn" in kind else "measurements"].reshape(4, len(batch), -1, *batch.values.shape[1:])
    assert (measured.std(0) > 0).all()


@pytest.mark.parametrize("parallel", [False, True])
def test_predictives_outcomes_follow_each_stays_risk(kind, parallel):
    class Certain(KINDS[kind][0]):
        def offset(self, batch):
            return torch.tensor(batch.ids % 2 * 200.0 - 100)[:, None]

    model, guide = build(kind, classes=(Certain, KINDS[kind][1]))
    batch = next(model.batches(cohort(), shuffle=False))
    drawn = Predictive(model, guide=guide, num_samples=2, parallel=parallel)(batch)
    assert drawn["outcome"].reshape(2, -1).tolist() == [list(cohort().stays % 2)] * 2


def test_batches_know_their_stays_and_can_keep_their_order():
    stays = cohort().select(cohort().stays[::-1])
    model, _ = build("mgpms")
    ordered = list(model.batches(stays, 5, shuffle=False))
    assert [list(batch.ids) for batch in ordered] == [[11, 10, 9, 8, 7], [6, 5, 4, 3, 2], [1, 0]]
    assert not any(len(batch.targets) for batch in ordered)
    shuffled = list(model.batches(stays, 5, seed=0))
    assert sorted(stay for batch in shuffled for stay in batch.ids) == list(range(12))
    for batch in ordered + shuffled:
        assert batch.labels.tolist() == stays.labels[batch.ids].fillna(0).tolist()


@pytest.mark.parametrize("kind", ["vrnn", "vrnn-paper", "mgpms-paper"])
@pytest.mark.parametrize("autoguide", ["AutoNormal", "AutoDelta", "AutoDiagonalNormal"])
def test_an_autoguide_over_per_stay_latents_is_refused(kind, autoguide):
    model, _ = build(kind)
    with pytest.raises(SettingError, match="AutoGuide cannot hold this model's per-stay latents"):
        train_by_svi(model, getattr(pyro.infer.autoguide, autoguide)(model), batch_for(model))


@pytest.mark.filterwarnings("ignore")
def test_a_jit_elbo_is_refused(kind):
    model, guide = build(kind)
    with pytest.raises(SettingError, match="Jit ELBO cannot run this model"):
        train_by_svi(model, guide, batch_for(model), 1, JitTrace_ELBO())


def test_the_graph_is_the_papers(kind):
    model, _ = build(kind)
    batch = next(model.batches(cohort().until(3 * model.schema.step), shuffle=False))
    found = get_model_relations(model, (batch,), include_deterministic=True)
    expected = {"weights": [], "measurements": [], "f": ["measurements"], "outcome": ["weights", "f"]}
    if kind == "mgpms":
        # The summaries read the measurements too.
        expected |= {"effects": [], "outcome": ["measurements", "weights", "effects", "f"]}
    if kind == "mgpms-paper":
        expected |= {"paths": [], "f": ["measurements", "paths"]}
    if "vrnn" in kind:
        path = ["z_0", "z_1", "z_2"]
        expected = {"weights": [], "x": path, "outcome": ["weights", *path]} | {f"z_{t}": path[:t] for t in range(3)}
    if kind == "vrnn":
        expected |= {"effects": [], "outcome": ["weights", "effects", *path]}
    assert {name: found["sample_sample"][name] for name in expected} == expected
    assert set(expected) - set(found["plate_sample"]["stays"]) == {"weights", *["effects"] * ("paper" not in kind)}
    assert {"outcome", "x" if "vrnn" in kind else "measurements"} <= set(found["observed"])
