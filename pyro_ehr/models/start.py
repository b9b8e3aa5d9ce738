"""Starting values from a sample of the training stays. No label is used."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from pyro_ehr.data import Cohort
from pyro_ehr.data.grid import Grid
from pyro_ehr.nn.summaries import Inputs, Summaries

if TYPE_CHECKING:
    from pyro_ehr.models import Model

SAMPLE_STEPS = 50_000


def sample_of(cohort: Cohort, steps: int) -> Cohort:
    """About `SAMPLE_STEPS` steps of stays of up to `steps`. The order of the ids, not of the rows, picks them."""
    by_id = cohort.stays[np.argsort(cohort.stays.astype(str))]
    return cohort.select(np.random.default_rng(0).permutation(by_id)[: max(1, SAMPLE_STEPS // steps)])


def start_summaries(model: "Model", summaries: Summaries, sample: Grid) -> None:
    """Standardise the summaries, and give the additive expert its ramps and a first posterior precision."""
    # A few steps of many stays say more than all steps of a few.
    chosen = torch.from_numpy(np.random.default_rng(0).integers(sample.lengths[:, None], size=(len(sample), 6)))
    parts = []
    for group in np.array_split(np.arange(len(sample)), -(-len(sample) // model.capacity[1])):
        batch, steps = model.place(sample.batch(group)), chosen[group]
        parts.append((*summaries(batch, steps, model.estimate(batch))[:2], model.step_weights(batch, steps, True)))
    series, context, weights = (torch.cat(part).flatten(0, 1) for part in zip(*parts, strict=True))
    measured = summaries.standardise(series)
    if model.additive:
        rate = model.schema.event_rate
        information = weights / weights.sum() * model.schema.labelled * rate * (1 - rate)
        model.additive.initialise(Inputs(summaries.standardised_(series), context), measured, information)
