"""The parameters in ArviZ's `posterior` group, against the model's own scores of records and a known truth."""

import arviz_stats as azs
import numpy as np
import pandas as pd
import pyro
import pytest
import torch
import xarray as xr
from matplotlib.figure import Figure
from pyro.infer import Predictive
from pyro.infer.autoguide import AutoNormal
from scipy.special import expit

from pyro_ehr import Cohort, datasets, evaluation
from pyro_ehr.inference import Posterior, cross_validate, risk
from pyro_ehr.inference.pair import Pair

from .tiny import DEFAULTS, TEST, TRAIN, build, edited, quick_fit

STEPS = 4
OF_ADDITIVE, OF_GP = {"relevance", "effect", "effect_curve"}, {"length_scale", "noise", "correlation"}


def stays(values, static, treated, labels=None):
    """`values` [stay, step, 2] of Lactate and Noise. A `treated` stay has the drug at every step."""
    cohort, steps = Cohort.from_arrays(values, ["Lactate", "Noise"], step="1h"), np.arange(STEPS) + 1.0
    given = pd.MultiIndex.from_product([np.flatnonzero(treated), steps, ["Drug"]], names=["stay", "time", "treatment"])
    changes = {"static": pd.DataFrame(static), "labels": labels, "treatment_names": ["Drug"]}
    return edited(cohort, treatments=given.to_frame(index=False), **changes)


@pytest.fixture(scope="module")
def known():
    """The log odds gain 0.5 for a unit of Lactate, 0.03 for a year and 1 on ward b, and lose 1 with the drug."""
    rng, count = np.random.default_rng(0), 1500
    level, age = rng.normal(6, 1.5, (count, 1, 2)), rng.normal(60, 15, count)
    ward, treated = rng.choice(["a", "b", "c"], count), rng.random(count) < 0.4
    true = expit(0.5 * (level[:, 0, 0] - 6) + 0.03 * (age - 60) + (ward == "b") - treated - 1)
    values = level + rng.normal(0, 0.2, (count, STEPS, 2))
    return stays(values, {"Age": age, "Ward": ward}, treated, rng.random(count) < true)


@pytest.fixture(scope="module", params=DEFAULTS)
def learned(request, known):
    return quick_fit(*build(request.param, known, emission="gaussian", members=1), known, epochs=1, validation=0)


def merged(tree):
    groups = [tree[name].to_dataset().drop_dims("cell", errors="ignore") for name in ("posterior", "constant_data")]
    return xr.merge(groups).isel(chain=0)


def group(posterior, cohort, draws=64):
    return merged(posterior.parameters(cohort, draws))


def additive_log_odds(posterior, cohort):
    """[stay, draw], by running the guide and the model."""
    pair = Pair(posterior.model, posterior.guide)
    batch = pair.asking(pair.core.grid(cohort).batch(np.arange(len(cohort))), "risk")
    return risk.expert_draws(pair, batch)[0][:, 0, :, -1].numpy().reshape(len(cohort), 64, -1)[..., 0]


def test_effects_find_a_known_truth(learned, known):
    found = group(learned, known, 400)
    change = found["held"] - found["typical"]
    for name, slope in {"Lactate": 0.5, "Noise": 0.0, "Age": 0.03}.items():
        curve = found["effect_curve"].sel(curve=name)
        assert (abs(curve.mean("draw") - slope * change.sel(curve=name)) < 3 * curve.std("draw") + 0.05).all()
    true = pd.Series({"Ward b vs a": 1.0, "Ward c vs a": 0.0, "Drug given vs not given": -1.0})
    np.testing.assert_allclose(found["effect"].sel(contrast=true.index).mean("draw"), true, atol=0.35)
    true = pd.Series({"Lactate": 0.75, "Noise": 0.0, "Age": 0.45, "Ward": 0.47, "Drug": 0.49})
    np.testing.assert_allclose(found["relevance"].sel(source=true.index).mean("draw"), true, atol=0.2)


def test_each_draw_of_an_effect_is_the_gap_between_two_records(learned, known):
    found = group(learned, known)
    effect, named = found["effect"], dict(zip(found["question"].values, found["contrast"].values, strict=True))
    contrasts = [named["Lactate high"], named["Age low"], "Ward c vs a", "Drug given vs not given"]
    (high, lactate), (young, age) = (map(float, text.split()[1::2]) for text in contrasts[:2])
    values = np.full((5, STEPS, 2), lactate)
    values[1, :, 0] = high
    records = stays(values, {"Age": [age, age, young, age, age], "Ward": list("aaaca")}, np.arange(5) == 4)
    log_odds = additive_log_odds(learned, records)
    # The GP's estimate of a steady value is only nearly that value.
    tolerance = 0.03 if "noise" in group(learned, records, 1) else 1e-4
    np.testing.assert_allclose(effect.sel(contrast=contrasts).T, log_odds[1:] - log_odds[0], atol=tolerance)


def test_relevance_is_the_spread_of_the_log_odds_where_one_input_varies(learned):
    records = stays(np.full((30, STEPS, 2), 6.0), {"Age": np.linspace(35, 85, 30), "Ward": "a"}, [False] * 30)
    relevance = group(learned, records)["relevance"]
    np.testing.assert_allclose(relevance.sel(source="Age"), additive_log_odds(learned, records).std(0), atol=1e-4)
    assert relevance.drop_sel(source="Age").max() < 1e-4


