"""`posterior_predictive` and `assess`."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.stats import norm

from pyro_ehr.data.scaling import REACH
from pyro_ehr.inference import Posterior

from .tiny import DEFAULTS, TEST, TRAIN, assert_close, build, edited, fitted

CELL = ["stay", "time", "feature"]


def by_cell(cohort, step):
    frame = cohort.to_frame()
    return pd.MultiIndex.from_frame(frame.assign(time=np.ceil(frame["time"] / step) * step)[CELL])


def hidden_cells(tree):
    return tree["observed_data"]["measurement"].to_dataframe().set_index(CELL)["measurement"]


def without_hidden(cohort, tree, step):
    return edited(cohort, cohort.to_frame()[~by_cell(cohort, step).isin(hidden_cells(tree).index)])


def test_the_tree_is_in_the_users_units_and_ids(posterior, tmp_path):
    tree, step = posterior.posterior_predictive(TEST, 0.3, draws=20), posterior.schema.step
    parameters = posterior.parameters(TEST, 1)
    assert {name: set(group.data_vars) for name, group in tree.children.items()} == {
        "posterior": {"imputation", "risk", *parameters["posterior"].data_vars},
        "posterior_predictive": {"measurement", "outcome"},
        "prior_predictive": {"measurement", "outcome"},
        "log_likelihood": {"measurement", "outcome"},
        "observed_data": {"measurement", "outcome"},
        "constant_data": {"hours_since_last", "feature_mean", "feature_sd", *parameters["constant_data"].data_vars},
    }
    hidden, means = hidden_cells(tree), TEST.to_frame()["value"].groupby(by_cell(TEST, step)).mean()
    np.testing.assert_allclose(hidden, means[hidden.index])
    assert tree["observed_data"]["outcome"].to_series().to_dict() == TEST.labels.to_dict()
    assert tree["posterior_predictive"]["measurement"].shape == (1, 20, len(hidden))
    for group in ("posterior_predictive", "prior_predictive"):
        error = (tree[group]["measurement"].median(["chain", "draw"]) - tree["observed_data"]["measurement"]).to_numpy()
        assert np.median(abs(error) / tree["constant_data"]["feature_sd"]) < 1.5
    risk, labels = tree["posterior"]["risk"], tree["observed_data"]["outcome"]
    assert_close(np.exp(tree["log_likelihood"]["outcome"]), risk.where(labels == 1, 1 - risk))

    tree.to_netcdf(tmp_path / "checks.nc")
    with xr.open_datatree(tmp_path / "checks.nc") as read:
        xr.testing.assert_identical(read.load(), tree)


def test_the_outcomes_replicates_follow_the_predicted_risk(posterior):
    tree, risk = posterior.posterior_predictive(TEST, draws=1000), posterior.predict(TEST)["risk"]
    np.testing.assert_allclose(tree["posterior"]["risk"].mean(["chain", "draw"]), risk, atol=0.02)
    np.testing.assert_allclose(tree["posterior_predictive"]["outcome"].mean(["chain", "draw"]), risk, atol=0.07)


def assert_hidden_cells_are_unseen(posterior, pattern):
    tree, step = posterior.posterior_predictive(TEST, 0.4, pattern, draws=200), posterior.schema.step
    frame, hidden = TEST.to_frame(), hidden_cells(tree)
    frame.loc[by_cell(TEST, step).isin(hidden.index), "value"] *= 1.5
    other = posterior.posterior_predictive(edited(TEST, frame), 0.4, pattern, draws=200)
    np.testing.assert_allclose(hidden_cells(other), 1.5 * hidden)
    for group in ("posterior_predictive", "prior_predictive"):
        assert other[group]["measurement"].identical(tree[group]["measurement"])

    # Nor does the model know that anything was measured there.
    imputed = posterior.impute(without_hidden(TEST, tree, step)).to_dataframe(CELL).loc[hidden.index]
    below = (tree["posterior_predictive"]["measurement"][0] < imputed["value"].to_numpy()).mean("draw")
    assert abs(below - 0.5).max() < 0.16


def test_hidden_cells_are_unseen(posterior):
    assert_hidden_cells_are_unseen(posterior, "times")


def test_hidden_cells_are_unseen_by_a_gp_at_own_times():
    assert_hidden_cells_are_unseen(Posterior(*build("mgp", TRAIN, own_times=True)), "cells")


@pytest.mark.parametrize("kind", DEFAULTS)
@pytest.mark.parametrize("pattern", ["cells", "times", "blocks", "features"])
def test_each_pattern_hides_its_share_of_whole_units(posterior, pattern):
    tree = posterior.posterior_predictive(TRAIN, 0.3, pattern, block="4h", draws=1)
    measured = by_cell(TRAIN, 1).unique()
    cells = measured.to_frame(index=False).assign(hidden=measured.isin(hidden_cells(tree).index))
    assert cells["hidden"].mean() == pytest.approx(0.3, abs=0.06)

    def is_whole(unit):
        return (cells.groupby(["stay", unit])["hidden"].nunique() == 1).all()

    assert is_whole("time") == (pattern in ("times", "blocks"))
    assert is_whole("feature") == (pattern == "features")
    if pattern == "blocks":
        for _, stay in cells.groupby("stay"):
            assert any((stay.groupby((stay["time"] + shift) // 4)["hidden"].nunique() == 1).all() for shift in range(4))


@pytest.mark.parametrize("kind", DEFAULTS)
def test_chosen_features_are_hidden_alone_with_the_time_since_their_last_value(posterior):
    tree = posterior.posterior_predictive(TEST, 0.5, features="HR", draws=1)
    seen = by_cell(without_hidden(TEST, tree, 1), 1).to_frame(index=False).query("feature == 'HR'")
    cells = hidden_cells(tree).index
    assert set(cells.get_level_values("feature")) == {"HR"}
    gaps = [time - seen["time"][(seen["stay"] == stay) & (seen["time"] < time)].max() for stay, time, _ in cells]
    np.testing.assert_array_equal(tree["constant_data"]["hours_since_last"], gaps)


@pytest.mark.parametrize("kind", DEFAULTS)
def test_a_stays_checks_do_not_depend_on_the_other_stays(posterior):
    among = posterior.posterior_predictive(TEST, 0.3, draws=5)["posterior"]["imputation"]
    alone = posterior.posterior_predictive(TEST.select(TEST.stays[3]), 0.3, draws=5)["posterior"]["imputation"]
    assert_close(alone.drop_vars("cell"), among.isel(cell=among["stay"] == TEST.stays[3]).drop_vars("cell"))


def test_the_log_likelihood_is_the_density_in_the_users_units_even_past_the_clipping():
    # With no warp and a Gaussian emission, a cell's distribution is the normal one that its interval describes.
    posterior = Posterior(*build("mgp-paper", TRAIN, step="1h", tail=0.1))
    tree = posterior.posterior_predictive(TEST, 0.5, features=["HR", "Temp"], draws=1)
    hidden = hidden_cells(tree)
    imputed = posterior.impute(without_hidden(TEST, tree, 1), interval=0.5).to_dataframe(CELL).loc[hidden.index]
    expected = norm.logpdf(hidden, imputed["value"], (imputed["high"] - imputed["value"]) / norm.ppf(0.75))
    found, scaling = tree["log_likelihood"]["measurement"][0, 0].to_numpy(), posterior.schema.scaling
    feature = pd.Index(TRAIN.features).get_indexer(hidden.index.get_level_values("feature"))
    beyond = abs(
        scaling.to_model(hidden.to_numpy(), feature, clip=False) - scaling.to_model(hidden.to_numpy(), feature)
    )
    assert ((beyond > 0) & (beyond < REACH)).any()
    np.testing.assert_allclose(found[beyond < REACH], expected[beyond < REACH], rtol=1e-3, atol=1e-3)
    assert (found > expected - 1e-2).all()


def test_assess_gathers_the_posteriors_own_results(posterior, kind):
    results = posterior.assess(TEST, examples=TEST.stays[:2], draws=5)
    assert results.risk.identical(posterior.predict(TEST))
    assert results.trajectory.identical(posterior.trajectory(TEST))
    assert not results.is_training_cohort
    # The examples' bands are made without the cells that the checks hide.
    cohort = without_hidden(TEST, results.checks, posterior.schema.step).select(TEST.stays[:2])
    assert_close(results.examples, posterior.impute(cohort), 1e-4)
    if kind.startswith("mgp"):
        np.testing.assert_allclose(np.diag(results.diagnostics["correlation"]), 1, atol=1e-5)
    else:
        attention = results.diagnostics["attention"]
        assert attention.dims == ("time", "feature")
        assert ((attention > 0) & (attention <= 1)).all()


def test_assess_knows_the_training_cohort_and_shows_no_stay_unasked():
    results = fitted("mgp").assess(TRAIN.select(TRAIN.stays[::-1]), draws=1)
    assert results.is_training_cohort
    assert results.examples is None
