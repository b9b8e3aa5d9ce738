"""Small tools for writing a model's sample statements."""

from collections.abc import Callable

import pyro
import pyro.distributions as dist
import torch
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
