"""ArviZ's own checks on a real fit's tree. The same calls must work in arviz-plots 0.8 and in ArviZ 1.x."""

import arviz_plots as azp
import arviz_stats as azs
import matplotlib
import numpy as np
import pytest
import xarray as xr
from matplotlib import pyplot

from pyro_ehr import Cohort, datasets, evaluation
from pyro_ehr.guides import MGPMSGuide, VRNNGuide
from pyro_ehr.inference import fit
from pyro_ehr.models import MGPMS, VRNN

matplotlib.use("agg")


@pytest.fixture(scope="module", params=[(VRNN, VRNNGuide), (MGPMS, MGPMSGuide)], ids=["vrnn", "mgp-ms"])
def assessed(request):
    model_class, guide_class = request.param
    cohort = datasets.simulate(160, hours=12)
    named = Cohort.from_frame(
        cohort.to_frame().assign(stay=lambda rows: "s" + rows["stay"].astype(str)),
        stays=[f"s{stay}" for stay in cohort.stays],
        labels=cohort.labels.where(cohort.stays % 10 > 0).to_numpy(),
        step="1h",
        lengths=cohort.lengths.to_numpy(),
    )
    train, test = named.split(0.5)
    model = model_class.from_cohort(train)
    return fit(model, guide_class(model), train, epochs=1, progress=False).assess(test, examples=test.stays[:3])


@pytest.fixture(params=["all features", "HR"])
def checks(assessed, request):
    if request.param == "HR":
        return assessed.checks.isel(cell=(assessed.checks["observed_data"]["feature"] == "HR").to_numpy())
    return assessed.checks


def curves(plots):
    """The points of every line that ArviZ drew; those of a tree that it misreads are absent or NaN."""
    figure = plots.viz["figure"].item()
    pyplot.close(figure)
    lines = [line.get_xydata() for ax in figure.axes for line in ax.lines]
    assert lines
    assert all(np.isfinite(line).all() for line in lines)
    return lines


@pytest.mark.parametrize("group", ["posterior_predictive", "prior_predictive"])
def test_densities(checks, group):
    assert len(curves(azp.plot_ppc_dist(checks, var_names="measurement", group=group, num_samples=5))) >= 5


@pytest.mark.parametrize("coverage", [False, True])
def test_pit_and_coverage(checks, coverage):
    curves(azp.plot_ppc_pit(checks, var_names="measurement", coverage=coverage))


def test_binary_calibration(assessed):
    curves(azp.plot_ppc_pava(assessed.checks, var_names="outcome"))


def test_summaries_are_in_the_users_units_and_ids(assessed):
    labelled = assessed.cohort.labels.dropna().index
    risks = azs.summary(assessed.checks, var_names="risk", kind="stats", round_to="none")
    assert list(risks.index) == [f"risk[{stay}]" for stay in labelled]
    assert abs(risks["mean"] - assessed.risk["risk"].sel(stay=labelled).to_numpy()).max() < 0.01
    values = azs.summary(assessed.checks, var_names="imputation", kind="stats", round_to="none")["mean"]
    assert values[(assessed.checks["observed_data"]["feature"] == "HR").to_numpy()].mean() == pytest.approx(85, abs=10)


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize("name", ["relevance", "effect", "effect_curve", "length_scale", "noise", "correlation"])
def test_parameters_have_summaries_and_forests(assessed, name):
    if assessed.model == "VRNN" and name in ("length_scale", "noise", "correlation"):
        assert name not in assessed.checks["posterior"]
        return
    table = azs.summary(assessed.checks, var_names=name, kind="stats", round_to="none")
    assert np.isfinite(table.to_numpy(float)).all()
    assert any("Lactate" in row for row in table.index) or name == "length_scale"
    if name != "effect_curve":
        assert len(curves(azp.plot_forest(assessed.checks, var_names=name))) >= len(table)


def test_several_parameters_share_a_summary(assessed):
    table = azs.summary(assessed.checks, var_names=["relevance", "effect", "effect_curve", "risk"], kind="stats")
    assert "relevance[HR]" in table.index


def test_the_tree_survives_netcdf(checks, tmp_path):
    checks.to_netcdf(tmp_path / "checks.nc", engine="h5netcdf")
    loaded = xr.load_datatree(tmp_path / "checks.nc", engine="h5netcdf")
    xr.testing.assert_equal(loaded, checks)
    assert evaluation.imputation_scores(loaded, "feature").equals(evaluation.imputation_scores(checks, "feature"))


def test_examples_are_imputed_without_the_cells_that_the_checks_hide(assessed):
    cells = assessed.checks["observed_data"]["measurement"]
    cells = cells[cells["stay"].isin(assessed.examples["stay"].to_numpy())]
    where = {name: xr.DataArray(cells[name].to_numpy()) for name in ("stay", "time", "feature")}
    assert cells.size
    assert not assessed.examples["observed"].sel(where).any()


def test_a_real_fit_makes_a_report(assessed, tmp_path):
    metrics = evaluation.report(assessed, tmp_path, resamples=20)
    assert metrics["risk"]["stays"] == assessed.cohort.labels.count()
    assert np.isfinite(metrics["imputation"]["log_score"])
