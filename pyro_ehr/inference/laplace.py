"""Fitting the additive expert by Laplace's method, with the prior's scales from the evidence (MacKay, 1992).

Both aim at the optimum of the expert's part of the ELBO, and get there in a few passes over the stays.
"""

from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyro_ehr.errors import TrainingError
from pyro_ehr.models.additive import Additive
from pyro_ehr.models.additive_hazards import either_side
from pyro_ehr.outcomes import Binary

ROUNDS = 7
# From the whole cohort's scales, this many rounds forget what a left-out fold added to them.
ROUNDS_WITHOUT_A_FOLD = 3


class Rows(NamedTuple):
    """Terms of the likelihood, [row, term]: a stay's steps, or an origin's steps ahead.

    `columns` is [row, term or 1, column], and `known` is the part of the log odds that the expert does not set.
    """

    columns: Tensor
    drifts: Tensor
    known: Tensor
    labels: Tensor
    weights: Tensor

    def log_odds(self, weights: Tensor) -> Tensor:
        steady, drifting = (weights.view(2, -1) @ self.columns.flatten(0, 1).mT).view(2, *self.columns.shape[:2])
        return self.known + steady + drifting * self.drifts

    def curvature(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For `Additive.inform`. Terms that share their columns count as one."""
        risk, shape = self.log_odds(weights).sigmoid(), (self.columns.shape[:2].numel(), -1)
        information, drifts = (risk * (1 - risk) * self.weights).reshape(shape), self.drifts.reshape(shape)
        shares = torch.nn.functional.normalize(information, p=1, dim=-1, eps=1e-30)
        mean = (shares * drifts).sum(-1)
        spread = (shares * (drifts - mean[:, None]).square()).sum(-1).sqrt()
        return self.columns.flatten(0, 1), either_side(mean, spread), information.sum(-1)


def fit(additive: Additive, rows: Rows) -> float:
    """Set the expert's scales and posterior. Returns its loss."""
    # On a copy, as an interrupt or an error would leave a mean that belongs to other scales.
    weights = _optimise(fitted := deepcopy(additive), rows, ROUNDS)
    additive.load_state_dict(fitted.state_dict())
    return -_log_likelihood(rows, weights).item()


def out_of_fold(additive: Additive, rows: Rows, folds: NDArray) -> NDArray:
    """[row, term] the log odds from a fit without the row's fold, scales included. NaN where the fold is -1."""
    log_odds = np.full(rows.known.shape, np.nan)
    for fold in np.unique(folds[folds >= 0]):
        left_out = folds == fold
        rest = rows._replace(weights=rows.weights * rows.weights.new_tensor(~left_out[:, None]))
        weights = _optimise(deepcopy(additive), rest, ROUNDS_WITHOUT_A_FOLD)
        log_odds[left_out] = rows.log_odds(weights).cpu().numpy()[left_out]
    return log_odds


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
        additive.inform(*rows.curvature(weights))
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
