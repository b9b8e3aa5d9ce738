"""Soft thresholds from each input's 5th percentile to its 95th. No extreme value can sway one."""

import torch
from torch import Tensor, nn

from pyro_ehr.nn.summaries import Inputs, Summaries


class Ramps(nn.Module):
    """`COUNT` centred ramps for each level and habit of each feature, and for each column of the context."""

    COUNT = 5
    # In standard deviations of the input.
    WIDTH = 0.6
    slopes: Tensor
    offsets: Tensor
    centres: Tensor

    def __init__(self, summaries: Summaries) -> None:
        super().__init__()
        self.graded = summaries.graded
        self.inputs = self.graded * summaries.features + summaries.context_size
        self.register_buffer("slopes", torch.ones(self.inputs))
        self.register_buffer("offsets", torch.zeros(self.COUNT, self.inputs))
        self.register_buffer("centres", torch.zeros(self.COUNT * self.inputs))

    def forward(self, inputs: Inputs) -> Tensor:
        """[..., stay, step, ramp * input]."""
        return self._uncentred(self._columns(inputs)).sub_(self.centres)

    @torch.no_grad()
    def place(self, sample: Inputs, measured: Tensor) -> None:
        """From a `sample` of steps. Only those where a feature was `measured` [step, feature] show its range."""
        columns = self._columns(sample)
        shown = torch.cat([measured.repeat(1, self.graded), torch.ones_like(sample.context, dtype=torch.bool)], -1)
        ordered, count = columns.masked_fill(~shown, torch.nan).sort(0).values, shown.sum(0)
        spread = (ordered - ordered.nanmean(0)).square().nanmean(0).sqrt().nan_to_num()
        middles = (torch.special.ndtr(torch.linspace(-1.65, 1.65, self.COUNT))[:, None] * count).long()
        # A line already says all that there is to say of a yes or no.
        graded = (ordered.diff(dim=0) > 0).sum(0) > 1
        self.slopes.copy_(2 / self.WIDTH / (spread + 0.02) * graded)
        self.offsets.copy_(-ordered.gather(0, middles).nan_to_num() * self.slopes)
        self.centres.copy_(self._uncentred(columns).mean(0))

    def _columns(self, inputs: Inputs) -> Tensor:
        graded = inputs.series[..., -self.graded :, :].flatten(-2)
        return torch.cat([graded, inputs.context.expand(*graded.shape[:-1], -1)], -1)

    def _uncentred(self, columns: Tensor) -> Tensor:
        return ((columns * self.slopes).unsqueeze(-2) + self.offsets).clamp_(-1, 1).flatten(-2)
