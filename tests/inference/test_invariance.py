"""What must not change a result: the future, labels, other stays and the order of things."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_ehr.inference import Posterior, copula

from .tiny import BAND, HOURS, KINDS, TEST, TRAIN, assert_close, build, edited, fitted, simulated, treatments_of


def with_another_future(cohort, hour, rng):
    """Other values, measurements, treatments and lengths after `hour`."""
    frame, given = cohort.to_frame(), treatments_of(cohort)
    lengths = cohort.lengths.where(cohort.lengths <= hour, rng.uniform(hour + 0.1, HOURS, len(cohort)))
    later = frame.assign(time=rng.uniform(hour + 1e-6, HOURS, len(frame)), value=frame["value"] * 1.2)
    later = later.sample(frac=0.5, random_state=rng)
    treated = later[["stay", "time"]].assign(treatment=rng.choice(cohort.treatments.names, len(later)))
    return edited(
        cohort,
        pd.concat([frame[frame["time"] <= hour], later]),
        treatments=pd.concat([given[given["time"] <= hour], treated]),
        lengths=lengths,
    )


def test_the_future_does_not_reach_the_trajectory(posterior):
    before = posterior.trajectory(TEST)[BAND]
    after = posterior.trajectory(with_another_future(TEST, 8, np.random.default_rng(0)))[BAND]
    assert_close(after.sel(time=slice(8)), before.sel(time=slice(8)))
    assert_close(posterior.trajectory(TEST.until("8h"))[BAND], before.sel(time=slice(8)))
    assert abs(after["risk"] - before["risk"]).sel(time=12).max() > 1e-3


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(
    hour=st.floats(4, HOURS - 1),
    seed=st.integers(0, 1000),
    stays=st.sets(st.sampled_from(list(TEST.stays)), min_size=1),
)
def test_no_future_reaches_the_trajectory(kind, hour, seed, stays):
    posterior, cohort = fitted(kind), TEST.select(sorted(stays))
    other = with_another_future(cohort, hour, np.random.default_rng(seed))
    assert_close(*(posterior.trajectory(part)[BAND].sel(time=slice(hour)) for part in (cohort, other)))


def test_the_future_does_not_reach_a_gp_at_own_times():
    posterior = Posterior(*build("mgp", TRAIN, own_times=True, draws=2, kernel="matern32+ou"))
    other = with_another_future(TEST, 8, np.random.default_rng(0))
    assert_close(*(posterior.trajectory(part)[BAND].sel(time=slice(8)) for part in (TEST, other)))


def results(posterior, cohort):
    return [
        posterior.predict(cohort),
        posterior.trajectory(cohort),
        posterior.impute(cohort, draws=3),
        posterior.forecast(cohort, "4h", draws=3),
    ]


def test_labels_change_nothing(posterior):
    expected = results(posterior, TEST)
    for labels in (None, 1 - TEST.labels):
        for found, wanted in zip(results(posterior, TEST.with_labels(labels)), expected, strict=True):
            assert found.identical(wanted)


def test_padding_and_batch_mates_change_nothing(posterior):
    # The short stay is padded among the others, and the longest one is not.
    cohort = edited(TEST, lengths=[3.5, *TEST.lengths[1:]])
    together = results(posterior, cohort)
    for stay in (cohort.lengths.idxmin(), cohort.lengths.idxmax()):
        for alone, among in zip(results(posterior, cohort.select([stay])), together, strict=True):
            assert_close(alone, among.sel({dim: alone[dim] for dim in alone.dims}))


def test_the_order_of_stays_rows_and_features_changes_nothing(posterior):
    shuffled = edited(
        TEST,
        TEST.to_frame().sample(frac=1, random_state=0),
        stays=TEST.stays[::-1],
        features=TEST.features[::-1],
        treatment_names=TEST.treatments.names[::-1],
        static=TEST.static.iloc[:, ::-1],
    )
    for found, wanted in zip(results(posterior, shuffled), results(posterior, TEST), strict=True):
        assert list(found["stay"]) == list(shuffled.stays)
        assert_close(found.sel(stay=TEST.stays), wanted)


def test_the_number_of_batches_changes_nothing(posterior, monkeypatch):
    expected = results(posterior, TEST)
    monkeypatch.setattr(type(posterior.model), "capacity", (10_000, 3))
    monkeypatch.setattr(type(posterior.model.gp), "stays_at_once", 3)
    for found, wanted in zip(results(posterior, TEST), expected, strict=True):
        assert_close(found, wanted)


def test_twins_share_their_risk_but_not_their_imputation_draws(posterior):
    one = simulated(1, seed=2)
    frame = one.to_frame().query("feature != 'WBC'")
    twins = edited(
        one,
        pd.concat([frame.assign(stay="a"), frame.assign(stay="b")]),
        stays=["a", "b"],
        treatments=None,
        lengths=[one.lengths.iloc[0]] * 2,
        labels=None,
        static=None,
    )
    np.testing.assert_allclose(*posterior.predict(twins)["risk"], atol=1e-5)
    first, second = posterior.impute(twins, draws=1000)["sample"].sel(feature="WBC").isel(time=1).T
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.12
    reseeded = posterior.impute(twins, draws=1000, seed=1)["sample"].sel(feature="WBC", stay="a").isel(time=1)
    assert abs(np.corrcoef(first, reseeded)[0, 1]) < 0.12


def test_stays_that_are_drawn_in_different_ways_share_a_batch(posterior, monkeypatch):
    cohort = edited(TEST, lengths=[3.5, *TEST.lengths[1:]])
    missing = (posterior.impute(cohort)["low"] < posterior.impute(cohort)["high"]).sum(("time", "feature")).to_series()
    monkeypatch.setattr(copula, "FEW_CELLS", missing.min())
    assert missing.max() > copula.FEW_CELLS
    together = posterior.impute(cohort, draws=3)
    for stay in (missing.idxmin(), missing.idxmax(), missing.sort_values().index[-3]):
        alone = posterior.impute(cohort.select([stay]), draws=3)
        assert_close(alone, together.sel({dim: alone[dim] for dim in alone.dims}))


def test_wrapping_the_model_changes_no_result(posterior):
    wrapped = Posterior(lambda batch: posterior.model(batch), posterior.guide)
    wrapped.calibrations = posterior.calibrations
    for found, wanted in zip(results(posterior, TEST), results(wrapped, TEST), strict=True):
        assert_close(found, wanted)
