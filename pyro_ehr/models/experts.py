"""From the experts' scores to the outcome's likelihood and the log odds."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_ehr.data.batch import Batch
from pyro_ehr.errors import SettingError
from pyro_ehr.nn.summaries import at_steps
from pyro_ehr.outcomes import Binary, Hazard, Onsets


class Weights(NamedTuple):
    """One draw of the global sites: `readout` [..., row, size], `effects` and `offset` [..., stay, time]."""

    readout: Tensor
    effects: Tensor | None
    offset: Tensor | None


class Risk(NamedTuple):
    """The labels' `log_factor` [..., stay] and `log_odds` [..., row, stay, step], with a row for each expert.

    Outcomes in time have the distribution `onsets` in the factor's place, and a row for each kind, score and expert.
    """

    log_factor: Tensor
    log_odds: Tensor
    onsets: Onsets | None = None

    def over_first_axis(self) -> Risk:
        """The Monte Carlo mean."""
        onsets = self.onsets and self.onsets.over_first_axis()
        return Risk(self.log_factor if onsets else self.log_factor.mean(0), self.log_odds.mean(0), onsets)

    def beside(self, other: Risk | None) -> Risk:
        """The rows of both. Each expert has a likelihood of its own, so none can lean on another."""
        if other is None:
            return self
        leading = torch.broadcast_shapes(self.log_odds.shape[:-3], other.log_odds.shape[:-3])
        rows = [risk.log_odds.expand(*leading, -1, -1, -1) for risk in (self, other)]
        return Risk(self.log_factor + other.log_factor, torch.cat(rows, -3))


def judge(batch: Batch, outcome: Binary, score: Tensor, offset: Tensor | None, steps: Tensor, weight: Tensor) -> Risk:
    """From `score` [..., row, stay, step] at `steps` [stay, step], where the loss has the `weight` [row, stay, step].

    Unless the batch wants every step, the log odds are those of the latest step that each stay has.
    """
    log_factor = batch.labels.new_zeros(len(batch))
    offset = _offset_at(batch, offset, steps)
    if batch.is_training:
        shifted = score if offset is None else outcome.score(outcome.log_odds(score) + offset)
        log_factor = (outcome.log_factor(shifted, batch.labels[:, None]) * weight).sum((-3, -1)) * batch.labelled
    log_odds = outcome.log_odds(_wanted(batch, score, steps))
    return Risk(log_factor, log_odds if offset is None else log_odds + _wanted(batch, offset, steps))


def judge_in_time(
    batch: Batch,
    hazard: Hazard,
    experts: list[tuple[Tensor, Tensor, Tensor]],
    offset: Tensor | None,
    steps: Tensor,
) -> Risk:
    """As `judge`. Each expert has scores [..., (kind, 2, member), stay, step], their weight, and its share [kind]."""
    scores = [score.unflatten(-3, (hazard.kinds, 2, -1)) for score, _, _ in experts]
    leading = torch.broadcast_shapes(*(score.shape[:-5] for score in scores))
    joined = torch.cat([score.expand(*leading, *score.shape[-5:]) for score in scores], -3)
    if (offset := _offset_at(batch, offset, steps)) is not None:
        joined = joined + torch.stack([offset, torch.zeros_like(offset)], -4).unsqueeze(-5)
    onsets = None
    if batch.is_training:
        members = [score.shape[-3] for score in scores]
        weights = [weight.expand(count, *steps.shape) for count, (_, weight, _) in zip(members, experts, strict=True)]
        shares = [(share / count).expand(count, -1) for count, (_, _, share) in zip(members, experts, strict=True)]
        onsets = Onsets(hazard, joined.movedim((-5, -4), (-2, -1)), steps, torch.cat(weights), torch.cat(shares))
    return Risk(batch.labels.new_zeros(len(batch)), _wanted(batch, joined.flatten(-5, -3), steps), onsets)


def _offset_at(batch: Batch, offset: Tensor | None, steps: Tensor) -> Tensor | None:
    """[..., 1, stay, step]."""
    return None if offset is None else at_steps(offset[..., None], steps.clamp(max=batch.steps - 1))[..., None, :, :, 0]


def _wanted(batch: Batch, by_step: Tensor, steps: Tensor) -> Tensor:
    if batch.every_step:
        return by_step
    latest = ((steps <= batch.last[:, None]).sum(-1, keepdim=True) - 1).clamp(min=0)
    return at_steps(by_step[..., None], latest)[..., 0]


def aligned(offset: Tensor, readout: Tensor, batch: Batch) -> Tensor:
    """A user's offset as [..., stay, time], with its draws on the axis where the read-out has its own."""
    leading, given = readout.shape[:-2], offset.shape
    draws, (stays, steps) = given[:-2].numel(), (1, 1, *given)[-2:]
    if draws == 1:
        offset = offset.reshape(stays, steps)
    elif leading and draws == leading[0]:
        offset = offset.reshape(draws, *[1] * (len(leading) - 1), stays, steps)
    if stays not in (1, len(batch)) or steps not in (1, batch.steps) or offset.dim() > len(leading) + 2:
        raise SettingError(
            f"`offset` gave the shape {tuple(given)}, which is not [..., stay, step] for {len(batch)} stays of "
            f"{batch.steps} steps. Many draws may be taken at once, so index from the right: effect[..., site, None]"
        )
    return offset.expand(*offset.shape[:-2], len(batch), batch.steps)
