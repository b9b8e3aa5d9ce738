"""How `fit` trains the two experts of the risk, and then weighs and recalibrates them without wasting a label.

Each member of the network leaves one fold of the patients out, and the additive expert is refitted without each fold.
That gives scores on unseen stays, while the experts as a whole learn from all.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pyro_ehr.data import Cohort
from pyro_ehr.data.batch import Batch
from pyro_ehr.data.grid import Grid
from pyro_ehr.data.splits import fold_numbers
from pyro_ehr.inference import risk
from pyro_ehr.inference.calibration import FOR_TRAINING_STAYS, Calibration, learn_share
from pyro_ehr.inference.laplace import Laplace
from pyro_ehr.inference.objective import Objective
from pyro_ehr.inference.outline import user_functions
from pyro_ehr.inference.pair import Pair
from pyro_ehr.models.additive import Additive
from pyro_ehr.models.informed_normal import InformedNormal
from pyro_ehr.models.stages import Stage, offset_stage

FOLDS = 5
OFFSET_ROUNDS = 3
# `Laplace` takes these methods of the additive expert as given, and does not call them.
ASSUMED = "forward", "sample_prior", "log_prior"


def cross_fits(pair: Pair, probe: Batch) -> bool:
    """Whether members leave folds out. An additive expert that trains by gradient has no scores on unseen stays."""
    model = pair.core
    if not model.predicts_risk or model.settings.members == 1 or model.settings.recipe == "paper":
        return False
    return model.additive is None or _solvable(pair, probe) is not None


class Experts:
    """`cohorts` and `grids` are those of the training stays, and of any that are held out."""

    def __init__(self, objective: Objective, cohorts: list[Cohort], grids: list[Grid], probe: Batch, seed: int) -> None:
        self.objective, self.pair, self.grids, self.seed = objective, objective.pair, grids, seed
        self.folds = [_folds(cohort, seed) for cohort in cohorts]
        self.additive = _solvable(self.pair, probe)
        self._laplace: Laplace | None = None
        if cross_fits(self.pair, probe):
            grids[0].withheld = self.folds[0]

    def plan(self, stages: list[Stage]) -> list[Stage | None]:
        """`stages`, with a user's offset and the additive expert (None) before the network."""
        plan: list[Stage | None] = []
        for stage in stages:
            if "outcome" not in stage.terms or not self.pair.core.predicts_risk:
                plan.append(stage)
                continue
            offset = [offset_stage(self.pair.core, stage)] if self.objective.of_offset else []
            if self.additive is None:
                plan += [*offset, stage]
                continue
            frozen = *stage.frozen, self.additive
            network = replace(stage, experts=frozenset({"network"}), frozen=frozen, offset="frozen")
            # A GP that trains with the network changes what the additive expert reads.
            plan += [
                *[*offset, None] * (OFFSET_ROUNDS if offset else 1),
                network,
                *[None] * ("measurements" in stage.terms),
            ]
        return plan

    def fit_additive(self) -> float:
        self._laplace = None
        return self.laplace.fit()

    @property
    def laplace(self) -> Laplace:
        assert self.additive
        self._laplace = self._laplace or Laplace(self.pair, self.additive, self.grids, self.seed)
        return self._laplace

    def weigh(self, known: NDArray[np.bool_]) -> Calibration | None:
        """Set the network's share, and return the pooled risk's recalibration. None if there are no unseen scores.

        `known` marks the stays, of all the cohorts, that the network had learned from before this fit.
        """
        members, (train, *held_out) = self.pair.core.settings.members, self.grids
        if train.withheld is None and not (held_out and self.additive):
            return None
        folds, labels = np.concatenate(self.folds), np.concatenate([grid.labels for grid in self.grids])
        unseen = (folds[:, None] == np.arange(members)) & (train.withheld is not None)
        unseen[len(train) :] = True
        checked = unseen.any(1) & (folds >= 0) & ~np.isnan(labels) & ~known
        if len(np.unique(labels[checked])) < 2:
            return None
        rows = np.concatenate([risk.by_expert(self.pair, grid) for grid in self.grids])
        log_odds = np.mean(rows[checked, :members], 1, where=unseen[checked])
        if self.additive:
            additive = self.laplace.out_of_fold(folds)
            share = learn_share(additive[checked], log_odds, labels[checked], self.additive.expected_share)
            self.additive.share.fill_(share)
            # Where every member has seen a stay, the network's usual score at that additive one stands in.
            line = np.c_[additive, np.ones(len(additive))]
            network = line @ np.linalg.lstsq(line[checked], log_odds)[0]
            network[checked], checked = log_odds, ~np.isnan(additive)
            log_odds = (additive + share * (network - additive))[checked]
        return Calibration.learn(log_odds, labels[checked], np.ones(len(log_odds)), FOR_TRAINING_STAYS)


def _solvable(pair: Pair, probe: Batch) -> Additive | None:
    """The additive expert, unless a user has frozen or rewritten it, fixed its site or given that another posterior."""
    additive = pair.core.additive
    if not isinstance(additive, Additive) or not all(p.requires_grad for p in additive.parameters()):
        return None
    overridden = any(getattr(type(additive), name) is not getattr(Additive, name) for name in ASSUMED)
    if overridden or user_functions(additive):
        return None
    with pair.evaluating():
        guide, model = (trace.nodes.get("effects") for trace in pair.traces(probe))
    own = guide and model and isinstance(guide["fn"], InformedNormal) and not model["is_observed"]
    return additive if own else None


def _folds(cohort: Cohort, seed: int) -> NDArray[np.intp]:
    if cohort.patients.nunique() < FOLDS:
        return np.full(len(cohort), -1)
    return fold_numbers(cohort.patients, cohort.labels, FOLDS, seed)
