"""The additive expert's Laplace fit, and which labels reach which expert."""

from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from scipy.special import expit, logit
from torch.testing import assert_close

from pyro_ehr import Cohort
from pyro_ehr.errors import TrainingError
from pyro_ehr.guides import VRNNGuide
from pyro_ehr.inference import evidence, experts, fitting, laplace, load
from pyro_ehr.inference.calibration import Calibration, learn_share
from pyro_ehr.inference.pair import Pair
from pyro_ehr.inference.training import StageRun
from pyro_ehr.models import VRNN
from pyro_ehr.models.additive import Additive

from .tiny import DEFAULTS, RECURRENT, TEST, TRAIN, assert_same_weights, build, edited, quick_fit, weights_of

FEW = TRAIN.select(TRAIN.stays[:20]).until("4h")
PLAIN = {"emission": "gaussian"}
both_models = pytest.mark.parametrize("kind", DEFAULTS)


@cache
def levels(stays, features="ABC", hours=3, effect=2.0, seed=0):
    """Each feature is measured hourly around a level of the stay's own, and the last one's sets the risk."""
    rng = np.random.default_rng(seed)
    level = rng.normal(size=(stays, 1, len(features)))
    index = pd.MultiIndex.from_product(
        [range(seed * stays, (seed + 1) * stays), np.arange(hours) + 0.5, list(features)],
        names=["stay", "time", "feature"],
    )
    values = level + 0.3 * rng.normal(size=(stays, hours, len(features)))
    frame = pd.DataFrame({"value": values.ravel()}, index).reset_index()
    labels = rng.random(stays) < expit(effect * level[:, 0, -1] - 1)
    return Cohort.from_frame(frame, lengths=[hours] * stays, labels=labels, step=1.0)


def with_rows(cohort, built_from=None, kind="vrnn", **changes):
    model, guide = build(kind, built_from or cohort, **changes)
    return model, guide, evidence.Labels(Pair(model, guide), [model.grid(cohort)], seed=0).rows[0]


@torch.no_grad()
def design(model, cohort):
    """[stay, step, effect] what each effect adds to the log odds, in the model's own likelihood."""
    batch = next(model.batches(cohort, len(cohort), shuffle=False))
    inputs = model.summaries(batch, None, model.estimate(batch))
    return model.additive(inputs, torch.eye(len(model.additive.base)))[:, 0].movedim(0, -1).double()


@both_models
@torch.no_grad()
def test_the_fit_is_that_of_newtons_method_on_dense_matrices(kind):
    # Three steps weigh 1/6, 2/6 and 3/6, so the six that the fit draws of each stay leave no sampling error.
    cohort = levels(400, "AB")
    cohort = cohort.with_labels(cohort.labels.mask(cohort.stays % 10 == 0))
    model, _, rows = with_rows(cohort, kind=kind, late_emphasis=2.0)
    laplace.fit(model.additive, rows)
    labelled = cohort.select(cohort.labels.notna())
    rows, labels = design(model, labelled).flatten(0, 1), torch.tensor(labelled.labels.to_numpy()).repeat_interleave(3)
    weights, mode = torch.tensor([1, 2, 3]).repeat(len(labelled)) / 6, torch.zeros_like(rows[0])
    for _ in range(10):
        risk = (logit(labelled.labels.mean()) + rows @ mode).sigmoid()
        precision = torch.eye(len(mode)) + rows.T * (weights * risk * (1 - risk)) @ rows
        mode += torch.linalg.solve(precision, rows.T @ (weights * (labels - risk)) - mode)

    new, found = design(model, levels(50, "AB", seed=1)).flatten(0, 1), model.additive.posterior()
    assert_close(new @ found.mean.double(), new @ mode, atol=0.02, rtol=0)
    root = (found.from_noise(torch.eye(len(mode))) - found.mean).double()
    expected = (new * torch.linalg.solve(precision, new.T).T).sum(1)
    assert_close((new @ root.T).square().sum(1), expected, atol=0, rtol=0.1)
    assert (expected < new.square().sum(1) / 2).all()


def test_the_scales_find_the_one_feature_that_matters():
    model, _, rows = with_rows(levels(400, "ABCDE"))
    laplace.fit(model.additive, rows)
    factors = dict(zip(model.additive.sources, model.additive.log_factors.exp().tolist(), strict=False))
    assert factors["E"] > 1.2 * max(factors[name] for name in "ABCD")


