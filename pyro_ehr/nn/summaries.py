"""What the risk networks see of a stay at each step: running summaries of each feature, and its context."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pyro_ehr.data.batch import Batch
from pyro_ehr.nn.neighbours import latest_step, steps_since


class Running(NamedTuple):
    """Where the summaries stand after a batch's last step, each [stay, 1, channel]."""

    sums: Tensor
    last: Tensor
    age: Tensor
    extremes: Tensor


class Inputs(NamedTuple):
    """At each chosen step: `series` [..., stay, step, channel, feature] and `context` [stay, step, channel]."""

    series: Tensor
    context: Tensor
    state: Running | None = None

    def at_steps(self, steps: Tensor | None) -> Inputs:
        series = at_steps(self.series.flatten(-2), steps).unflatten(-1, self.series.shape[-2:])
        return Inputs(series, at_steps(self.context, steps), self.state)


def at_steps(per_step: Tensor, steps: Tensor | None) -> Tensor:
    """From [..., stay, time, channel] to the `steps` [stay, step] of each stay; None keeps all."""
    if steps is None:
        return per_step
    return per_step.gather(-2, steps[..., None].expand(*per_step.shape[:-2], -1, per_step.shape[-1]))


class Summaries(nn.Module):
    """Causal summaries that do not grow with a stay's length, so a stay may be longer than any in training.

    Levels (the last value, a mean weighted toward recent steps, the plain mean) come with their absolute values, as
    risk is often U-shaped. Habits are the rate of measurement, the spread and the total; a flag marks any measurement.
    With `estimated`, the model adds its own estimate as a level and its uncertainty as a habit; otherwise the age of
    the last value stands in for the uncertainty. With `extremes`, the first, lowest and highest values lead. With
    `longest`, the context also says how far a stay has run past the usual `steps`, up to that many.
    """

    HABITS = 4
    centre: Tensor
    gain: Tensor

    def __init__(
        self, features: int, treatments: int, static: int, steps: int, estimated: bool, extremes: bool, longest: int = 0
    ) -> None:
        super().__init__()
        self.features, self.steps, self.longest = features, steps, longest
        self.clocks = 3 if longest else 2
        self.context_size = static + 3 * treatments + self.clocks
        # The last channels are the levels and the habits. The absolute levels and the flag come before them.
        self.graded = 3 + estimated + self.HABITS
        self.extremes = 3 * extremes
        self.channels = self.extremes + 3 + estimated + 1 + self.graded
        self.register_buffer("centre", torch.zeros(self.channels, features))
        self.register_buffer("gain", torch.ones(self.channels, features))

    def forward(
        self,
        batch: Batch,
        steps: Tensor | None = None,
        estimate: tuple[Tensor, Tensor] | None = None,
        past: Running | None = None,
    ) -> Inputs:
        """`steps` is as in `at_steps`; `estimate` is a mean and a spread, each [..., stay, time, feature]."""
        values, mask, given = batch.values, batch.mask.to(batch.values.dtype), batch.treatments
        time = torch.arange(1, batch.steps + 1, dtype=values.dtype, device=values.device)[:, None] + batch.start
        recency = (time / self.steps).square()
        amount = batch.counts * values.exp()
        parts = [mask, values, values.square(), mask * recency, values * recency, batch.counts * recency, amount]
        parts += [given, given * recency, recency.expand(len(values), -1, -1)]
        sums, latest = torch.cat(parts, -1).cumsum_(-2), latest_step(batch.mask)
        last, age = values.gather(-2, latest.clamp(min=0)), steps_since(latest, past and past.age, batch.start)
        if past:
            sums, last = sums + past.sums, torch.where(latest < 0, past.last, last)
        count, total, squares, weight, weighted, draws, amount, doses, recent_doses, all_weight = at_steps(
            sums, steps
        ).split([part.shape[-1] for part in parts], -1)
        elapsed = at_steps(time.expand(len(values), -1, -1), steps)

        mean = total / count.clamp(min=1)
        levels = [at_steps(last, steps), weighted / weight.clamp(min=1e-12), mean]
        if estimate is None:
            doubt = at_steps(age, steps).clamp(max=self.steps).to(values.dtype).log1p() / 2
        else:
            levels.append(at_steps(estimate[0], steps))
            doubt = at_steps(estimate[1], steps)
        variance = (squares / count.clamp(min=1) - mean.square()).clamp(min=0)
        habits = [2 * (draws / all_weight).sqrt(), (variance + 0.01).log() / 2, (amount / elapsed + 0.02).log(), doubt]
        extremes = _extremes(batch, past and past.extremes) if self.extremes else values[..., :0]
        channels = [*at_steps(extremes, steps).nan_to_num(posinf=0, neginf=0).split(self.features, -1)][: self.extremes]
        channels += [*(level.abs() for level in levels), count.clamp(max=1), *levels, *habits]
        series = self.standardised_(torch.stack(torch.broadcast_tensors(*channels), -2))

        progress = (elapsed / self.steps).clamp(max=1)
        static = batch.static[:, None].expand(-1, progress.shape[1], -1)
        therapy = [doses.clamp(max=1) / 2, 1.5 * recent_doses / all_weight, 1.5 * doses / elapsed]
        overtime = [(elapsed.clamp(self.steps, self.longest) / self.steps).log()] if self.longest else []
        context = torch.cat([static, *therapy, *overtime, 2 * progress - 1, progress.log() / 2 + 0.5], -1)
        return Inputs(series, context, Running(sums[:, -1:], last[:, -1:], age[:, -1:], extremes[:, -1:]))

    def standardised_(self, series: Tensor) -> Tensor:
        """In place, as this is a batch's largest tensor."""
        return series.sub_(self.centre).mul_(self.gain).clamp_(-4, 4)

    @torch.no_grad()
    def standardise(self, sample: Tensor) -> Tensor:
        """Centre every channel on `sample` [step, channel, feature], and bring the habits to one size.

        Returns [step, feature] whether each feature had been measured.
        """
        self.centre.copy_(sample.mean(0))
        self.gain[-self.HABITS :] = 0.7 / (sample[:, -self.HABITS :].std(0, correction=0) + 0.1)
        return sample[:, -self.graded - 1] > 0.5


def _extremes(batch: Batch, past: Tensor | None) -> Tensor:
    """[stay, time, 3 features] each feature's first, lowest and highest value so far; infinite before it has any."""
    values, unseen = batch.values, ~batch.mask
    first = values.gather(1, batch.mask.byte().argmax(1, keepdim=True))
    # Time goes last, where a CPU scans it several times as fast.
    signed = torch.cat([-values, values], -1).masked_fill(unseen.repeat(1, 1, 2), -torch.inf)
    least, highest = signed.mT.contiguous().cummax(-1).values.mT.chunk(2, -1)
    first, lowest = torch.where(highest.isinf(), highest, first), -least
    if past is not None:
        was_first, was_lowest, was_highest = past.chunk(3, -1)
        first = torch.where(was_first.isinf(), first, was_first)
        lowest, highest = lowest.minimum(was_lowest), highest.maximum(was_highest)
    return torch.cat([first, lowest, highest], -1)
