"""What both solvers offer: the GP conditioned on a batch of stays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyro_ehr.data.batch import Batch

if TYPE_CHECKING:
    from pyro_ehr.gp.process import MultitaskGP


class Solver(ABC):
    """For measurement a of feature d_a at time t_a, with components (B, k):

        K[a, b]      = sum of B[d_a, d_b] k(t_a, t_b) + [a = b] noise[d_a]
        C[(t, d), a] = sum of B[d, d_a] k(t, t_a)
        grid | data  ~ Normal(C K^-1 y, prior - C K^-1 C')

    With `causal`, step t is conditioned on the measurements up to t; otherwise on the whole record.
    Empty and hidden slots get an identity row in K and a zero residual, so they change nothing.
    """

    def __init__(self, gp: MultitaskGP, batch: Batch) -> None:
        self.gp, self.batch, self.rows = gp, batch, batch.rows
        # All [stay, row, slot].
        self._cell = self.rows.cell.clamp(min=0)
        self.present = self._at_slots(batch.mask) & (self.rows.cell >= 0)
        self.feature = self._cell % gp.features
        self.value = (self._at_slots(batch.values) if self.rows.value is None else self.rows.value) * self.present
        self.noise = torch.where(self.present, gp.likelihood.noise[self.feature], 1.0)

    @property
    def state(self) -> Any:
        """What lets a later batch go on from this one, if the solver has such a thing."""
        return None

    def given(self, values: Tensor) -> Solver:
        """The GP conditioned on `values` [stay, time, feature] in the place of the batch's."""
        if values is self.batch.values:
            return self
        rows = self.rows
        if rows.value is not None:
            # Measurements at their own times move with their step's mean.
            rows = replace(rows, value=rows.value + self._at_slots(values - self.batch.values))
        return self.gp.condition(replace(self.batch, values=values, rows=rows))

    def fixed(self, mean: Tensor, causal: bool) -> Tensor:
        """A posterior `mean` or draw with its gradient to the measurements, and none to the kernels."""
        if not self.value.requires_grad:
            return mean.detach()
        # The mean is linear in the measurements, so this adds 0.
        return mean.detach() + self._mean_given((self.value - self.value.detach())[..., None], causal)[..., 0]

    @abstractmethod
    def log_likelihood(self) -> Tensor:
        """[stay] log p(measurements)."""

    @abstractmethod
    def mean(self, causal: bool) -> Tensor:
        """[stay, time, feature] the posterior mean of the noise-free process at each step's end."""

    @abstractmethod
    def variance(self, causal: bool) -> Tensor:
        """[stay, time, feature] its posterior variance."""

    @abstractmethod
    def _mean_given(self, values: Tensor, causal: bool) -> Tensor:
        """C K^-1 values: from [stay, row, slot, draw] to [stay, time, feature, draw]."""

    @abstractmethod
    def _prior_paths(self, noise: Tensor) -> Tensor:
        """From standard normal [stay, row, state, draw] to the process at each row, [stay, row, feature, draw]."""

    def draws(self, noise: Tensor, causal: bool) -> Tensor:
        """Posterior draws [..., stay, time, feature] from standard normal `noise` [..., stay, *gp.noise_shape].

        Matheron's rule: a prior path, plus the posterior mean of what the data differ from that path's measurements by.
        """
        return _draws_first(self._drawn(_draws_last(noise), self.value, causal), noise)

    def _drawn(self, noise: Tensor, values: Tensor, causal: bool) -> Tensor:
        slots = self.value.shape[-1]
        paths = self._prior_paths(noise[:, :, slots:])
        simulated = paths.gather(2, self.feature[..., None].expand(-1, -1, -1, paths.shape[-1]))
        simulated = simulated + self.noise.sqrt()[..., None] * noise[:, :, :slots]
        residuals = (values[..., None] - simulated) * self.present[..., None]
        return self.at_step_ends(paths) + self._mean_given(residuals, causal)

    def prior_draws(self, noise: Tensor) -> Tensor:
        """As `draws`, given no data."""
        paths = self._prior_paths(_draws_last(noise)[:, :, self.value.shape[-1] :])
        return _draws_first(self.at_step_ends(paths), noise)

    def at_step_ends(self, by_row: Tensor) -> Tensor:
        """From [stay, row, ...] to [stay, time, ...]."""
        last = self.rows.last
        first_rows = torch.arange(len(last), device=last.device)[:, None] * by_row.shape[1]
        return by_row.flatten(0, 1).index_select(0, (first_rows + last).flatten()).unflatten(0, last.shape)

    def normal_scores(self, noise: Tensor) -> Tensor:
        """The GP as a copula: joint draws of what would have been measured, each cell standardised to N(0, 1).

        From standard normal [stay, row, column, draw] to [stay, time, feature, draw]. The columns are those of
        `gp.noise_shape`, and one for each feature's measurement noise.
        """
        own, features = self.gp.likelihood.noise[:, None], self.gp.features
        deviations = self._drawn(noise[:, :, :-features], torch.zeros_like(self.value), causal=False)
        deviations.addcmul_(own.sqrt(), self.at_step_ends(noise[:, :, -features:]))
        return deviations.div_(self._measurement_spread[..., None])

    def _at_slots(self, grid: Tensor) -> Tensor:
        return grid.flatten(1).gather(1, self._cell.flatten(1)).view_as(self._cell)

    @cached_property
    def _measurement_spread(self) -> Tensor:
        return (self.variance(causal=False) + self.gp.likelihood.noise).sqrt()


def _draws_last(noise: Tensor) -> Tensor:
    return noise.reshape(-1, *noise.shape[-3:]).permute(1, 2, 3, 0)


def _draws_first(grid: Tensor, noise: Tensor) -> Tensor:
    return grid.permute(3, 0, 1, 2).reshape(*noise.shape[:-3], *grid.shape[:3])