def test_scores_out_of_fold_ignore_the_folds_labels():
    cohort, folds = levels(200), np.arange(200) % 4 - 1

    def scores(turned):
        model, guide, rows = with_rows(cohort.with_labels(cohort.labels.mask(turned, 1 - cohort.labels)), cohort)
        laplace.fit(model.additive, rows)
        before = weights_of(model, guide)
        found = laplace.out_of_fold(model.additive, rows, folds)[:, -1]
        assert_same_weights(weights_of(model, guide), before)
        return found

    plain, turned = scores(np.zeros(200, bool)), scores(folds == 0)
    assert (np.isnan(plain) == (folds < 0)).all()
    # The search for the scales starts at the whole cohort's, so a trace of the labels stays.
    moved = abs(turned - plain)
    assert moved[folds == 0].mean() < moved[folds > 0].mean() / 10


def test_a_fit_that_is_cut_short_leaves_the_expert_as_it_was():
    model, guide, rows = with_rows(FEW)
    before = weights_of(model, guide)
    with mock.patch.object(Additive, "inform", side_effect=[None, KeyboardInterrupt]), pytest.raises(KeyboardInterrupt):
        laplace.fit(model.additive, rows)
    assert_same_weights(weights_of(model, guide), before)


def test_an_offset_that_is_not_finite_is_named():
    class Broken(VRNN):
        def offset(self, batch):
            return torch.nan

    model = Broken.from_cohort(FEW, **RECURRENT)
    with pytest.raises(TrainingError, match="offset"):
        laplace.fit(model.additive, evidence.Labels(Pair(model, VRNNGuide(model)), [model.grid(FEW)], 0).rows[0])


@pytest.mark.parametrize(("kind", "changes"), [("vrnn", {}), ("vrnn", {"directions": 2}), ("mgp", {})])
def test_a_member_never_learns_from_its_withheld_fold(kind, changes, monkeypatch):
    folds = np.arange(len(FEW)) % 5
    monkeypatch.setattr(experts, "fold_numbers", lambda *_: folds)

    def members(cohort):
        # The additive expert's scales and a bound on the gradient's norm are shared by the members.
        model, guide = build(kind, FEW, additive=False, **PLAIN, **changes)
        stage = replace(next(stage for stage in model.stages() if stage.main), max_norm=np.inf)
        with mock.patch.object(type(model), "stages", lambda _: [stage]):
            quick_fit(model, guide, cohort, batch_size=8)
        return guide.weight_mean.detach().unflatten(0, (-1, 2)).unbind(1)

    plain, turned = members(FEW), members(FEW.with_labels(FEW.labels.mask(folds == 1, 1 - FEW.labels)))
    assert plain[1].equal(turned[1])
    assert (plain[0] != turned[0]).any(-1).all()


def test_the_share_is_learned_from_the_members_that_never_saw_each_stay(monkeypatch):
    folds, held_out = np.arange(len(FEW)) % 5, TEST.until("4h")
    monkeypatch.setattr(experts, "fold_numbers", lambda patients, *_: folds[: len(patients)])
    monkeypatch.setattr(evidence.risk, "by_expert", lambda _, grid: np.tile([1.0, 2.0, 9.0], (len(grid), 1)))
    with mock.patch.object(experts, "learn_share", wraps=learn_share) as spy:
        posterior = quick_fit(*build("vrnn", FEW, **PLAIN), FEW, epochs=1, validation=held_out)
    additive, network, cases, expected = spy.call_args.args
    assert network.tolist() == [1, 2] * 4 + [1.5] * len(held_out)
    assert cases.labels.tolist() == [*FEW.labels[folds < 2], *held_out.labels]
    assert posterior.model.additive.share == pytest.approx(learn_share(additive, network, cases, expected))


def test_every_label_reaches_the_final_posterior():
    """Turning one label round moves that stay's risk its way, in any fold and when it is held out."""
    whole = levels(16)

    def risks(cohort):
        model, guide = build("vrnn", whole, **PLAIN)
        # With the network untrained and the folds' scores unused, only the posterior can carry a label.
        with mock.patch.object(StageRun, "run"), mock.patch.object(experts.Experts, "weigh", return_value=[]):
            train, held_out = cohort.select(cohort.stays[:6]), cohort.select(cohort.stays[6:])
            return quick_fit(model, guide, train, validation=held_out).predict(whole)["risk"].to_numpy()

    labels = np.arange(16) % 2
    plain = risks(whole.with_labels(labels))
    for stay in range(8):
        moved = risks(whole.with_labels(labels ^ (np.arange(16) == stay)))[stay] - plain[stay]
        assert moved * (1 - 2 * labels[stay]) > 0.01


