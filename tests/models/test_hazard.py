"""The hazards' likelihood, life table and draws, against plain loops and known truths."""

import math

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro.infer import Predictive, Trace_ELBO
from scipy.special import expit

from pyro_ehr import datasets
from pyro_ehr.data.onsets import in_steps
from pyro_ehr.errors import DataError, LimitError, SettingError
from pyro_ehr.models import MGPMS, VRNN, Model
from pyro_ehr.outcomes import Binary, Hazard, Onsets
from pyro_ehr.outcomes.hazard import first_event

from .small import KINDS, snapshot, traces, train_by_svi, unchanged

TASK = datasets.simulate(40, 12, timed=True, censoring=0.2)


def build(kind, cohort=TASK, **changes):
    model_class, guide_class, settings = KINDS[kind]
    model = model_class.from_cohort(cohort, **settings | changes)
    return model, guide_class(model)


def onsets_of(*stays):
    """From (kind, hour) pairs, in steps of 2 h."""
    return in_steps(pd.DataFrame(stays, columns=["event", "time"]), ["a", "b"], step=2.0)


def test_the_likelihood_is_that_of_a_plain_loop():
    stays = [("a", 7.0), ("b", 8.0), (None, 9.0), (None, math.inf), ("a", 1.0), ("b", 30.0)]
    torch.manual_seed(0)
    hazard = Hazard([5, 5], steps=3, aheads=4)
    hazard.baseline.normal_(-1)
    scores, weight = torch.randn(2, 6, 5, 2, 2), torch.rand(2, 6, 5)
    onsets = Onsets(hazard, scores, torch.arange(5).expand(6, -1), weight, torch.full((2, 2), 0.5))

    expected = np.zeros(6)
    for expert, stay, step, ahead in np.ndindex(2, 6, 5, 4):
        (event, hour), begins = stays[stay], 2.0 * (step + 1 + ahead)
        if hour <= begins:
            continue
        steady, drifting = scores[expert, stay, step].T
        a, b = expit((hazard.baseline[min(step, 2), ahead] + steady + drifting * hazard.distances[ahead]).numpy())
        if event and hour <= begins + 2:
            term = math.log(a if event == "a" else (1 - a) * b)
        else:
            term = math.log((1 - a) * (1 - b)) * min(1, (hour - begins) / 2)
        expected[stay] += term * weight[expert, stay, step] * hazard.ahead_weights[ahead]
    np.testing.assert_allclose(onsets.log_prob(torch.tensor(onsets_of(*stays)).float()), expected, rtol=1e-4)
    assert expected[4] == 0 and hazard.ahead_weights.sum() == pytest.approx(1)


def test_first_events_are_those_of_a_chain_of_coins():
    (a1, b1), (a2, b2) = chances = [[0.1, 0.5], [0.25, 0.9]]
    spared = (1 - a1) * (1 - b1)
    expected = [[a1, (1 - a1) * b1], [spared * a2, spared * (1 - a2) * b2]]
    np.testing.assert_allclose(first_event(torch.tensor(chances).logit()), expected, rtol=1e-5)


def test_the_life_table_follows_a_sharp_turn_under_censoring_and_is_flat_for_few_stays():
    rng, truth = np.random.default_rng(0), np.where(np.arange(40) < 20, 0.01, 0.1)
    happens = rng.random((20_000, 40)) < truth
    first, lost = np.where(happens.any(1), happens.argmax(1) + 1, np.inf), rng.uniform(0, 60, 20_000).clip(max=40)
    # Censoring at a step's end, so that the life table is exact.
    followed = np.minimum(first, np.ceil(lost))
    onsets = np.c_[followed, first == followed]

    def table(stays):
        hazard = Hazard([int(onsets[:stays, 1].sum())], steps=40, aheads=6)
        hazard.tabulate(followed[:stays].astype(int), onsets[:stays])
        return hazard.baseline.sigmoid()[..., 0].numpy()

    origin, ahead = np.ogrid[:28, :6]
    np.testing.assert_allclose(table(20_000)[:28], truth[origin + 1 + ahead], rtol=0.3)
    assert np.ptp(table(12), axis=0).max() == 0


