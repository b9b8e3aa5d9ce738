import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.optimize import brentq
from scipy.special import expit, logit
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression

from pyro_ehr import evaluation
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.evaluation.weighted import SCORES, WeightedScores

pytestmark = pytest.mark.filterwarnings("error")


def reference_scores(risk, label, weight, threshold):
    flagged, log_odds, options = risk >= threshold, logit(risk), {"sample_weight": weight}
    (_, false_alarms), (_, hits) = metrics.confusion_matrix(label, flagged, **options)
    slope = LogisticRegression(alpha=0, tol=1e-10, max_iter=1000).fit(log_odds[:, None], label, **options).coef_.item()
    bins = pd.qcut(risk, 10, labels=False, duplicates="drop")
    return {
        "auroc": metrics.roc_auc_score(label, risk, **options),
        "auprc": metrics.average_precision_score(label, risk, **options),
        "brier": metrics.brier_score_loss(label, risk, **options),
        "log_loss": metrics.log_loss(label, risk, **options),
        "calibration_slope": slope,
        "calibration_intercept": brentq(lambda shift: weight @ (label - expit(log_odds + shift)), -20, 20),
        "calibration_error": np.abs(np.bincount(bins, weight * (label - risk))).sum() / weight.sum(),
        "sensitivity": metrics.recall_score(label, flagged, **options),
        "specificity": metrics.recall_score(label, flagged, pos_label=0, **options),
        "precision": metrics.precision_score(label, flagged, **options),
        "net_benefit": (hits - false_alarms * threshold / (1 - threshold)) / weight.sum(),
    }


@pytest.mark.parametrize(
    "distort",
    [lambda p: p, lambda p: p.round(1).clip(0.05, 0.95), lambda p: expit(3 * logit(p) + 6), lambda p: 1 - p],
    ids=["calibrated", "ties", "overconfident", "backwards"],
)
def test_weighted_scores_match_scikit_learn(distort):
    rng = np.random.default_rng(1)
    truth = expit(rng.normal(-1, 1, 301))
    risk, label = distort(truth), (rng.random(301) < truth).astype(float)
    weights = np.vstack([np.ones(301), rng.poisson(1, (3, 301))])
    for weight, scores in zip(weights, WeightedScores(risk, label, 0.3)(weights), strict=True):
        assert dict(zip(SCORES, scores, strict=True)) == pytest.approx(
            reference_scores(risk, label, weight, 0.3), abs=1e-5
        )


def test_calibration_finds_a_known_distortion(calibrated):
    risk, cohort = calibrated
    sharp = evaluation.risk_scores(expit(2 * logit(risk)), cohort, resamples=200).loc["calibration_slope"]
    high = evaluation.risk_scores(expit(logit(risk) + 1), cohort, resamples=200).loc["calibration_intercept"]
    assert 0.4 < sharp["low"] < 0.5 < sharp["high"] < 0.6
    assert -1.3 < high["low"] < -1 < high["high"] < -0.7


@pytest.mark.parametrize("shift", [0, 0.3, 1.5])
def test_the_calibration_errors_interval_holds_the_estimate_and_the_truth(make_cohort, shift):
    rng, covered = np.random.default_rng(0), []
    for _ in range(20):
        truth = expit(rng.normal(-1.5, 1.2, 400))
        risk, cohort = expit(logit(truth) + shift), make_cohort(rng.random(400) < truth)
        row = evaluation.risk_scores(risk, cohort, resamples=100).loc["calibration_error"]
        gap = evaluation.compare_risks(risk, truth, cohort, resamples=100).loc["calibration_error"]
        assert 0 <= row["low"] <= row["estimate"] <= row["high"] < row["estimate"] + 0.06
        assert gap["low"] <= gap["difference"] <= gap["high"]
        assert shift < 1 or min(row["low"], gap["low"]) > 0.05
        covered.append([found["low"] <= (risk - truth).mean() + 1e-12 <= found["high"] + 2e-12 for found in (row, gap)])
    assert (np.mean(covered, 0) >= 0.9).all()