def test_the_gp_is_given_in_hours_and_standard_deviations():
    model, guide = build("mgp", TRAIN, kernel="ou", step="2h")
    model.gp.time_kernels[0].lengthscale = 7.0
    covariance = torch.eye(8)
    covariance[0, 4] = covariance[4, 0] = -0.5
    model.gp.set_covariances(covariance[None], torch.linspace(0.1, 0.8, 8).square())
    found = group(Posterior(model, guide), TEST, 1).isel(draw=0)
    assert found["length_scale"].item() == pytest.approx(7)
    assert found["noise"].sel(series=TRAIN.features[2]) == pytest.approx(0.3)
    correlations = found["correlation"].to_series()
    assert correlations.pop(f"{TRAIN.features[0]} & {TRAIN.features[4]}") == pytest.approx(-0.45, abs=1e-3)
    assert correlations.abs().max() < 1e-5


def test_effects_come_from_the_users_guide():
    model, _ = build("mgp", TRAIN)
    with pyro.get_param_store().scope():
        spreads = []
        for scale in (0.1, 0.3):
            guide = AutoNormal(model, init_scale=scale)
            guide(next(model.batches(TRAIN)))
            spreads.append(group(Posterior(model, guide), TEST)["effect"].std("draw"))
            pyro.clear_param_store()
    np.testing.assert_allclose(spreads[1], 3 * spreads[0], rtol=1e-2)


@pytest.mark.parametrize(
    ("kind", "changes", "labelled", "expected"),
    [
        ("vrnn", {}, True, OF_ADDITIVE),
        ("vrnn-paper", {}, True, set()),
        ("mgp-paper", {}, True, OF_GP),
        ("mgp", {"additive": False}, True, OF_GP),
        ("mgp", {"additive": "point"}, True, OF_GP),
        ("mgp", {}, False, OF_GP),
    ],
)
def test_a_model_gives_the_parameters_that_it_has(kind, changes, labelled, expected):
    posterior = Posterior(*build(kind, TRAIN if labelled else TRAIN.with_labels(None), **changes))
    alone, checks = posterior.parameters(TEST, 6)["posterior"], posterior.posterior_predictive(TEST, draws=6)
    assert set(alone.data_vars) == set(checks["posterior"].data_vars) - {"imputation", "risk"} == expected
    for name in expected:
        xr.testing.assert_identical(alone[name], checks["posterior"][name])


def test_flags_constants_and_shared_names():
    rng = np.random.default_rng(0)
    values = np.stack([rng.normal(80, 10, (200, 3)), np.ones((200, 3)), np.full((200, 3), np.nan)], -1)
    static = {"Weight": values[:, 0, 0], "Flag": 1.0 * (np.arange(200) < 8)}
    cohort = Cohort.from_arrays(values, ["Weight", "One", "Never"], labels=rng.random(200) < 0.3, static=static)
    found = group(Posterior(*build("mgp", cohort, step="1h")), cohort)
    assert list(found["source"]) == ["Weight (feature)", "Weight (covariate)", "Flag"]
    assert [text for text in found["contrast"].values if "Flag" in text] == ["Flag 1 vs 0"]
    assert "Never" not in found["series"]


@pytest.mark.parametrize("kind", ["mgp", "vrnn-paper"])
def test_each_fold_keeps_its_own_parameters(kind, tmp_path):
    posteriors = []

    def train(part):
        posteriors.append(Posterior(*build(kind, part, emission="gaussian")))
        return posteriors[-1]

    checks = cross_validate(train, TRAIN, folds=2).checks
    checks.to_netcdf(tmp_path / "checks.nc", engine="h5netcdf")
    assert set(checks["posterior"]["case"].values) == set(TRAIN.stays)
    if kind == "vrnn-paper":
        return
    held = TRAIN.select(checks["posterior"]["case"].values[-len(TRAIN) // 2 :])
    own, joined = group(posteriors[1], held, 100), merged(checks).sel(fold=2)
    for name in ("relevance", "effect_curve", "held", "noise"):
        np.testing.assert_allclose(joined[name], own[name], atol=1e-6)
    high = joined.sel(contrast="HR high")
    np.testing.assert_allclose(high["effect"], own["effect"].sel(contrast=high["compared"].item()), atol=1e-6)
    table = azs.summary(checks, var_names=["effect", "relevance"], kind="stats", round_to="none")
    assert np.isfinite(table.to_numpy(float)).all()
    assert len(evaluation.plot_effect(checks, "HR", ax=Figure().subplots()).collections) == 2


@pytest.mark.parametrize("kind", DEFAULTS)
def test_prior_outcomes_are_the_models_own_and_look_like_cohorts(kind):
    cohort = datasets.simulate(200, hours=4)
    model, guide = build(kind, cohort, emission="gaussian")
    checks = Posterior(model, guide).posterior_predictive(cohort, draws=1, prior_draws=64)
    rates = checks["prior_predictive"]["outcome"].mean("case").to_numpy()
    assert 0.02 < rates.min() < cohort.labels.mean() < rates.max() < 0.6

    pyro.set_rng_seed(0)
    batch = next(model.batches(cohort, len(cohort), shuffle=False))
    by_pyro = Predictive(model.eval(), num_samples=64)(batch)["outcome"].reshape(64, -1).mean(1).numpy()
    assert [rates.mean(), rates.std()] == pytest.approx([by_pyro.mean(), by_pyro.std()], abs=0.035)
