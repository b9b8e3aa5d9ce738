"""The outcomes as `fit` weighs the experts by them: one label for each stay, or a sample of the origins at risk."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyro_ehr.data.batch import EXPERTS, Batch
from pyro_ehr.data.grid import Grid
from pyro_ehr.errors import DataError
from pyro_ehr.inference import incidence, laplace, risk
from pyro_ehr.inference.calibration import Calibration, Cases
from pyro_ehr.inference.laplace import Rows
from pyro_ehr.inference.pair import Pair
from pyro_ehr.models.additive import drift
from pyro_ehr.nn.summaries import Inputs
from pyro_ehr.outcomes.hazard import origins

# The additive expert's columns are held in memory for this many numbers.
MOST_NUMBERS = 80_000_000
MOST_STEPS_OF_A_STAY = 6
ORIGINS_FOR_AN_EVENT, LEAST_ORIGINS, MOST_ORIGINS = 40, 10_000, 50_000
# How many times as many origins are drawn for being at risk as for having an event ahead.
CONTROLS = 3
QUIET_AHEADS = 2


class Scored(NamedTuple):
    """Cases of one outcome, with each one's stay, and its log odds by the members [case, member] and the additive."""

    cases: Cases
    stays: NDArray
    network: NDArray
    additive: NDArray | None


