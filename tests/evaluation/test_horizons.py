"""Scores at a horizon, against plain loops with scikit-learn, and against the same stays without censoring."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

from pyro_ehr import evaluation
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.evaluation.pooled import PooledScores
from pyro_ehr.evaluation.steps import Steps
from pyro_ehr.evaluation.targets import one_target

pytestmark = pytest.mark.filterwarnings("error")
SEPSIS = {"event": "sepsis", "horizon": 6}


def rows_by_loop(risk, cohort, event, horizon):
    def followed_until(hour, stays):
        chance = 1.0
        for end in sorted({end for _, kind, end in stays if pd.isna(kind) and end < hour}):
            lost = sum(pd.isna(kind) and other == end for _, kind, other in stays)
            chance *= 1 - lost / (lost + sum(other > end for *_, other in stays))
        return chance

    rows, risks = [], risk.sel(event=event, horizon=horizon).to_pandas()
    for hour in risks.columns:
        stays = [stay for stay in cohort.onsets.itertuples() if stay.time > hour]
        for stay, kind, end in stays if followed_until(hour + horizon, stays) >= 0.05 else []:
            known = pd.notna(kind) or end >= hour + horizon
            weight = known / followed_until(min(end, hour + horizon), stays)
            rows.append((stay, hour, risks.loc[stay, hour], kind == event and end <= hour + horizon, weight))
    return pd.DataFrame(rows, columns=["stay", "time", "risk", "label", "weight"])


def by_scikit_learn(rows, copies=1):
    label, risk, weight = rows["label"], rows["risk"], rows["weight"] * copies
    scorers = roc_auc_score, average_precision_score, brier_score_loss
    observed, expected = np.average(label, weights=weight), np.average(risk, weights=copies * np.ones(len(rows)))
    slope = LogisticRegression(alpha=0, tol=1e-10).fit(logit(rows[["risk"]]), label, weight).coef_.item()
    ranking = [scorer(label, risk, sample_weight=weight) for scorer in scorers]
    return [*ranking, observed, expected, observed / expected, slope]


def estimates(*cases, **options):
    return evaluation.horizon_scores(*cases, resamples=0, **options)["estimate"]


@pytest.fixture(scope="module", params=[False, True], ids=["distinct", "tied"])
def small(competing, request):
    risk, cohort = competing(100, 14, censoring=0.04, last=14, whole=request.param)
    risk = expit(logit(risk) + np.random.default_rng(1).normal(0, 0.5, risk.shape))
    risk = risk.round(2).clip(0.01) if request.param else risk
    return risk, cohort, rows_by_loop(risk, cohort, **SEPSIS)


def test_every_event_and_horizon_matches_the_loop(small):
    risk, cohort, rows = small
    table = evaluation.horizon_scores(risk.to_dataset(), cohort, resamples=0)
    assert table.index.names == ["event", "horizon", "score"]
    for (event, horizon), part in table.groupby(["event", "horizon"]):
        rows = rows_by_loop(risk, cohort, event, horizon)
        assert rows["time"].max() == 14 - horizon
        assert list(part["estimate"]) == pytest.approx(by_scikit_learn(rows), rel=1e-5)
        counts = rows["stay"].nunique(), len(rows), rows["stay"][rows["label"]].nunique()
        assert tuple(part[["stays", "steps", "events"]].iloc[0]) == counts


def test_a_resample_is_scored_as_its_copies_would_be(small):
    risk, cohort, rows = small
    steps = Steps.of(one_target(risk, cohort, 6, "sepsis"), cohort).scorable()
    copies = pd.Series(np.random.default_rng(0).poisson(1, len(steps.patients)), steps.patients.index, float)
    *exact, slope = by_scikit_learn(rows, copies[rows["stay"]].to_numpy())
    scores = PooledScores(steps)(copies.to_numpy()[None])[0]
    assert (list(scores[:-1]), scores[-1]) == (pytest.approx(exact), pytest.approx(slope, rel=2e-3))


def test_hours_bands_and_bins_match_the_loop(small):
    risk, cohort, rows = small
    single = evaluation.horizon_scores_by_hour(risk, cohort, ["2h", 12], resamples=0, **SEPSIS)
    assert list(single.loc[2.0, "estimate"]) == pytest.approx(by_scikit_learn(rows.query("time == 2")), rel=1e-4)
    assert single.loc[12.0, "estimate"].isna().all()
    bands = evaluation.horizon_scores_by_hour(risk, cohort, [(0, "3h"), ("3h", None)], resamples=0, **SEPSIS)
    assert list(bands["estimate"])[7:] == pytest.approx(by_scikit_learn(rows.query("time > 3")), rel=1e-4)
    default = evaluation.horizon_scores_by_hour(risk, cohort, resamples=0, **SEPSIS)
    assert default.xs("auroc", level="score")["steps"].sum() == len(rows)

    bins = evaluation.horizon_reliability(risk, cohort, bins=2, resamples=0, **SEPSIS)
    lower = rows.sort_values("risk").iloc[: bins["steps"][0]]
    assert bins["event_rate"][0] == pytest.approx(np.average(lower["label"], weights=lower["weight"]))
    assert lower["risk"].sum() / rows["risk"].sum() == pytest.approx(0.5, abs=0.03)


def test_censoring_leaves_the_scores_where_they_were(competing):
    risk, whole = competing(30_000, 6)
    censored = competing(30_000, 6, censoring=0.1)
    truth, found = estimates(risk, whole, **SEPSIS), estimates(*censored, **SEPSIS)
    assert censored[1].onsets["event"].isna().mean() > 0.5
    assert list(found) == pytest.approx(list(truth), rel=0.03)
    assert list(truth[["observed_over_expected", "calibration_slope"]]) == pytest.approx([1, 1], abs=0.03)


@pytest.mark.parametrize("ruled_out", [False, True])
def test_follow_up_that_ends_for_everyone_at_one_hour(competing, make_timed, ruled_out):
    risk, whole = competing(2000, 12)
    kind, time = whole.onsets["event"], whole.onsets["time"]
    cohort = competing(2000, 12, last=12)[1]
    if ruled_out:
        left = (kind == "discharge") & (time <= 12)
        cohort = make_timed({"sepsis": time.where(kind == "sepsis")}, time.clip(upper=12), np.where(left, np.inf, 12))
    early = risk.sel(time=slice(6))
    assert list(estimates(risk, cohort, **SEPSIS)) == pytest.approx(list(estimates(early, whole, **SEPSIS)))


def test_intervals_resample_patients_and_hold_the_truth(competing):
    held = []
    for seed in range(40):
        risk, cohort = competing(300, 12, censoring=0.03, seed=seed)
        table = evaluation.horizon_scores(risk, cohort, resamples=100, confidence=0.8, **SEPSIS)
        held.append(table.eval("low < 1 < high")[["observed_over_expected", "calibration_slope"]])
    assert 0.68 < np.mean(held) < 0.93

    onsets = pd.concat([cohort.onsets] * 4, ignore_index=True).rename_axis("stay")
    copies = replace(competing(1200, 12)[1], onsets=onsets, patients=pd.Series(np.arange(1200) % 300))
    copies = replace(copies, lengths=onsets["time"].clip(upper=12))
    copied = xr.concat([risk] * 4, "stay").assign_coords(stay=np.arange(1200))
    again = evaluation.horizon_scores(copied, copies, resamples=100, confidence=0.8, **SEPSIS)
    np.testing.assert_allclose(again[["low", "high"]], table[["low", "high"]], rtol=1e-4)


def test_a_comparison_is_paired_and_on_shared_steps(competing):
    risk, cohort = competing(1500, 12, censoring=0.03)
    first = risk.sel(SEPSIS)
    noisy = expit(logit(first) + np.random.default_rng(0).normal(0, 0.3, first.shape))
    peer = noisy.where(noisy["time"] > 2).drop_vars(list(SEPSIS)).T.isel(stay=slice(None, None, -1))
    table = evaluation.compare_horizon_risks(first, peer, cohort, resamples=100)
    alone = evaluation.horizon_scores(first.sel(time=slice(3, None)), cohort, resamples=100)
    assert list(table["first"]) == pytest.approx(list(alone["estimate"]))
    assert list(table["second"]) == pytest.approx(list(estimates(peer, cohort, **SEPSIS)))
    assert 0 < table.loc["auroc", "low"] < table.loc["auroc", "high"] < alone.eval("high - low")["auroc"]
    with pytest.raises(SettingError, match="only the first model has several"):
        evaluation.compare_horizon_risks(risk, peer, cohort)


def test_only_steps_at_risk_count_and_a_horizon_holds_its_end(make_timed):
    cohort = make_timed({"sepsis": [4, np.nan]}, [6, 2.5], np.inf)
    risk = xr.DataArray(np.full((2, 6), 0.5), {"stay": [0, 1], "time": np.arange(1, 7)})
    table = evaluation.horizon_scores(risk, cohort, horizon="2h", resamples=0)
    assert list(table.loc["observed", ["estimate", "steps"]]) == [2 / 6, 6]


def test_no_events_give_no_ranking_and_no_false_certainty(make_timed):
    risk = xr.DataArray(np.full((20, 4), 0.1), {"stay": range(20), "time": [1, 2, 3, 4]})
    table = evaluation.horizon_scores(risk, make_timed({"sepsis": [np.nan] * 20}, [4] * 20), horizon=2, resamples=20)
    assert table.loc[["auroc", "auprc", "calibration_slope"], "estimate"].isna().all()
    assert list(table.loc[["observed", "observed_over_expected"], "high"]) == pytest.approx([0.161, 1.61], rel=0.01)


@pytest.mark.parametrize("score", [evaluation.horizon_scores, evaluation.alarm_scores])
def test_stays_that_were_trained_on_are_left_out(competing, score):
    risk, cohort = competing(200)
    with pytest.warns(UserWarning, match="trained on 50 of 200"):
        table = score(risk.assign_attrs(seen=list(map(str, range(50)))).to_dataset(), cohort, resamples=0)
    assert set(table.pop("seen")) == {50}
    pd.testing.assert_frame_equal(table, score(risk, cohort.select(range(50, 200)), resamples=0))


def test_scores_by_stay_refuse_outcomes_in_time(competing, make_cohort):
    risk, cohort = competing(20)
    last, labelled = np.full(20, 0.1), make_cohort([0, 1] * 10)
    for call in [
        lambda: evaluation.risk_scores(last, cohort),
        lambda: evaluation.compare_risks(last, last, cohort),
        lambda: evaluation.reliability(last, cohort),
        lambda: evaluation.risk_scores_by_hour(risk, cohort),
        lambda: evaluation.risk_scores(risk.sel(SEPSIS).isel(time=0), labelled),
        lambda: evaluation.trajectory_scores(risk.sel(SEPSIS)),
        lambda: evaluation.plot_mean_trajectory(risk.sel(SEPSIS), cohort),
    ]:
        with pytest.raises(DataError, match="horizon_scores"):
            call()


def test_bad_input_is_named(competing, make_cohort):
    risk, cohort = competing(20, 8, last=8)
    plain = risk.sel(SEPSIS, drop=True)
    for error, cause, cases, options in [
        (DataError, "no onsets", (risk, make_cohort([0, 1])), {}),
        (DataError, "pass the Cohort", (risk, cohort.onsets), {}),
        (DataError, r"over \(stay, time\)", (plain.to_numpy(), cohort), SEPSIS),
        (DataError, "names each time", (plain.drop_vars("time"), cohort), SEPSIS),
        (DataError, "no trajectory, the first being 0", (risk[1:], cohort), {}),
        (DataError, "probability", (risk + 1, cohort), {}),
        (DataError, "kinds of event are", (plain, cohort), {"event": "death", "horizon": 6}),
        (DataError, "shorter horizon", (plain, cohort), {"event": "sepsis", "horizon": 8}),
        (SettingError, "event=", (plain, cohort), {"horizon": 6}),
        (SettingError, "horizon=", (plain, cohort), {"event": "sepsis"}),
        (SettingError, r"are for \[6.0\]", (risk.sel(SEPSIS), cohort), {"horizon": 3}),
    ]:
        with pytest.raises(error, match=cause):
            evaluation.horizon_scores(*cases, **options)
    for hours, cause in [([(4, 2)], "end after"), ([2, (2, 4)], "not both"), ([2.5], "hour 2.5")]:
        with pytest.raises(SettingError, match=cause):
            evaluation.horizon_scores_by_hour(risk, cohort, hours)
