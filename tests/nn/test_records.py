"""The networks that read a batch's record: the summaries and the emission."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pyro_ehr import datasets
from pyro_ehr.data.grid import Grid
from pyro_ehr.data.schema import Schema
from pyro_ehr.nn.emission import QuantileEmission
from pyro_ehr.nn.quantiles import MIDDLE, pinball_loss
from pyro_ehr.nn.summaries import Summaries


@pytest.fixture(scope="module")
def grid():
    cohort = datasets.simulate(40, hours=10, seed=0)
    return Grid.of(cohort, Schema.learn(cohort))


@pytest.fixture
def batch(grid):
    return grid.batch(np.arange(len(grid)))


@pytest.fixture
def summaries(batch):
    return Summaries(8, batch.treatments.shape[-1], batch.static.shape[-1], steps=6, estimated=False, extremes=True)


def test_the_levels_are_the_last_value_and_the_means_so_far(batch, summaries):
    series = summaries(batch).series
    for stay, step, feature in np.ndindex(3, 5, 8):
        steps = batch.mask[stay, : step + 1, feature].nonzero()[:, 0].numpy()
        values = batch.values[stay, steps, feature].numpy()
        expected = [values[-1], np.average(values, weights=(steps + 1) ** 2), values.mean()] if len(steps) else [0] * 3
        sizes, seen, levels = series[stay, step, 3:10, feature].split([3, 1, 3])
        assert levels.tolist() == pytest.approx(np.clip(expected, -4, 4), abs=1e-5)
        assert sizes.tolist() == levels.abs().tolist()
        assert seen == bool(len(steps))


def test_the_extremes_are_the_first_lowest_and_highest_value_so_far(batch, summaries):
    series = summaries(batch).series
    assert not batch.mask[:4, 0].all()
    for stay, step, feature in np.ndindex(4, batch.steps, 8):
        values = [batch.values[stay, t, feature].item() for t in range(step + 1) if batch.mask[stay, t, feature]] or [0]
        expected = np.clip([values[0], min(values), max(values)], -4, 4)
        assert series[stay, step, :3, feature].tolist() == expected.tolist()


def test_without_the_extremes_the_other_channels_are_the_same(batch, summaries):
    plain = Summaries(8, batch.treatments.shape[-1], batch.static.shape[-1], steps=6, estimated=False, extremes=False)
    assert plain(batch).series.equal(summaries(batch).series[..., 3:, :])


def test_summaries_step_by_step_and_at_chosen_steps_equal_the_whole(batch, summaries):
    whole, state = summaries(batch)[:2], None
    for step in range(batch.steps):
        *live, state = summaries(batch.step(step), past=state)
        assert_close(tuple(live), tuple(part[:, [step]] for part in whole), atol=1e-4, rtol=0)
    steps = torch.randint(batch.steps, (len(batch), 3))
    assert_close(summaries(batch, steps)[:2], tuple(part[torch.arange(len(batch))[:, None], steps] for part in whole))


def emitted(emission, batch):
    return emission(torch.zeros_like(batch.values), torch.ones_like(batch.values), batch)


def test_knots_rise_whatever_the_weights_and_ignore_padding_and_batch_mates(grid, batch):
    emission, hidden = QuantileEmission(8, batch.static.shape[-1], steps=10), torch.rand(batch.mask.shape) < 0.3
    for parameter in emission.parameters():
        parameter.data.normal_(0, 0.1)
    together, stay = batch.hiding(hidden), grid.lengths.argmin()
    knots = emitted(emission, together)
    assert (knots.diff() > 0).all()
    alone = grid.batch(np.array([stay])).hiding(hidden[[stay], : grid.lengths[stay]])
    assert_close(emitted(emission, alone), knots[together.targets // hidden[0].numel() == stay], atol=1e-4, rtol=1e-4)


def test_the_emission_learns_from_the_neighbours_what_the_estimate_lacks(batch):
    emission = QuantileEmission(8, batch.static.shape[-1], steps=10, width=16)
    optimizer = torch.optim.Adam(emission.parameters(), 0.01)
    for _ in range(50):
        hidden = batch.hiding(torch.rand(batch.mask.shape) < 0.2)
        knots = emitted(emission, hidden)
        optimizer.zero_grad()
        pinball_loss(knots, hidden.target_values).mean().backward()
        optimizer.step()
    assert (knots[:, MIDDLE] - hidden.target_values).abs().mean() < 0.6 * hidden.target_values.abs().mean()
