"""The processes that share one `fit` under torchrun."""

import atexit
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import nn
from torch.nn.parallel import DistributedDataParallel


@dataclass(frozen=True)
class Team:
    """One process alone is a team of size 1."""

    device: torch.device
    rank: int = 0
    size: int = 1

    def share(self, group: NDArray[np.intp]) -> tuple[NDArray[np.intp], float]:
        """This process's stays of a batch, and the weight that makes the team's mean loss that of the whole batch.

        A process that is left without a stay takes one at no weight, as the others wait for its gradient.
        """
        own = group[self.rank :: self.size]
        return (own if len(own) else group[:1]), len(own) * self.size / len(group)

    @contextmanager
    def synchronised(self, objective: nn.Module) -> Iterator[nn.Module]:
        """`objective`, with its gradients averaged over the team."""
        if self.size == 1:
            yield objective
            return
        # Most stages leave some parameters unused. Where none is, DDP would print advice, so it gets a spare one.
        wrapped = nn.Sequential(objective)
        wrapped.spare = nn.Parameter(torch.zeros(1, device=self.device))
        with warnings.catch_warnings():
            # A gradient that is laid out otherwise than its parameter costs only a copy.
            warnings.filterwarnings("ignore", "Grad strides do not match")
            yield DistributedDataParallel(wrapped, find_unused_parameters=True)

    def mean(self, value: float) -> float:
        if self.size == 1:
            return value
        total = torch.tensor(value, dtype=torch.float64, device=self.device)
        dist.all_reduce(total)
        return total.item() / self.size

    def agree_on(self, module: nn.Module, parameters: bool = False) -> None:
        """Take the first process's batch-norm statistics, which each forward pass moves apart, or all its weights."""
        for tensor in [*module.buffers(), *(module.parameters() if parameters else ())] if self.size > 1 else ():
            dist.broadcast(tensor.detach(), 0)

    def from_first[T](self, value: T) -> T:
        """The first process's `value`, for machines that share no disk."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, 0, device=self.device)
        return values[0]


def is_writer() -> bool:
    """Whether this process is the one that writes files and shows progress."""
    return (dist.get_rank() if dist.is_available() and dist.is_initialized() else int(os.environ.get("RANK", 0))) == 0


def team_on(device: torch.device) -> Team:
    """Join the user's process group, or under torchrun start one. It stays open for later fits in the process."""
    if "TORCHELASTIC_RUN_ID" in os.environ and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    if dist.is_available() and dist.is_initialized():
        return Team(device, dist.get_rank(), dist.get_world_size())
    return Team(device)