class Labels:
    """The labelled stays of `grids`. A stay goes by its place among those of all the grids."""

    def __init__(self, pair: Pair, grids: list[Grid], seed: int) -> None:
        self.pair, self.grids, self.seed = pair, grids, seed
        self.labels = np.concatenate([grid.labels for grid in grids])
        self.stays = np.flatnonzero(~np.isnan(self.labels))

    @cached_property
    def rows(self) -> list[Rows]:
        """Each stay at a few steps drawn by their weight, and at its last step, which has no weight."""
        (additive,), rng, whole = self.pair.core.additives, np.random.default_rng([self.seed, 5]), None
        count = int(np.clip(2 * MOST_NUMBERS // (len(self.stays) * len(additive.base)) - 1, 1, MOST_STEPS_OF_A_STAY))
        for stays, batch in _batches(self.pair, self.grids, ~np.isnan(self.labels)):
            model = self.pair.core
            every = torch.arange(batch.steps, device=model.device).expand(len(batch), -1)
            running = model.step_weights(batch, every, additive=True).cumsum(-1)
            levels = running.new_tensor((np.arange(count) + rng.random((len(batch), count))) / count) * running[:, -1:]
            steps = torch.cat([(running[:, None] < levels[..., None]).sum(-1), batch.last[:, None]], -1)
            weights = model.weights["outcome"] * running[:, -1:] / count * (torch.arange(count + 1).to(steps) < count)
            inputs, offset = _inputs(self.pair, batch, steps)
            labels = running.new_tensor(self.labels[stays, None])
            some = Rows(additive.columns(inputs), drift(inputs), model.base_log_odds + offset, labels, weights)
            whole = whole or Rows(*(part.new_empty(len(self.stays), *part.shape[1:]) for part in some))
            for filled, part in zip(whole, some, strict=True):
                filled[np.searchsorted(self.stays, stays)] = part
        assert whole
        return [whole]

    def scored(self, checked: NDArray, folds: NDArray | None) -> Iterator[Scored]:
        """The network's scores for the `checked` stays at least; with `folds`, the additive expert's without each."""
        members, additives = self.pair.core.settings.members, self.pair.core.additives
        network = np.concatenate([risk.by_expert(self.pair, grid) for grid in self.grids])[self.stays, :members]
        additive = None if folds is None else laplace.out_of_fold(additives[0], self.rows[0], folds[self.stays])[:, -1]
        yield Scored(Cases.of(self.labels[self.stays]), self.stays, network, additive)


class Origins:
    """As `Labels`, for a sample of the steps at risk. Each is drawn by what it can tell, and weighted to make up."""

    def __init__(self, pair: Pair, grids: list[Grid], seed: int) -> None:
        assert pair.core.hazard
        self.pair, self.grids, self.hazard, self.rng = pair, grids, pair.core.hazard, np.random.default_rng([seed, 5])
        hazard, onsets = self.hazard, np.concatenate([grid.onsets for grid in grids])
        stays, steps = origins(np.concatenate([grid.lengths for grid in grids]), onsets)
        events = np.bincount(onsets[:, 1].astype(int), minlength=hazard.kinds + 1)[1:]
        worth = hazard.ahead_weights[:, None] / hazard.baseline.new_tensor(events + 1)
        if not len(stays):
            raise DataError("no stay is at risk after its first step, so there is nothing to learn a hazard from")
        value = np.concatenate(
            [
                ((happened + CONTROLS * hazard.baseline_at(at).sigmoid()) * worth).sum((1, 2)).double().cpu().numpy()
                for at, happened, _ in hazard.by_origin(onsets[stays], steps)
            ]
        )
        columns = len(pair.core.additives[0].base) // 2 if pair.core.additives else 1
        room = np.clip(ORIGINS_FOR_AN_EVENT * events.sum(), LEAST_ORIGINS, MOST_ORIGINS)
        chance = np.minimum(value * min(room, MOST_NUMBERS // columns) / value.sum(), 1)
        # Evenly spaced along the running sum, so that a stay's origins are spread over its record.
        taken = np.diff(np.floor(self.rng.random() + np.cumsum(chance)), prepend=0) > 0
        self.stays, self.steps, self.count = stays[taken], steps[taken], len(onsets)
        at, self.happened, exposure = map(
            torch.cat, zip(*hazard.by_origin(onsets[self.stays], self.steps), strict=True)
        )
        self.baseline = hazard.baseline_at(at)
        self.weights = exposure * hazard.ahead_weights[:, None] / exposure.new_tensor(chance[taken, None, None])

    @cached_property
    def rows(self) -> list[Rows]:
        """For each kind of event."""
        model, hazard = self.pair.core, self.hazard
        additive, offsets = model.additives[0], self.weights.new_empty(len(self.stays), 1)
        columns = self.weights.new_empty(len(self.stays), 1, len(additive.base) // 2)
        for batch, own, stay in self._batches(np.ones(self.count, bool)):
            every = torch.arange(batch.steps, device=model.device).expand(len(batch), -1)
            (series, context, _), offset = _inputs(self.pair, batch, every)
            at = stay, self.steps[own]
            columns[own, 0], offsets[own, 0] = additive.columns(Inputs(series[at], context[at])), offset[at]
        drifts, weights = hazard.distances.expand(len(columns), -1), model.weights["outcome"] * self.weights
        by_kind = zip(*(part.unbind(-1) for part in (self.baseline, self.happened, weights)), strict=True)
        return [Rows(columns, drifts, baseline + offsets, *targets) for baseline, *targets in by_kind]

    def scored(self, checked: NDArray, folds: NDArray | None) -> Iterator[Scored]:
        """For each kind of event, as `Labels.scored`. The log odds are departures from the baseline."""
        scores = self.scores(checked, frozenset({"network"}))
        for kind in range(self.hazard.kinds):
            cases, origin, ahead = self.cases(kind)
            additive = None
            if folds is not None:
                log_odds = laplace.out_of_fold(self.pair.core.additives[kind], self.rows[kind], folds[self.stays])
                additive = log_odds[origin, ahead] - cases.baseline
            yield Scored(cases, self.stays[origin], self.at_ahead(scores[origin, kind], ahead), additive)

    def calibrations(self) -> dict[str, Calibration]:
        """For each kind of event, taking these stays to be new to the model."""
        model, found = self.pair.core, {}
        scores = self.scores(np.ones(self.count, bool), EXPERTS)
        for kind, name in enumerate(model.schema.onsets):
            cases, origin, ahead = self.cases(kind)
            by_expert = self.weights.new_tensor(self.at_ahead(scores[origin, kind], ahead))
            departures = incidence.pooled(model, kind, by_expert[:, None])[0].double().cpu().numpy()
            found[name] = Calibration.learn(departures, cases) if len(origin) else Calibration()
        return found

    def scores(self, wanted: NDArray, experts: frozenset[str]) -> NDArray:
        """[origin, kind, 2, expert] the posterior means, for the `wanted` stays."""
        scores = None
        for batch, own, stay in self._batches(wanted):
            # Scores are linear in the weights, whose draws come in opposite pairs.
            found = incidence.score_draws(self.pair, replace(batch, experts=experts), draws=2)[0]
            scores = np.full((len(self.stays), *found.shape[3:]), np.nan) if scores is None else scores
            scores[own] = found[stay, self.steps[own]].mean(1).cpu().numpy()
        return np.full((len(self.stays), self.hazard.kinds, 2, 1), np.nan) if scores is None else scores

    def at_ahead(self, scores: NDArray, ahead: NDArray) -> NDArray:
        """From [case, 2, expert] to the departures [case, expert]."""
        return scores[:, 0] + scores[:, 1] * self.hazard.distances.cpu().numpy()[ahead, None]

    def cases(self, kind: int) -> tuple[Cases, NDArray, NDArray]:
        """With each one's origin and step ahead: every event, and a few of an origin's steps without one."""
        parts = self.happened, self.weights, self.baseline
        labels, weights, baseline = (part[..., kind].double().cpu().numpy() for part in parts)
        chance = np.where(labels == 1, 1, np.minimum(QUIET_AHEADS * self.hazard.ahead_weights.cpu().numpy(), 1))
        at = np.nonzero((self.rng.random(chance.shape) < chance) & (weights > 0))
        return Cases(labels[at], (weights / chance)[at], baseline[at]), at[0], at[1]

    def _batches(self, wanted: NDArray) -> Iterator[tuple[Batch, NDArray, NDArray]]:
        """Each batch, its origins, and their stays' places in it."""
        for stays, batch in _batches(self.pair, self.grids, wanted & np.isin(np.arange(self.count), self.stays)):
            place = np.full(self.count, -1)
            place[stays] = np.arange(len(stays))
            own = np.flatnonzero(place[self.stays] >= 0)
            yield batch, own, place[self.stays[own]]


def _batches(pair: Pair, grids: list[Grid], wanted: NDArray) -> Iterator[tuple[NDArray, Batch]]:
    for start, grid in zip(np.cumsum([0, *map(len, grids)]), grids, strict=False):
        for group, batch in risk.batches(pair, grid, "trajectory", wanted[start : start + len(grid)]):
            yield start + group, batch


def _inputs(pair: Pair, batch: Batch, steps: Tensor) -> tuple[Inputs, Tensor]:
    """The summaries at `steps` [stay, step], and the mean of a user's offset there."""
    model, offset = pair.core, batch.values.new_zeros(steps.shape)
    if model.has_offset:
        drawn = pair.run(replace(batch, experts=frozenset({"additive"})), 16)[0].get("offset")
        offset = offset if drawn is None else drawn.reshape(-1, len(batch), batch.steps).mean(0).gather(-1, steps)
    with pair.evaluating():
        assert model.summaries
        return model.summaries(batch, steps, model.estimate(batch)), offset
