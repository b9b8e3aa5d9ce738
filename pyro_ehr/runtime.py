"""The device, seed and checks that a run uses, set without changing the user's own."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import pyro
import torch

from pyro_ehr.errors import SettingError

# Under `with HOST`, the index spares `torch.get_default_device` from making a tensor to find one.
HOST = torch.device("cpu", 0)
# Pyro's handlers and torch's random state belong to the whole process, so threads take turns.
TURN = threading.RLock()


def usable_device(name: str | torch.device | None) -> torch.device:
    """By default torch's own default if that is not the CPU, or a GPU where there is one; under torchrun, our own."""
    usual = torch.get_default_device()
    try:
        device = torch.device(name or ("cuda" if usual.type == "cpu" and torch.cuda.is_available() else usual))
    except RuntimeError as error:
        raise SettingError(f"device={name!r} is not a device such as 'cpu' or 'cuda'") from error
    if device.type == "cuda" and not torch.cuda.is_available():
        raise SettingError(f"device={name!r} was asked for, but torch finds no GPU")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    return device


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch for the block, and leave the user's random state as it was. Other threads' runs wait for it."""
    with TURN, torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index or 0].manual_seed(seed)
        yield


@contextmanager
def unchecked() -> Iterator[None]:
    """Skip the checks of distributions' arguments, each of which waits for a GPU."""
    # Pyro would leave torch's own switch set like its own.
    torch_checks = _torch_checks()
    try:
        with pyro.validation_enabled(False):
            yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(torch_checks)


def _torch_checks() -> bool:
    """torch has a public way to set this switch and none to read it, so see whether a bad argument is refused."""
    try:
        torch.distributions.Exponential(torch.zeros((), device=HOST))
    except ValueError:
        return True
    return False
