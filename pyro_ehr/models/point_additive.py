"""The additive expert of models saved in format 1: two ridge regressions whose weights are point estimates."""

import torch
from torch import Tensor, nn

from pyro_ehr.nn.ramps import Ramps
from pyro_ehr.nn.summaries import Inputs, Summaries


class PointAdditive(nn.Module):
    """It has the methods of `Additive` and no sites. One row is linear in the inputs and one is a sum of ramps."""

    SHARE, CONTEXT_GAIN = 0.6, 3.0
    LINEAR_PRECISION, RAMP_PRECISION = 60.0, 150.0

    def __init__(self, summaries: Summaries) -> None:
        super().__init__()
        self.ramps = Ramps(summaries)
        self.series = nn.Parameter(torch.zeros(summaries.channels * summaries.features, 2))
        self.context = nn.Parameter(torch.zeros(summaries.context_size))
        self.ramp_weights = nn.Parameter(torch.zeros(Ramps.COUNT * self.ramps.inputs, 2))

    def forward(self, inputs: Inputs, effects: None) -> Tensor:
        both = inputs.series.flatten(-2) @ self.series, self.ramps(inputs) @ self.ramp_weights
        steady, drifting = torch.stack(both, -4).unbind(-1)
        context = inputs.context @ self.context * self.CONTEXT_GAIN
        return steady + drifting * inputs.context[..., -1] + torch.stack([context, torch.zeros_like(context)])

    def log_prior(self) -> Tensor:
        linear = self.series.square().sum() + self.context.square().sum()
        return -(self.LINEAR_PRECISION * linear + self.RAMP_PRECISION * self.ramp_weights.square().sum()) / 2

    def sample_prior(self) -> None:
        pass

    def sample_posterior(self) -> None:
        pass

    def weigh(self, inputs: Inputs) -> Inputs:
        return inputs

    def centre(self, log_odds: Tensor) -> Tensor:
        return self.drawn(log_odds[..., None, :]).mean(-1)

    def drawn(self, log_odds: Tensor) -> Tensor:
        """Every pairing of a network with one of the two."""
        return torch.lerp(log_odds[..., :-2, None], log_odds[..., None, -2:], self.SHARE).flatten(-3)

    def initialise(self, sample: Inputs, measured: Tensor, information: Tensor) -> None:
        self.ramps.place(sample, measured)
