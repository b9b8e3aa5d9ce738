"""Layers for several independent networks ("lanes") that run as one, on tensors [lane, ..., channel].

Directions and ensemble members share no weights. Stacking them costs their arithmetic, but not their calls.
See `tape` for the methods named `backward`.
"""

import torch
from torch import Tensor, nn

from pyro_ehr.nn.tape import Tape, batch_norm_gradient

# The stays that give batch norm its statistics: these, all (True), or none, which leaves it the running ones.
Alive = Tensor | bool | None


class StackedLinear(nn.Module):
    def __init__(self, lanes: int, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(lanes, inputs, outputs).uniform_(-1, 1) * gain / max(inputs, 1) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(lanes, 1, outputs))

    def forward(self, x: Tensor, tape: Tape | None = None) -> Tensor:
        if tape:
            tape.save(x)
        if x.dim() == 3:
            return torch.baddbmm(self.bias, x, self.weight)
        return torch.baddbmm(self.bias, x.flatten(1, -2), self.weight).view(*x.shape[:-1], -1)

    def backward(self, gradient: Tensor, tape: Tape) -> Tensor:
        tape.add(self.bias, gradient)
        return tape.through(self.weight, tape.take(), gradient)


class StackedBatchNorm(nn.Module):
    """Batch norm on [lane, stay, channel] whose statistics leave out the stays that have ended."""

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

    def forward(self, x: Tensor, alive: Alive, tape: Tape | None = None) -> Tensor:
        rows, weight, statistics = _rows(x, alive), self.weight, (self.running_mean, self.running_var)
        training = self.training and alive is not None
        result, *used = torch.native_batch_norm(
            rows, weight, self.bias, *statistics, training, self.MOMENTUM, self.EPSILON
        )
        if tape:
            # In training the running statistics play no part, and otherwise a later step may change them.
            tape.save(
                (alive, (rows, weight, *(statistics if training else map(torch.clone, statistics)), *used, training))
            )
        return _lanes(result, alive, x)

    def backward(self, gradient: Tensor, tape: Tape) -> Tensor:
        alive, saved = tape.take()
        of_rows, of_weight, of_bias = batch_norm_gradient(_rows(gradient, alive), *saved, self.EPSILON, [True] * 3)
        tape.add(self.weight, of_weight)
        tape.add(self.bias, of_bias)
        return _lanes(of_rows, alive, gradient)


def _rows(lanes: Tensor, alive: Alive) -> Tensor:
    rows = lanes.transpose(0, 1).flatten(1)
    return rows.index_select(0, alive) if isinstance(alive, Tensor) else rows


def _lanes(rows: Tensor, alive: Alive, like: Tensor) -> Tensor:
    lanes, stays, _ = like.shape
    if isinstance(alive, Tensor):
        rows = rows.new_zeros(stays, rows.shape[1]).index_copy(0, alive, rows)
    return rows.view(stays, lanes, -1).transpose(0, 1)
