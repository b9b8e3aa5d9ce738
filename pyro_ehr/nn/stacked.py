"""Layers for several independent networks ("lanes") that run as one.

Directions and ensemble members share no weights. Stacking them costs their arithmetic, but not their calls.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# The stays that give batch norm its statistics: these, all (True), or none, which leaves it the running ones.
Alive = Tensor | bool | None


def affine(added: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """added + left @ right, with any axes before [lane, row, column]."""
    return torch.baddbmm(added, left, right) if left.dim() == right.dim() == 3 else left @ right + added


class StackedLinear(nn.Module):
    """On [..., lane, row, channel]."""

    def __init__(self, lanes: int, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(lanes, inputs, outputs).uniform_(-1, 1) * gain / max(inputs, 1) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(lanes, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return affine(self.bias, x, self.weight)


class MemberLinear(StackedLinear):
    """On [lane, ..., channel]."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(1, -2)).unflatten(1, x.shape[1:-1])


class StackedBatchNorm(nn.Module):
    """Batch norm on [..., lane, stay, channel] that leaves out the stays that have ended, and gives them 0."""

    # It runs once for each step, so a short memory would hold only the last steps.
    MOMENTUM = 0.005
    EPSILON = 1e-5
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, lanes: int, channels: int) -> None:
        super().__init__()
        size = lanes * channels
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        self.register_buffer("running_mean", torch.zeros(size))
        self.register_buffer("running_var", torch.ones(size))

    def forward(self, x: Tensor, alive: Alive) -> Tensor:
        by_stay = (x.index_select(-2, alive) if isinstance(alive, Tensor) else x).transpose(-3, -2)
        learned = self.running_mean, self.running_var, self.weight, self.bias
        training = self.training and alive is not None
        rows = F.batch_norm(by_stay.reshape(-1, len(self.weight)), *learned, training, self.MOMENTUM, self.EPSILON)
        result = rows.view(by_stay.shape).transpose(-3, -2)
        return torch.zeros_like(x).index_copy(-2, alive, result) if isinstance(alive, Tensor) else result
