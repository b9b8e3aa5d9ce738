"""Running many small operations on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# Below this many numbers, waking other threads costs more than they save.
SMALL = 2**15


@contextmanager
def threads_for(state: Tensor) -> Iterator[None]:
    """Run a time loop on one thread if its `state` is small."""
    threads = torch.get_num_threads()
    if threads == 1 or not state.is_cpu or state.numel() >= SMALL:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
