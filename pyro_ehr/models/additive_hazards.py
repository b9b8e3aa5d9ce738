"""The additive expert for outcomes in time."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn

from pyro_ehr.data.schema import Schema
from pyro_ehr.models.additive import Additive, weighed
from pyro_ehr.models.settings import Settings
from pyro_ehr.nn.summaries import Inputs, Summaries
from pyro_ehr.outcomes import Hazard


class AdditiveHazards(nn.Module):
    """An `Additive` for each kind of event, on the same columns. Its weights drift with the time ahead."""

    def __init__(self, summaries: Summaries, schema: Schema, settings: Settings) -> None:
        super().__init__()
        self.by_kind = nn.ModuleList(Additive(summaries, schema, settings, kind) for kind in schema.onsets)
        self._events = list(schema.onsets.values())

    def __iter__(self) -> Iterator[Additive]:
        return cast(Iterator[Additive], iter(self.by_kind))

    def forward(self, inputs: Inputs, effects: Tensor) -> Tensor:
        """From `effects` [..., kind, weight] to each kind's two scores of `Hazard`, as [..., 2 * kind, stay, step]."""
        columns = next(iter(self)).columns(inputs)
        return torch.cat([one.parts(columns, own) for one, own in zip(self, effects.unbind(-2), strict=True)], -3)

    def log_prior(self) -> Tensor:
        return torch.stack([one.log_prior() for one in self]).sum()

    def sample_prior(self) -> Tensor:
        return torch.stack(torch.broadcast_tensors(*(one.sample_prior() for one in self)), -2)

    def sample_posterior(self) -> None:
        for one in self:
            one.sample_posterior()

    def weigh(self, inputs: Inputs) -> Inputs:
        return weighed(inputs, torch.stack([one.log_factors for one in self]).amax(0))

    def initialise(self, sample: Inputs, measured: Tensor, shares: Tensor, hazard: Hazard) -> None:
        """From a `sample` of steps, each of which stands for its share of the time at risk."""
        spread = (hazard.ahead_weights @ hazard.distances.square()).sqrt()
        for one, events in zip(self, self._events, strict=True):
            one.initialise(sample, measured, shares * events, either_side(torch.zeros_like(shares), spread))


def either_side(mean: Tensor, spread: Tensor) -> Tensor:
    """One drift for each row that stands for several: they take turns, so that many rows have the right moments."""
    return mean + spread * (torch.arange(len(mean), device=mean.device) % 2 * 2 - 1)
