"""The exact solver for any kernel, cubic in a stay's measurements."""

from __future__ import annotations

import math
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, one_hot, pad

from pyro_ehr.data.batch import Batch
from pyro_ehr.gp.solver import Solver

if TYPE_CHECKING:
    from pyro_ehr.gp.process import MultitaskGP

# The kernel is evaluated in float64; a smooth one is singular even there.
JITTER = 1e-8
# Entries of K to factor at once. A CPU gains from little padding, and a GPU from few calls.
GROUP_ENTRIES = {"cpu": 2**18, "other": 2**26}


class CholeskySolver(Solver):
    """With measurements in time order, the leading blocks of K's Cholesky factor are the factors of every prefix.

    So with V = L^-1 C' and e = L^-1 y, the mean at t given the data up to t is V[:n_t, t]' e[:n_t].
    """

    def __init__(self, gp: MultitaskGP, batch: Batch) -> None:
        super().__init__(gp, batch)
        self.in_features, times = gp.feature_covariances(), self.rows.gap
        sizes, budget = self.rows.sizes.clip(min=1), GROUP_ENTRIES["cpu" if times.is_cpu else "other"]
        order = np.argsort(-sizes, kind="stable")
        self.restore = torch.as_tensor(np.argsort(order), device=times.device)
        self.order = torch.as_tensor(order, device=times.device)
        self.splits: list[int] = []
        while (done := sum(self.splits)) < len(order):
            self.splits.append(min(max(1, budget // int(sizes[order[done]]) ** 2), len(order) - done))
        self.longest = sizes[order[np.cumsum(self.splits) - self.splits]]

    @cached_property
    def in_time(self) -> Tensor:
        """[stay, component, row, row]."""
        times = self.rows.gap.double().cumsum(1)[..., None]
        return torch.stack([kernel(times).to_dense() for kernel in self.gp.time_kernels], 1)

    @cached_property
    def groups(self) -> list[_Group]:
        rows = self.rows
        parts = self.in_time.to(self.value.dtype), rows.cell, self.feature, self.present, self.noise, rows.last
        return [
            _Group(int(size), self.in_features, *part)
            for size, *part in zip(self.longest, *map(self._split, parts), strict=True)
        ]

    def log_likelihood(self) -> Tensor:
        values = self._split(self.value[..., None])
        return self._join([group.log_likelihood(value) for group, value in zip(self.groups, values, strict=True)])

    def mean(self, causal: bool) -> Tensor:
        return self._mean_given(self.value[..., None], causal)[..., 0]

    def variance(self, causal: bool) -> Tensor:
        at_ends = self.at_step_ends(self.in_time.diagonal(dim1=-2, dim2=-1).mT).to(self.value.dtype)
        prior = at_ends @ self.in_features.diagonal(dim1=-2, dim2=-1)
        explained = self._join([group.explained_variance(causal) for group in self.groups])
        return (prior - explained).clamp(min=1e-6)

    def _mean_given(self, values: Tensor, causal: bool) -> Tensor:
        pairs = zip(self.groups, self._split(values), strict=True)
        return self._join([group.mean_given(value, causal) for group, value in pairs])

    def _prior_paths(self, noise: Tensor) -> Tensor:
        jitter = JITTER * torch.eye(self.in_time.shape[-1], dtype=self.in_time.dtype, device=noise.device)
        in_time = torch.linalg.cholesky_ex(self.in_time + jitter).L.to(noise.dtype)
        by_component = noise.unflatten(2, (len(self.in_features), -1))
        mixed = torch.einsum("kde,srken->skrdn", self.gp.feature_factors(), by_component)
        return (in_time @ mixed.flatten(-2)).sum(1).unflatten(-1, mixed.shape[-2:])

    def _split(self, by_stay: Tensor) -> tuple[Tensor, ...]:
        return by_stay.index_select(0, self.order).split(self.splits)

    def _join(self, by_group: list[Tensor]) -> Tensor:
        return torch.cat(by_group).index_select(0, self.restore)


class _Group:
    """Stays with about `size` measurements, taken out of their rows into one sequence."""

    def __init__(
        self,
        size: int,
        in_features: Tensor,
        in_time: Tensor,
        cell: Tensor,
        feature: Tensor,
        present: Tensor,
        noise: Tensor,
        last: Tensor,
    ) -> None:
        self.slots = torch.argsort(cell.flatten(1) < 0, dim=1, stable=True)[:, :size]
        feature, self.present, noise = (part.flatten(1).gather(1, self.slots) for part in (feature, present, noise))
        row = self.slots // cell.shape[-1]
        # Products with one-hot rows pick entries as indexing would, and their gradient is far cheaper.
        of_row = one_hot(row, cell.shape[1]).to(noise.dtype)[:, None]
        of_feature = (one_hot(feature, in_features.shape[-1]) * self.present[..., None]).to(noise.dtype)[:, None]
        to_rows, self.to_features = of_row @ in_time, of_feature @ in_features
        covariance = ((to_rows @ of_row.mT) * (self.to_features @ of_feature.mT)).sum(1)
        self.factor = torch.linalg.cholesky_ex(covariance + torch.diag_embed(noise)).L
        self.to_steps = torch.take_along_dim(to_rows, last[:, None, None], 3)
        self.known_by = row[..., None] <= last[:, None]
        self.rows_known = torch.arange(cell.shape[1], device=cell.device) <= last[..., None]
        # [stay, row, slot] where each measurement lies in the group's sequences, when each starts with an empty place.
        starts = torch.arange(len(cell), device=cell.device)[:, None, None] * (self.slots.shape[1] + 1)
        self.places = starts + (cell >= 0).flatten(1).cumsum(1).view_as(cell) * (cell >= 0)

    def log_likelihood(self, values: Tensor) -> Tensor:
        log_determinant = self.factor.diagonal(dim1=-2, dim2=-1).log().sum(1)
        constant = self.present.sum(1).to(values.dtype) * math.log(2 * math.pi) / 2
        return -self._whitened(values).square().sum((1, 2)) / 2 - log_determinant - constant

    def mean_given(self, values: Tensor, causal: bool) -> Tensor:
        """C K^-1 values. For a prefix, K^-1 values = L^-T e is a running sum, with one term for each row."""
        whitened = self._whitened(values)
        if causal:
            left, right = (
                embedding(self.places, pad(part, (0, 0, 1, 0)).flatten(0, 1)) for part in (whitened, self._inverse)
            )
            terms = left.mT @ right
            solved = (self.rows_known.to(terms.dtype) @ terms.flatten(2)).unflatten(2, terms.shape[2:])
        else:
            solved = (whitened.mT @ self._inverse)[:, None]
        weighted = solved[:, None] * self.to_steps.mT.contiguous()[..., None, :]
        return (weighted.flatten(2, 3) @ self.to_features).sum(1).unflatten(1, weighted.shape[2:4]).mT

    def explained_variance(self, causal: bool) -> Tensor:
        """[stay, time, feature] the squares of V, summed over each prefix."""
        cross = self.to_steps.permute(0, 2, 3, 1) @ self.to_features.transpose(1, 2)
        squares = (self._inverse @ cross.flatten(2)).view(cross.shape).square()
        return (squares * self.known_by[..., None] if causal else squares).sum(1)

    @cached_property
    def _inverse(self) -> Tensor:
        # With far more columns than rows, a product with L^-1 is quicker than a triangular solve.
        identity = torch.eye(self.factor.shape[-1], dtype=self.factor.dtype, device=self.factor.device)
        return torch.linalg.solve_triangular(self.factor, identity, upper=False)

    def _whitened(self, values: Tensor) -> Tensor:
        packed = torch.take_along_dim(values.flatten(1, 2), self.slots[..., None], 1)
        return torch.linalg.solve_triangular(self.factor, packed, upper=False)
