"""What a model takes from the training stays before it trains: its horizon, and starting values from a sample."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import torch

from pyro_ehr.data import Cohort
from pyro_ehr.data.grid import Grid
from pyro_ehr.data.onsets import in_steps
from pyro_ehr.data.time import Duration, step_index, to_hours
from pyro_ehr.errors import LimitError, SettingError
from pyro_ehr.models.additive_hazards import AdditiveHazards
from pyro_ehr.nn.summaries import Inputs, Summaries

if TYPE_CHECKING:
    from pyro_ehr.models import Model

SAMPLE_STEPS = 50_000
USUAL_AHEADS, USUAL_HORIZON, MAX_AHEADS = 24, 24.0, 500


def longest_horizon(cohort: Cohort, horizon: Duration | None, step: float) -> float:
    """In hours, as a whole number of steps that some stay was followed for."""
    followed = steps_followed(cohort, step)
    hours = max(USUAL_AHEADS * step, USUAL_HORIZON) if horizon is None else to_hours(horizon, "horizon")
    steps = int(step_index(hours, step)) + 1
    if horizon is not None and steps > MAX_AHEADS:
        raise LimitError(f"horizon={horizon!r} is {steps:,} steps and the limit is {MAX_AHEADS}; give a longer step=")
    if horizon is not None and steps > followed:
        raise SettingError(
            f"horizon={horizon!r} is longer than the {followed * step:g} h that any stay was followed for"
        )
    return round(min(steps, followed, MAX_AHEADS) * step, 12)


def steps_followed(cohort: Cohort, step: float) -> int:
    """The most steps that any stay was followed for after its first."""
    assert cohort.onsets is not None
    return math.ceil(in_steps(cohort.onsets, cohort.kinds, step)[:, 0].max()) - 1


def sample_of(cohort: Cohort, steps: int) -> Cohort:
    """About `SAMPLE_STEPS` steps of stays of usually `steps`. The order of the ids, not of the rows, picks them."""
    by_id = cohort.stays[np.argsort(cohort.stays.astype(str))]
    return cohort.select(np.random.default_rng(0).permutation(by_id)[: max(1, SAMPLE_STEPS // steps)])


def start_summaries(model: Model, summaries: Summaries, sample: Grid) -> None:
    """Standardise the summaries, and give the additive expert its ramps and a first posterior precision."""
    # A few steps of many stays say more than all steps of a few.
    chosen = torch.from_numpy(np.random.default_rng(0).integers(sample.lengths[:, None], size=(len(sample), 6)))
    parts = []
    for group in sample.groups_within(*model.capacity):
        batch, steps = model.place(sample.batch(group)), chosen[group]
        weights = model.step_weights(batch, steps, True) * (batch.last[:, None] + 1)
        parts.append((*summaries(batch, steps, model.estimate(batch))[:2], weights))
    series, context, weights = (torch.cat(part).flatten(0, 1) for part in zip(*parts, strict=True))
    measured = summaries.standardise(series)
    inputs, shares, rate = (
        Inputs(summaries.standardised_(series), context),
        weights / weights.sum(),
        model.schema.event_rate,
    )
    if isinstance(model.additive, AdditiveHazards):
        assert model.hazard
        model.additive.initialise(inputs, measured, shares, model.hazard)
    elif model.additive:
        model.additive.initialise(inputs, measured, shares * model.schema.labelled * rate * (1 - rate))
