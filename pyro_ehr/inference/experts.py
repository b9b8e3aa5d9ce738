"""How `fit` trains the two experts of the risk, and then weighs and recalibrates them without wasting a label.

Each member of the network leaves one fold of the patients out, and the additive expert is refitted without each fold.
That gives scores on unseen stays, while the experts as a whole learn from all.
"""

from dataclasses import replace
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from pyro_ehr.data import Cohort
from pyro_ehr.data.batch import Batch
from pyro_ehr.data.grid import Grid
from pyro_ehr.data.splits import fold_numbers
from pyro_ehr.inference import laplace
from pyro_ehr.inference.calibration import FOR_TRAINING_STAYS, Calibration, learn_share
from pyro_ehr.inference.evidence import Labels, Origins, Scored
from pyro_ehr.inference.objective import Objective
from pyro_ehr.inference.outline import user_functions
from pyro_ehr.inference.pair import Pair
from pyro_ehr.models.additive import Additive
from pyro_ehr.models.informed_normal import InformedNormal
from pyro_ehr.models.stages import Stage, offset_stage

FOLDS = 5
OFFSET_ROUNDS = 3
# Laplace's method takes these methods of the additive expert as given, and does not call them.
ASSUMED = "forward", "parts", "sample_prior", "log_prior"


def cross_fits(pair: Pair, probe: Batch) -> bool:
    """Whether members leave folds out. An additive expert that trains by gradient has no scores on unseen stays."""
    model = pair.core
    if not model.predicts_risk or model.settings.members == 1 or model.settings.recipe == "paper":
        return False
    return model.additive is None or bool(_solvable(pair, probe))


class Experts:
    """`cohorts` and `grids` are those of the training stays, and of any that are held out."""

    def __init__(self, objective: Objective, cohorts: list[Cohort], grids: list[Grid], probe: Batch, seed: int) -> None:
        self.objective, self.pair, self.grids, self.seed = objective, objective.pair, grids, seed
        self.folds = [_folds(cohort, seed) for cohort in cohorts]
        self.additives = _solvable(self.pair, probe)
        self._evidence: Labels | Origins | None = None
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
            if not self.additives:
                plan += [*offset, stage]
                continue
            frozen = *stage.frozen, *self.additives
            network = replace(stage, experts=frozenset({"network"}), frozen=frozen, offset="frozen")
            # A GP that trains with the network changes what the additive expert reads.
            plan += [
                *[*offset, None] * (OFFSET_ROUNDS if offset else 1),
                network,
                *[None] * ("measurements" in stage.terms),
            ]
        return plan

    def fit_additive(self) -> float:
        """Returns the loss for each stay."""
        self._evidence = None
        stays = sum(map(len, self.grids)) if self.pair.core.hazard else len(self.evidence.stays)
        return sum(map(laplace.fit, self.additives, self.evidence.rows, strict=True)) / stays

    @property
    def evidence(self) -> Labels | Origins:
        kind = Origins if self.pair.core.hazard else Labels
        self._evidence = self._evidence or kind(self.pair, self.grids, self.seed)
        return self._evidence

    def weigh(self, known: NDArray[np.bool_]) -> list[Calibration | None]:
        """Set the network's share, and return the pooled risk's recalibration, for the label or each kind of event.

        There is none without unseen scores. `known` marks the stays, of all the cohorts, that the network had learned
        from before this fit.
        """
        members, (train, *held_out) = self.pair.core.settings.members, self.grids
        if train.withheld is None and not (held_out and self.additives):
            return []
        folds = np.concatenate(self.folds)
        unseen = (folds[:, None] == np.arange(members)) & (train.withheld is not None)
        unseen[len(train) :] = True
        unseen[(folds < 0) | known] = False
        if not unseen.any():
            return []
        found = self.evidence.scored(unseen.any(1), folds if self.additives else None)
        return [
            _weighed(scored, unseen[scored.stays], additive) for scored, additive in zip_longest(found, self.additives)
        ]


def _weighed(scored: Scored, unseen: NDArray, expert: Additive | None) -> Calibration | None:
    """`unseen` [case, member] says who has not learned from each case."""
    cases, additive, checked = scored.cases, scored.additive, np.asarray(unseen.any(1))
    if len(np.unique(cases.labels[checked])) < 2:
        return None
    log_odds = np.mean(scored.network[checked], 1, where=unseen[checked])
    if expert and additive is not None:
        share = learn_share(additive[checked], log_odds, cases.take(checked), expert.expected_share)
        expert.share.fill_(share)
        # Where every member has seen a stay, the network's usual score at that additive one stands in.
        line, size = np.c_[additive, np.ones(len(additive))], np.sqrt(cases.weights[checked])
        network = line @ np.linalg.lstsq(line[checked] * size[:, None], log_odds * size)[0]
        network[checked], checked = log_odds, ~np.isnan(additive)
        log_odds = (additive + share * (network - additive))[checked]
    return Calibration.learn(log_odds, cases.take(checked), FOR_TRAINING_STAYS)


def _solvable(pair: Pair, probe: Batch) -> list[Additive]:
    """The additive experts, unless a user has frozen or rewritten one, fixed its site or given it another posterior."""
    if not (additives := pair.core.additives):
        return []
    with pair.evaluating():
        traces = pair.traces(probe)
    for additive in additives:
        overridden = any(getattr(type(additive), name) is not getattr(Additive, name) for name in ASSUMED)
        guide, model = (trace.nodes.get(additive.site) for trace in traces)
        own = guide and model and isinstance(guide["fn"], InformedNormal) and not model["is_observed"]
        if overridden or user_functions(additive) or not own or not all(p.requires_grad for p in additive.parameters()):
            return []
    return additives


def _folds(cohort: Cohort, seed: int) -> NDArray[np.intp]:
    if cohort.patients.nunique() < FOLDS:
        return np.full(len(cohort), -1)
    return fold_numbers(cohort.patients, cohort.strata, FOLDS, seed)
