"""A third model, written as "Adding a model" in docs/architecture.md says, gets all that the stock models have."""

import pickle
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Predictive, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from scipy.special import expit, logit
from torch import nn

from pyro_ehr import Cohort, evaluation
from pyro_ehr.errors import SettingError
from pyro_ehr.guides import Guide
from pyro_ehr.inference import Posterior, fit, load
from pyro_ehr.models import Model
from pyro_ehr.models.settings import TERMS, Settings
from pyro_ehr.models.sites import PerStay, unless_predicting
from pyro_ehr.nn.risk import StepReadout
from pyro_ehr.nn.stacked import MemberLinear


@dataclass(frozen=True, kw_only=True)
class FadingSettings(Settings):
    width: int = 8


class Fading(Model):
    """Each feature's last value fades toward the stay's own baseline, and a small network reads the result."""

    PRESETS: ClassVar = {"default": FadingSettings(members=2, weights={**TERMS, "measurements": 0.1})}
    paths = 8

    def __init__(self, schema, settings):
        super().__init__(schema, settings)
        features = len(schema.features)
        self.memory = nn.Parameter(torch.zeros(features))
        self.log_noise = nn.Parameter(torch.zeros(features))
        self.hidden = MemberLinear(settings.members, features, settings.width)
        self.readout = StepReadout(settings.width)
        self.weight_shape = (settings.members, settings.width + 1)
        if settings.summaries:
            self.add_summaries(estimated=False)

    def baseline(self, batch):
        prior = dist.Normal(torch.zeros_like(batch.values[:, 0]), 1.0).to_event(1)
        return pyro.sample("baseline", PerStay(prior, True))

    def story(self, batch):
        w = self.readout_weights(batch, [self.hidden]) if self.needs_risk(batch) else None
        with self.stays(batch), self.term(batch, "measurements"):
            baseline = level = self.baseline(batch)
            expected, levels = [], []
            for values, mask in zip(batch.values.unbind(1), batch.mask.unbind(1), strict=True):
                expected.append(torch.lerp(baseline, level, self.memory.sigmoid()))
                level = torch.where(mask, values, expected[-1])
                levels.append(level)
            mean, levels = torch.stack(expected, -2), torch.stack(levels, -2)
            scale = self.log_noise.exp().expand_as(mean)
            pyro.sample("x", dist.Normal(mean, scale).mask(batch.mask).to_event(2), obs=unless_predicting(batch.values))

        if self.needs_risk(batch):
            with self.stays(batch):
                inputs = self.summaries(batch) if self.settings.summaries else None
                scores = None
                if self.needs_network(batch):
                    hidden = self.hidden(levels.expand(self.settings.members, *levels.shape)).tanh()
                    scores = self.readout(w.readout, hidden.movedim(0, -4), batch.static)
                risk = self.experts(batch, w, scores, inputs)
                if self.scores(batch, "outcome"):
                    self.factor("outcome", risk.log_factor)
                self.report_risk(risk.log_odds)

        if self.needs_emission(batch):
            self.emit(batch, mean, scale)

    def generate(self, batch):
        with self.stays(batch):
            mean = self.baseline(batch).unsqueeze(-2) + torch.zeros_like(batch.values)
            drawn = pyro.sample("x", dist.Normal(mean, self.log_noise.exp()).to_event(2))
            pyro.deterministic("replicate", drawn, event_dim=2)


class FadingGuide(Guide):
    """Every step's risk uses the baseline, so it is inferred from the first step alone."""

    def build(self):
        features = len(self.model.schema.features)
        self.encoder = nn.Linear(2 * features, 2 * features)

    def sample_latents(self, batch):
        first = torch.cat([batch.values[:, 0], batch.mask[:, 0].to(batch.values)], -1)
        mean, scale = self.encoder(first).chunk(2, -1)
        with self.model.stays(batch), self.model.term(batch, "measurements"):
            pyro.sample("baseline", PerStay(dist.Normal(mean, nn.functional.softplus(scale)).to_event(1), True))


HOURS, NOISE = 6, 0.4


