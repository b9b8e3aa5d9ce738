"""Small tools for writing a model's sample statements."""

import math
from collections.abc import Callable
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_ehr.data.batch import Batch


def plate_shape() -> tuple[int, ...]:
    """The batch shape that the enclosing plates give a site."""
    sizes = {frame.dim: frame.size for frame in pyro.poutine.runtime.get_plates() if frame.dim is not None}
    return tuple(sizes.get(dim, 1) for dim in range(min(sizes), 0))


def per_stay(by_target: Tensor, batch: Batch) -> Tensor:
    """Sum [..., target] into [..., stay]."""
    total = by_target.new_zeros(*by_target.shape[:-1], len(batch))
    return total.index_add(-1, batch.targets // batch.values[0].numel(), by_target)


def remembered(batch: Batch, name: str, compute: Callable[[], Tensor]) -> Tensor:
    """`compute()`, taken from the batch's cache if it is there. What a trainable parameter reaches is never cached."""
    if batch.cache is not None and name in batch.cache:
        return batch.cache[name]
    result = compute()
    if batch.cache is not None and not result.requires_grad:
        batch.cache[name] = result
    return result


def unchecked_normal(mean: Tensor, scale: Tensor | float) -> dist.Normal:
    """Checking the arguments would wait for the GPU."""
    return dist.Normal(mean, scale, validate_args=False)


def normal_draw(mean: Tensor, scale: Tensor) -> Tensor:
    # `torch.normal` would wait for the GPU to check the scale.
    return torch.addcmul(mean, scale, mean.new_empty(mean.shape).normal_()).detach()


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


class AlreadyDrawn(Messenger):
    """Give sites, in turn, the values that were already drawn for them. An outer handler may still replace one."""

    def __init__(self, values: list[Tensor]) -> None:
        super().__init__()
        self.values, self.used = values, 0

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is None and self.used < len(self.values):
            msg["value"], msg["done"] = self.values[self.used], True
        self.used += 1
