"""The exact solver for Matern kernels, linear in time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag, pad

from pyro_ehr.data.batch import Batch
from pyro_ehr.gp import state_space
from pyro_ehr.gp.solver import Solver

if TYPE_CHECKING:
    from pyro_ehr.gp.process import MultitaskGP


class _Update(NamedTuple):
    """One row's Kalman update, with L the Cholesky factor of the innovations' covariance and P the state's."""

    slots: Tensor  # [stay, slot]: 1 + the feature, or 0 if empty
    whiten: Tensor  # L^-1: [stay, slot, slot]
    gain: Tensor  # L^-1 H P: [stay, slot, state]


class Filtered(NamedTuple):
    """Where the filter stands after a batch: the state's mean, and its covariance less the stationary one."""

    mean: Tensor
    excess: Tensor


class KalmanSolver(Solver):
    """A Kalman filter and a modified Bryson-Frazier smoother.

    The state holds each component's process (and its derivatives) for every feature. Its covariance is kept as the
    difference from the stationary one, which then needs no process noise. The covariance does not depend on the
    values, so one pass serves the data and every draw. With `past` the filter goes on from an earlier batch.
    """

    def __init__(self, gp: MultitaskGP, batch: Batch, past: Filtered | None = None) -> None:
        super().__init__(gp, batch)
        self.past, self.orders = past, [state_space.order(kernel) for kernel in gp.time_kernels]
        self.blocks, self.is_diagonal = sum(self.orders), max(self.orders) == 1
        self.read, self.read_stationary = self._tables()
        # Row 0 is that of an empty slot.
        self._select_table = pad(self.read, (0, 0, 1, 0))
        self._updates: list[_Update] = []
        self._read_covariances: list[Tensor] = []
        self._excesses: list[Tensor] = []
        self._diagonals: list[Tensor] = []

    @cached_property
    def moves(self) -> tuple[Tensor, ...]:
        """The transition to each row."""
        moves = self._block_diagonal([state_space.transition(kernel, self.rows.gap) for kernel in self.gp.time_kernels])
        # Ornstein-Uhlenbeck components only decay, which is a product by elements and much cheaper.
        decays = moves.diagonal(dim1=-2, dim2=-1).repeat_interleave(self.gp.features, -1)[..., None]
        return (decays if self.is_diagonal else moves).unbind(1)

    @property
    def state(self) -> Filtered:
        return Filtered(self._filtered_data[2], self._last_excess)

    def _tables(self) -> tuple[Tensor, Tensor]:
        """[feature, state] what reads the process off the state, and its product with the stationary covariance."""
        gp = self.gp
        identity = torch.eye(gp.features, dtype=self.value.dtype, device=self.value.device)
        read = torch.cat([pad(identity, (0, (order - 1) * gp.features)) for order in self.orders], 1)
        stationary = zip(map(state_space.stationary_covariance, gp.time_kernels), gp.feature_covariances(), strict=True)
        return read, torch.cat([torch.kron(time[:1], features) for time, features in stationary], 1)

    def log_likelihood(self) -> Tensor:
        innovations = torch.stack(self._filtered_data[1], 1)
        log_precision = torch.stack([u.whiten for u in self._updates], 1).diagonal(dim1=-2, dim2=-1).log()
        constant = self.present.sum((1, 2)).to(innovations.dtype) * math.log(2 * math.pi) / 2
        return log_precision.sum((1, 2)) - innovations.square().sum((1, 2, 3)) / 2 - constant

    def mean(self, causal: bool) -> Tensor:
        self._filter_covariance(for_smoothing=not causal)
        mean, innovations, _ = self._filtered_data
        return self.at_step_ends(mean if causal else mean + self._smoothing_of_means(innovations))[..., 0]

    def variance(self, causal: bool) -> Tensor:
        self._filter_covariance(for_smoothing=not causal)
        diagonals = self._diagonals or list(map(self._variance_of, self._excesses))
        variance = torch.stack(diagonals, 1) + (self.read_stationary * self.read).sum(1)
        variance = variance if causal else variance - self._smoothing_of_variances()
        return self.at_step_ends(variance).clamp(min=1e-6)

    def whitened(self, values: Tensor) -> Tensor:
        """L^-1 values, with K = L L': from [stay, row, slot, column] to [stay, row * slot, column]."""
        self._filter_covariance()
        return torch.cat([innovation for innovation, _ in self._filter_steps(values, None)], 1)

    def _mean_given(self, values: Tensor, causal: bool) -> Tensor:
        self._filter_covariance(for_smoothing=not causal)
        mean, innovations, _ = self._filter_means(values, None)
        return self.at_step_ends(mean if causal else mean + self._smoothing_of_means(innovations))

    def _prior_paths(self, noise: Tensor) -> Tensor:
        # An infinite first gap starts each path from the stationary law.
        gaps = torch.cat([torch.full_like(self.rows.gap[:, :1], 1e9), self.rows.gap[:, 1:]], 1)
        in_time = self._block_diagonal([state_space.shock_factor(kernel, gaps) for kernel in self.gp.time_kernels])
        factors = zip(self.gp.feature_factors(), self.orders, strict=True)
        in_features = torch.stack([factor for factor, order in factors for _ in range(order)])
        # Once for each stay, as a broadcast product would copy them anew in every row.
        in_features = in_features.repeat(len(noise), 1, 1)
        if self.is_diagonal:
            in_time = in_time.diagonal(dim1=-2, dim2=-1)[..., None]
        state, paths = None, []
        # Row by row, as many draws of all rows would not fit a CPU's cache.
        for move, own_time, own_noise in zip(self.moves, in_time.unbind(1), noise.unbind(1), strict=True):
            shock = _plus_product(None, in_features, own_noise.reshape(*in_features.shape[:2], -1))
            shock = shock.view(len(noise), self.blocks, -1)
            shock = (own_time * shock if self.is_diagonal else own_time @ shock).view(own_noise.shape)
            state = shock if state is None else self._moved(move, state) + shock
            paths.append(self._process_of(state))
        return torch.stack(paths, 1)

    def _filter_covariance(self, for_smoothing: bool = False) -> None:
        if not self._updates or (for_smoothing and not self._read_covariances and not self._excesses):
            self._run_covariance(for_smoothing)
        if for_smoothing and not self._read_covariances:
            self._read_covariances = list(map(self._read_covariance_of, self._excesses))

    def _run_covariance(self, for_smoothing: bool) -> None:
        stays, size = len(self.value), self.read.shape[1]
        excess = self.past.excess.clone() if self.past else self.noise.new_zeros(stays, size, size)
        select_stationary = pad(self.read_stationary, (0, 0, 1, 0))
        slots, noises = ((self.feature + 1) * self.present).unbind(1), torch.diag_embed(self.noise).unbind(1)
        identity = torch.eye(self.noise.shape[-1], dtype=excess.dtype, device=excess.device)
        with_gradient = any(part.requires_grad for part in (select_stationary, self.moves[0], self.noise))
        in_place = self.is_diagonal and not with_gradient
        first_rows = torch.arange(0, stays * size, self.gp.features, device=excess.device).view(stays, 1, -1)
        self._updates, self._diagonals = [], []
        for move, slot, noise in zip(self.moves, slots, noises, strict=True):
            selected, cross = self._select(slot), embedding(slot, select_stationary)
            excess = self._moved_both_sides(move, excess, in_place=in_place)
            if in_place:
                # H has a 1 for each component, so H P is a sum of a few rows.
                rows = (slot[..., None] - 1).clamp(min=0) + first_rows
                picked = embedding_bag(rows.flatten(0, 1), excess.flatten(0, 1), mode="sum").view_as(cross)
                cross.addcmul_(picked, slot[..., None].clamp(max=1))
            else:
                cross = torch.baddbmm(cross, selected, excess)
            factor = torch.linalg.cholesky_ex(torch.baddbmm(noise, cross, selected.mT)).L
            whiten = torch.linalg.solve_triangular(factor, identity, upper=False)
            gain = torch.bmm(whiten, cross)
            excess = (excess.baddbmm_ if in_place else excess.baddbmm)(gain.mT, gain, alpha=-1)
            self._updates.append(_Update(slot, whiten, gain))
            if with_gradient:
                # The graph holds these anyway, so what follows from them can wait until it is asked for.
                self._excesses.append(excess)
                continue
            self._diagonals.append(self._variance_of(excess))
            if for_smoothing:
                self._read_covariances.append(self._read_covariance_of(excess))
        self._last_excess = excess

    @cached_property
    def _filtered_data(self) -> tuple[Tensor, list[Tensor], Tensor]:
        self._filter_covariance()
        return self._filter_means(self.value[..., None], self.past.mean if self.past else None)

    def _filter_means(self, values: Tensor, state: Tensor | None) -> tuple[Tensor, list[Tensor], Tensor]:
        """The filtered process [stay, row, feature, draw], each row's whitened innovations, and the last state."""
        means, innovations = [], []
        for innovation, after in self._filter_steps(values, state):
            innovations.append(innovation)
            means.append(self._process_of(after))
        return torch.stack(means, 1), innovations, after

    def _filter_steps(self, values: Tensor, state: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
        """Each row's whitened innovations, and the state after it."""
        if state is None:
            state = values.new_zeros(len(values), self.read.shape[1], values.shape[-1])
        for move, update, value in zip(self.moves, self._updates, values.unbind(1), strict=True):
            state = self._moved(move, state)
            innovation = torch.bmm(update.whiten, _plus_product(value, self._select(update.slots), state, -1))
            state = _plus_product(state, update.gain.mT, innovation)
            yield innovation, state

    def _smoothing_of_means(self, innovations: list[Tensor]) -> Tensor:
        """[stay, row, feature, draw] what later rows add to each filtered mean."""
        adjoint, added = innovations[0].new_zeros(len(self.value), self.read.shape[1], innovations[0].shape[-1]), []
        for row in reversed(range(len(self.moves))):
            slots, whiten, gain = self._updates[row]
            added.append(_plus_product(None, self._read_covariances[row], adjoint))
            surprise = torch.bmm(whiten.mT, _plus_product(innovations[row], gain, adjoint, -1))
            adjoint = self._moved(self.moves[row], _plus_product(adjoint, self._select(slots).mT, surprise), back=True)
        return torch.stack(added[::-1], 1)

    def _smoothing_of_variances(self) -> Tensor:
        """[stay, row, feature] what later rows take off each filtered variance."""
        size, removed = self.read.shape[1], []
        information = self.value.new_zeros(len(self.value), size, size)
        for row in reversed(range(len(self.moves))):
            (slots, whiten, gain), covariance = self._updates[row], self._read_covariances[row]
            removed.append((torch.bmm(covariance, information) * covariance).sum(-1))
            # N <- U'U + (I - U'G) N (I - G'U) with U = L^-1 H, written as one symmetric update of low rank.
            whitened, weighted = torch.bmm(whiten, self._select(slots)), torch.bmm(gain, information)
            half = torch.baddbmm(whitened, torch.bmm(weighted, gain.mT), whitened) / 2 - weighted
            information = torch.baddbmm(information, torch.cat([whitened, half], 1).mT, torch.cat([half, whitened], 1))
            information = self._moved_both_sides(self.moves[row], information, back=True)
        return torch.stack(removed[::-1], 1)

    def _select(self, slots: Tensor) -> Tensor:
        """H: [stay, slot, state]. Making it anew is faster than keeping every row's, which would outgrow the cache."""
        return embedding(slots, self._select_table)

    def _moved(self, move: Tensor, state: Tensor, back: bool = False) -> Tensor:
        """The transition, or with `back` its transpose, times `state` [stay, state, column]."""
        if self.is_diagonal:
            return move * state
        return torch.bmm(move.mT if back else move, state.reshape(len(state), self.blocks, -1)).view(state.shape)

    def _moved_both_sides(self, move: Tensor, matrix: Tensor, back: bool = False, in_place: bool = False) -> Tensor:
        if self.is_diagonal:
            by_block = matrix.view(len(matrix), self.blocks, self.gp.features, -1)
            decay = (move[:, :: self.gp.features] * move.mT)[:, :, None]
            return (by_block.mul_(decay) if in_place else by_block * decay).view_as(matrix)
        return self._moved(move, self._moved(move, matrix, back).mT, back)

    def _process_of(self, state: Tensor) -> Tensor:
        """From [stay, state, column] to [stay, feature, column]."""
        if self.blocks == 1:
            return state
        return state.unflatten(1, (self.blocks, -1)).sum(1) if self.is_diagonal else self.read @ state

    def _read_covariance_of(self, excess: Tensor) -> Tensor:
        return self._process_of(excess) + self.read_stationary

    def _variance_of(self, covariance: Tensor) -> Tensor:
        if self.is_diagonal:
            by_block = covariance.view(len(covariance), self.blocks, self.gp.features, self.blocks, -1)
            return by_block.diagonal(dim1=2, dim2=4).sum((1, 2))
        return (self._process_of(covariance) * self.read).sum(-1)

    def _block_diagonal(self, blocks: list[Tensor]) -> Tensor:
        before = [sum(self.orders[:position]) for position in range(len(blocks))]
        padded = [
            pad(block, (left, self.blocks - left - block.shape[-1])) for block, left in zip(blocks, before, strict=True)
        ]
        return torch.cat(padded, -2)


def _plus_product(base: Tensor | None, matrix: Tensor, columns: Tensor, sign: int = 1) -> Tensor:
    """base + sign * matrix @ columns. A CPU multiplies by one column four times as fast if it is laid out as a row."""
    if columns.shape[-1] > 1:
        return torch.bmm(matrix, columns) if base is None else torch.baddbmm(base, matrix, columns, alpha=sign)
    row = columns.reshape(len(columns), 1, -1)
    product = torch.bmm(row, matrix.mT).mT
    return product if base is None else base.add(product, alpha=sign)
