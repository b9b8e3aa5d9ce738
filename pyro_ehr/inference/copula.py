"""Joint normal scores for the cells to impute, from the GP's posterior."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyro_ehr.data.batch import Batch
from pyro_ehr.data.events import ranks_within
from pyro_ehr.gp import Solver
from pyro_ehr.gp.correlation import correlation
from pyro_ehr.gp.kalman import KalmanSolver

# Up to here a stay's cells may be drawn from their own correlation matrix; more take paths over the whole grid.
FEW_CELLS = 256
PATHS_AT_ONCE = 128


def numbers_per_step(features: int, draws: int, most_cells: int) -> int:
    """About how much memory `scores` takes for each step of a stay that has at most `most_cells` targets."""
    return max(64 * min(most_cells, FEW_CELLS), 4 * features * draws) if draws else 0


@torch.no_grad()
def scores(
    solver: Solver, batch: Batch, cells: tuple[NDArray, ...], generators: list[np.random.PCG64], draws: int
) -> Tensor:
    """[target, draw] for `batch.targets`, whose stay, time and feature are `cells`. Each stay has a generator.

    The method follows from a stay's own targets, so its draws never depend on its batch-mates.
    """
    stay, time, feature = cells
    gp, counts = solver.gp, np.bincount(stay, minlength=len(batch))
    result, direct = batch.values.new_empty(len(stay), draws), np.zeros(len(batch), bool)
    if isinstance(solver, KalmanSolver) and solver.is_diagonal and (few := (counts <= FEW_CELLS)[stay]).any():
        rank = ranks_within(counts)
        padded = np.zeros((len(batch), rank[few].max() + 1), np.int64)
        padded[stay[few], rank[few]] = (time * gp.features + feature)[few]
        factor, failed_at = torch.linalg.cholesky_ex(correlation(solver, torch.from_numpy(padded).to(result.device)))
        failed_at = failed_at.cpu().numpy()
        direct = (counts <= FEW_CELLS) & ((failed_at == 0) | (failed_at > counts))
        drawn = factor @ _standard_normal(generators, direct, (padded.shape[1], draws)).to(factor)
        cells = direct[stay]
        result[cells] = drawn[stay[cells], rank[cells]]
    if len(rest := torch.from_numpy(np.flatnonzero(~direct[stay])).to(result.device)):
        rows, columns = gp.noise_shape(batch)
        for number, block in enumerate(result.split(PATHS_AT_ONCE, 1)):
            noise = _standard_normal(generators, ~direct, (rows, columns + gp.features, block.shape[1]), number)
            paths = solver.normal_scores(noise.to(result)).flatten(0, 2)
            block.index_copy_(0, rest, paths.index_select(0, batch.targets[rest]))
    return result


def _standard_normal(
    generators: list[np.random.PCG64], wanted: NDArray, shape: tuple[int, ...], block: int = 0
) -> Tensor:
    """[stay, *shape], 0 where not `wanted`. A longer first axis only adds numbers, so padding changes no draw."""
    noise = np.zeros((len(generators), *shape), np.float32)
    for stay in np.flatnonzero(wanted):
        np.random.Generator(generators[stay].jumped(block)).standard_normal(dtype=np.float32, out=noise[stay])
    return torch.from_numpy(noise)
