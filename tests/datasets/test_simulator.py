import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from pyro_ehr.datasets import simulate
from pyro_ehr.datasets.simulator import FEATURES, NOISE
from pyro_ehr.errors import SettingError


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
    fitted = LogisticRegression(C=1e6).fit(logit(cohort.truth["risk"].values)[:, None], cohort.labels)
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
