import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import kstest, norm, pearsonr, spearmanr
from sklearn.metrics import mean_pinball_loss

from pyro_ehr import Cohort, evaluation
from pyro_ehr.data.grid import Grid
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.models import VRNN

pytestmark = pytest.mark.filterwarnings("error")


def overall(checks):
    return evaluation.imputation_scores(checks).loc["all"]


def test_scores_follow_the_csdi_protocol(make_checks, monkeypatch):
    monkeypatch.setattr("pyro_ehr.evaluation.cells.CELLS_AT_ONCE", 64)
    rng = np.random.default_rng(0)
    target, draws = rng.normal(size=200), rng.normal(0.3, 1.2, (100, 200))
    feature, mean, sd = (np.tile(pair, 100) for pair in (["HR", "pH"], [85, 7.4], [14, 0.06]))
    checks = make_checks(mean + sd * target, mean + sd * draws, feature=feature, mean=mean, sd=sd)
    levels = np.linspace(0.05, 0.95, 19)
    crps = np.mean([2 * mean_pinball_loss(target, np.quantile(draws, q, axis=0), alpha=q) for q in levels])
    error = np.median(draws, axis=0) - target
    low, high = np.quantile(draws, [0.05, 0.95], axis=0, method="weibull")
    expected = {
        "mae": np.abs(error).mean(),
        "rmse": np.sqrt((error**2).mean()),
        "crps": crps,
        "normalised_crps": crps / np.abs(target).mean(),
        "width_90": (high - low).mean(),
        "coverage_90": ((low <= target) & (target <= high)).mean(),
    }
    assert overall(checks)[list(expected)].to_dict() == pytest.approx(expected)
    in_units = evaluation.imputation_scores(checks, "feature", standardise=False)
    assert in_units.loc["HR", "mae"] == pytest.approx(14 * np.abs(error[::2]).mean())


def moments(values):
    cohort = Cohort.from_arrays(np.reshape(values, (-1, 1, 1)))
    return np.ravel(Grid.of(cohort, VRNN.from_cohort(cohort).schema).moments())


@pytest.mark.parametrize("count", [30, 1200])
@pytest.mark.parametrize("wild", [[808_080], [800], [-1e9], [8000, 808_080]])
def test_wild_values_do_not_set_the_scale(count, wild):
    values = np.random.default_rng(0).normal(80, 10, count)
    assert moments([*values, *wild]) == pytest.approx([values.mean(), values.std()])


def test_a_long_tail_and_a_rare_flag_count_in_the_scale():
    for values in (np.random.default_rng(0).lognormal(0.7, 0.8, 2000), np.arange(500) < 3, [4.0], [1.0, 90.0]):
        assert moments(values) == pytest.approx([np.mean(values), np.std(values)])


def test_a_wild_value_that_is_hidden_is_counted_and_not_scored(make_checks):
    rng = np.random.default_rng(0)
    observed, draws = rng.normal(80, 10, 100), rng.normal(80, 10, (50, 100))
    clean = overall(make_checks(observed[:-1], draws[:, :-1], mean=80, sd=10))
    observed[-1] = 800
    checks = make_checks(observed, draws, mean=80, sd=10)
    assert overall(checks).to_dict() == pytest.approx(clean.to_dict() | {"wild": 1}, nan_ok=True)
    assert overall(evaluation.cell_scores(checks).assign(wild=False))["cells"] == 100


def test_the_hidden_values_of_a_long_tail_are_all_scored(make_checks):
    observed = np.random.default_rng(0).lognormal(4, 1.2, 3000)
    checks = make_checks(observed, np.zeros((2, 3000)), mean=observed.mean(), sd=observed.std())
    assert observed.max() > 10 * observed.std() and overall(checks)["wild"] == 0


def test_the_log_score_is_the_log_of_the_mean_density(make_checks):
    checks = make_checks([0.0], [[0.0], [1.0]], log_likelihood=np.log([[0.1], [0.5]]), sd=10.0)
    in_units = evaluation.imputation_scores(checks, "feature", standardise=False)
    assert in_units.loc["x", "log_score"] == pytest.approx(np.log(0.3))
    assert overall(checks)["log_score"] == pytest.approx(np.log(3))


def test_the_log_score_survives_densities_that_underflow(make_checks):
    logs = np.float32([[-np.inf, -np.inf, -2000, 300], [-np.inf, -1, -2001, 0]])
    cells = evaluation.cell_scores(make_checks(np.zeros(4), np.zeros((2, 4)), log_likelihood=logs))
    np.testing.assert_allclose(cells["log_score"], logsumexp(logs.astype(float), 0) - np.log(2), 1e-6)


@pytest.mark.parametrize("shift", [-1, 1])
def test_the_pit_distance_and_the_correlations_are_scipys(make_checks, shift):
    values = np.random.default_rng(0).normal(size=(21, 50)).round(1)
    cells = evaluation.cell_scores(make_checks(values[0] + shift, values[1:]))
    assert overall(cells)["pit_distance"] == pytest.approx(kstest(cells["pit"], "uniform").statistic)
    expected = [test(cells["error"].abs(), cells["uncertainty"]).statistic for test in (pearsonr, spearmanr)]
    assert list(evaluation.error_uncertainty_correlation(cells, per="cell")) == pytest.approx([*expected, 50])


