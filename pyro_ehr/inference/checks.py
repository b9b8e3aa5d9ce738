"""Posterior predictive checks on measurements hidden from the model and on outcomes, as ArviZ data."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyro
import torch
import xarray as xr
from numpy.typing import NDArray
from pyro.poutine import trace
from scipy.special import expit, log_expit

from pyro_ehr.data.batch import Batch
from pyro_ehr.data.grid import Grid
from pyro_ehr.data.hiding import Pattern, hide_for_check
from pyro_ehr.errors import DataError
from pyro_ehr.inference import risk
from pyro_ehr.inference.calibration import Calibration
from pyro_ehr.inference.imputation import Hidden, Imputed, batches, stay_bits
from pyro_ehr.inference.pair import Pair
from pyro_ehr.models.additive_hazards import AdditiveHazards
from pyro_ehr.nn.neighbours import previous_step
from pyro_ehr.nn.quantiles import log_density
from pyro_ehr.runtime import seeded, unchecked

Groups = dict[str, xr.Dataset]


def choose_hidden(
    grid: Grid,
    stays: pd.Index,
    share: float,
    pattern: Pattern,
    block: int,
    features: Sequence[str] | None,
    seed: int,
) -> Hidden:
    names = list(grid.schema.features if features is None else [features] if isinstance(features, str) else features)
    grid.schema.check_names(names, [], [])
    checked = np.isin(grid.schema.features, names) & grid.schema.scaling.learned
    measured = np.split((grid.counts > 0) & checked, grid.steps.starts[1:])
    return [
        hide_for_check(cells, share, pattern, block, np.random.default_rng(stay_bits(stay, seed, "hide")))
        for cells, stay in zip(measured, stays, strict=True)
    ]


def check_measurements(
    pair: Pair, grid: Grid, stays: pd.Index, hidden: Hidden, draws: int, prior_draws: int, seed: int
) -> Groups:
    if not any(mask.any() for mask in hidden):
        raise DataError(
            "no measurement was hidden; raise hold_out, or use more stays or features that the model was trained on"
        )
    scaling, parts = grid.schema.scaling, defaultdict(list)
    for batch in batches(pair, grid, draws, hidden):
        imputed = Imputed(pair, batch)
        stay, time, feature = imputed.cells
        truth = grid.measured(batch.positions)[imputed.cells]
        # A typing error is scored as the farthest value that a draw can take, so that it cannot swamp the mean.
        reached = scaling.to_user(scaling.to_model(truth, feature, clip=False), feature)
        scaled = imputed.knots.new_tensor(scaling.to_model(reached, feature, clip=False))
        earlier = previous_step(batch.mask).numpy()[imputed.cells]
        found = {
            "position": batch.positions[stay],
            "time": time,
            "feature": feature,
            "truth": truth,
            "draws": imputed.draws(draws, stays, seed),
            "log_density": log_density(imputed.knots, scaled).cpu().numpy() + scaling.log_slope(reached, feature),
            "gap": np.where(earlier < 0, np.nan, (time - earlier) * grid.schema.step),
        }
        for name, values in found.items():
            parts[name].append(values)
    position = np.concatenate(parts["position"])
    order = np.argsort(position, kind="stable")
    cells = {name: np.concatenate(values)[order] for name, values in parts.items()}
    feature = cells["feature"]
    coords = {
        "cell": np.arange(len(order)),
        "stay": ("cell", np.asarray(stays)[cells["position"]]),
        "time": ("cell", grid.schema.times(grid.lengths.max())[cells["time"]]),
        "feature": ("cell", np.array(grid.schema.features)[feature]),
    }
    prior = scaling.to_user(_prior_measurements(pair, grid, hidden, prior_draws, seed), feature[:, None])
    mean, spread = grid.moments()
    constants = {"hours_since_last": cells["gap"], "feature_mean": mean[feature], "feature_sd": spread[feature]}
    groups = {
        "posterior": {"imputation": cells["draws"]},
        "posterior_predictive": {"measurement": cells["draws"]},
        "prior_predictive": {"measurement": prior},
        "log_likelihood": {
            "measurement": np.broadcast_to(cells["log_density"][:, None].astype(np.float32), cells["draws"].shape)
        },
        "observed_data": {"measurement": cells["truth"]},
        "constant_data": constants,
    }
    return {name: _group(variables, "cell", coords) for name, variables in groups.items()}


def check_outcomes(
    pair: Pair, grid: Grid, stays: pd.Index, calibration: Calibration, draws: int, prior_draws: int, seed: int
) -> Groups:
    """For a grid of labelled stays. The prior predictive draws the weights from their prior, given the measurements."""

    def chosen(batch: Batch, count: int, guided: bool) -> NDArray:
        rows = risk.expert_draws(pair, batch, guided)[0][:, 0]
        if additive := pair.core.additive:
            assert not isinstance(additive, AdditiveHazards)
            # `drawn` widens a posterior for the model's misfit. The prior is the model's own, as in `Predictive`.
            rows = additive.drawn(rows) if guided else additive.centre(rows)
        drawn = rows.flatten(1).float().cpu().numpy()
        return drawn[:, np.resize(np.random.default_rng(seed).permutation(drawn.shape[-1]), count)]

    posterior, prior = np.empty((len(grid), draws)), np.empty((len(grid), prior_draws))
    for group, batch in risk.batches(pair, grid, "risk"):
        posterior[group], prior[group] = chosen(batch, draws, True), chosen(batch, prior_draws, False)
    posterior = calibration.drawn(posterior, np.random.default_rng(seed))
    chance = np.stack(
        [np.random.default_rng(stay_bits(stay, seed, "outcome")).random(draws + prior_draws) for stay in stays]
    )
    groups = {
        "posterior": {"risk": expit(posterior)},
        "posterior_predictive": {"outcome": (chance[:, :draws] < expit(posterior)).astype(int)},
        "prior_predictive": {"outcome": (chance[:, draws:] < expit(prior)).astype(int)},
        "log_likelihood": {"outcome": log_expit(posterior * (2 * grid.labels[:, None] - 1))},
        "observed_data": {"outcome": grid.labels.astype(int)},
    }
    return {name: _group(variables, "case", {"case": np.asarray(stays)}) for name, variables in groups.items()}


def as_tree(*parts: Groups) -> xr.DataTree:
    """The first part has all the groups."""
    return xr.DataTree.from_dict({name: xr.merge([part[name] for part in parts if name in part]) for name in parts[0]})


def _prior_measurements(pair: Pair, grid: Grid, hidden: Hidden, draws: int, seed: int) -> NDArray[np.float32]:
    """[cell, draw] from the model run with no guide and no values, in the order of the stays."""
    by_position, (steps, stays) = {}, pair.core.capacity
    with pair.evaluating(), seeded(seed, pair.core.device), unchecked():
        for batch in map(grid.batch, grid.groups_within(4 * steps // draws, stays)):
            blank = pair.core.place(replace(batch.asking("replicate"), values=torch.zeros_like(batch.values)))
            with pyro.plate("draws", draws, dim=-3):
                drawn: Any = trace(pair.model).get_trace(blank).nodes["replicate"]["value"]
            for position, stay in zip(batch.positions, drawn[:, 0].movedim(0, -1).float().cpu().numpy(), strict=True):
                by_position[position] = stay[hidden[position].nonzero()]
    return np.concatenate([by_position[position] for position in range(len(grid))])


def _group(variables: dict[str, NDArray], dim: str, coords: dict) -> xr.Dataset:
    """Arrays [item] or [item, draw] as a dataset; draws get ArviZ's leading chain and draw."""
    sample = next(iter(variables.values()))
    if sample.ndim == 1:
        return xr.Dataset({name: (dim, values) for name, values in variables.items()}, coords)
    drawn = {name: (("chain", "draw", dim), values.T[None]) for name, values in variables.items()}
    return xr.Dataset(drawn, {"chain": [0], "draw": np.arange(sample.shape[1]), **coords})
