"""What the record says around each cell to impute, with no model and no parameters."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_ehr.data.batch import Batch
from pyro_ehr.nn.neighbours import next_step, previous_step

DEPTH = 3
ANCHORS = 2 * DEPTH + 2
FACTS = 2 * DEPTH + 7


class Surroundings(NamedTuple):
    """Attributes:

    anchors: [target, ANCHORS] the nearest value before and after, the line between them, farther ones, the stay's mean.
    facts: [target, FACTS] how near those are, the time, how full the step is, and the series' habits in this stay.
    step_view: [stay, time, 2 features] the mask, and how far each measurement lies off the line between its neighbours.
    neighbours: [2, target] the flat positions of the nearest measurements; the target's own where there is none.
    series: [target] the flat position in [stay, feature].
    """

    anchors: Tensor
    facts: Tensor
    step_view: Tensor
    neighbours: Tensor
    series: Tensor


def surroundings(batch: Batch, longest: int) -> Surroundings:
    """Times and counts are capped at `longest` steps, so that a longer stay than any in training looks familiar."""
    values, mask, (steps, features) = batch.values, batch.mask, batch.values.shape[1:]

    def log(count: Tensor) -> Tensor:
        return count.clamp(max=longest).to(values.dtype).log()

    earlier, later = previous_step(mask), next_step(mask)
    before, after = values.gather(1, earlier.clamp(min=0)), values.gather(1, later.clamp(min=0))
    before, after = torch.where(earlier < 0, after, before), torch.where(later < 0, before, after)
    before, after = (side * ((earlier >= 0) | (later >= 0)) for side in (before, after))
    now = torch.arange(steps, dtype=values.dtype, device=values.device)[:, None]
    between = torch.lerp(before, after, ((now - earlier) / (later - earlier).clamp(min=1)).clamp(0, 1))

    count, follows = mask.sum(1), mask & (earlier >= 0)
    usual, pairs, change = (
        values.sum(1) / count.clamp(min=1),
        (count - 1).clamp(min=1),
        (values - before).abs() * follows,
    )
    # Unlike a square root, the norm has a gradient where a series does not vary.
    spread = torch.linalg.vector_norm((values - usual[:, None]) * mask, dim=1) / pairs.to(values.dtype).sqrt()
    volatility, ties = change.sum(1) / pairs, ((change < 1e-4) & follows).sum(1) / pairs
    habits = torch.stack([usual, log(count + 1) / 2, spread, volatility, (volatility + 0.02).log() / 2, ties], -1)

    cell = batch.targets
    time, series = cell // features % steps, cell // (steps * features) * features + cell % features
    habits = habits.flatten(0, 1)[series]
    anchors, nearness, neighbours = [part.flatten()[cell] for part in (before, after, between)], [], []
    for side, value in ((earlier.flatten(), anchors[0]), (later.flatten(), anchors[1])):
        step = side[cell]
        for depth in range(DEPTH):
            source = torch.where(step < 0, cell, cell + (step - time) * features)
            value = torch.where(step < 0, value, values.flatten()[source])
            nearness.append(torch.where(step < 0, 0.0, 2 / (1 + log((step - time).abs()))))
            step = torch.where(step < 0, step, side[source])
            if depth:
                anchors.append(value)
            else:
                neighbours.append(source)
    seen_in_step = mask.sum(-1).flatten()[cell // features].to(values.dtype)
    return Surroundings(
        torch.stack([*anchors, habits[:, 0]], -1),
        torch.cat([torch.stack([*nearness, log(time + 1) / 2, seen_in_step.log1p()], -1), habits[:, 1:]], -1),
        torch.cat([mask.to(values.dtype), (values - between) * mask], -1),
        torch.stack(neighbours),
        series,
    )
