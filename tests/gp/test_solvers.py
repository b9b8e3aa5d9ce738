"""One contract for both solvers: they give what a stock `ExactGP` gives."""

from copy import deepcopy
from dataclasses import replace

import gpytorch
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from pyro_ehr.gp import cholesky
from pyro_ehr.gp.cholesky import CholeskySolver
from pyro_ehr.gp.correlation import correlation
from pyro_ehr.gp.kalman import KalmanSolver

MARKOV = ["ou", "matern32", "matern52", "ou+ou+ou", "matern52+ou+matern32"]
SOLVERS = [(KalmanSolver, kernel) for kernel in MARKOV] + [(CholeskySolver, k) for k in [*MARKOV[:3], "se", "ou+se"]]
DATA = {"means": {}, "own times": {"own_times": True}, "hidden": {"hide": 0.3}}
DATA["own times, hidden"] = DATA["own times"] | DATA["hidden"]
CLOSE = {"atol": 2e-6, "rtol": 1e-5}


@pytest.fixture(params=[(*s, data) for s in SOLVERS for data in DATA], ids=lambda p: f"{p[0].__name__}-{p[1]}-{p[2]}")
def solved(request, case_of):
    solver, kernel, data = request.param
    case = case_of(kernel, **DATA[data])
    return case, solver(case.gp, case.batch)


def noise_shape(solver):
    rows, slots = solver.value.shape[1:]
    blocks = solver.blocks if isinstance(solver, KalmanSolver) else len(solver.gp.time_kernels)
    return rows, slots + blocks * solver.gp.features


def as_linear_map(draw, stays, shape):
    """Draws are affine in their noise, so unit vectors give their exact mean and a root of their covariance."""
    size = int(np.prod(shape))
    basis = torch.cat([torch.zeros(1, size), torch.eye(size)]).double().view(-1, 1, *shape)
    drawn = draw(basis.expand(-1, stays, -1, -1))
    return drawn[0], drawn[1:] - drawn[0]


def assert_moments_match(case, solver, filtered_at=None, close=CLOSE):
    found = {causal: (solver.mean(causal).double(), solver.variance(causal).double()) for causal in (True, False)}
    for stay, length in enumerate(case.batch.lengths):
        questions = [(False, list(range(length)), np.inf)] + [(True, [t], t) for t in filtered_at or range(length)]
        for causal, steps, known_until in questions:
            mean, covariance = case.posterior(stay, steps, known_until)
            assert_close(found[causal][0][stay, steps], mean, **close)
            assert_close(found[causal][1][stay, steps].flatten(), covariance.diagonal(), **close)


def assert_likelihood_matches(case, solver):
    found = solver.log_likelihood()
    expected = torch.stack([case.log_likelihood(stay) for stay in range(len(case.batch))])
    assert_close(found, expected, **CLOSE)
    parameters = list(case.gp.parameters())
    assert_close(*(torch.autograd.grad(value.sum(), parameters) for value in (found, expected)), atol=1e-4, rtol=1e-5)


def test_log_likelihood_and_its_gradient(solved):
    assert_likelihood_matches(*solved)


def test_filtered_and_smoothed_moments(solved):
    assert_moments_match(*solved)


@torch.no_grad()
def test_draws_have_the_posterior_mean_and_joint_covariance(solved):
    case, solver = solved
    mean, root = as_linear_map(lambda noise: solver.draws(noise, False), len(case.batch), noise_shape(solver))
    for stay, length in enumerate(case.batch.lengths):
        own = root[:, stay, :length].flatten(1)
        assert_close((mean[stay, :length], own.T @ own), case.posterior(stay, list(range(length))), atol=1e-5, rtol=0)

    mean, root = as_linear_map(lambda noise: solver.draws(noise, True), len(case.batch), noise_shape(solver))
    for step in (0, 3):
        expected_mean, covariance = case.posterior(0, [step], step)
        assert_close(
            (mean[0, [step]], root[:, 0, step].T @ root[:, 0, step]), (expected_mean, covariance), atol=1e-5, rtol=0
        )


