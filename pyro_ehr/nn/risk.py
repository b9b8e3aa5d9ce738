"""The layers on either side of a sequence network: from `Inputs` to tokens, and from hidden states to scores."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pyro_ehr.nn.stacked import MemberLinear
from pyro_ehr.nn.summaries import Inputs


def keep_mask(shape: tuple[int, ...], rate: float, like: Tensor, seed: int) -> Tensor:
    """A dropout mask from a seed, so that model and guide can draw the same one."""
    return torch.from_numpy((np.random.default_rng(seed).random(shape) >= rate) / (1 - rate)).to(like)


class Embedding(nn.Module):
    """One token per step for each lane. In training each lane loses whole features of each stay at random."""

    def __init__(
        self, lanes: int, series: int, context: int, width: int, feature_dropout: float, gain: float = 1.0
    ) -> None:
        super().__init__()
        self.lanes, self.feature_dropout = lanes, feature_dropout
        self.series, self.context = MemberLinear(lanes, series, width, gain), MemberLinear(lanes, context, width)

    def forward(self, inputs: Inputs, seed: int | None) -> Tensor:
        """[lane, ..., stay, step, width]. Without a seed nothing is dropped."""
        series, context = inputs.series, inputs.context
        lanes_first = (self.lanes, *[1] * (series.dim() - 4), len(context))
        if seed is not None and self.training and self.feature_dropout:
            series = series * keep_mask((*lanes_first, 1, 1, series.shape[-1]), self.feature_dropout, series, seed)
        series = series.flatten(-2).expand(self.lanes, *inputs.series.shape[:-2], -1)
        added = self.context(context.expand(self.lanes, -1, -1, -1))
        # The context has few columns, so this factor gives each a wider prior than the many summaries.
        return self.series(series).add(added.view(*lanes_first, *added.shape[2:]), alpha=2)


class StepReadout(nn.Module):
    """score_t = w . [h_t, 1]. One `w` serves all steps, so it scores stays of any length."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.size = width + 1

    def forward(self, weights: Tensor, hidden: Tensor, static: Tensor) -> Tensor:
        """From `weights` [..., row, size] and `hidden` [..., row, stay, step, width] to [..., row, stay, step]."""
        return torch.einsum("...rw,...rstw->...rst", weights[..., :-1], hidden) + weights[..., -1, None, None]


class TriangularReadout(nn.Module):
    """MGP-MS's block-triangular layer: score_t = sum over s <= t of w_s . h_s + v . [static, 1]."""

    def __init__(self, width: int, steps: int, static: int) -> None:
        super().__init__()
        self.steps, self.width, self.size = steps, width, steps * width + static + 1

    def forward(self, weights: Tensor, hidden: Tensor, static: Tensor) -> Tensor:
        by_step, baseline = weights.split([self.steps * self.width, static.shape[-1] + 1], -1)
        by_step = by_step.unflatten(-1, (self.steps, self.width))[..., : hidden.shape[-2], :]
        running = torch.einsum("...rtw,...rstw->...rst", by_step, hidden).cumsum(-1)
        return running + (baseline @ F.pad(static, (0, 1), value=1.0).mT)[..., None]
