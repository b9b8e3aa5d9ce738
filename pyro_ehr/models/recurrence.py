"""One run of a recurrence over a batch. Guide and model each make one, and the model's reuses the guide's steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_ehr.data.batch import Batch
from pyro_ehr.nn.stacked import Alive


class _Taken(NamedTuple):
    z: Tensor
    before: Any
    record: Any
    step: Any


class Run:
    """Tensors are [..., lane, stay, channel]. The model's lanes advance together.

    Args:
        step: from z_t, the hidden state and `record.given[t]` to a named tuple that has the next `hidden`.
        prepare: makes the `record`, which is all that follows from the data alone.
        first: the hidden state before the batch.
    """

    def __init__(self, batch: Batch, step: Callable, prepare: Callable[[Batch], Any], first: Tensor) -> None:
        self.batch, self.hidden, self.steps = batch, first, list[Any]()
        self._step, self._prepare, self._record = step, prepare, None

    @property
    def record(self) -> Any:
        if self._record is None:
            self._record = self._prepare(self.batch)
        return self._record

    @property
    def evidence(self) -> Tensor:
        """F^x of eq. 4 for the step to come."""
        return _like(self.record.given[len(self.steps)].evidence, self.hidden)

    @property
    def alive(self) -> Alive:
        """What batch norm needs at the step to come."""
        return self.record.given[len(self.steps)].alive

    def advance(self, z: Tensor) -> None:
        """Take the next step with `z` as its site holds it. The guide's step stands if it had this very z and past."""
        key, before = (self._step, len(self.steps), torch.is_grad_enabled()), self.steps[-1] if self.steps else None
        taken = self.batch.memo.pop(key, None)
        if taken is None or taken.z is not z or taken.before is not before:
            lanes, hidden = (z if z.dim() > 2 else z.expand(len(self.batch), -1, -1)).transpose(-3, -2), self.hidden
            if lanes.shape[:-1] != hidden.shape[:-1]:
                shape = torch.broadcast_shapes(lanes.shape[:-1], hidden.shape[:-1])
                lanes, hidden = lanes.expand(*shape, -1), hidden.expand(*shape, -1)
            step = self._step(lanes, hidden, self.record.given[len(self.steps)])
            taken = self.batch.memo[key] = _Taken(z, before, self.record, step)
        self._record, self.hidden = taken.record, taken.step.hidden
        self.steps.append(taken.step)

    def path(self, name: str) -> Tensor:
        """One field of every step, as [..., lane, stay, time, channel] in each lane's own direction."""
        return torch.stack([_like(getattr(step, name), self.hidden) for step in self.steps], -2)


def in_time_order(by_lane: Tensor, batch: Batch, directions: int) -> Tensor:
    """Turn the backward lanes of [..., lane, stay, time, channel] round. Each starts at its stay's own end."""
    if directions == 1:
        return by_lane
    now = torch.arange(batch.steps, device=by_lane.device)
    starts = torch.arange(len(batch), device=now.device)[:, None] * batch.steps
    mirror = (starts + torch.where(batch.valid, batch.last[:, None] - now, now)).flatten()
    forward, backward = by_lane.chunk(2, -4)
    return torch.cat([forward, backward.flatten(-3, -2).index_select(-2, mirror).view(forward.shape)], -4)


def alive_by_step(batch: Batch) -> list[Alive]:
    """The stays that have each step. One stay alone has no batch statistics."""
    longest_first = batch.last.argsort(descending=True, stable=True)
    counts = (batch.lengths > np.arange(batch.steps)[:, None]).sum(1).tolist()
    return [None if count < 2 else True if count == len(batch) else longest_first[:count] for count in counts]


def _like(part: Tensor, hidden: Tensor) -> Tensor:
    """`part` with the leading axes of `hidden`, which gains them from the first z that has particles."""
    return part if part.shape[:-1] == hidden.shape[:-1] else part.expand(*hidden.shape[:-1], -1)
