import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from pyro_ehr.datasets import risk_given_record, simulate
from pyro_ehr.datasets.simulator import FEATURES, NOISE
from pyro_ehr.errors import DataError, SettingError


@pytest.fixture(scope="module")
def cohort():
    return simulate(stays=4000, hours=48, seed=0)


@pytest.fixture(scope="module")
def latent(cohort):
    """The true values in standard units, [stay, time, feature]."""
    return np.stack([standardised(cohort.truth["value"].sel(feature=name).values, name) for name in FEATURES.index], -1)


def standardised(values, name):
    centre, spread, skewed = FEATURES.loc[name, ["centre", "spread", "skewed"]]
    return (np.log(values / centre) if skewed else values - centre) / spread


def test_the_seed_decides_everything():
    first, again, other = (simulate(stays=20, seed=seed) for seed in (1, 1, 2))
    assert first.to_frame().equals(again.to_frame()) and first.labels.equals(again.labels)
    assert first.truth.equals(again.truth) and first.digest() != other.digest()


def test_the_truth_covers_each_stay_and_no_more(cohort):
    assert (cohort.lengths.min(), cohort.lengths.max()) == (24, 48)
    assert (cohort.truth["value"].count("time").values == cohort.lengths.to_numpy()[:, None]).all()
    assert not cohort.notes


def test_labels_are_drawn_from_the_stated_risk(cohort):
    fitted = LogisticRegression(alpha=0).fit(logit(cohort.truth["risk"].values)[:, None], cohort.labels)
    assert fitted.coef_.item() == pytest.approx(1, abs=0.1)
    assert fitted.intercept_.item() == pytest.approx(0, abs=0.15)


def test_length_tells_nothing_of_the_label(cohort):
    assert roc_auc_score(cohort.labels, cohort.lengths) == pytest.approx(0.5, abs=0.03)


def test_features_have_the_stated_correlation_and_unit_spread(cohort, latent):
    np.testing.assert_allclose(np.cov(latent[:, 10].T), cohort.truth["correlation"].values, atol=0.08)


def test_values_decay_at_the_stated_length_scale(cohort, latent):
    correlation = np.corrcoef(latent[:, 2].ravel(), latent[:, 22].ravel())[0, 1]
    assert -20 / np.log(correlation) == pytest.approx(cohort.truth.attrs["length_scale"], rel=0.1)


@pytest.mark.parametrize("name", ["HR", "Lactate"])
def test_measurements_are_the_truth_plus_noise(cohort, latent, name):
    events = cohort.measurements.renamed_to([name])
    true = latent[events.stay, np.ceil(events.time).astype(int) - 1, FEATURES.index.get_loc(name)]
    residual = standardised(events.value, name) - true
    # A random walk of variance v a tick has the variance 5v/8 about the mean of its hour's four ticks.
    within_hour = 5 / 8 * 2 / (4 * cohort.truth.attrs["length_scale"])
    assert residual.mean() == pytest.approx(0, abs=0.01)
    assert residual.std() == pytest.approx(np.sqrt(NOISE**2 + within_hour), rel=0.03)


def test_sicker_patients_are_measured_and_treated_more(cohort):
    risk = pd.Series(cohort.truth["risk"].values)
    for events in (cohort.measurements, cohort.treatments):
        rate = np.bincount(events.stay, minlength=len(cohort)) / cohort.lengths
        assert rate.corr(risk, method="spearman") > 0.4


@pytest.mark.parametrize(
    "setting", [{"stays": 0}, {"hours": 0}, {"hours": 2.5}, {"hours": 48.0}, {"stays": 2.5}, {"hours": "48h"}]
)
def test_impossible_sizes_are_refused(setting):
    with pytest.raises(SettingError):
        simulate(**setting)


def by_importance_sampling(stay, rng):
    """Severity paths from their dense Gaussian law given the values, weighted by the chance of what was done when."""
    ticks, frame = int(stay.lengths.item()) * 4, stay.to_frame()
    names, tick = frame["feature"].to_numpy(str), np.ceil(frame["time"].to_numpy() * 4).astype(int) - 1
    values = np.array([standardised(value, name) for value, name in zip(frame["value"], names, strict=True)])
    loading = FEATURES.loc[names, "loading"].to_numpy()
    in_time = np.exp(-abs(np.arange(ticks) - np.arange(ticks)[:, None]) / 4 / 24)
    of_values = np.where(names == names[:, None], 1, np.outer(loading, loading)) * in_time[np.ix_(tick, tick)]
    cross = in_time[:, tick] * loading
    gain = cross @ np.linalg.inv(of_values + NOISE**2 * np.eye(len(values)))
    severity = rng.multivariate_normal(gain @ values, in_time - gain @ cross.T, 20_000)

    rates = {"HR": 0.8, "Temp": 0.3, "pH": 0.12, "WBC": 0.08}
    acts = [(tick[names == name], rate / 4 * np.exp(0.3 * severity)) for name, rate in rates.items()]
    for name, chance in {"Vasopressor": expit(2 * severity - 5), "Antibiotic": expit(severity / 2 - 4)}.items():
        acts.append((stay.treatments.renamed_to([name]).time * 4 - 1, chance))
    weights = np.prod([np.where(np.isin(np.arange(ticks), at), p, 1 - p).prod(1) for at, p in acts], 0)
    age, admission = stay.static[["Age", "Admission"]].iloc[0]
    known = -2.3 + 0.03 * (age - 64) + 0.5 * (admission == "emergency")
    return np.average(expit(known + 1.2 * severity.mean(1) + 0.9 * severity[:, -1]), weights=weights)


def test_the_risk_given_the_record_is_that_of_importance_sampling():
    cohort, rng = simulate(100, hours=6), np.random.default_rng(0)
    cohort = cohort.select(cohort.truth["risk"].to_series().sort_values().index[::-11])
    assert len(cohort.treatments) and cohort.lengths.nunique() > 1
    expected = [by_importance_sampling(cohort.select([stay]), rng) for stay in cohort.stays]
    np.testing.assert_allclose(logit(risk_given_record(cohort).sel(stay=cohort.stays)), logit(expected), atol=0.07)


def test_the_risk_given_the_record_is_the_mean_of_the_true_risk(cohort):
    given, true = risk_given_record(cohort).to_series(), cohort.truth["risk"].to_series()
    treated = np.bincount(cohort.treatments.stay, minlength=len(cohort)) > 3
    for groups in (pd.qcut(given, 5, labels=False), treated, cohort.static["Admission"]):
        errors = (true - given).groupby(groups)
        assert (errors.mean().abs() < 3.5 * errors.sem()).all()
    assert given.corr(true) > 0.9


def test_the_risk_given_the_record_needs_the_simulators_inputs(cohort):
    with pytest.raises(DataError, match="simulate"):
        risk_given_record(cohort.select(cohort.stays[:5]).drop(["HR"]))
