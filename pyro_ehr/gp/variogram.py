"""A first estimate of the GP's covariances, by the method of moments."""

import numpy as np
import torch
from gpytorch.kernels import Kernel
from numpy.typing import NDArray
from scipy.optimize import nnls
from torch import Tensor

from pyro_ehr.data.batch import Batch
from pyro_ehr.gp.process import MultitaskGP


@torch.no_grad()
def match_moments(gp: MultitaskGP, batch: Batch, step: float) -> None:
    """Set the feature covariances and the noise from one batch, and the length scale of a kernel that stands alone.

    Each feature's variogram gives its variance in each component. The components that forget within a stay take the
    correlation of deviations from the stay's mean, and the others that of the stays' means.
    """
    values, mask = batch.values.double(), batch.mask.double()
    lags = np.unique(np.geomspace(1, max(batch.steps - 1, 1), 24).round().astype(int))
    pairs = [mask[:, lag:] * mask[:, :-lag] for lag in lags]
    counts = np.stack([both.sum((0, 1)) for both in pairs])
    squares = [((values[:, k:] - values[:, :-k]) ** 2 * both).sum((0, 1)) for k, both in zip(lags, pairs, strict=True)]
    variogram = lags * step, counts, np.stack(squares) / np.maximum(counts, 1) / 2

    # The terms of a sum start spread over all scales. One alone could start too far off for a short fit to mend.
    kernel: Kernel = gp.time_kernels[0]
    if len(gp.time_kernels) == 1 and kernel.has_lengthscale and counts.any():
        misfits = {}
        for scale in np.geomspace(step, 4 * step * batch.steps, 16).tolist():
            kernel.lengthscale = scale
            misfits[scale] = _fit_variogram(gp, *variogram)[2]
        kernel.lengthscale = min(misfits, key=misfits.__getitem__)
    variances, forgotten, _ = _fit_variogram(gp, *variogram)

    means = values.sum(1) / mask.sum(1).clamp(min=1)
    within, between = _correlation(((values - means[:, None]) * mask).flatten(0, 1)), _correlation(means)
    correlations = torch.stack([within if share > 0.5 else between for share in forgotten[len(lags) * 3 // 4]])
    spreads = variances[:-1].sqrt()
    gp.set_covariances(correlations * spreads[:, None] * spreads[..., None], variances[-1])


def _fit_variogram(gp: MultitaskGP, lags: NDArray, counts: NDArray, halves: NDArray) -> tuple[Tensor, NDArray, float]:
    """From the pairs' `counts` and half mean squared differences [lag, feature], by weighted least squares.

    Returns the variances [component and then noise, feature], 1 - k at each [lag, component], and the misfit.
    """
    hours = torch.tensor([0, *lags], dtype=torch.float64)[:, None]
    forgotten = 1 - np.stack([kernel(hours[1:], hours[:1]).to_dense()[:, 0].numpy() for kernel in gp.time_kernels], 1)
    parts = forgotten.shape[1] + 1
    # Columns: the components, then the noise. Rows: the lags; the total variance, 1; a weak pull toward equal shares.
    design = np.vstack([np.c_[forgotten, np.ones(len(lags))], np.ones(parts), np.eye(parts)])
    fits = []
    for count, half in zip(counts.T, halves.T, strict=True):
        target = np.r_[half, 1.0, np.full(parts, 1 / parts)]
        weight = np.r_[np.sqrt(np.minimum(count, 500)) / (half + 0.1), 50.0, np.full(parts, 3.0)]
        fits.append(nnls(design * weight[:, None], target * weight))
    shares, misfits = zip(*fits, strict=True)
    return torch.from_numpy(np.array(shares).T).clamp(min=0.005), forgotten, float(np.square(misfits).sum())


def _correlation(rows: Tensor) -> Tensor:
    """Missing entries count as zero, which keeps the matrix positive and shrinks pairs that seldom meet."""
    product = rows.mT @ rows + torch.eye(rows.shape[1], dtype=rows.dtype)
    return product / product.diagonal().sqrt() / product.diagonal().sqrt()[:, None]
