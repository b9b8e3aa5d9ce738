"""The VRNN's deterministic parts, on tensors [lane, stay, channel]. Equations are those of Jun et al. (2020).

`prepare` computes, for all steps at once, the terms that depend only on the data. See `tape` for `backward`.
"""

import torch
from torch import Tensor, nn

from pyro_ehr.nn.activations import tanh
from pyro_ehr.nn.stacked import StackedLinear
from pyro_ehr.nn.tape import Tape, relu_gradient, sigmoid_gradient, tanh_gradient


class OtherFeatures(StackedLinear):
    """Eq. 11: each feature as a linear function of the others."""

    off_diagonal: Tensor

    def __init__(self, lanes: int, features: int) -> None:
        super().__init__(lanes, features, features)
        self.register_buffer("off_diagonal", 1 - torch.eye(features), persistent=False)

    def forward(self, x: Tensor, tape: Tape | None = None) -> Tensor:
        weight = self.weight * self.off_diagonal
        if tape:
            tape.save((x, weight))
        return torch.baddbmm(self.bias, x, weight)

    def backward(self, gradient: Tensor, tape: Tape) -> Tensor:
        x, weight = tape.take()
        tape.add(self.bias, gradient)
        tape.add_product(self.weight, x.mT, gradient).mul_(self.off_diagonal)
        return torch.bmm(gradient, weight.mT)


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

    def forward(self, mean: Tensor, values: Tensor, missing: Tensor, trust: Tensor, tape: Tape | None = None) -> Tensor:
        """x-hat of eq. 13. It uses c_t only at missing cells, where x-tilde is 0 and eq. 10 is `trust` * `mean`."""
        others = self.regression(mean, tape) if tape else self.regression(mean)
        pair = torch.stack([trust * mean, others], 1).flatten(2)
        channels = torch.baddbmm(self.shift, self.mix, pair)
        combined = channels.amax(1, keepdim=True)
        if tape:
            tape.save((mean, missing, trust, pair, channels.sub_(combined).sign_().add_(1)))
        return torch.addcmul(values, missing, combined.view(mean.shape))

    def backward(self, gradient: Tensor, tape: Tape) -> tuple[Tensor, Tensor]:
        """The gradients of `mean` and `trust`."""
        mean, missing, trust, pair, chosen = tape.take()
        of_channels = chosen * (gradient * missing).view(len(mean), 1, -1)
        tape.add(self.shift, of_channels.sum(2, keepdim=True))
        tape.add_product(self.mix, of_channels, pair.mT)
        of_own, of_others = torch.bmm(self.mix.mT, of_channels).view(len(mean), 2, *mean.shape[1:]).unbind(1)
        return self.regression.backward(of_others, tape).addcmul_(of_own, trust), of_own * mean


class UncertaintyAttention(nn.Module):
    """Eq. 21: alpha = exp(-max(0, W u + b)), with W diagonal or full."""

    def __init__(self, lanes: int, features: int, full: bool) -> None:
        super().__init__()
        # A positive start keeps the rectifier open, so that every feature's weight gets a gradient.
        self.weight = nn.Parameter(0.5 * (torch.eye(features) if full else torch.ones(1, features)).repeat(lanes, 1, 1))
        self.bias, self.full = nn.Parameter(torch.full((lanes, 1, features), 0.01)), full

    def forward(self, uncertainty: Tensor, tape: Tape | None = None) -> Tensor:
        affine = (torch.baddbmm if self.full else torch.addcmul)(self.bias, uncertainty, self.weight)
        attention = affine.relu().neg().exp()
        if tape:
            tape.save((uncertainty, affine, attention))
        return attention

    def backward(self, gradient: Tensor, tape: Tape) -> Tensor:
        uncertainty, affine, attention = tape.take()
        gradient = relu_gradient(gradient * attention, affine, 0).neg_()
        tape.add(self.bias, gradient)
        if self.full:
            return tape.through(self.weight, uncertainty, gradient)
        tape.add(self.weight, gradient * uncertainty)
        return gradient * self.weight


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

    def forward(self, inputs: Tensor, prepared: Tensor, hidden: Tensor, tape: Tape | None = None) -> Tensor:
        gates, candidate = torch.baddbmm(prepared, inputs, self.input).split_with_sizes(self.sizes, -1)
        gates = torch.baddbmm(gates, hidden, self.gates).sigmoid_()
        reset, update = gates.chunk(2, -1)
        kept = reset * hidden
        candidate = tanh(torch.baddbmm(candidate, kept, self.candidate))
        if tape:
            tape.save((inputs, hidden, gates, reset, update, kept, candidate))
        return torch.lerp(hidden, candidate, update)

    def backward(self, gradient: Tensor, tape: Tape) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of `inputs`, `prepared` and `hidden`."""
        inputs, hidden, gates, reset, update, kept, candidate = tape.take()
        updated = gradient * update
        of_candidate = tanh_gradient(updated, candidate)
        of_kept = tape.through(self.candidate, kept, of_candidate)
        of_gates = sigmoid_gradient(torch.cat([of_kept * hidden, (candidate - hidden).mul_(gradient)], -1), gates)
        of_hidden = tape.through(self.gates, hidden, of_gates).addcmul_(of_kept, reset).add_(gradient).sub_(updated)
        of_prepared = torch.cat([of_gates, of_candidate], -1)
        return tape.through(self.input, inputs, of_prepared), of_prepared, of_hidden
