"""From a model's draws of the hazards' scores to cumulative incidences with intervals."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri
from torch import Tensor

from pyro_ehr.arguments import tails
from pyro_ehr.data.batch import Batch, Query
from pyro_ehr.data.grid import Grid
from pyro_ehr.data.time import TOLERANCE, Duration, to_hours
from pyro_ehr.errors import SettingError
from pyro_ehr.inference import risk
from pyro_ehr.inference.calibration import Calibration
from pyro_ehr.inference.pair import Pair
from pyro_ehr.models import Model
from pyro_ehr.outcomes.hazard import first_event

# The pooled log odds are a line in the distance ahead and their spread nearly so, so a few distances give all.
KNOTS = 3
Horizons = Duration | Iterable[Duration] | None


def horizons_of(model: Model, horizon: Horizons) -> NDArray[np.float64]:
    """In hours, with an axis only for a list of them; by default the model's longest."""
    longest = model.settings.horizon
    if longest is None:
        raise SettingError(
            "this model has one label for each stay, and so no horizon; for events in time, train on a cohort from "
            "`with_onsets` or `timed=True`"
        )
    given: Any = longest if horizon is None else horizon
    several = isinstance(given, list | tuple | range) or np.ndim(given) > 0
    hours = np.unique([to_hours(one, "horizon") for one in (given if several else [given])])
    if not len(hours) or hours[-1] > longest + TOLERANCE:
        raise SettingError(
            f"horizon={horizon!r} is not within the {longest:g} h that the model learned; for a longer one, train "
            "with `from_cohort(horizon=)`"
        )
    return hours if several else hours.reshape(())


def score_draws(pair: Pair, batch: Batch, guided: bool = True, draws: int | None = None) -> tuple[Tensor, Any]:
    """[stay, step, draw, kind, 2, expert] the two scores of `Hazard`, and the model's state."""
    rows, state = risk.expert_draws(pair, batch, guided, draws)
    risk.require_finite(rows)
    return rows.unflatten(-1, (len(pair.core.schema.onsets), 2, -1)), state


def pooled(model: Model, kind: int, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of one kind's pooled departure from the baseline, from `draws` [..., draw, expert]."""
    if model.additives:
        return model.additives[kind].pooled(draws)
    return draws.mean((-2, -1)), draws.flatten(-2).var(-1, correction=0)


def band(
    pair: Pair, batch: Batch, calibrations: Mapping[str, Calibration], interval: float, hours: NDArray
) -> tuple[NDArray[np.float64], Any]:
    """[3, stay, step, horizon, kind] the risk within each of `hours` and its interval's ends, and the model's state.

    An end is the risk with the kind's own hazards at their ends, and those of the other kinds as they are.
    """
    model, (scores, state) = pair.core, score_draws(pair, batch)
    hazard, ahead = model.hazard, hours / model.schema.step
    assert hazard
    distances = hazard.distances.double().cpu().numpy()
    knots, aheads = np.linspace(distances[0], distances[-1], KNOTS), np.arange(int(np.ceil(ahead.max() - TOLERANCE)))
    between = np.stack([np.interp(distances[aheads], knots, row) for row in np.eye(KNOTS)])
    departures = []
    for kind, name in enumerate(model.schema.onsets):
        steady, drifting = scores[:, :, None, :, kind].unbind(-2)
        mean, variance = pooled(model, kind, steady + drifting * scores.new_tensor(knots)[:, None, None])
        # The life table has sampling error of its own.
        spread = (variance + 1 / hazard.pooled_events[kind]).sqrt()
        ends = mean + spread * scores.new_tensor(ndtri([0.5, *tails(interval)]))[:, None, None, None]
        departures.append(calibrations[name].band(ends.double().cpu().numpy(), interval) @ between)
    steps = torch.arange(batch.steps, device=model.device) if batch.every_step else batch.last[:, None]
    baseline = hazard.baseline_at(steps + batch.start)[..., : len(aheads), :]
    log_odds = baseline + torch.from_numpy(np.stack(departures, -1)).to(model.device)
    own = torch.eye(hazard.kinds, dtype=torch.bool, device=model.device)
    first = [first_event(torch.where(own[kind], log_odds, log_odds[0]))[..., kind] for kind in range(hazard.kinds)]
    # A horizon that ends inside a step takes its share of that step's events.
    within = log_odds.new_tensor(np.clip(ahead - aheads[:, None], 0, 1))
    return (torch.stack(first, -2) @ within).mT.clamp(max=1).cpu().numpy(), state


def risks(
    pair: Pair, grid: Grid, query: Query, calibrations: Mapping[str, Calibration], interval: float, hours: NDArray
) -> NDArray[np.float64]:
    """[3, stay, step, horizon, kind] as in `band`, with NaN after a stay's end. The query "risk" has one step."""
    steps = grid.lengths.max() if query == "trajectory" else 1
    result = np.full((3, len(grid), steps, len(hours), len(grid.schema.onsets)), np.nan)
    for group, batch in risk.batches(pair, grid, query):
        found, _ = band(pair, batch, calibrations, interval, hours)
        found[:, np.arange(found.shape[2]) >= batch.lengths[:, None]] = np.nan
        result[:, group, : found.shape[2]] = found
    return result
