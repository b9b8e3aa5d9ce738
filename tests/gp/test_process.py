import gpytorch
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pyro_ehr import datasets
from pyro_ehr.data.grid import Grid
from pyro_ehr.data.schema import Schema
from pyro_ehr.errors import LimitError, SettingError
from pyro_ehr.gp import MultitaskGP, time_kernels
from pyro_ehr.gp.cholesky import CholeskySolver
from pyro_ehr.gp.kalman import KalmanSolver
from pyro_ehr.gp.variogram import match_moments
from pyro_ehr.guides import MGPMSGuide
from pyro_ehr.inference import fit
from pyro_ehr.models import MGPMS


@pytest.fixture(scope="module")
def simulated():
    cohort = datasets.simulate(150, hours=36, seed=1)
    return cohort, Grid.of(cohort, Schema.learn(cohort)).batch(np.arange(len(cohort)))


def test_maximum_likelihood_recovers_the_length_scale_and_correlations(simulated):
    cohort, batch = simulated
    gp = MultitaskGP(len(cohort.features), time_kernels("ou", step=1.0, steps=36))
    assert gp.time_kernels[0].lengthscale < cohort.truth.length_scale / 3
    optimizer = torch.optim.Adam(gp.parameters(), 0.08, betas=(0.7, 0.9))
    for step in range(50):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 50)
        optimizer.zero_grad()
        (-gp.condition(batch).log_likelihood().mean()).backward()
        optimizer.step()
    assert gp.time_kernels[0].lengthscale.item() == pytest.approx(cohort.truth.length_scale, rel=0.2)
    assert np.abs(gp.feature_correlation().detach().numpy() - cohort.truth.correlation.values).max() < 0.15


def test_the_method_of_moments_starts_closer_than_no_knowledge(simulated):
    cohort, batch = simulated
    gp, truth = MultitaskGP(len(cohort.features), time_kernels("ou+ou+ou", 1.0, 36)), cohort.truth.correlation.values

    def quality():
        error = np.abs(gp.feature_correlation().detach().numpy() - truth).mean()
        return gp.condition(batch).log_likelihood().mean(), error

    likelihood, error = quality()
    match_moments(gp, batch, 1.0)
    assert quality()[0] > likelihood + 10
    assert quality()[1] < 0.7 * error


@pytest.mark.parametrize(("kernel", "solver"), [("OU + matern52", KalmanSolver), ("ou+se", CholeskySolver)])
def test_the_kernel_decides_the_solver(case_of, kernel, solver):
    case = case_of(kernel)
    assert isinstance(case.gp.condition(case.batch), solver)


def test_unknown_kernel():
    with pytest.raises(SettingError, match=r"'rbf'.*matern32"):
        time_kernels("ou+rbf", 1.0, 48)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param({"sizes": [6000], "steps": [200], "features": 8, "own_times": True}, id="measurements"),
        pytest.param({"sizes": [5], "steps": [9000], "features": 1}, id="steps"),
        pytest.param({"sizes": [3000], "steps": [1000], "features": 20}, id="their product"),
    ],
)
def test_too_large_a_stay_is_refused_with_the_way_out(case_of, shape):
    case = case_of("se", **shape)
    with pytest.raises(LimitError, match="kernel='ou'"):
        case.gp.condition(case.batch)
    assert isinstance(case_of("ou", **shape).gp.condition(case.batch), KalmanSolver)


def test_priors_on_kernels_are_scored():
    prior = gpytorch.priors.GammaPrior(3.0, 0.5)
    kernel = gpytorch.kernels.MaternKernel(0.5, lengthscale_prior=prior)
    assert_close(MultitaskGP(2, [kernel]).log_hyperprior(), prior.log_prob(kernel.lengthscale).sum())


def test_a_short_fit_of_a_small_cohort_recovers_the_length_scale():
    cohort = datasets.simulate(200, hours=24).with_labels(None)
    model = MGPMS.from_cohort(cohort, kernel="ou", emission="gaussian")
    fit(model, MGPMSGuide(model), cohort, epochs=2, progress=False)
    assert model.gp.time_kernels[0].lengthscale.item() == pytest.approx(cohort.truth.length_scale, rel=0.35)
