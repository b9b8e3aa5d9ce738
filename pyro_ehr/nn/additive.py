"""Two additive models of the risk. They need few stays and err differently from the networks and from each other."""

import torch
from torch import Tensor, nn

from pyro_ehr.nn.summaries import Inputs, Summaries


class AdditiveRisk(nn.Module):
    """Ridge logistic regressions on the `Inputs`, with weights that drift with the log of time.

    One is linear in them. The other is a sum of ramps at each input's quantiles, so it can learn thresholds and no
    extreme value can sway it.
    """

    RAMPS = 5
    RAMP_WIDTH = 0.6
    LINEAR_PRECISION, RAMP_PRECISION = 60.0, 150.0
    # The context's few columns get a wider prior than the many summaries.
    CONTEXT_GAIN = 3.0
    slopes: Tensor
    offsets: Tensor
    centres: Tensor

    def __init__(self, summaries: Summaries) -> None:
        super().__init__()
        self.graded, features = summaries.graded, summaries.features
        ramped = self.graded * features + summaries.context_size
        self.series = nn.Parameter(torch.zeros(summaries.channels * features, 2))
        self.context = nn.Parameter(torch.zeros(summaries.context_size))
        self.ramps = nn.Parameter(torch.zeros(self.RAMPS * ramped, 2))
        self.register_buffer("slopes", torch.ones(ramped))
        self.register_buffer("offsets", torch.zeros(self.RAMPS, ramped))
        self.register_buffer("centres", torch.zeros(self.RAMPS * ramped))

    def forward(self, inputs: Inputs) -> Tensor:
        """[..., 2, stay, step] the two models' log odds, less those of the event rate."""
        ramped = _times(self._ramps(self._columns(inputs)), self.ramps) - self.centres @ self.ramps
        steady, drifting = torch.stack([_times(inputs.series.flatten(-2), self.series), ramped], -4).unbind(-1)
        context = inputs.context @ self.context * self.CONTEXT_GAIN
        return steady + drifting * inputs.context[..., -1] + torch.stack([context, torch.zeros_like(context)])

    def pooled(self, rows: Tensor) -> Tensor:
        """From log odds [..., draw, row], with these models' rows last, to draws of every pairing with a network."""
        return (0.4 * rows[..., :-2, None] + 0.6 * rows[..., None, -2:]).flatten(-3)

    def log_prior(self) -> Tensor:
        linear = self.series.square().sum() + self.context.square().sum()
        return -(self.LINEAR_PRECISION * linear + self.RAMP_PRECISION * self.ramps.square().sum()) / 2

    @torch.no_grad()
    def place_ramps(self, sample: Inputs) -> None:
        """From a `sample` of steps, [step, channel, feature] and [step, channel]."""
        columns = self._columns(sample)
        middles = ((torch.arange(self.RAMPS) + 0.5) / self.RAMPS * len(columns)).long()
        self.slopes.copy_(2 / self.RAMP_WIDTH / (columns.std(0, correction=0) + 0.02))
        self.offsets.copy_(-columns.sort(0).values[middles] * self.slopes)
        self.centres.copy_(self._ramps(columns).mean(0))

    def _columns(self, inputs: Inputs) -> Tensor:
        graded = inputs.series[..., -self.graded :, :].flatten(-2)
        return torch.cat([graded, inputs.context.expand(*graded.shape[:-1], -1)], -1)

    def _ramps(self, columns: Tensor) -> Tensor:
        return ((columns * self.slopes).unsqueeze(-2) + self.offsets).clamp_(-1, 1).flatten(-2)


def _times(inputs: Tensor, weights: Tensor) -> Tensor:
    """`inputs @ weights` for very few columns. In this layout a CPU finds their gradient eight times as fast."""
    return nn.functional.linear(inputs, weights.T.contiguous())
