"""For test_torchrun.py: one of two processes. The first launch ends with both being killed, and the second resumes."""

import os
import signal
import sys
import warnings
from itertools import count
from pathlib import Path
from unittest import mock

import torch
from tiny import KINDS, TRAIN, build, quick_fit, weights_of
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pyro_ehr.inference.distributed import Team
from pyro_ehr.inference.training import StageRun

# In batches of 2, the last of 7 stays leaves one process with none. So does a lone validation stay.
UNEVEN = TRAIN.select(TRAIN.stays[:7]).until("5h")
HELD_OUT = TRAIN.select(TRAIN.stays[7:14]).until("5h")


def train(kind, checkpoints=None):
    model, guide = build(kind, UNEVEN)
    posterior = quick_fit(model, guide, UNEVEN, batch_size=2, validation=HELD_OUT, checkpoints=checkpoints)
    history = posterior.history.drop(columns="seconds").fillna(0).to_dict("list")
    return weights_of(model, guide), history | {query: vars(found) for query, found in posterior.calibrations.items()}


def gradients(batch_size):
    """At each step of a fit of the GP alone, whose loss draws nothing at random."""
    cohort, found = UNEVEN.with_labels(None), []
    model, guide = build("mgp", cohort, emission="gaussian")

    def record(*_):
        found.append(torch.cat([parameter.grad.flatten() for parameter in model.gp.parameters()]))

    with register_optimizer_step_pre_hook(record):
        quick_fit(model, guide, cohort, epochs=1, batch_size=batch_size, validation=HELD_OUT.select(HELD_OUT.stays[0]))
    return torch.stack(found)


def before_each_step(call):
    step = StageRun.step
    StageRun.step = lambda *arguments: (call(), step(*arguments))[1]


if __name__ == "__main__":
    warnings.simplefilter("error")
    folder, launch, rank = Path(sys.argv[1]), sys.argv[2], os.environ["RANK"]
    # Each process has a folder of its own, as on machines that share no disk.
    checkpoints, steps = folder / f"checkpoints-{rank}", count(1)
    if launch == "first":
        results = {kind: train(kind) for kind in KINDS} | {"shared": [gradients(size) for size in (2, 3, 7)]}
        with mock.patch("pyro_ehr.inference.fitting.team_on", Team):
            results["alone"] = [gradients(size) for size in (2, 3, 7)]
        torch.save(results, folder / f"first-{rank}.pt")
        # In the stage's second epoch, of four steps each.
        before_each_step(lambda: next(steps) == 6 and os.kill(os.getpid(), signal.SIGKILL))
        train("vrnn", checkpoints)
    else:
        before_each_step(lambda: next(steps))
        torch.save([train("vrnn", checkpoints), next(steps) - 1], folder / f"second-{rank}.pt")