def simulate(stays, seed):
    """Each feature is a stay's own level plus noise, and the level of "Signal" sets the log odds."""
    rng = np.random.default_rng(seed)
    levels = rng.standard_normal((stays, 1, 2))
    complete = levels + NOISE * rng.standard_normal((stays, HOURS, 2))
    values = np.where(rng.random(complete.shape) < 0.7, complete, np.nan)
    log_odds = 2.5 * levels[:, 0, 0] - 0.5
    cohort = Cohort.from_arrays(values, ["Signal", "Other"], rng.random(stays) < expit(log_odds))
    return cohort, values, complete, log_odds


TRAIN, *_ = simulate(320, seed=0)
TEST, VALUES, COMPLETE, LOG_ODDS = simulate(150, seed=1)


def agreement(risk):
    return np.corrcoef(logit(np.asarray(risk)), LOG_ODDS)[0, 1]


def fitted(model, **options):
    return fit(model, FadingGuide(model), TRAIN, device="cpu", progress=False, **options)


@pytest.fixture(scope="module")
def posterior():
    with pyro.get_param_store().scope():
        return fitted(Fading.from_cohort(TRAIN))


def test_fit_teaches_both_experts_the_signal(posterior):
    assert list(posterior.history["stage"].unique()) == ["additive", "risk", "emission"]
    assert agreement(posterior.predict(TEST)["risk"]) > 0.9
    assert all(agreement(risk) > 0.85 for risk in posterior.by_expert(TEST)["risk"])


@pytest.mark.parametrize("summaries", [False, True])
def test_stock_svi_teaches_it_the_signal(summaries):
    model = Fading.from_cohort(TRAIN, summaries=summaries)
    guide = FadingGuide(model)
    assert agreement(Posterior(model, guide).predict(TEST)["risk"]) < 0.8
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.02}), TraceMeanField_ELBO())
    for _ in range(10):
        for batch in model.batches(TRAIN):
            svi.step(batch)
    assert agreement(Posterior(model, guide).predict(TEST)["risk"]) > 0.85
    # A measurement tells much of the next, and the guide's baseline follows the first.
    assert model.memory.min() > 0 and guide.encoder.weight.diagonal()[:2].min() > 0.3


def test_the_emissions_stage_leaves_the_risk_alone():
    class WithoutThatStage(Fading):
        def stages(self):
            return super().stages()[:1]

    whole, short = (fitted(cls.from_cohort(TRAIN, summaries=False), epochs=1) for cls in (Fading, WithoutThatStage))
    assert whole.predict(TEST)["risk"].equals(short.predict(TEST)["risk"])


def test_it_never_looks_ahead(posterior):
    whole = posterior.trajectory(TEST)[["risk", "low", "high"]].to_dataarray()
    early = posterior.trajectory(TEST.until("2h"))[["risk", "low", "high"]].to_dataarray()
    np.testing.assert_allclose(early, whole[..., :2], atol=1e-5)
    np.testing.assert_allclose(posterior.predict(TEST)["risk"], whole[0, :, -1], atol=1e-5)
    assert agreement(whole[0, :, -1]) > agreement(whole[0, :, 0]) + 0.05


def test_the_monitor_follows_the_trajectory(posterior):
    monitor, expected = posterior.monitor(), posterior.trajectory(TEST.select([3]))["risk"][0]
    risks = [
        monitor.update(hour, dict(zip(["Signal", "Other"], row, strict=True))).risk
        for hour, row in enumerate(VALUES[3], 1)
    ]
    np.testing.assert_allclose(risks, expected, atol=1e-4)


def test_imputations_and_forecasts_hold_the_truth(posterior):
    imputed, forecast = posterior.impute(TEST, draws=3), posterior.forecast(TEST.until("4h"), horizon="2h")
    assert imputed["sample"].shape == (3, *VALUES.shape)
    for result, truth, cells in [(imputed, COMPLETE, np.isnan(VALUES)), (forecast, COMPLETE[:, 4:], ...)]:
        value, low, high = (result[name].sel(feature=["Signal", "Other"]).values for name in ("value", "low", "high"))
        # The cohort's mean would be off by 0.86, and the true level by 0.32.
        assert abs(value - truth)[cells].mean() < 0.5
        assert 0.8 < ((low < truth) & (truth < high))[cells].mean() < 0.97


