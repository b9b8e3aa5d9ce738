"""From a model's draws of the log odds to risks with intervals."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit, ndtri
from torch import Tensor

from pyro_ehr.arguments import tails
from pyro_ehr.data.batch import Batch, Query
from pyro_ehr.data.grid import Grid
from pyro_ehr.errors import DataError, TrainingError
from pyro_ehr.inference.calibration import Calibration, Cases
from pyro_ehr.inference.pair import Pair
from pyro_ehr.models.additive import Additive
from pyro_ehr.models.additive_hazards import AdditiveHazards

DRAWS = 64
# The weights' draws are cheap, and with too few of them the interval would miss the model's own uncertainty.
LEAST_WEIGHT_DRAWS = 16
# A risk that rounds to 0 or 1 must not become infinite log odds.
MOST_LOG_ODDS = 35.0


def expert_draws(pair: Pair, batch: Batch, guided: bool = True, draws: int | None = None) -> tuple[Tensor, Any]:
    """The log odds [stay, step, draw, row] over the weights and the latent paths, and the model's state."""
    if not pair.core.predicts_risk:
        raise DataError("this model was trained without labels, so it imputes and gives no risk")
    count = DRAWS if pair.core.additives else max(LEAST_WEIGHT_DRAWS, DRAWS // pair.core.paths)
    sites, state = pair.run(batch, draws or count, guided)
    rows = sites["log_odds"].movedim((-3, -1), (0, 1))
    return rows.reshape(*rows.shape[:2], -1, rows.shape[-1]), state


def band(pair: Pair, batch: Batch, interval: float) -> tuple[NDArray[np.float64], Any]:
    """[3, stay, step] the pooled log odds of the risk and of its interval's ends, and the model's state."""
    (rows, state), additive = expert_draws(pair, batch), pair.core.additive
    require_finite(rows)
    assert not isinstance(additive, AdditiveHazards)
    if not isinstance(additive, Additive):
        return summarise((additive.drawn(rows) if additive else rows.flatten(2)).float().cpu().numpy(), interval), state
    risk, mean, spread = (part.double().cpu().numpy() for part in additive.moments(rows))
    low, high = (mean + spread * score for score in ndtri(tails(interval)))
    return np.array([risk, np.minimum(low, risk), np.maximum(high, risk)]).clip(-MOST_LOG_ODDS, MOST_LOG_ODDS), state


def require_finite(rows: Tensor) -> None:
    if not rows.isfinite().all():
        raise TrainingError("the model gives risks that are not finite; its training has diverged")


def by_expert(pair: Pair, grid: Grid) -> NDArray[np.float64]:
    """[stay, row] each expert's mean log odds at the stay's last step."""
    parts = [
        (group, expert_draws(pair, batch)[0][:, 0].mean(1).cpu().numpy())
        for group, batch in batches(pair, grid, "risk")
    ]
    stays, rows = map(np.concatenate, zip(*parts, strict=True))
    return rows[np.argsort(stays)].astype(np.float64)


def batches(pair: Pair, grid: Grid, query: Query, wanted: NDArray | None = None) -> Iterator[tuple[NDArray, Batch]]:
    """Of all stays, or of those under the mask `wanted`."""
    for group in grid.groups_within(*pair.core.capacity, wanted):
        yield group, pair.asking(grid.batch(group), query)


def summarise(draws: NDArray, interval: float) -> NDArray[np.float64]:
    """[3, ...] from `draws` [..., draw]: the log odds of the mean risk, and the interval's ends."""
    ordered, count = np.sort(draws, -1), draws.shape[-1]
    centre = logit(expit(ordered).sum(-1, dtype=np.float64) / count).clip(-MOST_LOG_ODDS, MOST_LOG_ODDS)

    # `np.quantile` gives the same and takes several times as long, for one step as for many.
    def quantile(level: float) -> NDArray:
        below, share = divmod(level * (count - 1), 1)
        return ordered[..., int(below)] * (1 - share) + ordered[..., min(int(below) + 1, count - 1)] * share

    low, high = map(quantile, tails(interval).tolist())
    return np.array([centre, np.minimum(low, centre), np.maximum(high, centre)])


def log_odds(pair: Pair, grid: Grid, query: Query, interval: float) -> NDArray[np.float64]:
    """[3, stay, step] as in `band`, with NaN after a stay's end. The query "risk" has one step."""
    result = np.full((3, len(grid), grid.lengths.max() if query == "trajectory" else 1), np.nan)
    for group, batch in batches(pair, grid, query):
        found, _ = band(pair, batch, interval)
        steps = np.arange(found.shape[-1])
        result[:, group, : len(steps)] = np.where(steps < batch.lengths[:, None], found, np.nan)
    return result


def learn_calibration(pair: Pair, grid: Grid, query: Query) -> Calibration:
    centre = log_odds(pair, grid, query, 0.9)[0]
    known = ~np.isnan(centre)
    labels = np.broadcast_to(grid.labels[:, None], centre.shape)[known]
    return Calibration.learn(centre[known], Cases.of(labels, len(grid) / len(labels)))