@pytest.mark.parametrize("kernel", ["ou+ou", "matern32", "se"])
@torch.no_grad()
def test_prior_draws_and_the_copula(case_of, kernel):
    case = case_of(kernel, own_times=True)
    solver, (rows, columns), steps = case.gp.condition(case.batch), case.gp.noise_shape(case.batch), list(range(6))
    mean, root = as_linear_map(solver.prior_draws, len(case.batch), (rows, columns))
    own = root[:, 0].flatten(1)
    assert_close((mean[0], own.T @ own), case.posterior(0, steps, known_until=-1), atol=1e-5, rtol=0)

    def scores(noise):
        return solver.normal_scores(noise.movedim(0, -1)).movedim(-1, 0)

    mean, root = as_linear_map(scores, len(case.batch), (rows, columns + case.gp.features))
    covariance = case.posterior(0, steps)[1] + case.gp.likelihood.noise.repeat(len(steps)).diag()
    spread, own = covariance.diagonal().sqrt(), root[:, 0].flatten(1)
    assert_close(own.T @ own, covariance / spread / spread[:, None], atol=1e-4, rtol=0)
    assert_close(mean, torch.zeros_like(mean))


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("kernel", ["ou", "ou+ou+ou"])
@torch.no_grad()
def test_the_copula_at_a_few_cells(case_of, kernel, data):
    case = case_of(kernel, **DATA[data])
    cells = torch.tensor([[17, 0, 4, 5, 9], [11, 2, 3, 7, 0], [5, 4, 3, 1, 0], [0, 1, 2, 2, 2]])
    found = correlation(case.gp.condition(case.batch), cells)
    for stay, length in enumerate(case.batch.lengths):
        covariance = case.posterior(stay, list(range(length)))[1][cells[stay]][:, cells[stay]]
        covariance = covariance + case.gp.likelihood.noise[cells[stay] % 3].diag()
        spread = covariance.diagonal().sqrt()
        assert_close(found[stay], covariance / spread / spread[:, None], atol=1e-5, rtol=0)


@torch.no_grad()
def test_moments_without_a_gradient_are_the_same(solved):
    case, solver = solved
    assert_moments_match(case, type(solver)(case.gp, case.batch))


@pytest.mark.parametrize("kernel", ["ou", "matern52", "se", "ou+se"])
def test_gradient_of_draws_matches_finite_differences(case_of, kernel):
    case, generator = case_of(kernel, own_times=True), torch.Generator().manual_seed(0)
    noise = torch.randn(len(case.batch), *case.gp.noise_shape(case.batch), generator=generator).double()

    def energy():
        return (case.gp.condition(case.batch).draws(noise, True).square().sum(-1) * case.batch.valid).sum()

    for parameter in case.gp.parameters():
        direction = 1e-3 * torch.randn(parameter.shape, generator=generator).double()
        slope, start = (torch.autograd.grad(energy(), parameter)[0] * direction).sum(), parameter.data.clone()
        parameter.data = start + direction
        above = energy()
        parameter.data = start - direction
        assert_close(slope, (above - energy()) / 2, atol=1e-4, rtol=1e-2)
        parameter.data = start


@pytest.mark.parametrize("kernel", ["ou+ou", "se"])
def test_above_800_measurements_where_gpytorch_would_approximate(case_of, kernel):
    case = case_of(kernel, sizes=[950], steps=[30], features=14, own_times=True)
    assert len(case.record) > 800
    assert_likelihood_matches(case, case.gp.condition(case.batch))
    with torch.no_grad():
        single = deepcopy(case.gp).float().condition(case.batch.to("cpu", torch.float32))
        assert_moments_match(case, single, filtered_at=[3], close={"atol": 2e-3, "rtol": 0})
        assert_close(single.log_likelihood()[0].double(), case.log_likelihood(0), atol=0, rtol=1e-4)


@pytest.mark.parametrize("kernel", ["ou+ou+ou", "se"])
def test_more_features_at_one_time_than_a_row_holds(case_of, kernel):
    case = case_of(kernel, sizes=[90], steps=[2], features=15)
    assert case.batch.rows.cell.shape[1] > 2
    assert_likelihood_matches(case, case.gp.condition(case.batch))
    assert_moments_match(case, case.gp.condition(case.batch))


def test_any_gpytorch_kernel(case_of):
    case = case_of("ou", own_times=True)
    case.gp.time_kernels[0] = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RQKernel()).double()
    assert_likelihood_matches(case, case.gp.condition(case.batch))
    assert_moments_match(case, case.gp.condition(case.batch))


def test_stays_factored_in_several_groups(case_of, monkeypatch):
    monkeypatch.setitem(cholesky.GROUP_ENTRIES, "cpu", 100)
    case = case_of("se", sizes=(3, 22, 0, 9, 4), steps=(2, 6, 2, 4, 3))
    solver = case.gp.condition(case.batch)
    assert len(solver.groups) > 2
    assert_likelihood_matches(case, solver)
    assert_moments_match(case, solver)


