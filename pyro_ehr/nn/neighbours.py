"""Finding the measurements on either side of a step."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def latest_step(mask: Tensor) -> Tensor:
    """For `mask` [..., time, feature], the last step up to and including each that has a measurement, or -1."""
    steps = torch.arange(1, mask.shape[-2] + 1, dtype=torch.int32, device=mask.device)[:, None]
    latest, reach = steps * mask, 1
    # A running maximum by doubling. `cummax` also finds positions, and is several times slower on a CPU.
    while reach < len(steps):
        latest[..., reach:, :] = torch.maximum(latest[..., reach:, :], latest[..., :-reach, :])
        reach *= 2
    return latest.sub_(1).long()


def previous_step(mask: Tensor) -> Tensor:
    """The same, strictly before each step."""
    return pad(latest_step(mask), (0, 0, 1, -1), value=-1)


def steps_since(latest: Tensor, before: Tensor | None, start: int) -> Tensor:
    """Steps since a measurement, from `latest_step` or `previous_step` of a batch that begins at step `start`.

    `before` is what this gave, with `latest_step`, at the step before the batch. With no measurement yet, the count
    runs from the step before the stay's first.
    """
    now = torch.arange(latest.shape[-2], device=latest.device)[:, None]
    return now - torch.where(latest < 0, -1 - (start if before is None else before), latest)


def next_step(mask: Tensor) -> Tensor:
    """The first step with a measurement strictly after each, or -1."""
    mirrored = previous_step(mask.flip(-2)).flip(-2)
    return torch.where(mirrored < 0, -1, mask.shape[-2] - 1 - mirrored)
