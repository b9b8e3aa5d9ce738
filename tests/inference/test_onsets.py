"""Results for outcomes in time: their laws, their agreement with each other, and that none sees the future."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import xarray as xr
from matplotlib.figure import Figure
from scipy.special import expit

from pyro_ehr import Cohort, evaluation
from pyro_ehr.data.splits import fold_numbers
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.guides import MGPMSGuide
from pyro_ehr.inference import Posterior, cross_validate, evidence, laplace, load
from pyro_ehr.inference.cross_validation import _mean_curve
from pyro_ehr.inference.pair import Pair
from pyro_ehr.models import MGPMS
from pyro_ehr.models.experts import Weights

from .tiny import ATTENTIVE, BAND, DEFAULTS, assert_close, build, edited, fitted, quick_fit, simulated
from .tiny import TEST as LABELLED

KINDS, HORIZON = ["fall", "discharge"], 8
RISK_ONLY = {"weights": {"emission": 0.0}}


def timed(cohort, seed=0):
    rng = np.random.default_rng(seed)
    hours = {kind: rng.exponential(20, len(cohort)) for kind in KINDS}
    return cohort.with_onsets({kind: np.where(at < cohort.lengths, at, np.nan) for kind, at in hours.items()})


WHOLE = simulated(10, seed=1)
TRAIN, TEST = timed(simulated(60)), timed(WHOLE, 1)


@cache
def trained(kind):
    return quick_fit(*build(kind, TRAIN, horizon=HORIZON), TRAIN, epochs=1)


@pytest.fixture
def posterior(kind):
    return trained(kind)


def test_risks_rise_with_the_horizon_and_add_up_to_at_most_one(posterior):
    result = posterior.trajectory(TEST, horizon=[0.5, 1, 2.5, 4, 8])
    assert result["risk"].dims == ("stay", "time", "horizon", "event") and list(result["event"]) == KINDS
    known = result[BAND].to_dataframe().dropna()
    assert ((known["low"] > 0) & (known["low"] < known["risk"]) & (known["risk"] < known["high"])).all()
    assert result[BAND].to_dataarray().diff("horizon").min() > 0
    assert result["risk"].sum("event").max() < 1
    assert_close(result["risk"].sel(horizon=0.5, drop=True) * 2, result["risk"].sel(horizon=1, drop=True))


def test_a_risk_is_there_just_while_the_stay_is_at_risk(posterior):
    risk, step = posterior.trajectory(TEST, horizon="4h")["risk"].isel(event=0), posterior.schema.step
    ends, had_event = TEST.onsets["time"].to_numpy()[:, None], TEST.onsets["event"].notna().to_numpy()
    hours = risk["time"].to_numpy()
    assert (risk.notnull() == np.where(had_event[:, None], hours < ends, hours - step < ends)).all()
    last = posterior.predict(TEST, horizon="4h")
    assert (last["risk"].isnull().all("event") == had_event).all() and 0 < had_event.sum() < len(TEST)
    assert all("has happened" in text for text in last["caution"].values[had_event])


def test_an_event_between_the_records_end_and_its_steps_end_leaves_no_risk():
    whole = WHOLE.select(WHOLE.stays[:2]).until(4.2)
    cohort = replace(whole, window=None).with_onsets({"fall": [4.6, 5.1], "discharge": [np.nan] * 2}, np.inf)
    posterior = trained("vrnn")
    for risk in (posterior.trajectory(cohort)["risk"].sel(time=5), posterior.predict(cohort)["risk"]):
        assert risk.isnull().all("event").values.tolist() == [True, False]
    assert posterior.predict(cohort.until(4.2))["risk"].notnull().all()


def test_nothing_later_is_an_input(posterior):
    """Other values after hour 4, other onsets, no onsets at all, and other batch-mates change no risk up to then."""
    frame = WHOLE.to_frame()
    frame.loc[frame["time"] > 4, "value"] *= 1.2
    expected = posterior.trajectory(WHOLE.with_labels(None))[BAND].sel(time=slice(4))
    for cohort in (TEST, timed(edited(WHOLE, frame), 2), TEST.until(4), TEST.select(TEST.stays[::-3])):
        found = posterior.trajectory(cohort)[BAND].sel(time=slice(4))
        assert found["risk"].count() > 0
        assert_close(found, expected.sel(stay=found["stay"], time=found["time"]).where(found["risk"].notnull()))


@pytest.mark.parametrize("kind", DEFAULTS)
def test_what_follows_an_onset_never_reaches_training(kind):
    whole = simulated(60)
    frame = whole.to_frame()
    frame.loc[
        frame["time"].to_numpy() >= TRAIN.onsets["time"].where(TRAIN.strata > 0)[frame["stay"]].to_numpy(), "value"
    ] += 50
    other = timed(edited(whole, frame))
    assert not frame.equals(whole.to_frame())
    again = quick_fit(*build(kind, other, horizon=HORIZON), other, epochs=1)
    xr.testing.assert_equal(again.trajectory(TEST), trained(kind).trajectory(TEST))


def test_incidence_is_the_trajectory_at_that_hour(posterior):
    curves = posterior.incidence(TEST, at="4h")
    assert curves["risk"].dims == ("stay", "ahead", "event") and curves["ahead"][-1] == HORIZON
    running = posterior.trajectory(TEST, horizon=curves["ahead"].values).sel(time=4, drop=True).rename(horizon="ahead")
    assert_close(curves[BAND], running[BAND])
    short = posterior.incidence(WHOLE.with_labels(None).until(3), at="4h")
    assert short["risk"].isnull().all() and "ends before hour 4" in short["caution"].values[0]


def test_the_monitor_follows_the_trajectory_and_can_be_restored(posterior, tmp_path):
    stay = WHOLE.with_labels(None).select(WHOLE.stays[:1]).until(8)
    stay = edited(stay, treatments=None, treatment_names=None)
    monitor = posterior.monitor(stay.static.iloc[0].to_dict(), horizon="6h", event="discharge")
    for hour, rows in stay.to_frame().groupby("time"):
        monitor.update(hour, dict(zip(rows["feature"], rows["value"], strict=True)))
    expected = posterior.incidence(stay, at=8).isel(stay=0)[BAND]
    np.testing.assert_allclose(
        monitor.update(8)[1:],
        posterior.predict(stay, horizon=6).sel(event="discharge")[BAND].to_dataarray()[:, 0],
        rtol=1e-3,
    )
    np.testing.assert_allclose(monitor.incidence(), expected.to_dataframe()[BAND], rtol=1e-3)
    monitor.save(tmp_path / "monitor")
    assert posterior.restore_monitor(tmp_path / "monitor").update(9) == pytest.approx(monitor.update(9), rel=1e-4)


def test_a_saved_model_gives_the_same(posterior, tmp_path):
    posterior.save(tmp_path / "model")
    opened = load(tmp_path / "model")
    assert opened.horizon == HORIZON
    assert_close(opened.incidence(TEST, at=4), posterior.incidence(TEST, at=4))
    assert len(opened.incidence(TRAIN, at=4)["risk"].attrs["seen"]) == len(TRAIN)


def test_an_effect_is_drawn_as_an_odds_ratio_for_one_kind():
    parameters = trained("vrnn").parameters(TEST, 20)
    for event, shown in [(None, "fall"), ("discharge", "discharge")]:
        ax = evaluation.plot_effect(parameters, "HR", event=event, ax=Figure().subplots())
        change = parameters["posterior"]["effect_curve"].sel(event=shown, curve="HR").median(["chain", "draw"])
        np.testing.assert_allclose(np.sort(ax.lines[0].get_ydata()), np.sort([1, *np.exp(change)]), rtol=1e-5)
        assert ax.get_ylabel().endswith(shown)
    for wrong, cause in [({"event": "death"}, "was asked for"), ({"baseline": 0.1}, "for a label")]:
        with pytest.raises(SettingError, match=cause):
            evaluation.plot_effect(parameters, "HR", **wrong)


def test_wrong_questions_are_named():
    posterior = trained("mgp")
    for ask, cause in [
        (lambda: posterior.trajectory(TEST, horizon="9h"), "within the 8 h"),
        (lambda: posterior.incidence(TEST, at=0), "end of a step"),
        (lambda: posterior.incidence(TEST, at=2.5), "end of a step"),
        (lambda: posterior.monitor(event="death"), "not among"),
        (lambda: fitted("mgp").trajectory(LABELLED, horizon="6h"), "no horizon"),
        (lambda: fitted("mgp").incidence(LABELLED), "no horizon"),
        (lambda: fitted("mgp").monitor(horizon=6), "no horizon"),
    ]:
        with pytest.raises(SettingError, match=cause):
            ask()
    for other in (WHOLE, WHOLE.with_onsets({"death": WHOLE.lengths / 2})):
        with pytest.raises(DataError, match="the time until fall or discharge"):
            posterior.assess(other)
    with pytest.raises(DataError, match="a label for each stay"):
        fitted("mgp").assess(TEST)


def test_kinds_are_matched_by_name():
    hours = {kind: TEST.onsets["time"].where(TEST.onsets["event"] == kind) for kind in reversed(KINDS)}
    turned = WHOLE.with_onsets(hours)
    assert trained("mgp").recalibrate(turned).calibrations == trained("mgp").recalibrate(TEST).calibrations


def test_cross_validation_scores_every_hour_at_risk():
    def train(part):
        return quick_fit(*build("mgp", part, horizon=4, **RISK_ONLY), part, epochs=1)

    results = cross_validate(train, TRAIN, folds=2)
    assert results.risk is None and list(results.trajectory["horizon"]) == [1, 2, 4]
    assert (
        results.trajectory["risk"].isel(time=0).notnull().all(["horizon", "event"]) == (TRAIN.onsets["time"] > 1)
    ).all()
    assert results.checks["posterior_predictive"]["event_curve"].dims == ("chain", "draw", "event", "hour")
    assert len(evaluation.plot_effect(results.checks, "HR", ax=Figure().subplots()).collections) == 2


def test_cross_validation_takes_horizons_that_every_fold_can_learn():
    cohort = timed(whole := simulated(50, 6))
    last_fold = (fold_numbers(cohort.patients, cohort.strata, 2, 0) == 1) & (cohort.strata == 0)
    hours = {kind: cohort.onsets["time"].where(cohort.onsets["event"] == kind) for kind in KINDS}
    cohort = whole.with_onsets(hours, follow_up={last_fold.idxmax(): 9})
    results = cross_validate(lambda part: Posterior(*build("vrnn", part, additive=False)), cohort, folds=2)
    assert list(results.trajectory["horizon"]) == [2, 3, 5]


def test_the_folds_replicated_curves_vary_as_those_of_the_whole_cohort():
    posterior, cohort = trained("vrnn"), timed(simulated(100, 8, seed=2))
    whole, *folds = (
        posterior.posterior_predictive(part)["posterior_predictive"]["event_curve"]
        for part in [cohort, *(cohort.select(cohort.stays[fold::5]) for fold in range(5))]
    )
    ratio = _mean_curve(folds).std("draw") / whole.std("draw")
    assert 0.6 < ratio.isel(hour=slice(3)).mean() < 1.3


RATES = np.array([[0.01, 0.05], [0.08, 0.02]])


@cache
def two_groups(stays, seed=0, scale=1.0):
    """A covariate sets constant competing hazards, a feature is noise, and 40% of stays are censored."""
    rng = np.random.default_rng(seed)
    frail = rng.random(stays) < 0.5
    hours, lost = rng.exponential(1 / (scale * RATES[frail * 1])), rng.exponential(28, stays).clip(0.1, 24)
    ids = range(seed * 10_000, seed * 10_000 + stays)
    cohort = Cohort.from_arrays(
        rng.normal(size=(stays, 24, 1)), stays=ids, static={"frail": frail * 1.0}, lengths=lost, window="all"
    )
    return cohort.with_onsets(dict(zip(KINDS, np.where(hours < lost[:, None], hours, np.nan).T, strict=True)))


def true_incidence(cohort, hours, scale=1.0):
    rates = scale * RATES[cohort.static["frail"].to_numpy(int)]
    return rates / rates.sum(1, keepdims=True) * -np.expm1(-hours * rates.sum(1, keepdims=True))


@cache
def learned(kind):
    return quick_fit(*build(kind, two_groups(1500), horizon=12, **RISK_ONLY), two_groups(1500), epochs=3)


@pytest.mark.parametrize("kind", DEFAULTS)
def test_a_known_incidence_is_recovered_under_censoring_and_lies_in_the_interval(kind):
    test = two_groups(300, 1)
    assert 0.3 < test.onsets["event"].isna().mean() < 0.5
    for at, ahead in [(2, 12), (10, 3)]:
        found = learned(kind).incidence(test, at).sel(ahead=ahead)
        at_risk, truth = found["risk"].notnull().all("event").to_numpy(), true_incidence(test, ahead)
        found, truth = found.isel(stay=at_risk), truth[at_risk]
        np.testing.assert_allclose(found["risk"].mean("stay"), truth.mean(0), atol=0.025)
        assert abs(found["risk"] - truth).mean() < abs(truth - truth.mean(0)).mean() / 3
        assert ((found["low"] < truth) & (truth < found["high"])).mean() > 0.85


def test_replicated_event_curves_hold_the_observed_one_and_show_a_wrong_model():
    def outside(cohort):
        tree = learned("mgp").posterior_predictive(cohort)
        low, high = tree["posterior_predictive"]["event_curve"].quantile([0.01, 0.99], ["chain", "draw"])
        observed = tree["observed_data"]["event_curve"]
        # The curves start from those at risk at hour 1.
        truth = true_incidence(cohort, 11, scale).mean(0)
        np.testing.assert_allclose(observed.sel(hour=12), truth, atol=0.06)
        return ((observed < low) | (high < observed)).sel(hour=slice(4, 12)).mean()

    scale = 1.0
    assert outside(two_groups(600, 2)) < 0.1
    scale = 2.0
    assert outside(two_groups(600, 3, scale)) > 0.8


def test_recalibrating_mends_a_doubled_hazard():
    test, truth = two_groups(300, 1), true_incidence(two_groups(300, 1), 6, 2.0)
    before, after = (
        abs((one.incidence(test, 2).sel(ahead=6)["risk"] - truth).mean("stay")).max()
        for one in (learned("mgp"), learned("mgp").recalibrate(two_groups(600, 3, 2.0)))
    )
    assert after < before / 3


@torch.no_grad()
def test_the_sampled_origins_stand_for_the_models_own_likelihood(monkeypatch):
    cohort = two_groups(1500)
    monkeypatch.setattr(evidence, "MOST_ORIGINS", 4000)
    model, guide = build("vrnn", cohort, horizon=12)
    pair, grid = Pair(model, guide), model.grid(cohort)
    origins = evidence.Origins(pair, [grid], seed=0)
    sampled = sum(map(laplace.fit, model.additives, origins.rows, strict=True))
    assert len(origins.stays) <= 4000 < cohort.lengths.sum() / 3

    batch = replace(grid.batch(np.arange(len(grid))), experts=frozenset({"additive"}))
    effects = torch.stack([one.posterior().mean for one in model.additives])
    w = Weights(None, effects, None)
    whole = model.experts(batch, w, None, model.summaries(batch)).onsets.log_prob(batch.onsets).sum()
    assert sampled == pytest.approx(-whole.item(), rel=0.02)


def test_an_offset_moves_every_hazard():
    class Shifted(MGPMS):
        def offset(self, batch):
            return 1.0

    first = []
    for model_class in (MGPMS, Shifted):
        model = model_class.from_cohort(TRAIN, **ATTENTIVE)
        first.append(
            Posterior(model, MGPMSGuide(model)).incidence(TEST, 2)["risk"].isel(ahead=0, event=0).dropna("stay")
        )
    np.testing.assert_allclose(expit(np.log(first[0] / (1 - first[0])) + 1), first[1], rtol=1e-4)
