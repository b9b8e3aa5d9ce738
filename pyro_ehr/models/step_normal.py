"""One Gaussian site for each step, whose densities are all found at once."""

from functools import cached_property
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import kl_divergence, register_kl

from pyro_ehr.models.sites import unchecked_normal


class Steps:
    """The Gaussians [..., stay, lane, time, latent] of steps that are already taken, and the values `drawn` for them.

    Pyro scores sites one by one, and at this size its many small operations would cost a third of a training step.
    """

    def __init__(self, mean: Tensor, scale: Tensor, *, drawn: list[Tensor]) -> None:
        self.normal, self.drawn = unchecked_normal(mean, scale), list(drawn)
        self._divergences: tuple[Steps, tuple[Tensor, ...]] | None = None

    def sites(self) -> list["StepNormal"]:
        parts = zip(self.normal.loc.unbind(-2), self.normal.scale.unbind(-2), strict=True)
        return [StepNormal(self, step, *part) for step, part in enumerate(parts)]

    @cached_property
    def log_probs(self) -> tuple[Tensor, ...]:
        return _by_step(self.normal.log_prob(torch.stack(torch.broadcast_tensors(*self.drawn), -2)))

    def divergences(self, other: "Steps") -> tuple[Tensor, ...]:
        if self._divergences is None or self._divergences[0] is not other:
            self._divergences = other, _by_step(kl_divergence(self.normal, other.normal))
        return self._divergences[1]


class StepNormal(dist.Independent):
    """`Normal(mean, scale).to_event(2)` for one of `steps`."""

    def __init__(self, steps: Steps, step: int, mean: Tensor, scale: Tensor) -> None:
        super().__init__(unchecked_normal(mean, scale), 2, validate_args=False)
        self.steps, self.step = steps, step

    def plain(self) -> dist.Independent:
        return self.base_dist.to_event(2)

    def expand(self, batch_shape: Any, _instance: Any = None) -> dist.Independent:
        return self if tuple(batch_shape) == self.batch_shape else self.plain().expand(batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        is_drawn = value is self.steps.drawn[self.step]
        return self.steps.log_probs[self.step] if is_drawn else super().log_prob(value)


@register_kl(StepNormal, StepNormal)
def _divergence(q: StepNormal, p: StepNormal) -> Tensor:
    if q.step == p.step and len(q.steps.drawn) == len(p.steps.drawn):
        return q.steps.divergences(p.steps)[q.step]
    return kl_divergence(q.plain(), p.plain())


def _by_step(terms: Tensor) -> tuple[Tensor, ...]:
    return terms.sum(-1).sum(-2).unbind(-1)
