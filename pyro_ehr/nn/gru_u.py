"""The VRNN's deterministic parts, on tensors [..., lane, stay, channel]. Equations are those of Jun et al. (2020).

`prepare` computes the terms that depend only on the data, for all steps at once.
"""

import torch
from torch import Tensor, nn

from pyro_ehr.nn.stacked import StackedLinear, affine


class OtherFeatures(StackedLinear):
    """Eq. 11: each feature as a linear function of the others."""

    off_diagonal: Tensor

    def __init__(self, lanes: int, features: int) -> None:
        super().__init__(lanes, features, features)
        self.register_buffer("off_diagonal", 1 - torch.eye(features), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return affine(self.bias, x, self.weight * self.off_diagonal)


class Filler(nn.Module):
    """Eqs. 8-13: fill the missing cells from the decoder's mean, its decay over time and the other features."""

    CHANNELS = 5

    def __init__(self, lanes: int, features: int) -> None:
        super().__init__()
        self.decay = StackedLinear(lanes, features, features)
        self.blend = StackedLinear(lanes, 2 * features, features)
        self.regression = OtherFeatures(lanes, features)
        # Eq. 12's 1x1 convolution from two channels. It starts close to passing c_t on.
        self.mix = nn.Parameter(torch.tensor([1.0, 0.0]) + 0.1 * torch.randn(lanes, self.CHANNELS, 2))
        self.shift = nn.Parameter(0.1 * torch.randn(lanes, self.CHANNELS, 1))

    def prepare(self, mask: Tensor, gaps: Tensor) -> Tensor:
        """1 - beta_t (eqs. 8-9), from the mask and the time gaps of eq. 2."""
        gamma = self.decay(gaps).relu().neg().exp()
        return self.blend(torch.cat([gamma, mask], -1)).neg().sigmoid()

    def forward(self, mean: Tensor, values: Tensor, missing: Tensor, trust: Tensor) -> Tensor:
        """x-hat of eq. 13. It uses c_t only at missing cells, where x-tilde is 0 and eq. 10 is `trust` * `mean`."""
        pair = torch.stack([trust * mean, self.regression(mean)], -3).flatten(-2)
        combined = affine(self.shift, self.mix, pair).amax(-2)
        return torch.addcmul(values, missing, combined.view(mean.shape))


class UncertaintyAttention(nn.Module):
    """Eq. 21: alpha = exp(-max(0, W u + b)), with W diagonal or full."""

    def __init__(self, lanes: int, features: int, full: bool) -> None:
        super().__init__()
        # A positive start keeps the rectifier open, so that every feature's weight gets a gradient.
        self.weight = nn.Parameter(0.5 * (torch.eye(features) if full else torch.ones(1, features)).repeat(lanes, 1, 1))
        self.bias, self.full = nn.Parameter(torch.full((lanes, 1, features), 0.01)), full

    def forward(self, uncertainty: Tensor) -> Tensor:
        return (affine if self.full else torch.addcmul)(self.bias, uncertainty, self.weight).relu().neg().exp()


class GRUCell(nn.Module):
    """Eqs. 16-19. With alpha among its inputs and the mask among those that it prepares, it is GRU-U."""

    def __init__(self, lanes: int, inputs: int, known: int, hidden: int) -> None:
        super().__init__()
        self.sizes = [2 * hidden, hidden]
        self.known = StackedLinear(lanes, known, 3 * hidden)
        shapes = [(inputs, 3 * hidden), (hidden, 2 * hidden), (hidden, hidden)]
        self.input, self.gates, self.candidate = (StackedLinear(lanes, *shape).weight for shape in shapes)

    def prepare(self, known: Tensor) -> Tensor:
        """V m_t + b of all three equations."""
        return self.known(known)

    def forward(self, inputs: Tensor, prepared: Tensor, hidden: Tensor) -> Tensor:
        gates, candidate = affine(prepared, inputs, self.input).split_with_sizes(self.sizes, -1)
        reset, update = affine(gates, hidden, self.gates).sigmoid().chunk(2, -1)  # eqs. 16-17
        candidate = affine(candidate, reset * hidden, self.candidate).tanh()  # eq. 18
        return torch.lerp(hidden, candidate, update)  # eq. 19