@pytest.mark.parametrize("options", [{"resamples": 2}, {"resamples": 50, "confidence": 0.05}])
def test_every_interval_holds_its_estimate(calibrated, options):
    table = evaluation.risk_scores(*calibrated, **options)
    assert table["estimate"].between(table["low"], table["high"]).all()


def test_a_perfect_score_on_few_stays_is_not_certain(make_cohort):
    table = evaluation.risk_scores(np.linspace(0.01, 0.4, 40), make_cohort(np.arange(40) >= 32))
    expected = binomtest(8, 8).proportion_ci(method="wilson")
    assert table.loc["sensitivity", ["low", "high"]].tolist() == pytest.approx(list(expected))
    assert table.loc["auroc", "estimate"] == 1 and np.isnan(table.loc["auroc", "low"])


def test_the_auroc_interval_matches_delong(calibrated):
    risk, cohort = calibrated
    wins = risk[cohort.labels == 1].to_numpy()[:, None] > risk[cohort.labels == 0].to_numpy()
    error = np.sqrt(wins.mean(1).var() / wins.shape[0] + wins.mean(0).var() / wins.shape[1])
    row = evaluation.risk_scores(risk, cohort).loc["auroc"]
    assert [row["low"], row["high"]] == pytest.approx(wins.mean() + np.array([-1.96, 1.96]) * error, abs=0.3 * error)


def test_copies_of_a_patient_add_no_certainty(calibrated, make_cohort):
    risk, label = calibrated[0].to_numpy()[:300], calibrated[1].labels.to_numpy()[:300]

    def width(copies, **details):
        cohort = make_cohort(label.repeat(copies), **details)
        row = evaluation.risk_scores(risk.repeat(copies), cohort, resamples=400).loc["brier"]
        return row["high"] - row["low"]

    assert width(4, patients=np.arange(300).repeat(4)) == pytest.approx(width(1), rel=0.15)
    assert width(4) == pytest.approx(width(1) / 2, rel=0.2)


def test_risks_are_matched_by_id_and_unlabelled_stays_left_out(calibrated):
    risk, cohort = calibrated
    labels = cohort.labels.iloc[:500]
    backwards = xr.Dataset({"risk": ("stay", risk.to_numpy()[::-1])}, {"stay": list(risk.index[::-1])})
    row = evaluation.risk_scores(backwards, cohort.with_labels(labels), resamples=0).loc["auroc"]
    assert row["estimate"] == pytest.approx(metrics.roc_auc_score(labels, risk.iloc[:500]))
    assert (row["stays"], row["events"]) == (500, labels.sum())
    assert np.isnan(row["low"])


def test_the_seed_alone_decides_the_interval(calibrated):
    first, again, other = (evaluation.risk_scores(*calibrated, resamples=20, seed=seed) for seed in (0, 0, 1))
    assert first.equals(again)
    assert not first.equals(other)


@pytest.mark.parametrize(
    ("risk", "labels", "undefined"),
    [
        ([0.1, 0.3, 0.6], [0, 0, 0], "auroc auprc calibration_slope calibration_intercept sensitivity"),
        ([0.1, 0.3, 0.6], [1, 1, 1], "auroc auprc calibration_slope calibration_intercept specificity"),
        ([0.5], [1], "auroc auprc calibration_slope calibration_intercept specificity"),
        ([0.1, 0.3, 0.31, 0.9], [0, 0, 1, 1], "calibration_slope"),
        ([0.1, 0.3, 0.3, 0.9], [0, 0, 1, 1], "calibration_slope"),
        ([0.1, 0.1, 0.1], [0, 1, 0], "calibration_slope precision"),
        ([0.0, 1.0, 0.0, 1.0, 0.5], [0, 1, 1, 0, 1], ""),
    ],
)
def test_undefined_scores_are_nan(make_cohort, risk, labels, undefined):
    table = evaluation.risk_scores(risk, make_cohort(labels), resamples=50)
    assert list(table.index[~np.isfinite(table["estimate"])]) == undefined.split()


