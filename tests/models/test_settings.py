import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pyro_ehr.errors import LimitError, SettingError
from pyro_ehr.guides import MGPMSGuide
from pyro_ehr.inference import Posterior
from pyro_ehr.models import MGPMS, VRNN

from .small import KINDS, batch_for, build, cohort, snapshot, train_by_svi, unchanged

SHARED = [{"summaries": False}, {"emission": "gaussian"}, {"members": 1}, {"own_times": True}]
VRNN_ABLATIONS = [
    {"directions": 1},
    {"directions": 2},
    {"latent": "vae"},
    {"uncertainty_gate": False},
    {"attention": "full"},
    {"focal_exponent": 0.0},
    {"batch_norm": True},
    {"trajectory_probe": False},
]
MGPMS_ABLATIONS = [
    {"head": "gru"},
    {"head": "tcn"},
    {"kernel": "se"},
    {"kernel": "ou"},
    {"kernel": "matern32+se", "own_times": True},
    {"readout": "triangular"},
    {"readout": "step"},
    {"draws": 2},
    {"draws": 0},
]


def variants():
    for kind, (model_class, _, options) in KINDS.items():
        preset = vars(model_class.PRESETS[options.get("preset", "default")])
        yield kind, {}
        for changes in SHARED + (VRNN_ABLATIONS if model_class is VRNN else MGPMS_ABLATIONS):
            if any(preset[name] != value for name, value in changes.items()):
                yield kind, changes


@pytest.mark.parametrize(("kind", "changes"), list(variants()), ids=str)
def test_every_setting_trains_and_is_causal(kind, changes):
    stays, cut = (cohort(16), 10) if kind == "mgpms" else (cohort(), 4)
    model, guide = build(kind, stays, **changes)
    before = snapshot(model, guide)
    assert math.isfinite(*train_by_svi(model, guide, batch_for(model, stays), 1))
    # The VAE's prior is given zeros, so its first weights have nothing to learn.
    idle = unchanged(before, model, guide)
    assert idle == (["model.prior.hidden.0.weight"] if changes.get("latent") == "vae" else [])

    posterior = Posterior(model, guide)
    whole, early = (posterior.trajectory(part)[["risk", "low", "high"]] for part in (stays, stays.until(cut)))
    np.testing.assert_allclose(whole.sel(time=early.time).to_dataarray(), early.to_dataarray(), atol=1e-5)
    assert (whole.risk.std("time") > 0).all()


def test_the_network_can_be_trained_alone(kind):
    model, guide = build(kind, additive=False)
    with torch.no_grad():
        guide.weight_mean.zero_()
        guide.weight_log_scale.fill_(-20)
    before = Posterior(model, guide).trajectory(cohort()).risk
    guide.weight_mean.data[:, -1] = 0.3
    after = Posterior(model, guide).trajectory(cohort()).risk
    # With the read-out at its bias alone, the network has the whole say if the risk is that of its score.
    for risk, score in [(before, 0.0), (after, 0.3)]:
        expected = model.outcome.log_odds(model.base_score + score).sigmoid().item()
        assert [risk.min(), risk.max()] == pytest.approx([expected] * 2, abs=1e-5)
    assert before.max() == pytest.approx(model.schema.event_rate, abs=1e-4)


@pytest.mark.parametrize(
    ("model_class", "changes", "named"),
    [
        (VRNN, {"weights": {"consistency": 1.0}}, "weights.consistency"),
        (VRNN, {"summaries": False, "feature_dropout": 0.2}, "feature_dropout"),
        (VRNN, {"preset": "paper", "additive": True}, "additive"),
        (VRNN, {"uncertainty_gate": False, "attention": "full"}, "attention"),
        (VRNN, {"layers": (), "batch_norm": True}, "batch_norm"),
        (VRNN, {"hide_rate": 0, "weights": {"imputation": 1.0}}, "weights.imputation"),
        (MGPMS, {"head": "gru", "heads": 4}, "heads"),
        (MGPMS, {"head": "tcn", "feed_forward": 4}, "feed_forward"),
        (MGPMS, {"head": "gru", "dropout": 0.5}, "dropout"),
        (MGPMS, {"summaries": False, "tokens": 4}, "tokens"),
        (MGPMS, {"emission": "gaussian", "hide_rate": 0.2}, "hide_rate"),
        (MGPMS, {"emission": "gaussian", "weights": {"emission": 1.0}}, "weights.emission"),
        (MGPMS, {"preset": "paper", "precision": 5.0}, "precision"),
    ],
)
def test_a_setting_that_can_have_no_effect_is_an_error(model_class, changes, named):
    with pytest.raises(SettingError, match=rf"{named}=.* can have no effect"):
        model_class.from_cohort(cohort(), **changes)


def test_a_convolution_head_is_as_deep_as_asked():
    assert len(build("mgpms", head="tcn", layers=2)[0].head.layers) == 2


def test_the_seed_alone_decides_the_start(kind):
    state = torch.get_rng_state()
    first = snapshot(*build(kind))
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    assert_close(snapshot(*build(kind)), first)
    assert "guide.weight_mean" not in unchanged(first, *build(kind, seed=1))


@pytest.mark.parametrize(
    ("model_class", "changes", "message"),
    [
        (VRNN, {"preset": "best"}, "unknown preset 'best'"),
        (VRNN, {"width": 8}, r"unknown settings \['width'\]"),
        (VRNN, {"weights": {"kl": 1.0}}, r"unknown terms \['kl'\]"),
        (VRNN, {"weights": {"elbo": -1.0}}, "negative"),
        (VRNN, {"directions": 3}, "directions=3"),
        (VRNN, {"hidden": 0}, "hidden must be a whole number from 1, not 0"),
        (MGPMS, {"dropout": 1.0}, "dropout=1.0"),
        (MGPMS, {"head": "lstm"}, "head='lstm'"),
        (MGPMS, {"kernel": "rbf"}, "unknown kernel"),
        (MGPMS, {"width": 9, "heads": 2}, "multiple of heads"),
    ],
)
def test_a_bad_setting_is_named(model_class, changes, message):
    with pytest.raises(SettingError, match=message):
        model_class.from_cohort(cohort(), **changes)


def test_a_guide_refuses_the_other_model():
    with pytest.raises(SettingError, match="needs a MGPMS"):
        MGPMSGuide(build("vrnn")[0])


def test_the_triangular_readout_refuses_a_longer_stay():
    with pytest.raises(LimitError, match="readout='step'"):
        Posterior(*build("mgpms-paper", replace(cohort(), window=None))).predict(cohort(16))
