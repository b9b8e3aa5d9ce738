"""Small tools for writing a model's sample statements."""

from collections.abc import Callable
from typing import Any, NoReturn

import pyro
import pyro.distributions as dist
from torch import Tensor
from torch.distributions import biject_to, transform_to

from pyro_ehr.data.batch import Batch
from pyro_ehr.errors import SettingError


def predicting() -> bool:
    """Whether the model runs under `Predictive`, which masks every site. It then draws what it would observe."""
    return pyro.poutine.get_mask() is False


def unless_predicting(observed: Tensor | None) -> Tensor | None:
    """For a site's `obs`."""
    return None if predicting() else observed


class _OfThisBatch(dist.constraints.Constraint):
    def check(self, value: Tensor) -> Tensor:
        return value.isfinite()


@biject_to.register(_OfThisBatch)
@transform_to.register(_OfThisBatch)
def _refuse_autoguides(constraint: _OfThisBatch) -> NoReturn:
    raise SettingError(
        "an AutoGuide cannot hold this model's per-stay latents: it would keep one value for each place in a batch, "
        "whichever stay stood there, and none for a new stay. Call the model's own guide, and beside it "
        "AutoNormal(poutine.block(model, expose=[...])) for your global sites"
    )


class PerStay(dist.MaskedDistribution):
    """The distribution of a latent that each stay has. `mask` is false for a stay that has ended."""

    support = _OfThisBatch()

    def expand(self, batch_shape: Any, _instance: Any = None) -> PerStay:  # type: ignore[override]
        return self if tuple(batch_shape) == self.batch_shape else super().expand(batch_shape)


def lane_normal(mean: Tensor, scale: Tensor, valid: Tensor | bool) -> PerStay:
    """From [..., lane, stay, latent] to one event [lane, latent] for each stay."""
    return PerStay(unchecked_normal(mean.transpose(-3, -2), scale.transpose(-3, -2)).to_event(2), valid)


def unchecked_normal(mean: Tensor, scale: Tensor | float) -> dist.Normal:
    """Checking the arguments would wait for the GPU."""
    return dist.Normal(mean, scale, validate_args=False)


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