def test_one_event_gives_no_auroc_interval(make_cohort):
    table = evaluation.risk_scores(np.linspace(0.1, 0.9, 40), make_cohort(np.arange(40) == 30))
    assert table.loc["auroc", "estimate"] == pytest.approx(30 / 39)
    assert np.isnan(table.loc["auroc", "low"])
    assert table.loc["brier", "low"] < table.loc["brier", "high"]


def test_pairing_detects_a_gap_that_separate_intervals_hide(calibrated):
    risk, cohort = calibrated
    noisy = expit(logit(risk) + np.random.default_rng(2).normal(0, 0.6, len(risk)))
    row = evaluation.compare_risks(risk, noisy, cohort, resamples=200).loc["auroc"]
    first, second = (metrics.roc_auc_score(cohort.labels, values) for values in (risk, noisy))
    assert [row["first"], row["second"], row["difference"]] == pytest.approx([first, second, first - second])
    assert 0 < row["low"] < row["difference"] < row["high"]
    assert evaluation.risk_scores(risk, cohort, resamples=200).loc["auroc", "low"] < second
    assert (evaluation.compare_risks(risk, risk, cohort, resamples=20)[["low", "high"]] == 0).all(axis=None)


def test_hours_score_only_the_stays_still_under_observation(calibrated):
    risk, cohort = calibrated
    time, ends = np.arange(1, 49) / 2, np.random.default_rng(0).integers(1, 25, len(risk))
    values = np.where(time <= ends[:, None], risk.to_numpy()[:, None] * time / 24, np.nan)
    trajectory = xr.DataArray(values, {"stay": list(risk.index), "time": time})
    table = evaluation.risk_scores_by_hour(trajectory, cohort, ["30min", 12], resamples=0)
    assert list(table.index.unique("time")) == [0.5, 12]
    row, labels = table.loc[(12, "brier")], cohort.labels[ends >= 12]
    assert (row["stays"], row["events"]) == (len(labels), labels.sum())
    assert row["estimate"] == pytest.approx(metrics.brier_score_loss(labels, risk[ends >= 12] / 2))
    default = evaluation.risk_scores_by_hour(trajectory, cohort, resamples=0)
    assert list(default.index.unique("time")) == [0.5, *range(2, 25, 2)]
    assert len(evaluation.risk_scores_by_hour(trajectory, cohort, "all", resamples=0).index.unique("time")) == 48
    with pytest.raises(SettingError, match="hour 30"):
        evaluation.risk_scores_by_hour(trajectory, cohort, [30])
    with pytest.raises(DataError, match="s0 has no trajectory"):
        evaluation.risk_scores_by_hour(trajectory[1:], cohort)


def test_subgroups_score_their_own_stays(calibrated):
    risk, cohort = calibrated
    table = evaluation.risk_scores_by_subgroup(risk, cohort, "Age", edges=[50, 70], resamples=0)
    assert list(table.index.unique("group")) == ["up to 50", "over 50 to 70", "over 70"]
    middle = cohort.static["Age"].between(51, 70)
    expected = metrics.roc_auc_score(cohort.labels[middle], risk[middle])
    assert table.xs("auroc", level="score").loc["over 50 to 70", "estimate"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("column", "sizes"),
    [
        (np.arange(41), {"up to 10": 11, "over 10 to 20": 10, "over 20 to 30": 10, "over 30": 10}),
        ([10.0] * 20 + [2.0] * 20 + [np.nan], {"2": 20, "10": 20, "(missing)": 1}),
        (["b"] * 20 + ["a"] * 18 + ["rare", "rarer", None], {"a": 18, "b": 20, "(other)": 2, "(missing)": 1}),
        (pd.Categorical(["b"] * 21 + ["a"] * 20), {"a": 20, "b": 21}),
        ([True] * 21 + [False] * 20, {"False": 20, "True": 21}),
        ([np.nan] * 41, {"(missing)": 41}),
    ],
)
def test_any_covariate_makes_groups(make_cohort, column, sizes):
    cohort = make_cohort(np.arange(41) % 2, static={"x": column})
    table = evaluation.risk_scores_by_subgroup(np.linspace(0, 1, 41), cohort, "x", resamples=0)
    assert list(table.xs("brier", level="score")["stays"].items()) == list(sizes.items())


