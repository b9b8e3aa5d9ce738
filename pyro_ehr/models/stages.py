"""A model's plan for `fit`: which terms of its objective to train when, and how."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor, nn

from pyro_ehr.data.batch import EXPERTS
from pyro_ehr.data.schema import Schema
from pyro_ehr.nn.optim import OrthogonalAdam

if TYPE_CHECKING:
    from pyro_ehr.models import MGPMS, VRNN, Model

STEPS_AT_RISK = 2_500_000


@dataclass(frozen=True)
class Stage:
    """One run of an optimiser over some terms of the objective.

    Attributes:
        terms: the terms to train.
        judged_by: those whose validation loss decides when to stop; none, to run all epochs.
        optimizer: builds the optimiser for the parameters that are not frozen.
        decay: the learning rate's factor, given the epoch (from 0, with its fraction) and the number of epochs.
        frozen: parts that stay as they are. The model may cache their output in `Batch.cache`.
        trains_guide: false freezes the guide as well.
        experts: whose likelihood the term "outcome" holds.
        offset: whether the parameters of a user's `offset` train with the rest, alone, or not at all.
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
    experts: frozenset[str] = EXPERTS
    offset: Literal["trained", "alone", "frozen"] = "trained"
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
    batch_size = int(np.clip(schema.stays // 32, 16, 192))
    if schema.onsets:
        # Every step at risk is a case, so a large cohort needs few passes.
        epochs = int(np.clip(round(STEPS_AT_RISK / (schema.stays * schema.usual_steps)), 2, epochs))
    return Stage("risk", terms, frozenset({"outcome"}), epochs, batch_size, adam(rate), max_norm=5.0, main=True)


def emission_stages(model: Model, frozen: tuple[nn.Module, ...]) -> list[Stage]:
    """One stage, or none for an emission that has nothing to learn."""
    if not model.learns_emission:
        return []
    schema, emission = model.schema, model.emission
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
        # The emission learns from hidden cells alone, so it gets more of them.
        hide_rate=model.settings.hide_rate + 0.07,
        hide_gaps=True,
        reuse=2,
        stays=stays,
        max_norm=100.0,
        patience=8,
        main=not schema.labelled,
    )
    return [stage]


def all_then_emission(model: Model) -> list[Stage]:
    """Every term but the emission's together, and then the emission on the frozen rest."""
    terms = frozenset(model.weights) - {"emission"}
    stage = replace(risk_stage(model.schema, terms, epochs=10, rate=3e-3), hide_rate=model.settings.hide_rate)
    # A subclass may hold parameters outside any part.
    parts = *model.children(), nn.ParameterList(model.parameters(recurse=False))
    emission = emission_stages(model, frozen=tuple(part for part in parts if part is not model.emission))
    first = stage if model.predicts_risk else replace(stage, judged_by=terms)
    return [first, *(replace(later, main=False, epochs=8) for later in emission)]


def of_vrnn(model: VRNN) -> list[Stage]:
    stage, *emission = all_then_emission(model)
    stage = replace(stage, name="vrnn", judged_by=frozenset({"outcome" if model.predicts_risk else "imputation"}))
    if model.settings.recipe == "paper":
        stage = replace(stage, epochs=80, batch_size=64, patience=20, decay=lambda at, _: 0.5 ** (at // 20))
        stage = replace(stage, optimizer=lambda p: torch.optim.RAdam(p, 1e-3, weight_decay=1e-3, foreach=True))
    return [stage, *emission]


def of_mgp_ms(model: MGPMS) -> list[Stage]:
    """The GP first, and then the emission and the head on its cached output; or, if `joint`, GP and head together."""
    schema, terms = model.schema, frozenset({"measurements"})
    # The filter's memory for the gradient grows with the steps and the square of its state.
    batch_size = int(np.clip(2e8 / schema.steps / (3 * model.gp.features) ** 2 / 4, 1, 16))
    per_epoch = min(schema.stays, 80 * batch_size)
    epochs = int(np.clip(160 * batch_size // per_epoch, 4, 12))
    alone = not model.predicts_risk and not model.learns_emission
    gp = Stage("gp", terms, terms, epochs, batch_size, adam(0.02), trains_guide=False, stays=per_epoch, main=alone)
    emission = emission_stages(model, frozen=(model.gp,))
    if not model.predicts_risk:
        return [gp, *emission]
    risk = risk_stage(schema, frozenset(model.weights) - {"measurements", "emission"}, epochs=10, rate=2e-3)
    if model.settings.recipe == "paper":
        # The paper gives 0.03, far above the rates at which Adam trains a Transformer of this size.
        risk = replace(risk, epochs=100, batch_size=50, optimizer=adam(3e-4, 1e-3), patience=10)
        risk = replace(risk, decay=lambda at, _: 0.95 ** int(at))
    if model.settings.joint:
        return [replace(risk, terms=risk.terms | terms), *emission]
    return [gp, *emission, replace(risk, frozen=(model.gp,), reuse=1_000_000)]


def offset_stage(model: Model, risk: Stage) -> Stage:
    """About a hundred large steps for a user's offset, so that the experts cannot take over what it is there for."""
    stays = min(model.schema.stays, 12_800)
    epochs = max(1, round(100 / -(-stays // 128)))
    experts = frozenset({"additive" if model.additive else "network"})
    terms = frozenset({"outcome", "weights"})
    stage = Stage("offset", terms, frozenset(), epochs, 128, adam(0.05), experts=experts, offset="alone", stays=stays)
    return replace(stage, frozen=risk.frozen, reuse=epochs, patience=epochs)