class Shifted(Additive):
    def sample_prior(self):
        return pyro.sample("effects", pyro.distributions.Normal(torch.full_like(self.base, 5.0), 1.0).to_event(1))


def test_another_prior_for_the_effects_takes_effect():
    model, guide = build("vrnn", FEW, **PLAIN)
    model.additive.__class__ = Shifted
    posterior = quick_fit(model, guide, FEW, epochs=1, batch_size=4)
    assert "additive" not in set(posterior.history["stage"])
    assert (model.additive.posterior().mean > 0).float().mean() > 0.9


def with_an_autoguide(model, _):
    return model, AutoNormal(model)


def with_the_expert_frozen(model, guide):
    model.additive.requires_grad_(False)
    return model, guide


@pytest.mark.parametrize(
    ("members", "change", "holds_out"),
    [(2, None, False), (1, None, True), (2, with_an_autoguide, True), (2, with_the_expert_frozen, True)],
)
def test_stays_are_held_out_by_default_only_if_no_member_leaves_a_fold_out(members, change, holds_out, monkeypatch):
    monkeypatch.setattr(fitting, "EVENTS_FOR_VALIDATION", 5)
    cohort = TRAIN.until("2h")
    pair = build("mgp", cohort, members=members, **PLAIN)
    with pyro.get_param_store().scope():
        posterior = quick_fit(*change(*pair) if change else pair, cohort, epochs=1)
    assert posterior.history["validation_loss"].notna().any() == holds_out
    assert posterior.calibrations["risk"] != Calibration()


@both_models
def test_the_interval_is_wider_for_an_empty_record(kind):
    train, test = levels(200), levels(20, seed=1)
    posterior = quick_fit(*build(kind, train, **PLAIN), train, epochs=1)
    frame = test.to_frame()
    result = posterior.predict(edited(test, frame[frame["stay"] != test.stays[0]]))
    empty, *others = logit(result["high"].to_numpy()) - logit(result["low"].to_numpy())
    assert empty > np.quantile(others, 0.75)


def first(stays, labels):
    return FEW.select(FEW.stays[:stays]).with_labels(labels)


UNUSUAL = {
    "two stays": lambda: (first(2, [0, 1]), {}),
    "four patients": lambda: (edited(FEW, patients=np.arange(len(FEW)) % 4), {}),
    "one event": lambda: (FEW.with_labels(np.arange(len(FEW)) == 3), {}),
    "one feature and no covariates": lambda: (levels(12, "A"), {}),
    "one step": lambda: (FEW.until("1h"), {}),
    "two labels": lambda: (first(12, [0, 1, *[np.nan] * 10]), {}),
    "half labelled": lambda: (FEW.with_labels(FEW.labels.iloc[::2].to_dict()), {}),
    "one member": lambda: (FEW, {"members": 1}),
    "seven members": lambda: (FEW, {"members": 7}),
    "joint": lambda: (FEW, {"joint": True}),
    "draws": lambda: (FEW, {"draws": 2}),
}


@pytest.mark.parametrize(
    ("kind", "case"),
    [(kind, case) for kind in DEFAULTS for case in UNUSUAL if kind == "mgp" or case not in ("joint", "draws")],
)
def test_unusual_cohorts_and_settings_give_risks_with_intervals(kind, case, tmp_path):
    cohort, changes = UNUSUAL[case]()
    posterior = quick_fit(*build(kind, cohort, **PLAIN, **changes), cohort, epochs=1)
    assert (posterior.history["stage"] == "additive").sum() == 1 + (case == "joint")
    assert 0 < posterior.model.additive.share < 1
    result = posterior.predict(cohort)
    risk, low, high = result[["risk", "low", "high"]].to_dataarray().to_numpy()
    assert ((low > 0) & (low < risk) & (risk < high) & (high < 1)).all()
    posterior.save(tmp_path / "model")
    assert load(tmp_path / "model").predict(cohort).identical(result)


def test_a_second_fit_does_not_judge_the_network_on_stays_that_it_has_learned():
    model, guide = build("vrnn", FEW, **PLAIN)
    assert quick_fit(model, guide, FEW, epochs=1).calibrations["risk"] != Calibration()
    share = model.additive.share.item()
    assert quick_fit(model, guide, FEW, epochs=1, seed=1).calibrations["risk"] == Calibration()
    assert model.additive.share.item() == share
