"""Joint normal scores for the cells to impute, from the GP's posterior."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri
from torch import Tensor

from pyro_ehr.data.batch import Batch
from pyro_ehr.data.events import ranks_within
from pyro_ehr.gp import Solver

# Up to here a stay's cells are drawn from their own correlation matrix; more take paths over the whole grid.
FEW_CELLS = 256


@torch.no_grad()
def scores(
    solver: Solver, batch: Batch, cells: tuple[NDArray, ...], generators: list[np.random.Generator], draws: int
) -> Tensor:
    """[target, draw] for `batch.targets`, whose stay, time and feature are `cells`. Each stay has a generator.

    The method follows from a stay's own number of targets, so its draws never depend on its batch-mates.
    """
    stay, time, feature = cells
    counts, gp = np.bincount(stay, minlength=len(batch)), solver.gp
    few = counts <= FEW_CELLS
    if few.all():
        result = batch.values.new_empty(len(stay), draws)
    else:
        rows, columns = gp.noise_shape(batch)
        noise = _standard_normal(generators, ~few, (rows, columns + gp.features, draws)).to(batch.values)
        result = solver.normal_scores(noise).flatten(0, 2).index_select(0, batch.targets)
    if (chosen := few[stay]).any():
        stay, rank = stay[chosen], ranks_within(counts)[chosen]
        padded = np.zeros((len(batch), rank.max() + 1), np.int64)
        padded[stay, rank] = (time * gp.features + feature)[chosen]
        factor = torch.linalg.cholesky_ex(solver.correlation(torch.from_numpy(padded).to(result.device))).L
        result[chosen] = (factor @ _standard_normal(generators, few, (padded.shape[1], draws)).to(factor))[stay, rank]
    return result


def _standard_normal(generators: list[np.random.Generator], wanted: NDArray, shape: tuple[int, ...]) -> Tensor:
    """[stay, *shape], 0 where not `wanted`. A longer first axis only adds numbers, so padding changes no draw.

    Looking 16 random bits up in a table of quantiles is six times as fast as numpy's own method.
    """
    noise = np.zeros((len(generators), np.prod(shape)), np.float32)
    for stay in np.flatnonzero(wanted):
        bits = generators[stay].bit_generator.random_raw(-(-noise.shape[1] // 4)).view(np.uint16)
        _quantiles().take(bits[: noise.shape[1]], out=noise[stay], mode="wrap")
    return torch.from_numpy(noise).unflatten(1, shape)


@cache
def _quantiles() -> NDArray[np.float32]:
    return ndtri((np.arange(2**16) + 0.5) / 2**16).astype(np.float32)
