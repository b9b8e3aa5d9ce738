"""Results whose truth is known, built without a model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.special import expit, logit
from scipy.stats import norm

from pyro_ehr import Cohort, datasets
from pyro_ehr.inference.results import Results


def _cohort(labels, **details):
    return Cohort.from_arrays(np.zeros((len(labels), 1, 1)), labels=labels, **details)


def _checks(observed, draws, *, log_likelihood=None, feature="x", stay=None, time=1.0, gap=1.0, mean=0.0, sd=1.0):
    def per_cell(values):
        return "cell", np.broadcast_to(values, len(observed)).copy()

    coords = {
        "cell": np.arange(len(observed)),
        "stay": per_cell(np.arange(len(observed)) if stay is None else stay),
        "time": per_cell(time),
        "feature": per_cell(feature),
    }
    constants = {"hours_since_last": per_cell(gap), "feature_mean": per_cell(mean), "feature_sd": per_cell(sd)}
    groups = {"observed_data": {"measurement": per_cell(observed)}, "constant_data": constants}
    for group, values in [("posterior_predictive", draws), ("log_likelihood", log_likelihood)]:
        if values is not None:
            groups[group] = {"measurement": (("chain", "draw", "cell"), np.asarray(values)[None])}
    return xr.DataTree.from_dict({name: xr.Dataset(variables, coords) for name, variables in groups.items()})


def _normal_checks(cells=5000, draws=100, *, stated=1.0, spread=1.0, seed=0, **details):
    """Each truth is normal about its own centre with sd `spread`; the draws claim `stated` times that."""
    rng = np.random.default_rng(seed)
    centre = rng.normal(size=cells)
    observed = rng.normal(centre, spread)
    density = np.tile(norm.logpdf(observed, centre, stated * spread), (draws, 1))
    return _checks(observed, rng.normal(centre, stated * spread, (draws, cells)), log_likelihood=density, **details)


def _results(stays, hours, names):
    """The simulator's truth as a model's results, with two example stays and features renamed as in `names`."""
    cohort = datasets.simulate(stays, hours)
    features = [names.get(name, name) for name in cohort.features]
    truth = cohort.truth.assign_coords(feature=features, other_feature=features)
    cohort = replace(cohort, measurements=replace(cohort.measurements, names=tuple(features)))
    rng, value = np.random.default_rng(1), truth["value"]

    def with_band(risk):
        return xr.Dataset({"risk": risk, "low": expit(logit(risk) - 0.4), "high": expit(logit(risk) + 0.4)})

    known = truth["time"] / cohort.lengths.to_xarray()
    wander = rng.normal(0, 0.1, (stays, hours)).cumsum(1)
    trajectory = expit((logit(truth["risk"]) + 2) * known - 2 + (1 - known.T) * wander).where(known <= 1)

    mean, sd = (summary(("stay", "time")).to_numpy() for summary in (value.mean, value.std))
    chance = np.where(np.isnan(value), np.nan, rng.random(value.shape))
    stay, step, feature = cells = np.nonzero(chance < 0.08)
    gap = rng.exponential(6, len(stay))
    spread = 0.1 * np.sqrt(1 + gap) * sd[feature]
    observed = rng.normal(centre := value.to_numpy()[cells], spread)
    checks = _checks(
        observed,
        rng.normal(centre, spread, (100, len(stay))).astype(np.float32),
        log_likelihood=np.tile(norm.logpdf(observed, centre, spread).astype(np.float32), (100, 1)),
        feature=np.array(features)[feature],
        stay=stay,
        time=step + 1.0,
        gap=gap,
        mean=mean[feature],
        sd=sd[feature],
    )
    seen = value.copy(data=chance > 0.7)
    half = ~seen * 0.4 * sd
    imputation = xr.Dataset({"value": value, "low": value - half, "high": value + half, "observed": seen})
    epoch = np.tile([1, 2, 3], 2)
    history = {"stage": np.repeat(["gp", "head"], 3), "epoch": epoch, "train_loss": 1 / epoch, "seconds": 1.0}
    return Results(
        cohort,
        "Oracle",
        cohort.window,
        cohort.population,
        with_band(truth["risk"]),
        with_band(trajectory),
        checks,
        pd.DataFrame(history).assign(validation_loss=np.where(np.arange(6) < 3, np.nan, 1.2 / epoch)),
        xr.Dataset({"correlation": truth["correlation"], "attention": seen.mean("stay")}),
        examples=imputation.isel(stay=[1, 0]).assign_attrs(interval=0.9),
    )


def _timed(onsets, lengths, follow_up=None, **details):
    values = np.zeros((len(lengths), int(np.ceil(np.max(lengths))), 1))
    values[:, 0, 0] = np.arange(len(lengths))
    return Cohort.from_arrays(values, lengths=lengths, window="all", **details).with_onsets(onsets, follow_up)


def _competing(stays, hours=24, *, censoring=0.0, last=np.inf, whole=False, seed=0, names=("sepsis", "discharge")):
    """True risks over (stay, time, horizon, event), and a cohort with two constant hazards for each stay.

    Follow-up ends at the rate `censoring`, and by `last`. The events do not depend on either, or on `whole`, which
    rounds every time up to an hour so that many tie.
    """
    rng = np.random.default_rng(seed)
    hazards = np.c_[0.02 * rng.lognormal(0, 1, stays), np.full(stays, 0.03)]
    onsets, lost = rng.exponential(1 / hazards), rng.exponential(1, stays) / max(censoring, 1e-12)
    onsets, lost = (np.ceil(times) if whole else times for times in (onsets, np.minimum(lost, last)))
    cohort = _timed(dict(zip(names, onsets.T, strict=True)), np.minimum(lost, hours), lost)
    coords = {"stay": cohort.stays, "time": np.arange(1.0, hours + 1), "horizon": [3.0, 6.0], "event": list(names)}
    total = hazards.sum(1)[:, None, None]
    risk = hazards[:, None] / total * -np.expm1(-total * np.array(coords["horizon"])[:, None])
    risk = xr.DataArray(np.repeat(risk[:, None], hours, 1), coords, list(coords), name="risk")
    return risk.where(risk["time"] < cohort.onsets["time"].to_xarray()), cohort


@pytest.fixture(scope="session")
def make_timed():
    return _timed


@pytest.fixture(scope="session")
def competing():
    return _competing


@pytest.fixture(scope="session")
def timed_results(results):
    """The truth as a timed model's results, under names that are markup."""
    risk, cohort = _competing(600, censoring=0.02, last=24, names=("<b>a$b$", "乳酸"))
    trajectory = xr.Dataset({"risk": risk, "low": risk * 0.7, "high": risk**0.8})
    hour, kinds = np.arange(1.0, 25), np.array(cohort.kinds, object)
    curve = xr.DataArray(np.outer([0.5, 0.5], -np.expm1(-0.06 * hour)), {"event": kinds, "hour": hour})
    drawn = curve * xr.DataArray(np.linspace(0.9, 1.1, 100)[None], dims=["chain", "draw"])
    checks = {name: group.to_dataset().isel(cell=slice(0)) for name, group in results.checks.children.items()}
    checks["observed_data"]["event_curve"], checks["posterior_predictive"]["event_curve"] = curve, drawn
    return replace(
        results,
        cohort=cohort,
        window=None,
        population=cohort.population,
        risk=None,
        trajectory=trajectory,
        checks=xr.DataTree.from_dict(checks),
        history=results.history.iloc[:0],
        diagnostics=xr.Dataset(),
    )


@pytest.fixture(scope="session")
def results():
    return _results(300, 24, {"HR": "a$b$", "MAP": "<b>", "Temp": r"$\bad{$", "pH": "乳酸 µg"})


@pytest.fixture(scope="session")
def make_cohort():
    return _cohort


@pytest.fixture(scope="session")
def make_checks():
    return _checks


@pytest.fixture(scope="session")
def normal_checks():
    return _normal_checks


@pytest.fixture(scope="session")
def calibrated():
    """True risks by stay id, and the cohort whose labels were drawn from them."""
    rng = np.random.default_rng(0)
    risk = pd.Series(expit(rng.normal(-2, 1.5, 2000)), [f"s{number}" for number in range(2000)])
    static = {"Age": rng.integers(20, 90, 2000), "Unit": rng.choice(["medical", "surgical"], 2000)}
    return risk, _cohort(rng.random(2000) < risk.to_numpy(), stays=risk.index, static=static)
