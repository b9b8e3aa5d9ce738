"""A model's plan for `fit`: which terms of its objective to train when, and how."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from pyro_ehr.data.schema import Schema
from pyro_ehr.nn.optim import OrthogonalAdam


@dataclass(frozen=True)
class Stage:
    """One run of an optimiser over some terms of the objective.

    Attributes:
        terms: the terms to train.
        judged_by: those whose validation loss decides when to stop.
        optimizer: builds the optimiser for the parameters that are not frozen.
        decay: the learning rate's factor, given the epoch (from 0, with its fraction) and the number of epochs.
        frozen: parts that stay as they are. The model may cache their output in `Batch.cache`.
        trains_guide: false freezes the guide as well.
        hide_rate, hide_gaps: as in `data.hiding.hide_for_training`.
        reuse: for how many epochs a set of batches, with its hidden cells and its cache, is kept.
        stays: an epoch draws at most this many, for parts that more data would only slow down.
        max_norm: the bound on the gradient's norm, per stay.
        main: whether `fit`'s `epochs` and `batch_size` set this stage's; they only cap those of the others.
    """

    name: str
    terms: frozenset[str]
    judged_by: frozenset[str]
    epochs: int
    batch_size: int
    optimizer: Callable[[list[Tensor]], torch.optim.Optimizer]
    decay: Callable[[float, int], float] = lambda epoch, epochs: min(0.1 + 10 * epoch / epochs, 1 - epoch / epochs)
    frozen: tuple[nn.Module, ...] = ()
    trains_guide: bool = True
    hide_rate: float = 0.0
    hide_gaps: bool = False
    reuse: int = 1
    stays: int | None = None
    max_norm: float = float("inf")
    patience: int = 5
    main: bool = False


def adam(rate: float, weight_decay: float = 0.0) -> Callable[[list[Tensor]], torch.optim.Optimizer]:
    return lambda parameters: torch.optim.Adam(parameters, rate, weight_decay=weight_decay, fused=True)


def risk_stage(schema: Schema, terms: frozenset[str], epochs: int, rate: float) -> Stage:
    """Batches grow with the cohort, so that a small one still gets enough steps and a large one is not slow."""
    batch_size = int(np.clip(schema.stays // 48, 16, 128))
    return Stage("risk", terms, frozenset({"outcome"}), epochs, batch_size, adam(rate), max_norm=5.0, main=True)


def emission_stages(schema: Schema, emission: nn.Module, frozen: tuple[nn.Module, ...]) -> list[Stage]:
    """One stage, or none for an emission that has nothing to learn."""
    if not any(True for _ in emission.parameters()):
        return []
    matrices = [getattr(emission, name).weight for name in getattr(emission, "DENSE", ())]
    terms, stays = frozenset({"emission"}), min(schema.stays, max(256, 200_000 // schema.usual_steps))
    stage = Stage(
        "emission",
        terms,
        terms,
        epochs=16,
        batch_size=int(np.clip(stays // 24, 8, 32)),
        optimizer=lambda parameters: OrthogonalAdam(parameters, matrices, lr=6e-3),
        frozen=frozen,
        trains_guide=False,
        hide_rate=0.17,
        hide_gaps=True,
        reuse=2,
        stays=stays,
        max_norm=100.0,
        patience=8,
        main=not schema.labelled,
    )
    return [stage]
