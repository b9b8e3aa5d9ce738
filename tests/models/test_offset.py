"""A user's `offset` reaches every expert, in the likelihood and in results, and an AutoGuide can learn it."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.ops.indexing import Vindex
from scipy.optimize import brentq
from scipy.special import logit
from torch.nn import functional as F
from torch.testing import assert_close

from pyro_ehr.errors import SettingError
from pyro_ehr.inference import Posterior, fit, load
from pyro_ehr.outcomes import Binary

from .small import KINDS, batch_for, build, cohort, traces, train_by_svi

EFFECTS = torch.tensor([-2.0, 0.5, 1.0])


def site_of(batch):
    return torch.tensor([(stay or 0) % 3 for stay in batch.ids], device=batch.values.device)


def in_plate(scale=1e-5):
    with pyro.plate("sites", 3):
        return pyro.sample("effect", dist.Normal(EFFECTS, scale))


def as_event(scale=1e-5):
    return pyro.sample("effect", dist.Normal(EFFECTS, scale).to_event(1))


WAYS = {
    "fixed": lambda site, _: EFFECTS[site, None],
    "plate": lambda site, scale: in_plate(scale)[..., site, None],
    "event": lambda site, scale: as_event(scale)[..., site].unsqueeze(-1),
    "vindex": lambda site, scale: Vindex(as_event(scale))[..., site][..., None],
    "product": lambda site, scale: (in_plate(scale) @ F.one_hot(site, 3).float().T)[..., None],
    "one hot": lambda site, scale: (as_event(scale) * F.one_hot(site, 3)).sum(-1, keepdim=True),
    "slope": lambda site, scale: (pyro.sample("effect", dist.Normal(1.0, scale)) * EFFECTS[site])[..., None],
}


def with_offset(kind, way, scale=1e-5, **changes):
    class Shifted(KINDS[kind][0]):
        def offset(self, batch):
            return way(site_of(batch), scale)

    return build(kind, classes=(Shifted, KINDS[kind][1]), **changes)


@pytest.mark.parametrize("way", WAYS)
def test_it_shifts_the_log_odds_of_every_result(kind, way):
    plain, shifted = Posterior(*build(kind)), Posterior(*with_offset(kind, WAYS[way]))
    expected = EFFECTS.numpy()[cohort().stays % 3]
    # Pooled experts give the risk's log odds, and a network alone its quantiles'.
    part = "risk" if plain.model.additive else "high"
    for verb in ("predict", "trajectory"):
        before, after = (getattr(each, verb)(cohort()) for each in (plain, shifted))
        moved = (logit(after[part]) - logit(before[part])).T - expected
        assert abs(moved).max() < 2e-3
    before, after = (getattr(each.monitor(stay=2).update(3, {"HR": 120}), part) for each in (plain, shifted))
    assert logit(after) - logit(before) == pytest.approx(1.0, abs=2e-3)


@pytest.mark.parametrize("query", ["objective", "risk", "trajectory"])
def test_it_shifts_every_experts_row(kind, query):
    rows = []
    for model, guide in (build(kind), with_offset(kind, WAYS["fixed"])):
        torch.manual_seed(0)
        batch = batch_for(model)
        rows.append(traces(model, guide, batch.asking(query))[0].nodes["log_odds"]["value"])
    assert_close(rows[1], rows[0] + EFFECTS[site_of(batch), None, None], atol=1e-4, rtol=0)


def test_the_likelihood_is_that_of_the_shifted_risk(kind):
    """In stays of one step whose read-out is 0, each expert's risk is known, and so is its loss."""
    model, guide = with_offset(kind, WAYS["fixed"])
    batch = next(model.batches(cohort().until(model.schema.step), shuffle=False))
    fixed = pyro.poutine.condition(model.eval(), {"weights": torch.zeros(model.weight_shape)})
    trace = traces(fixed, pyro.poutine.block(guide, hide=["weights"]), batch)[0]
    log_odds = float(logit(model.schema.event_rate)) + EFFECTS[site_of(batch)]
    scores = [
        brentq(lambda s, odds=odds: model.outcome.log_odds(torch.tensor(s)).item() - odds, -9, 9)
        for odds in log_odds.tolist()
    ]
    network = model.outcome.log_factor(torch.tensor(scores), batch.labels)
    stride = getattr(model, "stride", 1)
    weight, of_additive = (model.step_weights(batch, batch.last[:, None], one)[:, 0] * stride for one in (False, True))
    members = model.settings.members
    others = trace.nodes["log_odds"]["value"][:, members:, 0]
    expected = weight * members * network + of_additive * Binary().log_factor(others, batch.labels[:, None]).sum(1)
    expected += (model.weight_shape[0] - members) * network
    found = trace.nodes["outcome"]["unscaled_log_prob"] / model.weights["outcome"]
    assert_close(found, expected * batch.labelled, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("way", list(WAYS)[1:])
def test_each_vectorised_particle_has_its_own(kind, way):
    model, guide = with_offset(kind, WAYS[way], scale=1.0)
    # As many particles as stays, so that a wrong axis cannot hide behind an error.
    batch, particles = batch_for(model, lengths=[2, 4]), pyro.plate("particles", 2, dim=-2)
    together, _ = traces(particles(model.eval()), particles(guide.eval()), batch)
    for particle in range(2):
        drawn = set(together.stochastic_nodes) - {"particles", "sites"}
        latents = {name: together.nodes[name]["value"][particle] for name in drawn}
        latents |= {name: latents[name].squeeze(0) for name in ("weights", "effect")}
        alone = pyro.poutine.trace(pyro.poutine.condition(model, latents)).get_trace(batch)
        alone.compute_log_prob()
        found, expected = together.nodes["outcome"]["log_prob"][particle], alone.nodes["outcome"]["log_prob"]
        assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("way", ["plate", "event"])
def test_predictive_gives_each_draws_offset(way, parallel):
    model, guide = with_offset("vrnn", WAYS[way], scale=1.0)
    batch = batch_for(model)
    drawn = Predictive(model, guide=beside(model, guide), num_samples=2, parallel=parallel)(batch)
    expected = drawn["effect"].reshape(2, 3)[:, site_of(batch)]
    assert_close(drawn["offset"].reshape(2, len(batch), -1)[..., 0], expected)


@pytest.mark.parametrize("stays", [2, 3])
@pytest.mark.parametrize(
    "way",
    [
        lambda site, _: in_plate()[site, None],
        lambda site, _: as_event()[site].unsqueeze(-1),
        lambda site, _: in_plate()[..., site],
    ],
)
def test_an_offset_of_the_wrong_shape_is_refused(way, stays):
    posterior = Posterior(*with_offset("mgpms", way))
    with pytest.raises(SettingError, match=r"effect\[\.\.\., site, None\]"):
        posterior.predict(cohort().select(cohort().stays[:stays]))


def effects_guide(model):
    return AutoNormal(pyro.poutine.block(model, expose=["effect"]))


def beside(model, stock):
    effects = effects_guide(model)

    def guide(batch):
        stock(batch)
        effects(batch)

    return guide


def as_a_part(model, stock):
    stock.effects = effects_guide(model)
    stock.register_forward_hook(lambda guide, arguments, _: guide.effects(*arguments))
    return stock


def trained(how, model, guide):
    if how == "fit":
        return fit(model, guide, cohort(), epochs=1, batch_size=6, validation=0, device="cpu", progress=False)
    train_by_svi(model, guide, batch_for(model), elbo=Trace_ELBO())
    return Posterior(model, guide)


def assert_survives_saving(posterior, rebuild, path):
    expected = posterior.predict(cohort())
    posterior.save(path)
    pyro.clear_param_store()
    assert load(path, rebuild=rebuild).predict(cohort()).identical(expected)
    assert posterior.predict(cohort()).identical(expected)


@pytest.mark.parametrize("how", ["svi", "fit"])
@pytest.mark.parametrize(
    ("kind", "joined"), [("vrnn", beside), ("vrnn-paper", beside), ("mgpms", beside), ("mgpms", as_a_part)]
)
def test_an_autoguide_beside_the_stock_guide(kind, joined, how, tmp_path):
    model, stock = with_offset(kind, WAYS["plate"], scale=1.0)
    own = {name: parameter.detach().clone() for name, parameter in stock.named_parameters()}
    guide = joined(model, stock)
    guide(batch_for(model))
    start = pyro.param("AutoNormal.locs.effect").detach().clone()
    posterior = trained(how, model, guide)
    assert [name for name, old in own.items() if old.equal(stock.get_parameter(name))] == []
    assert (pyro.param("AutoNormal.locs.effect") != start).all()
    assert np.isfinite(posterior.monitor(stay=1).update(2, {"HR": 90})).all()
    assert posterior.impute(cohort()).value.notnull().any()
    assert_survives_saving(posterior, lambda fresh: (fresh, joined(fresh, type(stock)(fresh))), tmp_path / "model")


@pytest.mark.parametrize("how", ["svi", "fit"])
def test_an_autoguide_for_the_whole_of_mgp_ms(how, tmp_path):
    model, _ = build("mgpms")
    posterior = trained(how, model, AutoNormal(model))
    assert_survives_saving(posterior, lambda fresh: (fresh, AutoNormal(fresh)), tmp_path / "model")


def test_a_stock_guide_that_fit_cannot_find_is_refused():
    model, stock = build("mgpms")
    guides = {"stock": stock}
    with pytest.raises(SettingError, match="calls a Guide that cannot be found"):
        trained("fit", model, lambda batch: guides["stock"](batch))


def test_an_offset_that_needs_an_id_is_told_of_the_stay_that_has_none(tmp_path):
    class ById(KINDS["mgpms"][0]):
        def offset(self, batch):
            return torch.tensor(cohort().static.loc[batch.ids, ["Age"]].to_numpy() / 100)

    posterior = Posterior(*build("mgpms", classes=(ById, KINDS["mgpms"][1])))
    assert np.isfinite(posterior.monitor(stay=3).update(1)).all()
    for call in (lambda: posterior.monitor().update(1), lambda: posterior.save(tmp_path / "model")):
        with pytest.raises(SettingError, match="whose id is None"):
            call()