def test_reliability_matches_scikit_learn_and_wilson(calibrated):
    risk, cohort = calibrated
    table = evaluation.reliability(risk, cohort)
    rate, mean = calibration_curve(cohort.labels, risk, n_bins=10, strategy="quantile")
    np.testing.assert_allclose(table[["event_rate", "risk"]].T, [rate, mean])
    wilson = [binomtest(row.events, row.stays).proportion_ci(method="wilson") for row in table.itertuples()]
    np.testing.assert_allclose(table[["low", "high"]], wilson, atol=1e-12)


def test_decision_curve_by_hand(make_cohort):
    curve = evaluation.decision_curve([0.1, 0.2, 0.6, 0.9], make_cohort([1, 0, 0, 1]), [0.2, 0.75], resamples=0)
    assert list(curve["net_benefit"]) == pytest.approx([(1 - 2 / 4) / 4, 1 / 4])
    assert list(curve["flag_all"]) == pytest.approx([(2 - 2 / 4) / 4, (2 - 2 * 3) / 4])


def test_trajectory_scores_match_a_line_fit():
    time, values = np.arange(1, 9) * 4.0, np.random.default_rng(0).random((3, 8))
    values[1, 5:] = values[2, 2:] = np.nan
    table = evaluation.trajectory_scores(xr.DataArray(values, {"stay": ["a", "b", "c"], "time": time}))
    for row, steps in enumerate([8, 5]):
        (slope, _), (squares,), *_ = np.polyfit(time[:steps], values[row, :steps], 1, full=True)
        assert list(table.iloc[row]) == pytest.approx([slope, abs(slope), squares / steps, 1 / (1 + squares / steps)])
    assert table.loc["c"].isna().all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r, c: evaluation.risk_scores(r, c.with_labels(None)), DataError, "no labels"),
        (lambda r, c: evaluation.risk_scores(r, c.labels), DataError, "pass the Cohort"),
        (lambda r, c: evaluation.risk_scores(r.iloc[1:], c), DataError, "no risk, the first being s0"),
        (lambda r, c: evaluation.risk_scores(r.to_numpy()[1:], c), DataError, "shape"),
        (lambda r, c: evaluation.risk_scores(r * 100, c), DataError, "probability"),
        (lambda r, c: evaluation.risk_scores(xr.Dataset(), c), DataError, "Posterior.predict"),
        (lambda r, c: evaluation.risk_scores(r, c, threshold=20), SettingError, "threshold"),
        (lambda r, c: evaluation.risk_scores(r, c, confidence=95), SettingError, "confidence"),
        (lambda r, c: evaluation.risk_scores(r, c, resamples=-1), SettingError, "resamples"),
        (lambda r, c: evaluation.reliability(r, c, bins=0), SettingError, "bins"),
        (lambda r, c: evaluation.risk_scores_by_subgroup(r, c, "Sex"), SettingError, "Age"),
        (lambda r, c: evaluation.risk_scores_by_subgroup(r, c, "Unit", edges=[1]), SettingError, "numeric"),
        (lambda r, c: evaluation.risk_scores_by_subgroup(r, c, "Age", edges=[70, 50]), SettingError, "rising"),
    ],
)
def test_bad_input_names_its_cause(calibrated, call, error, message):
    with pytest.raises(error, match=message):
        call(*calibrated)
