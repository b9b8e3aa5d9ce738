import torch
from torch.distributions import Normal
from torch.testing import assert_close

from pyro_ehr.nn.quantiles import KNOTS, gaussian_knots, log_density, pinball_loss, pinball_surprise, value_at

SKEWED = torch.linspace(-2, 1, KNOTS, dtype=torch.float64).exp()
STANDARD = Normal(0.0, 1.0)


def test_gaussian_knots_are_that_gaussian_also_past_the_outer_ones():
    mean, scale, scores = torch.tensor([1.0]), torch.tensor([2.0]), torch.linspace(-6, 6, 41)
    knots, values = gaussian_knots(mean, scale), mean + scale * scores
    assert_close(value_at(knots, scores[None])[0], values)
    assert_close(log_density(knots.expand(41, -1), values), Normal(mean, scale).log_prob(values), atol=1e-4, rtol=0)


def test_the_density_integrates_to_the_quantiles_levels():
    values = torch.linspace(-1, 10, 110_001, dtype=torch.float64)
    mass = torch.cumulative_trapezoid(log_density(SKEWED.expand(len(values), -1), values).exp(), values)
    scores = torch.linspace(-4, 4, 30, dtype=torch.float64)
    quantiles = value_at(SKEWED[None], scores[None])[0]
    assert_close(mass[torch.searchsorted(values, quantiles) - 1], STANDARD.cdf(scores), atol=3e-4, rtol=0)


def test_the_loss_is_least_at_the_true_knots():
    scores = STANDARD.icdf((torch.arange(20_000, dtype=torch.float64) + 0.5) / 20_000)
    sample, knots = value_at(SKEWED[None], scores[None])[0], SKEWED.clone().requires_grad_()
    least = pinball_loss(knots, sample).mean()
    assert torch.autograd.grad(least, knots)[0].abs().max() < 1e-4
    for change in 0.02 * torch.cat([torch.eye(KNOTS), -torch.eye(KNOTS)]):
        assert pinball_loss(SKEWED + change, sample).mean() > least


def test_tied_knots_give_a_finite_density():
    assert log_density(torch.zeros(2, KNOTS), torch.tensor([0.0, 1.0])).isfinite().all()


def test_the_surprise_is_least_near_the_true_scale():
    sample, scales = 2 * STANDARD.icdf((torch.arange(2000) + 0.5) / 2000), torch.linspace(1, 4, 61)
    knots = gaussian_knots(torch.tensor(0.0), torch.tensor(2.0))
    assert abs(scales[pinball_surprise(knots, sample, scales[:, None]).mean(1).argmin()] - 2) < 0.1
