"""The networks that give the VRNN's Gaussians."""

from itertools import zip_longest

from torch import Tensor, nn

from pyro_ehr.nn.stacked import Alive, StackedBatchNorm, StackedLinear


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

    def forward(self, x: Tensor, alive: Alive = None) -> tuple[Tensor, Tensor]:
        """All are [..., lane, stay, channel]."""
        for layer, norm in zip_longest(self.hidden, self.norms):
            x = (norm(layer(x), alive) if norm else layer(x)).relu()
        mean, log_scale = self.output(x).chunk(2, -1)
        return mean, log_scale.contiguous().exp() + self.floor
