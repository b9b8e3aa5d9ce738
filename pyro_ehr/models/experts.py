"""From the experts' scores to the outcome's likelihood and the log odds."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_ehr.data.batch import Batch
from pyro_ehr.errors import SettingError
from pyro_ehr.nn.summaries import at_steps
from pyro_ehr.outcomes import Binary


class Weights(NamedTuple):
    """One draw of the global sites: `readout` [..., row, size], `effects` and `offset` [..., stay, time]."""

    readout: Tensor
    effects: Tensor | None
    offset: Tensor | None


class Risk(NamedTuple):
    """The labels' `log_factor` [..., stay] and `log_odds` [..., row, stay, step], with a row for each expert."""

    log_factor: Tensor
    log_odds: Tensor

    def beside(self, other: "Risk | None") -> "Risk":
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
    if offset is not None:
        offset = at_steps(offset[..., None], steps.clamp(max=batch.steps - 1))[..., 0].unsqueeze(-3)
    if batch.is_training:
        shifted = score if offset is None else outcome.score(outcome.log_odds(score) + offset)
        log_factor = (outcome.log_factor(shifted, batch.labels[:, None]) * weight).sum((-3, -1)) * batch.labelled
    if not batch.every_step:
        latest = ((steps <= batch.last[:, None]).sum(-1, keepdim=True) - 1).clamp(min=0)
        score = at_steps(score[..., None], latest)[..., 0]
        offset = None if offset is None else at_steps(offset[..., None], latest)[..., 0]
    log_odds = outcome.log_odds(score)
    return Risk(log_factor, log_odds if offset is None else log_odds + offset)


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
