"""Quantiles and joint draws of unmeasured cells, in the user's units."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from numpy.typing import NDArray
from scipy.special import ndtri
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pyro_ehr.arguments import tails
from pyro_ehr.data.batch import Batch, Query
from pyro_ehr.data.grid import Grid
from pyro_ehr.errors import TrainingError
from pyro_ehr.inference import copula
from pyro_ehr.inference.pair import Pair
from pyro_ehr.nn.quantiles import value_at

NUMBERS_AT_ONCE = 20_000_000
NUMBERS_FOR_A_CELL = 200
DIMS = ("stay", "time", "feature")
# The mask [time, feature] of each stay's hidden cells, in the order of the stays.
Hidden = list[NDArray[np.bool_]]


def stay_bits(stay: Any, seed: int, purpose: str) -> np.random.PCG64:
    """Randomness that is a stay's own, wherever it stands in whichever cohort."""
    return np.random.PCG64(int.from_bytes(hashlib.sha256(f"{stay}|{seed}|{purpose}".encode()).digest()[:16]))


def batches(pair: Pair, grid: Grid, draws: int, hidden: Hidden | None) -> Iterator[Batch]:
    features = len(grid.schema.features)
    most_cells = grid.lengths.max() * features if hidden is None else max(map(np.count_nonzero, hidden))
    per_step = max(NUMBERS_FOR_A_CELL * features, copula.numbers_per_step(features, draws, int(most_cells)))
    steps = NUMBERS_AT_ONCE * (1 if pair.core.device.type == "cpu" else 16) // per_step
    for batch in map(grid.batch, grid.groups_within(steps, pair.core.gp.stays_at_once)):
        if hidden is None:
            yield batch
        else:
            masks = [torch.from_numpy(hidden[position]) for position in batch.positions]
            yield batch.hiding(pad_sequence(masks, batch_first=True))


class Imputed:
    """The predictive distribution of `batch.targets`. Arrays are [target, ...], and `cells` locates the targets."""

    def __init__(self, pair: Pair, batch: Batch, query: Query = "imputation") -> None:
        self.model, self.cells = pair.core, np.unravel_index(batch.targets.numpy(), batch.mask.shape)
        self.positions, self.batch = batch.positions, pair.asking(batch, query)
        self.sites, _ = pair.run(self.batch, 1)
        knots = self.sites["knots"]
        # Averaging the paths' quantiles keeps the width that each was trained to have.
        self.knots = knots.flatten(0, -3).mean(0)
        if not self.knots.isfinite().all():
            raise TrainingError("the model gives imputations that are not finite; its training has diverged")

    def quantiles(self, interval: float) -> NDArray[np.float64]:
        """[target, 3] the median and the interval's ends."""
        scores = self.knots.new_tensor([0.0, *ndtri(tails(interval))]).expand(len(self.knots), -1)
        return self._in_units(value_at(self.knots, scores).double())

    def draws(self, count: int, stays: pd.Index, seed: int) -> NDArray[np.float32]:
        """[target, draw]. Each cell keeps its own distribution, and the GP's posterior ties the cells together."""
        generators = [stay_bits(stay, seed, "draws") for stay in stays[self.positions]]
        scores = copula.scores(self.model.solver(self.batch), self.batch, self.cells, generators, count)
        return self._in_units(value_at(self.knots, scores).float())

    def _in_units(self, scaled: Tensor) -> NDArray:
        return self.model.schema.scaling.to_user(scaled.cpu().numpy(), self.cells[2][:, None])


def impute(
    pair: Pair,
    grid: Grid,
    stays: pd.Index,
    *,
    interval: float,
    draws: int = 0,
    seed: int = 0,
    future: int = 0,
    hidden: Hidden | None = None,
) -> xr.Dataset:
    """Every cell, or only the last `future` steps of each stay. A feature that training never saw is not imputed."""
    first = grid.lengths.min() - future if future else 0
    shape = len(grid), grid.lengths.max() - first, len(grid.schema.features)
    bands, observed = np.full((3, *shape), np.nan), np.zeros(shape, bool)
    learned = torch.from_numpy(grid.schema.scaling.learned)
    samples = np.empty((draws, *shape), np.float32)
    for batch in batches(pair, grid, draws, hidden):
        wanted = batch.valid & (
            torch.arange(batch.steps, device="cpu") > (batch.last[:, None] - future if future else -1)
        )
        missing = wanted[..., None] & ~batch.mask & learned
        batch = replace(batch, targets=missing.flatten().nonzero()[:, 0])
        shown = wanted[..., None] & (batch.mask | ~learned)
        measured = np.where(shown, grid.measured(batch.positions), np.nan)[:, first:]
        where = batch.positions, slice(batch.steps - first)
        observed[where], bands[:, *where] = ~np.isnan(measured), measured
        imputed = Imputed(pair, batch, "forecast" if future else "imputation")
        cells = batch.positions[imputed.cells[0]], imputed.cells[1] - first, imputed.cells[2]
        bands[:, *cells] = imputed.quantiles(interval).T
        if draws:
            samples[:, batch.positions] = bands[0, batch.positions]
            samples[:, *cells] = imputed.draws(draws, stays, seed).T
    variables = {name: (DIMS, band) for name, band in zip(("value", "low", "high"), bands, strict=True)}
    result = xr.Dataset(
        variables | {"observed": (DIMS, observed)},
        {"stay": stays, "time": grid.schema.times(first + shape[1])[first:], "feature": list(grid.schema.features)},
        {"interval": interval},
    )
    return result.assign(sample=(("draw", *DIMS), samples)).assign_coords(draw=np.arange(draws)) if draws else result
