"""Outcomes in time: from each step at risk, a discrete hazard for each coming step and kind of event."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from pyro_ehr.data.events import ranks_within

ORIGINS_AT_ONCE = 20_000


class Hazard(nn.Module):
    """logit h[t, k, e] = `baseline`[t, k, e] + steady[t, e] + drifting[t, e] * `distances`[k].

    h is the chance of the event e in the k-th step after step t, given the record up to t, no event before that step,
    and none of an earlier kind in it. So any hazards give risks that rise with the horizon and add up to at most 1.
    An expert gives the two scores. Onsets are [stay, 2], as from `data.onsets.in_steps`.

    Attributes:
        baseline: [step, ahead, kind] the log odds of the training stays' life table; its last step serves later ones.
        distances: [ahead] the centred logarithm of the time ahead, along which a record's information fades.
        ahead_weights: [ahead] in the likelihood. They add up to 1, so that an event counts once over all its origins.
        pooled_events: [kind] how many events a cell of the life table is pooled over.
    """

    DRIFT_GAIN = 0.3
    baseline: Tensor
    distances: Tensor
    ahead_weights: Tensor
    pooled_events: Tensor

    def __init__(self, events: list[int], steps: int, aheads: int) -> None:
        super().__init__()
        self.kinds, self.aheads = len(events), aheads
        weights = 1 / (torch.arange(aheads) + aheads / 8)
        weights, logs = weights / weights.sum(), torch.arange(1, aheads + 1).log()
        self.register_buffer("ahead_weights", weights, persistent=False)
        self.register_buffer("distances", self.DRIFT_GAIN * (logs - weights @ logs), persistent=False)
        self.register_buffer("pooled_events", (1.5 * torch.tensor(events).sqrt()).clamp(min=30), persistent=False)
        self.register_buffer("baseline", torch.zeros(steps, aheads, self.kinds))

    def baseline_at(self, steps: Tensor) -> Tensor:
        """[..., ahead, kind] for `steps` [...]."""
        return self.baseline[steps.clamp(max=len(self.baseline) - 1)]

    def log_odds(self, scores: Tensor, steps: Tensor) -> Tensor:
        """From `scores` [..., stay, step, kind, 2] at `steps` [stay, step] to [..., stay, step, ahead, kind]."""
        steady, drifting = scores.unsqueeze(-3).unbind(-1)
        return self.baseline_at(steps) + steady + drifting * self.distances[:, None]

    def targets(self, onsets: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Each [stay, step, ahead, kind]: whether the event happened then, and the share of that step at risk."""
        aheads, kinds = (torch.arange(1, size + 1, device=steps.device) for size in (self.aheads, self.kinds))
        followed, kind = onsets[..., None, None, None, :].unbind(-1)
        left = followed - (steps[..., None] + aheads)[..., None]
        ends = (left == 1) & (kind > 0)
        return (ends & (kind == kinds)).to(left.dtype), left.clamp(0, 1) * ~(ends & (kind < kinds))

    def by_origin(self, onsets: NDArray, steps: NDArray) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """In parts, the `steps` [origin] and their `targets` [origin, ahead, kind], for `onsets` [origin, 2]."""
        for start in range(0, len(steps), ORIGINS_AT_ONCE):
            part = slice(start, start + ORIGINS_AT_ONCE)
            at = torch.from_numpy(steps[part]).to(self.baseline.device)
            happened, exposure = self.targets(self.baseline.new_tensor(onsets[part]), at[:, None])
            yield at, happened[:, 0], exposure[:, 0]

    @torch.no_grad()
    def tabulate(self, lengths: NDArray, onsets: NDArray) -> None:
        """Set the baseline from stays of `lengths` steps.

        Each cell takes in neighbouring origins until it has, or would be expected to have, `pooled_events` events. It
        can so follow a sharp turn where there are many stays, and is flat where there are few.
        """
        stay, step = origins(lengths, onsets)
        totals = self.baseline.new_zeros(2, *self.baseline.shape, dtype=torch.float64)
        for at, *targets in self.by_origin(onsets[stay], step):
            totals.index_add_(1, at, torch.stack(targets).double())

        def shrunk(events: Tensor, exposure: Tensor, toward: Tensor | float) -> Tensor:
            return (events + 0.5) / (exposure + 0.5 / toward)

        running = F.pad(totals.cumsum(1), (0, 0, 0, 0, 1, 0))
        events, exposure = totals.sum(1)
        usual = shrunk(events, exposure, shrunk(events.sum(0), exposure.sum(0), 0.5))
        rate, steps = usual.expand_as(self.baseline), torch.arange(len(self.baseline), device=usual.device)
        for reach in np.unique(np.geomspace(1, len(steps), 40).astype(int) - 1)[::-1].tolist():
            first, last = (steps - reach).clamp(min=0), (steps + reach + 1).clamp(max=len(steps))
            events, exposure = running[:, last] - running[:, first]
            enough = events.maximum(exposure * usual) >= self.pooled_events
            rate = torch.where(enough, shrunk(events, exposure, usual), rate)
        self.baseline.copy_(rate.logit())


