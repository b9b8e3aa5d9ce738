"""`fit`: the model's own objective, with validation, early stopping, recalibration and checkpoints."""

import hashlib
import math
import time
import warnings
from dataclasses import replace
from itertools import cycle
from numbers import Real

import numpy as np
import pandas as pd
from pyro.infer import ELBO

from pyro_ehr.arguments import whole_number
from pyro_ehr.data import Cohort
from pyro_ehr.data.grid import Grid
from pyro_ehr.data.schema import events_to_learn_from, require_both_classes
from pyro_ehr.data.training_stays import require_unseen
from pyro_ehr.errors import DataError, SettingError
from pyro_ehr.files import PathLike
from pyro_ehr.inference.calibration import can_calibrate, require_both_outcomes
from pyro_ehr.inference.checkpoints import Checkpoints
from pyro_ehr.inference.distributed import team_on
from pyro_ehr.inference.experts import Experts, cross_fits
from pyro_ehr.inference.objective import Objective
from pyro_ehr.inference.outline import outline
from pyro_ehr.inference.pair import Pair, Program
from pyro_ehr.inference.posterior import HISTORY, Posterior
from pyro_ehr.inference.training import Progress, StageRun
from pyro_ehr.models.stages import Stage
from pyro_ehr.runtime import usable_device

# With fewer stays of the rarer class, a validation set would cost more than its noisy verdict is worth.
EVENTS_FOR_VALIDATION = 400


def fit(
    model: Program,
    guide: Program,
    train: Cohort,
    *,
    seed: int = 0,
    epochs: int | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    validation: Cohort | float | None = None,
    progress: bool = True,
    checkpoints: PathLike | None = None,
    elbo: ELBO | None = None,
) -> Posterior:
    """Train `model` and `guide` in place, stage by stage, and return their recalibrated posterior.

    Args:
        epochs: the most epochs of the model's main stage; it also caps the others. By default the model's own plan.
        batch_size: stays in a batch of the main stage; it also caps the others.
        device: by default a GPU where there is one. The model stays there.
        validation: held-out stays, or the share of `train` to hold out; 0 for none. By default 10 to 15%, unless
            `epochs` is within the model's plan and either its members leave folds out or the cohort is small.
        checkpoints: a folder. A fit that finds its checkpoint there goes on from it.
        elbo: by default `TraceMeanField_ELBO` for a subclass of `Guide`, and `Trace_ELBO` for any other guide.

    Once the main stage has finished an epoch, Ctrl-C ends the fit with the best weights so far.
    """
    pair = Pair(model, guide)
    core = pair.core
    seed = whole_number("seed", seed, 0)
    epochs = None if epochs is None else whole_number("epochs", epochs, 1)
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
    core.schema, train = core.training_stays.admit(core.schema, train)
    if isinstance(validation, Cohort):
        validation = core.schema.conform(validation)[0]
        core.schema.check_outcome(validation)
        require_unseen((core.training_stays.trained_on | train.fingerprints()).overlap(validation), "validation")
    if core.predicts_risk:
        require_both_classes(train)
        events_to_learn_from(train, core.schema.step)
    if core.predicts_risk != bool(train.strata.count()):
        raise DataError("the model was built from a cohort with labels and this one has none, or the reverse")
    planned = core.stages()
    stages = [_adjusted(stage, epochs, batch_size) for stage in planned]
    longer = any(stage.epochs > plan.epochs for stage, plan in zip(stages, planned, strict=True))
    may_overfit = longer or core.settings.recipe == "paper"
    rest, held_out = _split(train, validation, may_overfit, seed)

    pair.modules.to(usable_device(device))
    team = team_on(core.device)
    first = core.grid(rest.select(rest.stays[:2]))
    probe = core.place(first.batch(np.arange(len(first))))
    objective = Objective(pair, probe, elbo)
    # Members that leave folds out recalibrate the risk, so stays are held out only where training must be stopped.
    if validation is None and not may_overfit and cross_fits(pair, probe):
        held_out = None
    cohorts = [train] if held_out is None else [rest, held_out]
    grids = list(map(core.grid, cohorts))
    experts = Experts(objective, cohorts, grids, probe, seed)
    data = [_fingerprint(grid) for grid in grids if checkpoints is not None]
    options = seed, epochs, batch_size, team.size, type(objective.elbo).__name__, objective.elbo.num_particles
    identity = data, core.schema, core.settings, core.weights, core.seed, options, outline(pair)
    saver = Checkpoints(checkpoints, identity, objective, team)
    state, plan = saver.resume(), experts.plan(stages)
    # A resumed fit's weights are its checkpoint's, whatever this model object has been through.
    known = np.concatenate([core.training_stays.trained_on.overlap(cohort) for cohort in cohorts]) & (not state.history)
    for cohort in cohorts:
        core.training_stays.add(cohort)
    try:
        while state.stage < len(plan):
            if stage := plan[state.stage]:
                run = StageRun(objective, stage, grids[0], [*grids, None][1], team, [seed, state.stage])
                run.run(state, saver.save, progress and team.rank == 0)
            else:
                started, loss = time.perf_counter(), experts.fit_additive()
                team.agree_on(objective, parameters=True)
                state.history.append(["additive", 1, loss, math.nan, time.perf_counter() - started])
            state = Progress(state.stage + 1, history=state.history)
            saver.save(state)
    except KeyboardInterrupt:
        if any(stage and stage.main for stage in plan[state.stage + bool(state.epoch) :]):
            raise
        unfinished = [stage.name if stage else "additive" for stage in plan[state.stage :]]
        warnings.warn(f"fit was interrupted and kept the best weights so far; unfinished: {unfinished}", stacklevel=2)
    calibrations = experts.weigh(known)
    # GPUs do not add up in one order. After an interrupt, the other processes may be gone.
    if state.stage == len(plan):
        team.agree_on(objective)
        calibrations = team.from_first(calibrations)
    posterior = Posterior(model, guide)
    posterior.history = pd.DataFrame(state.history, columns=HISTORY)
    if any(calibrations):
        # A label's one map serves both of its queries.
        learned = zip(posterior.calibrations, cycle(calibrations))
        posterior.calibrations |= {name: calibration for name, calibration in learned if calibration}
    # A share of a tiny cohort may hold no event. It can stop the training, but would only mislead the calibration.
    elif core.predicts_risk and not experts.additives and held_out is not None and can_calibrate(held_out):
        return posterior.calibrated_on(held_out)
    return posterior


