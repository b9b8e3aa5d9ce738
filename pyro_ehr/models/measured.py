"""The Gaussian likelihood of a grid's measured cells."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_ehr.models.sites import normal_draw


class Measured(dist.TorchDistribution):
    """Normal(loc, scale) at the cells of [..., stay, lane, time, feature] where `weight` is 1, one event for each stay.

    It is `Normal(...).mask(...).to_event(3)`, in a third of the passes over the grid.
    """

    arg_constraints: dict = {}  # noqa: RUF012
    support = dist.constraints.independent(dist.constraints.real, 3)

    def __init__(self, loc: Tensor, scale: Tensor, weight: Tensor) -> None:
        self.loc, self.scale, self.weight = loc, scale, weight
        super().__init__(loc.shape[:-3], loc.shape[-3:], validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Measured":
        shape = *batch_shape, *self.event_shape
        return Measured(self.loc.expand(shape), self.scale.expand(shape), self.weight)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = *sample_shape, *self.loc.shape
        return normal_draw(self.loc.expand(shape), self.scale)

    def log_prob(self, value: Tensor) -> Tensor:
        return _MeasuredLogProb.apply(*torch.broadcast_tensors(self.loc, self.scale, self.weight, value))


class _MeasuredLogProb(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loc: Tensor, scale: Tensor, weight: Tensor, value: Tensor) -> Tensor:
        score = (loc - value).div_(scale)
        ctx.save_for_backward(score, scale, weight)
        surprise = scale.log().addcmul_(score, score, value=0.5).add_(math.log(2 * math.pi) / 2)
        return -surprise.mul_(weight).sum(-1).sum((-2, -1))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        score, scale, weight = ctx.saved_tensors
        shared = (weight / scale).mul_(gradient[..., None, None, None])
        of_value = score * shared
        return -of_value, (of_value * score).sub_(shared), None, of_value if ctx.needs_input_grad[3] else None
