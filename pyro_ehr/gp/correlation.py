"""The posterior correlation of a few cells, which is far cheaper than paths over the whole grid."""

import torch
from torch import Tensor
from torch.nn.functional import embedding

from pyro_ehr.gp import state_space
from pyro_ehr.gp.kalman import KalmanSolver


def correlation(solver: KalmanSolver, cells: Tensor) -> Tensor:
    """[stay, cell, cell] of what would have been measured at `cells` [stay, cell], each step * features + feature.

    It is prior - V'V with V = L^-1 C', standardised. The kernels must be Ornstein-Uhlenbeck: under a smoother one,
    float32 loses that difference.
    """
    gp, times, like = solver.gp, solver.rows.gap.double().cumsum(1), solver.value
    feature, at = cells % gp.features, solver.at_step_ends(times).gather(1, cells // gp.features)
    from_rows, from_cells = ((side[..., None] - at[:, None]).abs().to(like.dtype) for side in (times, at))
    starts = torch.arange(len(cells), device=cells.device)[:, None] * gp.features
    cross, covariance = like.new_zeros(*like.shape, cells.shape[1]), torch.diag_embed(gp.likelihood.noise[feature])
    for kernel, in_features in zip(gp.time_kernels, gp.feature_covariances(), strict=True):
        to_cells = in_features[feature].mT.flatten(0, 1)
        with_rows, with_cells = (state_space.transition(kernel, gap)[..., 0, 0] for gap in (from_rows, from_cells))
        cross.addcmul_(with_rows[:, :, None], embedding(starts[..., None] + solver.feature, to_cells))
        covariance.addcmul_(with_cells, embedding(starts + feature, to_cells))
    whitened = solver.whitened(cross.mul_(solver.present[..., None]))
    covariance -= whitened.mT @ whitened
    scale = covariance.diagonal(dim1=1, dim2=2).rsqrt()
    return covariance * scale[:, None] * scale[..., None]