@pytest.mark.parametrize("kernel", ["ou+ou", "matern52"])
@torch.no_grad()
def test_the_filter_goes_on_from_its_state(case_of, kernel):
    case = case_of(kernel, sizes=[22], steps=[6])
    whole, rows, state = case.gp.condition(case.batch), case.batch.rows, None
    for step in range(6):
        cell = rows.cell[:, [step]]
        row = replace(rows, gap=rows.gap[:, [step]], cell=torch.where(cell < 0, -1, cell % 3), last=rows.last[:, :1])
        live = case.gp.condition(replace(case.batch.step(step), rows=row), state)
        assert_close(live.mean(True), whole.mean(True)[:, [step]])
        assert_close(live.variance(True), whole.variance(True)[:, [step]])
        state = live.state


@pytest.mark.parametrize("kernel", ["ou+ou+ou", "matern52"])
@torch.no_grad()
def test_float32_holds_over_a_long_stay_with_the_least_noise(case_of, kernel):
    case = case_of(kernel, sizes=[2500], steps=[400])
    case.gp.likelihood.raw_noise.fill_(-20)
    double = case.gp.condition(case.batch)
    single = deepcopy(case.gp).float().condition(case.batch.to("cpu", torch.float32))
    for causal in (False, True):
        assert_close(single.mean(causal).double(), double.mean(causal), atol=5e-3, rtol=0)
        assert_close(single.variance(causal).double(), double.variance(causal), atol=1e-4, rtol=1e-3)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    kernel=st.lists(st.sampled_from(MARKOV[:3]), min_size=1, max_size=2).map("+".join),
    stays=st.lists(st.tuples(st.integers(0, 40), st.integers(1, 5)), max_size=3),
    features=st.sampled_from([1, 2, 13]),
    own_times=st.booleans(),
    hide=st.sampled_from([0.0, 0.5, 1.0]),
    seed=st.integers(0, 1000),
)
def test_the_solvers_agree_on_any_record(case_of, kernel, stays, features, own_times, hide, seed):
    case = case_of(kernel, *zip((3, 2), *stays, strict=True), features, own_times, hide, seed)
    valid, results = case.batch.valid, []
    with torch.no_grad():
        for solver in (KalmanSolver(case.gp, case.batch), CholeskySolver(case.gp, case.batch)):
            moments = [part(causal)[valid] for part in (solver.mean, solver.variance) for causal in (True, False)]
            results.append([solver.log_likelihood(), *moments])
    assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("kernel", ["ou+ou", "matern52", "se", "ou+se"])
@torch.no_grad()
def test_padding_and_the_future_change_no_causal_draw_in_float32(case_of, kernel):
    case = case_of(kernel, sizes=(60, 500), steps=(10, 120), own_times=True)
    gp, both = case.gp.float(), case.batch.to("cpu", torch.float32)
    noise = torch.randn(4, 2, *gp.noise_shape(both), generator=torch.Generator().manual_seed(0))
    rows, count = both.rows, both.rows.last[0, 5] + 1
    cut = {name: getattr(rows, name)[:1, :count] for name in ("gap", "cell", "value")}
    early = replace(rows, last=rows.last[:1, :6], sizes=(cut["cell"] >= 0).sum((1, 2)).numpy(), **cut)
    alone = replace(both, values=both.values[:1, :6], mask=both.mask[:1, :6], rows=early)
    together = gp.condition(both).draws(noise, True)[:, :1, :6]
    assert_close(gp.condition(alone).draws(noise[:, :1, :count], True), together, atol=2e-5, rtol=0)


@pytest.mark.parametrize("kernel", ["se", "ou+se"])
@pytest.mark.parametrize("length_scale", [0.05, 500.0])
@torch.no_grad()
def test_prior_paths_keep_their_variance_over_a_long_stay(case_of, kernel, length_scale):
    case = case_of(kernel, sizes=[300], steps=[500], features=15, own_times=True)
    for term in case.gp.time_kernels:
        term.lengthscale = length_scale
    gp, batch = case.gp.float(), case.batch.to("cpu", torch.float32)
    noise = torch.randn(40, 1, *gp.noise_shape(batch), generator=torch.Generator().manual_seed(0))
    variance = gp.condition(batch).prior_draws(noise)[:, 0, -50:].square().mean()
    assert_close(variance, gp.feature_covariances().sum(0).diagonal().mean(), atol=0, rtol=0.25)