@pytest.mark.parametrize("draws", [19, 100])
def test_a_calibrated_model_covers_as_stated_with_few_draws(normal_checks, draws):
    scores = overall(normal_checks(20_000, draws))
    for column in ("coverage", "adjusted_coverage"):
        assert [scores[f"{column}_50"], scores[f"{column}_90"]] == pytest.approx([0.5, 0.9], abs=0.01)
    assert scores["pit_distance"] < 0.012


def test_an_overconfident_model_is_caught(normal_checks):
    checks = normal_checks(stated=0.5)
    curve = evaluation.coverage_curve(checks, [0.5, 0.9])
    assert list(curve) == pytest.approx(2 * norm.cdf(0.5 * norm.ppf([0.75, 0.95])) - 1, abs=0.025)
    assert overall(checks)["pit_distance"] > 0.1


def test_ties_at_an_assay_limit_are_shared_out(make_checks):
    values = np.maximum(np.random.default_rng(0).normal(-0.5, 1, (101, 10_000)), 0.1)
    scores = overall(make_checks(values[0], values[1:].astype(np.float32)))
    assert scores["coverage_50"] > 0.7
    assert [scores["adjusted_coverage_50"], scores["adjusted_coverage_90"]] == pytest.approx([0.5, 0.9], abs=0.015)
    assert scores["pit_distance"] < 0.02


def test_a_resolution_lets_continuous_draws_tie_with_rounded_values(make_checks):
    values = np.random.default_rng(0).normal(14, 0.4, (101, 5000))
    checks = make_checks(values[0].round(), values[1:], feature="GCS")
    assert overall(checks)["adjusted_coverage_50"] > 0.7
    scores = overall(evaluation.cell_scores(checks, intervals=[0.8], resolution={"GCS": 1}))
    assert scores["adjusted_coverage_80"] == pytest.approx(0.8, abs=0.02)
    assert scores["pit_distance"] < 0.025


def test_scores_by_time_since_the_last_measurement(make_checks):
    checks = make_checks(np.arange(1.0, 6), np.zeros((3, 5)), gap=[30, 1, np.nan, 0.5, 4])
    errors = evaluation.imputation_scores(checks, "gap")["mae"]
    assert list(errors.items()) == [("up to 1 h", 3), ("over 2 to 4 h", 5), ("over 24 h", 1), ("none before", 3)]


def test_error_and_uncertainty_correlate_only_when_the_model_knows(normal_checks):
    stay = np.arange(6000) // 30
    spread = np.linspace(0.2, 2, 200)[stay]
    knowing = normal_checks(6000, spread=spread, stay=stay)
    guessing = normal_checks(6000, spread=spread, stated=1 / spread, stay=stay)
    assert evaluation.error_uncertainty_correlation(knowing)["pearson"] > 0.9
    assert abs(evaluation.error_uncertainty_correlation(guessing)["pearson"]) < 0.2
    # For error = s |z|: corr = E|z| sd(s) / sqrt(E s^2 - (E|z| E s)^2).
    exact = np.sqrt(2 / np.pi) * spread.std() / np.sqrt((spread**2).mean() - 2 / np.pi * spread.mean() ** 2)
    by_cell = evaluation.error_uncertainty_correlation(knowing, per="cell")
    assert (by_cell["pearson"], by_cell["count"]) == (pytest.approx(exact, abs=0.04), 6000)


def test_a_constant_feature_divides_by_nothing(make_checks):
    checks = make_checks(np.ones(4), np.full((5, 4), 3.0), mean=1.0, sd=0.0)
    assert overall(checks)["mae"] == 2
    assert np.isnan(overall(checks)["normalised_crps"])
    assert np.isnan(evaluation.error_uncertainty_correlation(checks)["pearson"])


def test_bad_input_names_its_cause(make_checks, normal_checks):
    checks = normal_checks(10)
    for call, error, message in [
        (lambda: overall(make_checks([], np.zeros((3, 0)))), DataError, "no hidden measurements"),
        (lambda: overall(make_checks([1.0], [[np.nan]])), DataError, "'x'.* not finite"),
        (lambda: overall(checks["observed_data"].dataset), DataError, "posterior_predictive"),
        (lambda: evaluation.imputation_scores(checks, "stay"), SettingError, "by must be"),
        (lambda: evaluation.imputation_scores(checks, standardise=False), SettingError, "units"),
        (lambda: evaluation.cell_scores(checks, intervals=[90]), SettingError, "intervals"),
        (lambda: evaluation.cell_scores(checks, resolution={"y": 1}), SettingError, "'y'"),
        (lambda: evaluation.cell_scores(checks, resolution={"x": 0}), SettingError, "positive"),
        (lambda: evaluation.coverage_curve(checks, feature="y"), SettingError, "'y'"),
    ]:
        with pytest.raises(error, match=message):
            call()
