"""The layout and meaning of risks, imputations and forecasts, on usual and on awkward cohorts."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.special import expit

from pyro_ehr import Cohort
from pyro_ehr.errors import DataError, LimitError
from pyro_ehr.gp.correlation import correlation
from pyro_ehr.inference import Posterior, copula, imputation, load
from pyro_ehr.inference.pair import Pair
from pyro_ehr.inference.risk import summarise

from .tiny import BAND, DEFAULTS, HOURS, TEST, TRAIN, assert_close, build, edited, fitted, quick_fit, simulated


def under_observation(result, cohort, step):
    return result["time"] - step < xr.DataArray(cohort.lengths)


def assert_is_band(result, centre, where):
    """low <= centre <= high at the cells under `where`, and NaN at the others."""
    ordered = (result["low"] <= result[centre]) & (result[centre] <= result["high"])
    assert (ordered == where).all()
    assert (np.isfinite(result[[centre, "low", "high"]].to_dataarray()) == where).all()


def assert_all_work(posterior, cohort, never_seen=()):
    step, trajectory, imputed = posterior.schema.step, posterior.trajectory(cohort), posterior.impute(cohort, draws=2)
    assert_is_band(posterior.predict(cohort), "risk", True)
    assert_is_band(trajectory, "risk", under_observation(trajectory, cohort, step))
    known = ~imputed["feature"].isin(list(never_seen))
    assert_is_band(imputed, "value", under_observation(imputed, cohort, step) & (known | imputed["observed"]))
    assert (np.isfinite(imputed["sample"]) == imputed["value"].notnull()).all()
    assert (posterior.forecast(cohort, step)["value"].count("time") == known).all()


def test_a_summary_is_the_mean_risk_and_the_quantiles():
    draws = np.random.default_rng(0).normal(-1, 0.5, (3, 4, 101)).astype(np.float32)
    centre, *ends = summarise(draws, 0.75)
    np.testing.assert_allclose(expit(centre), expit(draws).mean(-1), rtol=1e-5)
    np.testing.assert_allclose(ends, np.quantile(draws, [0.125, 0.875], -1), atol=1e-5)
    assert np.isfinite(summarise(np.float32([[200, 200], [-200, -200]]), 0.9)).all()


def test_results_are_under_the_users_names_and_end_with_each_stay(posterior):
    assert_all_work(posterior, TEST)
    imputed, step = posterior.impute(TEST, draws=2), posterior.schema.step
    assert posterior.predict(TEST)["risk"].dims == ("stay",)
    assert posterior.trajectory(TEST)["risk"].dims == ("stay", "time")
    assert imputed["sample"].dims == ("draw", "stay", "time", "feature")
    assert list(imputed["stay"]) == list(TEST.stays)
    assert list(imputed["feature"]) == TEST.features
    assert list(imputed["time"]) == list(np.arange(step, HOURS + step, step))
    assert "sample" not in posterior.impute(TEST)


@pytest.mark.parametrize("kind", ["vrnn", "mgp", "mgp-paper"])
def test_a_one_way_models_risk_is_the_end_of_its_trajectory(posterior):
    trajectory = posterior.trajectory(TEST)
    assert_close(trajectory.isel(time=trajectory["risk"].count("time") - 1).drop_vars("time"), posterior.predict(TEST))


def test_a_wider_interval_holds_a_narrower_one(posterior):
    narrow, wide = (posterior.predict(TEST, interval) for interval in (0.5, 0.95))
    assert ((wide["low"] < narrow["low"]) & (narrow["high"] < wide["high"])).all()
    assert wide["risk"].equals(narrow["risk"])


def test_a_measured_cell_keeps_its_steps_mean(posterior):
    frame, step = TEST.to_frame(), posterior.schema.step
    means = frame.assign(time=np.ceil(frame["time"] / step) * step).groupby(["stay", "time", "feature"])["value"].mean()
    imputed = posterior.impute(TEST, draws=1).isel(draw=0, drop=True).to_dataframe(["stay", "time", "feature"])
    seen = imputed[imputed["observed"]].sort_index()
    assert seen.index.equals(means.index)
    for name in ("value", "low", "high", "sample"):
        np.testing.assert_allclose(seen[name], means, rtol=1e-6)


def test_imputation_draws_follow_the_stated_interval(posterior):
    imputed = posterior.impute(TEST.select(TEST.stays[:2]), draws=400, interval=0.8)
    missing = imputed["value"].notnull() & ~imputed["observed"]
    for name, share in [("low", 0.1), ("value", 0.5), ("high", 0.9)]:
        assert (imputed["sample"] < imputed[name]).where(missing).mean() == pytest.approx(share, abs=0.025)


def test_a_forecast_covers_the_steps_after_each_stays_own_end(posterior):
    cohort, step = TEST.until("12h"), posterior.schema.step
    forecast = posterior.forecast(cohort, horizon="7h", draws=2)
    end = xr.DataArray(np.ceil(cohort.lengths / step) * step)
    assert_is_band(forecast, "value", (forecast["time"] > end) & (forecast["time"] - step < end + 7))
    assert forecast["time"][0] == end.min() + step
    assert (forecast["sample"].notnull() == forecast["value"].notnull()).all()
    assert not forecast["observed"].any()


def test_a_longer_horizon_leaves_the_first_steps_as_they_were(posterior):
    near, far = (posterior.forecast(TEST.until("8h"), horizon) for horizon in ("4h", "12h"))
    assert_close(near, far.sel(time=near["time"]))


@pytest.mark.parametrize("kind", ["mgp", "mgp-paper"])
def test_a_gps_forecast_follows_a_steady_level_and_grows_less_sure(posterior):
    cohort = Cohort.from_arrays(np.repeat([[[65.0]], [[105.0]]], 8, axis=1), ["HR"])
    forecast = posterior.forecast(cohort, "12h").sel(feature="HR")
    slow, fast = forecast["value"][:, 0]
    assert 60 < slow < fast - 10 < 100
    width = forecast["high"] - forecast["low"]
    assert (width[:, -1] > width[:, 0]).all()


def test_a_stay_with_no_measurements_and_a_cohort_of_one_work(posterior):
    cohort = edited(TEST, TEST.to_frame().query("stay != @TEST.stays[0]"), static=None, treatments=None)
    assert_all_work(posterior, cohort)
    assert_all_work(posterior, cohort.select(TEST.stays[:1]))
    instant = edited(TEST, lengths=np.zeros(len(TEST)))
    assert posterior.trajectory(instant)["risk"].count() == len(TEST)


def test_a_stay_with_nothing_missing_works(posterior):
    usual = TRAIN.to_frame().groupby("feature")["value"].median()
    cohort = Cohort.from_arrays(np.tile(usual, (1, 4, 1)), list(usual.index))
    assert_all_work(posterior, cohort)
    assert posterior.impute(cohort)["observed"].all()


def test_a_stay_may_be_longer_than_any_in_training(posterior, kind):
    long = simulated(2, hours=5 * HOURS, seed=4)
    if kind == "mgp-paper":
        with pytest.raises(LimitError, match="triangular read-out"):
            posterior.predict(long)
    else:
        assert_all_work(posterior, long)
        whole, early = (posterior.trajectory(part)[BAND] for part in (long, long.until(HOURS)))
        assert_close(whole.sel(time=slice(HOURS)), early)


def test_one_feature_of_one_step_works(kind):
    values = np.random.default_rng(0).normal(size=(12, 1, 1))
    values[:2] = np.nan
    cohort = Cohort.from_arrays(values, labels=np.arange(12) % 2)
    posterior = quick_fit(*build(kind, cohort, step="1h"), cohort, epochs=1)
    assert_all_work(posterior, cohort)
    assert posterior.assess(cohort, draws=5).is_training_cohort


def test_training_with_an_empty_stay_an_unmeasured_feature_and_some_labels_works(kind):
    frame = TRAIN.to_frame().query("feature != 'pH' and stay != @TRAIN.stays[0]")
    cohort = edited(TRAIN, frame, labels=TRAIN.labels[::2]).select(TRAIN.stays[:20]).until("8h")
    posterior = quick_fit(*build(kind, cohort), cohort, epochs=1, validation=0.3)
    assert_all_work(posterior, cohort, never_seen=["pH"])
    assert_all_work(posterior, TEST.until("8h"), never_seen=["pH"])
    without = edited(TEST, TEST.to_frame().query("feature != 'pH'"))
    assert_close(*(posterior.trajectory(part.until("8h")) for part in (TEST, without)))
    live = [posterior.monitor().update("1h", {"HR": 90} | more).risk for more in ({"pH": 7.2}, {})]
    assert live[0] == pytest.approx(live[1], abs=1e-6)
    checked = posterior.posterior_predictive(TEST.until("8h"), hold_out=1, draws=2)["observed_data"]["feature"]
    assert set(checked.values) == set(TEST.until("8h").to_frame()["feature"]) - {"pH"}
    cases = posterior.posterior_predictive(cohort, draws=2)["observed_data"]["case"]
    assert list(cases) == list(cohort.stays[::2])


def test_a_cohort_without_labels_trains_an_imputer(kind, tmp_path):
    cohort = TRAIN.with_labels(None).select(TRAIN.stays[:16])
    posterior = quick_fit(*build(kind, cohort), cohort, epochs=1, validation=0.25)
    imputed = posterior.impute(TEST)
    assert_is_band(imputed, "value", under_observation(imputed, TEST, posterior.schema.step))
    results = posterior.assess(TEST, draws=2)
    assert results.risk is None
    assert "outcome" not in results.checks["observed_data"]
    posterior.save(tmp_path / "imputer.zip")
    assert load(tmp_path / "imputer.zip").impute(TEST).identical(imputed)
    monitor = posterior.monitor()
    assert np.isnan(monitor.update("1h", {"HR": 99}).risk)
    assert monitor.estimates().loc["HR", "value"] == 99
    for method in (posterior.predict, posterior.trajectory, posterior.recalibrate):
        with pytest.raises(DataError, match="without labels"):
            method(TEST)


def test_only_a_feature_that_has_been_negative_is_imputed_negative(kind):
    rng = np.random.default_rng(0)
    values = np.stack([rng.exponential(size=(12, 8)) * (rng.random((12, 8)) < 0.6), rng.normal(size=(12, 8))], -1)
    cohort = Cohort.from_arrays(np.where(rng.random(values.shape) < 0.5, values, np.nan), ["Urine", "BaseExcess"])
    posterior = Posterior(*build(kind, cohort, step="1h"))
    tree = posterior.posterior_predictive(cohort, 0.5, draws=50)
    for result in (posterior.impute(cohort, 50, 0.99), posterior.forecast(cohort, "2h", 50, 0.99)):
        for name in ("low", "sample"):
            assert result[name].sel(feature="Urine").min() == 0
            assert result[name].sel(feature="BaseExcess").min() < 0
    for group in ("posterior_predictive", "prior_predictive"):
        drawn = tree[group]["measurement"]
        assert drawn.where(drawn["feature"] == "Urine").min() == 0


@pytest.mark.parametrize("kind", DEFAULTS)
def test_results_survive_netcdf(kind, tmp_path):
    posterior = fitted(kind)
    for result in (posterior.impute(TEST, draws=2), posterior.trajectory(TEST), posterior.forecast(TEST)):
        result.to_netcdf(tmp_path / "result.nc")
        read = xr.load_dataset(tmp_path / "result.nc")
        xr.testing.assert_identical(read, result)
        pd.testing.assert_index_equal(read.indexes["stay"], TEST.stays)


@pytest.mark.parametrize("kind", DEFAULTS)
def test_both_ways_to_draw_give_one_joint_law(kind, monkeypatch):
    def ranks(few_cells):
        monkeypatch.setattr(copula, "FEW_CELLS", few_cells)
        result = fitted(kind).impute(TEST.select(TEST.stays[:1]).until("8h"), draws=6000)
        cells = result["sample"].to_numpy().reshape(6000, -1)[:, ~result["observed"].to_numpy().ravel()]
        return pd.DataFrame(cells).corr("spearman").to_numpy()

    by_paths, by_matrix = ranks(0), ranks(10_000)
    assert np.triu(by_paths, 1).max() > 0.25
    np.testing.assert_allclose(by_paths, by_matrix, atol=0.08)


def test_a_correlation_that_does_not_factor_gives_way_to_paths(monkeypatch):
    posterior, cohort = fitted("mgp"), TEST.until("8h")
    with monkeypatch.context() as patch:
        patch.setattr(copula, "FEW_CELLS", 0)
        by_paths = posterior.impute(cohort, draws=3)
    monkeypatch.setattr(copula, "correlation", lambda *arguments: -correlation(*arguments))
    assert_close(posterior.impute(cohort, draws=3), by_paths)


def test_batches_of_draws_shrink_with_the_rows_that_measurements_take():
    times = np.arange(1, 721) / 60
    frame = pd.DataFrame({"stay": np.repeat(range(40), 720), "time": np.tile(times, 40), "feature": "HR"})
    cohort = Cohort.from_frame(frame.assign(value=np.sin(frame.index)), step="1h")
    sizes = {}
    for own_times in (False, True):
        pair = Pair(*build("mgp", cohort, own_times=own_times))
        sizes[own_times] = max(map(len, imputation.batches(pair, pair.core.grid(cohort), 1000, None)))
    assert sizes[True] < 20 < sizes[False]
