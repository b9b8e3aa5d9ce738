"""The training loop of one stage."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from tqdm import tqdm

from pyro_ehr.data.batch import Batch
from pyro_ehr.data.grid import Grid
from pyro_ehr.data.hiding import hide_for_training
from pyro_ehr.errors import TrainingError
from pyro_ehr.inference.distributed import Team
from pyro_ehr.inference.objective import Objective
from pyro_ehr.models.stages import Stage
from pyro_ehr.runtime import seeded

Weighted = tuple[Batch, float]
MAX_VALIDATION_BATCHES = 32
# For `Objective.quick`.
QUICK_RATE = 0.05


@dataclass
class Progress:
    """Where a fit stands after an epoch. With the weights, it is all that a checkpoint needs."""

    stage: int = 0
    epoch: int = 0
    best_epoch: int = 0
    best_loss: float = math.inf
    best_weights: dict[str, Tensor] | None = None
    optimizer: dict[str, Any] | None = None
    history: list[list] = field(default_factory=list)


class StageRun:
    """All randomness follows from the seed, the stage and the epoch, so a resumed run repeats an unbroken one."""

    def __init__(
        self, objective: Objective, stage: Stage, train: Grid, validation: Grid | None, team: Team, seed: list[int]
    ) -> None:
        self.objective, self.stage, self.train = objective, stage, train
        self.validation = validation if stage.judged_by else None
        self.team, self.seed, self.model = team, seed, objective.pair.core
        self.steps = -(-min(len(train), stage.stays or len(train)) // stage.batch_size)
        self._kept: tuple[int, list[Weighted]] = -1, []
        self._held_out: list[Weighted] = []

    def run(self, progress: Progress, after_epoch: Callable[[Progress], None], show: bool) -> None:
        """Train from `progress` on, and end, whatever happens, with the best weights so far."""
        stage = self.stage
        with self._frozen() as parameters:
            batch, _ = next(self._batches(self.train, [np.arange(1)], stage.terms, False, 0))
            # A user may have frozen all that the stage would train, or have given its terms no weight.
            if not parameters or not self.objective.begin_stage(batch):
                return
            done, total = progress.epoch * self.steps, stage.epochs * self.steps
            self._parameters, self._optimizer = parameters, self._new_optimizer(parameters)
            self._schedule = LambdaLR(self._optimizer, lambda k: stage.decay((done + k) / self.steps, stage.epochs))
            if progress.optimizer:
                self._optimizer.load_state_dict(progress.optimizer)
            progress.best_weights = progress.best_weights or self._weights()
            try:
                self._refill_caches(progress.epoch)
                bar = tqdm(desc=stage.name, total=total, initial=done, disable=not show)
                with bar, self.team.synchronised(self.objective) as loss_of:
                    while progress.epoch < stage.epochs and progress.epoch - progress.best_epoch < stage.patience:
                        self._run_epoch(progress, loss_of, bar)
                        after_epoch(progress)
                    bar.total = bar.n
            finally:
                self.objective.load_state_dict(progress.best_weights)
                self.objective.zero_grad()

    def _run_epoch(self, progress: Progress, loss_of: nn.Module, bar: tqdm) -> None:
        stage, epoch, started, losses = self.stage, progress.epoch, time.perf_counter(), []
        where = f"epoch {epoch + 1} in the stage {stage.name!r}"
        with self._seeded(epoch):
            for step, (batch, weight) in enumerate(self._epoch(epoch)):
                loss = loss_of(batch) * weight
                losses.append(self.step(loss, self._parameters, self._optimizer, f"step {step + 1} of {where}"))
                self._schedule.step()
                bar.update()
        self.team.agree_on(self.objective)
        train_loss, held_out = self.team.mean(float(np.mean(losses))), self._validate()
        if self.validation is not None and not math.isfinite(held_out):
            raise _diverged(f"the validation loss is not finite after {where}")
        # With nothing held out, or nothing to tell them apart, the latest weights count as the best.
        if not held_out > progress.best_loss:
            progress.best_weights, progress.best_epoch, progress.best_loss = self._weights(), epoch + 1, held_out
        progress.epoch, progress.optimizer = epoch + 1, self._optimizer.state_dict()
        progress.history.append([stage.name, epoch + 1, train_loss, held_out, time.perf_counter() - started])
        bar.set_postfix(loss=train_loss, **({} if self.validation is None else {"validation": held_out}))

    def step(self, loss: Tensor, parameters: list[Tensor], optimizer: torch.optim.Optimizer, where: str) -> float:
        optimizer.zero_grad()
        # Both papers sum their loss over a batch, and set their weight decay against that.
        (loss * self.stage.batch_size).backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, self.stage.max_norm * self.stage.batch_size, foreach=True)
        value = loss.item()
        if not math.isfinite(value + norm.item()):
            raise _diverged(f"the loss or its gradient is not finite at {where}")
        optimizer.step()
        return value

    def _new_optimizer(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        quick, usual = ([p for p in parameters if (p in self.objective.quick) == wanted] for wanted in (True, False))
        optimizer = self.stage.optimizer(usual or quick)
        if usual and quick:
            optimizer.add_param_group({"params": quick, "lr": QUICK_RATE})
        return optimizer

    def _refill_caches(self, epoch: int) -> None:
        """After a resume, repeat the pass that filled these batches' caches, as what they hold may be random."""
        first = epoch - epoch % self.stage.reuse
        if self.stage.frozen and first < epoch:
            # Batch norm learns from a forward pass alone.
            weights = self._weights()
            with self._seeded(first):
                for batch, _ in self._epoch(first):
                    self.objective(batch)
            self.objective.load_state_dict(weights)

    def _seeded(self, epoch: int) -> AbstractContextManager:
        return seeded(int(self._random(1, epoch, self.team.rank).integers(2**62)), self.model.device)

    def _random(self, *keys: int) -> np.random.Generator:
        return np.random.default_rng([*self.seed, *keys])

    def _weights(self) -> dict[str, Tensor]:
        return {name: tensor.detach().clone() for name, tensor in self.objective.state_dict().items()}

    def _batches(self, grid: Grid, groups: list, terms: frozenset[str], cached: bool, key: int) -> Iterator[Weighted]:
        rng = self._random(2, key, self.team.rank)
        for own, weight in map(self.team.share, groups):
            batch = hide_for_training(grid.batch(own), rng, self.stage.hide_rate, self.stage.hide_gaps)
            batch = replace(batch, terms=terms, experts=self.stage.experts, cache={} if cached else None)
            yield self.model.place(batch), weight

    def _epoch(self, epoch: int) -> Iterable[Weighted]:
        stage, generation = self.stage, epoch // self.stage.reuse
        if self._kept[0] != generation:
            groups = self.train.groups(stage.batch_size, self._random(0, generation))[: self.steps]
            batches = self._batches(self.train, groups, stage.terms, bool(stage.frozen), generation + 1)
            if stage.reuse == 1:
                return batches
            # The earlier batches go first, so that both sets are never in memory.
            self._kept = -1, []
            self._kept = generation, list(batches)
        rng = self._random(3, epoch)
        shuffled = (self._kept[1][position] for position in rng.permutation(len(self._kept[1])))
        return ((replace(batch, seed=batch.seed + epoch), weight) for batch, weight in shuffled)

    def _validate(self) -> float:
        """The loss per held-out stay, with the same hidden cells and noise after every epoch."""
        if self.validation is None:
            return math.nan
        if not self._held_out:
            groups = self.validation.groups(64, self._random(4))[: MAX_VALIDATION_BATCHES if self.stage.main else 4]
            # Without gradients the model cannot tell what is safe to cache, so do as training did.
            cached = any(batch.cache for batch, _ in self._kept[1])
            self._held_out = list(self._batches(self.validation, groups, self.stage.judged_by, cached, 0))
        total, stays = 0.0, 0
        with self.objective.pair.evaluating():
            for batch, weight in self._held_out:
                if weight:
                    total, stays = total + self.objective.held_out_loss(batch), stays + len(batch)
        return self.team.mean(total) / self.team.mean(stays)

    @contextmanager
    def _frozen(self) -> Iterator[list[Tensor]]:
        """Freeze what the stage leaves alone, and yield the parameters that remain."""
        objective, stage = self.objective, self.stage
        parts, kept = objective.parts, set[Tensor](p for part in stage.frozen for p in part.parameters())
        kept |= set() if stage.trains_guide else set(objective.of_guide)
        kept |= set(objective.parameters()) - objective.quick if stage.offset == "alone" else set()
        kept |= set(objective.of_offset) if stage.offset == "frozen" else set()
        thawed = [parameter for parameter in kept if parameter.requires_grad]
        parts.train(stage.offset != "alone")
        for part in [*stage.frozen, *([parts["guide"]] if "guide" in parts and not stage.trains_guide else [])]:
            part.eval()
        for parameter in thawed:
            parameter.requires_grad_(False)
        try:
            yield [parameter for parameter in self.objective.parameters() if parameter.requires_grad]
        finally:
            parts.train()
            for parameter in thawed:
                parameter.requires_grad_(True)


def _diverged(what: str) -> TrainingError:
    return TrainingError(
        f"{what}. The likely cause is a changed model or guide that divides by zero or takes a logarithm of it, or too "
        "large a term weight. The model keeps the best weights so far"
    )
