"""`InformedNormal` is the dense Gaussian that it stands for."""

import pyro.distributions as dist
import pytest
import torch
from torch.distributions import MultivariateNormal, kl_divergence
from torch.testing import assert_close

from pyro_ehr.models.informed_normal import InformedNormal, Precision

SIZE = 7


@pytest.fixture(params=[(1, 1.0), (3, 30.0), (SIZE, 1.0), (3, 0.0)], ids=str)
def both(request):
    """For a rank, and a size of the information."""
    rank, size = request.param
    factor, (rest, scale, mean) = size * torch.randn(SIZE, rank).double(), torch.rand(3, SIZE).double()
    information = scale[:, None] * (factor @ factor.T + size * rest.diag()) * scale
    found = InformedNormal(3 * mean - 1, Precision(factor, size * rest, scale))
    return found, MultivariateNormal(found.mean, precision_matrix=torch.eye(SIZE) + information)


def test_the_density(both):
    found, dense = both
    values = torch.randn(4, 2, SIZE).double()
    assert_close(found.log_prob(values), dense.log_prob(values))
    assert_close(found.precision.variances(), dense.variance)


def test_draws_have_the_mean_and_the_covariance(both):
    found, dense = both
    root = found.from_noise(torch.eye(SIZE).double()) - dense.mean
    assert_close(root.T @ root, dense.covariance_matrix)
    draws = found.expand([2]).rsample([10_000])
    assert draws.shape == (10_000, 2, SIZE)
    standard = torch.linalg.solve(dense.scale_tril, (draws - dense.mean).mT).permute(2, 1, 0).flatten(0, 1)
    assert_close(standard @ standard.T / 10_000, torch.eye(2 * SIZE).double(), atol=0.06, rtol=0)


def test_the_divergence_from_a_diagonal_prior(both):
    found, dense = both
    loc, scale = torch.randn(3, SIZE).double(), 0.5 + torch.rand(3, SIZE).double()
    expected = kl_divergence(dense, MultivariateNormal(loc, scale_tril=scale.diag_embed()))
    assert_close(kl_divergence(found.expand([3]), dist.Normal(loc, scale).to_event(1)), expected)
    # Pyro then estimates it from a draw.
    with pytest.raises(NotImplementedError):
        kl_divergence(found, dist.Laplace(loc, scale).to_event(1))
