"""The networks that give the VRNN's Gaussians. See `tape` for `backward`."""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from pyro_ehr.nn.stacked import Alive, StackedBatchNorm, StackedLinear
from pyro_ehr.nn.tape import Tape, relu_gradient


class GaussianNet(nn.Module):
    """One conditional of the VRNN: ReLU layers, then the mean and standard deviation of a diagonal Gaussian."""

    def __init__(
        self, lanes: int, inputs: int, layers: tuple[int, ...], outputs: int, batch_norm: bool, floor: float = 0.01
    ) -> None:
        super().__init__()
        sizes, self.floor = (inputs, *layers), floor
        self.hidden = nn.ModuleList(StackedLinear(lanes, *sizes[i : i + 2]) for i in range(len(layers)))
        self.norms = nn.ModuleList(StackedBatchNorm(lanes, size) for size in layers if batch_norm)
        self.output = StackedLinear(lanes, sizes[-1], 2 * outputs, gain=0.3)

    def forward(self, x: Tensor, alive: Alive = None, tape: Tape | None = None) -> tuple[Tensor, Tensor]:
        taped = [tape] if tape else []
        for layer, norm in zip_longest(self.hidden, self.norms):
            x = layer(x, *taped)
            x = (norm(x, alive, *taped) if norm else x).relu()
            if tape:
                tape.save(x)
        mean, log_scale = self.output(x, *taped).chunk(2, -1)
        excess = log_scale.contiguous().exp()
        if tape:
            tape.save(excess)
        return mean, excess + self.floor

    def backward(self, of_mean: Tensor, of_scale: Tensor, tape: Tape) -> Tensor:
        gradient = self.output.backward(torch.cat([of_mean, of_scale * tape.take()], -1), tape)
        layers: list[Any] = list(zip_longest(self.hidden, self.norms))
        for layer, norm in reversed(layers):
            gradient = relu_gradient(gradient, tape.take(), 0)
            gradient = layer.backward(norm.backward(gradient, tape) if norm else gradient, tape)
        return gradient