def test_checks_and_assessment(posterior):
    checks = posterior.posterior_predictive(TEST, hold_out=0.2)
    assert 0.8 < evaluation.coverage_curve(checks, 0.9).item() < 0.97
    assert 0.8 < checks["prior_predictive"]["measurement"].std() < 1.6
    assert checks["posterior_predictive"]["outcome"].mean() == pytest.approx(TEST.labels.mean(), abs=0.1)
    results = posterior.assess(TEST, draws=10)
    assert evaluation.risk_scores(results.risk, TEST, resamples=0).loc["auroc", "estimate"] > 0.8


def test_parameters_name_the_signal(posterior):
    relevance = posterior.parameters(TEST, draws=50)["posterior"]["relevance"].mean(("chain", "draw"))
    assert relevance.sel(source="Signal") > 3 * relevance.sel(source="Other")


def test_recalibration_follows_a_rarer_outcome(posterior):
    rarer = TEST.with_labels(np.random.default_rng(2).random(len(TEST)) < expit(LOG_ODDS - 2.5))
    assert posterior.predict(TEST)["risk"].mean() > rarer.labels.mean() + 0.15
    assert posterior.recalibrate(rarer).predict(TEST)["risk"].mean() == pytest.approx(rarer.labels.mean(), abs=0.04)


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_draws_outcomes_and_measurements(posterior, parallel):
    batch = next(posterior.model.batches(TEST, batch_size=len(TEST), shuffle=False))
    drawn = Predictive(posterior.model, guide=posterior.guide, num_samples=30, parallel=parallel)(batch)
    outcome, x = drawn["outcome"].reshape(30, len(TEST)), drawn["x"].reshape(30, *VALUES.shape)
    assert set(outcome.unique().tolist()) == {0, 1}
    assert np.corrcoef(outcome.mean(0), expit(LOG_ODDS))[0, 1] > 0.8
    assert x.std(0).min() > 0.1


def test_an_offset_is_learned():
    class ByWard(Fading):
        def offset(self, batch):
            effect = pyro.sample("effect", dist.Normal(batch.values.new_zeros(2), 3.0).to_event(1))
            return effect[..., [(stay or 0) % 2 for stay in batch.ids], None]

    # Events in 10% of one ward and 50% of the other, whatever was measured.
    train = TRAIN.with_labels(TRAIN.stays // 2 % 10 < np.where(TRAIN.stays % 2, 5, 1))
    model = ByWard.from_cohort(train, emission="gaussian")
    added, own = AutoNormal(pyro.poutine.block(model, expose=["effect"])), FadingGuide(model)

    def guide(batch):
        added(batch)
        own(batch)

    risk = fit(model, guide, train, epochs=2, device="cpu", progress=False).predict(TEST)["risk"]
    assert added.median()["effect"].diff().item() == pytest.approx(logit(0.5) - logit(0.1), abs=0.4)
    assert [risk[0::2].mean(), risk[1::2].mean()] == pytest.approx([0.1, 0.5], abs=0.05)


def test_an_autoguide_over_the_baseline_is_refused():
    model = Fading.from_cohort(TRAIN, summaries=False)
    with pytest.raises(SettingError, match="per-stay latents"):
        AutoNormal(model)(next(model.batches(TRAIN)))


def test_it_survives_pickling_and_saving(posterior, tmp_path):
    posterior.save(tmp_path / "model.zip")
    for copy in (pickle.loads(pickle.dumps(posterior)), load(tmp_path / "model.zip")):
        assert copy.predict(TEST).identical(posterior.predict(TEST))
        assert copy.impute(TEST).identical(posterior.impute(TEST))


def test_without_labels_it_imputes():
    unlabelled = TRAIN.with_labels(None)
    model = Fading.from_cohort(unlabelled, emission="gaussian")
    imputer = fit(model, FadingGuide(model), unlabelled, epochs=3, device="cpu", progress=False)
    value = imputer.impute(TEST)["value"].sel(feature=["Signal", "Other"]).values
    assert abs(value - COMPLETE)[np.isnan(VALUES)].mean() < 0.75