def test_drawn_onsets_follow_the_hazards_and_are_censored_after_the_record():
    hazard = Hazard([5, 5], steps=3, aheads=2)
    hazard.baseline[:, 0] = torch.tensor([[0.1, 0.2], [0.3, 0.5], [0.9, 0.9]]).logit()
    recorded = torch.tensor([[[1.0, 1.0, 0.0]]])
    onsets = Onsets(hazard, torch.zeros(1, 1, 3, 2, 2), torch.arange(3)[None], recorded, torch.ones(1, 2))
    torch.manual_seed(0)
    shares = pd.DataFrame(onsets.sample([40_000])[:, 0].numpy()).value_counts(normalize=True).to_dict()
    expected = {(2, 1): 0.1, (2, 2): 0.18, (3, 1): 0.72 * 0.3, (3, 2): 0.72 * 0.35, (3, 0): 0.72 * 0.35}
    assert shares == pytest.approx(expected, abs=0.01)


def test_the_outcome_is_an_observed_site_that_stock_svi_trains(kind):
    model, guide = build(kind)
    batch, before = next(model.batches(TASK)), snapshot(model, guide)
    site = traces(model, guide, batch)[0].nodes["outcome"]
    assert site["is_observed"] and isinstance(site["fn"], Onsets) and site["value"] is batch.onsets
    assert np.isfinite(train_by_svi(model, guide, batch)).all()
    assert unchanged(before, model, guide) == []


def test_particles_agree_with_one_draw_at_a_time(kind):
    model, guide = (part.eval() for part in build(kind))
    batch = next(model.batches(TASK))
    pyro.set_rng_seed(0)
    apart, together = (
        Trace_ELBO(16, max_plate_nesting=1, vectorize_particles=at_once).loss(model, guide, batch)
        for at_once in (False, True)
    )
    assert together == pytest.approx(apart, rel=0.1)


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_draws_onsets_within_the_record(kind, parallel):
    model, guide = build(kind)
    batch = next(model.batches(TASK, shuffle=False))
    drawn = Predictive(model, guide=guide, num_samples=6, parallel=parallel)(batch)["outcome"].reshape(6, len(TASK), 2)
    followed, event = drawn.numpy().T
    assert set(event.ravel()) == {0, 1, 2}
    assert (followed >= 2).all() and (followed <= batch.lengths[:, None] + 1).all()
    assert (followed == batch.lengths[:, None] + 1)[event == 0].all()


@pytest.mark.parametrize("model_class", [VRNN, MGPMS])
def test_the_horizon_is_whole_steps_that_some_stay_was_followed_for(model_class):
    assert model_class.from_cohort(TASK).settings.horizon == 11
    assert model_class.from_cohort(TASK, step="2h", horizon="5h").settings.horizon == 6
    with pytest.raises(SettingError, match="11 h that any stay was followed"):
        model_class.from_cohort(TASK, horizon="12h")
    with pytest.raises(LimitError, match="longer step"):
        model_class.from_cohort(TASK, horizon="30d")
    with pytest.raises(SettingError, match="with_onsets"):
        model_class.from_cohort(datasets.simulate(20, 4), horizon="2h")


@pytest.mark.parametrize(
    ("model_class", "setting"),
    [(VRNN, {"focal_exponent": 2.0}), (VRNN, {"late_emphasis": 1.0}), (MGPMS, {"class_weights": True})],
)
def test_a_setting_for_labels_is_refused(model_class, setting):
    with pytest.raises(SettingError, match="no effect on outcomes in time"):
        model_class.from_cohort(TASK, **setting)


def test_a_kind_with_nothing_to_learn_from_is_named():
    cohort = datasets.simulate(20, 4)
    hours = np.where(np.arange(20) % 2, 1.0, np.nan)
    with pytest.raises(DataError, match="'fall' after its first step"):
        VRNN.from_cohort(cohort.with_onsets({"fall": hours / 2, "death": 2 * hours[::-1]}))


def test_a_model_without_the_likelihood_is_refused():
    with pytest.raises(SettingError, match="no likelihood for outcomes in time"):
        Model.from_cohort(TASK)


def test_a_labels_likelihood_is_refused_and_not_ignored():
    model, _ = build("vrnn")
    model.outcome = Binary(positive_weight=5.0)
    with pytest.raises(SettingError, match="no effect on outcomes in time"):
        pyro.poutine.trace(model).get_trace(next(model.batches(TASK)))
