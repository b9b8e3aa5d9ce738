"""The posterior of many standard normal weights, of which the data pin down only some directions."""

import math
from functools import cached_property
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Independent, Normal, register_kl


class Precision:
    """P = I + diag(`rest`) + `factor` factor', with `factor` [weight, rank]. No step costs over weight * rank^2."""

    def __init__(self, factor: Tensor, rest: Tensor, scale: Tensor) -> None:
        """`factor` and `rest` are the information on `scale` times the weights, and so do not change with the prior."""
        self._factor, self._scale, self.diagonal = factor, scale, 1 + rest * scale.square()

    @cached_property
    def thin(self) -> Tensor:
        """B, with P = D^1/2 (I + B B') D^1/2."""
        return self._factor * (self._scale * self.diagonal.rsqrt())[:, None]

    @cached_property
    def identity(self) -> Tensor:
        return torch.eye(self._factor.shape[1], dtype=self._factor.dtype, device=self._factor.device)

    @cached_property
    def core(self) -> Tensor:
        """L, with L L' = I + B' B."""
        return torch.linalg.cholesky_ex(self.identity + self.thin.mT @ self.thin).L

    @cached_property
    def _shrinking(self) -> Tensor:
        """M, with R = D^-1/2 (I - B M B') and R R' = P^-1 (Andrews, 1968)."""
        solve = torch.linalg.solve_triangular
        return solve(self.core.mT, solve(self.core + self.identity, self.identity, upper=False), upper=True)

    def colour(self, noise: Tensor) -> Tensor:
        """R noise, for [..., weight]."""
        return (noise - noise @ self.thin @ self._shrinking.mT @ self.thin.mT) * self.diagonal.rsqrt()

    def whiten(self, values: Tensor) -> Tensor:
        """The inverse of `colour`, R' P values."""
        scaled = values * self.diagonal.sqrt()
        scaled = scaled + scaled @ self.thin @ self.thin.mT
        return scaled - scaled @ self.thin @ self._shrinking @ self.thin.mT

    def variances(self) -> Tensor:
        explained = torch.linalg.solve_triangular(self.core, self.thin.mT, upper=False).square().sum(0)
        return (1 - explained) / self.diagonal

    def log_determinant(self) -> Tensor:
        return self.diagonal.log().sum() + 2 * self.core.diagonal().log().sum()


class InformedNormal(dist.TorchDistribution):
    """Normal(R `whitened_mean`, P^-1): the prior, less what the data say.

    `LowRankMultivariateNormal` adds a low rank to a diagonal covariance, and so cannot hold this.
    """

    arg_constraints: dict = {}  # noqa: RUF012
    support = dist.constraints.real_vector
    has_rsample = True

    def __init__(self, whitened_mean: Tensor, precision: Precision, batch_shape: Any = ()) -> None:
        self.whitened_mean, self.precision = whitened_mean, precision
        super().__init__(torch.Size(batch_shape), whitened_mean.shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.precision.colour(self.whitened_mean)

    def expand(self, batch_shape: Any, _instance: Any = None) -> InformedNormal:  # type: ignore[override]
        return InformedNormal(self.whitened_mean, self.precision, batch_shape)

    def from_noise(self, noise: Tensor) -> Tensor:
        return self.precision.colour(self.whitened_mean + noise)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.from_noise(self.whitened_mean.new_empty(self.shape(torch.Size(sample_shape))).normal_())

    def log_prob(self, value: Tensor) -> Tensor:
        noise = self.precision.whiten(value) - self.whitened_mean
        return (self.precision.log_determinant() - (noise.square() + math.log(2 * math.pi)).sum(-1)) / 2


@register_kl(InformedNormal, Independent)
def _divergence(q: InformedNormal, p: Independent) -> Tensor:
    if type(p.base_dist) not in (Normal, dist.Normal):
        raise NotImplementedError
    loc, scale = p.base_dist.loc, p.base_dist.scale
    squares = (q.precision.variances() + (q.mean - loc).square()) / scale.square()
    return ((squares - 1 + 2 * scale.log()).sum(-1) + q.precision.log_determinant()) / 2
