import numpy as np
import pytest

from pyro_ehr.datasets import risk_given_record, simulate
from pyro_ehr.errors import DataError, SettingError


@pytest.fixture(scope="module")
def cohort():
    return simulate(6000, timed=True, censoring=0.4)


def aalen_johansen(onsets, kind, hour):
    """For times without ties."""
    onsets = onsets.sort_values("time")
    at_risk = np.arange(len(onsets), 0, -1)
    free_before = np.r_[1, np.cumprod(1 - onsets["event"].notna().to_numpy() / at_risk)[:-1]]
    return (free_before / at_risk)[(onsets["event"] == kind) & (onsets["time"] <= hour)].sum()


@pytest.mark.parametrize("kind", ["deterioration", "discharge"])
@pytest.mark.parametrize(("start", "end"), [(0, 12), (0, 48), (12, 36)])
def test_the_censored_events_the_uncensored_ones_and_the_hazards_give_one_incidence(cohort, kind, start, end):
    at_risk = cohort.select(cohort.onsets["time"] > start)
    truth = at_risk.truth.sel(time=slice(start + 1, end))
    free_before = (1 - truth["hazard"].sum("event")).cumprod("time").shift(time=1, fill_value=1)
    stated = (free_before * truth["hazard"].sel(event=kind)).sum("time").mean().item()
    assert ((truth["first_event"] == kind) & (truth["first_time"] <= end)).mean() == pytest.approx(stated, abs=0.015)
    assert aalen_johansen(at_risk.onsets, kind, end) == pytest.approx(stated, abs=0.02)
    if end - start == 48:
        # Taking the censored for spared would be far off.
        assert ((at_risk.onsets["event"] == kind) & (at_risk.onsets["time"] <= end)).mean() < stated - 0.04


def test_the_stated_share_is_lost_whatever_the_severity(cohort):
    lost = cohort.onsets["event"].isna() & (cohort.onsets["time"] < 48)
    assert lost.mean() == pytest.approx(0.4, abs=0.02)
    is_sick = cohort.truth["hazard"].sel(time=1, event="deterioration").to_series().rank(pct=True) > 0.5
    well, sick = lost.groupby(is_sick).sum() / cohort.lengths.groupby(is_sick).sum()
    assert sick / well == pytest.approx(1, abs=0.12)


def test_without_censoring_every_event_is_seen():
    cohort = simulate(300, timed=True)
    assert cohort.kinds == ["deterioration", "discharge"] and cohort.window is None and not cohort.notes
    assert cohort.onsets["event"].astype(object).fillna("").tolist() == cohort.truth["first_event"].values.tolist()
    np.testing.assert_array_equal(cohort.onsets["time"], cohort.truth["first_time"].clip(max=48))
    assert not cohort.describe().flags


def test_the_hazards_follow_the_severity_of_their_own_hour(cohort):
    truth = cohort.truth.sel(time=24)
    lactate = truth["value"].sel(feature="Lactate").to_series()
    by_kind = truth["hazard"].to_pandas().corrwith(lactate, method="spearman")
    assert by_kind["deterioration"] > 0.65 and by_kind["discharge"] < -0.65
    assert cohort.truth["hazard"].sel(time=1, event="deterioration").to_series().corr(lactate, "spearman") < 0.4


def test_records_and_true_values_stop_with_the_time_at_risk(cohort):
    ends = cohort.onsets["time"].to_numpy()
    np.testing.assert_array_equal(cohort.lengths, ends)
    for events in (cohort.measurements, cohort.treatments):
        assert (events.time <= ends[events.stay]).all()
    assert (cohort.truth["value"].count("time").values == np.floor(ends)[:, None]).all()
    assert "risk" not in cohort.truth and not cohort.labels.count()
    with pytest.raises(DataError, match="only for labels"):
        risk_given_record(cohort)


@pytest.mark.parametrize("setting", [{"censoring": 0.4}, *({"timed": True, "censoring": c} for c in (1, -0.1, "40%"))])
def test_impossible_censoring_is_refused(setting):
    with pytest.raises(SettingError, match="censoring"):
        simulate(10, **setting)
