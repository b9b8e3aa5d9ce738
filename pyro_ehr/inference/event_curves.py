"""The predictive check of outcomes in time: observed against replicated event curves, as ArviZ data."""

from collections.abc import Mapping

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray

from pyro_ehr.data.grid import Grid
from pyro_ehr.inference import incidence, risk
from pyro_ehr.inference.calibration import Calibration
from pyro_ehr.inference.checks import Groups
from pyro_ehr.inference.pair import Pair
from pyro_ehr.outcomes.hazard import first_event


def check_onsets(
    pair: Pair, grid: Grid, calibrations: Mapping[str, Calibration], draws: int, prior_draws: int, seed: int
) -> Groups:
    """The Aalen-Johansen curves of the stays under observation, and the same with each step's events drawn anew.

    Every replicate has the observed stays at risk, since a record that an event has ended cannot be followed further.
    """
    hazard, rng, counts = pair.core.hazard, np.random.default_rng(seed), {True: draws, False: prior_draws}
    assert hazard
    steps, kinds = grid.lengths.max(), hazard.kinds
    at_risk, events = np.zeros(steps), np.zeros((steps, kinds))
    expected = {guided: np.zeros((count, steps, kinds)) for guided, count in counts.items()}
    for group, batch in risk.batches(pair, grid, "trajectory"):
        every = torch.arange(batch.steps, device=pair.core.device)
        targets = hazard.targets(batch.values.new_tensor(grid.onsets[group]), every.expand(len(batch), -1))
        happened, exposure = ((part[:, :, 0] * batch.valid[..., None]).cpu().numpy() for part in targets)
        at_risk[: batch.steps] += exposure[..., 0].sum(0)
        events[: batch.steps] += happened.sum(0)
        for guided, count in counts.items():
            scores = incidence.score_draws(pair, batch, guided)[0]
            chosen = np.resize(np.random.default_rng(seed).permutation(scores.shape[2]), count).tolist()
            next_step = (scores[..., 0, :] + scores[..., 1, :] * hazard.distances[0])[:, :, chosen]
            baseline, log_odds = hazard.baseline_at(every)[:, 0].cpu().numpy(), []
            for kind, name in enumerate(grid.schema.onsets):
                drawn = incidence.pooled(pair.core, kind, next_step[:, :, :, kind, None])[0].cpu().numpy()
                usual, same = baseline[:, kind, None], np.random.default_rng([seed, kind])
                log_odds.append(
                    calibrations[name].drawn(drawn, drawn.mean(-1), same, usual) if guided else usual + drawn
                )
            chances = first_event(torch.from_numpy(np.stack(log_odds, -1))[..., None, :])[..., 0, :].numpy()
            expected[guided][:, : batch.steps] += np.einsum("st,stde->dte", exposure[..., 0], chances)

    def replicated(guided: bool) -> xr.Dataset:
        stays, chances = np.ceil(at_risk).astype(int), expected[guided] / np.ceil(at_risk).clip(1)[:, None]
        drawn = rng.multinomial(stays, np.pad(chances * (1 - 1e-6), ((0, 0), (0, 0), (0, 1))))[..., :-1]
        return curves(drawn[None], ("chain", "draw")).assign_coords(chain=[0], draw=np.arange(len(drawn)))

    def curves(counted: NDArray, dims: tuple[str, ...]) -> xr.Dataset:
        coords = {"event": list(grid.schema.onsets), "hour": grid.schema.times(steps + 1)[1:]}
        return xr.Dataset({"event_curve": ((*dims, *coords), _aalen_johansen(counted, at_risk).mT)}, coords)

    return {
        "observed_data": curves(events, ()),
        "posterior_predictive": replicated(True),
        "prior_predictive": replicated(False),
    }


def _aalen_johansen(events: NDArray, at_risk: NDArray) -> NDArray:
    """[..., step, kind] from the `events` in each step."""
    hazards = events / np.maximum(at_risk[:, None], events.sum(-1, keepdims=True)).clip(1e-12)
    spared = np.cumprod(1 - hazards.sum(-1, keepdims=True), -2)
    before = np.concatenate([np.ones_like(spared[..., :1, :]), spared[..., :-1, :]], -2)
    return np.cumsum(hazards * before, -2)
