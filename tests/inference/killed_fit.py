"""For test_checkpoints.py: fit each model unbroken, and again while being killed; save both sets of weights."""

import os
import signal
import sys
from itertools import count
from pathlib import Path

import torch
from tiny import DEFAULTS, TRAIN, build, quick_fit, weights_of
from torch.optim.optimizer import register_optimizer_step_post_hook

COHORT = TRAIN.until("6h")


def train(kind, checkpoints=None):
    model, guide = build(kind, COHORT)
    quick_fit(model, guide, COHORT, batch_size=16, validation=0.25, checkpoints=checkpoints)
    return weights_of(model, guide)


def killer(at_call):
    calls = count(1)
    return lambda *_: next(calls) == at_call and os.kill(os.getpid(), signal.SIGKILL)


def unless_lbfgs(hook):
    """The additive expert's steps are in no epoch."""
    return lambda optimizer, *_: isinstance(optimizer, torch.optim.LBFGS) or hook()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for kind in DEFAULTS:
        unbroken = train(kind)
        for moment in ("within an epoch", "within a write"):
            # A fork spares each victim the seconds of importing torch.
            if not (child := os.fork()):
                if moment == "within a write":
                    os.fsync = killer(3)
                else:
                    register_optimizer_step_post_hook(unless_lbfgs(killer(4)))
                train(kind, folder / kind)
                os._exit(0)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        assert list((folder / kind).glob(".partial-*"))
        torch.save([unbroken, train(kind, folder / kind)], folder / f"{kind}.pt")