def _fingerprint(grid: Grid) -> str:
    """A hash of the stays as training sees them, in their order."""
    digest = hashlib.sha256()
    for array in (grid.lengths, grid.values, grid.counts, grid.treatments, grid.static, grid.labels, grid.onsets):
        digest.update(array.tobytes())
    return digest.hexdigest()


def _adjusted(stage: Stage, epochs: int | None, batch_size: int | None) -> Stage:
    def chosen(planned: int, asked: int | None) -> int:
        return planned if asked is None else asked if stage.main else min(planned, asked)

    return replace(stage, epochs=chosen(stage.epochs, epochs), batch_size=chosen(stage.batch_size, batch_size))


def _split(
    train: Cohort, validation: Cohort | float | None, may_overfit: bool, seed: int
) -> tuple[Cohort, Cohort | None]:
    if validation is None:
        outcomes = train.labels if train.onsets is None else train.onsets["event"]
        events = outcomes.value_counts().min() if outcomes.count() else len(train) // 5
        enough = events >= EVENTS_FOR_VALIDATION or (may_overfit and events >= 8 and train.patients.nunique() > 1)
        validation = float(np.clip(40 / events, 0.1, 0.15)) if enough else 0
    if isinstance(validation, Cohort):
        if train.strata.count():
            require_both_outcomes(validation)
        return train, validation
    if not isinstance(validation, Real):
        raise SettingError(f"validation must be a Cohort or a share such as 0.2, not a {type(validation).__name__}")
    if not validation:
        return train, None
    rest, held_out = train.split(validation, seed)
    if train.labels.count() and (rest.labels.nunique() < 2 or not held_out.labels.count()):
        raise DataError(f"too few stays are labelled to hold out a share of {validation:g}; pass validation=0")
    return rest, held_out
