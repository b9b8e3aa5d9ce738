"""The GP's marginal distribution of a stay's measurements, for an observed Pyro site."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_ehr.gp.solver import Solver


class Marginal(dist.TorchDistribution):
    """x ~ Normal(0, K), with one event [time, feature] for each stay. Only measured cells count in `log_prob`."""

    arg_constraints: dict = {}  # noqa: RUF012
    support = dist.constraints.independent(dist.constraints.real, 2)

    def __init__(self, solver: Solver, batch_shape: Any = None) -> None:
        self.solver, shape = solver, solver.batch.values.shape
        super().__init__(torch.Size(batch_shape or shape[:1]), shape[1:], validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Marginal:  # type: ignore[override]
        return Marginal(self.solver, batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.solver.given(value).log_likelihood().expand(self.batch_shape)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        """What a measurement would show in every cell."""
        gp, batch = self.solver.gp, self.solver.batch
        noise = batch.values.new_empty(*sample_shape, *self.batch_shape, *gp.noise_shape(batch)).normal_()
        process = self.solver.prior_draws(noise)
        return process + torch.randn_like(process) * gp.likelihood.noise.sqrt()
