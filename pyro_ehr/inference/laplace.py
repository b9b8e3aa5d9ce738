"""Fitting the additive expert by Laplace's method, with the prior's scales from the evidence (MacKay, 1992).

Both aim at the optimum of the expert's part of the ELBO, and get there in a few passes over the stays.
"""

from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyro_ehr.data.batch import Batch
from pyro_ehr.data.grid import Grid
from pyro_ehr.errors import TrainingError
from pyro_ehr.inference.pair import Pair
from pyro_ehr.models.additive import Additive, drift
from pyro_ehr.outcomes import Binary

ROUNDS = 7
# From the whole cohort's scales, this many rounds forget what a left-out fold added to them.
ROUNDS_WITHOUT_A_FOLD = 3
MOST_STEPS_OF_A_STAY, MOST_NUMBERS = 6, 80_000_000


class Rows(NamedTuple):
    """Some steps of some stays, [stay, step, ...]. `known` is the part of the log odds that the expert does not set."""

    columns: Tensor
    drifts: Tensor
    known: Tensor
    labels: Tensor
    weights: Tensor

    def log_odds(self, weights: Tensor) -> Tensor:
        steady, drifting = (weights.view(2, -1) @ self.columns.flatten(0, 1).mT).view(2, *self.drifts.shape)
        return self.known + steady + drifting * self.drifts


class Laplace:
    """The labelled stays of `grids`, each at its last step, which has no weight, and at a few drawn by their weight."""

    def __init__(self, pair: Pair, additive: Additive, grids: list[Grid], seed: int) -> None:
        self.pair, self.additive, rng = pair, additive, np.random.default_rng([seed, 5])
        labelled = np.concatenate([~np.isnan(grid.labels) for grid in grids])
        count = int(np.clip(2 * MOST_NUMBERS // (labelled.sum() * len(additive.base)) - 1, 1, MOST_STEPS_OF_A_STAY))
        self.rows: Rows | None = None
        stays, done = [], 0
        for start, grid in zip(np.cumsum([0, *map(len, grids)]), grids, strict=False):
            for group in grid.groups_within(*pair.core.capacity):
                if len(group := group[labelled[start + group]]):
                    some = self._rows_of(pair.core.place(grid.batch(group)), count, rng)
                    self.rows = self.rows or Rows(*(part.new_empty(labelled.sum(), *part.shape[1:]) for part in some))
                    for whole, part in zip(self.rows, some, strict=True):
                        whole[done : done + len(group)] = part
                    stays.append(start + group)
                    done += len(group)
        # The place of each row's stay among those of all the grids.
        self.stays = np.concatenate(stays)

    def fit(self) -> float:
        """Set the expert's scales and posterior. Returns its loss for each stay."""
        assert self.rows
        # On a copy, as an interrupt or an error would leave a mean that belongs to other scales.
        weights = _optimise(fitted := deepcopy(self.additive), self.rows, ROUNDS)
        self.additive.load_state_dict(fitted.state_dict())
        return -_log_likelihood(self.rows, weights).item() / len(self.stays)

    def out_of_fold(self, folds: NDArray) -> NDArray:
        """Each stay's last log odds from a fit without its fold, scales included. NaN where the fold is -1."""
        assert self.rows
        log_odds = np.full(len(folds), np.nan)
        for fold in np.unique(folds[folds >= 0]):
            left_out = folds[self.stays] == fold
            rest = self.rows._replace(weights=self.rows.weights * self.rows.weights.new_tensor(~left_out[:, None]))
            weights = _optimise(deepcopy(self.additive), rest, ROUNDS_WITHOUT_A_FOLD)
            log_odds[self.stays[left_out]] = self.rows.log_odds(weights)[:, -1].cpu().numpy()[left_out]
        return log_odds

    def _rows_of(self, batch: Batch, count: int, rng: np.random.Generator) -> Rows:
        model = self.pair.core
        every = torch.arange(batch.steps, device=model.device).expand(len(batch), -1)
        running = model.step_weights(batch, every, additive=True).cumsum(-1)
        levels = running.new_tensor((np.arange(count) + rng.random((len(batch), count))) / count) * running[:, -1:]
        steps = torch.cat([(running[:, None] < levels[..., None]).sum(-1), batch.last[:, None]], -1)
        weights = model.weights["outcome"] * running[:, -1:] / count * (torch.arange(count + 1).to(steps) < count)
        known = torch.full_like(weights, model.base_log_odds)
        if model.has_offset:
            asking = replace(self.pair.asking(batch, "trajectory"), experts=frozenset({"additive"}))
            if (offset := self.pair.run(asking, 16)[0].get("offset")) is not None:
                known = known + offset.reshape(-1, len(batch), batch.steps).mean(0).gather(-1, steps)
        with self.pair.evaluating():
            assert model.summaries
            inputs = model.summaries(batch, steps, model.estimate(batch))
            return Rows(self.additive.columns(inputs), drift(inputs), known, batch.labels[:, None], weights)


def _log_likelihood(rows: Rows, weights: Tensor) -> Tensor:
    return (Binary().log_factor(rows.log_odds(weights), rows.labels) * rows.weights).sum()


@torch.no_grad()
def _optimise(additive: Additive, rows: Rows, rounds: int) -> Tensor:
    """Alternate between the mode, the curvature there, and the scales. Returns the weights' mean."""
    weights = additive.posterior().mean * additive.scales()
    for done in range(rounds + 1):
        if done:
            _update_scales(additive, weights)
        weights = _mode(additive, rows, weights, 4 if done < rounds else 10)
        risk = rows.log_odds(weights).sigmoid()
        additive.inform(rows.columns.flatten(0, 1), rows.drifts.flatten(), (risk * (1 - risk) * rows.weights).flatten())
    if not weights.isfinite().all():
        raise TrainingError("the additive expert's weights are not finite; the likely cause is an offset that is not")
    additive.whitened_mean.copy_(
        additive.posterior().precision.whiten(weights / additive.scales()) / additive.MEAN_GAIN
    )
    return weights


def _mode(additive: Additive, rows: Rows, start: Tensor, steps: int) -> Tensor:
    """In the coordinates that the latest curvature whitens, L-BFGS is nearly Newton's method."""
    precision, scales = additive.posterior().precision, additive.scales()
    move = torch.zeros_like(start, requires_grad=True)
    optimizer = torch.optim.LBFGS([move], max_iter=steps, max_eval=2 * steps, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        effects = start / scales + precision.colour(move)
        value = effects.square().sum() / 2 - _log_likelihood(rows, effects * scales)
        value.backward(inputs=[move])
        return value

    optimizer.step(loss)
    return start + precision.colour(move) * scales


def _update_scales(additive: Additive, weights: Tensor) -> None:
    """MacKay's rule: a group's squared effects should add up to the number of them that the data determine."""
    determined = 1 - additive.posterior().precision.variances()
    factors, strengths = additive.log_factors, additive.strengths

    def by_group(group: Tensor, values: Tensor) -> Tensor:
        return values.new_zeros(len(factors) + 1).index_add(0, group, values)[:-1]

    # One kind of factor at a time, as each would otherwise make up for the whole misfit.
    for group in [*additive.groups.flip(0)] * 10:
        squares, used = by_group(group, (weights / additive.scales()).square()), by_group(group, determined)
        change = (squares + strengths * (-2 * factors).exp()) / (used + strengths)
        factors.add_(change.log() / 2 * (used > 0))
