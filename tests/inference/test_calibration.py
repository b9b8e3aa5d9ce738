import numpy as np
import pytest
from scipy.special import expit, logit

from pyro_ehr.inference.calibration import Calibration, Cases, learn_share

from .tiny import DEFAULTS, TEST, fitted, simulated


def learned(size, slope, intercept, seed=0):
    rng = np.random.default_rng(seed)
    log_odds = rng.normal(-1.5, 1.5, size)
    return Calibration.learn(log_odds, Cases.of(rng.random(size) < expit(slope * log_odds + intercept)))


@pytest.mark.parametrize(("slope", "intercept"), [(1, 0), (0.4, -1), (2, 1.5), (1, -2)])
def test_many_stays_recover_a_known_miscalibration(slope, intercept):
    found = learned(40_000, slope, intercept)
    assert found.slope == pytest.approx(slope, rel=0.06)
    assert found.intercept == pytest.approx(intercept, abs=0.08)


def test_a_few_stays_leave_good_risks_nearly_as_they_are():
    found = [learned(20, 1, 0, seed) for seed in range(30)]
    assert max(abs(np.log(one.slope)) for one in found) < 0.2
    assert max(abs(one(-1.0) + 1) for one in found) < 0.2


def test_separable_labels_give_a_finite_rising_map():
    found = Calibration.learn(np.array([-2.0, -1, 1, 2]), Cases.of(np.array([0, 0, 1, 1])))
    assert 1 < found.slope < 1.2


def test_the_maps_uncertainty_widens_the_interval_and_shrinks_with_more_stays():
    band, added = np.array([-3.0, -1, 2]) + np.array([[0], [-0.2], [0.3]]), []
    for size in (30, 1000, 30_000):
        found = learned(size, 1, 0)
        (risk, low, high), plain = found.band(band, 0.9), found(band)
        np.testing.assert_array_equal(risk, plain[0])
        added.append([plain[1] - low, high - plain[2]])
    assert (np.diff([*added, np.zeros((2, 3))], axis=0) < 0).all()


def test_the_band_of_a_certain_score_covers_the_true_map_and_agrees_with_its_draws():
    scores = np.array([-4.0, -1, 2])
    found = [learned(3000, 1.1, 0.2, seed) for seed in range(100)]
    _, low, high = np.stack([one.band(np.tile(scores, (3, 1)), 0.8) for one in found], 1)
    assert ((low < 1.1 * scores + 0.2) & (1.1 * scores + 0.2 < high)).mean(0) == pytest.approx([0.8] * 3, abs=0.12)
    draws = found[0].drawn(np.tile(scores[:, None], 20_000), scores, np.random.default_rng(0))
    np.testing.assert_allclose(np.quantile(draws, [0.1, 0.9], 1), [low[0], high[0]], atol=0.02)


@pytest.mark.parametrize("truth", [0.1, 0.5, 0.85])
def test_the_share_follows_the_evidence_as_far_as_there_is_any(truth):
    rng = np.random.default_rng(0)
    additive, network = rng.normal(-1, 2, (2, 5000))
    labels = rng.random(5000) < expit((1 - truth) * additive + truth * network)
    assert learn_share(additive, network, Cases.of(labels), 0.4) == pytest.approx(truth, abs=0.06)
    assert learn_share(additive[:4], network[:4], Cases.of(labels[:4]), 0.4) == pytest.approx(0.4, abs=0.08)
    assert learn_share(additive, additive, Cases.of(labels), 0.4) == pytest.approx(0.4, abs=0.01)


@pytest.mark.parametrize("kind", [*DEFAULTS, "vrnn-paper"])
def test_recalibrating_mends_a_known_shift_and_leaves_the_original_alone(kind):
    # One map serves every step, so the stays have the one step whose risk sets the truth.
    posterior = fitted(kind)
    cohort = simulated(1500, hours=8, seed=5).until(posterior.schema.step)
    before = posterior.predict(cohort)["risk"].to_numpy()
    truth = expit(logit(before) - 1.5)
    labels = np.where(np.arange(len(cohort)) % 10, np.random.default_rng(0).random(len(cohort)) < truth, np.nan)
    recalibrated = posterior.recalibrate(cohort.with_labels(labels))
    assert abs(recalibrated.predict(cohort)["risk"] - truth).mean() < abs(before - truth).mean() / 5
    assert recalibrated.trajectory(cohort)["risk"].mean() == pytest.approx(truth.mean(), abs=0.03)
    np.testing.assert_array_equal(posterior.predict(cohort)["risk"], before)


def test_a_stays_many_steps_count_as_one_stay(posterior):
    # Counted step by step, these wrong labels would be enough to flatten the risks.
    calibration = posterior.recalibrate(TEST.with_labels(1 - TEST.labels)).calibrations["trajectory"]
    assert 0.8 < calibration.slope < 1.1


def test_recalibrating_twice_is_recalibrating_once(posterior):
    once = posterior.recalibrate(TEST)
    assert once.recalibrate(TEST).calibrations == once.calibrations