def origins(lengths: NDArray, onsets: NDArray) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
    """The stay and the step of each step of a record at whose end the stay is at risk, and still followed."""
    counts = np.clip(np.ceil(onsets[:, 0]).astype(np.int64) - 1, 0, lengths)
    return np.repeat(np.arange(len(counts)), counts), ranks_within(counts).astype(np.int64)


def first_event(log_odds: Tensor) -> Tensor:
    """From the hazards' `log_odds` [..., ahead, kind] to the chance that the first event is of that step and kind."""
    spared = F.logsigmoid(-log_odds).flatten(-2)
    return log_odds.sigmoid() * (spared.cumsum(-1) - spared).exp().view_as(log_odds)


class Onsets(dist.TorchDistribution):
    """Each stay's onset [2] under a `Hazard`.

    `log_prob` is the landmark likelihood (van Houwelingen, 2007): over each expert, origin, step ahead and kind, the
    weighted sum of the hazard's Bernoulli terms while the stay is at risk. Censoring is the mask. `sample` follows the
    record with the pooled hazards of the next step, and is censored one step after the record's end.

    Args:
        scores: [..., expert, stay, step, kind, 2] at `steps` [stay, step].
        weight: [expert, stay, step] of each origin; 0 outside the record.
        shares: [expert, kind] of the pooled log odds.
    """

    arg_constraints: dict = {}  # noqa: RUF012
    support = dist.constraints.real_vector

    def __init__(
        self, hazard: Hazard, scores: Tensor, steps: Tensor, weight: Tensor, shares: Tensor, batch_shape: Any = ()
    ) -> None:
        self.hazard, self.scores, self.steps, self.weight, self.shares = hazard, scores, steps, weight, shares
        shape = torch.broadcast_shapes(batch_shape, (*scores.shape[:-5], len(steps)))
        super().__init__(shape, torch.Size([2]), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Onsets:  # type: ignore[override]
        return Onsets(self.hazard, self.scores, self.steps, self.weight, self.shares, batch_shape)

    def over_first_axis(self) -> Onsets:
        """The Monte Carlo mean over the scores' first axis, whose draws become experts."""
        draws, scores = len(self.scores), self.scores.movedim(0, -6).flatten(-6, -5)
        weight, shares = (torch.cat([part / draws] * draws) for part in (self.weight, self.shares))
        return Onsets(self.hazard, scores, self.steps, weight, shares)

    def log_prob(self, value: Tensor) -> Tensor:
        happened, exposure = self.hazard.targets(value.unsqueeze(-3), self.steps)
        terms = F.logsigmoid(self.hazard.log_odds(self.scores, self.steps) * (2 * happened - 1))
        by_origin = (terms * (exposure * self.hazard.ahead_weights[:, None])).sum((-2, -1))
        total = (by_origin * self.weight).sum((-3, -1))
        return total.expand(torch.broadcast_shapes(total.shape, self.batch_shape))

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        pooled = torch.einsum("...rstec,re->...stec", self.scores, self.shares)
        recorded = self.weight.sum(0) > 0
        next_step = self.hazard.log_odds(pooled, self.steps)[..., 0, :].masked_fill(~recorded[..., None], -math.inf)
        reached = first_event(next_step).flatten(-2).cumsum(-1)
        place = (reached < reached.new_empty(*sample_shape, *self.batch_shape, 1).uniform_()).sum(-1)
        kinds, happens = self.hazard.kinds, place < reached.shape[-1]
        followed = torch.where(happens, place // kinds + 1, recorded.sum(-1)) + 1
        return torch.stack([followed, (place % kinds + 1) * happens], -1).to(reached.dtype)
