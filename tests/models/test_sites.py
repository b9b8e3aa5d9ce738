"""The quick distributions give what Pyro's own give."""

import pyro.distributions as dist
import torch
from torch.distributions import kl_divergence
from torch.testing import assert_close

from pyro_ehr.models.measured import Measured
from pyro_ehr.models.step_normal import Steps


def gaussian(*shape):
    return torch.randn(shape, requires_grad=True), (torch.rand(shape) + 0.5).requires_grad_()


def test_measured_is_a_masked_normal():
    (mean, scale), value, mask = gaussian(3, 2, 5, 4), torch.randn(2, 3, 1, 5, 4), torch.rand(3, 1, 5, 4) < 0.5
    inputs, results = (mean, scale, value.requires_grad_()), []
    for distribution in (Measured(mean, scale, mask.float()), dist.Normal(mean, scale).mask(mask).to_event(3)):
        log_prob = distribution.expand((2, 3)).log_prob(value)
        results.append([log_prob, *torch.autograd.grad(log_prob.square().sum(), inputs)])
    assert_close(*results, atol=1e-3, rtol=1e-4)
    assert_close(Measured(mean, scale, mask.float()).sample((4000,)).std(0), scale.detach(), atol=0, rtol=0.08)


def test_each_steps_site_is_its_own_normal_at_any_value():
    drawn = list(torch.randn(5, 3, 2, 4))
    parameters = [gaussian(3, 2, 5, 4) for _ in range(3)]
    q, *priors = (Steps(*part, drawn=drawn).sites() for part in parameters)

    def plain(which, step):
        return dist.Normal(*(part[:, :, step] for part in parameters[which])).to_event(2)

    for step in range(5):
        for value in (drawn[step], drawn[step - 1]):
            assert_close(q[step].log_prob(value), plain(0, step).log_prob(value))
        for which, p in enumerate(priors, 1):
            for other in (step, step - 1):
                assert_close(kl_divergence(q[step], p[other]), kl_divergence(plain(0, step), plain(which, other)))
    assert q[0].expand((7, 3)).log_prob(drawn[0]).shape == (7, 3)
